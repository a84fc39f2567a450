"""The pages of a Parquet file, which pyarrow does not show. Field numbers are those of parquet.thrift.

Knowing the pages lets a column chunk that pyarrow would read in 134 MiB be read in 9.
"""

import struct
from collections.abc import Iterator
from typing import Any, Final, NamedTuple

import numpy as np
import pyarrow as pa

from memfit.tables.formats.arrow.buffers import Damaged, FileBuffer, read
from memfit.tables.formats.arrow.thrift import FALSE, STRUCT, Thrift
from memfit.tables.formats.arrow.types import POOL

# Planning must itself stay small, so a larger page is judged by its header alone.
_MOST_OPENED_BYTES: Final = 4 << 20
_MOST_OPENED_DICTIONARY_BYTES: Final = 16 << 20  # the column of a larger one is read a row at a time
_MOST_OPENED_VALUES: Final = 2 << 20

BY_DICTIONARY: Final = (2, 8)  # encodings
_DATA, _INDEX, _DICTIONARY, _DATA_V2 = range(4)
_DETAILS: Final = {_DATA: 5, _DICTIONARY: 7, _DATA_V2: 8}
_RLE, _ROW_GROUPS = 3, 4
_CODECS: Final = {1: "snappy", 2: "gzip", 4: "brotli", 6: "zstd", 7: "lz4_raw"}
_BITS: Final = [bytes(byte >> bit & 1 for bit in range(8)) for byte in range(256)]


class ColumnChunk(NamedTuple):
    """One leaf column of one row group."""

    start: int
    values: int
    codec: int  # 0 for none


class Page(NamedTuple):
    kind: int
    values: int  # nulls included
    encoding: int
    size: int  # inflated
    header_bytes: int
    stored: FileBuffer
    details: dict[int, Any]  # the header of its own kind of page

    @property
    def is_dictionary(self) -> bool:
        return self.kind == _DICTIONARY


class Opened(NamedTuple):
    repetition: bytes | memoryview
    data: bytes | memoryview


def row_groups(file: FileBuffer) -> Iterator[tuple[int, list[ColumnChunk]]]:
    """Each group's rows and chunks. pyarrow's `RowGroupMetaData.column` aborts the process on some damage."""
    footer = Thrift.at_footer(file)
    for number, kind in footer.fields():
        if number == _ROW_GROUPS:
            break
        if kind > FALSE:
            footer.value(kind)
    try:
        for group in map(footer.value, footer.items()):
            chunks = []
            for column in group[1]:
                data_at, dictionary_at = column[3][9], column[3].get(11, 0)
                start = dictionary_at if 0 < dictionary_at < data_at else data_at
                chunks.append(ColumnChunk(int(start), int(column[3][5]), int(column[3][4])))
            yield int(group[3]), chunks
    except (KeyError, TypeError) as error:
        raise Damaged("its footer cannot be read") from error


def pages(file: FileBuffer, chunk: ColumnChunk) -> Iterator[Page]:
    at, left = chunk.start, chunk.values
    while left > 0:
        thrift = Thrift(file, at)
        header = thrift.value(STRUCT)
        try:
            kind, size, stored = header[1], header[2], file.part(thrift.at, header[3])
            if kind != _INDEX:
                details = header[_DETAILS[kind]]
                values, encoding = details[1], details[4 if kind == _DATA_V2 else 2]
                if size < 0 or not 0 <= values <= (8 * size if kind == _DICTIONARY else left):
                    raise Damaged("a page has an impossible size")
                left -= 0 if kind == _DICTIONARY else values
                yield Page(kind, values, encoding, size, thrift.at - at, stored, details)
        except (KeyError, TypeError) as error:
            raise Damaged("a page's header cannot be read") from error
        at = thrift.at + stored.length


def open_page(page: Page, codec: int, leaf: Any) -> Opened | None:
    """None if it is too large to open while planning, or in a form that only pyarrow reads."""
    if (
        page.size > (_MOST_OPENED_DICTIONARY_BYTES if page.is_dictionary else _MOST_OPENED_BYTES)
        or page.values > _MOST_OPENED_VALUES
        or (codec and codec not in _CODECS)
    ):
        return None
    data: bytes | memoryview = memoryview(read(page.stored, 0, page.stored.length))
    size = page.size
    repetition: bytes | memoryview = b""
    if page.kind == _DATA_V2:  # its levels are never compressed
        levels_bytes = page.details.get(5, 0) + page.details.get(6, 0)
        repetition, data, size = data[: page.details.get(6, 0)], data[levels_bytes:], size - levels_bytes
    if codec and size > 0 and page.details.get(7, True):
        data = memoryview(pa.decompress(data, size, _CODECS[codec], memory_pool=POOL))
    if page.kind == _DATA:
        for most, encoding_field in ((leaf.max_repetition_level, 4), (leaf.max_definition_level, 3)):
            if most and page.details.get(encoding_field) != _RLE:
                return None
            if most:
                end = 4 + int.from_bytes(data[:4], "little")
                repetition, data = repetition or data[4:end], data[end:]
    return Opened(repetition, data)


def longest_string(data: bytes | memoryview) -> int:
    """In the plain encoding, where each follows its length."""
    unpack = struct.Struct("<I").unpack_from
    at = longest = 0
    last = len(data) - 4
    while at <= last:
        (length,) = unpack(data, at)
        at += 4 + length
        if length > longest:
            longest = length
    return min(longest, len(data))


def row_starts(repetition: bytes | memoryview, max_level: int, count: int) -> np.ndarray:
    """Which of a list column's values start a row: those at level 0, in Parquet's runs and packed bits."""
    data, width = bytes(repetition), max_level.bit_length()
    continues = bytearray()
    at = 0
    while len(continues) < count:
        head = shift = 0
        while data[at] & 0x80:
            head |= (data[at] & 0x7F) << shift
            at, shift = at + 1, shift + 7
        head |= data[at] << shift
        packed = data[at + 1 : at + 1 + (width * (head >> 1) if head & 1 else (width + 7) // 8)]
        at += 1 + len(packed)
        if not head & 1:
            continues += (b"\1" if any(packed) else b"\0") * min(head >> 1, count)
            continue
        bits = b"".join([_BITS[byte] for byte in packed])
        if width > 1:
            bits = (
                np.frombuffer(bits, np.uint8, len(bits) // width * width)
                .reshape(-1, width)
                .any(axis=1)
                .tobytes()
            )
        continues += bits
    return np.flatnonzero(np.frombuffer(continues, np.uint8)[:count] == 0)
