"""An output's place in a bucket, where nothing can be renamed."""

import hashlib
import os
import stat
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, Final

from memfit.errors import InputError
from memfit.job.cloud.bucket import bucket_of
from memfit.job.cloud.urls import Url, is_object_url, parse_target, split_url
from memfit.job.output.place import PART, Place
from memfit.memory.tmpfs import scratch_folder

_UNFINISHED: Final = b"memfit has not finished writing this folder: if it has stopped, run it again.\n"
_DELETED_AT_ONCE: Final = 256


class BucketPlace(Place):
    """`path` is on this machine's disk. Rows gather beside it, as they do beside a local output."""

    def __init__(self, target: str, is_folder: bool) -> None:
        self.url = url = parse_target(target)
        self.bucket, self.name, self.is_folder = bucket_of(url), f"{url}{'/' * is_folder}", is_folder
        # The same for every run, so that one clears away what a killed one left.
        where = f"{url.provider} {self.bucket.endpoint} {url.bucket} {url.key}"
        self.path = private_folder() / hashlib.sha256(where.encode()).hexdigest()[:24]
        self.rejected = Path(f"{url}.rejected")
        self.own_names: Callable[[], Iterable[str]] = tuple  # besides parts; its state knows them

    def stamp(self, path: Path | None = None) -> Any:
        if not self.is_folder:
            found = self.bucket.head(self.url.key)
            return found and [found.size, found.tag]
        size = count = checksum = 0
        for name, one in self._objects():
            size, count = size + one.size, count + 1
            checksum += zlib.crc32(f"{name} {one.tag}".encode())
        return [size, count, checksum] if count else None

    def read(self, name: str) -> bytes:
        if (found := self.bucket.get((self.url / name).key)) is None:
            raise InputError(f"{self.url / name} has just been deleted: run the command again")
        return found[0]

    def refuse_unusable(self) -> None:
        if not self.is_folder:
            if any(self._objects()):
                raise InputError(f"{self.name} exists and is not a plain file: name another output")
            return
        if (found := self.bucket.head(self.url.key)) and found.size:
            raise InputError(f"{self.url} exists and is not a folder: name another output")
        own = set(self.own_names())
        for name, one in self._objects():
            if not (PART.fullmatch(name) or name in own or (not one.size and name in map(_home, own))):
                raise InputError(
                    f"{self.name} holds {name}, which memfit did not write, so not even --overwrite "
                    "replaces it: name a new or empty folder"
                )

    def refuse_inputs(self, inputs: Iterable[Path], is_part: bool) -> None:
        own = self.url
        for given in filter(is_object_url, inputs):
            url = split_url(given)
            if (url.provider, url.bucket) != (own.provider, own.bucket):
                continue
            if url.key in (own.key, f"{own.key}.rejected"):
                raise InputError(f"writing {self.name} would replace the input {url}: name another output")
            if url.key.startswith(f"{own.key}/"):
                raise InputError(f"{self.name} holds the input {url}: name another output")
            if is_part and own.key.startswith(f"{url.key}/".lstrip("/")):
                raise InputError(
                    f"{self.name} is inside the input folder {url}, and would be read as part of it "
                    "next time: name an output outside it"
                )

    def publish_rejected(self, spool: Path, confirm: Callable[[], None]) -> None:
        key = f"{self.url.key}.rejected"
        if spool.stat().st_size:
            self.bucket.upload(key, spool, confirm)
        elif self.bucket.head(key):
            confirm()
            self.bucket.delete([key])

    def publish_folder(self, files: Mapping[str, Path | Url], confirm: Callable[[], None]) -> None:
        """From files on this disk, or in the bucket. `confirm` comes before each write, and may raise.

        Several objects cannot appear at once. So those without which no reader can open the folder (its
        descriptions in JSON, or else its first part) are first made unreadable, and are written last.
        """
        keystones = [name for name in files if name.endswith(".json") and "/" not in name] or [min(files)]
        stale = [one.key for name, one in self._objects() if name not in files]
        if len(files) > 1 or stale:
            for name in keystones:
                confirm()
                self.bucket.put((self.url / name).key, _UNFINISHED)
        for batch in batches(stale):
            confirm()
            self.bucket.delete(batch)
        for name in sorted(files, key=keystones.__contains__):
            if isinstance(source := files[name], Path):
                self.bucket.upload((self.url / name).key, source, confirm)
            else:
                confirm()
                self.bucket.copy(source.key, (self.url / name).key)

    def _objects(self) -> Iterator[tuple[str, Any]]:
        start = f"{self.url.key}/"
        return ((one.key.removeprefix(start), one) for one in self.bucket.objects(start))


def batches(keys: Iterable[str]) -> Iterator[list[str]]:
    keys = iter(keys)
    while batch := list(islice(keys, _DELETED_AT_ONCE)):
        yield batch


def private_folder() -> Path:
    """This user's own, on a disk. The folder above it may be open to all."""
    folder = scratch_folder().absolute() / f"memfit-{os.getuid()}"
    folder.mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & stat.S_IWOTH:
        raise InputError(f"{folder} is not this user's own folder: remove it, or set TMPDIR to another")
    return folder


def _home(name: str) -> str:
    return name.rpartition("/")[0]
