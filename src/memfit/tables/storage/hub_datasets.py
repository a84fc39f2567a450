"""A dataset's repository on the Hugging Face hub, read as a bucket is: one commit, a range at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, Final, TypeVar
from urllib.parse import unquote

from huggingface_hub import HfApi, constants, errors, hf_hub_url
from huggingface_hub.utils import (  # type: ignore[attr-defined]  # documented, though it has no __all__
    build_hf_headers,
    get_session,
    hf_raise_for_status,
)

from memfit.errors import InputError
from memfit.job.cloud.bucket import StoredObject
from memfit.job.cloud.faults import AccessDenied, Fault, NoSuchObject, retried, unavailable
from memfit.job.cloud.urls import Url
from memfit.memory.sizes import KIB

T = TypeVar("T")

_PAGE_KEYS: Final = 1000
_LONGEST_PAUSE_SECONDS: Final = 300  # the hub counts requests in windows of five minutes


class HubDataset:
    def __init__(self, root: Url) -> None:
        if constants.HF_HUB_OFFLINE:
            raise InputError(
                f"{root} is on the hub, and HF_HUB_OFFLINE is set: unset it, or name a local copy"
            )
        name, _, revision = root.bucket.removeprefix("datasets/").partition("@")
        self._root, self._name, self._api = root, name, HfApi()
        revision = (
            "refs/convert/parquet" if revision == "~parquet" else unquote(revision)
        )  # DuckDB's spelling
        describe = partial(self._api.dataset_info, name, revision=revision or None, expand=["sha"])
        self._commit = str(self._call("", partial(describe, timeout=constants.HF_HUB_ETAG_TIMEOUT)).sha)
        self._place: dict[str, Any] = {"revision": self._commit, "repo_type": "dataset"}

    def head(self, key: str) -> StoredObject | None:
        found = self._call(key, lambda: self._api.get_paths_info(self._name, [key], **self._place))
        return next((self._stored(one) for one in found if hasattr(one, "blob_id")), None)

    def objects(self, start: str) -> Iterator[StoredObject]:
        folder = start.rpartition("/")[0]
        entries: Iterator[Any] | None = None
        given = 0

        def turn() -> list[Any]:
            nonlocal entries
            try:
                if entries is None:
                    tree = self._api.list_repo_tree(self._name, folder or None, recursive=True, **self._place)
                    entries = islice(tree, given, None)
                return list(islice(entries, _PAGE_KEYS))
            except Exception:
                entries = None
                raise

        try:
            while page := self._call(folder, turn):
                given += len(page)
                files = (one for one in page if hasattr(one, "blob_id") and one.path.startswith(start))
                yield from map(self._stored, files)
        except NoSuchObject:
            if given:
                raise

    def read(self, found: StoredObject, start: int, stop: int, write: Callable[[bytes], object]) -> None:
        address = hf_hub_url(self._name, found.key, repo_type="dataset", revision=found.version)

        def rest() -> None:
            nonlocal start
            headers = build_hf_headers() | {
                "Range": f"bytes={start}-{stop - 1}",
                "Accept-Encoding": "identity",
            }
            timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
            with get_session().stream("GET", address, headers=headers, timeout=timeout) as response:
                hf_raise_for_status(response)
                at = start if response.status_code == 206 else 0  # a mirror may ignore ranges
                for piece in response.iter_bytes(64 * KIB):
                    wanted, at = piece[start - at : stop - at], at + len(piece)
                    write(wanted)
                    if (start := start + len(wanted)) == stop and response.status_code != 206:
                        break
            if start != stop:
                raise ConnectionError

        self._call(found.key, lambda: rest() if start < stop else None)

    def _stored(self, file: Any) -> StoredObject:
        # By its content, so that a commit which leaves the file alone does not make it another input.
        return StoredObject(file.path, file.size, file.blob_id, self._commit)

    def _call(self, key: str, call: Callable[[], T]) -> T:
        return retried(call, partial(self._explain, key))

    def _explain(self, key: str, error: Exception) -> Fault:
        what, response = f"read {self._root / key}", getattr(error, "response", None)
        status = response.status_code if response is not None else 0
        if isinstance(error, errors.GatedRepoError):
            return Fault(AccessDenied(f"cannot {what}: it is gated: accept its terms, and set HF_TOKEN"))
        if isinstance(error, errors.RevisionNotFoundError):
            return Fault(InputError(f"cannot {what}: the dataset has no such revision"))
        if isinstance(error, errors.EntryNotFoundError):
            return Fault(NoSuchObject(f"cannot {what}: it does not exist"))
        if isinstance(error, errors.HFValidationError) or (400 <= status < 500 and status not in (408, 429)):
            advice = "check the name, or set HF_TOKEN if it is private"
            return Fault(InputError(f"cannot {what}: the hub has no such dataset: {advice}"))
        asked = response.headers.get("Retry-After", "") if response is not None else ""
        pause_seconds = min(int(asked), _LONGEST_PAUSE_SECONDS) if asked.isdecimal() else 0
        return unavailable(what, status, str(error))._replace(pause_seconds=pause_seconds)
