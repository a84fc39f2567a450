"""The seam between readers and buckets: `locate` makes a path of a file's name or of an object's URL."""

import errno
import os
import stat
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path, PosixPath
from typing import TYPE_CHECKING, Any, Final, Self, TypeVar

from memfit.job.cloud.urls import Url, is_object_url, split_url

if TYPE_CHECKING:
    from memfit.job.cloud.bucket import StoredObject
    from memfit.tables.storage.snapshots import Snapshot

T = TypeVar("T")

_FILES_AHEAD: Final = 12


def locate(name: str | os.PathLike[str]) -> Path:
    return ObjectPath(str(split_url(name))) if is_object_url(name) else Path(name)


def absolute(name: str) -> Path:
    return locate(name) if is_object_url(name) else Path(os.path.abspath(name))


def without_links(name: str) -> str:
    return name if is_object_url(name) else os.path.realpath(name)


def is_folder(name: str | Path) -> bool:
    """Unlike a path's own methods, these three say no where they may not look.

    They also take a plain string, which is what a check of every folder should give them. pathlib interns
    each part of a path, and enough short-lived parts make Python build its whole table of strings again.
    """
    return locate(name).is_dir() if is_object_url(name) else os.path.isdir(name)


def is_file(name: str | Path) -> bool:
    return locate(name).is_file() if is_object_url(name) else os.path.isfile(name)


def is_there(name: str | Path) -> bool:
    """A link that leads nowhere is there too."""
    return locate(name).exists() if is_object_url(name) else os.path.lexists(name)


def prefetched(items: Iterable[T], key: Callable[[T], object]) -> Iterator[T]:
    """The same items. Where `key` gives an object's URL, the start of it is on its way by the item's turn."""
    items, due = iter(items), deque[T]()
    for item in items:
        if not (isinstance(name := key(item), str) and is_object_url(name)):
            while due:
                yield due.popleft()
            yield item
            continue
        ObjectPath(name).prefetch()
        due.append(item)
        if len(due) > _FILES_AHEAD:
            yield due.popleft()
    yield from due


class ObjectPath(PosixPath):
    """An object or a prefix, to be read. The snapshot of an open source answers for it."""

    def __str__(self) -> str:
        return super().__str__().replace(":/", "://", 1)

    @property
    def url(self) -> Url:
        return split_url(str(self))

    @property
    def parent(self) -> Self:
        """A bucket is its own, as the root of a disk is."""
        return type(self)(str(self.url.parent))

    def absolute(self) -> Self:
        return self

    def resolve(self, strict: bool = False) -> Self:
        return self

    def is_symlink(self) -> bool:
        return False

    def exists(self, **_: object) -> bool:
        return self._look()[1] is not None

    def is_dir(self, **_: object) -> bool:
        return (found := self._look()[1]) is not None and found.size < 0

    def is_file(self, **_: object) -> bool:
        return (found := self._look()[1]) is not None and found.size >= 0

    def stat(self, **_: object) -> os.stat_result:
        """In place of a time it has a number that changes with the object's ETag, which a time may not."""
        found = self._require()[1]
        mode = stat.S_IFDIR if found.size < 0 else stat.S_IFREG
        fields = (mode | 0o444, 0, 0, 1, 0, 0, max(0, found.size), 0, 0, 0)
        return os.stat_result(fields, {"st_mtime_ns": zlib.crc32(found.tag.encode())})

    def open(self, mode: str = "rb", *_: object, **__: object) -> Any:
        assert mode == "rb", "an object is only read, and as bytes"
        snapshot, found = self._require()
        if found.size < 0:
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(self))
        return snapshot.open(self.url, found)

    def read_bytes(self) -> bytes:
        return bytes(self.open().read())

    def iterdir(self, start: str = "") -> Generator[Self, None, None]:
        """Of a folder that was named, or lies in one; or those of a pattern's names that start so."""
        url = self.url
        listed = (one for one in _snapshots() if one.has_listed(url, f"{url.key}/{start}".lstrip("/")))
        snapshot = next(listed, None) or self._look()[0]
        if not snapshot.has_listed(url, key := f"{url.key}/".lstrip("/")) and not start:
            snapshot.add_start(url, key)
        for found in snapshot.entries(url, start):
            yield type(self)(str(url._replace(key=found.key)))

    def some_names(self) -> Iterable[str]:
        """In a folder that may not have been named, and may hold anything; so perhaps not all."""
        url = self.url
        if any(one.has_listed(url, f"{url.key}/".lstrip("/")) for one in _snapshots()):
            return (path.name for path in self.iterdir())
        return self._look()[0].nearby_names(url)

    def prefetch(self) -> None:
        snapshot, found = self._look()
        if found and found.size > 0:
            snapshot.prefetch(self.url, found)

    def _require(self) -> "tuple[Snapshot, StoredObject]":
        snapshot, found = self._look()
        if found is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return snapshot, found

    def _look(self) -> "tuple[Snapshot, StoredObject | None]":
        from memfit.tables.storage.snapshots import Snapshot

        url, snapshots = self.url, _snapshots()
        for snapshot in snapshots:
            if (found := snapshot.find(url)) or snapshot.has_listed(url, url.key):
                return snapshot, found
        snapshot = snapshots[0] if snapshots else Snapshot(None)
        return snapshot, snapshot.nearby(url)


def _snapshots() -> "list[Snapshot]":
    from memfit.tables.storage.snapshots import open_snapshots  # a job with local files does without it

    return open_snapshots()
