"""Epochs, validation, the best model, early stopping and checkpoints, for every task and method."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from memfit.errors import InputError
from memfit.memory.meter import process_bytes
from memfit.memory.receipt import Stopwatch
from memfit.train.corpus import Corpus
from memfit.train.distributed.process_group import ProcessGroup
from memfit.train.goals.goal import Goal
from memfit.train.learner import Learner
from memfit.train.options import Hyperparameters
from memfit.train.order import BatchOrder
from memfit.train.output import ModelOutput

# Between two checkpoints: at least so long, and so many times what the last one took to write.
_CHECKPOINT_SECONDS, _CHECKPOINT_SPACING = 5.0, 30


def checkpoint_spacing(writing_seconds: float) -> float:
    return max(_CHECKPOINT_SECONDS, _CHECKPOINT_SPACING * writing_seconds)


@dataclass
class TrainingProgress:
    """As a checkpoint stores it. `words` counts whatever each has a loss."""

    step: int = 0  # over all epochs
    epochs: int = 0  # that are finished, and validated
    all_words: int = 0
    loss: float = 0.0  # these three are sums over the epoch so far
    words: int = 0
    seconds: float = 0.0
    best_epoch: int = 0
    best_f1: float = -1.0
    stale_epochs: int = 0
    saved_step: int = 0  # of the checkpoint; 0 if there is none

    @property
    def checkpoint(self) -> str:
        return f"step-{self.saved_step}.safetensors"

    @property
    def best(self) -> str:
        return f"epoch-{self.best_epoch}.safetensors"


@dataclass
class Loop:
    """Every rank runs it, and keeps the same progress. Only the leader uses the output."""

    goal: Goal
    hyper: Hyperparameters
    order: BatchOrder
    corpus: Corpus[Any]
    validation: Corpus[Any] | None  # unless the order holds some rows out
    learner: Learner
    output: ModelOutput
    stopwatch: Stopwatch
    progress: TrainingProgress
    group: ProcessGroup

    def __post_init__(self) -> None:
        self._due = time.monotonic() + _CHECKPOINT_SECONDS

    @property
    def rows_done(self) -> int:
        epochs, steps = divmod(self.progress.step, self.order.steps)
        return epochs * self.order.trained + steps * self.order.batch_size

    @property
    def best_path(self) -> Path:
        return self.output.work / self.progress.best

    @property
    def stopped_early(self) -> bool:
        patience = self.hyper.patience
        return bool(
            patience and self.progress.stale_epochs >= patience and self.progress.epochs < self.hyper.epochs
        )

    def run(self, show: Callable[[int], None]) -> Iterator[dict[str, Any]]:
        """Yields each epoch's record. At the end the learner holds the model that is kept."""
        progress = self.progress
        if self.group.is_leader:
            with self.output.writing():
                self.output.work.mkdir(exist_ok=True)
        if progress.saved_step:
            self._restore(self.output.work / progress.checkpoint, whole_state=True)
        else:
            self.learner.follow_leader(whole_state=False)
        while progress.epochs < self.hyper.epochs and not self.stopped_early:
            rate = self.hyper.learning_rate / (1 + self.hyper.decay * progress.epochs)
            for batch in self.order.batches(
                progress.epochs, progress.step - progress.epochs * self.order.steps
            ):
                self._step(batch, rate)
                show(self.rows_done)
                if time.monotonic() >= self._due:
                    self._checkpoint()
            yield self._end_epoch(rate)
        self._restore(self.best_path, whole_state=False)

    def score(self, corpus: Corpus[Any], numbers: Iterable[int] | None = None) -> dict[str, Any]:
        """Of some of the whole's rows, or of all."""
        tally = self.goal.tally(corpus)

        def count(record: object, found: object) -> None:
            tally.add(record, found)
            self.group.check()

        self.stopwatch.switch("score")
        self.learner.predict(corpus, range(corpus.rows) if numbers is None else corpus.own(numbers), count)
        return tally.total()

    def _restore(self, path: Path, whole_state: bool) -> None:
        if self.group.is_leader:
            self.learner.restore(path, whole_state)
        self.learner.follow_leader(whole_state)

    def _step(self, batch: list[int], rate: float) -> None:
        self.stopwatch.switch("train")
        progress, started = self.progress, time.monotonic()
        with np.errstate(all="ignore"):  # the loss tells of it, below
            loss, words = self.learner.gradient(batch, progress.step)
        if not math.isfinite(loss):
            raise InputError(
                f"the loss became {loss} in epoch {progress.epochs + 1}: give a lower --learning-rate "
                f"than {self.hyper.learning_rate:g}, with --overwrite"
            )
        self.learner.update(progress.step, rate, len(batch), words)
        progress.step, progress.all_words = progress.step + 1, progress.all_words + words
        progress.loss, progress.words = progress.loss + loss, progress.words + words
        progress.seconds += time.monotonic() - started

    def _end_epoch(self, rate: float) -> dict[str, Any]:
        progress = self.progress
        record: dict[str, Any] = {
            "epoch": progress.epochs + 1,
            "loss": progress.loss / max(progress.words, 1),
            "learning_rate": rate,
            self.goal.losses: progress.words,
            "seconds": round(progress.seconds, 3),
            "resident_bytes": process_bytes(),
        }
        if self.validation:
            record["validation"] = self.score(self.validation)
        elif self.order.held_out:
            record["validation"] = self.score(self.corpus, self.order.validation())
        f1 = record["validation"]["f1"] if "validation" in record else 0.0
        progress.epochs, progress.loss, progress.words, progress.seconds = record["epoch"], 0.0, 0, 0.0
        # A model that has found nothing yet has not stopped improving.
        progress.stale_epochs = (
            0 if f1 > progress.best_f1 or not progress.best_f1 else progress.stale_epochs + 1
        )
        self.stopwatch.switch("checkpoint")
        if f1 >= progress.best_f1:
            progress.best_epoch, progress.best_f1 = progress.epochs, f1
        if self.group.is_leader:
            if progress.best_epoch == progress.epochs:
                with self.output.writing():
                    self.learner.save(self.best_path, whole_state=False)
            self.output.log(record)
        self._checkpoint()
        return record

    def _checkpoint(self) -> None:
        if not self.group.is_leader:
            return
        self.stopwatch.switch("checkpoint")
        progress, started = self.progress, time.monotonic()
        progress.saved_step = 0  # once training is over, only the best model is needed
        if self.output.resumes and progress.epochs < self.hyper.epochs and not self.stopped_early:
            progress.saved_step = progress.step
            with self.output.writing():
                self.learner.save(self.output.work / progress.checkpoint, whole_state=True)
        self.output.commit(self.rows_done, asdict(progress), (progress.checkpoint, progress.best))
        ended = time.monotonic()
        self._due = ended + checkpoint_spacing(ended - started)
