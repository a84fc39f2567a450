"""Parquet, a page at a time, in batches as long as its page headers show to be safe."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final

import pyarrow as pa
import pyarrow.parquet as pq

from memfit.errors import InputError
from memfit.tables.formats.arrow import types
from memfit.tables.formats.arrow.base import ArrowTable, Run
from memfit.tables.formats.arrow.buffers import FileBuffer
from memfit.tables.formats.arrow.columns import Column
from memfit.tables.formats.arrow.layout import Damaged, layout_of
from memfit.tables.formats.arrow.parquet_costs import BATCH_ROWS, STREAM_BUFFER_BYTES, ChunkCost, chunk_cost
from memfit.tables.formats.arrow.parquet_dictionaries import is_large_dictionary, plain_metadata
from memfit.tables.formats.arrow.parquet_pages import row_groups
from memfit.tables.identity import stamp
from memfit.tables.rows import ReadOptions
from memfit.tables.table import Opening

# What longer batches may add to the least that a row group can be read in, over all its columns.
_SPEED_BYTES: Final = 2 << 20
_NOTED_PAGE_BYTES: Final = 16 << 20
_AS_PLAIN: Final = 64  # added to a batch length's index: the column is read without its dictionaries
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
        with self.reading(), self._open() as file:
            reader = _reader(file)
            self.describe(reader.schema_arrow)
            metadata = reader.metadata
            self.row_count = sum(
                metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)
            )

    def plan(self) -> int:
        key = f"{self.name} {stamp(self.paths)} {hash(self.reads)}"
        if (saved := self._plans.get(key)) is None:
            saved = self._plans[key] = f"{self._walk_pages()} {self._choices.hex()}"
        size, _, choices = saved.partition(" ")
        self._choices = bytearray.fromhex(choices)
        return int(size)

    def _walk_pages(self) -> int:
        # Later rows are never read, whether the limit counts a shard's rows or the input's.
        wanted = self.row_count if self.options.limit is None else self.options.limit * self.options.shard[1]
        most = largest_page = first_row = 0
        self._choices.clear()
        # In pyarrow 21, its own file cannot give its descriptor.
        with self._open() as native, self.paths[0].open("rb", buffering=0) as plain:
            reader = _reader(native)
            metadata, leaves = reader.metadata, self._leaves(reader)
            read_as = [leaf for type in self.columns.values() for leaf in _leaf_types(type)]
            stored_as = [metadata.schema.column(leaf) for leaf in range(metadata.num_columns)]
            if not any(key.startswith(b"org.apache.spark") for key in metadata.metadata or ()):
                self.notes += [
                    f"the column {name!r} has INT96 timestamps, which are read to the microsecond"
                    for name in self.reads
                    if any(stored_as[leaf].physical_type == "INT96" for leaf in leaves[name])
                ]
            file = FileBuffer(plain.fileno(), 0, os.fstat(plain.fileno()).st_size)
            for rows, chunks in row_groups(file):
                if first_row >= wanted:
                    break
                as_plain = [
                    any(is_large_dictionary(file, chunks[leaf], read_as[leaf]) for leaf in leaves[name])
                    for name in self.reads
                ]
                costs = [
                    [
                        chunk_cost(file, chunks[leaf], stored_as[leaf], read_as[leaf], rows, is_plain)
                        for leaf in leaves[name]
                    ]
                    for name, is_plain in zip(self.reads, as_plain, strict=True)
                ]
                if self._is_unread(costs, first_row, rows):
                    self._choices += bytes([_UNREAD] * len(costs))
                else:
                    most = max(most, self._choose_batches(costs, as_plain))
                    pages = (cost.largest_page_bytes for each in costs for cost in each)
                    largest_page = max(largest_page, *pages)
                first_row += rows
        if first_row < min(wanted, self.row_count):
            raise Damaged("its footer lists too few row groups")
        if types.default_pool_hoards():
            most += most // 2 + _POOL_BYTES
        if largest_page > _NOTED_PAGE_BYTES:
            self.notes.append(
                f"{self.name} has a page of {largest_page >> 20} MiB, so reading it takes {most >> 20} MiB: "
                "saved with smaller row groups, it would need less"
            )
        footer = (
            2 * metadata.serialized_size
            + (_SCHEMA_BYTES + _MANIFEST_BYTES * len(set(self._choices))) * metadata.num_columns
            + _CHUNK_METADATA_BYTES * metadata.num_row_groups * metadata.num_columns
        )
        return int(_LIBRARY_BYTES + footer * (1 + 2 * self._reads_plain) + most)

    @property
    def _reads_plain(self) -> bool:
        return any(_AS_PLAIN <= choice < _UNREAD for choice in set(self._choices))

    def runs(self, start: int) -> Iterator[Run | str]:
        width = len(self.reads)
        with self._open() as file:
            first = _reader(file)
            metadata, leaves = first.metadata, self._leaves(first)
            # A reader has one batch length, for all that it is reading at the time.
            plain = self._plain_metadata(metadata) if self._reads_plain else None
            readers = {
                choice: _reader(file, plain if choice >= _AS_PLAIN else metadata)
                for choice in set(self._choices) - {_UNREAD}
            }
            for group in range(len(self._choices) // width):
                rows = metadata.row_group(group).num_rows
                choices = self._choices[group * width : (group + 1) * width]
                if start < rows and choices[0] == _UNREAD:
                    yield self.too_large()
                elif start < rows:
                    feeds = [
                        self._feed(readers[choice], BATCH_ROWS[choice % _AS_PLAIN], group, leaves[name], name)
                        for name, choice in zip(self.reads, choices, strict=True)
                    ]
                    yield from _side_by_side(feeds, start, rows)
                    feeds.clear()
                    if self.buffer_bytes > 4 * _POOL_BYTES and types.default_pool_hoards():
                        pa.default_memory_pool().release_unused()
                start = max(0, start - rows)

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        with pa.OSFile(bytes(self.paths[0]), memory_pool=types.POOL) as file:
            yield file

    def _plain_metadata(self, metadata: Any) -> Any:
        with open(self.paths[0], "rb", buffering=0) as file:
            return plain_metadata(FileBuffer(file.fileno(), 0, os.fstat(file.fileno()).st_size), metadata)

    def _leaves(self, reader: Any) -> dict[str, list[int]]:
        leaves: dict[str, list[int]] = {name: [] for name in self.columns}
        for index, path in enumerate(reader.column_paths):
            leaves[path[0]].append(index)
        return leaves

    def _is_unread(self, costs: list[list[ChunkCost]], first_row: int, rows: int) -> bool:
        """pyarrow cannot step over a page, so only a group of one row can be skipped without loading it."""
        size, first, last = max(cost.proven_row for each in costs for cost in each)
        if size <= self.options.max_row_bytes:
            return False
        would_stop = (
            not self.options.skip_bad_rows and self.options.limit is None and self.options.shard[1] == 1
        )
        if rows > 1 and would_stop:
            first, last = first_row + first + 1, first_row + last + 1
            place = f"row {first}" if first == last else f"one of rows {first} to {last}"
            raise InputError(f"{self.name}, {place}: {self.too_large()}, or add --skip-bad-rows")
        return rows == 1

    def _choose_batches(self, costs: list[list[ChunkCost]], as_plain: list[bool]) -> int:
        """Record a batch length for each column, and give the memory that the row group then takes."""
        total = max(cost.passing_bytes for each in costs for cost in each)
        for each, is_plain in zip(costs, as_plain, strict=True):
            sizes = [sum(cost.batch_bytes[choice] for cost in each) for choice in range(len(BATCH_ROWS))]
            choice = next(
                index for index, size in enumerate(sizes) if size <= sizes[-1] + _SPEED_BYTES // len(costs)
            )
            self._choices.append(choice + _AS_PLAIN * is_plain)
            total += sizes[choice] + sum(cost.standing_bytes for cost in each)
        return total

    def _feed(self, reader: Any, rows: int, group: int, leaves: list[int], name: str) -> Iterator[Column]:
        batches = reader.iter_batches(rows, [group], column_indices=leaves, use_threads=False)
        return map(lambda batch: self.column(name, layout_of(batch.column(0))), batches)  # noqa: C417


def _side_by_side(feeds: list[Iterator[Column]], start: int, rows: int) -> Iterator[Run]:
    """Runs over columns whose batches differ in length."""
    current: dict[int, tuple[Column, int]] = {}  # each feed's batch, and the row at which it starts
    ends = [0] * len(feeds)
    while start < rows:
        for index, feed in enumerate(feeds):
            while ends[index] <= start:
                current.pop(index, None)  # freed before the next is read
                try:
                    current[index] = next(feed), ends[index]
                except StopIteration:
                    raise Damaged("a column has fewer rows than its row group") from None
                ends[index] += current[index][0].layout.length
        stop = min(*ends, rows)
        yield Run(
            [(current[index][0], start - current[index][1]) for index in range(len(feeds))], stop - start
        )
        start = stop


def _reader(file: Any, metadata: Any = None) -> Any:
    """`ParquetFile` is this, but takes no memory pool, and takes a dot in a name for nesting."""
    reader = pq.ParquetReader(memory_pool=types.POOL)
    reader.open(
        file,
        metadata=metadata,
        buffer_size=STREAM_BUFFER_BYTES,  # else each column chunk is read whole
        pre_buffer=False,
        page_checksum_verification=True,
        arrow_extensions_enabled=True,
        coerce_int96_timestamp_unit="us",  # in nanoseconds, a year outside 1678 to 2261 wraps around
    )
    return reader


def _leaf_types(type: Any) -> list[Any]:
    if types.is_extension(type):
        return _leaf_types(type.storage_type)
    return (
        [leaf for child in types.children(type) for leaf in _leaf_types(child)] if type.num_fields else [type]
    )
