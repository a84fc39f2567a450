"""Thrift's compact protocol, as far as Parquet's footer and page headers use it."""

from collections.abc import Iterator
from typing import Any, Final

from memfit.tables.formats.arrow.buffers import FileBuffer
from memfit.tables.formats.arrow.layout import Damaged

_TRUE, _FALSE, _BYTE, _DOUBLE, _STRING, _LIST, _STRUCT = 1, 2, 3, 7, 8, 9, 12
_INTEGERS: Final = (4, 5, 6)
_MAX_DEPTH: Final = 16
_WINDOW_BYTES: Final = 1024


class Thrift:
    """A struct is a dict by field number. Strings are stepped over: statistics may hold whole texts."""

    def __init__(self, file: FileBuffer, at: int) -> None:
        self._file = file
        self.at = self._window_at = at
        self._window = b""

    def struct(self, depth: int = 0) -> dict[int, Any]:
        return {
            number: kind == _TRUE if kind <= _FALSE else self._value(kind, depth)
            for number, kind in self._fields()
        }

    def items_of(self, wanted: int) -> Iterator[Any]:
        """The items of one list in this struct, without holding them all."""
        for number, kind in self._fields():
            if kind == _LIST and number == wanted:
                yield from self._items(0)
                return
            if kind > _FALSE:
                self._value(kind, 0)

    def _fields(self) -> Iterator[tuple[int, int]]:
        number = 0
        while head := self._byte():
            number = number + (head >> 4) if head >> 4 else self._integer()
            yield number, head & 15

    def _items(self, depth: int) -> Iterator[Any]:
        head = self._byte()
        for _ in range(self._varint() if head >> 4 == 15 else head >> 4):
            yield self._value(head & 15, depth)

    def _value(self, kind: int, depth: int) -> Any:
        if kind in _INTEGERS:
            return self._integer()
        if kind in (_STRING, _DOUBLE):
            length = self._varint() if kind == _STRING else 8
            self.at += length
            return None
        if kind in (_TRUE, _FALSE, _BYTE):
            return self._byte()
        if kind in (_LIST, _STRUCT) and depth < _MAX_DEPTH:
            return list(self._items(depth + 1)) if kind == _LIST else self.struct(depth + 1)
        raise Damaged("a header cannot be read")

    def _integer(self) -> int:
        zigzag = self._varint()
        return (zigzag >> 1) ^ -(zigzag & 1)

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
            self._window = self._file.part(self.at, self._file.length - self.at)[0:_WINDOW_BYTES]
            if not self._window:
                raise Damaged("it ends inside a header")
        self.at += 1
        return self._window[self.at - 1 - self._window_at]
