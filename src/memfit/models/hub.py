"""Models on the Hugging Face hub, through the cache that its other clients share.

A model that is cached is used without a word to the hub. Anything else is fetched by a child process
(`download.py`), so the hub's client, its 20 MiB of imports and its buffers are gone before work starts.
A file that is not in the cache is absent only if the hub has said so. Until then it is unknown.
"""

import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from memfit.errors import InputError, MemfitError
from memfit.job.atomic import write_atomically
from memfit.job.children import ask_child
from memfit.memory.meter import process_bytes
from memfit.memory.sizes import MIB
from memfit.models.safetensors import TensorShape

# The child's peak, which it reports; run a job with an empty HF_HOME to measure it again.
DOWNLOAD_BYTES = 56 * MIB

_NAME = re.compile(r"(?!.*(--|\.\.))(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")


def is_hub_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def _cache_folder(kind: str, *variables: str) -> Path:
    """The same choice as huggingface_hub makes, without importing it."""
    env = os.environ.get
    home = env("HF_HOME") or os.path.join(env("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = next(filter(None, map(env, variables)), os.path.join(home, kind))
    return Path(os.path.expandvars(os.path.expanduser(cache)))


def _offline() -> bool:
    flag = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE") or ""
    return flag.upper() in ("1", "ON", "YES", "TRUE")


class HubRepository:
    """One commit of one model. Files are named from its `subfolder`."""

    def __init__(self, name: str, revision: str, subfolder: str = "") -> None:
        if not re.fullmatch(r"(?!.*\.\.)\w[\w./+-]*", revision):
            raise InputError(f"--revision {revision!r} is not a branch, a tag or a commit")
        self.name, self._revision = name, revision
        self._prefix = f"{subfolder}/" if subfolder else ""
        entry = f"models--{name.replace('/', '--')}"
        self._folder = _cache_folder("hub", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE") / entry
        # Old clients keep no listings, so memfit has its own, in the place that the client sets aside.
        self._listings = _cache_folder("assets", "HF_ASSETS_CACHE") / "memfit" / entry
        self._unreachable = "HF_HUB_OFFLINE is set" if _offline() else ""
        self._error = InputError if self._unreachable else MemfitError
        self.peak_with_child_bytes = 0  # of this process and a download together
        reference = self._folder / "refs" / revision
        commit = reference.read_text(errors="replace").strip() if reference.is_file() else revision
        self._commit = commit if _COMMIT.fullmatch(commit) else ""
        self.sizes = read_listing(self._listings, self._commit)  # of all its files; empty if unknown
        self.sizes = self.sizes or read_listing(self._folder / "trees", self._commit)

    @property
    def snapshot(self) -> Path:
        return self._folder / "snapshots" / self._commit

    @property
    def root(self) -> Path:
        return self.snapshot / self._prefix

    def size_bytes(self, name: str) -> int:
        return self.sizes.get(self._prefix + name, 0)

    def has(self, name: str) -> bool | None:
        """Whether the commit has this file, downloaded or not. None if the hub has not said."""
        if (self.root / name).is_file():
            return True
        if self.sizes:
            return self._prefix + name in self.sizes
        # Clients leave a mark for each file that they asked for in vain.
        return False if (self._folder / ".no_exist" / self._commit / self._prefix / name).is_file() else None

    def missing(self, names: Iterable[str]) -> list[str]:
        """Those that are not here, and that the hub may have."""
        absent = (name for name in names if not (self.root / name).is_file())
        return [name for name in absent if self.has(name) is not False]

    def fetch(self, names: Sequence[str], look_for: Sequence[str] = (), show_progress: bool = False) -> None:
        """Download those of `names` that the model has, and learn whether it has `look_for`.

        If the hub cannot be asked they stay `missing`, and the caller judges whether it can do without.
        """
        missing = self.missing(names)
        if not self._unreachable and (missing or None in map(self.has, look_for)):
            answer = self._ask_child({"download": [self._prefix + name for name in missing]}, show_progress)
            if "error" in answer:
                self._unreachable = answer["error"]
                self._error = InputError if answer["refused"] else MemfitError
            else:
                self._learn(answer["commit"], answer["sizes"])
        if not self._commit or (self._unreachable and not self.snapshot.is_dir()):
            if not _offline():
                raise self._error(f"{self.name}: {self._unreachable}")
            raise InputError(
                f"{self.name} is not a folder, is not in {self._folder.parent}, and {self._unreachable}: "
                "run once with access to the hub, or name a folder"
            )

    def headers(self, names: Sequence[str]) -> dict[str, TensorShape] | None:
        """The tensors of these files, from their first bytes. None if the hub does not give them."""
        wanted = {"headers": [self._prefix + name for name in names]}
        if self._unreachable or (found := self._ask_child(wanted).get("headers")) is None:
            return None
        return {
            tensor: TensorShape(dtype, tuple(shape), name, shared)
            for name, tensors in zip(names, found, strict=True)
            for tensor, (dtype, shape, _, shared) in tensors.items()
        }

    def unavailable(self, name: str) -> MemfitError:
        """For a file that is `missing` after `fetch`, and that results depend on."""
        lead, fix = (
            f"{self.name}: {self._prefix}{name} is not in the cache",
            "run once with access to the hub",
        )
        if self.has(name):
            return self._error(f"{lead}, so {fix}. It was not fetched: {self._unreachable}")
        return self._error(
            f"{lead}, and if the model has that file it changes the results, so {fix}. If you know that "
            f"it has none, name the folder {self.root}. The hub could not be asked: {self._unreachable}"
        )

    def _learn(self, commit: str, sizes: dict[str, int]) -> None:
        self._commit, self.sizes = commit, sizes
        listing = {"files": {name: {"size": size} for name, size in sizes.items()}}
        with suppress(OSError):  # the next run will ask again
            write_atomically(self._listings / f"{commit}.json", json.dumps(listing).encode())

    def _ask_child(self, wanted: dict[str, Any], show_progress: bool = False) -> dict[str, Any]:
        request = {
            "name": self.name,
            "revision": self._commit or self._revision,
            "folder": str(self._folder),
            "parent": os.getpid(),
        }
        environment = {
            "HF_HUB_DISABLE_XET": "1",  # its buffers take gigabytes; plain HTTP streams
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "0" if show_progress else "1",
            "HF_HUB_VERBOSITY": "error",
        }
        answer = ask_child("memfit.models.download", request | wanted, environment)
        self.peak_with_child_bytes = max(self.peak_with_child_bytes, process_bytes() + answer["peak_bytes"])
        return answer


def read_listing(folder: Path, commit: str) -> dict[str, int]:
    """The size of each file of a commit, in the form that `snapshot_download` keeps."""
    try:
        files = json.loads((folder / f"{commit}.json").read_bytes())["files"]
        return {name: int(facts["size"] or 0) for name, facts in files.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}
