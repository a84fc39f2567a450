"""Models on the Hugging Face hub, through the cache that its other clients share.

A model that is cached is used without a word to the hub. Anything else is fetched by a child process
(`download.py`), so the hub's client, its 20 MiB of imports and its buffers are gone before work starts.
"""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from memfit.children import ask_child
from memfit.errors import InputError, MemfitError
from memfit.memory.meter import process_bytes
from memfit.memory.sizes import MIB

# The child's peak, which it reports; run a job with an empty HF_HOME to measure it again.
DOWNLOAD_BYTES = 56 * MIB

_NAME = re.compile(r"(?!.*(--|\.\.))(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")


def is_hub_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def _cache_folder() -> Path:
    """The same choice as huggingface_hub makes, without importing it."""
    env = os.environ.get
    home = env("HF_HOME") or os.path.join(env("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = env("HF_HUB_CACHE") or env("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expandvars(os.path.expanduser(cache)))


def _offline() -> bool:
    flag = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE") or ""
    return flag.upper() in ("1", "ON", "YES", "TRUE")


class HubRepository:
    """One commit of one model."""

    def __init__(self, name: str, revision: str) -> None:
        if not re.fullmatch(r"(?!.*\.\.)\w[\w./+-]*", revision):
            raise InputError(f"--revision {revision!r} is not a branch, a tag or a commit")
        self.name, self._revision = name, revision
        self._folder = _cache_folder() / f"models--{name.replace('/', '--')}"
        self._unreachable = "HF_HUB_OFFLINE is set" if _offline() else ""
        self.sizes: dict[str, int] = {}  # known only once the hub has been asked
        self.peak_with_child_bytes = 0  # of this process and a download together
        reference = self._folder / "refs" / revision
        commit = reference.read_text(errors="replace").strip() if reference.is_file() else revision
        self._commit = commit if _COMMIT.fullmatch(commit) else ""

    @property
    def snapshot(self) -> Path:
        return self._folder / "snapshots" / self._commit

    def lacks(self, name: str) -> bool:
        """Whether the hub is known not to have this file. Its clients note that in `.no_exist`."""
        return (self._folder / ".no_exist" / self._commit / name).is_file()

    def missing(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not (self.snapshot / name).is_file() and not self.lacks(name)]

    def fetch(self, names: Sequence[str], look_for: Sequence[str] = (), show_progress: bool = False) -> None:
        """Download those of `names` that the model has, and learn whether it has `look_for`."""
        if not self.missing([*names, *look_for]):
            return
        if not self._unreachable:
            answer = self._ask_child(self.missing(names), look_for, show_progress)
            self.peak_with_child_bytes = max(
                self.peak_with_child_bytes, process_bytes() + answer["peak_bytes"]
            )
            if "error" not in answer:
                self._commit, self.sizes = answer["commit"], answer["sizes"]
                return
            self._unreachable = answer["error"]
            if not self._is_usable(look_for):
                raise (InputError if answer["refused"] else MemfitError)(f"{self.name}: {answer['error']}")
        # As in transformers, a cached model still runs when the hub cannot be asked about its other files.
        if not self._is_usable(look_for):
            raise InputError(
                f"{self.name} is not a folder, is not in {self._folder.parent}, and {self._unreachable}: "
                "run once with access to the hub, or name a folder"
            )

    def _is_usable(self, look_for: Sequence[str]) -> bool:
        """Weights that are only looked for can wait: planning and estimating do without them."""
        return bool(self._commit and look_for) and any(self.snapshot.rglob("*config.json"))

    def _ask_child(self, names: list[str], look_for: Sequence[str], show_progress: bool) -> dict[str, Any]:
        request = {
            "name": self.name,
            "revision": self._commit or self._revision,
            "folder": str(self._folder),
            "download": names,
            "look_for": list(look_for),
        }
        environment = {
            "HF_HUB_DISABLE_XET": "1",  # its buffers take gigabytes; plain HTTP streams
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "0" if show_progress else "1",
            "HF_HUB_VERBOSITY": "error",
        }
        return ask_child("memfit.models.download", request, environment)
