"""Tables that a Python caller holds: pyarrow's, a `datasets.Dataset`, and any other Arrow stream.

Their libraries are looked up among the modules that the caller has loaded, and never imported here.
"""

import bisect
import contextlib
import functools
import itertools
import sys
from array import array
from collections.abc import Callable, Iterator
from typing import Any, Final

import pyarrow as pa

from memfit.errors import InputError
from memfit.tables.formats.arrow.base import ArrowTable, Run
from memfit.tables.formats.arrow.buffers import MappedBuffer, MappedFiles
from memfit.tables.formats.arrow.columns import Column, column_of
from memfit.tables.formats.arrow.frames import PandasTable, PolarsTable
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

    def runs(self, start: int) -> Iterator[Run]:
        with contextlib.closing(MappedFiles()) as files:
            opened = functools.partial(column_of, wrap=functools.partial(MappedBuffer, files))
            finders = [_finder(self._table.column(name), opened) for name in self.reads]
            for first, stop in self._ranges(start, opened):
                while first < stop:
                    places = [find(first) for find in finders]
                    length = min(stop - first, *(column.length - at for column, at in places))
                    yield Run(places, length)
                    first += length

    def _ranges(self, start: int, opened: Callable[[Any], Column]) -> Iterator[tuple[int, int]]:
        if self._indices is None:
            yield start, len(self._table)
            return
        for numbers in map(opened, self._indices.slice(start).iterchunks()):
            for at in range(0, numbers.length, _INDICES_AT_ONCE):
                indices = numbers.cells(at, min(at + _INDICES_AT_ONCE, numbers.length))
                for _, group in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
                    consecutive = [index for _, index in group]
                    yield consecutive[0], consecutive[-1] + 1


def _finder(chunked: Any, opened: Callable[[Any], Column]) -> Callable[[int], tuple[Column, int]]:
    """From a row's number to its chunk, and its place in that."""
    starts = array("q", itertools.accumulate(map(len, chunked.iterchunks()), initial=0))
    chunk = functools.lru_cache(1)(lambda number: opened(chunked.chunk(number)))

    def find(row: int) -> tuple[Column, int]:
        number = bisect.bisect(starts, row) - 1
        return chunk(number), row - starts[number]

    return find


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

    def runs(self, start: int) -> Iterator[Run]:
        yield from map(self.run_of, self._reader)
