"""Telling whether a model's file is still the one that a job began with."""

import os
import zlib
from contextlib import suppress
from pathlib import Path

from memfit.errors import InputError
from memfit.memory.sizes import KIB
from memfit.models.checkpoints import is_weights, read_entries

_PIECE_BYTES, _TENSOR_SAMPLE_BYTES = 64 * KIB, 4 * KIB


def changed(path: object) -> InputError:
    return InputError(
        f"{path} has changed since the model was opened, and results must come from one model: "
        "start again, and put new models in folders of their own"
    )


class Watch:
    """One file, by its path or else by a `descriptor`, which follows it when it is moved or deleted.

    The kernel sets a file's ctime before it changes a byte, and no program can set that back. So what was
    read before a `check` that passes is the original.
    """

    def __init__(self, path: Path, descriptor: int | None = None) -> None:
        self._path, self._descriptor = path.absolute(), descriptor
        self._seen = self._status()
        self.sample = self._sample()

    def check(self) -> None:
        try:
            now, seen = self._status(), self._seen
        except OSError:  # it was deleted or moved: what is open stays whole, and nothing else can be opened
            return
        if (now.st_size, now.st_mtime_ns) != (seen.st_size, seen.st_mtime_ns):
            raise changed(self._path)
        if _attributes(now) != _attributes(seen):  # chmod, chown and links set the ctime too
            if self._sample() != self.sample:
                raise changed(self._path)
            self._seen = now
        elif now.st_ctime_ns != seen.st_ctime_ns:
            raise changed(self._path)

    def _status(self) -> os.stat_result:
        return os.stat(self._path if self._descriptor is None else self._descriptor)

    def _sample(self) -> int | None:
        """The checksum of a small file, or of a piece of every tensor. None if it cannot be read."""
        with suppress(OSError, InputError):  # whoever reads the file will say what is wrong with it
            if self._descriptor is not None:
                return _sample_tensors(self._descriptor, self._path)
            if not is_weights(self._path):
                return checksum(self._path)
            with self._path.open("rb") as file:
                return _sample_tensors(file.fileno(), self._path)
        return None


def _attributes(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_nlink, status.st_mode, status.st_uid, status.st_gid


def _sample_tensors(descriptor: int, path: Path) -> int:
    total = 0
    for entry in read_entries(descriptor, path.name).values():
        size_bytes = min(entry.size_bytes, _TENSOR_SAMPLE_BYTES)
        middle = entry.offset + (entry.size_bytes - size_bytes) // 2
        total = zlib.crc32(os.pread(descriptor, size_bytes, middle), total)
    return total


def checksum(path: Path, pieces: int | None = None) -> int:
    """Of the whole file, or of so many evenly spaced pieces of it."""
    total, size_bytes = 0, path.stat().st_size
    with path.open("rb") as file:
        for offset in range(0, size_bytes, max(_PIECE_BYTES, size_bytes // pieces if pieces else 0)):
            total = zlib.crc32(os.pread(file.fileno(), _PIECE_BYTES, offset), total)
    return total


def fingerprint(path: Path) -> list[int]:
    """Size and checksum. Weights are too large to read for this: they get samples and their date."""
    if not path.is_file():
        return []
    status = path.stat()
    if is_weights(path):
        return [status.st_size, checksum(path, pieces=64), status.st_mtime_ns]
    return [status.st_size, checksum(path), 0]
