"""Arrow IPC, as a file (Feather 2) or a stream, compressed or not. No batch is ever read whole."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, NamedTuple

import pyarrow as pa

from memfit.errors import InputError
from memfit.tables.formats.arrow import types
from memfit.tables.formats.arrow.base import ArrowTable, Run
from memfit.tables.formats.arrow.buffers import FileBuffer, compressed_buffer
from memfit.tables.formats.arrow.ipc_messages import BATCH, DICTIONARY, SCHEMA, Flat, messages, read_schema
from memfit.tables.formats.arrow.layout import ArrayBuffers, Buffer, Damaged
from memfit.tables.rows import ReadOptions

_CODECS: Final = ("lz4", "zstd")
_BUFFER_OBJECT_BYTES: Final = 300


class _Batch(NamedTuple):
    length: int
    layouts: dict[str, ArrayBuffers]
    held_bytes: int  # once every buffer of the selected columns has been read, dictionaries included


class IpcTable(ArrowTable):
    row_count: int

    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(str(path), [path], options)
        with self.reading(), self._open() as file:
            if file[0:4] == b"FEA1":
                raise InputError(f"{path} is Feather version 1: save it again as version 2, or as Parquet")
            # First, because it checks sizes against the file's before pyarrow allocates them.
            batches = (message.header for message in messages(file) if message.kind == BATCH)
            self.row_count = sum(header.number(0, "<q") for header in batches)
            self.describe(read_schema(path, file))

    def plan(self) -> int:
        with self._open() as file:
            return max((batch.held_bytes for batch in self._batches(file)), default=0)

    def runs(self, start: int) -> Iterator[Run | str]:
        with self._open() as file:
            for length, layouts, _ in self._batches(file):
                if start < length:
                    yield Run(
                        [(self.column(name, layouts[name]), start) for name in self.reads], length - start
                    )
                start = max(0, start - length)

    @contextlib.contextmanager
    def _open(self) -> Iterator[FileBuffer]:
        with open(self.paths[0], "rb", buffering=0) as file:
            yield FileBuffer(file.fileno(), 0, os.fstat(file.fileno()).st_size)

    def _batches(self, file: FileBuffer) -> Iterator[_Batch]:
        fields: list[_Field] = []
        dictionaries: dict[int, _Dictionary] = {}
        for kind, header, body in messages(file):
            if kind == SCHEMA:
                fields = [
                    _describe(type, flat, dictionaries, name in self.reads)
                    for (name, type), flat in zip(self.columns.items(), header.tables(1), strict=False)
                ]
            elif kind == DICTIONARY and (dictionary := dictionaries.get(header.number(0, "<q"))):
                if not header.number(2, "?"):  # a replacement, not more values
                    dictionary.parts, dictionary.held_bytes = [], 0
                cursor = _Cursor(header.required(1), body, dictionaries)
                dictionary.parts.append(cursor.take(dictionary.values, in_order=False))
                dictionary.held_bytes += cursor.held_bytes
            elif kind == BATCH:
                cursor = _Cursor(header, body, dictionaries)
                layouts = dict(zip(self.columns, map(cursor.take, fields), strict=True))
                length = header.number(0, "<q")
                if any(layout.length != length for layout in layouts.values()):
                    raise Damaged("the columns of a batch differ in length")
                held = cursor.held_bytes + sum(each.held_bytes for each in dictionaries.values())
                yield _Batch(length, layouts, held)


class _Field(NamedTuple):
    type: Any
    children: list["_Field"]
    dictionary_id: int | None
    is_read: bool


@dataclass
class _Dictionary:
    values: _Field
    parts: list[ArrayBuffers]
    held_bytes: int = 0


def _describe(type: Any, flat: Flat, dictionaries: dict[int, _Dictionary], is_read: bool) -> _Field:
    """pyarrow gives the types, but not the numbers by which the file names its dictionaries."""
    while types.is_extension(type):
        type = type.storage_type
    values = type.value_type if pa.types.is_dictionary(type) else type
    while types.is_extension(values):
        values = values.storage_type
    pairs = zip(types.children(values), flat.tables(5), strict=False)
    field = _Field(values, [_describe(*pair, dictionaries, is_read) for pair in pairs], None, is_read)
    if not pa.types.is_dictionary(type):
        return field
    number = flat.required(4).number(0, "<q")
    if is_read:
        dictionaries[number] = _Dictionary(field, [])
    return _Field(type, [], number, is_read)


class _Cursor:
    """Hands out a batch's nodes and buffers, which are listed depth first."""

    def __init__(self, header: Flat, body: FileBuffer, dictionaries: dict[int, _Dictionary]) -> None:
        self._nodes = header.structs(1, "<qq")
        self._spans = header.structs(2, "<qq")
        self._view_buffers = header.structs(4, "<q")
        compression = header.table(3)
        self._codec = _CODECS[compression.number(0, "B")] if compression else None
        self._body = body
        self._dictionaries = dictionaries
        self.held_bytes = 0

    def take(self, field: _Field, in_order: bool = True) -> ArrayBuffers:
        type = field.type
        length, nulls = _next(self._nodes)
        validity = None
        if not (pa.types.is_null(type) or pa.types.is_union(type) or pa.types.is_run_end_encoded(type)):
            validity = self._buffer(field.is_read and nulls > 0, in_order)
        own = 1 if types.is_view(type) else type.num_buffers - 1
        buffers = [self._buffer(field.is_read, in_order) for _ in range(own)]
        if types.is_view(type):
            buffers += [self._buffer(field.is_read, False) for _ in range(_next(self._view_buffers)[0])]
        children = [self.take(child, in_order and not types.is_list_view(type)) for child in field.children]
        if field.dictionary_id is not None and field.is_read:
            children = list(self._dictionaries[field.dictionary_id].parts)
        return ArrayBuffers(type, length, 0, validity if nulls > 0 else None, buffers, children)

    def _buffer(self, is_read: bool, in_order: bool) -> Buffer:
        stored = self._body.part(*_next(self._spans))
        buffer = compressed_buffer(stored, self._codec, in_order) if self._codec and is_read else stored
        self.held_bytes += buffer.held_bytes + _BUFFER_OBJECT_BYTES
        return buffer


def _next(entries: Iterator[tuple[Any, ...]]) -> tuple[Any, ...]:
    entry = next(entries, None)
    if entry is None:
        raise Damaged("a batch has fewer buffers than its schema needs")
    return entry
