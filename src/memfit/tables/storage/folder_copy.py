"""A folder in a bucket, copied to this machine's disk, for what is read again and again and out of order.

All on one machine that use the folder share the copy. Each holds a shared lock, and the last removes it.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
import weakref
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Final

from memfit.errors import InputError, MemfitError
from memfit.job.cloud.bucket import CLIENT_BYTES, StoredObject
from memfit.job.cloud.urls import Url, split_url
from memfit.job.output.bucket_place import private_folder
from memfit.memory.sizes import MIB, format_size
from memfit.tables.storage.snapshots import ObjectStore, store_of

COPYING_BYTES: Final = CLIENT_BYTES + 2 * MIB
_PREFIX: Final = "copy-"
_FIRST_DATE, _DATES = 1 << 29, 1 << 30  # whole seconds from 1987 to 2021, which any disk or archive keeps


class FolderCopy:
    """`path` lasts as long as this object does. `is_read` is asked of each name that begins with `stem`."""

    def __init__(self, url: Url, is_read: Callable[[str], bool], what: str, stem: str = "") -> None:
        store, start = store_of(url), f"{url.key}/".lstrip("/")
        objects = [one for one in store.objects(start + stem) if is_read(one.key.removeprefix(start))]
        objects = [
            one for one in objects if one.size or "." in one.key.rpartition("/")[2]
        ]  # no folder's mark
        if not objects:
            raise InputError(f"{url} does not exist, or is not {what}: check the name")
        digest = hashlib.sha256(ascii((url, [one[:3] for one in objects])).encode()).hexdigest()[:24]
        root = private_folder()
        self.path = root / f"{_PREFIX}{digest}" / (url.name or "data")
        with _locked(root):  # so that one rank copies, and the others wait for it
            self.path.parent.mkdir(exist_ok=True)
            share = os.open(self.path.parent, os.O_RDONLY)
            fcntl.flock(share, fcntl.LOCK_SH)
            weakref.finalize(self, _leave, share, root)
            _remove_unused(root)
            if not self.path.exists():
                self._fetch(url, store, objects)

    def _fetch(self, url: Url, store: ObjectStore, objects: list[StoredObject]) -> None:
        partial = self.path.with_name(f".{self.path.name}.partial")
        try:
            for one in objects:
                # `split_url` refuses a name that would lead out of the folder.
                name = split_url(str(url._replace(key=one.key))).key.removeprefix(url.key).lstrip("/")
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                with open(partial / name, "wb") as file:
                    store.read(one, 0, one.size, file.write)
                # A job knows weights by their date too, so every copy of an object has the same one.
                os.utime(partial / name, (_FIRST_DATE + zlib.crc32(one.tag.encode()) % _DATES,) * 2)
            partial.rename(self.path)
        except OSError as error:
            size = format_size(sum(one.size for one in objects))
            raise MemfitError(
                f"cannot copy {url} ({size}) to {self.path.parent.parent} ({error.strerror}): free some "
                "space, or set TMPDIR to another disk"
            ) from None


@contextlib.contextmanager
def _locked(folder: Path, flags: int = 0) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)


def _leave(share: int, root: Path) -> None:
    os.close(share)
    remove_unused_copies(root)


def remove_unused_copies(root: Path | None = None) -> None:
    root = root or private_folder()
    with contextlib.suppress(OSError), _locked(root, fcntl.LOCK_NB):  # or the next user removes it
        _remove_unused(root)


def _remove_unused(root: Path) -> None:
    """Also those that a killed process left."""
    for folder in root.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), _locked(folder, fcntl.LOCK_NB):
            shutil.rmtree(folder)
