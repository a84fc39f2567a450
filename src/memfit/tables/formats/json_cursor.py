"""Walks down into JSON of any size, a chunk at a time, so that only the parts that are wanted are held.

ijson would hold a string that is only passed over, and misreads lone surrogates.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Final

import orjson

from memfit.tables.cost import excerpt, release, tidy
from memfit.tables.formats.json_text import with_masks
from memfit.tables.formats.text_input import TooLong

_NOT_SPACE: Final = re.compile(rb"[^ \t\r\n]")
_SCALAR_END: Final = re.compile(rb"[ \t\r\n,\]}]")
_OBJECTS_END: Final = re.compile(rb"\}[ \t\r\n]*\]")
_KEY: Final = re.compile(rb'"([^"]{0,256})"[ \t\r\n]*:')
_FLAT: Final = re.compile(rb'"[^"]*+"|\{[^"{}]*+(?:"[^"]*+"[^"{}]*+){0,64}\}')  # with no object inside
_CLOSERS: Final = {ord(opener): ord(closer) for opener, closer in ('""', "[]", "{}")}
_QUOTE: Final = ord('"')
_KEY_BYTES: Final = 256
_SMALL_BYTES: Final = 8 << 10
RUN_BYTES: Final = 16 << 10
_CUT_SHORT: Final = "the JSON ends too soon: it is cut short, or lacks a quote or a bracket"
_MISPLACED: Final = "it is not valid JSON (a comma, a quote or a bracket is missing or misplaced): repair it"


class Broken(Exception):
    """The JSON's structure is lost from here on. The catcher knows the file."""


class Cursor:
    """Stands before a value. `members` and `items` go into it; `read`, `skip` and `run` go past it."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = with_masks(chunks)
        self._data = self._mask = b""
        self._at = self._counted = 0
        self._line = 1

    @property
    def line(self) -> int:
        self._line += self._data.count(b"\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def peek(self) -> bytes:
        """The next byte that is not a space; nothing at the end."""
        if (byte := self._mask[self._at : self._at + 1]) > b" ":
            return byte
        while (found := _NOT_SPACE.search(self._mask, self._at)) is None:
            if not self._advance():
                return b""
        self._at = found.start()
        return found[0]

    def ahead(self, size_bytes: int) -> bytes:
        """What comes next, as far as this chunk has it."""
        return self._data[self._at : self._at + size_bytes]

    def members(self) -> Iterator[str]:
        """An object's keys; a very long one is empty. The caller goes past each value."""
        for _ in self.items(b"{", b"}"):
            if whole := _KEY.match(self._mask, self._at):
                self._at = whole.end()
                yield whole[1].decode(errors="replace")
                continue
            key = self.read(_KEY_BYTES) if self.peek() == b'"' else self._take(b'"')
            self._take(b":")
            yield "" if isinstance(key, TooLong) else key[1:-1].decode(errors="replace")

    def items(self, opener: bytes = b"[", closer: bytes = b"]") -> Iterator[int]:
        """The numbers of an array's items, from 1. The caller goes past each. The last may have a comma."""
        self._take(opener)
        number = 0
        while self.peek() != closer:
            yield (number := number + 1)
            if self.peek() != b",":
                break
            self._at += 1
        self._take(closer)

    def read(self, limit_bytes: int) -> bytes | bytearray | TooLong:
        self.peek()
        start = self._at
        if flat := _FLAT.match(self._mask, start, start + limit_bytes):
            self._at = flat.end()
            return self._data[start : self._at]
        return gather(self._pieces(), limit_bytes)

    def skip(self) -> None:
        deque(self._pieces(), maxlen=0)

    def _pieces(self) -> Iterator[bytes]:
        """The value's bytes. Only its end is looked for: parsing checks the rest."""
        first = self.peek()
        if not first or first in b",:]}":
            raise Broken(_MISPLACED if first else _CUT_SHORT)
        # Brackets of the other kind pair up inside, so only this kind and the quotes need counting.
        opener, closer = first[0], _CLOSERS.get(first[0])
        at, depth, quotes = self._at + 1, 1, int(opener == _QUOTE)
        while True:
            mask = self._mask
            if closer is None:
                found = _SCALAR_END.search(mask, at)
                at, depth = (found.start(), 0) if found else (len(mask), 1)
            while closer and depth and at < len(mask):
                end = mask.find(closer, at) + 1 or len(mask)
                end = mask.find(opener, at, end) + 1 or end
                quotes += mask.count(_QUOTE, at, end)
                at = end
                if not quotes & 1:
                    depth += -1 if mask[at - 1] == closer else mask[at - 1] == opener
            start, self._at = self._at, at
            yield self._data[start:at]
            if not depth:
                return
            if not self._advance():
                raise Broken(_CUT_SHORT)
            at = 0

    def small(self, limit_bytes: int) -> tuple[Any, int] | None:
        """A short value that lies in this chunk, parsed, and its length; or else None, without moving."""
        start = self._at
        raw = next(self._pieces())
        if len(raw) <= min(limit_bytes, _SMALL_BYTES):
            with suppress(orjson.JSONDecodeError):
                return orjson.loads(raw), len(raw)
        self._at = start
        return None

    def run(self) -> list[Any]:
        """In an array of small objects, the next few hundred, parsed at once; none if that fails.

        The cut is a guess, and it is right if what comes before it parses as whole items.
        """
        start, stop = self._at, self._at + RUN_BYTES
        last = _OBJECTS_END.search(self._mask, start, stop)
        end = (last.start() if last else self._mask.rfind(b"}", start, stop)) + 1
        try:
            items: list[Any] = orjson.loads(b"[%b]" % self._data[start:end])
        except orjson.JSONDecodeError:
            return []
        self._at = max(start, end)
        return items

    def _take(self, byte: bytes) -> bytes:
        if (found := self.peek()) != byte:
            raise Broken(_MISPLACED if found else _CUT_SHORT)
        self._at += 1
        return found

    def _advance(self) -> bool:
        """To the start of the next chunk, if there is one."""
        self._line += self._data.count(b"\n", self._counted)
        self._data, self._mask = next(self._chunks, (b"", b""))
        self._at = self._counted = 0
        return bool(self._data)


def gather(pieces: Iterator[bytes], limit_bytes: int) -> bytearray | TooLong:
    """Uses up the pieces, and holds them only while they are within the limit."""
    raw = bytearray()
    for piece in pieces:
        raw += piece
        if len(raw) > limit_bytes:
            start, size_bytes = excerpt(raw), len(raw)
            release(raw)
            return TooLong(start, size_bytes + sum(map(len, pieces)))
    tidy(len(raw))
    return raw
