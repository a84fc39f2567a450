"""A model's files, in a local folder or in the Hugging Face cache."""

import zlib
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from memfit.errors import InputError
from memfit.models.hub import HubRepository, is_hub_name
from memfit.models.settings import Settings

_WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"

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
# All that planning may read. The weights come later, once the job is known to fit.
_SMALL_FILES = (
    *TOKENIZER_FILES,
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    WEIGHTS_INDEX,
)
_SAMPLE_BYTES = 1 << 16


class ModelFolder:
    """Hands out a model's files by name, and fetches those of a hub model that are not cached."""

    def __init__(
        self,
        model: str | Path,
        revision: str | None,
        small_files: Iterable[str] = _SMALL_FILES,
        *,
        has_weights: bool = True,
    ) -> None:
        self.name = str(model)
        self._looked_for = _WEIGHTS if has_weights else "config.json"
        self.hub: HubRepository | None = None
        self._used: set[str] = set()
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

    def fetch_settings(self, *subfolders: str, names: Iterable[str] = _SMALL_FILES) -> None:
        if self.hub:
            self.hub.fetch(
                [self._inside(folder, name) for folder in subfolders for name in names],
                look_for=[self._inside(folder, self._looked_for) for folder in subfolders],
            )

    def find(self, name: str, subfolder: str = "") -> Path | None:
        name = self._inside(subfolder, name)
        if not (self._root / name).is_file():
            return None
        self._used.add(name)
        return self._root / name

    def settings(self, name: str, subfolder: str = "", *, required: bool = False) -> Settings:
        path = self.find(name, subfolder)
        if required and path is None:
            raise InputError(
                f"{self.name} has no {self._inside(subfolder, name)}: "
                "name a model as `save_pretrained` or sentence-transformers writes it"
            )
        return Settings(path)

    def weight_files(self, subfolder: str = "") -> list[str]:
        """The names of the safetensors files. They may not be downloaded yet."""
        single = self._inside(subfolder, _WEIGHTS)
        if self.find(single):
            return [single]
        index = self.settings(WEIGHTS_INDEX, subfolder)
        if shards := index.optional("weight_map", dict):
            names = sorted({self._inside(subfolder, str(shard)) for shard in shards.values()})
            self._used.update(names)
            return names
        if self.hub and not self.hub.lacks(single):
            return [single]
        raise InputError(
            f"{self.name} has no {single}. Pickled weights (pytorch_model.bin) can run code, so memfit never "
            "opens them. If you trust the model, convert it once: load it in transformers or "
            "sentence-transformers, call `save_pretrained(FOLDER)` on it and its tokenizer, and name FOLDER"
        )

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
            if not self.find(name):
                raise InputError(f"{self.name} lacks {name}: copy or download the whole model again")
        return [self._root / name for name in names]

    def identity(self) -> object:
        """JSON that changes when a file handed out so far does."""
        if self.hub:
            return {"name": self.name, "commit": self._root.name}
        return {name: _fingerprint(self._root / name) for name in sorted(self._used)}

    def _inside(self, subfolder: str, name: str) -> str:
        path = PurePosixPath(subfolder, name)
        if path.is_absolute() or ".." in path.parts or "\0" in str(path):
            raise InputError(f"{self.name} names the file {str(path)!r}, which is outside its own folder")
        return str(path)


def _fingerprint(path: Path) -> list[int]:
    """Size and checksum. Weights are too large to read for this: they get samples and their date."""
    if not path.is_file():
        return []
    status, checksum = path.stat(), 0
    sampled = path.suffix == ".safetensors"
    step = max(_SAMPLE_BYTES, status.st_size // 64 if sampled else 0)
    with path.open("rb") as file:
        for offset in range(0, status.st_size, step):
            file.seek(offset)
            checksum = zlib.crc32(file.read(_SAMPLE_BYTES), checksum)
    return [status.st_size, checksum, status.st_mtime_ns if sampled else 0]
