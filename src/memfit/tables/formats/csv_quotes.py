"""Follows a CSV row's quotes across pieces of any size, and cuts the row into cells.

The `csv` module is faster, and reads the ordinary lines. It cannot be given long or broken rows:
its limit on a cell is shared by the whole process, it keeps four bytes a character twice over, and
after an unclosed quote it cannot go back.
"""

import re
from typing import Final

_START, _PLAIN, _QUOTED, _CLOSING, _CLOSED, _ESCAPED = range(6)
_QUOTE, _SPACE = b'" '

# The repeat is bounded because the regex engine keeps a record of each one.
_INSIDE: Final = re.compile(rb'[^"]*(?:""[^"]*){0,256}')
_NOT_SPACE: Final = re.compile(rb"[^ ]|\Z")


class Quotes:
    """The state of one row. Feed it pieces until one ends a line while it is not `open`."""

    def __init__(self, delimiter: bytes, padded: bool, width: int, escape: bytes) -> None:
        self._escape = escape
        self._inside = _INSIDE
        if escape:
            plain = b'[^"%b]*' % re.escape(escape)
            self._inside = re.compile(b'(?s)%b(?:(?:""|%b.)%b){0,256}' % (plain, re.escape(escape), plain))
        self._delimiter = delimiter
        self._padded = padded
        self._width = width
        self._opener = re.compile(re.escape(delimiter) + (rb' *(?="|\Z)' if padded else rb'(?="|\Z)'))
        self._filled = re.compile(b'[^%b" \t]' % re.escape(delimiter))
        self.reset()

    def reset(self) -> None:
        self.broken = False  # text follows a closing quote
        self.quoted_cells = 0
        self._state = _START
        self._offset = 0
        self._closes: list[int] = []  # where each of the first quoted cells closes

    @property
    def open(self) -> bool:
        return self._state == _QUOTED

    def feed(self, piece: bytes) -> None:
        state, at, size = self._state, 0, len(piece)
        while at < size and not self.broken:
            if state == _QUOTED:
                at = self._inside.match(piece, at).end()  # type: ignore[union-attr]
                if at < size:
                    state, at = _CLOSING if piece[at] == _QUOTE else _ESCAPED, at + 1
            elif state == _ESCAPED:
                state, at = _QUOTED, at + 1
            elif state == _PLAIN:
                opener = self._opener.search(piece, at)
                state, at = (_START, opener.end()) if opener else (_PLAIN, size)
            elif piece[at] == _QUOTE and state != _CLOSED:
                self.quoted_cells += state == _START
                state, at = _QUOTED, at + 1
            elif state == _CLOSING:
                if len(self._closes) < self._width:
                    self._closes.append(self._offset + at - 1)
                state = _CLOSED
            elif piece[at] == _SPACE != self._delimiter[0] and (state == _CLOSED or self._padded):
                at = _NOT_SPACE.search(piece, at).start()  # type: ignore[union-attr]
            else:
                self.broken = state == _CLOSED and piece[at] not in self._delimiter + b"\r\n"
                state = _PLAIN
        self._state = state
        self._offset += size

    def cells(self, raw: bytearray, literal: bool) -> tuple[list[str], bool]:
        """The first `width` cells of the row that was fed, and whether any after them is filled.

        `raw` has no line ending. If `literal`, its quotes are ordinary characters.
        """
        cells: list[str] = []
        closes = iter(self._closes)
        at = 0
        with memoryview(raw) as view:
            while at <= len(raw) and len(cells) < self._width:
                if self._padded:
                    at = _NOT_SPACE.search(raw, at).start()  # type: ignore[union-attr]
                if not literal and raw.startswith(b'"', at):
                    close = next(closes)
                    cells.append(self._unquoted(bytes(view[at + 1 : close])).decode())
                    end = raw.find(self._delimiter, close)
                else:
                    end = raw.find(self._delimiter, at)
                    cells.append(str(view[at : len(raw) if end < 0 else end], "utf-8"))
                    if self._escape:  # Spark leaves a backslash as it is in a cell that has no quotes
                        cells[-1] = cells[-1].replace(self._escape.decode() + '"', '"')
                at = len(raw) + 1 if end < 0 else end + 1
        return cells, bool(self._filled.search(raw, at))

    def _unquoted(self, inside: bytes) -> bytes:
        if escape := self._escape:
            # Bytes that UTF-8 never has stand in for the escaped ones: a regex would list every match.
            inside = inside.replace(escape * 2, b"\xfe").replace(escape + b'"', b"\xfd").replace(b'""', b'"')
            return inside.translate(bytes.maketrans(b"\xfe\xfd", escape + b'"'))
        return inside.replace(b'""', b'"')
