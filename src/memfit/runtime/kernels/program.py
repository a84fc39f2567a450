"""A list of steps that the kernels run with no return to Python, on as many threads as join in."""

import ctypes
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memfit.errors import InputError
from memfit.memory.buffers import allocate
from memfit.models.watch import changed
from memfit.models.weights import Floats, Stored
from memfit.runtime.kernels import library
from memfit.runtime.kernels.library import ACTIVATIONS, DTYPES, MERGES, CRows, CRun, CSource, CStep, native
from memfit.runtime.kernels.operands import (
    Count,
    Matrix,
    Pieces,
    RelativePositions,
    address_of,
    attention_room_bytes,
    input_floats,
    product_room_bytes,
    require,
    rows_of,
)

Indices = NDArray[np.int32]

_EVERY_KEY = 1 << 30
_NEVER = ctypes.c_int()
_local = threading.local()


class Program:
    """Each method adds a step over the leading `count` rows of its arrays, which the program keeps alive.

    A step starts once all before it have ended, unless it runs `beside` the last one. With `merge`, a result
    is added to what `out` holds, or multiplies it. Only a product cannot work in place.
    """

    def __init__(self) -> None:
        self._steps: list[CStep] = []
        self._array: ctypes.Array[CStep] | None = None
        self._kept: list[object] = []
        self._files: dict[int, Stored] = {}
        self._room_bytes = 0

    def product(
        self,
        count: Count,
        x: Floats,
        matrix: Matrix,
        bias: Floats | None,
        out: Floats,
        activation: str | None = None,
        merge: str = "store",
        beside: bool = False,
    ) -> None:
        """`activation(x @ matrix.T + bias)`. For a matrix of integers, `x` is what `quantize` gave."""
        require(not np.may_share_memory(x, out), "a product's rows apart from its result")
        self._use(matrix, product_room_bytes(matrix.inputs, matrix.dtype, matrix.packed is None))
        self._add(
            library.PRODUCT,
            count,
            (x, matrix, bias, out),
            x=rows_of(x, count.most, input_floats(matrix.inputs, matrix.dtype)),
            out=rows_of(out, count.most, matrix.outputs, written=True),
            width=matrix.inputs,
            type=DTYPES.index(matrix.dtype),
            source=matrix.source,
            gain=address_of(matrix.damping, matrix.inputs),
            packed=address_of(matrix.packed, matrix.packed_floats),
            bias=address_of(bias, matrix.outputs),
            activation=ACTIVATIONS.index(activation),
            merge=MERGES.index(merge),
            beside=beside,
        )

    def pack(self, matrix: Matrix, packed: Floats) -> Matrix:
        """Gives the matrix as it is once this program has run. Its products are the same to the last bit."""
        require(matrix.origin is not None and packed.flags.writeable, "a matrix to pack, and room for it")
        self._use(matrix, product_room_bytes(matrix.inputs, matrix.dtype, streamed=True))
        self._add(
            library.PACK,
            Count(0),
            (matrix, packed),
            width=matrix.inputs,
            type=DTYPES.index(matrix.dtype),
            source=matrix.source,
            gain=address_of(matrix.damping, matrix.inputs),
            packed=address_of(packed, matrix.packed_floats),
        )
        return matrix.held_in(packed)

    def quantize(
        self, count: Count, x: Floats, dtype: str, room: Floats, damping: Floats | None = None
    ) -> Floats:
        """Gives `x` as products of that type take it, in the leading columns of `room` unless it is `x`."""
        if dtype == "float32":
            return x
        width = input_floats(x.shape[1], dtype)
        self._add(
            library.QUANTIZE,
            count,
            (x, room, damping),
            x=rows_of(x, count.most, x.shape[1]),
            out=rows_of(room[:, :width], count.most, width, written=True),
            width=x.shape[1],
            type=DTYPES.index(dtype),
            gain=address_of(damping, x.shape[1]),
        )
        return room[:, :width]

    def norm(
        self,
        count: Count,
        x: Floats,
        gain: Floats | None,
        bias: Floats | None,
        epsilon: float,
        out: Floats,
        centred: bool = True,
    ) -> None:
        """A layer norm, or else an RMS norm. If `gain` is narrower than `x`, each head has its own."""
        width = x.shape[1] if gain is None else len(gain)
        heads = x.shape[1] // width
        self._add(
            library.NORM,
            count,
            (x, gain, bias, out),
            x=rows_of(x, count.most, heads * width),
            out=rows_of(out, count.most, heads * width, written=True),
            width=width,
            heads=heads,
            gain=address_of(gain, width),
            bias=address_of(bias, width),
            epsilon=epsilon,
            centred=centred,
        )

    def activate(self, count: Count, x: Floats, activation: str, out: Floats, merge: str = "store") -> None:
        self._add(
            library.ACTIVATE,
            count,
            (x, out),
            x=rows_of(x, count.most, x.shape[1]),
            out=rows_of(out, count.most, x.shape[1], written=True),
            width=x.shape[1],
            activation=ACTIVATIONS.index(activation),
            merge=MERGES.index(merge),
        )

    def rotate(self, count: Count, x: Floats, angles: Floats, index: Indices | None = None) -> None:
        """Rotary positions, in place. A row of `angles` has cosines and then sines, a head wide in all."""
        width = angles.shape[1]
        require(width % 2 == 0, "heads of an even width")
        self._add(
            library.ROTATE,
            count,
            (x, angles, index),
            x=rows_of(angles, count.most if index is None else 0, width),
            out=rows_of(x, count.most, x.shape[1] // width * width, written=True),
            width=width,
            heads=x.shape[1] // width,
            index=address_of(index, count.most, np.int32),
            source=CSource(rows=len(angles)),
        )

    def gather(
        self, count: Count, table: Matrix, index: Indices | None, out: Floats, merge: str = "store"
    ) -> None:
        """These rows of `table`, or else its leading ones."""
        require(table.origin is not None, "a table that is not packed")
        require(index is not None or count.most <= table.outputs, "a table with enough rows")
        self._use(table, 4 * table.inputs)
        self._add(
            library.GATHER,
            count,
            (table, index, out),
            out=rows_of(out, count.most, table.inputs, written=True),
            width=table.inputs,
            source=table.source,
            index=address_of(index, count.most, np.int32),
            merge=MERGES.index(merge),
        )

    def unfold(self, count: Count, x: Floats, index: Indices, out: Floats) -> None:
        """A convolution's input: the rows of `x` that a row of `index` names, with -1 for zeros.

        They are interleaved, so that a channel's values are neighbours, as its weights are in a filter.
        """
        taps = index.shape[1]
        require(not np.may_share_memory(x, out), "a convolution's rows apart from its input")
        require(index.flags.c_contiguous, "a vector that is contiguous")
        self._add(
            library.UNFOLD,
            count,
            (x, index, out),
            x=rows_of(x, *x.shape),
            out=rows_of(out, count.most, taps * x.shape[1], written=True),
            width=x.shape[1],
            heads=taps,
            index=address_of(index.reshape(-1), count.most * taps, np.int32),
            source=CSource(rows=len(x)),
        )

    def attend(
        self,
        pieces: Pieces,
        query: Floats,
        key: Floats,
        value: Floats,
        width: int,
        scale: float,
        reach: tuple[int | None, int | None] = (None, None),
        distances: Floats | None = None,
        key_bias: Floats | None = None,
        relative: RelativePositions | None = None,
    ) -> None:
        """Replaces each head of `query` by what it gathers. Neighbouring heads may share one of keys.

        `reach` is how many tokens before and after itself a token sees. `distances` has a bias for each head
        and each position of a query minus that of a key, with zero in its middle. `key_bias` has one for
        each row of keys. The products with `relative` are scaled as the others are.
        """
        heads, key_heads = query.shape[1] // width, key.shape[1] // width
        before, after = (_EVERY_KEY if tokens is None else min(tokens, _EVERY_KEY) for tokens in reach)
        require(key_heads and heads % key_heads == 0 and before >= 0 <= after, "whole groups of heads")
        by_distance = CRows()
        if distances is not None:
            middle = distances.shape[1] // 2
            require(distances.shape[1] > 2 * middle >= 2 * pieces.longest - 2, "a bias for every distance")
            by_distance = rows_of(distances[:, middle:], heads, middle + 1)
        self._room_bytes = max(self._room_bytes, attention_room_bytes(width, bool(relative)))
        queries = rows_of(query, pieces.queries, heads * width, written=True)
        self._add(
            library.ATTEND,
            pieces.count,
            (pieces, query, key, value, distances, key_bias, relative),
            x=queries,
            out=queries,
            key=rows_of(key, pieces.keys, key_heads * width),
            value=rows_of(value, pieces.keys, key_heads * width),
            pieces=pieces.table.ctypes.data,
            width=width,
            heads=heads,
            key_heads=key_heads,
            before=before,
            after=after,
            scale=scale,
            distances=by_distance,
            bias=address_of(key_bias, pieces.keys),
            **(relative.fields(pieces.longest, heads * width) if relative else {}),
        )

    def run(
        self,
        threads: int = 1,
        share: Callable[[list[Callable[[], object]]], object] | None = None,
        stop: ctypes.c_int = _NEVER,
    ) -> None:
        """On this thread, and on others that `share` hands a call to. Nothing waits for those to start.

        Once `stop` is set, the run ends soon, with results that are of no use.
        """
        if self._array is None:
            self._array = (CStep * len(self._steps))(*self._steps)
            self._steps = []
        run = CRun(ctypes.addressof(self._array), len(self._array), threads, ctypes.addressof(stop))
        native.begin(run)
        room = _room(self._room_bytes)
        if share and threads > 1:
            # The call keeps the arrays alive, even if this thread is interrupted.
            share([lambda: (native.work(run, _room(self._room_bytes), False), stop)] * (threads - 1))
        error = native.work(run, room, True)
        for tensor in self._files.values():
            tensor.watch.check()
        if error:
            raise self._failure(error)

    def _failure(self, error: int) -> Exception:
        files = ", ".join(str(tensor.file.name) for tensor in self._files.values())
        if error == library.OUT_OF_RANGE:
            return InputError(
                f"{files} has no row for a token or its position: the tokenizer is another model's"
            )
        return changed(files) if error == library.CUT_SHORT else OSError(error, os.strerror(error), files)

    def _use(self, matrix: Matrix, room_bytes: int) -> None:
        self._room_bytes = max(self._room_bytes, room_bytes)
        if isinstance(matrix.origin, Stored):
            self._files |= {part.file.fileno(): part for part in matrix.origin.parts}

    def _add(self, kind: int, count: Count, kept: tuple[object, ...], **fields: Any) -> None:
        require(self._array is None, "all the steps before the first run")
        self._steps.append(CStep(kind, count=count.address, **fields))
        self._kept += count, kept


def _room(size_bytes: int) -> int:
    """The address of the calling thread's own room, which ends with the thread."""
    if getattr(_local, "size_bytes", -1) < size_bytes:
        _local.buffer = allocate(size_bytes // 4)
        _local.size_bytes, _local.address = size_bytes, _local.buffer.ctypes.data
    return int(_local.address)
