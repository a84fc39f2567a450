"""All that can be known about a model from its small files, before anything is loaded."""

from collections.abc import Callable
from pathlib import Path

from memfit.errors import InputError
from memfit.models.beside import refuse_merged
from memfit.models.families.spec import ModelShape
from memfit.models.folder import ModelFolder
from memfit.models.forecasting import refuse_forecaster
from memfit.models.safetensors import TensorShape
from memfit.models.sentence_modules import read_modules
from memfit.models.settings import Settings
from memfit.models.tagger import ENCODER, read_tagger
from memfit.models.weights import Weights


class Model:
    def __init__(
        self,
        model: str | Path,
        revision: str | None,
        describe: Callable[["Model"], ModelShape],
        subfolder: str | None = None,
    ) -> None:
        self.folder = ModelFolder(model, revision, subfolder=subfolder)
        self.name = self.folder.name
        # The rules that give this model other results than an earlier release did. They are part of a
        # job's identity, so that rows from before a rule are never mixed with rows from after it.
        self.rules: set[str] = set()
        self.modules = read_modules(self.folder)
        self.tagger = None if self.modules else read_tagger(self.folder)
        # Early sentence-transformers models keep the encoder and its tokenizer in a subfolder.
        self._subfolder = self.modules[0].subfolder if self.modules else ENCODER if self.tagger else ""
        self.folder.fetch_settings(self._subfolder)
        self.config = self.folder.config(self._subfolder)
        refuse_forecaster(self.name, self.config)
        # Its folder is the one to load. An adapter may have no such file, so read `config` instead.
        self.config_path = self.folder.root / self._subfolder / "config.json"
        self.weight_files = self.folder.weight_files(self._subfolder)
        if self.folder.is_adapter:
            self.tensor_shapes()  # which refuses one that does not fit its base
            if not self.folder.base and (paths := self.folder.local_weights(self.weight_files)):
                refuse_merged(paths)
        self.spec = describe(self)

    def find(self, name: str) -> Path | None:
        return self.folder.find(name, self._subfolder)

    def settings(self, name: str, *, required: bool = False) -> Settings:
        return self.folder.settings(name, self._subfolder, required=required)

    def has_head(self, suffix: str) -> bool:
        """Whether the model was saved from a class such as Bert`ForTokenClassification`."""
        return any(str(name).endswith(suffix) for name in self.config.optional("architectures", list) or ())

    def require_ties(self) -> None:
        self.folder.require_ties(self._subfolder)

    def tensor_shapes(self) -> dict[str, TensorShape] | None:
        return self.folder.tensor_shapes(self._subfolder)

    def tensor_names(self) -> list[str]:
        """As they are stored. Only where the hub cannot give a file's header is the file downloaded."""
        if (shapes := self.tensor_shapes()) is None:
            self.folder.fetch_weights(self.weight_files)
            shapes = self.tensor_shapes()
        return list(shapes or ())

    def labels(self) -> list[str]:
        named = self.config.optional("id2label", dict)
        if not named:
            return [f"LABEL_{number}" for number in range(self.config.count("num_labels", 2))]
        try:
            return [str(named[str(number)]) for number in range(len(named))]
        except KeyError as error:
            raise InputError(
                f"{self.config.path}: id2label has no label {error}; number them from 0"
            ) from None

    def open_weights(self, *prefixes: str) -> Weights:
        return Weights(self.folder.fetch_weights(self.weight_files), *prefixes)
