"""gzip and Zstandard, known by their first bytes and unpacked a chunk at a time."""

import io
import zlib
from collections.abc import Iterator
from typing import Any, Final

from memfit.errors import InputError
from memfit.files.origin import CHUNK_BYTES

_GZIP: Final = b"\x1f\x8b"
_ZSTD: Final = b"\x28\xb5\x2f\xfd"
_ZSTD_SKIPPABLE: Final = b"\x2a\x4d\x18"  # after a first byte of 0x50 to 0x5f; pzstd writes these

ZSTD_HEADER_BYTES: Final = 18
# Only the first frame's header is read, so allow for later frames of any ordinary level.
_ZSTD_USUAL_WINDOW_BYTES: Final = 8 << 20
_ZSTD_MAX_WINDOW_BYTES: Final = 128 << 20  # the decoder refuses more
_ZSTD_BUFFER_BYTES: Final = 4 << 20  # pyarrow's own, as tests/files/test_read_memory.py measures


def compression_of(start: bytes) -> str | None:
    if start.startswith(_GZIP):
        return "gzip"
    return "zstd" if _first_frame(start).startswith(_ZSTD) else None


def decoder_bytes(start: bytes, name: str) -> int:
    """What unpacking an input that begins with `start` holds."""
    if compression_of(start) != "zstd":
        return 0
    window = zstd_window(_first_frame(start))
    if window > _ZSTD_MAX_WINDOW_BYTES:
        raise InputError(
            f"{name} needs a window of {window >> 20} MiB to unpack: compress it again without --long"
        )
    return max(window, _ZSTD_USUAL_WINDOW_BYTES) + _ZSTD_BUFFER_BYTES


def unpacked(chunks: Iterator[bytes], compression: str | None, name: str) -> Iterator[bytes]:
    if compression is None:
        return chunks
    return _gunzip(chunks, name) if compression == "gzip" else _unzstd(chunks, name)


def _damaged(name: str, why: object) -> InputError:
    return InputError(f"{name} is cut short or damaged ({why}): copy or compress it again")


def _gunzip(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    decoder = zlib.decompressobj(wbits=31)
    try:
        for data in chunks:
            while True:
                if decoder.eof:  # another member may follow, or a tape's padding
                    data = data.lstrip(b"\0")
                    if not data:
                        break
                    decoder = zlib.decompressobj(wbits=31)
                chunk = decoder.decompress(data, CHUNK_BYTES)
                data = decoder.unused_data if decoder.eof else decoder.unconsumed_tail
                if chunk:
                    yield chunk
                elif not data:
                    break
    except zlib.error as error:
        raise _damaged(name, error) from None
    if not decoder.eof:
        raise _damaged(name, "the gzip data has no end")


def _unzstd(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    import pyarrow  # large, so only for this

    try:
        with pyarrow.CompressedInputStream(ChunkFile(chunks), "zstd") as stream:
            while chunk := stream.read(CHUNK_BYTES):
                yield chunk
    except (OSError, pyarrow.ArrowException) as error:
        raise _damaged(name, error) from None


class ChunkFile(io.RawIOBase):
    """Chunks as a file object."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(data), len(buffer))
        buffer[:size] = data[:size]
        self._rest = data[size:]
        return size


def _first_frame(start: bytes) -> bytes:
    at = 0
    while start[at + 1 : at + 4] == _ZSTD_SKIPPABLE and start[at] >> 4 == 5:
        at += 8 + int.from_bytes(start[at + 4 : at + 8], "little")
    return start[at:]


def zstd_window(frame: bytes | memoryview) -> int:
    """The window that a frame declares (RFC 8878, section 3.1.1.1)."""
    header = bytes(frame[:ZSTD_HEADER_BYTES]).ljust(ZSTD_HEADER_BYTES, b"\0")
    flags = header[4]
    if not flags & 0x20:
        base = 1 << (10 + (header[5] >> 3))
        return base + base // 8 * (header[5] & 7)
    at = 5 + (0, 1, 2, 4)[flags & 3]  # one segment: the window is the whole content
    return int.from_bytes(header[at : at + (1, 2, 4, 8)[flags >> 6]], "little") + 256 * (flags >> 6 == 1)
