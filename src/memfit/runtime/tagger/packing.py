"""Sentences laid out for recurrences, with no padding; and the buffer that one pass works in."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from memfit.models.weights import Floats
from memfit.runtime.encoder.footprint import aligned
from memfit.runtime.kernels.onnx_runtime import allocate

Places = NDArray[np.intp]


class Packing:
    """Rows hold all the first words, then all the second ones, longest sentence first.

    The sentences that reach a step are therefore the leading ones of the step before.
    """

    def __init__(self, lengths: Sequence[int]) -> None:
        sizes = np.array(lengths)
        self.sentences, self.words = len(sizes), int(sizes.sum())
        ranks = np.argsort(np.argsort(-sizes, kind="stable"))
        reaching = np.bincount(sizes)[:0:-1].cumsum()[::-1]
        starts = np.concatenate(([0], reaching.cumsum()))
        self.steps: list[tuple[int, int]] = list(pairwise(starts.tolist()))
        ends = sizes.cumsum()
        position = np.arange(self.words) - np.repeat(ends - sizes, sizes)
        # For each word, in the order of the sentences as they were given: its row.
        self.rows: Places = starts[position] + np.repeat(ranks, sizes)
        self.order: Places = np.argsort(self.rows)
        self.last: Places = self.rows[ends - 1]
        # For each row: that of the word as far from the sentence's end as this one is from its start.
        self.mirror: Places = self.rows[np.repeat(ends - 1, sizes) - position][self.order]
        # For each row after the first step: that of the word before.
        self.previous: Places = self.rows[self.order[self.sentences :] - 1]


class Scratch:
    """Arrays cut from one buffer. A pass allocates nothing large, so shapes that vary leave no holes."""

    def __init__(self, floats: int) -> None:
        self._buffer, self._used = allocate(floats), 0
        self._buffer[:] = 0  # resident from the start: the peak does not wait for the largest batch

    def reset(self) -> None:
        self._used = 0

    def take(self, *shape: int) -> Floats:
        start, count = self._used, math.prod(shape)
        self._used += aligned(count)
        return self._buffer[start : start + count].reshape(shape)

    def gather(self, source: Floats, rows: Places) -> Floats:
        return gather(source, rows, self.take(len(rows), *source.shape[1:]))


def gather(source: Floats, rows: Places, out: Floats) -> Floats:
    # With any mode but the default, `take` writes straight to `out`.
    return np.take(source, rows, axis=0, out=out, mode="clip")
