"""Sentences laid out for recurrences, with no padding."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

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
        self.starts = starts.astype(np.int32)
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
