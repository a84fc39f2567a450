"""A column of numbers in memory, from which a loader takes padded batches."""

import ctypes
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memfit.memory.sizes import MIB
from memfit.runtime.kernels.library import COLUMN_TYPES, CColumn, native

_QUICK_BYTES = MIB  # up to here, a copy takes less time than getting the GIL back may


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
        self.dtype, self._item_values = widened_dtype(values.dtype), item_values
        self._kept = values, edges, nulls
        items = min(len(each) for each in (values, nulls) if each is not None) // max(1, item_values)
        self._column = ctypes.byref(
            CColumn(
                _address(values, values.dtype),
                None if edges is None else _address(edges, np.int64),
                None if nulls is None else _address(nulls, np.bool_),
                COLUMN_TYPES.index(values.dtype.str[1:]),
                items if edges is None else len(edges) - 1,
                items,
                item_values,
                pad,
                pads_left,
            )
        )

    def take(self, rows: NDArray[np.int64], width: int, out: NDArray[Any]) -> None:
        """Fills `out` with the rows, each padded to `width` items."""
        if out.size != math.prod((len(rows), width, self._item_values)) or not out.flags.writeable:
            raise ValueError(f"{len(rows)} rows of {width} items do not fill an array of {out.shape}")
        if out.size:
            collate = native.collate if out.nbytes <= _QUICK_BYTES else native.collate_without_gil
            if collate(self._column, _address(rows, np.int64), len(rows), width, _address(out, self.dtype)):
                raise ValueError("a row is outside the column, or wider than the batch")


def _address(array: NDArray[Any], dtype: Any) -> int:
    flags = array.flags
    if array.dtype != dtype or not (flags.c_contiguous and flags.aligned and array.dtype.isnative):
        raise ValueError(f"the kernels need a contiguous array of {np.dtype(dtype)}")
    # `array.ctypes` takes three times as long, but it also takes empty and read-only arrays.
    if flags.writeable and array.size:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    return array.ctypes.data
