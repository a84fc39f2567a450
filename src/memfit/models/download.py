"""The child process that talks to the hub. The hub's client writes the cache."""

import signal
import sys
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
)
from huggingface_hub.utils import (  # type: ignore[attr-defined]  # documented, though it has no __all__
    build_hf_headers,
    get_session,
    hf_raise_for_status,
)

from memfit.job.children import Json, answer_parent, die_with
from memfit.memory.meter import process_bytes
from memfit.memory.sizes import KIB
from memfit.models.checkpoints import is_pickled, is_weights, shapes_of
from memfit.models.hub import read_listing
from memfit.models.safetensors import MAX_HEADER_BYTES, TensorShape, parse_header
from memfit.models.torch_file import MAX_INDEX_BYTES, parse_start

T = TypeVar("T")

_PAUSES_SECONDS = (0.5, 1, 2, 4)
_LONGEST_PAUSE_SECONDS = 300  # the hub counts requests in windows of five minutes
_ABANDONED_SECONDS = 3600


class _EmptyListing(Exception):
    """Every repository has a file, so this is a fault on the way, and says nothing about the model."""


def _fetch(name: str, revision: str, cache: Path, download: Sequence[str]) -> Json:
    commit, sizes = _retried(partial(_list, name, revision))
    fetch = partial(hf_hub_download, name, cache_dir=cache.parent)
    files = [file for file in download if file in sizes]
    try:
        for file in files:
            _retried(partial(fetch, file, revision=commit))
    finally:
        _tidy(cache, commit, sizes)
    if files and revision != commit:  # asked by the branch's name, the client notes its commit
        _retried(partial(fetch, files[0], revision=revision))
    # With nothing to download, a recent client only stores the listing, which then travels with the cache.
    with suppress(Exception):
        snapshot_download(name, revision=commit, cache_dir=cache.parent, allow_patterns=[], max_workers=1)
        if not read_listing(cache / "trees", commit):  # it would believe an empty one for good
            (cache / "trees" / f"{commit}.json").unlink()
    return {"commit": commit, "sizes": sizes}


def _list(name: str, revision: str) -> tuple[str, dict[str, int]]:
    info = HfApi().model_info(
        name, revision=revision, files_metadata=True, timeout=constants.HF_HUB_ETAG_TIMEOUT
    )
    if not (info.sha and info.siblings):
        raise _EmptyListing("the hub listed no files")
    sizes = {file.rfilename: file.size or 0 for file in info.siblings}
    for file in sizes:  # a mirror may list no sizes, and a download to tmpfs is planned by them
        if is_weights(file) and not sizes[file] and not _is_spare(file, sizes):
            with suppress(errors.HfHubHTTPError):  # a listing may name files that the mirror lacks
                sizes[file] = get_hf_file_metadata(hf_hub_url(name, file, revision=info.sha)).size or 0
    return info.sha, sizes


def _is_spare(file: str, files: Collection[str]) -> bool:
    """A pickle beside safetensors is never fetched."""
    folder = PurePosixPath(file).parent
    return is_pickled(file) and any(
        PurePosixPath(one).parent == folder and one.endswith(".safetensors") for one in files
    )


def _header(name: str, commit: str, file: str) -> dict[str, TensorShape]:
    """The client's own call for this would hold all the weights, from a mirror that ignores ranges."""
    url, start = hf_hub_url(name, file, revision=commit), bytearray()
    end = MAX_INDEX_BYTES if is_pickled(file) else 8 + MAX_HEADER_BYTES
    headers = build_hf_headers() | {"Range": f"bytes=0-{end}"}
    with get_session().stream(
        "GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
    ) as response:
        hf_raise_for_status(response)
        for piece in response.iter_bytes(16 * KIB):
            start += piece
            if not is_pickled(file) and len(start) >= 8:
                end = min(end, 8 + int.from_bytes(start[:8], "little"))
            if len(start) >= end:
                break
    lead = bytes(start[:end])
    return shapes_of(parse_start(lead, file) if is_pickled(file) else parse_header(lead[8:], file), file)


def _tidy(cache: Path, commit: str, sizes: dict[str, int]) -> None:
    """Remove what killed downloads left, and marks that say that one of the model's files is absent."""
    with suppress(OSError):
        marks = cache / ".no_exist" / commit
        for mark in marks.rglob("*"):
            if mark.relative_to(marks).as_posix() in sizes:
                mark.unlink()
        for part in cache.glob("blobs/*.incomplete"):
            is_whole = part.with_name(part.name.partition(".")[0]).exists()
            if is_whole or time.time() - part.stat().st_mtime > _ABANDONED_SECONDS:
                part.unlink()


def _retried(call: Callable[[], T]) -> T:
    for attempt, seconds in enumerate(_PAUSES_SECONDS):
        try:
            return call()
        except Exception as error:  # the HTTP library, and so its errors, differs between client versions
            response = _response(error)
            if response is None:
                # A machine with no network should not wait for one at every run.
                if attempt and not isinstance(error, _EmptyListing):
                    raise
            elif response.status_code not in (408, 429) and response.status_code < 500:
                raise
            elif (asked := response.headers.get("Retry-After", "")).isdecimal():
                seconds = int(asked)
            if seconds > _LONGEST_PAUSE_SECONDS:
                raise
        time.sleep(seconds)
    return call()


def _response(error: BaseException | None) -> Any:
    """The hub's answer, which the client may have wrapped in an error of its own."""
    while error and getattr(error, "response", None) is None:
        error = error.__cause__
    return getattr(error, "response", None)


def _explain(error: Exception) -> Json:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        reason = "the model is gated: accept its terms on huggingface.co, then set HF_TOKEN"
    elif isinstance(error, errors.RevisionNotFoundError):
        reason = "the hub has no such revision: check --revision"
    elif status in (401, 403, 404):
        reason = (
            f"there is no such folder, and the hub does not offer such a model (HTTP {status}): "
            "check the name, or set HF_TOKEN if it is private"
        )
    elif (response := _response(error)) is not None:
        return {"error": f"the hub answers HTTP {response.status_code}: try again later", "refused": False}
    else:
        detail = (str(error).splitlines() or [type(error).__name__])[0]
        return {"error": f"the download failed ({detail}): check the network and the disk", "refused": False}
    return {"error": reason, "refused": True}


def _stop(number: int, _: object) -> None:
    """Unwind, so that the client removes its partial file. The parent may signal again."""
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, signal.SIG_IGN)
    sys.exit(128 + number)


def _answer(
    name: str,
    revision: str,
    folder: str,
    parent: int,
    download: Sequence[str] = (),
    headers: Sequence[str] = (),
) -> Json:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    die_with(parent, by=signal.SIGTERM)
    constants.DOWNLOAD_CHUNK_SIZE = 256 * KIB  # the default 10 MiB is held several times over
    try:
        if headers:
            answer: Json = {"headers": [_retried(partial(_header, name, revision, one)) for one in headers]}
        else:
            answer = _fetch(name, revision, Path(folder), download)
    except Exception as error:
        answer = _explain(error)
    return answer | {"peak_bytes": process_bytes("VmHWM")}


if __name__ == "__main__":
    answer_parent(_answer)
