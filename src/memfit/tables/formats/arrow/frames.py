"""pandas and polars frames, a slice at a time: `__arrow_c_stream__` may copy a whole frame at once."""

from collections.abc import Iterator
from typing import Any, Final

import pyarrow as pa

from memfit.errors import InputError
from memfit.tables.cost import weigh
from memfit.tables.formats.arrow.base import ArrowTable, Run
from memfit.tables.formats.arrow.types import POOL
from memfit.tables.rows import ReadOptions

_SLICE_ROWS: Final = 1024
_SLICE_BYTES: Final = 256 << 10
_FIXED_VALUE_BYTES: Final = 32
# Pages of the frame's library that exporting touches first. To measure again, give
# the program in tests/tables/test_arrow_memory.py a frame as its source.
_LIBRARY_BYTES: Final = 2 << 20


class PolarsTable(ArrowTable):
    row_count: int

    def __init__(self, name: str, frame: Any, options: ReadOptions) -> None:
        super().__init__(name, [], options)
        self._frame = frame
        self.row_count = len(frame)
        with self.reading():
            self.describe(pa.RecordBatchReader.from_stream(frame.slice(0, 0)).schema)

    def plan(self) -> int:
        return _LIBRARY_BYTES + _SLICE_ROWS * _FIXED_VALUE_BYTES * len(self.columns)

    def runs(self, start: int) -> Iterator[Run]:
        for first in range(start, self.row_count, _SLICE_ROWS):
            yield from map(
                self.run_of, pa.RecordBatchReader.from_stream(self._frame.slice(first, _SLICE_ROWS))
            )


class PandasTable(ArrowTable):
    """Its columns, then the levels of its index that have names."""

    row_count: int

    def __init__(self, name: str, frame: Any, options: ReadOptions) -> None:
        super().__init__(name, [], options)
        self.row_count = len(frame)
        series = [(str(label), column.array) for label, column in frame.items()]
        for label in frame.index.names:
            if label is not None and label not in frame.columns:
                series.append((str(label), frame.index.get_level_values(label).array))
        self._arrays = dict(series)
        self.describe(pa.schema([(label, _type_of(values)) for label, values in series]))

    def plan(self) -> int:
        copied = max((size for _, _, size in self._slices(0)), default=0)
        return _LIBRARY_BYTES + 2 * copied + _SLICE_ROWS * _FIXED_VALUE_BYTES * len(self.reads)

    def runs(self, start: int) -> Iterator[Run]:
        for first, stop, _ in self._slices(start):
            arrays = [self._convert(name, first, stop) for name in self.reads]
            yield from map(self.run_of, pa.Table.from_arrays(arrays, self.reads).to_batches())
            del arrays

    def _slices(self, start: int) -> Iterator[tuple[int, int, int]]:
        """Ranges of rows, with the size of the Python objects in them, which converting copies."""
        objects = [values for name in self.reads if _holds_objects(values := self._arrays[name])]
        for block in range(start, self.row_count, _SLICE_ROWS):
            first, stop, size = block, min(block + _SLICE_ROWS, self.row_count), 0
            for end, row in enumerate(
                zip(*(values[block:stop].tolist() for values in objects), strict=True), block + 1
            ):
                size += sum(map(weigh, row))
                if size >= _SLICE_BYTES:
                    yield first, end, size
                    first, size = end, 0
            if first < stop:
                yield first, stop, size

    def _convert(self, name: str, first: int, stop: int) -> Any:
        try:
            return pa.array(
                self._arrays[name][first:stop], self.columns[name], from_pandas=True, memory_pool=POOL
            )
        except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
            raise InputError(
                f"{self.name}: the column {name!r} has values of mixed types, in rows {first + 1} to {stop} "
                f"({error}): convert it with .astype(str), or leave it out with keep_columns"
            ) from error


def _holds_objects(values: Any) -> bool:
    return str(values.dtype) == "object" or getattr(values.dtype, "storage", None) == "python"


def _type_of(values: Any) -> Any:
    """A column that has no Arrow type passes for text, and is refused only if it is read."""
    try:
        if str(values.dtype) == "object":
            return pa.infer_type(values.to_numpy(), from_pandas=True)
        return pa.array(values[:0], from_pandas=True, memory_pool=POOL).type
    except (pa.ArrowException, ValueError, TypeError, OverflowError):
        return pa.string()
