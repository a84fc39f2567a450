"""What a loader asks of a model, whatever its kind."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from memfit.errors import InputError
from memfit.models.folder import ModelFolder
from memfit.serve.server.profile import Profile
from memfit.serve.worker.worker import WorkerLoop


@dataclass(frozen=True)
class Holding:
    """One way to hold a model, without what its processes and its messages add."""

    weights: str
    shared_bytes: int
    loading_bytes: int
    worker_bytes: int
    batch_tokens: int
    speed: float
    device_bytes: int = 0


class Served(ABC):
    folder: ModelFolder
    weight_files: list[str]

    @abstractmethod
    def profile(self) -> Profile:
        """With no ways yet."""

    @abstractmethod
    def holdings(self) -> list[Holding]: ...

    @abstractmethod
    def load(self, weights: str) -> WorkerLoop:
        """`weights` names one of the holdings."""


def refuse_keys(options: Mapping[str, Any], keys: tuple[str, ...], task: str) -> None:
    if given := [key for key in keys if options.get(key) is not None]:
        raise InputError(f"{given[0]} does not apply to the task {task}: leave it out")
