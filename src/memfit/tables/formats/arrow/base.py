"""What all Arrow inputs share: checking the chosen columns, and making rows a few at a time."""

import contextlib
import struct
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat
from operator import add
from pathlib import Path
from typing import Any, Final, NamedTuple

import pyarrow as pa

from memfit.errors import InputError
from memfit.tables.formats.arrow import types
from memfit.tables.formats.arrow.class_names import class_names, named
from memfit.tables.formats.arrow.columns import Column
from memfit.tables.formats.arrow.layout import ArrayBuffers, Damaged, layout_of
from memfit.tables.formats.arrow.nested import column_for, is_readable
from memfit.tables.rows import BYTES_PER_VALUE, LARGE_ROW_AHEAD, BadRow, ReadOptions, Row
from memfit.tables.table import Item, Selection, Table

# Rows are made together while they weigh no more than this; a larger one is made alone.
_WINDOW_BYTES: Final = 64 << 10
_WINDOW_ROWS: Final = 256
_OPENING_BYTES: Final = 1000
_ROW_OBJECT_BYTES: Final = 400  # a Row and its `fields`

# A window's rows, and library pages first touched by reading. To measure again, run
# pytest -s tests/tables/test_arrow_memory.py.
_BASE_BYTES: Final = 2 << 20
_NODE_BYTES: Final = 2 << 10
_LEVELS_BYTES: Final = 512 << 10


class Run(NamedTuple):
    """Consecutive rows: each column that is read, with the place in it where they start."""

    columns: Sequence[tuple[Column, int]]
    length: int


class ArrowTable(Table, ABC):
    """A `Table`, given its runs."""

    rereadable = True
    folder = None
    row_count: int | None

    def __init__(self, name: str, paths: Sequence[Path], options: ReadOptions) -> None:
        self.name = name
        self.paths = paths
        self.options = options
        self.notes: list[str] = []
        self.columns: Mapping[str, Any] = {}
        self.buffer_bytes = 0
        self.selection = Selection({}, ())
        self.reads: tuple[str, ...] = ()  # the selected columns, each once
        self._step = _WINDOW_ROWS
        self._class_names: dict[str, dict[int, str]] = {}

    @abstractmethod
    def plan(self) -> int:
        """The most that `runs` holds for `reads`."""

    @abstractmethod
    def runs(self, start: int) -> Iterator[Run | str]:
        """A str stands for one row that was not read, and says why."""

    def describe(self, schema: Any) -> None:
        self.columns = dict(zip(schema.names, schema.types, strict=True))
        if any(ask.named for alternative in self.options.wanted for ask in alternative):
            self._class_names = class_names((schema.metadata or {}).get(b"huggingface", b""))
        if len(self.columns) < len(schema):
            twice = next(name for name in self.columns if schema.names.count(name) > 1)
            raise InputError(f"{self.name} has two columns named {twice!r}: rename one")

    def select(self, selection: Selection) -> None:
        self.selection = selection
        self.reads = tuple(dict.fromkeys((*selection.fields.values(), *selection.cells)))
        for name in self.reads:
            if not is_readable(self.columns[name]):
                raise InputError(
                    f"{self.name}: the column {name!r} has a type that memfit cannot read "
                    f"({self.columns[name]}): cast it, or leave it out with --keep-columns"
                )
        kinds = [self.columns[name] for name in self.reads]
        with self.reading():
            self.buffer_bytes = (
                self.plan()
                + _BASE_BYTES
                + _NODE_BYTES * sum(map(types.count_nodes, kinds))
                + _LEVELS_BYTES * sum(map(pa.types.is_dictionary, kinds))
            )

    def column(self, name: str, layout: ArrayBuffers) -> Column:
        return column_for(layout, self.columns[name], as_text=name in self.selection.fields.values())

    def run_of(self, batch: Any) -> Run:
        return Run([(self.column(name, layout_of(batch.column(name))), 0) for name in self.reads], len(batch))

    def rows(self, large_row_bytes: int, start: int = 0) -> Iterator[Item]:
        line = start + 1
        with self.reading():
            for run in self.runs(start):
                if isinstance(run, str):
                    yield BadRow(self.name, line, "row", run, "")
                    line += 1
                    continue
                yield from self._rows_of(run, line, large_row_bytes)
                line += run.length
                del run  # or its batch would live on while the next is read

    def too_large(self) -> str:
        return f"it is larger than the limit of {self.options.max_row_bytes:,} bytes: raise --max-row-bytes"

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (Damaged, pa.ArrowException, OSError, struct.error, IndexError, UnicodeDecodeError) as error:
            if isinstance(error, OSError) and error.errno:
                raise InputError(f"cannot read {self.name}: {error.strerror}") from error
            if not self.paths:
                raise InputError(f"cannot read {self.name}: {error}") from error
            raise InputError(f"{self.name} is damaged, cut short or in another format: {error}") from error

    def _rows_of(self, run: Run, line: int, large_row_bytes: int) -> Iterator[Item]:
        limit = self.options.max_row_bytes
        most_values = limit // BYTES_PER_VALUE
        light = min(_WINDOW_BYTES, large_row_bytes, limit)
        at = alone_until = 0
        while at < run.length:
            count = 1 if at < alone_until else min(self._step, run.length - at)
            cap = most_values if count == 1 else light // BYTES_PER_VALUE
            weights = [column.weigh(first + at, first + at + count, cap) for column, first in run.columns]
            size, values = map(sum, zip(*weights, strict=True))
            weight = size + BYTES_PER_VALUE * values
            if count > 1 and weight > light:
                self._step = count // 2
                continue
            if 2 * weight <= light and count == self._step:
                self._step = min(2 * count, _WINDOW_ROWS)
            made: list[Row | BadRow]
            if size > limit:
                made = [self._bad(run, at, line, self.too_large())]
            elif values > most_values:
                reason = f"it holds more than {most_values:,} values: raise --max-row-bytes"
                made = [self._bad(run, at, line, reason)]
            else:
                if weight > large_row_bytes:
                    yield LARGE_ROW_AHEAD
                try:
                    made = self._make(run, at, count, line)
                except UnicodeDecodeError:
                    if count > 1:
                        alone_until = at + count
                        continue
                    made = [self._bad(run, at, line, "it holds text that is not valid UTF-8")]
            made.reverse()
            while made:
                yield made.pop()  # so that no row is kept here once the job is done with it
            at += count

    def _make(self, run: Run, at: int, count: int, line: int) -> list[Row | BadRow]:
        """A column at a time, which leaves the loops over rows to C."""
        fields, kept = self.selection.fields, self.selection.cells
        cells, plain = {}, {}
        held: Iterator[int] = repeat(_ROW_OBJECT_BYTES + sys.getsizeof(dict(zip(kept, kept, strict=True))))
        for name, (column, first) in zip(self.reads, run.columns, strict=True):
            values = cells[name] = plain[name] = column.cells(first + at, first + at + count)
            if set(map(type, values)) == {str}:
                held = map(add, held, [value.__sizeof__() + 16 for value in values])
            else:
                held = map(add, held, list(map(held_bytes, values)))
                if name in fields.values():
                    plain[name] = list(map(_plain, values))
                    if name in self._class_names:
                        plain[name] = [named(value, self._class_names[name]) for value in plain[name]]
        return list(
            map(
                Row,
                repeat(self.name),
                range(line + at, line + at + count),
                repeat("row"),
                _dicts({role: plain[name] for role, name in fields.items()}, count),
                _dicts({name: cells[name] for name in kept}, count),
                held,
            )
        )

    def _bad(self, run: Run, at: int, line: int, reason: str) -> BadRow:
        openings = (column.opening(first + at, _OPENING_BYTES) for column, first in run.columns)
        return BadRow(self.name, line + at, "row", reason, next(filter(None, openings), ""))


def held_bytes(value: Any) -> int:
    """The memory that a cell keeps alive, with the allocator's rounding."""
    if isinstance(value, list):
        return sys.getsizeof(value) + 16 + sum(map(held_bytes, value))
    if isinstance(value, dict):
        return sys.getsizeof(value) + 16 + sum(map(held_bytes, value)) + sum(map(held_bytes, value.values()))
    if isinstance(value, str | bytes | int | float):
        return sys.getsizeof(value) + 16
    return 0 if value is None else sys.getsizeof(value) + 144  # and what it wraps: ticks, a spelling


def _dicts(columns: dict[str, list[Any]], count: int) -> list[dict[str, Any]]:
    if not columns:
        return [{} for _ in range(count)]
    if len(columns) == 1:
        ((name, values),) = columns.items()
        return [{name: value} for value in values]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _plain(value: Any) -> Any:
    if isinstance(value, list) and any(type(item) is not str for item in value):
        return [_plain(item) for item in value]
    if isinstance(value, str):
        return str(value)  # not a Level
    return value.tolist() if hasattr(value, "tolist") else value
