"""Attention over series that are packed without padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Final

import numpy as np

from memfit.forecast.models.workspace import Workspace
from memfit.models.weights import Floats
from memfit.runtime.kernels import softmax

HIDDEN: Final = np.float32(-1e30)  # added to the score of a key that must not be seen

_SCORE_FLOATS: Final = 128 << 10  # worked on at a time, so that they stay in the processor's cache


@dataclass(frozen=True)
class SeriesGroup:
    """Neighbouring series with the same number of tokens."""

    first: int  # series
    count: int
    start: int  # row
    length: int

    @property
    def members(self) -> slice:
        return slice(self.first, self.first + self.count)

    def view(self, rows: Floats, *shape: int) -> Floats:
        """Its part of `rows`, as [series, token, ...]."""
        part = rows[self.start : self.start + self.count * self.length]
        return part.reshape(self.count, self.length, *(shape or rows.shape[1:]))


def group_lengths(lengths: Sequence[int]) -> list[SeriesGroup]:
    groups, first, start = [], 0, 0
    for length, alike in groupby(lengths):
        count = len(list(alike))
        groups.append(SeriesGroup(first, count, start, length))
        first, start = first + count, start + count * length
    return groups


def keep_last(work: Workspace, groups: Sequence[SeriesGroup], states: Floats, tokens: int) -> Floats:
    """Moves each series' last `tokens` to the leading rows of `states`, and gives those."""
    with work.frame():
        ends = work.take(sum(group.count for group in groups), tokens, states.shape[1])
        for group in groups:
            ends[group.members] = group.view(states)[:, -tokens:]
        kept = states[: len(ends) * tokens]
        kept[:] = ends.reshape(kept.shape)
    return kept


def score_floats(longest: int) -> int:
    return max(_SCORE_FLOATS, longest * longest)


def attend(
    work: Workspace,
    query: Floats,
    key: Floats,
    value: Floats,
    bias: Floats | None,
    mask: Floats | None = None,
) -> None:
    """Replaces `query` by what it gathers.

    The three are [series, token, head, width]; `bias` is [head or 1, query, key], `mask` [series, key].
    """
    count, length, heads, _ = query.shape
    at_once = max(1, _SCORE_FLOATS // (length * key.shape[1]))
    series_step, head_step = max(1, at_once // heads), min(heads, at_once)
    for first in range(0, count, series_step):
        for head in range(0, heads, head_step):
            part = slice(first, first + series_step), slice(None), slice(head, head + head_step)
            queries = query[part].transpose(0, 2, 1, 3)
            with work.frame():
                scores = work.take(*queries.shape[:3], key.shape[1])
                np.matmul(queries, key[part].transpose(0, 2, 3, 1), out=scores)
                if bias is not None:
                    scores += bias if len(bias) == 1 else bias[part[2]]
                if mask is not None:
                    scores += mask[part[0], None, None, :]
                softmax(scores)
                np.matmul(scores, value[part].transpose(0, 2, 1, 3), out=queries)


class Rotation:
    """Rotary positions for the rows of one pass. It takes `head_width` floats a row."""

    def __init__(
        self,
        work: Workspace,
        groups: Sequence[SeriesGroup],
        starts: Sequence[int],
        head_width: int,
        base: float,
    ) -> None:
        """`starts` has the position of each group's first token."""
        positions = np.concatenate(
            [
                np.tile(np.arange(start, start + group.length, dtype=np.float32), group.count)
                for group, start in zip(groups, starts, strict=True)
            ]
        )
        rates = (base ** -(np.arange(0, head_width, 2) / head_width)).astype(np.float32)
        self._work, self._half = work, head_width // 2
        self._cos, self._sin = work.take(2, len(positions), 1, self._half)
        np.multiply(positions[:, None, None], rates, out=self._sin)
        np.cos(self._sin, out=self._cos)
        np.sin(self._sin, out=self._sin)

    def apply(self, x: Floats) -> None:
        """It takes the size of `x` for a moment."""
        halves = x.reshape(len(x), -1, 2, self._half)
        with self._work.frame():
            turned = np.multiply(halves, self._sin[:, :, None], out=self._work.take(*halves.shape))
            halves *= self._cos[:, :, None]
            halves[:, :, 0] -= turned[:, :, 1]
            halves[:, :, 1] += turned[:, :, 0]
