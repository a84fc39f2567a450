"""A bucket on S3, Google Cloud Storage or Azure, through obstore."""

import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Final, NamedTuple, TypeVar

from memfit.errors import InputError, MemfitError
from memfit.job.cloud.faults import (
    AccessDenied,
    Fault,
    NoSuchObject,
    ObjectChanged,
    StorageUnavailable,
    retried,
    unavailable,
)
from memfit.job.cloud.settings import CREDENTIAL_ADVICE, environment_of, store_settings, trust_settings
from memfit.job.cloud.urls import Url
from memfit.job.extras import require_extra
from memfit.memory.sizes import KIB, MIB

T = TypeVar("T")

# Measured by benchmarks/cloud.py. The first is the library's threads and the pages that requests touch.
CLIENT_BYTES: Final = 5 * MIB
UPLOAD_BYTES: Final = 12 * MIB

_PART_BYTES: Final = 5 * MIB  # S3's smallest, and it takes 10,000 for one object
LARGEST_UPLOAD_BYTES: Final = 10_000 * _PART_BYTES
_STEP_BYTES: Final = 64 * KIB
_PAGE_KEYS: Final = 1000
_STORES: Final = {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore"}
# The library repeats one request, such as a part of an upload, for some seconds. Longer waits are ours,
# because a signal cannot interrupt its own.
_RETRIES: Final = {"max_retries": 5, "backoff": {"max_backoff": timedelta(seconds=1)}}
_TIMEOUTS: Final = {"timeout": "30min", "read_timeout": "2min", "connect_timeout": "5s"}


class StoredObject(NamedTuple):
    key: str
    size: int
    tag: str  # its ETag, without quotes
    version: str = ""  # Google's generation, or the hub's commit


def bucket_of(url: Url) -> "Bucket":
    return _connect(url._replace(key=""), environment_of(url.provider), os.getpid())


@lru_cache(16)
def _connect(root: Url, environment: object, process: int) -> "Bucket":
    return Bucket(root)


class Bucket:
    def __init__(self, root: Url) -> None:
        require_extra("cloud", f"{root.scheme}://")
        from obstore import store

        self._root, settings = root, store_settings(root.provider)
        self.endpoint = (
            settings.get("endpoint") or settings.get("base_url") or settings.get("account_name", "")
        )
        options = {**_TIMEOUTS, **trust_settings(root.provider, self.endpoint)}
        kind, self._store = getattr(store, _STORES[root.provider]), None
        self._client = self._call(
            "open",
            "",
            lambda: kind(root.bucket, config=settings, client_options=options, retry_config=_RETRIES),
        )
        self._store = self._client
        # S3's directory buckets list in no order, and Azure's hierarchical accounts in one of their own.
        self._is_sorted = root.provider != "az" and not root.bucket.endswith("--x-s3")

    def head(self, key: str) -> StoredObject | None:
        try:
            return _stored(self._call("read", key, lambda: self._client.head(key)))
        except NoSuchObject:
            return None

    def objects(self, start: str) -> Iterator[StoredObject]:
        """Those whose keys start so, at any depth, a page at a time."""
        folder = start.rpartition("/")[0]
        plain = re.match(r"[\w./=-]*", start, re.ASCII)  # the library escapes other characters in an offset
        after = plain[0][:-1].rstrip("./") if plain and self._is_sorted else ""
        pages: Any = None
        given = 0

        def turn() -> Sequence[Any]:
            nonlocal pages
            try:
                if (
                    pages is None
                ):  # at the start; or a listing has failed, which the library cannot go on with
                    offset = after if len(after) > len(folder) + 1 else None
                    pages = self._client.list(folder or None, offset=offset, chunk_size=_PAGE_KEYS)
                    for _ in range(given):
                        next(pages, None)
                page: Sequence[Any] = next(pages, ())
            except Exception:
                pages = None
                raise
            return page

        while page := self._call("list", start, turn):
            given += 1
            for found in map(_stored, page):
                if found.key.startswith(start):
                    yield found
                elif self._is_sorted and found.key > start:
                    return

    def folders(self, key: str) -> Sequence[str]:
        """The keys of those directly in a folder. The library holds the whole answer."""
        listed = self._call("list", key, lambda: self._client.list_with_delimiter(key or None))
        return list(listed["common_prefixes"])

    def read(self, found: StoredObject, start: int, stop: int, write: Callable[[bytes], object]) -> None:
        """Gives `write` those bytes of that very version, in order and each once."""

        def rest() -> None:
            nonlocal start
            if start < stop:
                condition = {"if_match": f'"{found.tag}"'} if found.tag else {}
                answer = self._client.get(found.key, options={"range": (start, stop), **condition})
                if _stored(answer.meta)[:3] != found[:3]:  # a server may ignore the condition
                    raise self._changed(found.key)
                for piece in answer.stream(_STEP_BYTES):
                    write(piece)
                    start += len(piece)
            if start != stop:
                raise ConnectionError

        try:
            self._call("read", found.key, rest)
        except NoSuchObject:
            raise self._changed(found.key) from None

    def get(self, key: str) -> tuple[bytes, StoredObject] | None:
        """All of a small object."""

        def whole() -> tuple[bytes, StoredObject]:
            answer = self._client.get(key)
            found = _stored(answer.meta)
            return bytes(answer.bytes()), found

        try:
            return self._call("read", key, whole)
        except NoSuchObject:
            return None

    def put(self, key: str, data: bytes) -> None:
        self._call("write", key, lambda: self._client.put(key, data, use_multipart=False))

    def swap(self, key: str, data: bytes, old: StoredObject | None) -> StoredObject:
        """Raises ObjectChanged unless `old` is still what is there."""
        mode = {"e_tag": f'"{old.tag}"', "version": old.version} if old else "create"
        done = self._call("write", key, lambda: self._client.put(key, data, mode=mode, use_multipart=False))
        return _stored({**done, "path": key, "size": len(data)})

    def upload(self, key: str, path: Path, confirm: Callable[[], object] = lambda: None) -> None:
        """The object appears whole, or stays as it was. `confirm` comes just before, and may raise."""
        if (size := path.stat().st_size) > LARGEST_UPLOAD_BYTES:
            raise InputError(
                f"{self._root / key} would be too large to upload: use --shard, or a local output"
            )
        if size <= _PART_BYTES:
            confirm()
            self.put(key, path.read_bytes())
            return

        def send() -> None:
            stopped: list[BaseException] = []  # the library would wrap them in an error of its own

            def pieces(file: io.FileIO) -> Iterator[bytes]:
                try:
                    while piece := file.read(4 * _STEP_BYTES):
                        yield piece
                    confirm()
                except BaseException as error:
                    stopped.append(error)
                    raise

            with io.FileIO(path) as file:
                try:
                    self._client.put(key, pieces(file), chunk_size=_PART_BYTES, max_concurrency=1)
                except BaseException:
                    if not stopped or isinstance(stopped[0], GeneratorExit):
                        raise
            if stopped:
                raise stopped[0]

        self._call("write", key, send)

    def copy(self, source: str, key: str) -> None:
        self._call("write", key, lambda: self._client.copy(source, key))
        if self._root.provider != "az":
            return
        # Azure may answer first and copy later, which the library does not report. Until then the copy is
        # empty, and it stays so if its source is deleted.
        original = self.head(source)

        def require_whole() -> None:
            if not (original and (copied := self.head(key)) and copied.size == original.size):
                raise TimeoutError

        late = f"cannot write {self._root / key}: Azure has not finished copying it: run the command again"
        retried(require_whole, lambda _: Fault(StorageUnavailable(late), may_pass=True))

    def delete(self, keys: Sequence[str]) -> None:
        """Any that are not there are passed over."""
        if not keys:
            return
        try:
            self._call("delete", keys[0], partial(self._client.delete, list(keys)))
        except NoSuchObject:
            for key in keys if len(keys) > 1 else ():
                self.delete([key])

    def _call(self, verb: str, key: str, call: Callable[[], T]) -> T:
        return retried(call, partial(self._explain, verb, key))

    def _changed(self, key: str) -> ObjectChanged:
        return ObjectChanged(
            f"{self._root / key} changed while it was being read: run again once it is complete"
        )

    def _explain(self, verb: str, key: str, error: Exception) -> Fault:
        said, kind, what = str(error), type(error).__name__, f"{verb} {self._root / key}"
        advice = CREDENTIAL_ADVICE[self._root.provider]
        status = int(found[1]) if (found := re.search(r"status code: ([0-9]{3})", said)) else 0
        code = found[1] if (found := re.search(r"<Code>([A-Za-z.]{1,48})</Code>", said)) else ""
        answer = f"HTTP {status} {code}".strip() if status else "no answer"
        if "No CA certificates" in said:
            fix = "install ca-certificates, or name a file of them in SSL_CERT_FILE"
            return Fault(InputError(f"cannot {what}: this machine has no root certificates: {fix}"))
        if self._store is None:
            return Fault(InputError(f"cannot {what}: its settings are missing or malformed: check {advice}"))
        if code in ("NoSuchBucket", "ContainerNotFound"):
            return Fault(InputError(f"cannot {what}: there is no bucket named {self._root.bucket}"))
        if re.search(r"TokenRequest|token request|/latest/api/token|/oauth2/|computeMetadata", said):
            error = AccessDenied(f"cannot {what}: no credentials were found ({answer}): check {advice}")
            return Fault(error, status == 429 or status >= 500)
        if kind in ("PreconditionError", "AlreadyExistsError"):
            return Fault(self._changed(key))
        if isinstance(error, FileNotFoundError) and code != "NoSuchUpload":
            return Fault(NoSuchObject(f"cannot {what}: it does not exist"))
        if "BareRedirect" in said or code in ("AuthorizationHeaderMalformed", "PermanentRedirect"):
            return Fault(InputError(f"cannot {what}: the bucket is in another region: set AWS_REGION to it"))
        if status in (401, 403) or code in ("ExpiredToken", "InvalidToken"):
            return Fault(AccessDenied(f"cannot {what}: access is denied ({answer}): check {advice}"))
        if isinstance(error, ValueError) or kind == "InvalidPathError":
            return Fault(
                InputError(
                    f"cannot {what}: an object's name has //, a folder named . or .., or a control "
                    "character: rename that object"
                )
            )
        if (400 <= status < 500 or status == 501) and status not in (408, 429) and code not in _PASSING:
            return Fault(InputError(f"cannot {what}: the server refuses the request ({answer})"))
        if kind not in ("GenericError", "ConnectionError") and not status:
            return Fault(MemfitError(f"cannot {what}: obstore raised {kind}"))
        return unavailable(what, status, said)


_PASSING: Final = ("RequestTimeout", "NoSuchUpload", "IncompleteBody")


def _stored(meta: Any) -> StoredObject:
    return StoredObject(meta["path"], meta["size"], (meta["e_tag"] or "").strip('"'), meta["version"] or "")
