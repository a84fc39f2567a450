"""One reading of the rows under a table's header."""

import csv
import re
from collections.abc import Generator, Iterator
from itertools import chain, repeat
from sys import getsizeof
from typing import Final

from memfit.errors import InputError
from memfit.tables.blocks import RowBlock
from memfit.tables.cost import BLOCK_BYTES, ROW_BYTES, Limits, excerpt, release, tidy
from memfit.tables.formats.csv_header import Header
from memfit.tables.formats.csv_quotes import Quotes
from memfit.tables.formats.lines import pieces
from memfit.tables.formats.text_input import NOT_UTF8, TextTable
from memfit.tables.rows import LARGE_ROW_AHEAD, BadRow, Row
from memfit.tables.streams import CHUNK_BYTES
from memfit.tables.table import Item

_ENDS: Final = b"\r\n"
_LINE_END: Final = re.compile(rb"\r\n?|\n")
_BLOCK_BYTES: Final = 64 << 10
_NO_DELIMITER: Final = b"\n"  # a line never holds one
_HOW_TO_QUOTE: Final = 'put the whole cell in quotes, and double each quote inside it ("")'
_UNCLOSED: Final = f"a quote opens here and is never closed: {_HOW_TO_QUOTE}"


class CsvPass:
    def __init__(self, table: TextTable, header: Header, chunks: Iterator[bytes], limits: Limits) -> None:
        self._table = table
        self._header = header
        self._limits = limits
        self._width = len(header.names)
        self._quoting = header.quoting
        self._delimiter = header.delimiter.encode() if header.delimiter else _NO_DELIMITER
        self._escape = table.options.escape_char or ""
        self._quotes = Quotes(self._delimiter, header.padded, self._width, self._escape.encode())
        self._backslashed = re.compile(rb'(?:\A|%b)"[^"]*\\"' % re.escape(self._delimiter))
        # Files that were joined with cat repeat their header. In one column it could be a text.
        self._last_heading = header.cells[-1] if len(header.cells) > 1 and header.is_in_file else None
        self._filled = re.compile(rb"[^\s%b]" % re.escape(self._delimiter))
        self._ordinary_bytes = limits.ordinary_bytes(2 * self._width)
        self._index = index = {name: at for at, name in enumerate(header.names)}
        self._fields = [(role, index[name]) for role, name in table.selection.fields.items()]
        self._cells = [(name, index[name]) for name in table.selection.cells]
        self._used = sorted({at for _, at in self._fields + self._cells})
        self._fixed_bytes = ROW_BYTES + getsizeof(dict(self._cells)) + BLOCK_BYTES * (len(self._used) + 2)
        self._line = 0  # lines finished
        self._blanks = self._counted_blanks = 0
        self._doubtful_line = 0  # it ended in \", which closes its last cell unless it is an escape
        self._file = pieces(chunks, _ENDS)
        self._again: Iterator[bytes] = iter(())  # lines that an unclosed quote took, to be read again

    def rows(self) -> Iterator[Item]:
        self._pass_header()
        yield from self._rows(to_the_end=True)
        self._table.trailing_blank_lines = self._blanks - self._counted_blanks

    def blocks(self) -> Iterator[Item | RowBlock]:
        self._pass_header()
        while True:
            lines, size = [], 0
            for piece in self._file:
                lines.append(piece)
                if (size := size + len(piece)) >= _BLOCK_BYTES:
                    break
            if not lines:
                break
            if block := self._block(lines):
                yield block
            else:
                self._again = iter(lines)
                yield from self._rows(to_the_end=False)
        self._table.trailing_blank_lines = self._blanks - self._counted_blanks

    def _block(self, lines: list[bytes]) -> RowBlock | None:
        """Unless a line has a quote, is blank, long or not UTF-8, or has another number of cells."""
        header, width, first = self._header, self._width, self._line + 1
        data = b"".join(lines).replace(b"\r\n", b"\n")
        if (
            header.delimiter is None
            or header.padded
            or b'"' in data
            or b"\r" in data
            or (self._last_heading is not None and self._delimiter + self._last_heading.encode() in data)
            or data.count(b"\n") != len(lines)
            or max(map(len, lines)) > min(self._ordinary_bytes, self._limits.max_row_bytes)
            or set(map(bytes.count, lines, repeat(self._delimiter))) != {width - 1}
            or re.search(rb"\n[\s%b]" % re.escape(self._delimiter), b"\n" + data)
        ):
            return None
        try:
            cells = data[:-1].decode().replace("\n", header.delimiter).split(header.delimiter)
        except UnicodeDecodeError:
            return None
        self._line += len(lines)
        self._count_blanks()
        return RowBlock(
            range(first, self._line + 1),
            self._index,
            lambda name: cells[self._index[name] :: width],
            lambda at: self._row(first + at, cells[at * width : (at + 1) * width]),
        )

    def _pass_header(self) -> None:
        while self._line < self._header.lines:
            self._line += next(self._file, b"\n")[-1] in _ENDS

    def _rows(self, to_the_end: bool) -> Iterator[Item]:
        """Those that start in the lines to be read again, and perhaps all the others."""
        rest = self._file if to_the_end else iter(())
        delimiter = self._header.delimiter or "\n"
        dialect = csv.reader((), delimiter=self._header.delimiter or ",", strict=True).dialect
        width, is_filled, make_row = self._width, self._filled.search, self._row
        blanks = b" \t\n\r\v\f" + self._delimiter
        escape, last_heading, last = self._escape, self._last_heading, len(self._header.cells) - 1
        short_bytes = -1 if self._header.padded else min(self._ordinary_bytes, self._limits.max_row_bytes)
        while piece := next(self._again, b"") or next(rest, b""):
            if (
                piece[-1] in _ENDS
                and len(piece) <= short_bytes
                and (piece[0] not in blanks or is_filled(piece))
            ):
                try:
                    text = piece.decode().rstrip("\r\n")
                    if '"' not in text:
                        cells = text.split(delimiter, width)
                    elif self._quoting == "none":
                        cells = [] if '\\"' in text else text.split(delimiter, width)
                    elif (escape and escape in text) or self._doubtful_line or text.endswith('\\"'):
                        cells = []
                    else:
                        cells = _around_one_quoted(text, delimiter) or next(csv.reader((text,), dialect))
                except (UnicodeDecodeError, csv.Error):
                    cells = []
                if len(cells) == width and cells[last] != last_heading:
                    self._line += 1
                    if self._blanks > self._counted_blanks:
                        self._count_blanks()
                    yield make_row(self._line, cells)
                    continue
            yield from self._careful_row(piece)

    def _count_blanks(self) -> None:
        self._counted_blanks = self._table.count_blanks(self._blanks)

    def _row(self, line: int, cells: list[str]) -> Row:
        held_bytes = self._fixed_bytes
        for at in self._used:
            held_bytes += cells[at].__sizeof__()
        fields, kept = {}, {}  # comprehensions would each cost a call
        for role, at in self._fields:
            fields[role] = cells[at] or None
        for name, at in self._cells:
            kept[name] = cells[at]
        return Row(self._table.name, line, "line", fields, kept, held_bytes)

    def _careful_row(self, piece: bytes) -> Iterator[Item]:
        """Any row at all: long, of several lines, blank or broken."""
        first_line = self._line + 1
        raw = bytearray()
        if not (yield from self._gather(piece, raw)):
            return
        quotes = self._quotes
        lines = self._line - first_line + 1
        literal = self._quoting == "none"
        reason = None
        is_broken = quotes.open or quotes.broken or (lines > 1 and self._reads_as_separate_rows(raw))
        if self._table.options.escape_char is None:
            self._check_backslashes(first_line, raw, is_broken or literal)
        if is_broken:
            if lines > 1:
                self._give_back(raw, first_line)
            literal = self._quoting == "unknown" or (
                self._header.delimiter is None and lines == 1 and not quotes.open
            )
            if not literal:
                reason = (
                    _UNCLOSED
                    if lines > 1 or quotes.open
                    else f"text follows a closing quote: {_HOW_TO_QUOTE}"
                )
            elif self._quoting == "unknown":
                self._quoting = "none"
                self._table.text.note(f"{self._table.name}: from line {first_line}, quotes were read as text")
        tidy(len(raw))
        while raw and raw[-1] in _ENDS:
            raw.pop()
        if self._filled.search(raw):
            item = self._bad(first_line, reason, raw) if reason else self._cut(first_line, raw, literal)
            release(raw)
            if item is not None:
                self._count_blanks()
                yield item
        elif raw or self._width == 1:  # which may be how a row of nulls was saved
            self._blanks += 1

    def _check_backslashes(self, line: int, raw: bytearray, is_broken: bool) -> None:
        """Not just a bad row: in a file that escapes so, other rows would be misread with no sign of it."""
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

    def _gather(self, piece: bytes, raw: bytearray) -> Generator[Item, None, bool]:
        """Puts the row in `raw`; False if it was over the limit, and has been reported and passed."""
        quotes = self._quotes
        quotes.reset()
        first_line = self._line + 1
        announced = refused = False
        while piece:
            if self._quoting != "none":
                quotes.feed(piece)
            ended = piece[-1] in _ENDS
            self._line += ended
            finished = ended and (not quotes.open or quotes.quoted_cells > self._width)
            size = len(raw) + len(piece.rstrip(_ENDS) if finished else piece)
            if size > self._limits.max_row_bytes and not refused:
                if self._line - ended >= first_line and self._reads_as_separate_rows(raw):
                    raw += piece  # a stray quote, with no other for megabytes
                    quotes.broken = True
                    self._line += not ended
                    return True
                refused = True
                hint = ", unless a quote here is never closed" if self._line > first_line else ""
                bad = self._bad(first_line, self._limits.too_long + hint, raw or bytearray(piece))
                release(raw)
                self._count_blanks()
                yield bad
            if not refused:
                if size > self._ordinary_bytes and not announced:
                    announced = True
                    yield LARGE_ROW_AHEAD
                raw += piece
            if finished:
                break
            piece = next(self._again, b"") or next(self._file, b"")
        if refused and self._line > first_line and (quotes.open or quotes.broken):
            raise InputError(f"{self._table.name}, line {first_line}: {_UNCLOSED}")
        return not refused

    def _reads_as_separate_rows(self, raw: bytearray) -> bool:
        """Two stray quotes in a TSV look like one cell that holds all the rows between them."""
        if self._quoting != "unknown":
            return False
        if self._header.delimiter is None:  # any line would do, so only a quote that stays open tells
            return self._quotes.open
        start = 0
        for end in _LINE_END.finditer(raw):
            if end.start() > start and raw.count(b"\t", start, end.start()) != self._width - 1:
                return False
            start = end.end()
        return True

    def _give_back(self, raw: bytearray, first_line: int) -> None:
        """Leaves the first line in `raw`; the others will be read as rows of their own."""
        cut = _LINE_END.search(raw).end()  # type: ignore[union-attr]
        rest = raw[cut:]
        del raw[cut:]
        self._line = first_line
        self._again = chain(_replayed(rest), self._again)

    def _cut(self, line: int, raw: bytearray, literal: bool) -> Row | BadRow | None:
        """None for a copy of the header."""
        headings = self._header.cells
        try:
            cells, overflows = self._quotes.cells(raw, literal)
        except UnicodeDecodeError:
            return self._bad(line, NOT_UTF8, raw)
        if overflows:
            reason = (
                f"it has more cells than the header's {self._width}: put a cell that holds "
                f"{self._header.delimiter!r} in quotes"
            )
            if self._header.has_unread_columns:
                reason = "it fills a column that has no name and was empty until here: name it in the header"
        elif len(cells) < len(headings):
            reason = (
                f"it has {len(cells)} of the header's {len(headings)} cells: add the others, even if empty, "
                "or put a cell that holds a line break in quotes"
            )
        elif self._last_heading is not None and self._is_header(cells):
            self._table.text.note(f"{self._table.name}: rows that repeat the header were skipped")
            return None
        else:
            return self._row(line, cells + [""] * (self._width - len(cells)))
        if self._table.options.escape_char is None:
            self._check_backslashes(line, raw, is_broken=True)
        return self._bad(line, reason, raw)

    def _is_header(self, cells: list[str]) -> bool:
        first, *others = self._header.cells
        marked = (first, "\ufeff" + first, f'\ufeff"{first}"')
        return cells[0] in marked and cells[1 : len(others) + 1] == others

    def _bad(self, line: int, reason: str, raw: bytearray) -> BadRow:
        return BadRow(self._table.name, line, "line", reason, excerpt(raw))


def _around_one_quoted(line: str, delimiter: str) -> list[str] | None:
    """The cells of a line that quotes just one, as most do: `csv` would go a character at a time."""
    before, _, rest = line.partition('"')
    inside, closed, after = rest.rpartition('"')
    cells, others = before.split(delimiter), after.split(delimiter)
    if not closed or cells[-1] or others[0]:
        return None
    if '"' in inside:
        parts = inside.split('""')
        if '"' in "".join(parts):
            return None
        inside = '"'.join(parts)
    cells[-1:] = inside, *others[1:]
    return cells


def _replayed(data: bytearray) -> Iterator[bytes]:
    """`data` as the pieces that it was made of, freed as they go."""
    while data:
        end = _LINE_END.search(data, 0, CHUNK_BYTES)
        size = end.end() if end else CHUNK_BYTES
        size += data[size - 1 : size + 1] == b"\r\n"
        piece = bytes(data[:size])
        del data[:size]
        yield piece
