"""The files of one local folder, or of one commit in the Hugging Face cache."""

from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from memfit.errors import InputError, spelled
from memfit.job.cloud.urls import is_url
from memfit.models.checkpoints import (
    ADAPTER_CONFIG,
    WEIGHTS_FILES,
    is_pickled,
    is_weights,
    read_entries,
    shapes_of,
)
from memfit.models.hub import HubRepository, is_hub_name
from memfit.models.offline import can_do_without
from memfit.models.safetensors import TensorShape
from memfit.models.settings import Settings
from memfit.models.watch import Watch, changed, checksum, fingerprint

CARD = "README.md"

Checksums = dict[str, int | None]  # by file; None for one that was looked for and is absent


class Repository:
    """Hands out files by name, and fetches those of a hub model that are not cached.

    It remembers what it has handed out, and raises rather than go on with a file that has since changed.
    """

    def __init__(self, model: str | Path, revision: str | None, subfolder: str | None = None) -> None:
        """A hub model's commit is known only after the first `fetch`."""
        inner = PurePosixPath(subfolder or "")
        if _leaves_folder(inner):
            raise InputError(f"{spelled('subfolder')} takes a folder inside the model's, not {subfolder!r}")
        self.name = f"{str(model).rstrip('/')}/{inner}" if inner.parts else str(model)
        self.hub: HubRepository | None = None
        self._watches: dict[str, Watch | None] = {}  # None for a file that is not here
        self._inner, self._given = inner, Path(model).expanduser()
        if is_url(model):
            from memfit.models.in_bucket import copy_model

            self._copy = copy_model(model)
            self._given = self._copy.path
        self._absolute = self._given.absolute()  # which a later change of the working directory does not move
        if str(model) and self._given.is_dir():
            if revision is not None:
                raise InputError(f"--revision is for hub models, and {model} is a folder: leave it out")
            if not self.root.is_dir():
                raise InputError(f"{model} has no folder {inner}: check {spelled('subfolder')}")
        elif self._given.is_file():
            raise InputError(f"{model} is a file: MODEL comes first, and is a model's folder or hub name")
        elif isinstance(model, str) and is_hub_name(model):
            self.hub = HubRepository(model, revision or "main", "/".join(inner.parts))
        else:
            parts, fix = str(model).split("/", 2), ""
            if len(parts) == 3 and is_hub_name(name := "/".join(parts[:2])) and not Path(parts[0]).exists():
                fix = f". For a folder of a hub model, give {name} with {spelled('subfolder')} {parts[2]}"
            raise InputError(f"{model} is neither a folder nor a Hugging Face name such as owner/model{fix}")

    @property
    def root(self) -> Path:
        return self.hub.root if self.hub else self._given / self._inner

    @property
    def path(self) -> Path:
        """The absolute one of the folder that was named, which holds any subfolder."""
        return self.hub.snapshot.absolute() if self.hub else self._absolute

    def inside(self, subfolder: str, name: str) -> str:
        if _leaves_folder(path := PurePosixPath(subfolder, name)):
            raise InputError(f"{self.name} names the file {str(path)!r}, which is outside its own folder")
        return str(path)

    def fetch(self, names: Iterable[str], look_for: Iterable[str] = (), show_progress: bool = False) -> None:
        if self.hub:
            self.hub.fetch(list(names), list(look_for), show_progress)

    def has(self, name: str) -> bool:
        """Without fetching it. A hub model's file that nothing is known of counts as absent."""
        return bool(self.hub.has(name) if self.hub else self.find(name))

    def find(self, name: str) -> Path | None:
        """None if there is no such file. Raises if that is unknown, and could change results.

        Weights are not fetched: they are None until they have been.
        """
        if self.hub and self.hub.missing([name]) and not is_weights(name):
            self.hub.fetch([name])
            if self.hub.missing([name]) and not can_do_without(self.hub, PurePosixPath(name)):
                raise self.hub.unavailable(name)
        path = self.root / name
        if name not in self._watches or (self.hub and not self._watches[name]):
            self._watches[name] = Watch(path) if path.is_file() else None
        if path.is_file() != bool(watch := self._watches[name]):
            raise changed(path)
        if watch:
            watch.check()
        return path if watch else None

    def inner_models(self) -> list[str]:
        """The folders directly inside this one that hold a model or an adapter."""
        if self.hub:
            files = [PurePosixPath(name) for name in self.hub.sizes]
        else:
            files = [self._inner / path.parent.name / path.name for path in self.root.glob("*/*config.json")]
        inner = (file for file in files if len(file.parts) > 1 and file.parent.parent == self._inner)
        return sorted({str(file.parent) for file in inner if file.name in ("config.json", ADAPTER_CONFIG)})

    def require_known(self, name: str) -> None:
        if self.hub and self.hub.missing([name]):
            raise self.hub.unavailable(name)

    def weight_files(self, subfolder: str) -> list[str]:
        """A whole model's, which may not be downloaded yet; none if there is no such model."""
        singles = [self.inside(subfolder, name) for name in WEIGHTS_FILES]
        for single in singles:
            if self.find(single):
                return [single]
            index = f"{single}.index.json"
            if shards := Settings(self.find(index)).optional("weight_map", dict):
                names = sorted({self.inside(subfolder, str(shard)) for shard in shards.values()})
                if other := next((name for name in names if Path(name).suffix != Path(single).suffix), None):
                    raise InputError(
                        f"{self.root / index} names {other}, which is no {Path(single).suffix} file"
                    )
                for name in names:
                    self.find(name)
                return [*names, index] if is_pickled(single) else names
            if self.hub and self.hub.has(single):
                return [single]
        return [name for name in singles if self.hub and self.hub.has(name) is None][:1]

    def tensor_shapes(self, names: Iterable[str]) -> dict[str, TensorShape] | None:
        """Of these files, with no weights read or downloaded. None if they cannot be known."""
        paths = {name: self.find(name) for name in names if is_weights(name)}
        shapes: dict[str, TensorShape] | None = {}
        if absent := [name for name, path in paths.items() if path is None]:
            shapes = self.hub.headers(absent) if self.hub else None
        for name, path in paths.items():
            if path and shapes is not None:
                with path.open("rb") as file:
                    shapes |= shapes_of(read_entries(file.fileno(), file.name), name)
        return shapes

    def fetch_weights(self, names: list[str], show_progress: bool = False) -> None:
        self.fetch(names, show_progress=show_progress)
        for name in names:
            self.require_known(name)
            if not self.find(name):
                raise InputError(f"{self.name} lacks {name}: copy or download the whole model again")

    def check_unchanged(self, only_weights: bool = False) -> None:
        for name, watch in list(self._watches.items()):
            if only_weights and not is_weights(name):
                continue
            if watch:
                watch.check()
            elif not self.hub and (path := self.path / self._inner / name).is_file():
                raise changed(path)

    def identity(self, with_files: bool) -> dict[str, Any]:
        used = {name: watch for name, watch in sorted(self._watches.items()) if watch and name != CARD}
        if self.hub:
            identity: dict[str, Any] = {"name": self.name, "commit": self.hub.snapshot.name}
        else:
            identity = {name: fingerprint(self.root / name) for name in used}
        if with_files:  # a hub model's weights are downloaded after this is first asked for
            names = [name for name in used if is_weights(name) != bool(self.hub)]
            identity["files"] = {name: used[name].sample for name in names}
        self.check_unchanged()
        return identity

    def checksums(self) -> Checksums:
        folder = self.path / self._inner
        try:
            sums = {name: checksum(folder / name) if watch else None for name, watch in self._watches.items()}
        except OSError as error:
            raise changed(error.filename) from None
        self.check_unchanged()
        return {name: value for name, value in sums.items() if value is not None or not self.hub}

    def require(self, checksums: Mapping[str, int | None]) -> None:
        self.fetch(checksums)
        for name, expected in checksums.items():
            path = self.find(self.inside("", name))
            if (checksum(path) if path else None) != expected:
                raise changed(self.root / name)


def _leaves_folder(path: PurePosixPath) -> bool:
    return path.is_absolute() or ".." in path.parts or "\0" in str(path)
