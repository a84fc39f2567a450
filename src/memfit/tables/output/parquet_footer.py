"""One Parquet file from several, so that its footer is never in memory whole.

pyarrow keeps about a KiB for every column of every row group until it closes a file. So a large file is
written as segments, each a file of its own to pyarrow, one after another. Their footers are moved aside as
they come, with the offsets shifted, and are joined at the end. A footer is a FileMetaData of parquet.thrift,
in Thrift's compact protocol.
"""

import os
import shutil
from collections.abc import Iterator
from typing import Any, BinaryIO, Final

from memfit.errors import InputError

_MAGIC: Final = b"PAR1"
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _STRUCT = 1, 2, 3, 4, 5, 6, 7, 8, 9, 12
_ROWS, _ROW_GROUPS = 3, 4  # of FileMetaData
_OFFSET, _ORDINAL = "offset", "ordinal"
# By field number: a RowGroup, its ColumnChunks, and their ColumnMetaData.
_ROW_GROUP: Final = {1: {2: _OFFSET, 3: {9: _OFFSET, 10: _OFFSET, 11: _OFFSET}}, 5: _OFFSET, 7: _ORDINAL}
_MOST_ORDINAL: Final = 0x7FFF  # only encrypted files use it


class Segments:
    """A sink for pyarrow. Call `end_segment` after each writer is closed but the last, and then `finish`."""

    closed = False

    def __init__(self, file: BinaryIO, footers: BinaryIO) -> None:
        self._file, self._footers = file, footers
        self._shift = self._unwritten = self._rows = self._groups = 0
        self._before_rows = self._after_groups = b""

    def write(self, data: Any) -> None:
        view = memoryview(data)
        skipped = min(self._unwritten, len(view))  # the magic that each segment starts with
        self._unwritten -= skipped
        self._file.write(view[skipped:])

    def end_segment(self) -> None:
        file = self._file
        file.seek(-8, os.SEEK_END)
        size = int.from_bytes(file.read(4), "little")
        end = file.seek(-8 - size, os.SEEK_END)
        footer = _Cursor(file.read(size))
        for number, kind in footer.fields():
            if number == _ROWS:
                self._before_rows = footer.data[: footer.at]
                self._rows += footer.integer()
            elif number == _ROW_GROUPS:
                for _ in range(footer.list_head()[0]):
                    self._footers.write(footer.shifted(self._shift, min(self._groups, _MOST_ORDINAL)))
                    self._groups += 1
                self._after_groups = footer.data[footer.at :]
                break
            else:
                footer.step(kind, None)
        file.seek(end)
        file.truncate()
        self._shift, self._unwritten = end - len(_MAGIC), len(_MAGIC)

    def finish(self) -> None:
        if not self._groups:  # pyarrow wrote the only segment, footer and all
            return
        self.end_segment()
        file, start = self._file, self._file.tell()
        # The list is the next field after the rows, and its length follows its head.
        file.write(self._before_rows + _varint(self._rows << 1))
        file.write(bytes([1 << 4 | _LIST, 0xF0 | _STRUCT]) + _varint(self._groups))
        self._footers.seek(0)
        shutil.copyfileobj(self._footers, file)
        file.write(self._after_groups)
        if (size := file.tell() - start) >> 31:
            raise InputError(
                "so many columns and rows pass Parquet's limit on a footer: write a FOLDER/ of parts"
            )
        file.write(size.to_bytes(4, "little") + _MAGIC)


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self.data, self.at = data, 0
        self._places: list[tuple[int, int, int, str]] = []  # the numbers to change: start, end, value, role

    def shifted(self, shift: int, ordinal: int) -> bytearray:
        """The next row group."""
        copied, done = bytearray(), self.at
        self.step(_STRUCT, _ROW_GROUP)
        for start, end, value, role in self._places:
            # An offset of 0 stands for none.
            copied += self.data[done:start] + _varint(
                (value and value + shift if role == _OFFSET else ordinal) << 1
            )
            done = end
        self._places.clear()
        return copied + self.data[done : self.at]

    def step(self, kind: int, role: Any) -> None:
        """Over one value, noting where the numbers are that `role` names."""
        if kind in (_I16, _I32, _I64):
            start, value = self.at, self.integer()
            if role:
                self._places.append((start, self.at, value, role))
        elif kind == _STRUCT:
            for number, inner in self.fields():
                if inner > _FALSE:  # a field's head holds its truth
                    self.step(inner, role and role.get(number))
        elif kind == _LIST:
            count, inner = self.list_head()
            for _ in range(count):
                self.step(inner, role)
        else:
            size = self._unsigned() if kind == _BINARY else {_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8}[kind]
            self.at += size

    def fields(self) -> Iterator[tuple[int, int]]:
        number = 0
        while head := self._byte():
            number = number + (head >> 4) if head >> 4 else self.integer()
            yield number, head & 15

    def list_head(self) -> tuple[int, int]:
        head = self._byte()
        return self._unsigned() if head >> 4 == 15 else head >> 4, head & 15

    def integer(self) -> int:
        zigzag = self._unsigned()
        return (zigzag >> 1) ^ -(zigzag & 1)

    def _unsigned(self) -> int:
        value = shift = 0
        while (byte := self._byte()) & 0x80:
            value |= (byte & 0x7F) << shift
            shift += 7
        return value | byte << shift

    def _byte(self) -> int:
        self.at += 1
        return self.data[self.at - 1]


def _varint(value: int) -> bytes:
    spelled = bytearray()
    while value > 0x7F:
        spelled.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*spelled, value])
