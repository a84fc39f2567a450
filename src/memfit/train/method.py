"""What `train` asks of a method: a footprint, an estimate, a learner, and the model's files."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memfit.memory.footprint import Footprint, Parts
from memfit.memory.limits import is_in_memory
from memfit.memory.plan import Plan
from memfit.models.folder import ModelFolder
from memfit.models.model import Model
from memfit.predict.tasks.words import Embedding
from memfit.train.corpus import Corpus, Sentence
from memfit.train.data import Data
from memfit.train.distributed.process_group import ProcessGroup
from memfit.train.distributed.rank import Rank
from memfit.train.frozen.cache import existing_above
from memfit.train.learner import Learner
from memfit.train.options import Hyperparameters
from memfit.train.order import BatchOrder
from memfit.train.start import Start, open_start

TRAINING_PHASE = "training"
SAMPLE_ROWS, _SAMPLE_WORDS = 300, 512


@dataclass(frozen=True)
class Disk:
    model_bytes: int
    checkpoint_bytes: int  # the most that checkpoints and the best model take at once
    cache_bytes: int = 0  # that are still to be written
    cache_is_common: bool = False  # the ranks of one host then need only one
    scratch_bytes: int = 0  # of files that last no longer than the job, in the folder `scratch`
    scratch: Path | None = None


class Method(ABC):
    """Making one reads only settings. The calls come in the order in which they stand here."""

    name: str  # the model's
    folder: ModelFolder | None = None
    cache: Path | None = None
    known_labels: Sequence[str] = ()  # of a model that training goes on from
    is_multi_label = False  # that model
    rules: Collection[str] = ()  # as in `Model.rules`
    start: Start | None = None

    def __init__(self, job: Rank, hyper: Hyperparameters, group: ProcessGroup) -> None:
        self.job, self.hyper, self.group = job, hyper, group

    def _open_model(self, device: str) -> Model:
        self.start = start = open_start(self.job.options, device)
        self.known_labels, self.is_multi_label = start.labels, start.is_multi_label
        self.job.report.note(*filter(None, [start.note]))
        return start.model

    @abstractmethod
    def identity(self) -> object: ...

    def contents(self) -> object:
        """The identity, without what differs between two copies of the model."""
        identity: Any = self.identity()
        return {name: facts[:2] if isinstance(facts, list) else facts for name, facts in identity.items()}

    @abstractmethod
    def plan(self, data: Data, around: Footprint, output_folder: Path) -> tuple[Plan[Any], dict[str, Any]]:
        """`around` is what the job takes besides. Also gives the details for the receipt."""

    @abstractmethod
    def disk(self) -> Disk: ...

    def _files_in_memory(self, output_folder: Path, weight_files: Sequence[str] = ()) -> Parts:
        """What the job will write to memory-backed file systems, for its plan to hold."""
        disk, parts = self.disk(), {}
        if self.group.is_leader and is_in_memory(output_folder):
            name = f"the model and its checkpoints ({output_folder} is held in memory, as tmpfs)"
            parts[name] = disk.model_bytes + disk.checkpoint_bytes
        if self.cache and disk.cache_bytes and is_in_memory(existing_above(self.cache)):
            parts[f"the vectors (--cache-dir {self.cache} is held in memory, as tmpfs)"] = disk.cache_bytes
        if self.folder:
            parts |= self.folder.download_in_memory(weight_files)
        self.job.tmpfs_bytes = sum(parts.values())
        return parts

    def download_bytes(self) -> int | None:
        return None

    @abstractmethod
    def estimate(self, order: BatchOrder) -> dict[str, float]:
        """This rank's seconds: `preparing`, once; `training` for an epoch; and `scoring` for a unit.

        A method that writes in every step adds `step_bytes`. One whose files are large adds the seconds
        to write them: `best` for a best model, `checkpoint` for the whole state, and `finishing`.
        """

    @abstractmethod
    def open(self, order: BatchOrder, stack: ExitStack) -> Learner: ...

    @abstractmethod
    def export(self, weights: Path, folder: Path) -> None:
        """Make `folder` a model, with the trained `weights`."""


def sample_lengths(task: Embedding, corpus: Corpus[Sentence]) -> tuple[list[int], int]:
    """The model's inputs for some of the sentences, in tokens; and how many words those have."""
    lengths, words = [], 0
    for number in corpus.sample(SAMPLE_ROWS):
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
