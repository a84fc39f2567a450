"""What all Arrow inputs share: checking the chosen columns, and making rows a few at a time."""

import contextlib
import json
import struct
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import repeat
from operator import add
from pathlib import Path
from typing import Any, Final, NamedTuple

import pyarrow as pa

from memfit.errors import InputError
from memfit.tables.cost import BLOCK_BYTES, ROW_BYTES, too_large, weigh
from memfit.tables.formats.arrow import types
from memfit.tables.formats.arrow.buffers import Damaged
from memfit.tables.formats.arrow.columns import Allowance, Column, OverAllowance, column_of, dicts
from memfit.tables.rows import BYTES_PER_VALUE, BadRow, ReadOptions, Row
from memfit.tables.table import Selection, Table

# Rows are made together while their size is no more than this, and each is given the size of them all: every
# plan has room for that much. A larger row is made alone, and has its own size.
_WINDOW_BYTES: Final = (64 << 10) - 1
_WINDOW_ROWS: Final = 256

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

    columns: Mapping[str, Any]
    paths: Sequence[Path]
    notes: list[str]

    def __init__(self, name: str, paths: Sequence[Path], options: ReadOptions) -> None:
        self.name, self.paths, self.options, self.notes = name, paths, options, []
        self.reads: tuple[str, ...] = ()  # the selected columns, each once
        self._window_rows = _WINDOW_ROWS
        self._class_names: dict[str, dict[int, str]] = {}

    @abstractmethod
    def plan(self) -> int:
        """The most that `runs` holds for `reads`."""

    @abstractmethod
    def runs(self, start: int) -> Iterator[Run | None]:
        """None stands for one row that was not read, being over --max-row-bytes."""

    def describe(self, schema: Any) -> None:
        self.columns = dict(zip(schema.names, schema.types, strict=True))
        if any(column.named for alternative in self.options.wanted for column in alternative):
            self._class_names = _class_names((schema.metadata or {}).get(b"huggingface", b""))
        if len(self.columns) < len(schema):
            twice = next(name for name in self.columns if schema.names.count(name) > 1)
            raise InputError(f"{self.name} has two columns named {twice!r}: rename one")

    def select(self, selection: Selection) -> None:
        self.selection = selection
        self.reads = tuple(dict.fromkeys((*selection.fields.values(), *selection.cells)))
        self._row_bytes = ROW_BYTES + BLOCK_BYTES + sys.getsizeof(dict.fromkeys(selection.cells))
        self.buffer_bytes = _BASE_BYTES
        for name in self.reads:
            if not types.is_readable(type := self.columns[name]):
                is_copied = bool(selection.fields) and name not in selection.fields.values()
                raise InputError(
                    f"{self.name}: the column {name!r} has a type that memfit cannot read ({type}): cast it"
                    + ", or leave it out with --keep-columns" * is_copied
                )
            self.buffer_bytes += _NODE_BYTES * types.count_nodes(
                type
            ) + _LEVELS_BYTES * pa.types.is_dictionary(type)
        # The task reads a column of binary as UTF-8, and it is written as text too.
        leaves = {name: types.leaves(types.plain(self.columns[name])) for name in selection.fields.values()}
        self._decoded = {name for name, found in leaves.items() if any(map(types.is_bytes, found))}
        with self.reading():
            self.buffer_bytes += self.plan()

    def run_of(self, batch: Any) -> Run:
        return Run([(column_of(batch.column(name)), 0) for name in self.reads], len(batch))

    def rows(self, limit_bytes: int, start: int = 0) -> Iterator[Row | BadRow]:
        line = start + 1
        with self.reading():
            for run in self.runs(start):
                if run is None:
                    yield BadRow(self.name, line, "row", too_large(limit_bytes), "", sys.maxsize)
                else:
                    yield from self._rows_of(run, line, limit_bytes)
                line += 1 if run is None else run.length
                del run  # or its batch would live on while the next is read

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

    def _rows_of(self, run: Run, line: int, limit_bytes: int) -> Iterator[Row | BadRow]:
        at = 0
        while at < run.length:
            count = min(self._window_rows, run.length - at)
            allowance = Allowance(limit_bytes if count == 1 else min(_WINDOW_BYTES, limit_bytes))
            try:
                made: list[Row | BadRow] = [*self._make(run, at, count, line, allowance)]
            except (OverAllowance, UnicodeDecodeError):
                if count > 1:
                    self._window_rows = count // 2
                    continue
                openings = (column.opening(first + at) for column, first in run.columns)
                opening = next(filter(None, openings), "")
                made = [BadRow(self.name, line + at, "row", _fault(allowance), opening, allowance.size_bytes)]
            if count == self._window_rows < _WINDOW_ROWS and 2 * allowance.size_bytes <= _WINDOW_BYTES:
                self._window_rows = min(2 * count, _WINDOW_ROWS)
            made.reverse()
            while made:
                yield made.pop()  # so that no row is kept here once the job is done with it
            at += count

    def _make(self, run: Run, at: int, count: int, line: int, allowance: Allowance) -> Iterator[Row]:
        """A column at a time, which leaves the loops over rows to C."""
        fields, kept = self.selection.fields, self.selection.cells
        cells, plain = {}, {}
        held: Iterator[int] = repeat(self._row_bytes)
        for name, (column, first) in zip(self.reads, run.columns, strict=True):
            values = cells[name] = plain[name] = column.cells(first + at, first + at + count, allowance)
            if set(map(type, values)) == {str}:
                held = map(add, held, [value.__sizeof__() + BLOCK_BYTES for value in values])
                continue
            if name in fields.values():
                plain[name] = list(map(_plain, values))
                if name in self._decoded:
                    values = cells[name] = plain[name]
                if names := self._class_names.get(name):
                    plain[name] = [_named(value, names) for value in plain[name]]
            held = map(add, held, list(map(weigh, values)))
        by_role = dicts(list(fields), [plain[name] for name in fields.values()], count)
        by_name = dicts(kept, [cells[name] for name in kept], count)
        lines, size = range(line + at, line + at + count), repeat(allowance.size_bytes)
        return map(Row, repeat(self.name), lines, repeat("row"), by_role, by_name, held, repeat(False), size)


def _fault(allowance: Allowance) -> str:
    if allowance.stored_bytes > allowance.limit_bytes:
        return too_large(allowance.limit_bytes)
    if allowance.value_bytes > allowance.limit_bytes:
        return (
            f"it holds more than {allowance.limit_bytes // BYTES_PER_VALUE:,} values: raise --max-row-bytes"
        )
    return "it holds text that is not valid UTF-8"


def _plain(value: Any) -> Any:
    """A cell as a task takes it. Raises UnicodeDecodeError."""
    if isinstance(value, list) and set(map(type, value)) != {str}:
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, str | bytes):
        return value.decode() if isinstance(value, bytes) else str(value)  # not a Level
    return value.tolist() if hasattr(value, "tolist") else value


@lru_cache(1)  # a folder's parts all say the same
def _class_names(metadata: bytes) -> dict[str, dict[int, str]]:
    """The names that `datasets` keeps in a schema, for each column of `ClassLabel`s or of lists of them."""
    found = {}
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        for column, feature in json.loads(metadata)["info"]["features"].items():
            item = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if isinstance(item, dict) and item.get("_type") == "ClassLabel":
                found[column] = dict(enumerate(map(str, item["names"])))
    return found


def _named(numbers: Any, names: dict[int, str]) -> Any:
    """A number with no name, such as the -1 of an unlabelled row, stays a number."""
    if type(numbers) is not list:
        return names.get(numbers, numbers) if type(numbers) is int else numbers
    return [names.get(item, item) if type(item) is int else item for item in numbers]
