"""What pyarrow holds while it reads one column chunk of a Parquet file, worked out from the pages."""

from array import array
from dataclasses import dataclass
from typing import Any, Final

import numpy as np
import pyarrow as pa

from memfit.tables.formats.arrow import types
from memfit.tables.formats.arrow.buffers import FileBuffer
from memfit.tables.formats.arrow.parquet_pages import (
    BY_DICTIONARY,
    ColumnChunk,
    Opened,
    Page,
    longest_string,
    open_page,
    pages,
    row_starts,
)

BATCH_ROWS: Final = (4096, 256, 32, 4, 1)
STREAM_BUFFER_BYTES: Final = 16 << 10

_PLAIN: Final = 0
_DELTA_LENGTHS, _DELTA_STRINGS = 6, 7
_WIDTHS: Final = {"BOOLEAN": 1, "INT32": 4, "INT64": 8, "INT96": 12, "FLOAT": 4, "DOUBLE": 8, "BYTE_ARRAY": 4}
_READER_BYTES: Final = 24 << 10  # a column's reader and its decoders
_ENTRY_BYTES: Final = 20  # a string's pointer, length and offset in the decoder's dictionary
_DICTIONARY_COPIES: Final = 3  # of one that stays encoded: the builder's, this batch's and the last batch's
_HASHED_ENTRY_BYTES: Final = 200  # its slots in a hash table that has just grown


@dataclass
class ChunkCost:
    standing_bytes: int  # the inflated page and the dictionary, which last as long as the reader
    passing_bytes: int  # more while a page is loaded, which happens for one column at a time
    batch_bytes: list[int]  # the decoded values, for each of BATCH_ROWS
    largest_page_bytes: int
    proven_row: tuple[int, int, int]  # (bytes, first, last): one of those rows has at least that many


def chunk_cost(
    file: FileBuffer, chunk: ColumnChunk, leaf: Any, type: Any, rows: int, as_plain: bool
) -> ChunkCost:
    """`leaf` describes the column as Parquet stores it, and `type` is its type in the Arrow schema."""
    is_text = leaf.physical_type == "BYTE_ARRAY"
    is_categorical = pa.types.is_dictionary(type)
    stays_encoded = is_categorical and not as_plain
    width = _WIDTHS.get(leaf.physical_type, leaf.length)
    extent = _Extent(leaf.max_repetition_level)
    page_bytes = header_bytes = dictionary_bytes = hashed_bytes = scratch_bytes = peak_bytes = 0
    longest_repeated = longest_plain = 0
    proven = (0, 0, 0)
    for page in pages(file, chunk):
        if chunk.codec:  # the stored page, and the copy made when the buffer for inflating grows
            loading = page.stored.length + (
                max(0, 2 * page_bytes - page.size) if page.size > page_bytes else 0
            )
        else:  # a page lives until the next has been read
            loading = min(page_bytes, page.size)
        page_bytes, header_bytes = max(page_bytes, page.size), max(header_bytes, page.header_bytes)
        peak_bytes = max(peak_bytes, dictionary_bytes + page_bytes + loading)

        has_lengths = is_text and (page.is_dictionary or page.encoding == _PLAIN)
        has_rows = leaf.max_repetition_level and not page.is_dictionary
        opened = open_page(page, chunk.codec, leaf) if has_lengths or has_rows else None
        longest = longest_string(opened.data) if opened and has_lengths else page.size
        span = (0, rows - 1)
        if page.is_dictionary:
            dictionary_bytes += page.size + (_ENTRY_BYTES * page.values if is_text else 0)
            if is_text and not stays_encoded:
                longest_repeated = longest
        elif is_text and page.encoding not in BY_DICTIONARY:
            span = extent.add(page, opened, page.size)
            longest_plain = max(longest_plain, longest)
            if page.encoding == _DELTA_STRINGS:  # a value may repeat most of the one before
                longest_repeated = max(longest_repeated, longest)
            if page.encoding in (_DELTA_LENGTHS, _DELTA_STRINGS):
                scratch_bytes = max(scratch_bytes, 8 * page.values)
        else:
            extent.add(page, opened, 0)
        if stays_encoded and (page.is_dictionary or page.encoding not in BY_DICTIONARY):
            hashed_bytes += _DICTIONARY_COPIES * page.size + _HASHED_ENTRY_BYTES * page.values
        # A page small enough to open is simply read, which finds the very row. A categorical
        # column's dictionary may have entries that no row uses.
        if has_lengths and page.values and not opened and not (page.is_dictionary and is_categorical):
            proven = max(proven, (page.size // page.values - 16, *span))
        del opened

    value_bytes = (
        width + _converted_bytes(type) + 2 * (bool(leaf.max_repetition_level) + 1) + longest_repeated
    )
    batches = []
    for batch_rows in BATCH_ROWS:
        values = min(batch_rows * extent.most_row_values, chunk.values)
        plain = min(extent.most_plain_bytes(batch_rows), values * longest_plain)
        decoded = values * value_bytes + plain
        # Its buffers double as they fill, unless there is just the one value.
        batches.append(decoded if values == 1 else 2 * decoded)
    standing = page_bytes + dictionary_bytes + scratch_bytes + hashed_bytes
    return ChunkCost(
        standing + _READER_BYTES + STREAM_BUFFER_BYTES + 3 * header_bytes,
        max(0, peak_bytes - standing),
        batches,
        page_bytes,
        proven if extent.is_exact else (proven[0], 0, rows - 1),
    )


def _converted_bytes(type: Any) -> int:
    """What a value takes in a second array, if its Arrow type is not the one that is stored."""
    if pa.types.is_decimal(type):
        return int(type.byte_width)
    if types.is_view(type):
        return 16
    return 8 if types.is_large(type) or types.is_moment(type) else 2


class _Extent:
    """Which rows each page holds. A row of a list column has many values, and may run over pages."""

    def __init__(self, max_repetition: int) -> None:
        self._max_repetition = max_repetition
        self._rows = 0  # begun so far; too few if not `is_exact`, which only makes bounds larger
        self._open_values = 0  # of the last row begun
        self._firsts, self._lasts, self._sizes = array("q"), array("q"), array("q")
        self.most_row_values = 1
        self.is_exact = True

    def add(self, page: Page, opened: Opened | None, plain_bytes: int) -> tuple[int, int]:
        """The page's first and last rows."""
        first = self._rows
        if not self._max_repetition:
            self._rows += page.values
        elif opened is None:
            # A row may fill this page and run on from the one before. One that covered three such
            # pages would be far over the row limit.
            self.is_exact = False
            self.most_row_values = max(self.most_row_values, self._open_values + page.values)
            self._open_values = page.values
            first, self._rows = max(0, first - 1), first + 1
        elif len(starts := row_starts(opened.repetition, self._max_repetition, page.values)):
            first = max(0, first - bool(starts[0]))
            longest = int(np.diff(starts).max(initial=self._open_values + starts[0]))
            self.most_row_values = max(self.most_row_values, longest)
            self._open_values = page.values - int(starts[-1])
            self._rows += len(starts)
        else:
            first = max(0, first - 1)
            self._open_values += page.values
        self.most_row_values = max(self.most_row_values, self._open_values)
        last = max(first, self._rows - 1)
        if plain_bytes:
            self._firsts.append(first)
            self._lasts.append(last)
            self._sizes.append(plain_bytes)
        return first, last

    def most_plain_bytes(self, batch_rows: int) -> int:
        """The size of the pages that one batch can touch."""
        most = total = oldest = 0
        for first, size in zip(self._firsts, self._sizes, strict=True):
            total += size
            while self._lasts[oldest] + batch_rows <= first:
                total -= self._sizes[oldest]
                oldest += 1
            most = max(most, total)
        return most
