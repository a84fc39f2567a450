"""The child process that talks to the hub."""

from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, hf_hub_download

from memfit.children import answer_parent
from memfit.files.atomic import write_atomically
from memfit.memory.meter import process_bytes
from memfit.memory.sizes import KIB


def _fetch(name: str, revision: str, folder: str, download: list[str], look_for: list[str]) -> dict[str, Any]:
    info = HfApi().model_info(name, revision=revision, files_metadata=True, timeout=30)
    commit, cache = str(info.sha), Path(folder)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    for file in download:
        if file in sizes:
            hf_hub_download(name, file, revision=commit, cache_dir=cache.parent)
    for file in {*download, *look_for} - sizes.keys():
        write_atomically(cache / ".no_exist" / commit / file, b"")
    if revision != commit:
        write_atomically(cache / "refs" / revision, commit.encode())  # other clients may be reading it
    return {"commit": commit, "sizes": sizes}


def _explain(error: Exception) -> dict[str, Any]:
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
    else:
        detail = (str(error).splitlines() or [type(error).__name__])[0]
        return {"error": f"the download failed ({detail}): check the network and the disk", "refused": False}
    return {"error": reason, "refused": True}


def _answer(**request: Any) -> dict[str, Any]:
    constants.DOWNLOAD_CHUNK_SIZE = 256 * KIB  # the default 10 MiB is held several times over
    try:
        answer = _fetch(**request)
    except Exception as error:  # the HTTP library, and so its errors, differs between client versions
        answer = _explain(error)
    return answer | {"peak_bytes": process_bytes("VmHWM")}


if __name__ == "__main__":
    answer_parent(_answer)
