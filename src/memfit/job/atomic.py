"""Replacing a file so that a reader, or a crash, finds the old one or the new one and no mixture."""

import contextlib
import errno
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from memfit.errors import InputError
from memfit.job.cloud.urls import is_url, parse_target, refuse_credentials

_STREAMS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")


def refuse_url(name: str | os.PathLike[str], flag: str) -> None:
    if is_url(name):
        refuse_credentials(name)
        raise InputError(f"{flag} {os.fspath(name)} is a URL, and must be on this machine: name a local path")


def check_writable(path: Path, flag: str) -> None:
    """Refuse, before any work, a file that `write_atomically` would fail on. Makes the folders above it."""
    if is_url(path):
        from memfit.job.cloud.bucket import bucket_of

        url = parse_target(path)
        key = (url.parent / f".{os.urandom(6).hex()}.memfit-tmp").key
        try:
            bucket_of(url).put(key, b"")
        except InputError as error:
            raise InputError(f"{flag} {url} cannot be written: {str(error).partition(': ')[2]}") from None
        with contextlib.suppress(InputError):  # credentials that may only write are enough
            bucket_of(url).delete([key])
        return
    try:
        if path.is_dir():
            raise InputError(f"{flag} {path} is a folder: name a file")
        if _is_stream(path):
            if not os.access(path, os.W_OK):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
            if path.is_char_device():  # opening a pipe would wait for its reader, and closing would end it
                with path.open("ab", buffering=0) as device:
                    device.write(b"")
            return
        # Only trying tells: root passes every check of permissions, in /proc and on a full disk too.
        real = Path(os.path.realpath(path))
        real.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=real.parent, prefix=".", buffering=0) as probe:
            probe.write(b"\n")
    except OSError as error:
        raise InputError(f"{flag} {path} cannot be written: {error.strerror}") from None


def _is_stream(path: Path) -> bool:
    return str(path).startswith(_STREAMS) or (path.exists() and not path.is_file())


def write_atomically(path: Path, data: bytes) -> None:
    """Make `data` the content of `path`, and any missing folders above it. Raises OSError."""
    if is_url(path):
        from memfit.job.cloud.bucket import bucket_of

        url = parse_target(path)
        bucket_of(url).put(url.key, data)
        return
    if _is_stream(path):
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
