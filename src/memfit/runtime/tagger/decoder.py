"""Tags sentences of any length, many at a time, in a buffer of a fixed size."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from memfit.memory.buffers import Scratch
from memfit.memory.sizes import MIB
from memfit.models.tagger import TaggerShape
from memfit.models.weights import Floats
from memfit.runtime.tagger.lstm import Share
from memfit.runtime.tagger.network import Parameters, Pass, in_turn, scratch_floats
from memfit.runtime.tagger.packing import Places

# A longer sentence is tagged in stretches, each with this many words of its neighbours on either side.
STRETCH_WORDS, CONTEXT_WORDS = 256, 32
_MOST_PASS_WORDS = 1024

Receiver = Callable[[Places, Floats], None]  # of some words' tags, and their probabilities


def pass_words(shape: TaggerShape, training: bool) -> int:
    """It follows the model's size and never the budget, so sums are taken in the same order at any."""
    room = (96 if training else 16) * MIB // 4
    return max(STRETCH_WORDS, min(_MOST_PASS_WORDS, room // scratch_floats(shape, 64, False) * 64))


def stretches(words: int) -> Iterator[tuple[int, int, slice]]:
    """Each one's start and end, and the part of it whose tags count."""
    start = own = 0
    while words - start > STRETCH_WORDS:
        yield start, start + STRETCH_WORDS, slice(own, STRETCH_WORDS - CONTEXT_WORDS)
        start, own = start + STRETCH_WORDS - 2 * CONTEXT_WORDS, CONTEXT_WORDS
    yield start, words, slice(own, words - start)


@dataclass(frozen=True)
class Standard:
    """What makes each of a vector's numbers centred and of unit spread, as found in the training data."""

    mean: Floats
    scale: Floats

    @classmethod
    def of(cls, sums: NDArray[np.float64], count: int) -> "Standard":
        """From the sum of some vectors, and that of their squares."""
        mean, variance = sums[0] / count, np.maximum(sums[1] / count - (sums[0] / count) ** 2, 0)
        # A number that hardly varies here is not blown up, in case it does in other texts.
        scale = (variance + 0.01 * (variance.mean() or 1)) ** -0.5
        return cls(mean.astype(np.float32), scale.astype(np.float32))

    def apply(self, vectors: Floats) -> Floats:
        vectors -= self.mean
        vectors *= self.scale
        return vectors


class Decoder:
    """Stretches wait until there are enough for a pass, or until `flush`. They are answered in order."""

    def __init__(
        self, weights: Parameters, standard: Standard, scratch: Scratch, words: int, share: Share = in_turn
    ) -> None:
        self._weights, self._standard, self._scratch, self._share = weights, standard, scratch, share
        self._room, self._used = words, 0
        self._waiting: list[tuple[Sequence[str], slice, Receiver]] = []
        self._vectors: Floats = np.empty(0, np.float32)

    def add(self, words: Sequence[str], kept: slice, receiver: Receiver) -> Floats:
        """Gives the rows that the caller must now fill with the words' vectors."""
        if self._used + len(words) > self._room:
            self.flush()
        if not self._waiting:
            self._scratch.reset()
            self._vectors = self._scratch.take(self._room, len(self._standard.mean))
        self._waiting.append((words, kept, receiver))
        self._used += len(words)
        return self._vectors[self._used - len(words) : self._used]

    def flush(self) -> None:
        waiting, used, self._waiting, self._used = self._waiting, self._used, [], 0
        if not waiting:
            return
        vectors, sentences = self._standard.apply(self._vectors[:used]), [words for words, _, _ in waiting]
        tags, shares = Pass(self._weights, sentences, vectors, self._scratch, share=self._share).decode()
        for words, kept, receiver in waiting:
            receiver(tags[kept], shares[kept])
            tags, shares = tags[len(words) :], shares[len(words) :]
