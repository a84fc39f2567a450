"""Finds the elements of one large JSON array, or a run of indented objects, without parsing them."""

import re
from collections.abc import Iterator
from typing import Final

from memfit.errors import InputError
from memfit.tables.cost import excerpt, release, tidy
from memfit.tables.formats.json_text import Masker
from memfit.tables.formats.lines import TooLong
from memfit.tables.rows import LARGE_ROW_AHEAD, LargeRowAhead

# Up to the next bracket, or a quote whose string goes past this chunk. The repeat is bounded
# because the regex engine keeps a record of each one.
_SKIP: Final = re.compile(rb'[^"\[\]{}]*(?:"[^"]*"[^"\[\]{}]*){0,64}')
_NOT_SPACE: Final = re.compile(rb"[^ \t\r\n]")
_SCALAR_END: Final = re.compile(rb"[ \t\r\n,\]]")
_QUOTE, _COMMA, _CLOSE_ARRAY = b'",]'


class Elements:
    """Iterates like `whole_lines`; `line` is where the latest element starts."""

    def __init__(self, name: str, in_array: bool, ordinary_bytes: int, max_bytes: int) -> None:
        self.line = 1
        self._name = name
        self._in_array = in_array
        self._ordinary_bytes = ordinary_bytes
        self._max_bytes = max_bytes
        self._expected = "array" if in_array else "element"  # or "comma" or "nothing"
        self._inside = self._in_string = self._in_scalar = False
        self._depth = 0

    def read(self, chunks: Iterator[bytes]) -> Iterator[bytes | bytearray | TooLong | LargeRowAhead]:
        masker = Masker()
        held = bytearray()
        announced = refused = False
        line = 1
        for chunk in chunks:
            masked = masker.mask(chunk)
            at = counted = 0
            while at < len(chunk):
                if not self._inside:
                    found = _NOT_SPACE.search(masked, at)
                    if found is None:
                        break
                    at = found.start()
                    line += chunk.count(b"\n", counted, at)
                    counted = at
                    self.line = line
                    if not self._begin(masked[at]):
                        at += 1
                        continue
                    announced = refused = False
                    start, at = at, self._advance(masked, at + 1)
                else:
                    start, at = at, self._advance(masked, at)
                if refused:
                    continue
                size = len(held) + at - start
                if size > self._max_bytes:
                    refused = True
                    too_long = TooLong(excerpt(held or chunk[start:at]))
                    release(held)
                    yield too_long
                    continue
                if size > self._ordinary_bytes and not announced:
                    announced = True
                    yield LARGE_ROW_AHEAD
                if not held and not self._inside:
                    yield chunk[start:at]
                    continue
                held += chunk[start:at]
                if not self._inside:
                    tidy(len(held))
                    yield held
                    release(held)
            line += chunk.count(b"\n", counted)
        if self._inside:
            raise self._fault(
                "the row that starts here never ends: the file is cut short, or lacks a quote or a bracket"
            )
        if self._in_array and self._expected != "nothing":
            raise self._fault("the array has no closing ]: the file is cut short")

    def _begin(self, byte: int) -> bool:
        """Takes one byte between elements; True if it starts one."""
        expected = self._expected
        if expected == "nothing":
            raise self._fault(
                "there is more after the array's closing ]: a file holds one array, or an object a line"
            )
        if expected == "array" or (expected == "comma" and byte == _COMMA):
            self._expected = "element"
            return False
        if self._in_array and byte == _CLOSE_ARRAY:
            self._expected = "nothing"
            return False
        if expected == "comma" or byte in b",]}":
            raise self._fault("it is not valid JSON: a comma, a quote or a bracket is missing or misplaced")
        self._expected = "comma" if self._in_array else "element"
        self._inside = True
        self._in_string = byte == _QUOTE
        self._depth = int(byte in b"[{")
        self._in_scalar = not (self._in_string or self._depth)
        return True

    def _advance(self, masked: bytes, at: int) -> int:
        """To the end of the element, or of the chunk if that comes first."""
        size = len(masked)
        if self._in_scalar:
            end = _SCALAR_END.search(masked, at)
            self._inside = end is None
            return end.start() if end else size
        while self._depth or self._in_string:
            if self._in_string:
                at = masked.find(b'"', at) + 1
                if not at:
                    return size
                self._in_string = False
                continue
            at = _SKIP.match(masked, at).end()  # type: ignore[union-attr]
            if at == size:
                return size
            byte = masked[at]
            at += 1
            if byte == _QUOTE:
                self._in_string = True
            else:
                self._depth += 1 if byte in b"[{" else -1
        self._inside = False
        return at

    def _fault(self, what: str) -> InputError:
        return InputError(f"{self._name}, line {self.line}: {what}")
