"""`--method frozen`: where the word vectors come from, and what the tagger over them costs."""

import json
import time
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from memfit.errors import InputError
from memfit.job.output.packaging import explain
from memfit.memory.allocator import trim
from memfit.memory.footprint import Footprint, Parts
from memfit.memory.limits import usable_cores
from memfit.memory.plan import Plan, make_plan
from memfit.models import tagger
from memfit.models.folder import TOKENIZER_FILES, WEIGHTS_INDEX
from memfit.models.settings import Settings
from memfit.models.tagger import TaggerShape, TaggerSpec
from memfit.models.vectors import LEXICON_BYTES, WINDOW_WORDS, Lexicon, describe_vectors
from memfit.models.vectors_text import VectorsText
from memfit.models.weights import Floats, Weights
from memfit.predict.footprint import PredictWays
from memfit.predict.pipeline import Pipeline
from memfit.runtime.choice import make_backend
from memfit.runtime.kernels import flops_a_second
from memfit.runtime.tagger.network import parameter_floats
from memfit.tables.identity import describe
from memfit.tables.rows import HELD_FACTOR, Row
from memfit.train.corpus import Corpus
from memfit.train.data import Data
from memfit.train.distributed.process_group import ProcessGroup
from memfit.train.distributed.rank import Rank
from memfit.train.frozen.cache import VectorCache, cache_root, entry_folder, filling
from memfit.train.frozen.earlier import EarlierTagger
from memfit.train.frozen.learner import MOST_THREADS, FrozenLearner, Vectors, frozen_parts
from memfit.train.learner import Learner
from memfit.train.method import (
    TRAINING_PHASE,
    Disk,
    Method,
    copy_files,
    embedding_task,
    link_file,
    sample_lengths,
)
from memfit.train.options import Hyperparameters
from memfit.train.order import BatchOrder

_COMMIT_SECONDS = 5.0
_TIMED_STEPS, _TIMED_SENTENCES = 12, 32
_TAGGING_SHARE = 0.35  # of the time that training takes for a word
_NUMBER_SECONDS = 1.5e-7  # to parse one of a vectors file's


class _Frozen(Method):
    cache: Path
    _width: int
    _max_length: int
    _earlier: TaggerSpec | None = None  # of a tagger that training goes on from

    def __init__(self, job: Rank, hyper: Hyperparameters, group: ProcessGroup) -> None:
        super().__init__(job, hyper, group)
        self.cache = cache_root(job.options.cache_dir)
        self._threads = 1  # the tagger's

    def _phases(self, data: Data, around: Footprint) -> dict[str, Parts]:
        shape = self._earlier.shape if self._earlier else TaggerShape(self._width, 0)
        self._data, self._shape = data, replace(shape, labels=len(data.labels))
        training = {**around.phases[TRAINING_PHASE], **frozen_parts(self._shape, self._threads)}
        return {**around.phases, TRAINING_PHASE: training}

    def _with_more_threads(self, plan: Plan[Any]) -> Plan[Any]:
        """The tagger takes them only where there is room, so the smallest budget does not depend on them."""
        threads, phases = min(self.job.options.thread_count, MOST_THREADS), plan.footprint.phases
        training = {**phases[TRAINING_PHASE], **frozen_parts(self._shape, threads)}
        wider = replace(plan.footprint, phases={**phases, TRAINING_PHASE: training})
        if wider.peak_bytes > max(self.job.budget.usable_bytes, plan.footprint.peak_bytes):
            return plan
        self._threads = threads
        return replace(plan, footprint=wider)

    def _disk(self, encoder_bytes: int, cache_bytes: int) -> Disk:
        head_bytes = 4 * parameter_floats(self._shape)
        return Disk(encoder_bytes + head_bytes, 10 * head_bytes, cache_bytes)

    def estimate(self, order: BatchOrder) -> dict[str, float]:
        """The tagger is timed on real batches. Its speed does not depend on the vectors."""
        corpus, rates = self._data.training, []
        ones = {corpus: lambda first, words, out: out.fill(1)}
        with closing(self._learner(ones)) as learner:
            for step, batch in enumerate(islice(order.batches(0), _TIMED_STEPS)):
                started = time.perf_counter()
                words = learner.gradient(batch[: _TIMED_SENTENCES * self.group.size], step)[1]
                learner.update(step, 0.0, len(batch), words)
                rates.append((time.perf_counter() - started) / words)
        trim()
        word_seconds = sorted(rates)[len(rates) // 2]
        training = word_seconds * corpus.whole.words * order.trained / order.sentences
        return {
            "preparing": self._preparing_seconds(),
            "training": training,
            "tagging": word_seconds * self.group.size * _TAGGING_SHARE,
        }

    def open(self, order: BatchOrder, stack: ExitStack) -> Learner:
        vectors = self._prepare(stack)
        trim()
        self.job.stopwatch.switch("load")
        if not (self._earlier and self.folder):
            return self._learner(vectors)
        files = self.folder.fetch_weights([tagger.WEIGHTS])
        return self._learner(vectors, EarlierTagger(self._earlier.shape, files))

    def _learner(
        self, vectors: Mapping[Corpus, Vectors], earlier: EarlierTagger | None = None
    ) -> FrozenLearner:
        corpus = self._data.training
        return FrozenLearner(self._shape, self.hyper, corpus, vectors, self._threads, self.group, earlier)

    def export(self, weights: Path, folder: Path) -> None:
        link_file(weights, folder / tagger.WEIGHTS)
        spec = TaggerSpec(self._shape, self._data.labels, self._max_length)
        (folder / tagger.SETTINGS).write_text(json.dumps(spec.as_json(), indent=1) + "\n")
        copy_files(self._encoder_files(), folder / tagger.ENCODER)
        if self.folder:  # the copy must be of the encoder that gave the vectors
            self.folder.check_unchanged()

    @contextmanager
    def _filling(self, folder: Path) -> Iterator[None]:
        try:
            with filling(folder, self.job.report.note):
                yield
        except OSError as error:
            raise explain(error, f"the cache in {self.cache}", resumable=True) from error

    @abstractmethod
    def _preparing_seconds(self) -> float: ...

    @abstractmethod
    def _prepare(self, stack: ExitStack) -> Mapping[Corpus, Vectors]: ...

    @abstractmethod
    def _encoder_files(self) -> list[Path | None]: ...


class OverEncoder(_Frozen):
    """Every sentence goes through the encoder once, into the cache; then the encoder's memory is given up."""

    def __init__(self, job: Rank, hyper: Hyperparameters, group: ProcessGroup) -> None:
        super().__init__(job, hyper, group)
        device = job.options.device
        self._task = task = embedding_task(job, device)
        self._backend = make_backend(
            task.model, task.backend_task, task.max_length, device, "float32", job.options.device_budget
        )
        self.name, self.folder = task.model.name, task.model.folder
        self._width, self._max_length = task.model.spec.hidden, task.max_length
        self._identity, self.rules = task.model.folder.identity(with_files=True), task.model.rules
        if earlier := task.model.tagger:
            if earlier.shape.vector != self._width:
                raise InputError(f"{self.name} was trained on another encoder than the one that it now holds")
            self._earlier, self.known_labels = earlier, earlier.labels
            task.weight_files.append(tagger.WEIGHTS)
            task.model.folder.find(tagger.WEIGHTS)  # which makes it part of the identity
            self._identity = task.model.folder.identity(with_files=True)
            job.report.note(f"going on from {self.name}, whose {len(earlier.labels):,} labels are kept")
        elif task.model.has_head("ForTokenClassification"):
            job.report.note(
                f"only the encoder of {self.name} is used; --method finetune goes on from its tagger"
            )

    def identity(self) -> object:
        return self._identity

    def plan(self, data: Data, around: Footprint, output_folder: Path) -> tuple[Plan[Any], dict[str, Any]]:
        phases, threads = self._phases(data, around), self.job.options.thread_count
        encoders = [[self._identity, self._max_length, *sorted(self.rules)]]
        if not self.rules:  # the first release computed the same vectors, and did not list the files
            encoders.append(
                [{key: value for key, value in self._identity.items() if key != "files"}, self._max_length]
            )
        self._caches = [
            VectorCache(self.cache, encoders, corpus, self._width) for corpus in data.corpora.values()
        ]
        held = {**around.held, **self._files_in_memory(output_folder, self._task.weight_files)}
        self._ways = PredictWays(self._task, self._backend, threads, data.row_bytes, held, phases)
        self._plan = self._with_more_threads(self._ways.plan(self.job.budget))
        details = self._backend.describe(self._plan.way.layout)
        details["summary"] = (
            f"frozen encoder: weights {details['weights']}, {details['batch_tokens']:,} tokens a batch, "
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
        lengths, words = sample_lengths(self._task, self._data.training)
        layout = self._plan.way.layout
        cores = self._backend.speed(layout) * min(1, usable_cores() / layout.threads)
        missing_words = self.disk().cache_bytes / (2 * self._width)
        return missing_words * sum(map(self._backend.flops, lengths)) / words / (cores * flops_a_second())

    def _prepare(self, stack: ExitStack) -> Mapping[Corpus, Vectors]:
        job, task, pipeline = self.job, self._task, None
        job.stopwatch.switch("load")
        task.model.folder.fetch_weights(task.weight_files, show_progress=job.report.on_terminal)
        with ExitStack() as loaded:
            for cache in self._caches:
                with self._filling(cache.folder):
                    if (done := cache.done()) < cache.corpus.sentences:
                        pipeline = pipeline or loaded.enter_context(
                            closing(Pipeline(self._ways, self._plan, job.meter))
                        )
                        self._fill(pipeline, cache, done)
                    elif done:
                        job.report.note(f"the vectors of {cache.corpus.name} are in the cache already")
                    stack.enter_context(closing(cache)).open()
        task.unload()
        return {cache.corpus: cache.read for cache in self._caches}

    def _fill(self, pipeline: Pipeline, cache: VectorCache, done: int) -> None:
        job, corpus = self.job, cache.corpus
        share = f"this rank's share of {corpus.name}" if self.group.size > 1 else corpus.name
        job.report.say(f"embedding {share} into {cache.folder}")
        rows, saved = _rows(corpus, done), time.monotonic()
        with (
            cache.appending(done) as (self._task.sink, commit),
            job.report.progress(corpus.sentences, done, job.meter, job.budget.limit_bytes) as gauge,
            closing(pipeline.run(rows, job.stopwatch)) as waves,
        ):
            for wave in waves:
                done += len(wave)
                job.tally["embedded_tokens"] += sum(finished.tokens for finished in wave)
                if done == corpus.sentences or time.monotonic() - saved >= _COMMIT_SECONDS:
                    commit(done)
                    saved = time.monotonic()
                gauge.show(done)
                self.group.check()

    def _encoder_files(self) -> list[Path | None]:
        model = self._task.model
        settings = map(model.find, (WEIGHTS_INDEX, *TOKENIZER_FILES))
        return [*settings, *model.folder.fetch_weights(model.weight_files)]


def _rows(corpus: Corpus, start: int) -> Iterator[Row]:
    for number in range(start, corpus.sentences):
        held_bytes = HELD_FACTOR * corpus.row_bytes_of(number)
        yield Row(corpus.name, number + 1, "row", {"tokens": corpus[number].words}, {}, held_bytes)


class OverVectors(_Frozen):
    """The text file is converted once, into the cache. Words are then looked up on disk as they come."""

    def __init__(self, job: Rank, hyper: Hyperparameters, group: ProcessGroup) -> None:
        super().__init__(job, hyper, group)
        for flag, usual in (("revision", None), ("max_length", None), ("device", "cpu")):
            if getattr(job.options, flag) != usual:
                raise InputError(f"--{flag.replace('_', '-')} does not apply to word vectors: leave it out")
        self._text = VectorsText(Path(job.options.model).expanduser())
        self.name, self._width, self._max_length = self._text.name, self._text.width, WINDOW_WORDS
        self._identity = describe(self._text.path, whole=True)
        self._entry = entry_folder(self.cache, "words", self._identity)

    def identity(self) -> object:
        return self._identity

    def plan(self, data: Data, around: Footprint, output_folder: Path) -> tuple[Plan[Any], dict[str, Any]]:
        phases = self._phases(data, around) | {"converting": {"file buffers": self._text.buffer_bytes}}
        self._rows = self._text.estimate_rows()
        held = {**around.held, "words looked up": LEXICON_BYTES, **self._files_in_memory(output_folder)}
        footprint = Footprint(held, phases)
        plan = self._with_more_threads(make_plan([footprint], lambda way: way, self.job.budget))
        return plan, {
            "threads": self._threads,
            "summary": f"word vectors of {self._width} numbers, looked up on disk",
        }

    def disk(self) -> Disk:
        size_bytes = self._text.disk_bytes(self._rows)
        return replace(self._disk(size_bytes, 0 if self._converted() else size_bytes), cache_is_common=True)

    def _converted(self) -> bool:
        try:
            self._lexicon().close()
        except (InputError, OSError):
            return False
        return True

    def _lexicon(self) -> Lexicon:
        spec = describe_vectors(Settings(self._entry / "config.json"))
        if spec is None:
            raise InputError(f"{self._entry} is damaged: delete it")
        return Lexicon(Weights([self._entry / "model.safetensors"]), spec)

    def _preparing_seconds(self) -> float:
        return 0 if self._converted() else self._rows * (self._width + 50) * _NUMBER_SECONDS

    def _prepare(self, stack: ExitStack) -> Mapping[Corpus, Vectors]:
        job = self.job
        job.stopwatch.switch("convert")
        with self._filling(self._entry):
            if not self._converted():
                job.report.say(f"converting {self.name} into {self._entry}")
                with job.report.progress(self._rows, 0, job.meter, job.budget.limit_bytes) as gauge:
                    self._text.convert(self._entry, gauge.show)
        lexicon, corpus = stack.enter_context(closing(self._lexicon())), self._data.training
        found = [lexicon.rows(corpus[number].words[:100]) > 0 for number in corpus.sample(500)]
        known, words = self.group.totals(sum(int(row.sum()) for row in found), sum(map(len, found)))
        job.report.note(f"{self.name} has vectors for about {known / words:.0%} of the training words")

        def read(first_word: int, words: list[str], out: Floats) -> None:
            lexicon.read(lexicon.rows(words), out)

        return dict.fromkeys(self._data.corpora.values(), read)

    def _encoder_files(self) -> list[Path | None]:
        return [self._entry / "config.json", self._entry / "model.safetensors"]
