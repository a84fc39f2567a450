"""The entities in each text, from a folder that `train --method frozen` wrote."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from memfit.errors import InputError, MemfitError
from memfit.memory.buffers import Scratch
from memfit.memory.sizes import MIB
from memfit.models import tagger
from memfit.models.model import Model
from memfit.models.weights import Floats, Weights
from memfit.predict.options import TaskOptions
from memfit.predict.tasks.ner import ENTITIES, Entities, Joiner, Ner, text_or_words
from memfit.predict.tasks.task import Reading
from memfit.predict.tasks.word_breaks import RUN_WORDS, word_runs
from memfit.predict.tasks.words import Pooling, WordTask
from memfit.predict.traits import ResultTraits
from memfit.runtime.tagger.decoder import (
    CONTEXT_WORDS,
    STRETCH_WORDS,
    Decoder,
    Standard,
    pass_words,
    stretches,
)
from memfit.runtime.tagger.network import Parameters, parameter_floats, scratch_floats
from memfit.runtime.tagger.packing import Places
from memfit.runtime.tagger.spelling import shorten
from memfit.tokenize.tags import iob2_names, parse_tags
from memfit.tokenize.tokenizer import TokenSequence

_WORD_BYTES = 256  # a word's spelling and its span, while it waits for its vector
# The matrix library's buffer, numpy's code as it is paged in, and a pass's small arrays.
NUMPY_BYTES = 8 * MIB
LABEL_BYTES = 640  # its name and its two tags


class Tagger(WordTask):
    flags, parameters, hub = Ner.flags, Ner.parameters, Ner.hub
    column = ENTITIES
    item_bytes = Ner.item_bytes
    sequence_bytes = 2048

    def __init__(self, model: Model, options: TaskOptions) -> None:
        super().__init__(model, options)
        assert model.tagger
        self._shape, self.tags = model.tagger.shape, parse_tags(iob2_names(model.tagger.labels))
        if self._shape.vector != model.spec.hidden:
            raise InputError(f"{model.name} was trained on a different encoder from the one in its folder")
        self.wanted = text_or_words(options)
        self.weight_files.append(tagger.WEIGHTS)
        model.folder.find(tagger.WEIGHTS)  # which makes it part of the model's identity
        self.vector_bytes = self.token_bytes = self.vector_bytes + _WORD_BYTES
        self.lock = threading.Lock()  # a loaded model may be used from many threads

    def result_traits(self) -> ResultTraits:
        return ResultTraits(tuple(tag.label or "" for tag in self.tags), records=0)

    @property
    def head_bytes(self) -> int:
        shape = self._shape
        floats = parameter_floats(shape) + scratch_floats(shape, pass_words(shape, False), False)
        waiting = 3 * (STRETCH_WORDS + self.max_length) * self.vector_bytes
        return 4 * floats + waiting + NUMPY_BYTES + shape.labels * LABEL_BYTES

    def head_flops(self, length: int) -> int:
        return 4 * length * parameter_floats(self._shape)  # the products are about half of its time

    def load_head(self, weights: Weights) -> None:
        shape, parameters = self._shape, Parameters(self._shape)
        with closing(Weights(self.model.folder.fetch_weights([tagger.WEIGHTS]))) as own:
            for name, values in parameters.named.items():
                own.require(name, values.shape)
                own.read_into(name, values)
            standard = Standard(
                *(own.read(f"standard.{part}", (shape.vector,)) for part in ("mean", "scale"))
            )
        words = pass_words(shape, False)
        self.decoder = Decoder(
            parameters, standard, Scratch.resident(scratch_floats(shape, words, False)), words
        )

    def begin(self, fields: Mapping[str, Any], max_items: int) -> Reading:
        return _Tagged(self, fields["text"] if "text" in fields else fields["tokens"], max_items)


def _given_runs(words: list[str]) -> Iterator[tuple[list[str], list[tuple[int, int]]]]:
    for start in range(0, len(words), RUN_WORDS):
        run = words[start : start + RUN_WORDS]
        yield run, [(at, at + 1) for at in range(start, start + len(run))]


class _Tagged:
    """Words wait here for their vectors, and then for a stretch to fill."""

    truncated = False

    def __init__(self, task: Tagger, source: str | list[str], max_items: int) -> None:
        self._task, self._source, self._joiner = task, source, Joiner(source, max_items)
        self._pooling, self._vectors = Pooling(), list[Floats]()
        self._words: list[str] = []
        self._spans: list[tuple[int, int]] = []
        self._own_from = self._unanswered = 0
        self._has_nan = False

    def sequences(self) -> Iterator[tuple[TokenSequence, Any]]:
        return self._task.word_sequences(self._runs())

    def _runs(self) -> Iterator[Sequence[str]]:
        source = self._source
        for words, spans in word_runs(source) if isinstance(source, str) else _given_runs(source):
            self._spans += spans
            self._words += map(shorten, words)
            yield words

    def absorb(self, note: Any, output: Any) -> None:
        vectors = self._pooling.whole_words(note, output)
        if self._vectors:
            vectors = np.concatenate((self._vectors.pop(), vectors))
        *full, rest = stretches(len(vectors))
        for start, end, kept in [*full, rest] if note.last else full:
            kept, self._own_from = slice(self._own_from, kept.stop), CONTEXT_WORDS
            receiver = partial(self._receive, self._spans[start:end][kept])
            with self._task.lock:
                self._unanswered += 1
                self._task.decoder.add(self._words[start:end], kept, receiver)[:] = vectors[start:end]
        done = len(vectors) if note.last else rest[0]
        del self._words[:done], self._spans[:done]
        if not note.last:
            self._vectors.append(vectors[done:].copy())

    def _receive(self, spans: list[tuple[int, int]], tags: Places, shares: Floats) -> None:
        self._unanswered -= 1
        self._has_nan |= bool(np.isnan(shares).any())
        for (start, end), tag, share in zip(spans, tags.tolist(), shares.tolist(), strict=True):
            self._joiner.add(self._task.tags[tag], share, start, end)

    def result(self) -> Entities:
        with self._task.lock:
            if self._unanswered:
                self._task.decoder.flush()
        if self._has_nan:  # its tags would pass for a text with few entities
            raise MemfitError("the model gave a score that is not a number: check its weights")
        return self._joiner.result()
