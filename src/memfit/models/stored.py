"""One tensor in a file, and the reading of its values. The kernels' `source.h` does the same in C."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from io import FileIO
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memfit.errors import InputError
from memfit.memory.sizes import KIB
from memfit.models.watch import Watch, changed

Floats = NDArray[np.float32]
AddProduct = Callable[[Floats, Floats, Floats], object]  # adds the product of the last two to the first

FLOAT_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_PIECE_BYTES = 256 * KIB
_GAP_BYTES = 8 * KIB  # reading past this much takes as long as a second read


@dataclass(frozen=True, slots=True)
class LowRank:
    """What an adapter adds to a matrix: `scale * left @ right`."""

    left: "Stored"
    right: "Stored"
    scale: float


@dataclass(frozen=True, slots=True)
class Stored:
    file: FileIO
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size_bytes: int  # of its values
    strides: tuple[int, ...] | None  # in bytes; None if the values lie in order, with no gaps
    watch: Watch
    change: LowRank | None = None

    @property
    def is_plain(self) -> bool:
        """Whether the bytes at `offset` are its values."""
        return self.strides is None and self.change is None

    @property
    def item_bytes(self) -> int:
        return self.size_bytes // max(1, math.prod(self.shape))

    @property
    def steps(self) -> tuple[int, ...]:
        """The bytes from a value to the next along each axis."""
        dense = (self.item_bytes * math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        return self.strides or tuple(dense)

    def row_step_bytes(self) -> int:
        """From a value to the next of its row, where all the later axes count as one."""
        axes = [(size, step) for size, step in zip(self.shape[1:], self.steps[1:], strict=True) if size > 1]
        if any(outer != size * step for (_, outer), (size, step) in pairwise(axes)):
            raise InputError(
                f"{self.file.name} has a tensor of the shape {self.shape} with its axes in another order, "
                "which cannot be read in place: save the model again, as safetensors"
            )
        return axes[-1][1] if axes else self.item_bytes

    @property
    def parts(self) -> tuple["Stored", ...]:
        """All that is read for its values."""
        return (self, self.change.left, self.change.right) if self.change else (self,)

    def transposed(self) -> "Stored":
        return replace(self, shape=self.shape[::-1], strides=self.steps[::-1])

    def check(self) -> None:
        """Raises if what has been read may not be the original."""
        for part in self.parts:
            part.watch.check()

    def read_bits(self, out: NDArray[Any]) -> None:
        """All the values as they are stored, into an array of its shape whose items have their size."""
        _gather(self, out, self.offset, np.copyto, out.dtype)

    def read_floats(self, out: Floats, first_row: int = 0) -> None:
        """The file's own values, without `change`. `out` is contiguous, and has the shape of whole rows."""
        offset = self.offset + (first_row * self.steps[0] if first_row else 0)
        _gather(self, out, offset, widen, np.dtype(FLOAT_TYPES[self.dtype]))


def widen(out: Floats, stored: NDArray[Any]) -> None:
    if stored.dtype.kind == "u":  # bfloat16 is the upper half of a float32
        np.left_shift(stored, 16, out=out.view(np.uint32), dtype=np.uint32)
    else:
        out[...] = stored


def add_product(out: Floats, left: Floats, right: Floats) -> None:
    """Without BLAS, which would start threads and buffers of its own."""
    rows = max(1, _PIECE_BYTES // right[0].nbytes)
    for start in range(0, len(out), rows):
        out[start : start + rows] += np.einsum("ik,kj->ij", left[start : start + rows], right)


def add_change(change: LowRank, out: Floats, rows: "range | list[int]", add: AddProduct) -> None:
    """To these `rows` of a matrix, a few ranks and rows at a time, so that any adapter fits the same room."""
    rank, width = change.right.shape
    ranks = max(1, min(rank, _PIECE_BYTES // (4 * width)))
    count = max(1, _PIECE_BYTES // (4 * rank))
    for start in range(0, len(rows), count):
        some = rows[start : start + count]
        left = np.empty((len(some), rank), np.float32)
        if isinstance(some, range):
            change.left.read_floats(left, some.start)
        else:
            for place, row in enumerate(some):
                change.left.read_floats(left[place : place + 1], row)
        left *= change.scale
        for first in range(0, rank, ranks):
            right = np.empty((min(ranks, rank - first), width), np.float32)
            change.right.read_floats(right, first)
            add(out[start : start + count], left[:, first : first + ranks], right)


def _gather(
    tensor: Stored, out: NDArray[Any], offset: int, put: Callable[[Any, Any], None], dtype: np.dtype[Any]
) -> None:
    """Fills `out` from `offset` on, by the tensor's strides. `put` converts values of `dtype`."""
    if not out.size:
        return
    if tensor.strides is None and dtype == out.dtype:
        read_exactly(tensor.file, out.reshape(-1).view(np.uint8).data, offset)
        return
    steps = tensor.steps

    def fill(part: NDArray[Any], offset: int) -> None:
        spans = [(size - 1) * step for size, step in zip(part.shape, steps, strict=True)]
        span = sum(spans) + dtype.itemsize
        # The axis whose values lie farthest apart, and what one slice across it spans.
        axis = max((at for at in range(part.ndim) if spans[at]), key=steps.__getitem__, default=None)
        size, step, inner = (
            (1, 0, span) if axis is None else (part.shape[axis], steps[axis], span - spans[axis])
        )
        is_sparse = step > inner + _GAP_BYTES
        if axis is None or (span <= _PIECE_BYTES and not is_sparse):
            read_exactly(tensor.file, memoryview(room := bytearray(span)), offset)
            put(part, np.ndarray(part.shape, dtype, room, strides=steps))
            return
        run = 1 if is_sparse else max(1, (_PIECE_BYTES - inner) // step + 1)
        for start in range(0, size, run):
            fill(part[(*[slice(None)] * axis, slice(start, start + run))], offset + start * step)

    fill(out, offset)


def read_exactly(file: FileIO, rest: memoryview, offset: int) -> None:
    while rest:
        done = os.preadv(file.fileno(), [rest], offset)
        if not done:
            raise changed(file.name)
        rest, offset = rest[done:], offset + done
