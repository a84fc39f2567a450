"""All the inputs of a job as one stream of rows: --limit, --shard, bad rows and the scan."""

import sys
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from memfit.errors import InputError
from memfit.tables.answers import ANSWER, mismatch_note
from memfit.tables.blocks import RowBlock
from memfit.tables.columns import listed
from memfit.tables.cost import Limits, Unusable
from memfit.tables.fields import bad_row, repair, repair_bytes
from memfit.tables.formats.csv_rows import CsvTable
from memfit.tables.formats.json_rows import JsonTable
from memfit.tables.formats.text_input import TextTable
from memfit.tables.listing import Paths
from memfit.tables.origin import StreamOrigin
from memfit.tables.rejections import Rejections
from memfit.tables.row_estimate import estimate_rows
from memfit.tables.rows import BadRow, LargeRowAhead, ReadOptions, Row, Scan, Source
from memfit.tables.scan import ColumnTypes, count_columns
from memfit.tables.table import Item, Opening
from memfit.tables.tables import Part, Tables


def open_source(
    inputs: Sequence[object], options: ReadOptions, spool_folder: Path | None = None, one_split: bool = False
) -> Source:
    """Finds every input's format and columns from its first bytes, and reads no further.

    With `one_split`, for data that is learned from or scored on, not even a pattern may mix splits.
    """
    if not inputs:
        raise InputError("there is no input: name a file, or - for standard input")
    if sum(isinstance(source, str) and source == "-" for source in inputs) > 1:
        raise InputError("standard input can be read only once: give - once")
    with ExitStack() as streams:
        tables = Tables(inputs, options, Opening(spool_folder, one_split), streams)
        source = _Inputs(tables, options, spool_folder, streams)
        if tables.all_have_columns:
            source.check_kept_columns()
        source.streams = streams.pop_all()
    return source


class _Inputs:
    def __init__(
        self, tables: Tables, options: ReadOptions, spool_folder: Path | None, streams: ExitStack
    ) -> None:
        self.streams = streams
        self._tables = tables
        self._options = options
        self._spool_folder = spool_folder
        self._limit = sys.maxsize if options.limit is None else options.limit
        self._word_roles = {w.role for alternative in options.wanted for w in alternative if w.words}
        unseen = set(options.keep_columns or ()).difference(tables.spellings)
        self._unseen = unseen and unseen.difference(tables.opened().spellings)
        self._scanned_rows: int | None = None
        self._wants_answers = any(ANSWER in alternative for alternative in options.wanted)
        self._mismatch: list[str] = []  # a note on the first
        self.blank_lines = 0

    @property
    def buffer_bytes(self) -> int:
        return self._tables.buffer_bytes

    @property
    def column_count(self) -> int:
        return count_columns(self._tables.kept_types.result().values())

    @property
    def notes(self) -> list[str]:
        return self._tables.notes + self._mismatch

    @property
    def paths(self) -> Iterable[Path]:
        return Paths(self._tables.paths)

    @property
    def is_rereadable(self) -> bool:
        return not self._tables.has_stream

    @property
    def plain_text_files(self) -> Container[str]:
        return self._tables.plain_text_files

    @property
    def has_semicolons(self) -> bool:
        return self._tables.opened().all_semicolons

    def identity(self) -> Any | None:
        return None if self._tables.has_stream or self._tables.has_object else self._tables.identity()

    def scan(self, need_columns: bool, room_bytes: int | None = None) -> Scan:
        if need_columns:
            self._spool_json_streams()
        types = ColumnTypes()
        index, shards = self._options.shard
        limits = Limits(self._options.max_row_bytes, self._options.max_row_bytes)
        number = rejected = largest = 0
        rejections, is_whole = Rejections(), True
        for part in self._tables:
            table = part.table
            is_whole &= table.rereadable
            if need_columns and table.columns is not None:
                names = table.columns if self._options.keep_columns is None else part.kept.values()
                types.declare({name: table.columns[name] for name in names})
            if not table.rereadable:
                continue
            infer = need_columns and table.columns is None
            for item in self._items(part, limits, number):
                if not isinstance(item, LargeRowAhead):
                    if isinstance(item, Row) and (extra := repair_bytes(item, self._word_roles)):
                        item = self._repaired(item, extra, limits)
                    if isinstance(item, Row):
                        if infer:
                            types.infer(item)
                        if self._wants_answers and number % shards == index:
                            self._note_mismatch(item)
                    elif self._options.skip_bad_rows:
                        rejections.add(item)
                        rejected += 1
                    elif number % shards == index:
                        self._refuse_unless_skipped(item, part)
                    number += 1
                    held = item.held_bytes // 4 if isinstance(item, Row) else len(item.raw)
                    largest = max(largest, item.size_bytes, held)
                del item
        columns = types.result()
        if is_whole:
            rejections.refuse_if_most(rejected, number - rejected)
            self._scanned_rows = len(range(index, number, shards))
            if number:
                self.check_kept_columns()
        if self._options.keep_columns is not None:
            spellings = self._tables.spellings
            asked = (one for name in self._options.keep_columns for one in (*spellings.get(name, ()), name))
            columns = {name: columns[name] for name in asked if name in columns}
        limit = self._options.max_row_bytes
        return Scan(self._scanned_rows, columns, min(largest, limit) if is_whole else limit)

    def read(self, skip: int = 0) -> Iterator[Row | BadRow]:
        index, shards = self._options.shard
        limits = Limits(self._options.max_row_bytes, self._options.max_row_bytes)
        due = index + skip * shards  # the number of the next row to give
        word_roles, wants_answers = self._word_roles, self._wants_answers
        number = blank_lines = 0
        if self._scanned_rows is None:
            list(self._look_for_columns(limits))
        for part in self._tables:
            start = min(max(due - number, 0), part.table.row_count or 0)
            first, number = number, number + start
            for item in self._items(part, limits, number, start):
                if isinstance(item, LargeRowAhead):
                    continue
                if number == due:
                    due += shards
                    if type(item) is Row and (extra := repair_bytes(item, word_roles)):
                        item = self._repaired(item, extra, limits)
                    if type(item) is BadRow:
                        self._refuse_unless_skipped(item, part)
                    elif wants_answers and type(item) is Row:
                        self._note_mismatch(item)
                    yield item
                number += 1
                del item
            if isinstance(part.table, TextTable):
                blank_lines += part.table.blank_lines
            if number > first:  # those after the last row of all move no row
                self.blank_lines = blank_lines
            if isinstance(part.table, TextTable):
                blank_lines += part.table.trailing_blank_lines
            if number >= self._limit:
                break
        if number:
            self.check_kept_columns()

    def read_blocks(self) -> Iterator[Row | BadRow | RowBlock]:
        options = self._options
        if (
            not self._tables.opened().all_csv
            or options.wanted
            or (options.limit, options.shard) != (None, (0, 1))
        ):
            yield from self.read()
            return
        for part in self._tables:
            assert isinstance(part.table, CsvTable)
            part.check_unchanged()
            for item in part.table.blocks():
                if type(item) is BadRow:
                    self._refuse_unless_skipped(item, part)
                if not isinstance(item, LargeRowAhead):
                    yield item
            part.check_unchanged()

    def estimate_rows(self) -> int | None:
        if self._scanned_rows is not None:
            return self._scanned_rows
        rows = None if self._tables.has_stream else estimate_rows(part.table for part in self._tables)
        index, shards = self._options.shard
        return None if rows is None else len(range(index, min(rows, self._limit), shards))

    def close(self) -> None:
        self.streams.close()

    def check_kept_columns(self) -> None:
        if self._unseen:
            known = self._tables.known_columns
            present = f"; the columns are {listed(known)}" if known else ""
            raise InputError(
                f"--keep-columns names {listed(sorted(self._unseen))}, which no input has{present}"
            )

    def _items(self, part: Part, limits: Limits, number: int, start: int = 0) -> Iterator[Item]:
        """One input's items, until `number`, which counts the rows of all inputs, reaches the limit."""
        if number >= self._limit:
            return
        first_input = number == 0
        part.check_unchanged()
        try:
            items = part.table.rows(limits.large_row_bytes, start)
            if self._options.limit is None and not self._unseen:
                yield from items  # there is nothing to count, so the loop below finds no items left
            for item in items:
                if not isinstance(item, LargeRowAhead):
                    number += 1
                    if isinstance(item, Row) and self._unseen and part.table.columns is None:
                        self._unseen.difference_update(item.cells)
                yield item
                del item
                if number >= self._limit:
                    break
        except InputError:
            part.check_unchanged()
            raise
        part.check_unchanged()
        if isinstance(part.table, JsonTable) and (first_input or number < self._limit):
            part.table.check_columns()

    def _look_for_columns(self, limits: Limits) -> Iterator[LargeRowAhead]:
        """Without a scan, a misnamed JSON key would give a whole file of nulls before the error."""
        first = self._tables.held[0]
        table = first.table
        if not isinstance(table, JsonTable) or not table.rereadable:
            return
        alone = self._tables.count == 1
        if table.settled and not (alone and self._unseen):
            return
        rows = 0
        for item in self._items(first, limits, 0):
            if isinstance(item, LargeRowAhead):
                yield item
                continue
            if isinstance(item, BadRow) and not self._options.skip_bad_rows:
                return
            if table.settled and not (alone and self._unseen):
                return
            rows += 1
            del item
        if alone and rows:
            self.check_kept_columns()

    def _spool_json_streams(self) -> None:
        """JSON has no header: its columns are known only once every row has been seen."""
        for part in self._tables.held.values():
            if isinstance(part.table, JsonTable) and isinstance(part.table.text.origin, StreamOrigin):
                part.table.text.origin.spool(self._spool_folder)

    def _repaired(self, row: Row, extra_bytes: int, limits: Limits) -> Row | BadRow:
        try:
            if row.held_bytes + extra_bytes > limits.max_held_bytes:
                raise Unusable(
                    limits.too_costly(row.held_bytes + extra_bytes, "a cleaned copy of its text needs")
                )
            repair(row, self._word_roles)
        except Unusable as error:
            return bad_row(row, str(error))
        return row

    def _note_mismatch(self, row: Row) -> None:
        answer = row.fields.get(ANSWER.role)
        if answer is not None and answer.mismatched and not self._mismatch:
            self._mismatch.append(mismatch_note(row))

    def _refuse_unless_skipped(self, bad: BadRow, part: Part) -> None:
        if not self._options.skip_bad_rows:
            part.check_unchanged()  # a file that is being rewritten looks malformed
            raise bad.error()
