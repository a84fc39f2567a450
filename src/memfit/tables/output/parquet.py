"""Parquet, as one file or a folder of parts.

A Parquet file cannot be appended to, or read before its footer is written. So the spool is a run of
small Arrow IPC streams, and `stage` gathers them into row groups.
"""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Final

import pyarrow as pa
import pyarrow.parquet as pq

from memfit.errors import InputError
from memfit.job.atomic import sync
from memfit.job.output.packaging import Emit
from memfit.job.output.place import PART_NAME
from memfit.tables.formats.arrow.types import POOL, arrow_type, count_nodes, default_pool_hoards
from memfit.tables.origin import footer_entry, seal
from memfit.tables.output.builders import Builder, builder_for
from memfit.tables.output.contract import Format, Style
from memfit.tables.output.parquet_footer import Segments
from memfit.tables.output.parquet_types import result_type, stored_type
from memfit.tables.output.spelling import settle
from memfit.tables.rows import Row

_CHUNK_BYTES: Final = 256 << 10
_GROUP_BYTES: Final = 8 << 20
_ARRAY_BYTES: Final = 600  # the objects behind one array of one chunk, however short
_GROUPS_IN_PART: Final = 32
_SEGMENT_CHUNKS: Final = 2048  # a row group has one for each column, and pyarrow holds a segment's

# A wide table has larger chunks and row groups, or they would be all headers and no rows.
_COLUMNS_A_CHUNK, _COLUMNS_A_GROUP = 256, 1024
# What a column takes while rows are written, and at the end. The first few are in the fixed part.
_COLUMN_BYTES, _FINISHING_COLUMN_BYTES, _FREE_COLUMNS = 6 << 10, 20 << 10, 256


class ParquetFile(Format):
    needs_columns = True
    is_parquet = is_part = True
    copies = 2  # the spool, and the output made from it

    def __init__(self, style: Style) -> None:
        super().__init__(style)
        self.expect(0)
        self._names: tuple[str, ...] = ()
        self._builders: list[Builder] = []
        self._schema = pa.schema([])
        self._pending_bytes = self._columns = self._chunk_bytes = 0

    def expect(self, columns: int) -> None:
        # To measure these again, run pytest -s tests/tables/test_write_memory.py.
        more = max(0, columns - _FREE_COLUMNS)
        # Mostly pages of libarrow, touched for the first time.
        self.buffer_bytes = ((11 if default_pool_hoards() else 7) << 20) + more * _COLUMN_BYTES
        # A row group that ends in a row of the largest default size.
        self.finish_bytes = ((40 if default_pool_hoards() else 36) << 20) + more * _FINISHING_COLUMN_BYTES

    def disk_bytes(self, rows: int, cell_bytes: int, result_bytes: int) -> int:
        if self.result.shape == "vector":
            result_bytes = 4 * self.result.dimensions
        return self.copies * rows * (cell_bytes + result_bytes)

    def begin(self, columns: Mapping[str, Any]) -> None:
        super().begin(columns)
        self._names = tuple(columns)
        fields = [_storable(name, arrow_type(kind)) for name, kind in columns.items()]
        self._schema = pa.schema([*fields, _storable(self.result.name, result_type(self.result))])
        self._builders = [builder_for(field.type) for field in self._schema]
        self._columns = sum(count_nodes(field.type) for field in self._schema)
        self._chunk_bytes = max(_CHUNK_BYTES, _CHUNK_BYTES * self._columns // _COLUMNS_A_CHUNK)

    def write(self, row: Row, result: Any, emit: Emit) -> None:
        size = self._builders[-1].append(settle(result, self.result))
        for name, builder in zip(self._names, self._builders, strict=False):
            try:
                size += builder.append(row.cells.get(name))
            except OverflowError as error:
                raise InputError(
                    f"{row.place}: column {name!r} does not fit the type {builder.type} that the inputs "
                    "share: leave it out with --keep-columns, or write .jsonl"
                ) from error
        self._pending_bytes += size
        if self._pending_bytes >= self._chunk_bytes:
            self.flush(emit)

    def flush(self, emit: Emit) -> None:
        if not self._pending_bytes:
            return
        self._pending_bytes = 0
        batch = pa.RecordBatch.from_arrays([each.finish() for each in self._builders], schema=self._schema)
        # A stream for each chunk, so that each has its own dictionaries and any may be the last.
        with pa.ipc.new_stream(pa.PythonFile(_Sink(emit), mode="w"), self._schema) as stream:
            stream.write_batch(batch)

    def stage(self, spool: Path, staged: Path, rows: int) -> Path:
        self._write_file(staged, self._groups(spool))
        return staged

    def _groups(self, spool: Path) -> Iterator[list[Any]]:
        """The batches of each row group, in a list that the consumer empties."""
        overhead = _ARRAY_BYTES * self._columns
        options = pa.ipc.IpcReadOptions(use_threads=False)
        group_bytes = max(_GROUP_BYTES, _GROUP_BYTES * self._columns // _COLUMNS_A_GROUP)
        group_bytes //= 2 if default_pool_hoards() else 1
        group: list[Any] = []
        size = 0
        with pa.OSFile(bytes(spool), memory_pool=POOL) as file:
            end = file.size()
            while (start := file.tell()) < end:
                group.extend(pa.ipc.open_stream(file, options=options, memory_pool=POOL))
                size += file.tell() - start + overhead
                if size >= group_bytes or file.tell() == end:
                    yield group
                    size = 0

    def _write_file(self, path: Path, groups: Iterator[list[Any]]) -> None:
        with open(path, "w+b") as file, TemporaryFile(dir=path.parent) as footers:
            sink = Segments(file, footers)
            for number, segment in enumerate(_runs(groups, max(1, _SEGMENT_CHUNKS // self._columns))):
                if number:
                    sink.end_segment()
                with _open_writer(pa.PythonFile(sink, mode="w"), self._schema) as writer:
                    if self._origin:
                        writer.add_key_value_metadata(footer_entry(self._origin()))
                    for group in segment:
                        writer.write_table(pa.Table.from_batches(group, self._schema))
                        group.clear()
                        pa.default_memory_pool().release_unused()
                del writer  # it keeps its footer
            sink.finish()
            if self._origin:
                seal(file)
        sync(path)


class ParquetFolder(ParquetFile):
    is_folder = is_in_parts = True

    def stage(self, spool: Path, staged: Path, rows: int) -> Path:
        staged.mkdir()
        for number, part in enumerate(_runs(self._groups(spool), _GROUPS_IN_PART)):
            self._write_file(staged / PART_NAME.format(number), part)
        sync(staged)
        return staged


def _runs(groups: Iterator[list[Any]], size: int) -> Iterator[Iterator[list[Any]]]:
    """Of `size` groups each, read as they are used. No rows still make a run, for the columns."""
    first = list(itertools.islice(groups, 1))
    while True:
        yield itertools.chain(first, itertools.islice(groups, size - 1))
        if not (first := list(itertools.islice(groups, 1))):
            return


class _Sink:
    """The least of a file that pyarrow will write to."""

    closed = False

    def __init__(self, emit: Emit) -> None:
        self.write = emit


def _open_writer(file: Any, schema: Any) -> Any:
    return pq.ParquetWriter(
        file,
        schema,
        compression="snappy",
        # Both keep copies of values, and a text may be megabytes long.
        use_dictionary=[field.name for field in schema if pa.types.is_dictionary(field.type)],
        write_statistics=[field.name for field in schema if pa.types.is_primitive(field.type)],
        # A page can end only after this many values, and whoever reads the file holds a whole page.
        write_batch_size=64,
        memory_pool=POOL,
    )


def _storable(name: str, type: Any) -> Any:
    """The column's field. A type that Parquet lacks is refused now, and not after the last row."""
    type = stored_type(type)
    try:
        field = pa.field(name, type)
        schema = pa.schema([field])
        builder = builder_for(type)
        builder.append(None)
        with _open_writer(pa.MockOutputStream(), schema) as writer:
            writer.write_table(pa.Table.from_arrays([builder.finish()], schema=schema))
    except (pa.ArrowException, NotImplementedError, UnicodeEncodeError) as error:
        raise InputError(
            f"Parquet cannot hold the column {name!r} ({type}): leave it out with --keep-columns, "
            "or write .jsonl"
        ) from error
    return field
