"""What `train` asks of a method: a footprint, an estimate, a learner, and the model's files."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from memfit.backends.choice import describe_model
from memfit.jobs.job import Job
from memfit.jobs.training.data import Data
from memfit.memory.footprint import Footprint
from memfit.memory.plan import Plan
from memfit.models.folder import ModelFolder
from memfit.models.model import Model
from memfit.tasks.task import TaskOptions
from memfit.tasks.words import Embedding
from memfit.training.corpus import Corpus
from memfit.training.learner import Learner, Recipe
from memfit.training.order import Order
from memfit.training.team import Team

TRAINING_PHASE = "training"
_SAMPLE_SENTENCES, _SAMPLE_WORDS = 300, 512


@dataclass(frozen=True)
class Disk:
    model_bytes: int
    checkpoint_bytes: int  # the most that checkpoints and the best model take at once
    cache_bytes: int = 0  # that are still to be written
    cache_is_common: bool = False  # the ranks of one host then need only one


class Method(ABC):
    """Making one reads only settings. The calls come in the order in which they stand here."""

    name: str  # the model's
    folder: ModelFolder | None = None
    cache: Path | None = None

    def __init__(self, job: Job, recipe: Recipe, team: Team) -> None:
        self.job, self.recipe, self.team = job, recipe, team

    @abstractmethod
    def identity(self) -> object: ...

    def contents(self) -> object:
        """The identity, without what differs between two copies of the model."""
        identity: Any = self.identity()
        return {name: facts[:2] if isinstance(facts, list) else facts for name, facts in identity.items()}

    @abstractmethod
    def plan(self, data: Data, around: Footprint) -> tuple[Plan[Any], dict[str, Any]]:
        """`around` is what the job takes besides. Also gives the details for the receipt."""

    @abstractmethod
    def disk(self) -> Disk: ...

    def download_bytes(self) -> int | None:
        return None

    @abstractmethod
    def estimate(self, order: Order) -> dict[str, float]:
        """This rank's seconds: `preparing`, once; `training` for an epoch; and `tagging` for a word."""

    @abstractmethod
    def open(self, order: Order, stack: ExitStack) -> Learner: ...

    @abstractmethod
    def export(self, weights: Path, folder: Path) -> None:
        """Make `folder` a model, with the trained `weights`."""


def embedding_task(job: Job, device: str) -> Embedding:
    model = Model(job.flags["model"], job.flags["revision"], partial(describe_model, device=device))
    return Embedding(model, TaskOptions(max_length=job.flags["max_length"]))


def sample_lengths(task: Embedding, corpus: Corpus) -> tuple[list[int], int]:
    """The model's inputs for some of the sentences, in tokens; and how many words those have."""
    lengths, words = [], 0
    for number in corpus.sample(_SAMPLE_SENTENCES):
        start = corpus[number].words[:_SAMPLE_WORDS]
        lengths += [len(sequence.ids) for sequence, _ in task.word_sequences([start])]
        words += len(start)
    return lengths, max(words, 1)


def copy_files(paths: Iterable[Path | None], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for path in filter(None, paths):
        shutil.copyfile(path, folder / path.name)


def link_file(path: Path, target: Path) -> None:
    """For a file of ours, which must also stay where it is until the job has finished."""
    try:
        target.hardlink_to(path)
    except OSError:
        shutil.copyfile(path, target)
