"""A frozen tagger: where its word vectors come from, and what it costs."""

import json
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from memfit.errors import InputError
from memfit.memory.footprint import Footprint, Parts
from memfit.memory.plan import Plan, make_plan
from memfit.models import tagger
from memfit.models.settings import Settings
from memfit.models.tagger import TaggerShape, TaggerSpec
from memfit.models.vectors import LEXICON_BYTES, WINDOW_WORDS, Lexicon, describe_vectors
from memfit.models.vectors_text import VectorsText
from memfit.models.weights import Floats, Weights
from memfit.predict.options import TaskOptions
from memfit.predict.pipeline import RowResult
from memfit.predict.tasks.words import Embedding
from memfit.runtime.tagger.network import parameter_floats
from memfit.tables.identity import describe
from memfit.train.corpus import Corpus, Sentence
from memfit.train.data import Data
from memfit.train.distributed.process_group import ProcessGroup
from memfit.train.distributed.rank import Rank
from memfit.train.frozen.cache import Vectors, entry_folder
from memfit.train.frozen.earlier import EarlierTagger
from memfit.train.frozen.learner import FrozenLearner, frozen_parts
from memfit.train.frozen.method import Encoded, Frozen
from memfit.train.learner import Learner
from memfit.train.method import (
    Disk,
    copy_files,
    link_file,
    sample_lengths,
)
from memfit.train.options import Hyperparameters

_NUMBER_SECONDS = 1.5e-7  # to parse one of a vectors file's


class _Tagging(Frozen):
    _earlier: TaggerSpec | None = None  # of a tagger that training goes on from

    @property
    def _shape(self) -> TaggerShape:
        shape = self._earlier.shape if self._earlier else TaggerShape(self._width, 0)
        return replace(shape, labels=len(self._data.labels))

    def _head_floats(self) -> int:
        return parameter_floats(self._shape)

    def _head_parts(self, threads: int) -> Parts:
        return frozen_parts(self._shape, threads)

    def _learner(self, vectors: Mapping[Corpus[Any], Vectors], is_trial: bool) -> Learner:
        corpus, earlier = self._data.training, None
        if self._earlier and self.folder and not is_trial:
            earlier = EarlierTagger(self._earlier.shape, self.folder.fetch_weights([tagger.WEIGHTS]))
        return FrozenLearner(self._shape, self.hyper, corpus, vectors, self._threads, self.group, earlier)

    def export(self, weights: Path, folder: Path) -> None:
        link_file(weights, folder / tagger.WEIGHTS)
        spec = TaggerSpec(self._shape, self._data.labels, self._max_length)
        (folder / tagger.SETTINGS).write_text(json.dumps(spec.as_json(), indent=1) + "\n")
        copy_files(self._encoder_files(), folder / tagger.ENCODER)
        if self.folder:  # the copy must be of the encoder that gave the vectors
            self.folder.check_unchanged()

    @abstractmethod
    def _encoder_files(self) -> list[Path | None]: ...


class OverEncoder(Encoded, _Tagging):
    _task: Embedding

    def __init__(self, job: Rank, hyper: Hyperparameters, group: ProcessGroup) -> None:
        super().__init__(job, hyper, group)
        model = self._open_model(job.options.device)
        task = Embedding(model, TaskOptions(max_length=job.options.max_length))
        if earlier := model.tagger:
            if earlier.shape.vector != model.spec.hidden:
                raise InputError(
                    f"{model.name} was trained on a different encoder from the one in its folder"
                )
            self._earlier, self.known_labels = earlier, earlier.labels
            task.weight_files.append(tagger.WEIGHTS)
            model.folder.find(tagger.WEIGHTS)  # which makes it part of the identity
            job.report.note(f"continuing from {model.name}, whose {len(earlier.labels):,} labels are kept")
        elif model.has_head("ForTokenClassification") and not self.known_labels:
            job.report.note(
                f"only the encoder of {model.name} is used; --method finetune continues from its tagger"
            )
        self._take(task, model.spec.hidden)

    def _unload(self) -> None:
        self._task.unload()

    def _cache_names(self) -> list[object]:
        names: list[object] = [[self._identity, self._max_length, *sorted(self.rules)]]
        if not self.rules:  # the first release computed the same vectors, and did not list the files
            names.append(
                [{key: value for key, value in self._identity.items() if key != "files"}, self._max_length]
            )
        return names

    def _sample_lengths(self) -> tuple[list[int], int]:
        return sample_lengths(self._task, self._data.training)

    def _fields(self, record: Sentence) -> dict[str, Any]:
        return {"tokens": record.words}

    def _written(
        self, waves: Iterator[list[RowResult]], write: Callable[[Floats], None]
    ) -> Iterator[list[RowResult]]:
        self._task.sink = write
        return waves


class OverVectors(_Tagging):
    """The text file is converted once, into the cache. Words are then looked up on disk as they come."""

    def __init__(self, job: Rank, hyper: Hyperparameters, group: ProcessGroup) -> None:
        super().__init__(job, hyper, group)
        for flag, usual in (("revision", None), ("subfolder", None), ("max_length", None), ("device", "cpu")):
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

    def _prepare(self, stack: ExitStack) -> Mapping[Corpus[Any], Vectors]:
        job = self.job
        job.stopwatch.switch("convert")
        with self._filling(self._entry):
            if not self._converted():
                job.report.say(f"converting {self.name} into {self._entry}")
                with job.report.progress(self._rows, 0, job.meter, job.budget.limit_bytes) as gauge:
                    gauge.rows = "words"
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
