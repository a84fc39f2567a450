"""An append-only file that can be cut back to a mark, and checked against it."""

import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Final, NamedTuple

_BUFFER_BYTES: Final = 64 << 10
_SAVING_BYTES: Final = 2 << 20


class Mark(NamedTuple):
    length: int
    checksum: int  # CRC-32 of the bytes after the reserved ones


class Spool:
    def __init__(
        self, path: Path, mark: Mark | None, grow: Callable[[int], None], reserved_bytes: int = 0
    ) -> None:
        """Go on from `mark`, or start afresh. `grow` hears of every byte first, and may raise."""
        self._grow = grow
        grow(mark.length if mark else 0)
        # Unbuffered, so that closing after a full disk does not try to write again.
        self._file = open(path, "ab", buffering=0)  # noqa: SIM115
        self._buffer = bytearray()
        self._length, self._checksum = mark or (reserved_bytes, 0)
        self._saving = self._length
        try:
            for length in (self._length,) if mark else (0, self._length):
                if os.fstat(self._file.fileno()).st_size != length:  # a published link keeps its date
                    self._file.truncate(length)
        except OSError:
            self._file.close()
            raise

    def append(self, data: bytes | memoryview) -> None:
        if len(self._buffer) + len(data) > _BUFFER_BYTES:
            self._drain()
            if len(data) > _BUFFER_BYTES:
                self._write(data)
                return
        self._buffer += data

    def start_saving(self) -> None:
        """Have the disk start on what has been written, so that `commit` has less to wait for."""
        if self._length - self._saving >= _SAVING_BYTES and hasattr(os, "posix_fadvise"):
            # Linux starts writing these pages out, and keeps them: it drops only pages that are clean.
            os.posix_fadvise(self._file.fileno(), self._saving, 0, os.POSIX_FADV_DONTNEED)
            self._saving = self._length

    def commit(self) -> Mark:
        self._drain()
        if self._length:
            os.fsync(self._file.fileno())
        return Mark(self._length, self._checksum)

    def clear(self) -> None:
        """Starts afresh, once what was committed is safe elsewhere."""
        self._file.truncate(0)
        self._length = self._checksum = self._saving = 0

    def close(self) -> None:
        self._file.close()

    def _drain(self) -> None:
        data, self._buffer = self._buffer, bytearray()
        self._write(data)

    def _write(self, data: bytes | bytearray | memoryview) -> None:
        self._grow(len(data))
        rest = memoryview(data)
        while rest:
            rest = rest[self._file.write(rest) :]
        self._length += len(data)
        self._checksum = zlib.crc32(data, self._checksum)


def reaches(path: Path, mark: Mark) -> bool:
    return path.is_file() and path.stat().st_size >= mark.length


def is_intact(path: Path, mark: Mark, reserved_bytes: int = 0) -> bool:
    """Whether the file still starts with the bytes that were committed. It reads them all."""
    checksum, left = 0, mark.length - reserved_bytes
    with open(path, "rb", buffering=0) as file:
        file.seek(reserved_bytes)
        while left > 0 and (data := file.read(min(left, _BUFFER_BYTES))):
            checksum = zlib.crc32(data, checksum)
            left -= len(data)
    return left == 0 and checksum == mark.checksum
