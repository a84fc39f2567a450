"""Tables that a Python caller holds: pyarrow's, a `datasets.Dataset`, and any other Arrow stream.

Their libraries are looked up among the modules that the caller has loaded, and never imported here.
"""

import bisect
import contextlib
import functools
import itertools
import sys
from array import array
from collections.abc import Iterator
from typing import Any, Final

import pyarrow as pa

from memfit.errors import InputError
from memfit.tables.formats.arrow.base import ArrowTable, Run
from memfit.tables.formats.arrow.columns import Column, Numbers
from memfit.tables.formats.arrow.frames import PandasTable, PolarsTable
from memfit.tables.formats.arrow.layout import layout_of
from memfit.tables.formats.arrow.mappings import Mappings
from memfit.tables.rows import ReadOptions

_INDICES_AT_ONCE: Final = 1024


def open_object(source: Any, options: ReadOptions) -> ArrowTable:
    name = f"the {type(source).__name__}"
    if _is_a(source, "datasets", "DatasetDict"):
        raise InputError(
            f"{name} holds several datasets, the splits {', '.join(map(str, source))}: pass one, such as "
            f"dataset[{str(next(iter(source), 'train'))!r}]"
        )
    if _is_a(source, "datasets", "Dataset"):
        # datasets' quirk: select, shuffle and filter leave the table alone and record row numbers.
        indices = None if source._indices is None else source._indices.column(0)
        return _HeldTable(name, source.data.table, indices, options)
    if _is_a(source, "pandas", "DataFrame"):
        return PandasTable(name, source, options)
    if _is_a(source, "polars", "DataFrame"):
        return PolarsTable(name, source, options)
    if _is_a(source, "pandas", "Series") or _is_a(source, "polars", "Series"):
        raise InputError('a Series is one column, not a table: pass series.to_frame("text")')
    if isinstance(source, pa.RecordBatch):
        source = pa.Table.from_batches([source])
    if isinstance(source, pa.Table):
        return _HeldTable(name, source, None, options)
    if hasattr(source, "__arrow_c_stream__"):
        return _StreamTable(name, source, options)
    raise InputError(
        f"cannot read a {type(source).__name__}: pass a path, a datasets.Dataset, or a table with "
        "__arrow_c_stream__ (pandas, polars, pyarrow)"
    )


def _is_a(source: Any, module: str, name: str) -> bool:
    return isinstance(source, getattr(sys.modules.get(module), name, ()))


class _HeldTable(ArrowTable):
    """A pyarrow table, perhaps mapped from files, in its own order or that of `indices`."""

    def __init__(self, name: str, table: Any, indices: Any, options: ReadOptions) -> None:
        super().__init__(name, [], options)
        self._table = table
        self._indices = indices
        self.describe(table.schema)
        self.row_count = len(table if indices is None else indices)

    def plan(self) -> int:
        return 8 * sum(self._table.column(name).num_chunks for name in self.reads)

    def runs(self, start: int) -> Iterator[Run | str]:
        with contextlib.closing(Mappings()) as mappings:
            columns = [_Chunks(self, name, self._table.column(name), mappings) for name in self.reads]
            for first, stop in self._ranges(start, mappings):
                while first < stop:
                    places = [column.find(first) for column in columns]
                    length = min(stop - first, *(column.layout.length - at for column, at in places))
                    yield Run(places, length)
                    first += length

    def _ranges(self, start: int, mappings: Mappings) -> Iterator[tuple[int, int]]:
        if self._indices is None:
            yield start, len(self._table)
            return
        for chunk in self._indices.slice(start).iterchunks():
            numbers = Numbers(layout_of(chunk, mappings.wrap))
            for at in range(0, len(chunk), _INDICES_AT_ONCE):
                indices = numbers.cells(at, min(at + _INDICES_AT_ONCE, len(chunk)))
                for _, group in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
                    consecutive = [index for _, index in group]
                    yield consecutive[0], consecutive[-1] + 1


class _Chunks:
    def __init__(self, table: ArrowTable, name: str, chunked: Any, mappings: Mappings) -> None:
        self._column = functools.partial(table.column, name)
        self._chunked = chunked
        self._mappings = mappings
        self._starts = array("q", itertools.accumulate(map(len, chunked.iterchunks()), initial=0))
        self._last: tuple[int, Column] | None = None

    def find(self, row: int) -> tuple[Column, int]:
        number = bisect.bisect_right(self._starts, row) - 1
        if self._last is None or self._last[0] != number:
            self._last = number, self._column(layout_of(self._chunked.chunk(number), self._mappings.wrap))
        return self._last[1], row - self._starts[number]


class _StreamTable(ArrowTable):
    """Batches whose size is their producer's choice, and whose memory is counted as the caller's."""

    rereadable = False
    row_count = None

    def __init__(self, name: str, source: Any, options: ReadOptions) -> None:
        super().__init__(name, [], options)
        try:
            self._reader = pa.RecordBatchReader.from_stream(source)
        except pa.ArrowException as error:
            raise InputError(f"{name} is not a table with named columns: {error}") from error
        self.describe(self._reader.schema)

    def plan(self) -> int:
        return 0

    def runs(self, start: int) -> Iterator[Run | str]:
        yield from map(self.run_of, self._reader)
