"""One reading of the rows under a table's header.

A row with at most one quoted cell is split by `str` methods, since `csv.reader` takes two to three times as
long on quoted paragraphs.
"""

import csv
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain, repeat
from sys import getsizeof
from typing import Final

from memfit.errors import InputError
from memfit.tables.blocks import RowBlock
from memfit.tables.cost import BLOCK_BYTES, ROW_BYTES, excerpt, release, row_size, tidy, too_large
from memfit.tables.formats.csv_cells import NO_DELIMITER, CellReader, around_one_quoted
from memfit.tables.formats.csv_header import Header
from memfit.tables.formats.text_input import NOT_UTF8, TextTable
from memfit.tables.rows import BadRow, Row, RowOverLimit
from memfit.tables.streams import CHUNK_BYTES

_ENDS: Final = b"\r\n"
_LINE_END: Final = re.compile(rb"\r\n?|\n")
_PIECE: Final = re.compile(rb"(?!\Z)[^\r\n]{0,%d}(?:\r\n?|\n)?" % CHUNK_BYTES)
_BLOCK_BYTES: Final = 64 << 10
_HOW_TO_QUOTE: Final = 'put the whole cell in quotes, and double each quote inside it ("")'
_UNCLOSED: Final = f"a quote opens here and is never closed: {_HOW_TO_QUOTE}"
_TEXT_AFTER_QUOTE: Final = f"text follows a closing quote: {_HOW_TO_QUOTE}"


def pieces_of(data: bytes | bytearray) -> Iterator[bytes]:
    """As `TextInput.pieces` gives them."""
    return (match[0] for match in _PIECE.finditer(data))


class CsvRows:
    def __init__(self, table: TextTable, header: Header, pieces: Iterator[bytes], limit_bytes: int) -> None:
        self._table, self._header, self._limit_bytes = table, header, limit_bytes
        self._width, self._quoting = len(header.names), header.quoting
        self._delimiter = (header.delimiter or "\n").encode()  # a line of one column is not split
        self._escape = table.options.escape_char or ""
        self._reader = CellReader(header.delimiter or NO_DELIMITER, header.padded, self._width, self._escape)
        self._backslashed = re.compile(rb'(?:\A|%b)"[^"]*\\"' % re.escape(self._delimiter))
        self._filled = re.compile(rb"[^\s%b]" % re.escape(self._delimiter))
        # Files that were joined with cat repeat their header. In one column it could be a text.
        self._last_heading = header.cells[-1] if len(header.cells) > 1 and header.is_in_file else None
        self._index = index = {name: at for at, name in enumerate(header.names)}
        self._fields = [(role, index[name]) for role, name in table.selection.fields.items()]
        self._cells = [(name, index[name]) for name in table.selection.cells]
        self._used = sorted({at for _, at in self._fields + self._cells})
        self._fixed_bytes = ROW_BYTES + getsizeof(dict(self._cells)) + BLOCK_BYTES * (len(self._used) + 2)
        self._line = 0  # lines finished
        self._blanks = 0
        self._doubtful_line = 0  # it ended in \", which closes its last cell unless it is an escape
        self._file = pieces
        self._again: Iterator[bytes] = iter(())  # lines that an unclosed quote took, to be read again

    def rows(self) -> Iterator[Row | BadRow]:
        self._pass_header()
        yield from self._rows(self._file)
        self._table.trailing_blank_lines = self._blanks - self._table.blank_lines

    def blocks(self) -> Iterator[Row | BadRow | RowBlock]:
        self._pass_header()
        while True:
            lines, size = [], 0
            for piece in self._file:
                lines.append(piece)
                if (size := size + len(piece)) >= _BLOCK_BYTES:
                    break
            if not lines:
                return
            if block := self._block(lines):
                yield block
            else:
                self._again = iter(lines)
                yield from self._rows(iter(()))

    def _block(self, lines: list[bytes]) -> RowBlock | None:
        """Unless a line has a quote, is blank, long or not UTF-8, or has another number of cells."""
        delimiter, width, first = self._header.delimiter, self._width, self._line + 1
        data = b"".join(lines).replace(b"\r\n", b"\n")
        if (
            delimiter is None
            or self._header.padded
            or any(mark in data for mark in b'"\r\xff')
            or (self._last_heading is not None and self._delimiter + self._last_heading.encode() in data)
            or data.count(b"\n") != len(lines)
            or max(map(len, lines)) > self._limit_bytes
            or set(map(bytes.count, lines, repeat(self._delimiter))) != {width - 1}
            or re.search(rb"\n[\s%b]" % re.escape(self._delimiter), b"\n" + data)
        ):
            return None
        cells = data[:-1].decode().replace("\n", delimiter).split(delimiter)
        self._line += len(lines)
        self._table.blank_lines = max(self._table.blank_lines, self._blanks)

        def row(at: int) -> Row:
            own = cells[at * width : (at + 1) * width]
            return self._row(first + at, own, len(delimiter.join(own).encode()))

        numbers = range(first, self._line + 1)
        return RowBlock(numbers, self._index, lambda name: cells[self._index[name] :: width], row)

    def _pass_header(self) -> None:
        while self._line < self._header.lines:
            self._line += next(self._file, b"\n")[-1] in _ENDS

    def _rows(self, rest: Iterator[bytes]) -> Iterator[Row | BadRow]:
        """Those that start in the lines to be read again, and then in `rest`."""
        table, width, dialect = self._table, self._width, self._reader.dialect
        delimiter, blanks = dialect.delimiter, b" \t\n\r\v\f" + self._delimiter
        escape, last_heading, last = self._escape or '\\"', self._last_heading, len(self._header.cells) - 1
        short_bytes = -1 if self._header.padded else self._limit_bytes
        while piece := next(self._again, b"") or next(rest, b""):
            if (
                piece[-1] in _ENDS
                and len(piece) <= short_bytes
                and (piece[0] not in blanks or self._filled.search(piece))
            ):
                try:
                    text = (line := piece.rstrip(_ENDS)).decode()
                    if '"' not in text or (self._quoting == "none" and '\\"' not in text):
                        cells = text.split(delimiter, width)
                    elif self._quoting == "none" or self._doubtful_line or escape in text:
                        cells = []
                    else:
                        cells = around_one_quoted(text, delimiter) or next(csv.reader((text,), dialect))
                except (UnicodeDecodeError, csv.Error):
                    cells = []
                if len(cells) == width and cells[last] != last_heading:
                    self._line += 1
                    if self._blanks > table.blank_lines:
                        table.blank_lines = self._blanks
                    yield self._row(self._line, cells, len(line))
                    continue
            for row in self._any_row(piece):
                table.blank_lines = max(table.blank_lines, self._blanks)
                yield row
                del row

    def _row(self, line: int, cells: list[str], stored_bytes: int) -> Row:
        held_bytes = self._fixed_bytes
        for at in self._used:
            held_bytes += cells[at].__sizeof__()
        fields, kept = {}, {}  # comprehensions would each cost a call
        for role, at in self._fields:
            fields[role] = cells[at] or None
        for name, at in self._cells:
            kept[name] = cells[at]
        size_bytes = stored_bytes if held_bytes < CHUNK_BYTES else row_size(stored_bytes, held_bytes)
        return Row(self._table.name, line, "line", fields, kept, held_bytes, False, size_bytes)

    def _any_row(self, piece: bytes) -> Iterator[Row | BadRow]:
        """The row that starts with `piece`: long, of several lines, blank or broken."""
        table, reader, line = self._table, self._reader, self._line + 1
        raw, pieces = bytearray(), self._pieces_of_row(piece)
        for piece in pieces:
            raw += piece
            if len(raw) > self._limit_bytes + len(_ENDS):
                break
        size_bytes = len(raw) - len(piece) + len(piece.rstrip(_ENDS))
        has_lines = self._line - (piece[-1] in _ENDS) >= line
        first_end = end.end() if has_lines and (end := _LINE_END.search(raw)) else len(raw)
        has_rows = has_lines and self._reads_as_separate_rows(raw)
        if size_bytes > self._limit_bytes and not (has_rows and first_end <= self._limit_bytes):
            reason = too_large(self._limit_bytes) + ", unless a quote here is never closed" * has_lines
            bad = BadRow(table.name, line, "line", reason, excerpt(raw), size_bytes)
            release(raw)
            yield bad  # before the rest is passed over: the job may stop here
            deque(pieces, 0)
            if self._line > line and (reader.is_open or reader.is_broken):
                raise RowOverLimit(f"{table.name}, line {line}: {_UNCLOSED}")
            return
        is_broken = reader.is_open or reader.is_broken or has_rows
        self._check_backslashes(line, raw, is_broken or self._quoting == "none")
        fault = None
        if is_broken:
            self._again, self._line = chain(pieces_of(raw[first_end:]), self._again), line
            del raw[first_end:]
            if self._quoting == "unknown":
                self._quoting = "none"
                table.text.note(f"{table.name}: from line {line}, quotes were read as ordinary characters")
            elif has_lines or reader.is_open:
                fault = _UNCLOSED
            elif self._header.delimiter:
                fault = _TEXT_AFTER_QUOTE
        if not self._filled.search(raw):
            self._table.text.held(len(raw))
            self._blanks += raw[0] not in _ENDS or self._width == 1  # it may be how a row of nulls was saved
            return
        cells = fault or self._cut(line, raw, literal=is_broken or self._quoting == "none")
        start = excerpt(raw)
        release(raw)
        if isinstance(cells, str):
            yield BadRow(table.name, line, "line", cells, start, size_bytes)
        elif self._is_header(cells):
            table.text.note(f"{table.name}: rows that repeat the header were skipped")
        else:
            yield self._row(line, cells, size_bytes)

    def _pieces_of_row(self, piece: bytes) -> Iterator[bytes]:
        self._reader.reset()
        while piece:
            if self._quoting != "none":
                self._reader.follow(piece)
            ends_line = piece[-1] in _ENDS
            self._line += ends_line
            yield piece
            if ends_line and (self._reader.is_broken or not self._reader.is_open):
                return
            piece = next(self._again, b"") or next(self._file, b"")

    def _check_backslashes(self, line: int, raw: bytearray, is_broken: bool) -> None:
        """Not just a bad row: in a file that escapes so, other rows would be misread with no sign of it."""
        if self._table.options.escape_char is not None:
            return
        if self._doubtful_line and raw.count(b'"') % 2:  # the rest of that line's cell
            line = self._doubtful_line
        elif b'\\"' not in raw or not self._backslashed.search(raw):
            return
        elif not is_broken:
            self._doubtful_line = line if raw[-4:].rstrip(_ENDS).endswith(b'\\"') else self._doubtful_line
            return
        raise InputError(
            f"{self._table.name}, line {line}: a quote in a cell follows a backslash. If that escapes it, "
            "as in Spark's CSV, add --escape-char '\\'; if not, --escape-char none"
        )

    def _reads_as_separate_rows(self, raw: bytearray) -> bool:
        """Two stray quotes in a TSV look like one cell that holds all the rows between them."""
        if self._quoting != "unknown":
            return False
        if self._header.delimiter is None:  # any line would do, so only a quote that stays open tells
            return self._reader.is_open
        lines = (line.span() for line in re.finditer(rb"[^\r\n]+", raw) if line.end() < len(raw))
        return all(raw.count(b"\t", *span) == self._width - 1 for span in lines)

    def _cut(self, line: int, raw: bytearray, literal: bool) -> list[str] | str:
        """A cell for each column, or what is wrong. If `literal`, quotes are ordinary characters."""
        width, headings = self._width, len(self._header.cells)
        if 0xFF in raw:
            return NOT_UTF8
        if len(raw) < CHUNK_BYTES and not (literal or self._escape or self._header.padded):
            quick = around_one_quoted(raw.decode().rstrip("\r\n"), self._reader.dialect.delimiter)
            if quick and len(quick) == width:
                return quick
        if literal:
            cells = raw.rstrip(_ENDS).split(self._delimiter, width)
            cells = [cell.lstrip(b" ") for cell in cells] if self._header.padded else cells
        else:
            try:
                cells = self._reader.cut(raw)
            except csv.Error:
                return _TEXT_AFTER_QUOTE
        tidy(len(raw))
        if len(cells) < headings:
            fault = (
                f"it has {len(cells)} of the header's {headings} cells: add the others, even if empty, "
                "or put a cell that holds a line break in quotes"
            )
        elif not any(map(self._filled.search, cells[width:])):
            return [cell.decode() for cell in cells[:width]] + [""] * (width - len(cells))
        elif self._header.has_unread_columns:
            fault = "it fills a column that has no name and was empty until here: name it in the header"
        else:
            fault = (
                f"it has more cells than the header's {width}: put a cell that holds "
                f"{self._header.delimiter!r} in quotes"
            )
        self._check_backslashes(line, raw, is_broken=True)
        return fault

    def _is_header(self, cells: list[str]) -> bool:
        first, *others = self._header.cells
        marked = (first, "\ufeff" + first, f'\ufeff"{first}"')
        return self._last_heading is not None and cells[0] in marked and cells[1 : len(others) + 1] == others
