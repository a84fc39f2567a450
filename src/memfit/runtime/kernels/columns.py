"""What a loader copies: spans of a file into a flat column, and that column's rows into padded batches."""

import ctypes
import os
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memfit.memory.sizes import MIB
from memfit.runtime.kernels.library import COLUMN_TYPES, CColumn, native

_QUICK_BYTES = MIB  # up to here, a copy takes less time than getting the GIL back may
_INT64 = np.dtype(np.int64)


def widened_dtype(stored: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype({"b": np.bool_, "f": np.float32}.get(stored.kind, np.int64))


class FlatColumn:
    """Row `n` is the items from `edges[n]` to `edges[n + 1]`; with no `edges`, it is item `n`.

    An item is `item_values` of the flat `values`. Those that `nulls` marks become -1.
    """

    def __init__(
        self,
        values: NDArray[Any],
        item_values: int,
        edges: NDArray[np.int64] | None = None,
        nulls: NDArray[np.bool_] | None = None,
        pad: int = 0,
        pads_left: bool = False,
    ) -> None:
        self.dtype, self.item_values = widened_dtype(values.dtype), item_values
        self._kept = values, edges, nulls
        items = min(len(each) for each in (values, nulls) if each is not None) // max(1, item_values)
        self._column = CColumn(
            _address(values, values.dtype.newbyteorder("=")),
            None if edges is None else _address(edges, _INT64),
            None if nulls is None else _address(nulls, np.dtype(np.bool_)),
            COLUMN_TYPES.index(values.dtype.str[1:]),
            items if edges is None else len(edges) - 1,
            items,
            item_values,
            pad,
            pads_left,
        )
        self.address = ctypes.addressof(self._column)


def take_rows(rows: NDArray[np.int64], takings: Sequence[tuple[FlatColumn, int, NDArray[Any]]]) -> None:
    """For each column, width and array: fills the array with these rows, each padded to that many items."""
    count, numbers, size_bytes = len(rows), array("q"), 0
    for column, width, out in takings:
        if out.size != count * width * column.item_values or out.dtype != column.dtype:
            raise ValueError(f"{count} rows of {width} items do not fill an array of {out.shape} {out.dtype}")
        if out.size:
            numbers.extend((column.address, width, _writable_address(out)))
            size_bytes += out.nbytes
    collate = native.collate if size_bytes <= _QUICK_BYTES else native.collate_without_gil
    if collate(numbers.buffer_info()[0], len(numbers) // 3, _address(rows, _INT64), count):
        raise ValueError("a row is outside the column, or wider than the batch")


def read_spans(
    file: int, offsets: NDArray[np.int64], sizes: NDArray[np.int64], out: NDArray[np.uint8]
) -> bool:
    """Fills `out` with these bytes of a file, without the GIL. False if the file or `out` is too short."""
    if len(offsets) != len(sizes) or sizes.min(initial=0) < 0 or sizes.sum() > out.nbytes:
        return False
    places = _address(offsets, _INT64), _address(sizes, _INT64), len(sizes)
    error = native.read_spans(file, *places, _writable_address(out)) if out.size else 0
    if error > 0:
        raise OSError(error, os.strerror(error))
    return not error


def _address(values: NDArray[Any], dtype: np.dtype[Any]) -> int:
    flags = values.flags
    if values.dtype != dtype or not (flags.c_contiguous and flags.aligned):
        raise ValueError(f"the kernels need a contiguous array of {dtype}")
    return _writable_address(values) if flags.writeable and values.size else values.ctypes.data


def _writable_address(values: Any) -> int:
    """Three times as quick as `values.ctypes`, and it refuses an array that is strided or read-only."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(values))
    except TypeError as error:
        raise ValueError(f"the kernels cannot write to this array: {error}") from None
