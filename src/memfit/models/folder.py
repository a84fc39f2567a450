"""A model's files, in a local folder or in the Hugging Face cache."""

from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from memfit.errors import InputError
from memfit.memory.limits import is_in_memory
from memfit.models.hub import HubRepository, is_hub_name
from memfit.models.offline import SENTENCE_FILES, can_do_without
from memfit.models.safetensors import TensorShape, parse_header, read_header
from memfit.models.settings import Settings
from memfit.models.watch import Watch, changed, checksum, fingerprint

_WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
_ADAPTER, _CARD = "adapter_config.json", "README.md"

# config.json names the tokenizer's class when its own settings do not.
TOKENIZER_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
)
# What planning usually reads. The weights come later, once the job is known to fit.
_SMALL_FILES = (*TOKENIZER_FILES, *SENTENCE_FILES, WEIGHTS_INDEX)

Checksums = dict[str, int | None]  # by file; None for one that was looked for and is absent


class ModelFolder:
    """Hands out a model's files by name, and fetches those of a hub model that are not cached.

    It remembers what it has handed out, and raises rather than go on with a file that has since changed.
    """

    def __init__(
        self,
        model: str | Path,
        revision: str | None,
        small_files: Iterable[str] = _SMALL_FILES,
        *,
        has_weights: bool = True,
    ) -> None:
        self.name, self._has_weights = str(model), has_weights
        self.hub: HubRepository | None = None
        self._watches: dict[str, Watch | None] = {}  # None for a file that is not here
        path = Path(model).expanduser()
        if self.name and path.is_dir():
            if revision is not None:
                raise InputError(f"--revision is for hub models, and {model} is a folder: leave it out")
            self._root = path
        elif path.is_file():
            raise InputError(f"{model} is a file: MODEL comes first, and is a model's folder or hub name")
        elif isinstance(model, str) and is_hub_name(model):
            self.hub = HubRepository(model, revision or "main")
            self.fetch_settings("", names=small_files)
            self._root = self.hub.snapshot
        else:
            raise InputError(f"{model} is neither a folder nor a Hugging Face name such as owner/model")
        self.path = self._root.absolute()  # which a later change of the working directory does not move

    def fetch_settings(self, *subfolders: str, names: Iterable[str] = _SMALL_FILES) -> None:
        """Fetch in one go what `find` would fetch one by one."""
        if self.hub:
            wanted = [self._inside(folder, name) for folder in subfolders for name in names]
            self.hub.fetch(wanted, look_for=[_ADAPTER] if self._has_weights else [])

    def find(self, name: str, subfolder: str = "") -> Path | None:
        """None if the model has no such file. Raises if that is unknown, and could change results."""
        name = self._inside(subfolder, name)
        if self.hub and self.hub.missing([name]) and not name.endswith(".safetensors"):
            self.hub.fetch([name])
            if self.hub.missing([name]) and not can_do_without(self.hub, PurePosixPath(name)):
                raise self.hub.unavailable(name)
        path = self._root / name
        if name not in self._watches or (self.hub and not self._watches[name]):
            self._watches[name] = Watch(path) if path.is_file() else None
        if path.is_file() != bool(watch := self._watches[name]):
            raise changed(path)
        if watch:
            watch.check()
        return path if watch else None

    def require_known(self, name: str) -> None:
        """For modules.json, which `find` lets pass because only some tasks depend on it."""
        if self.hub and self.hub.missing([name]):
            raise self.hub.unavailable(name)

    def settings(self, name: str, subfolder: str = "", *, required: bool = False) -> Settings:
        path = self.find(name, subfolder)
        if required and path is None:
            self.refuse_adapter(subfolder)
            raise InputError(
                f"{self.name} has no {self._inside(subfolder, name)}: "
                "name a model as `save_pretrained` or sentence-transformers writes it"
            )
        return Settings(path)

    def weight_files(self, subfolder: str = "") -> list[str]:
        """The names of the safetensors files. They may not be downloaded yet."""
        self.refuse_adapter(subfolder)
        single = self._inside(subfolder, _WEIGHTS)
        if self.find(single):
            return [single]
        index = self.settings(WEIGHTS_INDEX, subfolder)
        if shards := index.optional("weight_map", dict):
            names = sorted({self._inside(subfolder, str(shard)) for shard in shards.values()})
            for name in names:
                self.find(name)
            return names
        if self.hub and self.hub.has(single) is not False:
            return [single]
        raise InputError(
            f"{self.name} has no {single}. Pickled weights (pytorch_model.bin) can run code, so memfit never "
            "opens them. If you trust the model, convert it once: load it in transformers or "
            "sentence-transformers, call `save_pretrained(FOLDER)` on it and its tokenizer, and name FOLDER"
        )

    def refuse_adapter(self, subfolder: str) -> None:
        for name in sorted({_ADAPTER, self._inside(subfolder, _ADAPTER)}):
            if self.hub.has(name) if self.hub else self.find(name):
                raise InputError(
                    f"{self.name} has {name}: it is a PEFT adapter, such as LoRA, and memfit does not apply "
                    "adapters. Merge it once: load it with peft, call `merge_and_unload()`, save that and "
                    "the tokenizer to a new folder with `save_pretrained`, and name that folder"
                )

    def tensor_shapes(self, subfolder: str = "") -> dict[str, TensorShape] | None:
        """Each tensor by its stored name, with no weights read or downloaded. None if it cannot be known."""
        try:
            names = self.weight_files(subfolder)
        except InputError:
            return None
        absent = [name for name in names if not self.find(name)]
        texts = self.hub.headers(absent) if self.hub and absent else {}
        if texts is None or len(texts) < len(absent):
            return None
        shapes: dict[str, TensorShape] = {}
        for name in names:
            if name in texts:
                entries = parse_header(texts[name].encode(), f"{self.name}: {name}")
            else:
                with (self._root / name).open("rb") as file:
                    entries = read_header(file.fileno(), file.name)
            shapes |= {key: TensorShape(one.dtype, one.shape, name) for key, one in entries.items()}
        return shapes

    @property
    def peak_with_download_bytes(self) -> int:
        """Of this process and the child that fetched files, if there was one."""
        return self.hub.peak_with_child_bytes if self.hub else 0

    def download_in_memory(self, names: Iterable[str]) -> dict[str, int]:
        """For a footprint: weights that are still to be fetched, if the hub's cache is on tmpfs."""
        if self.hub and (size_bytes := self.download_bytes(names)) and is_in_memory(self.hub.snapshot):
            return {"the download (HF_HOME is held in memory, as tmpfs)": size_bytes}
        return {}

    def download_bytes(self, names: Iterable[str]) -> int | None:
        """How much of `names` is still to be downloaded; None if they are all here."""
        missing = self.hub.missing(names) if self.hub else []
        return sum(self.hub.sizes.get(name, 0) for name in missing) if self.hub and missing else None

    def local_weights(self, names: list[str]) -> list[Path]:
        """The files, if they are all on this machine; else none."""
        paths = [self._root / name for name in names]
        return paths if all(path.is_file() for path in paths) else []

    def fetch_weights(self, names: list[str], *, show_progress: bool = False) -> list[Path]:
        if self.hub:
            self.hub.fetch(names, show_progress=show_progress)
        for name in names:
            self.require_known(name)
            if not self.find(name):
                raise InputError(f"{self.name} lacks {name}: copy or download the whole model again")
        self.check_unchanged()
        return [self._root / name for name in names]

    def check_unchanged(self, *, only_weights: bool = False) -> None:
        """Call once a model is loaded; and then with `only_weights` before any result is let out."""
        for name, watch in list(self._watches.items()):
            if only_weights and not name.endswith(".safetensors"):
                continue
            if watch:
                watch.check()
            elif not self.hub and (self.path / name).is_file():
                raise changed(self.path / name)

    def identity(self, *, with_files: bool = False) -> dict[str, Any]:
        """JSON that changes when a file handed out so far does.

        `with_files` adds what older jobs did not store: which of a hub model's settings were used, or a
        sample of each of a folder's tensors, for weights that were replaced with their date kept.
        """
        used = {name: watch for name, watch in sorted(self._watches.items()) if watch and name != _CARD}
        if self.hub:
            identity: dict[str, Any] = {"name": self.name, "commit": self._root.name}
        else:
            identity = {name: fingerprint(self._root / name) for name in used}
        if with_files:  # a hub model's weights are downloaded after this is first asked for
            names = [name for name in used if name.endswith(".safetensors") != bool(self.hub)]
            identity["files"] = {name: used[name].sample for name in names}
        self.check_unchanged()
        return identity

    def checksums(self) -> Checksums:
        """Of all that was handed out, read whole, so that another process can `require` the same model."""
        try:
            sums = {
                name: checksum(self.path / name) if watch else None for name, watch in self._watches.items()
            }
        except OSError as error:
            raise changed(error.filename) from None
        self.check_unchanged()
        return {name: value for name, value in sums.items() if value is not None or not self.hub}

    def require(self, checksums: Mapping[str, int | None]) -> None:
        if self.hub:
            self.hub.fetch(list(checksums))
        for name, expected in checksums.items():
            path = self.find(name)
            if (checksum(path) if path else None) != expected:
                raise changed(self._root / name)

    def _inside(self, subfolder: str, name: str) -> str:
        path = PurePosixPath(subfolder, name)
        if path.is_absolute() or ".." in path.parts or "\0" in str(path):
            raise InputError(f"{self.name} names the file {str(path)!r}, which is outside its own folder")
        return str(path)
