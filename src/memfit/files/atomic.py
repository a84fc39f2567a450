"""Replacing a file so that a reader, or a crash, finds the old one or the new one and no mixture."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_STREAMS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")


def write_atomically(path: Path, data: bytes) -> None:
    """Make `data` the content of `path`, and any missing folders above it. Raises OSError."""
    if str(path).startswith(_STREAMS) or (path.exists() and not path.is_file()):
        # Renaming would destroy a device or a pipe, or the log that a stream is redirected to.
        with path.open("ab") as stream:
            stream.write(data)
        return
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(data)


@contextlib.contextmanager
def replacing(path: Path, scratch: Path | None = None) -> Iterator[BinaryIO]:
    """A file that becomes `path` if the block ends well. Until then it is `scratch`, on the same disk."""
    scratch = scratch or path.with_name(f".{os.urandom(6).hex()}.memfit-tmp")
    try:
        with open(scratch, "wb") as file:
            yield file
        sync(scratch)
        move_into_place(scratch, path)
    except BaseException:
        scratch.unlink(missing_ok=True)
        raise


def move_into_place(new: Path, path: Path) -> None:
    """Rename durably. A file that was private stays private."""
    with contextlib.suppress(OSError):
        new.chmod(stat.S_IMODE(path.stat().st_mode))
    os.replace(new, path)
    # Windows and some network file systems cannot sync a folder.
    with contextlib.suppress(OSError):
        sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
