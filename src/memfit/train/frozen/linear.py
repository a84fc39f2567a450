"""Trains a linear classifier over texts' vectors that stay on disk.

The vectors are standardised. Each class starts out pointing at the mean of its texts, so a few examples
already give a usable model. What is saved is a running average of the weights.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from memfit.memory.buffers import allocate
from memfit.memory.footprint import Parts
from memfit.models.saving import save_floats
from memfit.models.weights import Floats, Weights
from memfit.predict.tasks.tagger import NUMPY_BYTES
from memfit.runtime.tagger.blas import one_blas_thread
from memfit.runtime.tagger.decoder import Standard
from memfit.train.corpus import Corpus, MarkedTexts
from memfit.train.distributed.process_group import ProcessGroup
from memfit.train.frozen.adam import Adam
from memfit.train.frozen.cache import Vectors
from memfit.train.learner import Found
from memfit.train.options import Hyperparameters

WEIGHT, BIAS = "linear.weight", "linear.bias"  # as a Dense module stores them

_ROWS_AT_ONCE = 64
_DROPPING = 3  # a stream of random numbers; `order` has others
_MEAN_LOGIT = 8.0  # at the start, of a class for a text that lies exactly in the direction of its mean
_NEW_LABEL_HANDICAP = 1.0  # in logits

_Pass = tuple[list[Any], Floats]  # some rows' classes, and their vectors


def linear_floats(classes: int, width: int) -> int:
    return classes * (width + 1)


def linear_parts(classes: int, width: int) -> Parts:
    return {
        # The weights, their average, two moments, the gradient and one pass's part of it.
        "classifier and optimizer": 6 * 4 * linear_floats(classes, width),
        "activations": 4 * _ROWS_AT_ONCE * 6 * (classes + width),
        "runtime": NUMPY_BYTES,
    }


class LinearLearner:
    """A class's row of weights ends with its bias, and a standardised vector with a 1."""

    def __init__(
        self,
        shape: tuple[int, int],
        multi_label: bool,
        hyper: Hyperparameters,
        corpus: Corpus[MarkedTexts],
        vectors: Mapping[Corpus[Any], Vectors],
        group: ProcessGroup,
    ) -> None:
        """`shape` is the number of classes, and the vectors' width."""
        self._multi_label, self._hyper, self._group = multi_label, hyper, group
        self._corpus, self._vectors, (classes, self._width) = corpus, vectors, shape
        self._weights, self._average, self._gradient, self._part = (
            allocate(linear_floats(*shape)).reshape(classes, -1) for _ in range(4)
        )
        self._adam = Adam(self._weights.reshape(-1), self._average.reshape(-1))
        self._standard = Standard(np.zeros(self._width, np.float32), np.ones(self._width, np.float32))

    @one_blas_thread()
    def start(self, trained: Callable[[], Iterable[int]], earlier: list[Path] | None) -> None:
        """From the rows that are trained on. Each class points at its mean, so few steps already do well."""
        sums, counts, rows = np.zeros((2, self._width)), np.zeros(len(self._weights)), 0
        for _, vectors in self._passes(trained()):
            sums += (
                vectors[:, :-1].sum(axis=0, dtype=np.float64),
                np.square(vectors[:, :-1], dtype=float).sum(0),
            )
            rows += len(vectors)
        self._group.all_reduce(sums)
        (rows,) = self._group.totals(rows)
        self._standard, weights = Standard.of(sums, rows), self._weights
        for classes, vectors in self._passes(trained()):
            for own, vector in zip(classes, vectors, strict=True):
                weights[own] += vector
                counts[own] += 1
        self._group.all_reduce(weights)
        self._group.all_reduce(counts)
        weights[:, -1] = 0
        lengths = np.sqrt(np.einsum("cw,cw->c", weights, weights))
        weights *= (_MEAN_LOGIT / math.sqrt(self._width) / np.maximum(lengths, 1e-6))[:, None]
        if self._multi_label:
            weights[:, -1] = np.log((counts + 0.5) / (rows - counts + 0.5))
        if earlier:
            self._go_on_from(earlier)
        self._average[:] = weights

    def _go_on_from(self, files: list[Path]) -> None:
        """A new class starts just below the old ones' mean, so no result changes until it is learnt."""
        weights, (mean, scale) = self._weights, (self._standard.mean, self._standard.scale)
        with closing(Weights(files)) as saved:
            stored = saved.stored(WEIGHT)
            count = stored.shape[0] if stored else 0
            saved.require(WEIGHT, (count, self._width))
            saved.read_into(WEIGHT, old := self._part.reshape(-1)[: count * self._width].reshape(count, -1))
            weights[:count, -1] = saved.read(BIAS, (count,)) + old @ mean
        np.divide(old, scale, out=weights[:count, :-1])
        if not self._multi_label:
            weights[count:] = weights[:count].mean(axis=0)
            weights[count:, -1] -= _NEW_LABEL_HANDICAP

    @one_blas_thread()
    def gradient(self, batch: Sequence[int], step: int) -> tuple[float, int]:
        loss, is_first, dropout = np.zeros(1), True, self._hyper.dropout
        chance = np.random.default_rng(self._group.own_seed(self._hyper.seed, _DROPPING, step))
        for classes, vectors in self._passes(batch):
            if dropout:
                kept = chance.random((len(vectors), self._width), np.float32) >= dropout
                vectors[:, :-1] *= kept * np.float32(1 / (1 - dropout))
            slopes = vectors @ self._weights.T
            loss += self._to_slopes(slopes, classes)
            np.matmul(slopes.T, vectors, out=self._gradient if is_first else self._part)
            if not is_first:
                self._gradient += self._part
            is_first = False
        if is_first:
            self._gradient.fill(0)
        self._group.all_reduce(self._gradient)
        self._group.all_reduce(loss)
        return float(loss[0]), len(batch)

    def _to_slopes(self, logits: Floats, classes: list[Any]) -> float:
        """Overwrites the logits with the slopes of the summed loss, and gives that loss."""
        right = np.repeat(np.arange(len(classes)), list(map(len, classes))), np.concatenate(classes)
        if self._multi_label:
            totals = np.logaddexp(np.float32(0), logits)
        else:
            logits -= logits.max(axis=1, keepdims=True)
            totals = np.log(np.exp(logits).sum(axis=1, keepdims=True))
        loss = float(totals.sum(dtype=float) - logits[right].sum(dtype=float))
        logits -= totals
        np.exp(np.maximum(logits, -30, out=logits), out=logits)  # a product of subnormal floats is slow
        logits[right] -= 1
        return loss / (logits.shape[1] if self._multi_label else 1)

    def update(self, step: int, rate: float, rows: int, losses: int) -> None:
        self._adam.update(self._gradient.reshape(-1), 1 / rows, step, rate)

    @one_blas_thread()
    def predict(self, corpus: Corpus[MarkedTexts], numbers: Iterable[int], found: Found) -> None:
        numbers = iter(numbers)
        while some := list(islice(numbers, _ROWS_AT_ONCE)):
            for number, logits in zip(some, self._read(corpus, some) @ self._average.T, strict=True):
                chosen = np.flatnonzero(logits > 0).tolist() if self._multi_label else [int(logits.argmax())]
                found(corpus[number], chosen)

    @one_blas_thread()
    def save(self, path: Path, whole_state: bool) -> None:
        """The model is a Dense module's weights, over the vectors as the encoder gives them."""
        if whole_state:
            save_floats(path, self._state())
            return
        weight = self._part.reshape(-1)[: len(self._part) * self._width].reshape(-1, self._width)
        np.multiply(self._average[:, :-1], self._standard.scale, out=weight)
        save_floats(path, {WEIGHT: weight, BIAS: self._average[:, -1] - weight @ self._standard.mean})

    @one_blas_thread()
    def restore(self, path: Path, whole_state: bool) -> None:
        if not whole_state:
            self._go_on_from([path])
            self._average[:] = self._weights
            return
        with closing(Weights([path])) as saved:
            for name, values in self._state().items():
                saved.require(name, values.shape)
                saved.read_into(name, values)

    def follow_leader(self, whole_state: bool) -> None:
        for values in self._state().values():
            self._group.broadcast(values)

    def close(self) -> None:
        pass

    def _state(self) -> dict[str, Floats]:
        standard = {"standard.mean": self._standard.mean, "standard.scale": self._standard.scale}
        moments = {"first": self._adam.first, "second": self._adam.second}
        return {**standard, "weights": self._weights, "average": self._average, **moments}

    def _passes(self, rows: Iterable[int]) -> Iterator[_Pass]:
        """Of those of these rows that this rank has."""
        corpus, own = self._corpus, self._corpus.own(rows)
        while some := list(islice(own, _ROWS_AT_ONCE)):
            yield [corpus[number].marks[:, 0] for number in some], self._read(corpus, some)

    def _read(self, corpus: Corpus[Any], numbers: list[int]) -> Floats:
        vectors = np.ones((len(numbers), self._width + 1), np.float32)
        for row, number in enumerate(numbers):
            self._vectors[corpus](number, [], vectors[row : row + 1, :-1])
        self._standard.apply(vectors[:, :-1])
        return vectors
