"""Parquet, a page at a time, in batches as long as its page headers show to be safe."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final

import pyarrow as pa
import pyarrow.parquet as pq

from memfit.errors import InputError
from memfit.tables.cost import too_large
from memfit.tables.formats.arrow import types
from memfit.tables.formats.arrow.base import ArrowTable, Run
from memfit.tables.formats.arrow.buffers import Damaged, FileBuffer, open_buffer, open_native
from memfit.tables.formats.arrow.columns import Column, column_of
from memfit.tables.formats.arrow.parquet_costs import BATCH_ROWS, STREAM_BUFFER_BYTES, chunk_cost
from memfit.tables.formats.arrow.parquet_dictionaries import is_large_dictionary, plain_metadata
from memfit.tables.formats.arrow.parquet_pages import ColumnChunk, row_groups
from memfit.tables.identity import stamp
from memfit.tables.rows import ReadOptions
from memfit.tables.table import Opening

# What longer batches may add to the least that a row group can be read in. Each column brings a share.
_SPEED_BYTES: Final = 2 << 20
_NOTED_PAGE_BYTES: Final = 16 << 20
_UNREAD: Final = 255  # in place of a batch length: the group is one row, known to be too large

# To measure these again, run pytest -s tests/tables/test_arrow_memory.py.
_LIBRARY_BYTES: Final = 4 << 20  # pages of libparquet and the codecs, first touched by reading
_POOL_BYTES: Final = 12 << 20
_CHUNK_METADATA_BYTES: Final = 1000  # the parsed footer, for each column of each row group
_SCHEMA_BYTES: Final = 3000  # for each column, read or not: its schemas in Parquet, Arrow and Python
_MANIFEST_BYTES: Final = 1000  # and again in each reader


class ParquetTable(ArrowTable):
    row_count: int

    def __init__(self, path: Path, options: ReadOptions, opening: Opening) -> None:
        super().__init__(str(path), [path], options)
        self._plans = opening.plans
        self._choices = bytearray()  # for each row group and column read, an index into BATCH_ROWS
        self._as_plain: list[str] = []  # the columns that are read without their dictionaries
        with self.reading():
            reader = self._reader()
            self.describe(reader.schema_arrow)
            metadata = reader.metadata
            self.row_count = sum(metadata.row_group(n).num_rows for n in range(metadata.num_row_groups))

    def plan(self) -> int:
        key = f"{self.name} {stamp(self.paths)} {hash(self.reads)}"
        if (saved := self._plans.get(key)) is None:
            with open_buffer(self.paths[0]) as file:
                size_bytes = self._walk_pages(file)
            saved = self._plans[key] = json.dumps([size_bytes, self._choices.hex(), self._as_plain])
        size_bytes, choices, self._as_plain = json.loads(saved)
        self._choices = bytearray.fromhex(choices)
        return int(size_bytes)

    def runs(self, start: int) -> Iterator[Run | None]:
        first = self._reader()
        metadata, leaves = first.metadata, self._leaves(first)
        del first
        if self._as_plain:
            with open_buffer(self.paths[0]) as file:
                metadata = plain_metadata(file, metadata, self._as_plain)
        # A reader has one batch length, for all that it is reading at the time.
        readers = [self._reader(metadata) if n in self._choices else None for n in range(len(BATCH_ROWS))]
        for group in range(len(self._choices) // len(leaves)):
            rows = metadata.row_group(group).num_rows
            choices = self._choices[group * len(leaves) : (group + 1) * len(leaves)]
            if start < rows and choices[0] == _UNREAD:
                yield None
            elif start < rows:
                pairs = zip(choices, leaves.values(), strict=True)
                yield from _side_by_side([_feed(readers[n], n, group, own) for n, own in pairs], start, rows)
                if self.buffer_bytes > 4 * _POOL_BYTES and types.default_pool_hoards():
                    pa.default_memory_pool().release_unused()
            start = max(0, start - rows)

    def _reader(self, metadata: Any = None) -> Any:
        """`ParquetFile` is this, but takes no memory pool, and takes a dot in a name for nesting."""
        reader = pq.ParquetReader(memory_pool=types.POOL)
        reader.open(
            open_native(self.paths[0]),
            metadata=metadata,
            buffer_size=STREAM_BUFFER_BYTES,  # else each column chunk is read whole
            pre_buffer=False,
            page_checksum_verification=True,
            arrow_extensions_enabled=True,
            coerce_int96_timestamp_unit="us",  # in nanoseconds, a year outside 1678 to 2261 wraps around
        )
        return reader

    def _leaves(self, reader: Any) -> dict[str, list[int]]:
        """For each column that is read, the numbers of Parquet's own columns in it."""
        leaves: dict[str, list[int]] = {name: [] for name in self.reads}
        for leaf, path in enumerate(reader.column_paths):
            leaves.get(path[0], []).append(leaf)
        return leaves

    def _groups(self, file: FileBuffer) -> Iterator[tuple[int, int, list[ColumnChunk]]]:
        """Each row group's first row, rows and chunks."""
        # Later rows are never read, whether the limit counts a shard's rows or the input's.
        wanted = self.row_count if self.options.limit is None else self.options.limit * self.options.shard[1]
        first_row = 0
        for rows, chunks in row_groups(file):
            if first_row >= wanted:
                return
            yield first_row, rows, chunks
            first_row += rows
        if first_row < min(wanted, self.row_count):
            raise Damaged("its footer lists too few row groups")

    def _walk_pages(self, file: FileBuffer) -> int:
        """Chooses how each row group is read, and gives the most memory that one then takes."""
        reader = self._reader()
        metadata, leaves = reader.metadata, self._leaves(reader)
        read_as = [leaf for type in self.columns.values() for leaf in types.leaves(type)]
        names = {leaf: name for name, own in leaves.items() for leaf in own}
        stored_as = {leaf: metadata.schema.column(leaf) for leaf in names}
        if not any(key.startswith(b"org.apache.spark") for key in metadata.metadata or ()):
            self.notes += [
                f"the column {name!r} has INT96 timestamps, which are read to the microsecond"
                for name, own in leaves.items()
                if any(stored_as[leaf].physical_type == "INT96" for leaf in own)
            ]
        encoded = [leaf for leaf in names if pa.types.is_dictionary(read_as[leaf])]
        groups = self._groups(file) if encoded else ()
        as_plain = {
            names[n] for *_, chunks in groups for n in encoded if is_large_dictionary(file, chunks[n])
        }
        self._choices, self._as_plain = bytearray(), sorted(as_plain)

        most = largest_page = 0
        for first_row, rows, chunks in self._groups(file):
            costs = {
                leaf: chunk_cost(file, chunks[leaf], stored_as[leaf], read_as[leaf], rows, name in as_plain)
                for leaf, name in names.items()
            }
            if self._is_unread(max(cost.proven_row for cost in costs.values()), first_row, rows):
                self._choices += bytes([_UNREAD] * len(leaves))
                continue
            total = sum(c.standing_bytes for c in costs.values()) + max(
                c.passing_bytes for c in costs.values()
            )
            for own in leaves.values():
                sizes = [sum(costs[leaf].batch_bytes[n] for leaf in own) for n in range(len(BATCH_ROWS))]
                room = sizes[-1] + _SPEED_BYTES // len(leaves)
                self._choices.append(next(n for n, size in enumerate(sizes) if size <= room))
                total += sizes[self._choices[-1]]
            most = max(most, total)
            largest_page = max(largest_page, *(cost.largest_page_bytes for cost in costs.values()))
        if types.default_pool_hoards():
            most += most // 2 + _POOL_BYTES
        if largest_page > _NOTED_PAGE_BYTES:
            self.notes.append(
                f"{self.name} has a page of {largest_page >> 20} MiB, so reading it takes {most >> 20} MiB: "
                "save it with smaller row groups to need less memory"
            )
        column_bytes = _SCHEMA_BYTES + _MANIFEST_BYTES * len(set(self._choices))
        column_bytes += _CHUNK_METADATA_BYTES * metadata.num_row_groups
        footer_bytes = 2 * metadata.serialized_size + column_bytes * metadata.num_columns
        return int(_LIBRARY_BYTES + footer_bytes * (3 if as_plain else 1) + most)

    def _is_unread(self, proven: tuple[int, int, int], first_row: int, rows: int) -> bool:
        """pyarrow cannot step over a page, so only a group of one row can be skipped without loading it."""
        options = self.options
        size, first, last = proven
        if size <= options.max_row_bytes:
            return False
        if rows > 1 and not options.skip_bad_rows and options.limit is None and options.shard[1] == 1:
            first, last = first_row + first + 1, first_row + last + 1
            place = f"row {first}" if first == last else f"one of rows {first} to {last}"
            raise InputError(
                f"{self.name}, {place}: {too_large(options.max_row_bytes)}, or add --skip-bad-rows"
            )
        return rows == 1


def _feed(reader: Any, choice: int, group: int, leaves: list[int]) -> Iterator[Column]:
    batches = reader.iter_batches(BATCH_ROWS[choice], [group], column_indices=leaves, use_threads=False)
    return map(lambda batch: column_of(batch.column(0)), batches)  # noqa: C417 - a generator would keep one


def _side_by_side(feeds: list[Iterator[Column]], start: int, rows: int) -> Iterator[Run]:
    """Runs over columns whose batches differ in length, so that one long text does not slow the others."""
    current: dict[int, Column] = {}  # each feed's batch
    ends = [0] * len(feeds)
    while start < rows:
        for index, feed in enumerate(feeds):
            while ends[index] <= start:
                current.pop(index, None)  # freed before the next is read
                try:
                    current[index] = next(feed)
                except StopIteration:
                    raise Damaged("a column has fewer rows than its row group") from None
                ends[index] += current[index].length
        stop = min(*ends, rows)
        yield Run([(current[n], current[n].length - end + start) for n, end in enumerate(ends)], stop - start)
        start = stop
