"""Trains the tagger over word vectors that stay on disk."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from memfit.job.thread_pool import Call, ThreadPool
from memfit.memory.buffers import Scratch, allocate
from memfit.memory.footprint import Parts
from memfit.memory.sizes import MIB
from memfit.models.saving import save_floats
from memfit.models.tagger import TaggerShape
from memfit.models.weights import Floats, Weights
from memfit.predict.tasks.tagger import NUMPY_BYTES
from memfit.runtime.tagger.decoder import STRETCH_WORDS, Decoder, Standard, pass_words, stretches
from memfit.runtime.tagger.network import (
    Dropout,
    Parameters,
    Pass,
    in_turn,
    parameter_floats,
    scratch_floats,
)
from memfit.runtime.tagger.packing import Places
from memfit.runtime.tagger.spelling import shorten
from memfit.train.corpus import Corpus, Sentence
from memfit.train.distributed.process_group import ALONE, ProcessGroup
from memfit.train.frozen.adam import Adam
from memfit.train.frozen.cache import Vectors
from memfit.train.frozen.earlier import EarlierTagger
from memfit.train.learner import Found
from memfit.train.options import Hyperparameters

_Piece = tuple[list[str], Places]

MOST_THREADS = 2  # the products are cut in two
_STANDARD_SENTENCES = 2000
_STARTING, _DROPPING = 2, 3  # streams of random numbers; `order` has the ones before
_COUNTS, _DIGIT = 3, 4096  # the loss, and the words as two digits, which float32 sums exactly


def frozen_parts(shape: TaggerShape, threads: int) -> Parts:
    words = pass_words(shape, training=True)
    return {
        # The weights, their average, two moments, the gradient and one pass's part of it.
        "tagger and optimizer": 6 * 4 * parameter_floats(shape),
        "activations": 4 * scratch_floats(shape, words, training=True) + 3 * words * shape.vector,
        "runtime": NUMPY_BYTES + threads * 4 * MIB,
    }


class FrozenLearner:
    def __init__(
        self,
        shape: TaggerShape,
        hyper: Hyperparameters,
        corpus: Corpus[Sentence],
        vectors: Mapping[Corpus[Sentence], Vectors],
        threads: int,
        group: ProcessGroup = ALONE,
        earlier: EarlierTagger | None = None,
    ) -> None:
        self._group = group
        self._shape, self._hyper, self._corpus, self._vectors = shape, hyper, corpus, vectors
        self._thread_pool = ThreadPool(1) if threads > 1 else None
        self._weights, self._average = Parameters(shape), Parameters(shape)
        self._message = allocate(parameter_floats(shape) + _COUNTS)  # so that a step is one exchange
        self.gradients, self._part = Parameters(shape, self._message[:-_COUNTS]), Parameters(shape)
        self._adam = Adam(self._weights.flat, self._average.flat)
        self._room = pass_words(shape, training=True)
        self._scratch = Scratch.resident(scratch_floats(shape, self._room, training=True))
        if earlier:
            self._standard = earlier.load(self._weights, self._part.flat)
        else:
            self._standard = self._find_standard()
            self._start_weights()
        self._average.flat[:], self._part.flat[:] = self._weights.flat, 0

    def gradient(self, batch: Sequence[int], step: int) -> tuple[float, int]:
        loss, words = 0.0, 0
        self._group.expect(self._message)
        dropout = None
        if self._hyper.dropout:
            seed = self._group.own_seed(self._hyper.seed, _DROPPING, step)
            dropout = Dropout(self._hyper.dropout, np.random.default_rng(seed))
        for pieces, vectors in self._passes(batch):
            sentences, tags = zip(*pieces, strict=True)
            run = Pass(
                self._weights, sentences, self._standard.apply(vectors), self._scratch, dropout, self._share
            )
            loss += run.backward(np.concatenate(tags), self._part if words else self.gradients)
            if words:
                self.gradients.flat += self._part.flat
            words += len(vectors)
        if self._group.size == 1:
            return loss, words
        if not words:
            self.gradients.flat.fill(0)
        self._message[-_COUNTS:] = loss, *divmod(words, _DIGIT)
        self._group.all_reduce(self._message)
        loss, high, low = self._message[-_COUNTS:].tolist()
        return loss, int(high) * _DIGIT + int(low)

    def update(self, step: int, rate: float, rows: int, losses: int) -> None:
        self._adam.update(self.gradients.flat, 1 / rows, step, rate)

    def predict(self, corpus: Corpus[Sentence], numbers: Iterable[int], found: Found) -> None:
        def receive(sentence: Sentence, so_far: list[int], tags: Places, shares: Floats) -> None:
            so_far += tags.tolist()
            if len(so_far) == len(sentence.words):
                found(sentence, so_far)

        decoder = Decoder(self._average, self._standard, self._scratch, self._room, self._share)
        for sentence in map(corpus.__getitem__, numbers):
            receiver = partial(receive, sentence, [])
            for start, end, kept in stretches(len(sentence.words)):
                words = sentence.words[start:end]
                self._vectors[corpus](sentence.first_word + start, words, decoder.add(words, kept, receiver))
            if len(sentence.words) > STRETCH_WORDS:
                decoder.flush()  # or it would be held beside the next long one
            del sentence, receiver
        decoder.flush()

    def save(self, path: Path, whole_state: bool) -> None:
        save_floats(path, self._tensors(whole_state))

    def restore(self, path: Path, whole_state: bool) -> None:
        with closing(Weights([path])) as saved:
            for name, values in self._tensors(whole_state).items():
                saved.require(name, values.shape)
                saved.read_into(name, values)

    def follow_leader(self, whole_state: bool) -> None:
        for values in self._tensors(whole_state).values():
            self._group.broadcast(values)
        if not whole_state:
            self._weights.flat[:] = self._average.flat

    def close(self) -> None:
        if self._thread_pool:
            self._thread_pool.dismiss()

    def _tensors(self, whole_state: bool) -> dict[str, Floats]:
        model = {"standard.mean": self._standard.mean, "standard.scale": self._standard.scale}
        state = {"weights": self._weights.flat, "first": self._adam.first, "second": self._adam.second}
        return model | self._average.named | (state if whole_state else {})

    def _share(self, calls: Sequence[Call]) -> None:
        if self._thread_pool is None:
            in_turn(calls)
            return
        theirs = self._thread_pool.submit([partial(in_turn, calls[1::2])])
        try:
            in_turn(calls[::2])
        finally:
            theirs.wait()

    def _passes(self, batch: Iterable[int]) -> Iterator[tuple[list[_Piece], Floats]]:
        """This rank's sentences of a batch, in parts that fit the buffer. Their vectors lie at its start."""
        pieces: list[_Piece] = []
        self._scratch.reset()
        vectors, used = self._scratch.take(self._room, self._shape.vector), 0
        for sentence in map(self._corpus.__getitem__, self._corpus.own(batch)):
            for start, tags in _cuts(sentence):
                if used + len(tags) > self._room:
                    yield pieces, vectors[:used]
                    self._scratch.reset()
                    pieces, vectors, used = [], self._scratch.take(*vectors.shape), 0
                words = sentence.words[start : start + len(tags)]
                self._vectors[self._corpus](
                    sentence.first_word + start, words, vectors[used : used + len(words)]
                )
                pieces.append((list(map(shorten, words)), tags))
                used += len(words)
            del sentence
        if pieces:
            yield pieces, vectors[:used]

    def _find_standard(self) -> Standard:
        sums, count = np.zeros((2, self._shape.vector)), 0
        for _, vectors in self._passes(self._corpus.sample(_STANDARD_SENTENCES, of_whole=True)):
            sums[0] += vectors.sum(axis=0, dtype=np.float64)
            sums[1] += np.square(vectors, out=vectors).sum(axis=0, dtype=np.float64)
            count += len(vectors)
        self._group.all_reduce(sums)
        (count,) = self._group.totals(count)
        return Standard.of(sums, count)

    def _start_weights(self) -> None:
        chance, weights = np.random.default_rng((self._hyper.seed, _STARTING)), self._weights
        for name, values in weights.named.items():
            if not (name.endswith("bias") or name.startswith("crf.")):
                chance.standard_normal(dtype=np.float32, out=values)
                values *= 1 if name == "characters.table" else 0.5 / math.sqrt(values.shape[-2])
        hidden = self._shape.hidden
        weights["lstm.bias"][..., hidden : 2 * hidden] = 0.5  # the cells remember, at first
        weights["scores.bias"][0] = math.log(4 * self._shape.labels)  # most words are O, however many labels


def _cuts(sentence: Sentence) -> Iterator[tuple[int, Places]]:
    """A long sentence is learnt in pieces, cut between entities. Each one's start, and its tags."""
    start, count = 0, len(sentence.words)
    while start < count:
        tags = sentence.tags[start : start + STRETCH_WORDS + 1].astype(np.intp)
        if len(tags) > STRETCH_WORDS:
            between = np.flatnonzero((tags[1:] == 0) | (tags[1:] % 2 == 1))
            tags = tags[: between[-1] + 1 if len(between) else STRETCH_WORDS]
        tags[0] -= tags[0] > 0 and tags[0] % 2 == 0  # only an entity longer than a piece is cut
        yield start, tags
        start += len(tags)
