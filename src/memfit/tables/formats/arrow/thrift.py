"""Thrift's compact protocol, as far as Parquet's footer and page headers use it."""

from collections.abc import Iterator
from typing import Any, Final

from memfit.tables.formats.arrow.buffers import Damaged, FileBuffer

TRUE, FALSE, BYTE, DOUBLE, STRING, LIST, STRUCT = 1, 2, 3, 7, 8, 9, 12
_INTEGERS: Final = (4, 5, 6)
_MAX_DEPTH: Final = 16
_WINDOW_BYTES: Final = 1024


class Thrift:
    """A struct is a dict by field number. Strings are stepped over: statistics may hold whole texts."""

    def __init__(self, file: FileBuffer, at: int) -> None:
        self.file = file
        self.at = self._window_at = at
        self._window = b""

    @classmethod
    def at_footer(cls, file: FileBuffer) -> "Thrift":
        return cls(file, file.length - 8 - int.from_bytes(file.part(file.length - 8, 4)[0:4], "little"))

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _INTEGERS:
            zigzag = self._varint()
            return (zigzag >> 1) ^ -(zigzag & 1)
        if kind in (STRING, DOUBLE):
            length = self._varint() if kind == STRING else 8
            self.at += length
            return None
        if kind in (TRUE, FALSE, BYTE):
            return self._byte()
        if kind == LIST and depth < _MAX_DEPTH:
            return [self.value(inner, depth + 1) for inner in self.items()]
        if kind == STRUCT and depth < _MAX_DEPTH:  # a field's head holds its truth
            return {
                n: inner == TRUE if inner <= FALSE else self.value(inner, depth + 1)
                for n, inner in self.fields()
            }
        raise Damaged("a header cannot be read")

    def fields(self) -> Iterator[tuple[int, int]]:
        """The number and kind of each field of a struct. The caller reads its value."""
        number = 0
        while head := self._byte():
            number = number + (head >> 4) if head >> 4 else self.value(_INTEGERS[0])
            yield number, head & 15

    def items(self) -> Iterator[int]:
        """The kind of each item of a list, likewise."""
        head = self._byte()
        return (head & 15 for _ in range(self._varint() if head >> 4 == 15 else head >> 4))

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self._byte()
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                break
        return value

    def _byte(self) -> int:
        if self.at >= self._window_at + len(self._window):
            self._window_at = self.at
            self._window = self.file.part(self.at, self.file.length - self.at)[0:_WINDOW_BYTES]
            if not self._window:
                raise Damaged("it ends inside a header")
        self.at += 1
        return self._window[self.at - 1 - self._window_at]


def varint(value: int) -> bytes:
    """Unsigned, as a length is written. A positive integer is doubled first."""
    spelled = bytearray()
    while value > 0x7F:
        spelled.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*spelled, value])
