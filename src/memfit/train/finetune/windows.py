"""What fine-tuning feeds the model, and how ranks even out their parts of a batch."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from memfit.train.distributed.process_group import ProcessGroup

SORTED_TOKENS = 16384  # so many wait, to be grouped by length
PADDING_TOKENS = 48  # a micro-batch of its own costs about as much as this much padding


class Example(NamedTuple):
    """One input of the model."""

    ids: NDArray[np.int32]
    places: NDArray[Any]  # of a tagger's words' first tokens
    targets: NDArray[Any]  # those words' tags, a text's classes, or the tokens that start and end an answer
    second_start: int  # where token type 1 begins
    receive: Callable[[Any], None] | None = None  # takes what the model makes of it, in scoring


def take(windows: Iterator[Example], tokens: int) -> list[Example]:
    """The next ones, until they have so many tokens."""
    taken = []
    while tokens > 0 and (window := next(windows, None)):
        taken.append(window)
        tokens -= len(window.ids)
    return taken


def evened(windows: Iterator[Example], group: ProcessGroup, pads: bool) -> Iterator[Example]:
    """The ranks pool their windows, and each takes a run of like lengths and of equal cost.

    Chance gives one rank more of a small batch than another, and each all the lengths. Of a large batch only
    the start is pooled, which bounds the memory.
    """
    pooled = _pool(take(windows, SORTED_TOKENS // group.size), group)
    pooled.sort(key=lambda window: -len(window.ids))
    costs = _costs([len(window.ids) for window in pooled], PADDING_TOKENS * pads)
    owners = (np.cumsum(costs) - costs / 2) * group.size // max(1, costs.sum())
    yield from (window for window, owner in zip(pooled, owners, strict=True) if owner == group.rank)
    yield from windows


def _pool(own: list[Example], group: ProcessGroup) -> list[Example]:
    """Each rank fills its stretch of an array of zeros, so the sum is all of them."""
    parts: list[Any] = []
    for ids, places, targets, second_start, _ in own:
        parts += [len(ids), len(places), len(targets), second_start], ids, places, targets
    sizes = np.zeros(group.size, np.int64)
    sizes[group.rank] = sum(map(len, parts))
    group.all_reduce(sizes)
    flat, start = np.zeros(sizes.sum(), np.int32), sizes[: group.rank].sum()
    if parts:
        flat[start : start + sizes[group.rank]] = np.concatenate(parts)
    group.all_reduce(flat)
    pooled = []
    while len(flat):
        ids, places, targets, rest = np.split(flat[4:], np.cumsum(flat[:3]))
        pooled.append(Example(ids, places, targets, int(flat[3])))
        flat = rest
    return pooled


def _costs(lengths: Sequence[int], most_padding: int) -> NDArray[np.float64]:
    """In tokens, of falling lengths: each is padded, and one that opens a micro-batch pays for that."""
    costs, longest, padding = [], 0, 0
    for length in lengths:
        padding += longest - length
        if opens := not longest or padding > most_padding:
            longest, padding = length, 0
        costs.append(longest + PADDING_TOKENS * opens)
    return np.array(costs, np.float64)
