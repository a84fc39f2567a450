"""What a bucket held when an input was named. It is listed once, and those very versions are read."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Final, Protocol

from memfit.errors import InputError
from memfit.job.cloud.bucket import CLIENT_BYTES, StoredObject, bucket_of
from memfit.job.cloud.faults import AccessDenied
from memfit.job.cloud.urls import HUB, Url
from memfit.memory.sizes import KIB, MIB
from memfit.tables.storage.block_cache import CONNECTIONS, BlockCache, ObjectFile, ObjectReader
from memfit.tables.storage.listing import Listing

# Each connection's buffers; a block on its way; a page of a listing, and SQLite. See benchmarks/cloud.py.
READING_BYTES: Final = CLIENT_BYTES + CONNECTIONS * 768 * KIB + 4 * MIB
_FOLDER: Final = StoredObject("", -1, "")
_NEARBY_KEYS, _KEPT_PROBES = 1000, 512

_OPEN: list[weakref.ref["Snapshot"]] = []  # the latest first


class ObjectStore(ObjectReader, Protocol):
    def head(self, key: str) -> StoredObject | None: ...

    def objects(self, start: str) -> Iterator[StoredObject]: ...


class Snapshot:
    """Of one source's inputs. While it is open, the paths of all that it has listed are answered by it."""

    def __init__(self, scratch: Path | None) -> None:
        self._cache = BlockCache(scratch)
        self._entries = Listing(scratch)  # by folder, then by name
        self._starts: dict[Url, tuple[str, ...]] = {}  # by bucket: the starts of the keys that were listed
        self._stores: dict[Url, ObjectStore] = {}
        self._probes: dict[Url, StoredObject | None] = {}
        self._names: dict[Url, set[str]] = {}
        self.thread = threading.get_ident()

    def __enter__(self) -> "Snapshot":
        _OPEN.insert(0, entry := weakref.ref(self))
        self._close = weakref.finalize(self, _OPEN.remove, entry)
        return self

    def __exit__(self, *_: object) -> None:
        """Its files go with the last path or reader that uses them."""
        self._close()

    def add_object(self, url: Url) -> bool:
        """Whether there is one of that very name. An empty one may only mark a folder."""
        found = self._store(url).head(url.key) if url.key else None
        if found and not found.size and self._has_children(url):
            return False
        if found:
            self._add(url, found)
        return found is not None

    def add_start(self, url: Url, start: str) -> bool:
        """Lists the objects whose keys start so. Whether there are any."""
        root, home = url._replace(key=""), None
        for found in self._store(url).objects(start):
            self._add(root, found)
            if home != (home := (root / found.key).parent):
                self._add_folders(home)
        self._starts[root] = (*self._starts.get(root, ()), start)
        return home is not None

    def has_listed(self, url: Url, start: str) -> bool:
        return start.startswith(self._starts.get(url._replace(key=""), ()))

    def find(self, url: Url) -> StoredObject | None:
        """A folder's size is negative."""
        entry = self._entries.get(_entry_key(url)) if url.key else None
        return _parse_entry(entry) if entry else None if url.key else _FOLDER

    def entries(self, folder: Url, start: str = "") -> Iterator[StoredObject]:
        """Directly in the folder, with names that start so."""
        return map(_parse_entry, self._entries.starting_with(f"{folder}\0{start}"))

    def nearby(self, url: Url) -> StoredObject | None:
        """Something that was not named, such as the log of a table above an input."""
        if url not in self._probes:
            if len(self._probes) > _KEPT_PROBES:
                self._probes.clear()
            self._probes[url] = self._probe(url)
        return self._probes[url]

    def nearby_names(self, folder: Url) -> set[str]:
        """The first few only, since a folder around an input may hold anything."""
        start = f"{folder.key}/".lstrip("/")
        if folder not in self._names:
            self._names = {folder: set()}
            with suppress(AccessDenied):
                some = islice(self._store(folder).objects(start), _NEARBY_KEYS)
                self._names[folder] = {one.key[len(start) :].partition("/")[0] for one in some}
        return self._names[folder]

    def open(self, url: Url, found: StoredObject) -> ObjectFile:
        return ObjectFile(str(url), found, self._store(url), self._cache)

    def prefetch(self, url: Url, found: StoredObject) -> None:
        self._cache.prefetch(self.open(url, found))

    def _add(self, url: Url, found: StoredObject) -> None:
        key = _entry_key(url._replace(key=found.key))
        if found.size or key not in self._entries:  # or it marks a folder that is known
            self._entries[key] = "\0".join(map(str, found))

    def _add_folders(self, folder: Url) -> None:
        while not ((known := self.find(folder)) and known.size < 0):
            if known and known.size:
                raise InputError(f"{folder} is both an object and a folder of others: rename one of them")
            self._entries[_entry_key(folder)] = "\0".join(map(str, _FOLDER._replace(key=folder.key)))
            folder = folder.parent

    def _probe(self, url: Url) -> StoredObject | None:
        with suppress(AccessDenied):  # credentials may be for the input's own folder alone
            return _FOLDER if self._has_children(url) else self._store(url).head(url.key)
        return None

    def _has_children(self, url: Url) -> bool:
        return any(self._store(url).objects(f"{url.key}/"))

    def _store(self, url: Url) -> ObjectStore:
        if (root := url._replace(key="")) not in self._stores:
            self._stores[root] = store_of(root)
        return self._stores[root]


def store_of(url: Url) -> ObjectStore:
    if url.provider != HUB:
        return bucket_of(url)
    from memfit.tables.storage.hub_datasets import HubDataset  # its client is large

    return HubDataset(url._replace(key=""))


def open_snapshots() -> list[Snapshot]:
    """This thread's first, so that a job beside it does not answer for it."""
    thread = threading.get_ident()
    return sorted(
        filter(None, [entry() for entry in tuple(_OPEN)]), key=lambda snapshot: snapshot.thread != thread
    )


def _entry_key(url: Url) -> str:
    return f"{url.parent}\0{url.name}"


def _parse_entry(entry: str) -> StoredObject:
    key, size, tag, version = entry.split("\0")
    return StoredObject(key, int(size), tag, version)
