"""The folder that `train --task classify --method frozen` writes.

It is a sentence-transformers model: an embedder under `encoder/`, and a last Dense module that gives logits.
"""

from dataclasses import asdict, dataclass
from typing import Any

from memfit.errors import InputError
from memfit.models.model import Model
from memfit.models.tagger import ENCODER

SETTINGS, HEAD = "classifier.json", "head"
MODULES, OWN_SETTINGS = "modules.json", "config_sentence_transformers.json"
ENTRIES = (SETTINGS, HEAD, ENCODER, MODULES, OWN_SETTINGS)
_VERSION = 1


@dataclass(frozen=True)
class ClassifierSpec:
    labels: list[str]
    multi_label: bool

    def as_json(self) -> dict[str, Any]:
        return {"version": _VERSION, **asdict(self)}


def read_classifier(model: Model) -> ClassifierSpec | None:
    """None for any other kind of model."""
    if [module.subfolder for module in (*model.modules[:1], *model.modules[-1:])] != [ENCODER, HEAD]:
        return None
    settings = model.folder.settings(SETTINGS, required=True)
    if (version := settings.count("version")) != _VERSION:
        raise InputError(
            f"{settings.path} has format {version}, and this memfit reads {_VERSION}: upgrade it"
        )
    count = model.folder.settings("config.json", HEAD, required=True).count("out_features")
    labels = settings.optional("labels", list) or []
    if len(labels) != count or not all(isinstance(label, str) for label in labels):
        raise InputError(f"{settings.path}: 'labels' should list {count} labels; copy the folder again")
    return ClassifierSpec(labels, settings.get("multi_label", False))
