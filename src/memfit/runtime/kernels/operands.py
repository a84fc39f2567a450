"""What a program's steps work on, besides plain arrays; and how much room each takes.

A matrix is packed into panels once if it is resident, and for each slab if it is streamed. Packing takes 3 to
5% of a product of 1,024 rows; packing the tokens instead is no faster, and wastes lanes on a short query.

In integers, each chunk of a row has its own scale. Models whose norms come first have a few huge channels, so
their int16 chunks are smaller. That cuts the squared error to a third, for a tenth of the products' speed.
"""

import ctypes
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from memfit.models.weights import Floats, Stored
from memfit.runtime.kernels.library import DTYPES, PIECE_QUERIES, STORED, CRows, CSource, native


def require(holds: object, what: str) -> None:
    """The compiled code checks no shape, so these are never skipped as an `assert` may be."""
    if not holds:
        raise ValueError(f"the kernels need {what}")


def rows_of(array: Floats, count: int, width: int, written: bool = False) -> CRows:
    require(
        array.dtype == np.float32 and array.ndim == 2 and len(array) >= count and array.shape[1] == width > 0,
        f"{count} rows of {width} floats",
    )
    flags, (stride, step) = array.flags, array.strides
    require(flags.aligned and (step == 4 or width == 1 or not count), "rows that are contiguous")
    require(not written or (flags.writeable and (stride >= 4 * width or count < 2)), "rows to write in")
    return CRows(array.ctypes.data, stride // 4)


def address_of(array: np.ndarray | None, count: int, dtype: type = np.float32) -> int | None:
    if array is None:
        return None
    require(array.dtype == dtype and array.shape == (count,), f"a vector of {count} values")
    require(array.flags.c_contiguous and array.flags.aligned, "a vector that is contiguous")
    return array.ctypes.data


def packed_floats(outputs: int, inputs: int, dtype: str = "float32") -> int:
    require(inputs > 0, "rows that are not empty")
    return int(native.packed_floats(outputs, inputs, DTYPES.index(dtype)))


def input_floats(inputs: int, dtype: str) -> int:
    """Of one row as a product takes it."""
    require(inputs > 0, "rows that are not empty")
    return inputs if dtype == "float32" else int(native.quantized_floats(inputs, DTYPES.index(dtype)))


def product_room_bytes(inputs: int, dtype: str = "float32", streamed: bool = False) -> int:
    """A thread has one room, of the largest size that any of its steps has needed."""
    require(inputs > 0, "rows that are not empty")
    return 4 * int(native.product_room(inputs, DTYPES.index(dtype), streamed))


def attention_room_bytes(head_width: int, relative: bool = False) -> int:
    return 4 * int(native.attention_room(head_width, relative))


def _source(tensor: Stored, rows: range) -> CSource:
    (row_bytes, *_), step_bytes = tensor.steps, tensor.row_step_bytes()
    place = tensor.file.fileno(), tensor.offset + rows.start * row_bytes, row_bytes, len(rows)
    return CSource(*place, STORED.index(tensor.dtype), step_bytes, tensor.strides is not None)


@dataclass(frozen=True)
class Matrix:
    """Weights, with a row for each output. Until it is packed, each product reads it a slab at a time."""

    source: CSource
    inputs: int
    dtype: str  # of its products
    origin: Stored | Floats | None
    packed: Floats | None = None
    # In integers, each input channel of the rows is multiplied by this, and that of the weights divided.
    damping: Floats | None = None
    factors: "ctypes.Array[CSource] | None" = None  # an adapter's, which `source` points to

    @classmethod
    def stored(cls, tensor: Stored, rows: range | None = None, dtype: str = "float32") -> "Matrix":
        """All of a tensor that has passed `Weights.require`, or some of its rows. Later axes count as one."""
        outputs, inputs = tensor.shape[0], math.prod(tensor.shape[1:])
        rows = range(outputs) if rows is None else rows
        require(0 <= rows.start < rows.stop <= outputs, "rows that the tensor has")
        source, factors = _source(tensor, rows), None
        if change := tensor.change:
            rank = change.right.shape[0]
            shapes = change.left.shape, change.right.shape
            require(shapes == ((outputs, rank), (rank, inputs)), "factors that fit their matrix")
            factors = (CSource * 2)(_source(change.left, rows), _source(change.right, range(rank)))
            source.rank, source.scale, source.factors = rank, change.scale, ctypes.addressof(factors)
        return cls(source, inputs, dtype, tensor, factors=factors)

    @classmethod
    def of(cls, array: Floats, dtype: str = "float32") -> "Matrix":
        rows = rows_of(array, *array.shape)
        require(len(array), "a matrix with rows")
        return cls(CSource(-1, rows.at, 4 * rows.stride, len(array)), array.shape[1], dtype, array)

    @property
    def outputs(self) -> int:
        return int(self.source.rows)

    @property
    def packed_floats(self) -> int:
        return packed_floats(self.outputs, self.inputs, self.dtype)

    def held_in(self, packed: Floats) -> "Matrix":
        return replace(self, packed=packed, origin=None)


class Count:
    """How many rows some steps take. It may change between two runs of their program."""

    def __init__(self, most: int) -> None:
        self.most, self._cell = most, ctypes.c_int64(most)
        self.address = ctypes.addressof(self._cell)

    def set(self, count: int) -> None:
        require(0 <= count <= self.most, f"at most {self.most} rows")
        self._cell.value = count


@dataclass(frozen=True)
class RelativePositions:
    """Vectors for the distances between tokens. Queries meet the `keys`, and keys meet the `queries`."""

    rows: NDArray[
        np.int32
    ]  # of those, by the position of a query minus that of a key, with zero in the middle
    keys: Floats | None = None
    queries: Floats | None = None

    def fields(self, longest: int, width: int) -> dict[str, object]:
        """Of a step of attention over texts of up to `longest` tokens, with all its heads `width` wide."""
        middle = len(self.rows) // 2
        address_of(self.rows, 2 * middle + 1, np.int32)
        require(middle >= longest - 1 and self.rows.min() >= 0, "a row for every distance")
        count, sides = (
            int(self.rows.max()) + 1,
            {"position_keys": self.keys, "position_queries": self.queries},
        )
        tables = {name: rows_of(table, count, width) for name, table in sides.items() if table is not None}
        return {"index": self.rows[middle:].ctypes.data, **tables}


# Which queries see which keys: a text's first row among the keys, how far apart its rows lie, and its length;
# then the row of the first query, and the positions of all.
Attending = tuple[int, int, int, int, range]


class Pieces:
    """The texts that attention takes, cut into pieces. They too may change between two runs."""

    def __init__(self, keys: int, queries: int, longest: int) -> None:
        """The most rows of keys and of queries, and the most tokens of one text."""
        self.keys, self.queries, self.longest = keys, queries, longest
        self.table, self.count = np.zeros((queries, 6), np.int32), Count(queries)
        self.count.set(0)

    def set(self, texts: Iterable[Attending]) -> "Pieces":
        pieces = []
        for key_row, step, length, query_row, positions in texts:
            first, end = positions.start, positions.stop
            require(
                0 <= first < end <= self.longest >= length > 0
                and 0 <= key_row < self.keys - (length - 1) * step
                and 0 <= query_row < self.queries - (end - first - 1) * step
                and step > 0,
                "texts that lie inside their arrays",
            )
            for at in range(first, end, PIECE_QUERIES):
                row = query_row + (at - first) * step
                pieces.append((key_row, step, length, row, at, min(PIECE_QUERIES, end - at)))
        self.count.set(len(pieces))
        if pieces:
            self.table[: len(pieces)] = pieces
        return self
