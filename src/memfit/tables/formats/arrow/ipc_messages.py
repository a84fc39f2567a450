"""The messages of an Arrow IPC file or stream, without their bodies.

pyarrow reads a batch whole, and does not say how large it will be. The slot numbers here are the order of
the fields in Arrow's Message.fbs, Schema.fbs and File.fbs.
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final, NamedTuple

import pyarrow as pa

from memfit.errors import InputError
from memfit.tables.formats.arrow.buffers import Buffer, Damaged, FileBuffer, open_native, read
from memfit.tables.formats.arrow.types import POOL

FILE_MAGIC: Final = b"ARROW1"
SCHEMA: Final = 1
DICTIONARY: Final = 2
BATCH: Final = 3

_MOST_HEADER_BYTES: Final = 64 << 20


class Flat:
    """A table in a FlatBuffer."""

    def __init__(self, data: Buffer, pointer: int = 0) -> None:
        self._data = data
        self._at = pointer + self._unpack("<I", pointer)[0]
        self._slots = self._at - self._unpack("<i", self._at)[0]
        self._slots_bytes = self._unpack("<H", self._slots)[0]

    def number(self, slot: int, format: str) -> int:
        at = self._find(slot)
        return int(self._unpack(format, at)[0]) if at else 0

    def table(self, slot: int) -> "Flat | None":
        at = self._find(slot)
        return Flat(self._data, at) if at else None

    def required(self, slot: int) -> "Flat":
        table = self.table(slot)
        if table is None:
            raise Damaged("a message lacks its content")
        return table

    def tables(self, slot: int) -> Iterator["Flat"]:
        return (Flat(self._data, at) for at in self._vector(slot, 4))

    def structs(self, slot: int, format: str) -> Iterator[tuple[Any, ...]]:
        return (self._unpack(format, at) for at in self._vector(slot, struct.calcsize(format)))

    def _vector(self, slot: int, width: int) -> range:
        at = self._find(slot)
        if not at:
            return range(0)
        at += self._unpack("<I", at)[0]
        return range(at + 4, at + 4 + width * self._unpack("<I", at)[0], width)

    def _find(self, slot: int) -> int:
        entry = 4 + 2 * slot
        distance = self._unpack("<H", self._slots + entry)[0] if entry < self._slots_bytes else 0
        return int(self._at + distance) if distance else 0

    def _unpack(self, format: str, at: int) -> tuple[Any, ...]:
        return struct.unpack(format, read(self._data, at, at + struct.calcsize(format)))


class Message(NamedTuple):
    kind: int
    header: Flat
    body: FileBuffer


def messages(file: FileBuffer) -> Iterator[Message]:
    """The schema, then dictionaries and batches in the order in which they apply."""
    if file[0:6] != FILE_MAGIC:
        at = 0
        while at < file.length:
            message, at = _message_at(file, at)
            if message is None:
                return
            yield message
        return
    footer_bytes = int.from_bytes(read(file, file.length - 10, file.length - 6), "little")
    footer = Flat(file.part(file.length - 10 - footer_bytes, footer_bytes))
    yield Message(SCHEMA, footer.required(1), file.part(0, 0))
    for slot in (2, 3):
        for at, _, _ in footer.structs(slot, "<qi4xq"):
            message, _ = _message_at(file, at)
            if message is None:
                raise Damaged("its footer lists a batch that is not there")
            yield message


def read_schema(path: Path, file: FileBuffer) -> Any:
    """As pyarrow has it. `file` is the same file."""
    first = next(messages(file), None)  # it checks sizes against the file's before pyarrow allocates them
    if first and first.kind == SCHEMA and first.header.number(0, "<h"):
        raise InputError(f"{path} is big-endian: save it again on this kind of machine")
    open_reader = pa.ipc.open_file if file[0:6] == FILE_MAGIC else pa.ipc.open_stream
    with open_native(path) as native:
        return open_reader(native, memory_pool=POOL).schema


def _message_at(file: FileBuffer, at: int) -> tuple[Message | None, int]:
    """The message, or None for the end marker; and where the next one starts."""
    (size,) = struct.unpack("<i", file.part(at, 4)[0:4])
    at += 4
    if size == -1:  # since Arrow 0.15, this comes before the size
        (size,) = struct.unpack("<i", file.part(at, 4)[0:4])
        at += 4
    if size == 0:
        return None, at
    if size > _MOST_HEADER_BYTES:
        raise Damaged("a message has an impossible length")
    root = Flat(file.part(at, size)[0:size])
    body = file.part(at + size, root.number(3, "<q"))
    return Message(root.number(1, "B"), root.required(2), body), at + size + body.length
