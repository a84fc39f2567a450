"""Arrow buffers that stay in their file, and are read a slice at a time.

A mapping would be simpler, but mapped pages count as resident, and one touch can map megabytes.
"""

import io
import os
from typing import Any, Final

import pyarrow as pa

from memfit.tables.compression import ZSTD_HEADER_BYTES, zstd_window
from memfit.tables.formats.arrow.layout import Damaged, read
from memfit.tables.formats.arrow.types import POOL

_STEP_BYTES: Final = 128 << 10
_BEHIND_BYTES: Final = 256 << 10  # rows are weighed before they are read, so reading steps back a little
_STREAM_BYTES: Final = 1 << 20  # what is kept behind, a step, and pyarrow's own buffers


class FileBuffer:
    __slots__ = ("_descriptor", "length", "start")
    held_bytes = 0

    def __init__(self, descriptor: int, start: int, length: int) -> None:
        self._descriptor = descriptor
        self.start = start
        self.length = length

    def __getitem__(self, span: slice) -> bytes:
        size = min(span.stop, self.length) - span.start
        return os.pread(self._descriptor, size, self.start + span.start) if size > 0 else b""

    def part(self, start: int, length: int) -> "FileBuffer":
        if start < 0 or length < 0 or start + length > self.length:
            raise Damaged("it ends before its data does")
        return FileBuffer(self._descriptor, self.start + start, length)


class InflatedBuffer:
    """A compressed buffer, inflated whole when it is first read."""

    def __init__(self, packed: FileBuffer, length: int, codec: str) -> None:
        self._packed = packed
        self._length = length
        self._codec = codec
        self._data: memoryview | None = None
        self.held_bytes = length + packed.length

    def __getitem__(self, span: slice) -> memoryview:
        if self._data is None:
            packed = read(self._packed, 0, self._packed.length)
            self._data = memoryview(pa.decompress(packed, self._length, self._codec, memory_pool=POOL))
        return self._data[span]


class StreamedBuffer:
    """A compressed buffer that is read from start to end. A long step back starts it again."""

    def __init__(self, packed: FileBuffer, length: int, codec: str) -> None:
        self._packed = packed
        self._length = length
        self._codec = codec
        self._stream: Any = None
        self._kept = bytearray()
        self._position = 0  # of the stream, which is the end of `_kept`
        self.held_bytes = _STREAM_BYTES + _decoder_bytes(
            read(packed, 0, min(ZSTD_HEADER_BYTES, packed.length)), length, codec
        )

    def __getitem__(self, span: slice) -> bytes | memoryview:
        start, stop = span.start, min(span.stop, self._length)
        if self._stream is None or start < self._position - len(self._kept):
            self._stream = pa.CompressedInputStream(_Reader(self._packed), self._codec)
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


def compressed_buffer(
    stored: FileBuffer, codec: str, in_order: bool
) -> FileBuffer | InflatedBuffer | StreamedBuffer:
    """Whichever way to read it holds least."""
    if not stored.length:
        return stored
    length = int.from_bytes(read(stored, 0, 8), "little", signed=True)
    packed = stored.part(8, stored.length - 8)
    if length == -1:  # the writer found that it did not shrink
        return packed
    if not 0 <= length <= packed.length << 16:  # neither codec packs tighter
        raise Damaged("a compressed buffer has an impossible length")
    whole = InflatedBuffer(packed, length, codec)
    if in_order and length > _STREAM_BYTES:
        streamed = StreamedBuffer(packed, length, codec)
        return streamed if streamed.held_bytes < whole.held_bytes else whole
    return whole


def _decoder_bytes(header: bytes | memoryview, length: int, codec: str) -> int:
    """What the frame's header asks its decoder to keep."""
    if codec == "lz4":
        return 2 * (1 << (8 + 2 * (header[5] >> 4 & 7))) + (128 << 10)
    return min(zstd_window(header), length) + (512 << 10)


class _Reader(io.RawIOBase):
    def __init__(self, buffer: FileBuffer) -> None:
        self._buffer = buffer
        self._position = 0

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        data = self._buffer[self._position : self._position + size if size >= 0 else self._buffer.length]
        self._position += len(data)
        return data
