"""Arrow buffers that stay in their file, and are read a range at a time.

pyarrow can only map a file or load a whole batch. Mapped pages count as resident, and one touch can map
megabytes; a compressed batch of the size that pandas writes inflates to 65,536 rows.
"""

import bisect
import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, Protocol

import pyarrow as pa

from memfit.tables.compression import ZSTD_HEADER_BYTES, zstd_window
from memfit.tables.formats.arrow.types import POOL
from memfit.tables.storage.remote import ObjectPath

_STEP_BYTES: Final = 128 << 10
_BEHIND_BYTES: Final = 256 << 10  # rows that prove too large together are read again, in fewer
_STREAM_BYTES: Final = 1 << 20  # what is kept behind, a step, and pyarrow's own buffers


class Damaged(Exception):
    """The input contradicts itself or its format."""


class Buffer(Protocol):
    def __getitem__(self, span: slice, /) -> bytes | memoryview:
        """Fewer bytes than asked for, past the end."""


def read(buffer: Buffer, start: int, stop: int) -> bytes | memoryview:
    data = buffer[start:stop] if 0 <= start < stop else b""
    if len(data) != stop - start:
        raise Damaged("an offset points outside its buffer")
    return data


class RandomAccess(Protocol):
    def pread(self, size: int, start: int, /) -> bytes: ...


@dataclass(slots=True)
class FileBuffer:
    descriptor: int | RandomAccess  # the second for an object in a bucket
    start: int
    length: int
    held_bytes = 0
    closed = False  # with `read` and `close`, this makes it a file to pyarrow

    def __getitem__(self, span: slice) -> bytes:
        size = min(span.stop, self.length) - span.start
        if size <= 0:
            return b""
        if isinstance(self.descriptor, int):
            return os.pread(self.descriptor, size, self.start + span.start)
        return self.descriptor.pread(size, self.start + span.start)

    def part(self, start: int, length: int) -> "FileBuffer":
        if start < 0 or length < 0 or start + length > self.length:
            raise Damaged("it ends before its data does")
        return FileBuffer(self.descriptor, self.start + start, length)

    def read(self, size: int) -> bytes:
        """Takes bytes off its front."""
        data = self[0:size]
        self.start, self.length = self.start + len(data), self.length - len(data)
        return data

    def close(self) -> None:
        """The descriptor is not its own."""


@contextlib.contextmanager
def open_buffer(path: Path) -> Iterator[FileBuffer]:
    if isinstance(path, ObjectPath):
        yield FileBuffer(path.open(), 0, path.stat().st_size)
        return
    with open(path, "rb", buffering=0) as file:
        yield FileBuffer(file.fileno(), 0, os.fstat(file.fileno()).st_size)


def open_native(path: Path) -> Any:
    """As a file for pyarrow."""
    if isinstance(path, ObjectPath):
        return pa.PythonFile(path.open(), mode="r")
    return pa.OSFile(bytes(path), memory_pool=POOL)


class CompressedBuffer:
    """Inflated as a stream if it is read in order and that holds less; else whole, when it is first read."""

    def __init__(self, packed: FileBuffer, length: int, codec: str, in_order: bool) -> None:
        if not 0 <= length <= packed.length << 16:  # neither codec packs tighter
            raise Damaged("a compressed buffer has an impossible length")
        self._packed, self._length, self._codec = packed, length, codec
        self._stream: Any = None
        self._kept = bytearray()
        self._position = 0  # of the stream, which is the end of `_kept`
        self.held_bytes = length + packed.length
        if in_order and length > _STREAM_BYTES:
            header = read(packed, 0, ZSTD_HEADER_BYTES)  # it says how much the decoder keeps
            if codec == "lz4":
                decoder_bytes = 2 * (1 << (8 + 2 * (header[5] >> 4 & 7))) + (128 << 10)
            else:
                decoder_bytes = min(zstd_window(header), length) + (512 << 10)
            self.held_bytes = min(self.held_bytes, _STREAM_BYTES + decoder_bytes)

    @functools.cached_property
    def _whole(self) -> memoryview:
        packed = read(self._packed, 0, self._packed.length)
        return memoryview(pa.decompress(packed, self._length, self._codec, memory_pool=POOL))

    def __getitem__(self, span: slice) -> memoryview:
        if self.held_bytes >= self._length + self._packed.length:
            return self._whole[span]
        start, stop = span.start, min(span.stop, self._length)
        if self._stream is None or start < self._position - len(self._kept):
            source = pa.PythonFile(self._packed.part(0, self._packed.length), mode="r")
            self._stream = pa.CompressedInputStream(source, self._codec)
            self._kept, self._position = bytearray(), 0
        found = bytearray()
        while True:
            kept_from = self._position - len(self._kept)
            found += self._kept[max(0, start + len(found) - kept_from) : max(0, stop - kept_from)]
            if self._position >= stop or not (data := self._stream.read(_STEP_BYTES)):
                return memoryview(found)
            del self._kept[:-_BEHIND_BYTES]
            self._kept += data
            self._position += len(data)


class MappedFiles:
    """Reads a caller's memory-mapped table through its files. Only Linux says which those are."""

    def __init__(self) -> None:
        self._mappings: list[tuple[int, int, int, int, bytes]] = []
        self._path, self._descriptor = b"", -1  # one is open at a time, since there may be thousands
        with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as lines:
            for line in lines:
                span, access, offset, _, inode, *path = line.rstrip(b"\n").split(maxsplit=5)
                if access.startswith(b"r--") and path and int(inode) and b".so" not in path[0][-12:]:
                    start, stop = (int(address, 16) for address in span.split(b"-"))
                    self._mappings.append((start, stop, int(offset, 16), int(inode), path[0]))

    def read(self, buffer: Any, span: slice) -> bytes | memoryview:
        address = buffer.address
        if after := bisect.bisect(self._mappings, (address + 1,)):
            start, stop, offset, inode, path = self._mappings[after - 1]
            if address + buffer.size <= stop and self._open(path, inode):
                return FileBuffer(self._descriptor, address - start + offset, buffer.size)[span]
        return memoryview(buffer)[span]

    def _open(self, path: bytes, inode: int) -> bool:
        """False if the file has been deleted or replaced."""
        if path != self._path:
            self.close()
            with contextlib.suppress(OSError):
                self._descriptor = os.open(path, os.O_RDONLY)
                self._path = path if os.fstat(self._descriptor).st_ino == inode else b""
        return path == self._path

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
        self._path, self._descriptor = b"", -1


@dataclass(slots=True)
class MappedBuffer:
    files: MappedFiles
    buffer: Any

    def __getitem__(self, span: slice) -> bytes | memoryview:
        return self.files.read(self.buffer, span)
