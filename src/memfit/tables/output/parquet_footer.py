"""One Parquet file from several, so that its footer is never in memory whole.

pyarrow keeps about a KiB for every column of every row group until it closes a file. So a large file is
written as segments, each a file of its own to pyarrow, one after another. Their footers are moved aside as
they come, with the offsets shifted, and are joined at the end. A footer is a FileMetaData of parquet.thrift.
"""

import shutil
from collections.abc import Iterator
from typing import Any, BinaryIO, Final

from memfit.errors import InputError
from memfit.tables.formats.arrow.buffers import FileBuffer
from memfit.tables.formats.arrow.thrift import FALSE, LIST, STRUCT, Thrift, varint

_MAGIC: Final = b"PAR1"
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
        self._file.flush()
        data = FileBuffer(self._file.fileno(), 0, self._file.tell())
        footer = Thrift.at_footer(data)
        start = footer.at
        for number, kind in footer.fields():
            if number == _ROW_GROUPS:
                break
            if number == _ROWS:
                self._before_rows = data[start : footer.at]
            value = footer.value(kind)
            self._rows += value if number == _ROWS else 0
        for kind in footer.items():
            done = footer.at
            for at, value, role in _numbers(footer, kind, _ROW_GROUP):
                # An offset of 0 stands for none.
                changed = (
                    value and value + self._shift if role == _OFFSET else min(self._groups, _MOST_ORDINAL)
                )
                self._footers.write(data[done:at] + varint(changed << 1))
                done = footer.at
            self._footers.write(data[done : footer.at])
            self._groups += 1
        self._after_groups = data[footer.at : data.length - 8]
        self._file.truncate(self._file.seek(start))
        self._shift, self._unwritten = start - len(_MAGIC), len(_MAGIC)

    def finish(self) -> None:
        if not self._groups:  # pyarrow wrote the only segment, footer and all
            return
        self.end_segment()
        file, start = self._file, self._file.tell()
        # The list is the next field after the rows, and its length follows its head.
        file.write(self._before_rows + varint(self._rows << 1))
        file.write(bytes([1 << 4 | LIST, 0xF0 | STRUCT]) + varint(self._groups))
        self._footers.seek(0)
        shutil.copyfileobj(self._footers, file)
        file.write(self._after_groups)
        if (size := file.tell() - start) >> 31:
            raise InputError(
                "there are too many columns and rows for the footer of one Parquet file: write a FOLDER/ "
                "of parts"
            )
        file.write(size.to_bytes(4, "little") + _MAGIC)


def _numbers(footer: Thrift, kind: int, role: Any) -> Iterator[tuple[int, int, str]]:
    """Steps over one value, and gives the place, value and role of each number in it that `role` names."""
    if not role:
        footer.value(kind)
    elif kind == STRUCT:
        for number, inner in footer.fields():
            if inner > FALSE:
                yield from _numbers(footer, inner, role.get(number))
    elif kind == LIST:
        for inner in footer.items():
            yield from _numbers(footer, inner, role)
    else:
        yield footer.at, footer.value(kind), role
