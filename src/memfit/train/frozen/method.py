"""`--method frozen`: a small network is trained over vectors that are computed once."""

import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from memfit.job.output.packaging import explain
from memfit.memory.allocator import trim
from memfit.memory.footprint import Footprint, Parts
from memfit.memory.limits import usable_cores
from memfit.memory.plan import Plan
from memfit.models.folder import TOKENIZER_FILES, WEIGHTS_INDEX
from memfit.models.weights import Floats
from memfit.predict.footprint import PredictWays
from memfit.predict.pipeline import Pipeline, RowResult
from memfit.predict.tasks.task import Task
from memfit.runtime.choice import make_backend
from memfit.runtime.kernels import flops_a_second
from memfit.tables.rows import HELD_FACTOR, Row
from memfit.train.corpus import Corpus
from memfit.train.data import Data
from memfit.train.distributed.process_group import ProcessGroup
from memfit.train.distributed.rank import Rank
from memfit.train.frozen.cache import VectorCache, Vectors, cache_root, filling
from memfit.train.frozen.learner import MOST_THREADS
from memfit.train.learner import Learner
from memfit.train.method import (
    TRAINING_PHASE,
    Disk,
    Method,
)
from memfit.train.options import Hyperparameters
from memfit.train.order import BatchOrder

_COMMIT_SECONDS = 5.0
_TIMED_STEPS, _TIMED_ROWS = 12, 32
_SCORING_SHARE = 0.35  # of the time that training takes for a unit


class Frozen(Method):
    cache: Path
    _width: int
    _max_length: int

    def __init__(self, job: Rank, hyper: Hyperparameters, group: ProcessGroup) -> None:
        super().__init__(job, hyper, group)
        self.cache = cache_root(job.options.cache_dir)
        self._threads = 1  # the head's

    def _phases(self, data: Data, around: Footprint) -> dict[str, Parts]:
        self._data = data
        return {**around.phases, TRAINING_PHASE: {**around.phases[TRAINING_PHASE], **self._head_parts(1)}}

    def _with_more_threads(self, plan: Plan[Any]) -> Plan[Any]:
        """The head takes them only where there is room, so the smallest budget does not depend on them."""
        threads, phases = min(self.job.options.thread_count, MOST_THREADS), plan.footprint.phases
        training = {**phases[TRAINING_PHASE], **self._head_parts(threads)}
        wider = replace(plan.footprint, phases={**phases, TRAINING_PHASE: training})
        if wider.peak_bytes > max(self.job.budget.usable_bytes, plan.footprint.peak_bytes):
            return plan
        self._threads = threads
        return replace(plan, footprint=wider)

    def _disk(self, encoder_bytes: int, cache_bytes: int) -> Disk:
        head_bytes = 4 * self._head_floats()
        return Disk(encoder_bytes + head_bytes, 10 * head_bytes, cache_bytes)

    def estimate(self, order: BatchOrder) -> dict[str, float]:
        """The head is timed on real batches. Its speed does not depend on the vectors."""
        corpus, rates = self._data.training, []
        with closing(
            self._learner({corpus: lambda first, words, out: out.fill(1)}, is_trial=True)
        ) as learner:
            for step, batch in enumerate(islice(order.batches(0), _TIMED_STEPS)):
                started = time.perf_counter()
                units = learner.gradient(batch[: _TIMED_ROWS * self.group.size], step)[1]
                learner.update(step, 0.0, len(batch), units)
                rates.append((time.perf_counter() - started) / units)
        trim()
        unit_seconds = sorted(rates)[len(rates) // 2]
        return {
            "preparing": self._preparing_seconds(),
            "training": unit_seconds * corpus.whole.units * order.trained / order.rows,
            "scoring": unit_seconds * self.group.size * _SCORING_SHARE,
        }

    def open(self, order: BatchOrder, stack: ExitStack) -> Learner:
        self._order, vectors = order, self._prepare(stack)
        trim()
        self.job.stopwatch.switch("load")
        return self._learner(vectors, is_trial=False)

    @contextmanager
    def _filling(self, folder: Path) -> Iterator[None]:
        try:
            with filling(folder, self.job.report.note):
                yield
        except OSError as error:
            raise explain(error, f"the cache in {self.cache}", resumable=True) from error

    @abstractmethod
    def _head_floats(self) -> int: ...

    @abstractmethod
    def _head_parts(self, threads: int) -> Parts: ...

    @abstractmethod
    def _learner(self, vectors: Mapping[Corpus[Any], Vectors], is_trial: bool) -> Learner:
        """For a trial, no weights have been downloaded."""

    @abstractmethod
    def _preparing_seconds(self) -> float: ...

    @abstractmethod
    def _prepare(self, stack: ExitStack) -> Mapping[Corpus[Any], Vectors]: ...


class Encoded(Frozen):
    """Every row goes through the encoder once, into the cache; then the encoder's memory is given up."""

    _task: Task

    def _take(self, task: Task, width: int) -> None:
        """Once the task has asked for every file that the model's identity should cover."""
        options, model = self.job.options, task.model
        self._task, self._width, self._max_length = task, width, task.max_length
        self._backend = make_backend(
            model, task.backend_task, task.max_length, options.device, "float32", options.device_budget
        )
        self.name, self.folder = model.name, model.folder
        self._identity, self.rules = model.folder.identity(with_files=True), model.rules

    def identity(self) -> object:
        return self._identity

    def plan(self, data: Data, around: Footprint, output_folder: Path) -> tuple[Plan[Any], dict[str, Any]]:
        phases, threads, names = (
            self._phases(data, around),
            self.job.options.thread_count,
            self._cache_names(),
        )
        self._caches = [
            VectorCache(self.cache, names, corpus, self._width) for corpus in data.corpora.values()
        ]
        held = {**around.held, **self._files_in_memory(output_folder, self._task.weight_files)}
        self._ways = PredictWays(self._task, self._backend, threads, data.row_bytes, held, phases)
        self._plan = self._with_more_threads(self._ways.plan(self.job.budget))
        details = self._backend.describe(self._plan.way.layout)
        details["summary"] = (
            f"frozen encoder: weights {details['weights']}, {details['batch_tokens']:,} tokens per batch, "
            f"{details['threads']} thread{'s' * (details['threads'] > 1)}"
        )
        return self._plan, details

    def disk(self) -> Disk:
        here = self._task.model.folder.local_weights(self._task.weight_files)
        encoder_bytes = sum(path.stat().st_size for path in here) or self.download_bytes() or 0
        return self._disk(
            encoder_bytes, sum({cache.folder: cache.missing_bytes() for cache in self._caches}.values())
        )

    def download_bytes(self) -> int | None:
        return self._task.model.folder.download_bytes(self._task.weight_files)

    def _preparing_seconds(self) -> float:
        self._task.load_tokenizer()
        lengths, units = self._sample_lengths()
        layout = self._plan.way.layout
        cores = self._backend.speed(layout) * min(1, usable_cores() / layout.threads)
        missing_units = self.disk().cache_bytes / (2 * self._width)
        return missing_units * sum(map(self._backend.flops, lengths)) / units / (cores * flops_a_second())

    def _prepare(self, stack: ExitStack) -> Mapping[Corpus[Any], Vectors]:
        job, task, pipeline = self.job, self._task, None
        job.stopwatch.switch("load")
        task.model.folder.fetch_weights(task.weight_files, show_progress=job.report.on_terminal)
        with ExitStack() as loaded:
            for cache in self._caches:
                with self._filling(cache.folder):
                    if (done := cache.done()) < cache.corpus.rows:
                        pipeline = pipeline or loaded.enter_context(
                            closing(Pipeline(self._ways, self._plan, job.meter))
                        )
                        self._fill(pipeline, cache, done)
                    elif done:
                        job.report.note(f"the vectors of {cache.corpus.name} are in the cache already")
                    stack.enter_context(closing(cache)).open()
        self._unload()
        return {cache.corpus: cache.read for cache in self._caches}

    def _fill(self, pipeline: Pipeline, cache: VectorCache, done: int) -> None:
        job, corpus = self.job, cache.corpus
        share = f"this rank's share of {corpus.name}" if self.group.size > 1 else corpus.name
        job.report.say(f"embedding {share} into {cache.folder}")
        rows, saved = self._rows(corpus, done), time.monotonic()
        with (
            cache.appending(done) as (write, commit),
            job.report.progress(corpus.rows, done, job.meter, job.budget.limit_bytes) as gauge,
            closing(pipeline.run(rows, job.stopwatch)) as waves,
        ):
            for wave in self._written(waves, write):
                done += len(wave)
                job.tally["embedded_tokens"] += sum(finished.tokens for finished in wave)
                if done == corpus.rows or time.monotonic() - saved >= _COMMIT_SECONDS:
                    commit(done)
                    saved = time.monotonic()
                gauge.show(done)
                self.group.check()

    def _rows(self, corpus: Corpus[Any], start: int) -> Iterator[Row]:
        for number in range(start, corpus.rows):
            held_bytes = HELD_FACTOR * corpus.row_bytes_of(number)
            yield Row(corpus.name, number + 1, "row", self._fields(corpus[number]), {}, held_bytes)

    def _encoder_files(self) -> list[Path | None]:
        model = self._task.model
        settings = map(model.find, (WEIGHTS_INDEX, *TOKENIZER_FILES))
        return [*settings, *model.folder.fetch_weights(model.weight_files)]

    @abstractmethod
    def _unload(self) -> None:
        """Let go of what the task has loaded."""

    @abstractmethod
    def _cache_names(self) -> list[object]: ...

    @abstractmethod
    def _sample_lengths(self) -> tuple[list[int], int]:
        """The model's inputs for some of the rows, in tokens; and how many units those have."""

    @abstractmethod
    def _fields(self, record: Any) -> dict[str, Any]: ...

    @abstractmethod
    def _written(
        self, waves: Iterator[list[RowResult]], write: Callable[[Floats], None]
    ) -> Iterator[list[RowResult]]:
        """Each wave, once its vectors have been given to `write`."""
