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
from memfit.tables.formats.arrow.buffers import Damaged, FileBuffer, open_buffer
from memfit.tables.formats.arrow.parquet_costs import BATCH_ROWS, STREAM_BUFFER_BYTES, ChunkCost, chunk_cost
from memfit.tables.formats.arrow.parquet_dictionaries import is_large_dictionary, plain_metadata
from memfit.tables.formats.arrow.parquet_pages import ColumnChunk, row_groups
from memfit.tables.identity import stamp
from memfit.tables.rows import ReadOptions
from memfit.tables.table import Opening

# What longer batches may add to the least that a row group can be read in. Each column brings a share.
_SPEED_BYTES: Final = 2 << 20
_NOTED_PAGE_BYTES: Final = 16 << 20

# To measure these again, run pytest -s tests/tables/test_arrow_memory.py.
_LIBRARY_BYTES: Final = 4 << 20  # pages of libparquet and the codecs, first touched by reading
_POOL_BYTES: Final = 12 << 20
_CHUNK_METADATA_BYTES: Final = 1000  # the parsed footer, for each column of each row group
_SCHEMA_BYTES: Final = 4000  # for each column, read or not: its schemas in Parquet, Arrow and Python


class ParquetTable(ArrowTable):
    row_count: int

    def __init__(self, path: Path, options: ReadOptions, opening: Opening) -> None:
        super().__init__(str(path), [path], options)
        self._plans = opening.plans
        self._batch_rows: list[int] = []  # for each row group; 0 if it is one row, known to be too large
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
                saved = self._plans[key] = json.dumps(
                    [self._walk_pages(file), self._batch_rows, self._as_plain]
                )
        size_bytes, self._batch_rows, self._as_plain = json.loads(saved)
        return int(size_bytes)

    def runs(self, start: int) -> Iterator[Run | None]:
        reader = self._reader()
        if self._as_plain:
            with open_buffer(self.paths[0]) as file:
                reader = self._reader(plain_metadata(file, reader.metadata, self._as_plain))
        leaves = list(self._leaves(reader))
        for group, batch_rows in enumerate(self._batch_rows):
            left = reader.metadata.row_group(group).num_rows
            if start >= left:
                start -= left
                continue
            if not batch_rows:
                yield None
                continue
            for batch in reader.iter_batches(batch_rows, [group], column_indices=leaves, use_threads=False):
                if start < len(batch):
                    yield self.run_of(batch, start)
                start, left = max(0, start - len(batch)), left - len(batch)
                del batch  # freed before the next is read
            if left:
                raise Damaged("a column has fewer rows than its row group")
            if self.buffer_bytes > 4 * _POOL_BYTES and types.default_pool_hoards():
                pa.default_memory_pool().release_unused()

    def _reader(self, metadata: Any = None) -> Any:
        """`ParquetFile` is this, but takes no memory pool, and takes a dot in a name for nesting."""
        reader = pq.ParquetReader(memory_pool=types.POOL)
        reader.open(
            pa.OSFile(bytes(self.paths[0]), memory_pool=types.POOL),
            metadata=metadata,
            buffer_size=STREAM_BUFFER_BYTES,  # else each column chunk is read whole
            pre_buffer=False,
            page_checksum_verification=True,
            arrow_extensions_enabled=True,
            coerce_int96_timestamp_unit="us",  # in nanoseconds, a year outside 1678 to 2261 wraps around
        )
        return reader

    def _leaves(self, reader: Any) -> dict[int, str]:
        """The number of each of Parquet's columns that is read, and the name of the column that it is in."""
        reads = set(self.reads)
        return {leaf: path[0] for leaf, path in enumerate(reader.column_paths) if path[0] in reads}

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
        stored_as = {leaf: metadata.schema.column(leaf) for leaf in leaves}
        if not any(key.startswith(b"org.apache.spark") for key in metadata.metadata or ()):
            names = dict.fromkeys(name for n, name in leaves.items() if stored_as[n].physical_type == "INT96")
            self.notes += [
                f"the column {n!r} has INT96 timestamps, which are read to the microsecond" for n in names
            ]
        encoded = [leaf for leaf in leaves if pa.types.is_dictionary(read_as[leaf])]
        groups = self._groups(file) if encoded else ()
        as_plain = {
            leaves[n] for *_, chunks in groups for n in encoded if is_large_dictionary(file, chunks[n])
        }
        self._batch_rows, self._as_plain = [], sorted(as_plain)

        most = largest_page = 0
        for first_row, rows, chunks in self._groups(file):
            costs = [
                chunk_cost(file, chunks[leaf], stored_as[leaf], read_as[leaf], rows, name in as_plain)
                for leaf, name in leaves.items()
            ]
            if self._is_unread(costs, first_row, rows):
                self._batch_rows.append(0)
                continue
            sizes = [sum(each) for each in zip(*(cost.batch_bytes for cost in costs), strict=True)]
            share = _SPEED_BYTES // len(costs)
            room = sum(next(s for s in c.batch_bytes if s <= c.batch_bytes[-1] + share) for c in costs)
            choice = next(index for index, size in enumerate(sizes) if size <= room)
            self._batch_rows.append(BATCH_ROWS[choice])
            standing_bytes = sum(cost.standing_bytes for cost in costs)
            most = max(most, sizes[choice] + standing_bytes + max(cost.passing_bytes for cost in costs))
            largest_page = max(largest_page, *(cost.largest_page_bytes for cost in costs))
        if types.default_pool_hoards():
            most += most // 2 + _POOL_BYTES
        if largest_page > _NOTED_PAGE_BYTES:
            self.notes.append(
                f"{self.name} has a page of {largest_page >> 20} MiB, so reading it takes {most >> 20} MiB: "
                "saved with smaller row groups, it would need less"
            )
        column_bytes = _SCHEMA_BYTES + _CHUNK_METADATA_BYTES * metadata.num_row_groups
        footer_bytes = 2 * metadata.serialized_size + column_bytes * metadata.num_columns
        return int(_LIBRARY_BYTES + footer_bytes * (3 if as_plain else 1) + most)

    def _is_unread(self, costs: list[ChunkCost], first_row: int, rows: int) -> bool:
        """pyarrow cannot step over a page, so only a group of one row can be skipped without loading it."""
        options = self.options
        size, first, last = max(cost.proven_row for cost in costs)
        if size <= options.max_row_bytes:
            return False
        if rows > 1 and not options.skip_bad_rows and options.limit is None and options.shard[1] == 1:
            first, last = first_row + first + 1, first_row + last + 1
            place = f"row {first}" if first == last else f"one of rows {first} to {last}"
            raise InputError(
                f"{self.name}, {place}: {too_large(options.max_row_bytes)}, or add --skip-bad-rows"
            )
        return rows == 1
