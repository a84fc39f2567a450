"""Arrow IPC, as a file (Feather 2) or a stream, compressed or not. No batch is ever read whole."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final

import pyarrow as pa

from memfit.errors import InputError
from memfit.tables.formats.arrow import types
from memfit.tables.formats.arrow.base import ArrowTable, Run
from memfit.tables.formats.arrow.buffers import (
    Buffer,
    CompressedBuffer,
    Damaged,
    FileBuffer,
    open_buffer,
    read,
)
from memfit.tables.formats.arrow.columns import Column, column_class
from memfit.tables.formats.arrow.ipc_messages import BATCH, DICTIONARY, SCHEMA, Flat, messages, read_schema
from memfit.tables.rows import ReadOptions

_CODECS: Final = ("lz4", "zstd")
_BUFFER_OBJECT_BYTES: Final = 300


class IpcTable(ArrowTable):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(str(path), [path], options)
        with self.reading(), open_buffer(path) as file:
            if file[0:4] == b"FEA1":
                raise InputError(f"{path} is Feather version 1: save it again as version 2, or as Parquet")
            # First, because it checks sizes against the file's before pyarrow allocates them.
            self.row_count = sum(
                header.number(0, "<q") for kind, header, _ in messages(file) if kind == BATCH
            )
            self.describe(read_schema(path, file))

    def plan(self) -> int:
        return max((held_bytes for _, _, held_bytes in self._batches()), default=0)

    def runs(self, start: int) -> Iterator[Run]:
        for columns, length, _ in self._batches():
            if start < length:
                yield Run([(columns[name], start) for name in self.reads], length - start)
            start = max(0, start - length)

    def _batches(self) -> Iterator[tuple[dict[str, Column], int, int]]:
        """Each one's columns and rows, and its memory once all of `reads` has been read."""
        reads = set(self.reads)
        numbers: list[int] = []  # by which the file names each dictionary of the schema
        described: dict[int, tuple[Any, list[int]]] = {}  # those that are read
        parts: dict[int, list[Column]] = {}
        held_bytes: dict[int, int] = {}
        with open_buffer(self.paths[0]) as file:
            for kind, header, body in messages(file):
                if kind == SCHEMA:
                    for (name, type), field in zip(self.columns.items(), header.tables(1), strict=False):
                        numbers += _dictionaries(type, field, described if name in reads else {})
                elif kind == DICTIONARY and (number := header.number(0, "<q")) in described:
                    if not header.number(2, "?") or number not in parts:  # a replacement, not more values
                        parts[number], held_bytes[number] = [], 0
                    type, inner = described[number]
                    cursor = _Cursor(header.required(1), body, (parts.get(n, [])[:] for n in inner))
                    parts[number].append(cursor.take(type, True, in_order=False))
                    held_bytes[number] += cursor.held_bytes
                elif kind == BATCH:
                    cursor = _Cursor(header, body, (parts.get(number, [])[:] for number in numbers))
                    columns = {name: cursor.take(type, name in reads) for name, type in self.columns.items()}
                    length = header.number(0, "<q")
                    if any(column.length != length for column in columns.values()):
                        raise Damaged("the columns of a batch differ in length")
                    yield columns, length, cursor.held_bytes + sum(held_bytes.values())


def _dictionaries(declared: Any, field: Flat, described: dict[int, tuple[Any, list[int]]]) -> list[int]:
    """The numbers of a field's outermost ones. Each is described by its values' type and dictionaries."""
    pairs = zip(types.children(types.plain(declared)), field.tables(5), strict=False)
    inner = [number for pair in pairs for number in _dictionaries(*pair, described)]
    if not pa.types.is_dictionary(type := types.stored(declared)):
        return inner
    number = field.required(4).number(0, "<q")
    described[number] = type.value_type, inner
    return [number]


class _Cursor:
    """Hands out a batch's nodes, buffers and dictionaries, which are listed depth first."""

    def __init__(self, header: Flat, body: FileBuffer, dictionaries: Iterator[list[Column]]) -> None:
        self._nodes, self._spans = header.structs(1, "<qq"), header.structs(2, "<qq")
        self._view_buffers = header.structs(4, "<q")
        self._codec = _CODECS[compression.number(0, "B")] if (compression := header.table(3)) else None
        self._body, self._dictionaries = body, dictionaries
        self.held_bytes = 0

    def take(self, declared: Any, is_read: bool, in_order: bool = True) -> Column:
        type = types.stored(declared)
        length, nulls = _next(self._nodes)
        validity = None
        if not (pa.types.is_null(type) or pa.types.is_union(type) or pa.types.is_run_end_encoded(type)):
            validity = self._buffer(is_read and nulls > 0, in_order)
        own = 1 if types.is_view(type) else type.num_buffers - 1
        buffers = [self._buffer(is_read, in_order) for _ in range(own)]
        if types.is_view(type):
            buffers += [self._buffer(is_read, False) for _ in range(_next(self._view_buffers)[0])]
        in_order &= not types.is_list_view(type)
        children = [self.take(child, is_read, in_order) for child in types.children(type)]
        if pa.types.is_dictionary(type):
            children = _next(self._dictionaries)
        return column_class(declared)(type, length, 0, validity if nulls > 0 else None, buffers, children)

    def _buffer(self, is_read: bool, in_order: bool) -> Buffer:
        stored = self._body.part(*_next(self._spans))
        self.held_bytes += _BUFFER_OBJECT_BYTES
        if not (self._codec and is_read and stored.length):
            return stored
        length, packed = (
            int.from_bytes(read(stored, 0, 8), "little", signed=True),
            stored.part(8, stored.length - 8),
        )
        if length == -1:  # the writer found that it did not shrink
            return packed
        buffer = CompressedBuffer(packed, length, self._codec, in_order)
        self.held_bytes += buffer.held_bytes
        return buffer


def _next(entries: Iterator[Any]) -> Any:
    if (entry := next(entries, None)) is None:
        raise Damaged("a batch has fewer buffers than its schema needs")
    return entry
