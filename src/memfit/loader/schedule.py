"""Which rows make each of a rank's batches. No tensor is touched here, and no file."""

from collections.abc import Callable, Iterator
from typing import Final, NamedTuple, Protocol

import numpy as np

from memfit.errors import InputError
from memfit.loader.options import LoaderOptions
from memfit.loader.order import EpochOrder

Lengths = Callable[[int], np.ndarray]  # the tokens in each row of a window

_POOL_BATCHES: Final = 100  # with max_tokens, rows are sorted by length among about so many batches


class Visit(NamedTuple):
    window: int
    rows: np.ndarray  # places in the window, in the order in which they are used
    ends: np.ndarray  # where in `rows` each batch ends; rows after the last begin the next visit's first


class Schedule(Protocol):
    order: EpochOrder
    steps: int

    def visits(self, step: int, lengths: Lengths) -> Iterator[Visit]:
        """From `step` to the end of the epoch."""


def make_schedule(order: EpochOrder, settings: LoaderOptions, lengths: Lengths) -> Schedule:
    if settings.max_tokens is not None:
        return ByTokens(order, settings, settings.max_tokens, lengths)
    return ByRows(order, settings)


def _cannot_share(rows: int, settings: LoaderOptions) -> InputError:
    return InputError(
        f"{rows:,} rows cannot give {settings.world_size} ranks the same number of batches unless a row is "
        "repeated or dropped: pass drop_last=True, or use larger batches or fewer ranks"
    )


class ByRows:
    """Each rank takes an equal run of the epoch's rows, so it reads only its own windows."""

    def __init__(self, order: EpochOrder, settings: LoaderOptions) -> None:
        assert settings.batch_size is not None
        self.order, self._size = order, settings.batch_size
        rows, ranks = order.blocks.rows, settings.world_size
        self._first = rows * settings.rank // ranks
        if settings.drop_last:
            self.steps = rows // ranks // self._size
            self._count = self.steps * self._size
        else:
            self.steps = -(-rows // (ranks * self._size))
            self._count = rows * (settings.rank + 1) // ranks - self._first
            if self.steps > rows // ranks:
                raise _cannot_share(rows, settings)

    def _rows_before(self, steps: np.ndarray) -> np.ndarray:
        before = np.minimum(steps * self._size, self._count)
        if self._count == (self.steps - 1) * self._size:
            # Another rank has one row more, and a step for it: this one halves its last batch.
            before = before - (steps == self.steps - 1) * (self._size // 2)
        return np.asarray(self._first + before)

    def visits(self, step: int, lengths: Lengths) -> Iterator[Visit]:
        at, last = self._rows_before(np.array([step, self.steps])).tolist()
        stop = 0
        for window in range(self.order.blocks.windows):
            if at == last:
                return
            start, stop = stop, stop + self.order.size(window)
            if at < stop:
                until = min(stop, last)
                most = min(self.steps, step + (until - at) // self._size + 2)
                ends = self._rows_before(np.arange(step + 1, most + 1))
                ends = ends[ends <= until]
                yield Visit(
                    window, self.order.rows(window, stop - start)[at - start : until - start], ends - at
                )
                at, step = until, step + len(ends)


class ByTokens:
    """Each window is cut into batches, and each rank takes an equal run of the epoch's batches."""

    def __init__(self, order: EpochOrder, settings: LoaderOptions, max_tokens: int, lengths: Lengths) -> None:
        self.order, self._max_tokens = order, max_tokens
        self._counts = [len(self._cut(window, lengths(window))[1]) for window in range(order.blocks.windows)]
        missing = 0 if settings.drop_last else -sum(self._counts) % settings.world_size
        for window in reversed(range(len(self._counts))):
            more = min(missing, order.size(window) - self._counts[window])
            self._counts[window] += more
            missing -= more
        if missing:
            raise _cannot_share(order.blocks.rows, settings)
        self.steps = sum(self._counts) // settings.world_size
        self._first = self.steps * settings.rank

    def visits(self, step: int, lengths: Lengths) -> Iterator[Visit]:
        at, last, stop = self._first + step, self._first + self.steps, 0
        for window, count in enumerate(self._counts):
            start, stop = stop, stop + count
            if at < min(stop, last):
                rows, sizes = self._cut(window, lengths(window))
                edges = np.cumsum([0, *_split_last(sizes, count)])[at - start : min(stop, last) - start + 1]
                yield Visit(window, rows[edges[0] : edges[-1]], edges[1:] - edges[0])
                at = stop

    def _cut(self, window: int, lengths: np.ndarray) -> tuple[np.ndarray, list[int]]:
        """The rows in order, and how many each batch takes."""
        count, lengths = len(lengths), np.maximum(lengths, 1)
        rows = self.order.rows(window, count)
        if not self.order.shuffle:
            return rows, _fill(lengths, self._max_tokens)
        pools = -(-int(lengths.sum()) // (_POOL_BATCHES * self._max_tokens))
        rows = rows[np.lexsort((lengths[rows], np.arange(count) * pools // count))]
        sizes = np.array(_fill(lengths[rows], self._max_tokens))
        turns = self.order.batches(window, len(sizes))
        rows = rows[np.argsort(np.repeat(turns, sizes), kind="stable")]
        return rows, sizes[np.argsort(turns)].tolist()


def _fill(lengths: np.ndarray, max_tokens: int) -> list[int]:
    """Each batch takes the next rows, as many as fit once they are padded."""
    sizes, at = [], 0
    while at < len(lengths):
        widths = np.maximum.accumulate(lengths[at : at + max_tokens // int(lengths[at])])
        sizes.append(int(np.count_nonzero(widths * np.arange(1, len(widths) + 1) <= max_tokens)))
        at += sizes[-1]
    return sizes


def _split_last(sizes: list[int], count: int) -> list[int]:
    """Halves batches, from the last back and round again, until there are `count`."""
    while len(sizes) < count:
        for at in reversed(range(len(sizes))):
            if sizes[at] > 1 and len(sizes) < count:
                sizes[at : at + 1] = sizes[at] - sizes[at] // 2, sizes[at] // 2
    return sizes
