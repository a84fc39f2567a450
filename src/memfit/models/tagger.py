"""The folder that `train --method frozen` writes: a tagger's settings and weights, beside its encoder."""

from dataclasses import asdict, dataclass, fields
from typing import Any

from memfit.errors import InputError
from memfit.models.folder import ModelFolder

SETTINGS, WEIGHTS, ENCODER = "tagger.json", "tagger.safetensors", "encoder"
_VERSION = 1


@dataclass(frozen=True)
class TaggerShape:
    vector: int
    labels: int
    projection: int = 256
    character: int = 24
    filters: int = 56
    hidden: int = 128  # in each direction


@dataclass(frozen=True)
class TaggerSpec:
    shape: TaggerShape
    labels: list[str]
    max_length: int  # of the encoder's windows, when it was trained

    def as_json(self) -> dict[str, Any]:
        return {
            "version": _VERSION,
            **asdict(self.shape),
            "max_length": self.max_length,
            "names": self.labels,
        }


def read_tagger(folder: ModelFolder) -> TaggerSpec | None:
    """None for any other kind of model."""
    if folder.find("config.json"):
        return None
    folder.fetch_settings("", names=[SETTINGS])
    settings = folder.settings(SETTINGS)
    if settings.path is None:
        return None
    if (version := settings.count("version")) != _VERSION:
        raise InputError(
            f"{settings.path} has format {version}, and this memfit reads {_VERSION}: upgrade it"
        )
    shape = TaggerShape(*(settings.count(size.name) for size in fields(TaggerShape)))
    labels = settings.optional("names", list) or []
    if len(labels) != shape.labels or not all(isinstance(label, str) for label in labels):
        raise InputError(f"{settings.path}: 'names' should list {shape.labels} labels; copy the folder again")
    return TaggerSpec(shape, labels, settings.count("max_length"))
