"""Where an input's bytes come from: a file, which can be read again, or a stream, which cannot."""

import io
import os
import select
import shutil
import tempfile
import time
from collections.abc import Generator
from pathlib import Path
from typing import IO, Final

from memfit.errors import InputError
from memfit.memory.tmpfs import scratch_folder

# Small, because splitting a chunk of two-byte lines costs thirty times its size.
CHUNK_BYTES: Final = 16 << 10

_SNIFF_SECONDS: Final = 0.3  # this long after its first line, a stream is judged by what it has sent


class FileOrigin:
    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self.path = path
        self.rereadable = True
        self.bytes_read = 0  # in the latest pass
        self._whole: bytes | None = None  # of a small file, which is then opened only once

    def start(self, size: int, patient: bool) -> tuple[bytes, bool]:
        """The first `size` bytes, and whether they are all there is."""
        if (data := self._whole) is None:
            try:
                with open(self.path, "rb") as file:
                    data = file.read(max(size, CHUNK_BYTES))
            except OSError as error:
                raise unreadable(self.name, error) from None
            self._whole = data if len(data) < CHUNK_BYTES else None
        return data[:size], len(data) < size

    def chunks(self) -> Generator[bytes, None, None]:
        self.bytes_read = len(self._whole or b"")
        if self._whole:
            yield self._whole
            return
        try:
            with self.path.open("rb", buffering=0) as file:
                while chunk := file.read(CHUNK_BYTES):
                    self.bytes_read += len(chunk)
                    yield chunk
        except OSError as error:
            raise unreadable(self.name, error) from None


class StreamOrigin:
    """Standard input or a pipe. What was sniffed is served again, and with `spool` everything is."""

    def __init__(self, name: str, stream: IO[bytes], owned: bool) -> None:
        self.name = name
        self.rereadable = False
        self._stream = stream
        self._owned = owned
        self._kept: IO[bytes] = io.BytesIO()
        self._ended = False
        self._used = False
        self._deadline = 0.0
        try:
            self._descriptor: int | None = stream.fileno()
        except (OSError, AttributeError):  # a host program put an object of its own in sys.stdin
            self._descriptor = None

    def start(self, size: int, patient: bool) -> tuple[bytes, bool]:
        """Up to `size` bytes; unless `patient`, only those that come soon after the first line."""
        self._kept.seek(0)
        data = bytearray(self._kept.read())
        while len(data) < size and not self._ended:
            if not patient and b"\n" in data:
                self._deadline = self._deadline or time.monotonic() + _SNIFF_SECONDS
                if not self._ready(max(0, self._deadline - time.monotonic())):
                    break
            chunk = self._read()
            self._kept.write(chunk)
            data += chunk
        return bytes(data), self._ended

    def spool(self, folder: Path | None) -> None:
        """From now on keep what is read in a file that has no name."""
        if self.rereadable or self._used:
            return
        file = tempfile.TemporaryFile(dir=scratch_folder(folder))  # noqa: SIM115 - it lives until close()
        self._kept.seek(0)
        shutil.copyfileobj(self._kept, file)
        self._kept = file
        self.rereadable = True

    def as_file(self, folder: Path | None) -> Path:
        """All of the stream on disk, for formats that are read out of order."""
        self.spool(folder)
        for _ in self.chunks():
            pass
        self._kept.flush()
        shelf = "/proc/self/fd" if os.path.isdir("/proc/self/fd") else "/dev/fd"
        return Path(shelf, str(self._kept.fileno()))

    def chunks(self) -> Generator[bytes, None, None]:
        if self._used and not self.rereadable:
            raise InputError(f"{self.name} is a stream and was already read: save it to a file first")
        self._used = True
        self._kept.seek(0)
        while chunk := self._kept.read(CHUNK_BYTES):
            yield chunk
        while not self._ended and (chunk := self._read()):
            if self.rereadable:
                self._kept.write(chunk)
            yield chunk

    def close(self) -> None:
        self._kept.close()
        if self._owned:
            self._stream.close()

    def _ready(self, timeout_seconds: float | None) -> bool:
        if self._descriptor is None or not hasattr(select, "poll"):
            return True
        poll = select.poll()
        poll.register(self._descriptor, select.POLLIN)
        return bool(poll.poll(None if timeout_seconds is None else timeout_seconds * 1000))

    def _read(self) -> bytes:
        try:
            if self._descriptor is None:
                chunk = self._stream.read(CHUNK_BYTES)
            else:
                self._ready(None)  # the parent may have left the pipe non-blocking
                chunk = os.read(self._descriptor, CHUNK_BYTES)
        except OSError as error:
            raise unreadable(self.name, error) from None
        self._ended = not chunk
        return chunk


Origin = FileOrigin | StreamOrigin


def is_descriptor(path: str | Path) -> bool:
    """Whether a path names an open descriptor, which will mean something else in the next run."""
    return str(path).startswith(("/dev/stdin", "/dev/fd/", "/proc/self/fd/"))


def scratch_disk() -> Path:
    """For a job with no output on disk. /tmp is often held in memory, and /var/tmp is not."""
    return Path("/var/tmp" if os.access("/var/tmp", os.W_OK) else tempfile.gettempdir())


def unreadable(name: str, error: OSError) -> InputError:
    return InputError(f"cannot read {name}: {error.strerror or error}")
