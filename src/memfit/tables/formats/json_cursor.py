"""Walks down into JSON of any size, a chunk at a time, so that only the parts that are wanted are held."""

import re
from collections import deque
from collections.abc import Iterator
from typing import Any, Final, NamedTuple

import orjson

from memfit.tables.formats.json_text import Masker

_NOT_SPACE: Final = re.compile(rb"[^ \t\r\n]")
_SCALAR_END: Final = re.compile(rb"[ \t\r\n,\]}]")
_OBJECTS_END: Final = re.compile(rb"\}[ \t\r\n]*\]")
_KEY_BYTES: Final = 256
_QUOTE, _COMMA = b'",'
_CUT_SHORT: Final = "the JSON ends too soon: it is cut short, or lacks a quote or a bracket"
_MISPLACED: Final = "it is not valid JSON (a comma, a quote or a bracket is missing or misplaced): repair it"


class Broken(Exception):
    """The JSON's structure is lost from here on. The catcher knows the file."""


class TooFar(Exception):
    """Looking ahead would hold more than it may."""


class _Chunk(NamedTuple):
    data: bytes
    masked: bytes
    line: int  # of its first byte


class Cursor:
    """Stands before a value. `members` and `items` go into it; `pieces`, `skip` and `small` go past it."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._masker = Masker()
        self._chunk = _Chunk(b"", b"", 1)
        self._at = 0
        self._next_line = 1
        self._ahead: deque[_Chunk] = deque()  # read, and then given back
        self._trail: list[_Chunk] | None = None  # read while looking ahead
        self._trail_room = 0

    @property
    def line(self) -> int:
        return self._chunk.line + self._chunk.data.count(b"\n", 0, self._at)

    def upcoming(self, size_bytes: int) -> bytes:
        """Some of what comes next, to show."""
        return self._chunk.data[self._at : self._at + size_bytes]

    def peek(self) -> bytes:
        """The next byte that is not a space; nothing at the end."""
        while (found := _NOT_SPACE.search(self._chunk.masked, self._at)) is None:
            if not self._advance():
                return b""
        self._at = found.start()
        return found[0]

    def members(self, inside: bool = False) -> Iterator[str]:
        """An object's keys. The caller goes past each value. With `inside`, it has just passed one."""
        if inside:
            more = self._take(b",}") == _COMMA
        else:
            self._take(b"{")
            more = self.peek() != b"}" or not self._take(b"}")
        while more:
            if (first := self.peek()) != b'"':
                raise Broken(_MISPLACED if first else _CUT_SHORT)
            key = b""
            for piece in self.pieces():
                key = (key + piece)[:_KEY_BYTES]
            self._take(b":")
            yield key[1:-1].decode(errors="replace")
            more = self._take(b",}") == _COMMA

    def items(self) -> Iterator[int]:
        """The numbers of an array's items, from 1. The caller goes past each."""
        self._take(b"[")
        more = self.peek() != b"]" or not self._take(b"]")
        number = 0
        while more:
            number += 1
            yield number
            more = self._take(b",]") == _COMMA

    def pieces(self) -> Iterator[bytes]:
        """The value's bytes. Only its end is looked for: parsing checks the rest."""
        first = self.peek()
        if not first or first in b",:]}":
            raise Broken(_MISPLACED if first else _CUT_SHORT)
        if first in b"[{":
            return self._bracketed(first, b"]" if first == b"[" else b"}")
        return self._flat(in_string=first == b'"')

    def skip(self) -> None:
        deque(self.pieces(), maxlen=0)

    def small(self, most_bytes: int) -> bytes | None:
        """The value's bytes; or None, without moving, if there are more than `most_bytes`."""
        self.peek()
        at = self._look_ahead(most_bytes)
        try:
            raw = b"".join(self.pieces())
            if len(raw) <= most_bytes:
                self._trail = None
                return raw
        except TooFar:
            pass
        self._go_back(at)
        return None

    def later(self, key: str, most_bytes: int, value_bytes: int) -> bytes | None:
        """Without moving, the value of a member that comes after this one. Raises TooFar."""
        at = self._look_ahead(most_bytes)
        try:
            self.skip()
            for other in self.members(inside=True):
                if other == key:
                    raw = b""
                    for piece in self.pieces():
                        if len(raw := raw + piece) > value_bytes:
                            raise TooFar
                    return raw
                self.skip()
        except Broken:  # the rows before the damage come first
            pass
        finally:
            self._go_back(at)
        return None

    def run(self) -> list[Any] | None:
        """In an array of objects, as many as this chunk holds, parsed at once; None if that fails.

        The cut is a guess, and it is right if what comes before it parses as whole items.
        """
        data, masked, _ = self._chunk
        last = _OBJECTS_END.search(masked, self._at)
        end = (last.start() if last else masked.rfind(b"}", self._at)) + 1
        if not end:
            return None
        try:
            items: list[Any] = orjson.loads(b"[%b]" % data[self._at : end])
        except orjson.JSONDecodeError:
            return None
        self._at = end
        return items

    def _take(self, allowed: bytes) -> int:
        byte = self.peek()
        if not byte or byte not in allowed:
            raise Broken(_MISPLACED if byte else _CUT_SHORT)
        self._at += 1
        return byte[0]

    def _flat(self, in_string: bool) -> Iterator[bytes]:
        at = self._at + 1
        while True:
            data, masked, _ = self._chunk
            if in_string:
                end = masked.find(_QUOTE, at) + 1 or None
            else:
                end = found.start() if (found := _SCALAR_END.search(masked, at)) else None
            yield data[self._at : end]
            if end is not None:
                self._at = end
                return
            if not self._advance():
                raise Broken(_CUT_SHORT)
            at = 0

    def _bracketed(self, opener: bytes, closer: bytes) -> Iterator[bytes]:
        """Brackets of the other kind pair up inside, so only this kind and the quotes need counting."""
        depth = quotes = 0
        while True:
            data, masked, _ = self._chunk
            find, count = masked.find, masked.count
            start = at = self._at
            opens, closes = find(opener, at), find(closer, at)
            while opens >= 0 or closes >= 0:
                if closes < 0 or 0 <= opens < closes:
                    quotes += count(_QUOTE, at, opens)
                    at = opens + 1
                    opens = find(opener, at)
                    depth += not quotes & 1
                    continue
                quotes += count(_QUOTE, at, closes)
                at = closes + 1
                depth -= not quotes & 1
                if not depth:
                    self._at = at
                    yield data[start:at]
                    return
                closes = find(closer, at)
            quotes += count(_QUOTE, at)
            yield data[start:]
            if not self._advance():
                raise Broken(_CUT_SHORT)

    def _advance(self) -> bool:
        """To the start of the next chunk, if there is one."""
        if self._trail is not None and self._trail_room < 0:
            raise TooFar
        if self._ahead:
            self._chunk = self._ahead.popleft()
        elif data := next(self._chunks, b""):
            self._chunk = _Chunk(data, self._masker.mask(data), self._next_line)
            self._next_line += data.count(b"\n")
        else:
            self._at = len(self._chunk.data)
            return False
        self._at = 0
        if self._trail is not None:
            self._trail.append(self._chunk)
            self._trail_room -= len(self._chunk.data)
        return True

    def _look_ahead(self, most_bytes: int) -> int:
        self._trail, self._trail_room = [self._chunk], most_bytes
        return self._at

    def _go_back(self, at: int) -> None:
        assert self._trail is not None
        self._chunk, *read = self._trail
        self._ahead.extendleft(reversed(read))
        self._trail, self._at = None, at
