"""All the inputs of a job as one stream of rows: --limit, --shard, bad rows and the scan.

`inputs` opens each file as a `Table`, by one of the `formats`; a table gives `Row`s.
"""

import os
import sys
import zlib
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from memfit.errors import InputError
from memfit.tables.answers import ANSWER, mismatch_note
from memfit.tables.blocks import RowBlock
from memfit.tables.columns import listed
from memfit.tables.fields import clean
from memfit.tables.inputs import Inputs, OpenInput
from memfit.tables.options import DEFAULT_MAX_ROW_BYTES
from memfit.tables.rejections import Rejections
from memfit.tables.row_estimate import estimate_rows
from memfit.tables.rows import HELD_FACTOR, PEAK_FACTOR, BadRow, ReadOptions, Row, RowOverLimit, Scan
from memfit.tables.scan import ColumnTypes, count_columns
from memfit.tables.storage.listing import Paths

_SHORT_ROW_BYTES = 64 << 10
# A budget that leaves less is all but spent on the imports. It only asks for the smallest one, so a scan then
# takes what ordinary files need.
_SMALLEST_ROOM_BYTES, _USUAL_BUFFER_BYTES = 4 << 20, 32 << 20


def open_source(
    inputs: Sequence[object], options: ReadOptions, spool_folder: Path | None = None, one_split: bool = False
) -> "Source":
    """Finds every input's format and columns from its first bytes, and reads no further.

    With `one_split`, for data that is learned from or scored on, not even a pattern may mix splits.
    """
    if not inputs:
        raise InputError("there is no input: name a file, or - for standard input")
    if sum(isinstance(source, str) and source == "-" for source in inputs) > 1:
        raise InputError("standard input can be read only once: give - once")
    if len(inputs) == 1 and isinstance(inputs[0], str | os.PathLike):
        options = replace(options, only_input=os.fsdecode(inputs[0]))
    return Source(Inputs(inputs, options, spool_folder, one_split), options)


class Source:
    def __init__(self, inputs: Inputs, options: ReadOptions) -> None:
        self._inputs, self._options = inputs, options
        # The most that reading holds, apart from the rows themselves and imports already done.
        self.buffer_bytes = inputs.buffer_bytes
        self.is_rereadable = not inputs.has_stream
        # The files that are read, which no output may replace, and the folders searched for them.
        self.paths: Iterable[Path] = Paths(inputs.paths)
        # Those, as `Row.file` names them, whose rows are lines of running text.
        self.plain_text_files: Container[str] = inputs.plain_text_files
        self.has_semicolons = inputs.all_semicolons  # between all cells, as where a comma marks decimals
        self.rules = tuple(sorted(inputs.rules))  # of all the tables, for a job's identity
        self.blank_lines = 0  # records that were left out before the last row read, so later rows moved up
        # Checksums, from the scan, of what an output may hold of where its rows came from.
        self.file_names = self.document_paths = 0
        self._limit = sys.maxsize if options.limit is None else options.limit
        self._wants_answers = not options.all_answers and any(ANSWER in asked for asked in options.wanted)
        self._mismatch: list[str] = []  # a note on the first answer whose offset is wrong
        self._scanned_rows: int | None = None
        # The names in --keep-columns that no input has shown yet. A later row of JSON may have one.
        self._unseen = set(options.keep_columns or ()).difference(inputs.spellings)
        if self._unseen and inputs.all_have_columns:
            self.close()
            self._refuse_unseen()

    @property
    def column_count(self) -> int:
        """Of the kept columns and their nested fields, as far as is known before the scan."""
        return count_columns(self._inputs.kept_types.result().values())

    @property
    def notes(self) -> list[str]:
        """What was detected that the user should hear of: an encoding, lines skipped above a header."""
        return self._inputs.notes + self._mismatch

    def identity(self) -> Any | None:
        """JSON that changes when the content does; None if the input cannot be read twice."""
        return None if self._inputs.has_stream or self._inputs.has_object else self._inputs.identity()

    def estimate_rows(self) -> int | None:
        """Roughly how many rows this shard has, from the start of the input; None for a stream."""
        if self._scanned_rows is not None:
            return self._scanned_rows
        rows = None if self._inputs.has_stream else estimate_rows(opened.table for opened in self._inputs)
        return None if rows is None else self._share(min(rows, self._limit))

    def scan(self, need_columns: bool, room_bytes: int | None = None) -> Scan:
        """Checks every row, counts them, finds the largest and, if `need_columns`, settles their types.

        A stream is left unread, unless `need_columns` cannot be met without copying it to disk.
        `room_bytes` is all that the budget has free. If the buffers or a row need more, the pass ends, and
        the largest row is taken to be at the row limit: no plan within that room fits then.
        """
        limit_bytes = max_row_bytes = self._options.max_row_bytes
        if room_bytes is not None:
            if room_bytes < _SMALLEST_ROOM_BYTES:
                room_bytes = min(self.buffer_bytes, _USUAL_BUFFER_BYTES) + PEAK_FACTOR * DEFAULT_MAX_ROW_BYTES
            limit_bytes = min(max_row_bytes, (room_bytes - self.buffer_bytes) // PEAK_FACTOR)
            if limit_bytes < min(max_row_bytes, _SHORT_ROW_BYTES):
                return Scan(None, {}, max_row_bytes)
        types = ColumnTypes()
        try:
            return self._scan(types if need_columns else None, limit_bytes)
        except RowOverLimit:
            if limit_bytes == max_row_bytes:
                raise
        return Scan(None, self._kept_columns(types), max_row_bytes)

    def read(self, skip: int = 0, is_checked: bool = False) -> Iterator[Row | BadRow]:
        """This shard's rows after the first `skip`. A bad row raises unless `skip_bad_rows` is on.

        `is_checked` says that the input is known to have its columns.
        """
        index, shards = self._options.shard
        limit_bytes = self._options.max_row_bytes
        due = index + skip * shards  # the number of the next row to give
        number = blank_lines = 0
        is_doubtful = not is_checked and (self._unseen or not self._inputs.is_settled)
        if is_doubtful and self._scanned_rows is None and self.is_rereadable:
            self.scan(False)  # or a misnamed JSON key would give a whole file of nulls before the error
        for opened in self._inputs:
            start = min(max(due - number, 0), opened.table.row_count or 0)
            first, number = number, number + start
            for row in self._rows(opened, limit_bytes, number, start):
                if number == due:
                    due += shards
                    if type(row) is Row:
                        row = clean(row, self._options, limit_bytes)
                    if type(row) is BadRow or self._wants_answers:
                        self._check(row, opened)
                    yield row
                number += 1
                del row  # or a large one would live on while the next is read
            blank_lines += opened.table.blank_lines
            if number > first:  # those after the last row of all move no row
                self.blank_lines = blank_lines
            blank_lines += opened.table.trailing_blank_lines
            if number >= self._limit:
                break
        if number:
            self._refuse_unseen()

    def read_blocks(self) -> Iterator[Row | BadRow | RowBlock]:
        """As `read`, but a format that can gives many rows at once, if no row has to be looked at here."""
        options = self._options
        if options.wanted or self._unseen or (options.limit, options.shard) != (None, (0, 1)):
            yield from self.read()
            return
        for opened in self._inputs:
            with opened.unchanged():
                for item in opened.table.blocks(options.max_row_bytes):
                    if type(item) is BadRow:
                        self._check(item, opened)
                    yield item

    def close(self) -> None:
        self._inputs.streams.close()

    def _scan(self, types: ColumnTypes | None, limit_bytes: int) -> Scan:
        options = self._options
        index, shards = options.shard
        number = rejected = largest_bytes = 0
        rejections, is_whole = Rejections(), True
        self.file_names = self.document_paths = 0
        for opened in self._inputs:
            table, infer = opened.table, None
            self.file_names = zlib.crc32(f"{table.name!a}".encode(), self.file_names)
            if table.document_path:
                self.document_paths = zlib.crc32(f"{table.document_path!a}".encode(), self.document_paths)
            if types and table.columns is None:  # JSON's are known only once every row has been seen
                table.spool(self._inputs.opening.scratch)
                infer = types.infer
            elif types and table.columns:
                names = table.columns if options.keep_columns is None else opened.kept.values()
                types.declare({name: table.columns[name] for name in names})
            is_whole &= table.rereadable
            for row in self._rows(opened, limit_bytes, number) if table.rereadable else ():
                if type(row) is Row:
                    row = clean(row, options, limit_bytes)
                if row.size_bytes > largest_bytes:
                    largest_bytes = row.size_bytes
                if isinstance(row, Row):
                    if row.held_bytes > HELD_FACTOR * largest_bytes:
                        largest_bytes = row.held_bytes // HELD_FACTOR
                    if infer:
                        infer(row)
                elif limit_bytes < min(row.size_bytes, options.max_row_bytes):
                    raise RowOverLimit(row.place)
                else:
                    rejections.add(row)
                    rejected += options.skip_bad_rows
                if (type(row) is BadRow or self._wants_answers) and number % shards == index:
                    self._check(row, opened)
                number += 1
                del row
            largest_bytes = max(largest_bytes, table.largest_record_bytes)
        if is_whole:
            rejections.refuse_if_most(rejected, number - rejected)
            self._scanned_rows = self._share(number)
            if number:
                self._refuse_unseen()
        if not self.is_rereadable or largest_bytes > options.max_row_bytes:
            largest_bytes = options.max_row_bytes
        return Scan(self._scanned_rows, self._kept_columns(types) if types else {}, largest_bytes)

    def _rows(
        self, opened: OpenInput, limit_bytes: int, number: int, start: int = 0
    ) -> Iterator[Row | BadRow]:
        """One input's rows, until `number`, which counts the rows of all inputs, reaches --limit."""
        if number >= self._limit:
            return
        table, is_first = opened.table, number == 0
        with opened.unchanged():
            rows = table.rows(limit_bytes, start)
            if self._options.limit is None and not self._unseen:
                yield from rows  # there is nothing to count, so the loop below finds no rows left
            for row in rows:
                number += 1
                if self._unseen and isinstance(row, Row) and table.columns is None:
                    self._unseen.difference_update(row.cells)
                yield row
                del row
                if number >= self._limit:
                    break
        if is_first or number < self._limit:
            table.check_columns()

    def _check(self, row: Row | BadRow, opened: OpenInput) -> None:
        """For each row of this shard."""
        if isinstance(row, BadRow):
            if not self._options.skip_bad_rows:
                with opened.unchanged():
                    raise row.error()
        elif self._wants_answers and not self._mismatch:
            answer = row.fields.get(ANSWER.role)
            if answer is not None and answer.mismatched:
                self._mismatch.append(mismatch_note(row))

    def _kept_columns(self, types: ColumnTypes) -> dict[str, Any]:
        """In the order of --keep-columns."""
        columns, spellings = types.result(), self._inputs.spellings
        if self._options.keep_columns is None:
            return columns
        asked = (one for name in self._options.keep_columns for one in (*spellings.get(name, ()), name))
        return {name: columns[name] for name in asked if name in columns}

    def _refuse_unseen(self) -> None:
        if self._unseen:
            known = self._inputs.known_columns
            present = f"; the columns are {listed(known)}" if known else ""
            raise InputError(
                f"--keep-columns names {listed(sorted(self._unseen))}, which no input has{present}"
            )

    def _share(self, rows: int) -> int:
        index, shards = self._options.shard
        return len(range(index, rows, shards))
