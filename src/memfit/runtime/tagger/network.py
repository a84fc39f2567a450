"""The tagger's layers, from word vectors to tags and from tags to gradients.

    vector, standardised -> dense, ReLU --+
    characters -> convolution; casing ----+-> BiLSTM -> a score for each label, and for O, B and I -> CRF

A tag's score is its label's plus its place's, so B-k and I-k learn from each other's examples.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from memfit.job.thread_pool import Call
from memfit.memory.buffers import Scratch, aligned, allocate
from memfit.models.tagger import TaggerShape
from memfit.models.weights import Floats
from memfit.runtime.kernels import recurrence_floats
from memfit.runtime.tagger import crf
from memfit.runtime.tagger.blas import one_blas_thread
from memfit.runtime.tagger.lstm import Recurrence, Share
from memfit.runtime.tagger.packing import Packing, Places
from memfit.runtime.tagger.spelling import (
    CASINGS,
    CHARACTER_ROWS,
    MOST_CHARACTERS,
    WINDOW,
    CharacterFeatures,
    shorten,
)

_PLACES = 3  # O, B and I
_VECTOR_SHARE, _JOINED_SHARE = 0.4, 0.6  # of the rate of dropout


def in_turn(calls: Iterable[Call]) -> None:
    for call in calls:
        call()


def tensor_shapes(shape: TaggerShape) -> dict[str, tuple[int, ...]]:
    return {
        "vectors.weight": (shape.vector, shape.projection),
        "vectors.bias": (shape.projection,),
        "characters.table": (CHARACTER_ROWS, shape.character),
        "characters.filters": (WINDOW * shape.character, shape.filters),
        "lstm.input": (2, shape.projection + shape.filters + CASINGS, 4 * shape.hidden),
        "lstm.state": (2, shape.hidden, 4 * shape.hidden),
        "lstm.bias": (2, 1, 4 * shape.hidden),
        "scores.weight": (2 * shape.hidden, _PLACES + shape.labels),
        "scores.bias": (_PLACES + shape.labels,),
        "crf.going_on": (2, shape.labels),
        "crf.touching": (1,),
    }


def parameter_floats(shape: TaggerShape) -> int:
    return sum(aligned(math.prod(size)) for size in tensor_shapes(shape).values())


def scratch_floats(shape: TaggerShape, words: int, training: bool) -> int:
    """For a pass over so many words, however they divide into sentences."""
    joined = shape.projection + shape.filters + CASINGS
    spelling = MOST_CHARACTERS * (WINDOW * shape.character + (1 + training) * shape.filters)
    word = 2 * shape.vector + shape.projection + spelling + 3 * joined + 14 * shape.hidden + 15 * shape.labels
    word += 2 * shape.filters + 32
    if training:
        word += shape.vector + 5 * joined + 8 * shape.hidden
    return words * word + 1024 + 2 * shape.labels + 2 * recurrence_floats(shape.hidden)


class Parameters:
    """Named views of one flat array, which an optimizer or an all-reduce can take whole."""

    def __init__(self, shape: TaggerShape, flat: Floats | None = None) -> None:
        self.flat = rest = allocate(parameter_floats(shape)) if flat is None else flat
        self.named: dict[str, Floats] = {}
        for name, size in tensor_shapes(shape).items():
            self.named[name] = rest[: math.prod(size)].reshape(size)
            rest = rest[aligned(math.prod(size)) :]

    def __getitem__(self, name: str) -> Floats:
        return self.named[name]


@dataclass(frozen=True)
class Dropout:
    rate: float
    chance: np.random.Generator

    def apply(self, values: Floats, scratch: Scratch, share: float = 1.0) -> Floats:
        """In place. Gives what `values` were multiplied by."""
        dropped = round(256 * self.rate * share)
        noise = self.chance.bit_generator.random_raw(values.size // 8 + 1).view(np.uint8)[: values.size]
        mask: Floats = np.greater_equal(noise.reshape(values.shape), dropped, out=scratch.take(*values.shape))
        mask *= 256 / (256 - dropped)
        values *= mask
        return mask


class Pass:
    """The scores of some sentences. `vectors` are standardised, and in the order of `sentences`."""

    @one_blas_thread()
    def __init__(
        self,
        weights: Parameters,
        sentences: Sequence[Sequence[str]],
        vectors: Floats,
        scratch: Scratch,
        dropout: Dropout | None = None,
        share: Share = in_turn,
    ) -> None:
        self._weights, self._scratch, self._share = weights, scratch, share
        self.packing = packing = Packing([len(sentence) for sentence in sentences])
        take, count = scratch.take, packing.words
        self._vectors = scratch.gather(vectors, packing.order)
        if dropout:
            dropout.apply(self._vectors, scratch, _VECTOR_SHARE)
        self._projected = projected = take(count, len(weights["vectors.bias"]))
        share(_halves(self._vectors, weights["vectors.weight"], projected))
        projected += weights["vectors.bias"]
        np.maximum(projected, 0, out=projected)
        words = [word for sentence in sentences for word in sentence]
        spelled = [shorten(words[at]) for at in packing.order.tolist()]
        self._spelling = CharacterFeatures(
            spelled, weights["characters.table"], weights["characters.filters"], scratch
        )

        self._joined = joined = take(2, count, weights["lstm.input"].shape[1])
        np.concatenate((projected, self._spelling.features), axis=1, out=joined[0])
        self._joined_mask = dropout and dropout.apply(joined[0], scratch, _JOINED_SHARE)
        np.take(joined[0], packing.mirror, axis=0, out=joined[1], mode="clip")
        gates = take(2, count, weights["lstm.input"].shape[2])
        share(_each_direction(joined, weights["lstm.input"], gates))
        self._lstm = Recurrence(packing, gates, weights["lstm.state"], weights["lstm.bias"], scratch, share)
        self._states = self._mirrored(self._lstm.states).reshape(count, -1)
        self._states_mask = dropout.apply(self._states, scratch) if dropout else None

        self._outputs = outputs = take(count, len(weights["scores.bias"]))
        share(_halves(self._states, weights["scores.weight"], outputs))
        outputs += weights["scores.bias"]
        entity = take(count, 2, outputs.shape[1] - _PLACES)
        np.add(outputs[:, 1:_PLACES, None], outputs[:, None, _PLACES:], out=entity)
        self._scores = crf.Lattice(outputs[:, 0], entity)
        self._steps = crf.Steps(weights["crf.going_on"], weights["crf.touching"])

    def decode(self) -> tuple[Places, Floats]:
        """The best legal tags, and the probability of each."""
        tags = crf.best_path(self.packing, self._scores, self._steps, self._scratch)
        marginals, _ = crf.Posterior(self.packing, self._scores, self._steps, self._scratch).marginals()
        return tags[self.packing.rows], np.minimum(marginals.at(tags), 1)[self.packing.rows]

    @one_blas_thread()
    def backward(self, tags: Places, gradients: Parameters) -> float:
        """Make `gradients` those of the loss, which is summed over the sentences and returned."""
        weights, packing, scratch, share = self._weights, self.packing, self._scratch, self._share
        loss, d_scores, d_steps = crf.loss(packing, self._scores, self._steps, tags[packing.order], scratch)
        gradients["crf.going_on"][:], gradients["crf.touching"][:] = d_steps.going_on, d_steps.touching
        d_outputs = self._outputs
        d_outputs[:, 0], d_outputs[:, 1:_PLACES] = d_scores.outside, d_scores.entity.sum(axis=2)
        np.add(d_scores.entity[:, 0], d_scores.entity[:, 1], out=d_outputs[:, _PLACES:])
        d_outputs.sum(axis=0, out=gradients["scores.bias"])
        d_states = scratch.take(*self._states.shape)
        share(
            [
                partial(np.matmul, self._states.T, d_outputs, out=gradients["scores.weight"]),
                partial(np.matmul, d_outputs, weights["scores.weight"].T, out=d_states),
            ]
        )
        if self._states_mask is not None:
            d_states *= self._states_mask

        d_gates = self._lstm.backward(self._mirrored(d_states.reshape(self._lstm.states.shape)))
        d_gates.sum(axis=1, keepdims=True, out=gradients["lstm.bias"])
        earlier, d_joined = self._lstm.earlier_states(), scratch.take(*self._joined.shape)
        share(
            _each_direction(self._joined.swapaxes(1, 2), d_gates, gradients["lstm.input"])
            + _each_direction(earlier, d_gates[:, packing.sentences :], gradients["lstm.state"])
            + _each_direction(d_gates, weights["lstm.input"].swapaxes(1, 2), d_joined)
        )
        d_joined[0] += scratch.gather(d_joined[1], packing.mirror)
        if self._joined_mask is not None:
            d_joined[0] *= self._joined_mask

        d_projected, d_spelling = np.split(d_joined[0], [self._projected.shape[1]], axis=1)
        passed = np.greater(self._projected, 0, out=self._projected)
        d_projected = np.multiply(d_projected, passed, out=passed)
        d_projected.sum(axis=0, out=gradients["vectors.bias"])
        share(_halves(self._vectors.T, d_projected, gradients["vectors.weight"]))
        self._spelling.backward(d_spelling, gradients["characters.table"], gradients["characters.filters"])
        return loss

    def _mirrored(self, states: Floats) -> Floats:
        """With the second direction's rows turned round."""
        turned = self._scratch.gather(states, self.packing.mirror)
        turned[:, 0] = states[:, 0]
        return turned


def _halves(left: Floats, right: Floats, out: Floats) -> list[Call]:
    """A product is cut the same way for any number of threads, so their number never changes a bit."""
    middle = right.shape[1] // 2
    return [
        partial(np.matmul, left, right[:, part], out=out[:, part])
        for part in (np.s_[:middle], np.s_[middle:])
    ]


def _each_direction(left: Floats, right: Floats, out: Floats) -> list[Call]:
    return [
        partial(np.matmul, left[direction], right[direction], out=out[direction]) for direction in range(2)
    ]
