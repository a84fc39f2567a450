"""An input's bytes as a file object: from a file, which can be read again, or a stream, which cannot."""

import io
import os
import select
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, Final

from memfit.errors import InputError
from memfit.memory.tmpfs import scratch_folder

# Small, because splitting a chunk of two-byte lines costs thirty times its size.
CHUNK_BYTES: Final = 16 << 10

_SNIFF_SECONDS: Final = 0.3  # this long after its first line, a stream is judged by what it has sent


class InputFile:
    rereadable = True

    def __init__(self, name: str, path: Path) -> None:
        self.name, self.path = name, path

    def start(self, size: int, patient: bool) -> tuple[bytes, bool]:
        """The first `size` bytes, and whether they are all there is."""
        try:
            with self.path.open("rb") as file:
                data = file.read(size)
        except OSError as error:
            raise unreadable(self.name, error) from None
        return data, len(data) < size

    def open(self) -> io.RawIOBase:
        return self.path.open("rb", buffering=0)


class InputStream:
    """Standard input or a pipe. What `start` has read is served again, and after `spool` everything is."""

    path = None

    def __init__(self, name: str, stream: IO[bytes], owned: bool) -> None:
        self.name, self._stream, self._owned = name, stream, owned
        self.rereadable = self._ended = self._used = False
        self._kept: IO[bytes] = io.BytesIO()
        self._deadline = 0.0
        try:
            self._descriptor: int | None = stream.fileno()
        except (OSError, AttributeError):  # a host program put an object of its own in sys.stdin
            self._descriptor = None

    def start(self, size: int, patient: bool) -> tuple[bytes, bool]:
        """About `size` bytes; unless `patient`, only those that come soon after the first line."""
        self._kept.seek(0)
        data = self._kept.read()
        try:
            while len(data) < size and not self._ended:
                if not patient and b"\n" in data:
                    self._deadline = self._deadline or time.monotonic() + _SNIFF_SECONDS
                    if not self._is_ready(max(0, self._deadline - time.monotonic())):
                        break
                data += self._read(keep=True)
        except OSError as error:
            raise unreadable(self.name, error) from None
        return data, self._ended

    def open(self) -> io.RawIOBase:
        if self._used and not self.rereadable:
            raise InputError(f"{self.name} is a stream and was already read: save it to a file first")
        self._used, place = True, 0

        def read() -> bytes:
            nonlocal place
            self._kept.seek(place)  # a spooled stream may have two readers at once
            data = self._kept.read(CHUNK_BYTES) or self._read(keep=self.rereadable)
            place = self._kept.tell()
            return data

        return CallbackFile(read)

    def spool(self, folder: Path | None) -> None:
        """From now on keep what is read in a file that has no name."""
        if not self.rereadable and not self._used:
            file = tempfile.TemporaryFile(dir=scratch_folder(folder))  # noqa: SIM115 - it lives until close()
            self._kept.seek(0)
            shutil.copyfileobj(self._kept, file)
            self._kept, self.rereadable = file, True

    def as_file(self, folder: Path | None) -> Path:
        """All of the stream on disk, for formats that are read out of order."""
        self.spool(folder)
        while self._read(keep=True):
            pass
        self._kept.flush()
        return Path(
            "/proc/self/fd" if os.path.isdir("/proc/self/fd") else "/dev/fd", str(self._kept.fileno())
        )

    def close(self) -> None:
        self._kept.close()
        if self._owned:
            self._stream.close()

    def _is_ready(self, timeout_seconds: float | None) -> bool:
        if self._descriptor is None:
            return True
        poll = select.poll()
        poll.register(self._descriptor, select.POLLIN)
        return bool(poll.poll(None if timeout_seconds is None else timeout_seconds * 1000))

    def _read(self, keep: bool) -> bytes:
        if self._ended:  # a terminal would go on after Ctrl-D
            return b""
        self._is_ready(None)  # the parent may have left the pipe non-blocking
        descriptor = self._descriptor
        data = self._stream.read(CHUNK_BYTES) if descriptor is None else os.read(descriptor, CHUNK_BYTES)
        self._ended = not data
        if keep:
            self._kept.write(data)
        return data


ByteInput = InputFile | InputStream


class CallbackFile(io.RawIOBase):
    """A file object over a function that gives some bytes each time, and none at the end."""

    def __init__(self, read: Callable[[], bytes]) -> None:
        self._read, self._rest = read, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._rest or memoryview(self._read())
        size = min(len(data), len(buffer))
        buffer[:size], self._rest = data[:size], data[size:]
        return size


def is_descriptor(path: str | Path) -> bool:
    """Whether a path names an open descriptor, which will mean something else in the next run."""
    return str(path).startswith(("/dev/stdin", "/dev/fd/", "/proc/self/fd/"))


def unreadable(name: str, error: OSError) -> InputError:
    return InputError(f"cannot read {name}: {error.strerror or error}")
