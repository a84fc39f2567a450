"""A model's files: those of a folder or a hub model, and for an adapter also those of its base."""

import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from memfit.errors import InputError, MemfitError, spelled
from memfit.memory.limits import is_in_memory
from memfit.models.adapter import PACKED_BASE, Merging, SavedAdapter
from memfit.models.adapter_config import adapted_config, refuse_untying
from memfit.models.checkpoints import ADAPTER_CONFIG, ADAPTER_FILES, WEIGHTS_FILES, WEIGHTS_INDEX
from memfit.models.hub import is_hub_name
from memfit.models.offline import SENTENCE_FILES, SENTENCEPIECE_FILES
from memfit.models.repository import CARD, Checksums, Repository
from memfit.models.safetensors import TensorShape
from memfit.models.settings import Settings
from memfit.models.watch import changed

__all__ = ["TOKENIZER_FILES", "WEIGHTS_INDEX", "Checksums", "ModelFolder"]

_CONFIG, _MODULES, _TOKENIZER_SETTINGS = "config.json", "modules.json", "tokenizer_config.json"
_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", *SENTENCEPIECE_FILES)
# config.json names the tokenizer's class when its own settings do not.
TOKENIZER_FILES = (
    _CONFIG,
    "tokenizer.json",
    _TOKENIZER_SETTINGS,
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    *SENTENCEPIECE_FILES,
)
# What planning usually reads. The weights come later, once the job is known to fit.
_SMALL_FILES = (*TOKENIZER_FILES, *SENTENCE_FILES, WEIGHTS_INDEX)

# Starts the name of a file of an adapter's base. A model's own names never start with a slash.
_OF_BASE = "/base/"
_BASE_COMMIT = "/base"


def _prefetched(names: Iterable[str]) -> list[str]:
    """A SentencePiece model is large, and is read only where there is no tokenizer.json."""
    return [name for name in names if name not in SENTENCEPIECE_FILES]


class ModelFolder:
    """Hands out a model's files by name, and raises rather than go on with one that has since changed.

    An adapter takes from its base what it lacks: the weights, the config, the tokenizer and the pooling.
    """

    def __init__(
        self,
        model: str | Path,
        revision: str | None,
        small_files: Iterable[str] = _SMALL_FILES,
        *,
        subfolder: str | None = None,
        has_weights: bool = True,
    ) -> None:
        self._own = own = Repository(model, revision, subfolder)
        small_files = _prefetched(small_files)
        own.fetch([*small_files, *[ADAPTER_CONFIG] * has_weights])
        self.name, self.hub, self.root = own.name, own.hub, own.root
        self.path = own.path  # absolute, and without the subfolder
        self._adapters: dict[str, SavedAdapter | None] = {}
        self._known_shapes: dict[tuple[str, ...], dict[str, TensorShape] | None] = {}
        self.base: Repository | None = None  # of an adapter that has no model beside it
        if not has_weights and any(map(own.has, _VOCABULARIES)):
            return
        if (adapter := self._adapter("")) and (self._names_another(adapter) or not own.weight_files("")):
            self.base = self._open_base(adapter, small_files)

    def _adapter(self, subfolder: str) -> SavedAdapter | None:
        if subfolder not in self._adapters:
            name = self._own.inside(subfolder, ADAPTER_CONFIG)
            self._adapters[subfolder] = (
                SavedAdapter(Settings(self._own.find(name))) if self._own.has(name) else None
            )
        return self._adapters[subfolder]

    def _names_another(self, adapter: SavedAdapter) -> bool:
        """On the hub, a model beside an adapter is often the merged one, and PEFT ignores it."""
        return bool(
            self.hub and adapter.base_name and (adapter.base_name != self.name or adapter.base_revision)
        )

    @property
    def is_adapter(self) -> bool:
        return any(self._adapters.values())

    def _open_base(self, adapter: SavedAdapter, small_files: Iterable[str]) -> Repository:
        name, fix = adapter.base_name, "set base_model_name_or_path there, or copy the base's files beside it"
        lead = f"{adapter.settings.path} names {name!r} as the adapter's base"
        if not self.hub and (packed := self.root / PACKED_BASE).is_dir():
            name = str(packed)
        if not name:
            raise InputError(f"{adapter.settings.path} does not name the adapter's base: {fix}")
        if self.hub and not is_hub_name(name):  # a stranger's file must not choose among the user's folders
            raise InputError(
                f"{lead}, which is a folder on its author's machine: download the adapter, and {fix}"
            )
        try:
            base = Repository(name, None if Path(name).expanduser().is_dir() else adapter.base_revision)
            base.fetch(small_files, look_for=[ADAPTER_CONFIG])
        except MemfitError as error:
            raise type(error)(f"{lead}; if that is wrong, {fix}. {error}") from None
        if base.has(ADAPTER_CONFIG):
            raise InputError(f"{lead}, which is an adapter too: merge that one with peft, and {fix}")
        return base

    @property
    def _repositories(self) -> list[Repository]:
        return [self._own, self.base] if self.base else [self._own]

    def _holder(self, name: str) -> tuple[Repository, str]:
        """Which repository a file comes from, and its name there. Files that go together come from one."""
        own, adapter = self._own, self._adapters.get("")
        if not (self.base and adapter):
            return own, name
        if name.startswith(_OF_BASE):
            return self.base, name.removeprefix(_OF_BASE)
        if name in (ADAPTER_CONFIG, *ADAPTER_FILES, CARD):
            is_own = True
        elif name == _CONFIG:
            is_own = own.has(name)
        elif name in TOKENIZER_FILES:
            is_own = any(map(own.has, _VOCABULARIES))
        elif name == WEIGHTS_INDEX:
            is_own = False
        else:  # an embedder's modules, which a new head has no use for
            is_own = adapter.adds_head or own.has(_MODULES)
        return own if is_own else self.base, name

    def _by_holder(self, names: Iterable[str]) -> dict[Repository, list[str]]:
        groups: dict[Repository, list[str]] = {}
        for holder, name in map(self._holder, names):
            groups.setdefault(holder, []).append(name)
        return groups

    def _named(self, name: str, subfolder: str = "") -> tuple[Repository, str]:
        return self._holder(
            name if self.base and name.startswith(_OF_BASE) else self._own.inside(subfolder, name)
        )

    def fetch_settings(self, *subfolders: str, names: Iterable[str] = _SMALL_FILES) -> None:
        """Fetch in one go what `find` would fetch one by one."""
        wanted = [self._own.inside(folder, name) for folder in subfolders for name in _prefetched(names)]
        for holder, own in self._by_holder(wanted).items():
            holder.fetch(own)

    def find(self, name: str, subfolder: str = "") -> Path | None:
        """None if the model has no such file. Raises if that is unknown, and could change results."""
        holder, name = self._named(name, subfolder)
        return holder.find(name)

    def require_known(self, name: str) -> None:
        """For modules.json, which `find` lets pass because only some tasks depend on it."""
        holder, name = self._named(name)
        holder.require_known(name)

    def settings(self, name: str, subfolder: str = "", *, required: bool = False) -> Settings:
        path = self.find(name, subfolder)
        if required and path is None:
            holder, name = self._named(name, subfolder)
            fix = "name a model as `save_pretrained` or sentence-transformers writes it"
            if name == _CONFIG and (inner := holder.inner_models()):
                fix = f"choose among {', '.join(inner[:6])} with {spelled('subfolder')}"
            raise InputError(f"{holder.name} has no {name}: {fix}")
        settings = Settings(path)
        if (
            name == _TOKENIZER_SETTINGS
            and (adapter := self._adapters.get(subfolder))
            and adapter.drops_token_types
        ):
            settings.values["model_input_names"] = ["input_ids", "attention_mask"]
        return settings

    def config(self, subfolder: str = "") -> Settings:
        """A text model's config.json; for an adapter, as that of the merged model would be."""
        config = self.settings(_CONFIG, subfolder, required=True)
        if subfolder and self._adapter("") and not self._adapter(subfolder):
            raise InputError(
                f"{self.name} has {ADAPTER_CONFIG} at its top and its transformer in {subfolder}: put the "
                "adapter's files there, beside the weights that they belong to"
            )
        if not (adapter := self._adapter(subfolder)):
            return config
        is_own = bool(self.base) and self._own.has(_CONFIG)
        return adapted_config(config, adapter, self._adapter_shapes(subfolder), is_own=is_own)

    def _adapter_shapes(self, subfolder: str) -> dict[str, TensorShape]:
        names = self._adapter_files(subfolder)
        if (shapes := self._shapes(names)) is None:
            self.fetch_weights(names)
        return shapes or self._shapes(names) or {}

    def require_ties(self, subfolder: str = "") -> None:
        """For a task that scores the vocabulary, whichever class an adapter names."""
        if (adapter := self._adapter(subfolder)) and self.config(subfolder).get("tie_word_embeddings", True):
            refuse_untying(adapter, self._adapter_shapes(subfolder))

    def weight_files(self, subfolder: str = "") -> list[str]:
        """The names of the files that `Weights` takes. They may not be downloaded yet."""
        own = self._adapter_files(subfolder) if self._adapter(subfolder) else []
        holder = self._named(_CONFIG, subfolder)[0] if subfolder else self.base or self._own
        if not (names := holder.weight_files(subfolder)):
            single, pickled = (holder.inside(subfolder, name) for name in WEIGHTS_FILES)
            raise InputError(
                f"{holder.name} has no {single} and no {pickled}: copy or download the whole model"
            )
        return [(_OF_BASE if holder is self.base else "") + name for name in names] + own

    def _adapter_files(self, subfolder: str) -> list[str]:
        own = self._own
        config, *names = (own.inside(subfolder, name) for name in (ADAPTER_CONFIG, *ADAPTER_FILES))
        if not (weights := next((name for name in names if own.find(name) or own.has(name)), None)):
            own.require_known(names[0])
            raise InputError(
                f"{self.name} has {config} and no {names[0]}: copy or download the whole adapter"
            )
        return [weights, config]

    def _shapes(self, names: list[str]) -> dict[str, TensorShape] | None:
        """Of files of one repository. Asking the hub takes a child process, so it is asked once."""
        ((holder, own),) = self._by_holder(names).items()
        if self.local_weights(names):
            return holder.tensor_shapes(own)
        if (key := tuple(names)) not in self._known_shapes:
            self._known_shapes[key] = holder.tensor_shapes(own)
        return self._known_shapes[key]

    def tensor_shapes(self, subfolder: str = "") -> dict[str, TensorShape] | None:
        """Each tensor by its stored name, with no weights read or downloaded. None if it cannot be known."""
        try:
            names = self.weight_files(subfolder)
        except InputError:
            return None
        if not self._adapter(subfolder):
            return self._shapes(names)
        return merging.shapes if (merging := self.merging(subfolder)) else None

    def merging(self, subfolder: str = "") -> Merging | None:
        """What an adapter changes in its base. None for another model, or if it cannot be known."""
        if not (adapter := self._adapter(subfolder)):
            return None
        names, own_names = self.weight_files(subfolder), self._adapter_files(subfolder)
        base, own = self._shapes([name for name in names if name not in own_names]), self._shapes(own_names)
        return None if base is None or own is None else adapter.merging(base, own)

    @property
    def peak_with_download_bytes(self) -> int:
        """Of this process and the child that fetched files, if there was one."""
        return max(one.hub.peak_with_child_bytes if one.hub else 0 for one in self._repositories)

    def download_in_memory(self, names: Iterable[str]) -> dict[str, int]:
        """For a footprint: weights that are still to be fetched, if the hub's cache is on tmpfs."""
        hub = next((one.hub for one in self._repositories if one.hub), None)
        if hub and (size_bytes := self.download_bytes(names)) and is_in_memory(hub.snapshot):
            return {"the download (HF_HOME is held in memory, as tmpfs)": size_bytes}
        return {}

    def download_bytes(self, names: Iterable[str]) -> int | None:
        """How much of `names` is still to be downloaded; None if they are all here."""
        hubs = [(holder.hub, own) for holder, own in self._by_holder(names).items() if holder.hub]
        sizes = [hub.size_bytes(name) for hub, own in hubs for name in hub.missing(own)]
        return sum(sizes) if sizes else None

    def _paths(self, names: Iterable[str]) -> list[Path]:
        return [holder.root / name for holder, name in map(self._holder, names)]

    def local_weights(self, names: list[str]) -> list[Path]:
        """The files, if they are all on this machine; else none."""
        paths = self._paths(names)
        return paths if all(path.is_file() for path in paths) else []

    def fetch_weights(self, names: list[str], *, show_progress: bool = False) -> list[Path]:
        for holder, own in self._by_holder(names).items():
            holder.fetch_weights(own, show_progress)
        self.check_unchanged()
        return self._paths(names)

    def check_unchanged(self, *, only_weights: bool = False) -> None:
        """Call once a model is loaded; and then with `only_weights` before any result is let out."""
        for one in self._repositories:
            one.check_unchanged(only_weights)

    def identity(self, *, with_files: bool = False) -> dict[str, Any]:
        """JSON that changes when a file handed out so far does.

        `with_files` adds what older jobs did not store: which of a hub model's settings were used, or a
        sample of each of a folder's tensors, for weights that were replaced with their date kept.
        """
        identity = self._own.identity(with_files)
        return identity | {"base": self.base.identity(with_files)} if self.base else identity

    def checksums(self) -> Checksums:
        """Of all that was handed out, read whole, so that another process can `require` the same model."""
        sums = self._own.checksums()
        if self.base:
            sums |= {_OF_BASE + name: value for name, value in self.base.checksums().items()}
            sums[_BASE_COMMIT] = self._base_commit()
        return sums

    def require(self, checksums: Mapping[str, int | None]) -> None:
        self._own.require(
            {name: value for name, value in checksums.items() if not name.startswith(_BASE_COMMIT)}
        )
        if _BASE_COMMIT not in checksums:
            return
        if not self.base or checksums[_BASE_COMMIT] != self._base_commit():
            raise changed(f"the base of {self.name}")
        of_base = {name: value for name, value in checksums.items() if name.startswith(_OF_BASE)}
        self.base.require({name.removeprefix(_OF_BASE): value for name, value in of_base.items()})

    def _base_commit(self) -> int | None:
        """Weights that are not downloaded yet have no checksum, and an adapter's base may name a branch."""
        return zlib.crc32(self.base.hub.snapshot.name.encode()) if self.base and self.base.hub else None
