"""Gives `csv.reader` a row a piece at a time.

Given a long row whole, it keeps four bytes a character three times over and an object for every cell, and
its limit on a cell's length is shared by the whole process.
"""

import csv
import re
from typing import Final

from memfit.tables.streams import CHUNK_BYTES

# A piece is read as Latin-1, so that it may end anywhere. These stand for nothing in it.
NO_DELIMITER: Final = "\ud800"
_ESCAPED_QUOTE: Final = "\ud801"
# Spark doubles its escape only between quotes, where `csv` would drop it everywhere. The reader turns
# the first of these into the second only between quotes.
_TWO_ESCAPES: Final = '\ud802""\ud803'
_ONE_ESCAPE: Final = '\ud802"\ud803'

# What is put before a piece to bring the reader to where the last piece left it.
_START, _UNQUOTED, _QUOTED, _CLOSED = "", "x", '"', '""'


class CellReader:
    """Find a row's end with `follow`, which keeps none of it, and then `cut` it."""

    def __init__(self, delimiter: str, padded: bool, width: int, escape: str) -> None:
        self.dialect = csv.reader((), delimiter=delimiter, skipinitialspace=padded, strict=True).dialect
        self._width, self._escape, self._padding = width, escape, " " * padded
        self._spaces_after_quote = re.compile(f'" +(?![^{re.escape(delimiter)}\r\n])')
        self.reset()

    def reset(self) -> None:
        self.is_open = False  # a quote is
        self.is_broken = False  # text follows a closing quote
        self._state, self._cells = _START, 0

    def follow(self, piece: bytes) -> None:
        if not self.is_broken and (self._state != _QUOTED or b'"' in piece or self._escape):
            try:
                self._cells += len(self._read(piece)) - 1
            except csv.Error:
                self.is_open, self.is_broken = False, True
            # Else a file in which every line leaves a quote open would be read again for each.
            self.is_broken |= self.is_open and self._cells > 2 * self._width and piece[-1] in b"\r\n"

    def cut(self, raw: bytearray) -> list[bytearray]:
        """The row's cells; past the table's width, only the first that is filled."""
        self.reset()
        cells = [bytearray()]
        for at in range(0, len(raw), CHUNK_BYTES):
            first, *others = map(self._unescaped, self._read(raw[at : at + CHUNK_BYTES]))
            cells[-1] += first
            cells += others
            cells[self._width : -1] = [cell for cell in cells[self._width : -1] if cell.strip()][:1]
        return cells

    def _read(self, piece: bytes | bytearray) -> list[str]:
        text, escape = self._state + piece.decode("latin-1"), self._escape
        if escape:
            text = text.replace(escape * 2, _TWO_ESCAPES).replace(escape + '"', _ESCAPED_QUOTE)
        text, last_escape = text.removesuffix(escape), escape * text.endswith(escape)
        try:
            cells, self.is_open = self._parse(text)
        except csv.Error:  # people leave spaces after a closing quote
            loose = next(csv.reader((text,), self.dialect, strict=False))
            cells, self.is_open = self._parse(text := self._spaces_after_quote.sub('"', text))
            if [cell.rstrip(" ") for cell in cells] != [cell.rstrip(" ") for cell in loose]:
                raise
        cells[0] = cells[0][self._state.startswith(_UNQUOTED) :]
        if self.is_open:
            self._state = _QUOTED
        elif text.endswith('"') and self._parse(text + '"')[1]:
            self._state = _CLOSED
        else:
            self._state = _START if text.rstrip(self._padding)[-1:] in self.dialect.delimiter else _UNQUOTED
        self._state += last_escape
        return cells

    def _parse(self, text: str) -> tuple[list[str], bool]:
        """The cells, and whether the last one's quote is open."""
        line, delimiter = text.rstrip("\r\n"), self.dialect.delimiter
        if not self._padding:
            if '"' not in line:
                return line.split(delimiter), False
            if cells := around_one_quoted(text + '"', delimiter):
                return cells, True
            if cells := around_one_quoted(line, delimiter):
                return cells, False
        reader = csv.reader((text, '"'), self.dialect)  # it asks for a second line only inside quotes
        return next(reader) or [""], reader.line_num > 1

    def _unescaped(self, cell: str) -> bytearray:
        if escape := self._escape:
            cell = cell.replace(_TWO_ESCAPES, escape * 2).replace(_ONE_ESCAPE, escape)
            cell = cell.replace(_ESCAPED_QUOTE, '"')
        return bytearray(cell, "latin-1")


def around_one_quoted(line: str, delimiter: str) -> list[str] | None:
    """The cells of a row that quotes just one, as most do: `csv` would go a character at a time."""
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
