"""Attention over series that are packed without padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Final

import numpy as np

from memfit.forecast.models.workspace import Workspace
from memfit.models.weights import Floats
from memfit.runtime.kernels import Count, Pieces, Program

HIDDEN: Final = np.float32(-1e30)  # added to the score of a key that must not be seen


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


def attend(
    query: Floats,
    key: Floats,
    value: Floats,
    head_width: int,
    scale: float = 1.0,
    seen: int | None = None,
    distances: Floats | None = None,
    mask: Floats | None = None,
) -> None:
    """Replaces `query` by what it gathers. The three are contiguous, as [series, token, heads' widths].

    With `seen`, the queries come after so many tokens, and see no later key. `mask` is [series, key].
    """
    (series, queries, _), room, first = query.shape, key.shape[1], seen or 0
    length, positions = room if seen is None else seen + queries, range(first, first + queries)
    pieces = Pieces(series * room, series * queries, max(length, queries))
    pieces.set((one * room, 1, length, one * queries, positions) for one in range(series))
    query, key, value = (array.reshape(-1, array.shape[2]) for array in (query, key, value))
    program, reach = Program(), (None, None if seen is None else 0)
    by_key = None if mask is None else mask.reshape(-1)
    program.attend(pieces, query, key, value, head_width, scale, reach, distances, by_key)
    program.run()


def attend_in_runs(
    query: Floats, key: Floats, value: Floats, head_width: int, lengths: Sequence[int]
) -> None:
    """As `attend`, for rows that come in runs of these lengths. Each sees its own run."""
    pieces, program = Pieces(len(key), len(query), max(lengths)), Program()
    starts = accumulate(lengths, initial=0)
    pieces.set(
        (start, 1, length, start, range(length)) for start, length in zip(starts, lengths, strict=False)
    )
    program.attend(pieces, query, key, value, head_width, 1.0)
    program.run()


def positions_of(groups: Sequence[SeriesGroup], starts: Sequence[int]) -> Floats:
    """For each row. `starts` has the position of each group's first token."""
    return np.concatenate(
        [
            np.tile(np.arange(start, start + group.length, dtype=np.float32), group.count)
            for group, start in zip(groups, starts, strict=True)
        ]
    )


class Rotation:
    """Rotary positions for the rows of one pass. It takes `head_width` floats a row."""

    def __init__(self, work: Workspace, positions: Floats, head_width: int, base: float) -> None:
        rates = (base ** -(np.arange(0, head_width, 2) / head_width)).astype(np.float32)
        self._angles = work.take(len(positions), head_width)
        cosines, sines = np.hsplit(self._angles, 2)
        np.multiply(positions[:, None], rates, out=sines)
        np.cos(sines, out=cosines)
        np.sin(sines, out=sines)

    def apply(self, *projections: Floats) -> None:
        program = Program()
        for x in projections:
            program.rotate(Count(len(x)), x, self._angles)
        program.run()
