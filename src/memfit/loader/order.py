"""The order of an epoch's rows. Pure arithmetic on the seed, the epoch and the size of the data.

The table is cut into strata, and each stratum into as many blocks as there are windows. A window takes
one block from every stratum, and is shuffled in memory. A change to anything here changes every order,
and needs a new `state.FORMAT_VERSION`.
"""

from dataclasses import dataclass
from typing import Final

import numpy as np

from memfit.memory.sizes import MIB

WINDOW_BYTES: Final = 32 * MIB
_STRATA: Final = 256
_ROW_BYTES: Final = 256  # what a row weighs beside its numbers, so that tiny rows do not make a huge window


@dataclass(frozen=True)
class Blocks:
    """Block `stratum * windows + place` is a run of rows; all are of one size, give or take a row."""

    rows: int
    windows: int
    strata: int

    @classmethod
    def of(cls, rows: int, number_bytes: int) -> "Blocks":
        windows = min(rows, -(-(number_bytes + _ROW_BYTES * rows) // WINDOW_BYTES))
        return cls(rows, windows, min(_STRATA, rows // max(1, windows)))

    @property
    def count(self) -> int:
        return self.windows * self.strata

    @property
    def most_window_rows(self) -> int:
        return min(self.rows, self.strata * -(-self.rows // max(1, self.count)))

    def first_rows(self, blocks: np.ndarray) -> np.ndarray:
        size, spare = divmod(self.rows, self.count)
        return np.asarray(blocks * size + blocks * spare // self.count)


class EpochOrder:
    def __init__(self, blocks: Blocks, shuffle: bool, seed: int, epoch: int) -> None:
        self.blocks, self.shuffle = blocks, shuffle
        self._key = [*divmod(seed % 2**64, 2**32), *divmod(epoch % 2**64, 2**32)]
        # Each stratum goes through its blocks from its own start, by its own stride: no list of blocks.
        random, windows = self._random(0, 0), max(1, blocks.windows)
        self._starts, self._strides = random.randint(windows, size=(2, blocks.strata), dtype=np.int64)
        while (cycling := np.gcd(self._strides, windows) != 1).any():
            self._strides[cycling] = random.randint(windows, size=cycling.sum(), dtype=np.int64)

    def ranges(self, window: int) -> tuple[np.ndarray, np.ndarray]:
        """Where a window's blocks start and stop, in the table's order."""
        strata, windows = np.arange(self.blocks.strata), self.blocks.windows
        if self.shuffle:
            chosen = strata * windows + (self._starts + self._strides * window) % windows
        else:
            chosen = strata + window * len(strata)
        return self.blocks.first_rows(chosen), self.blocks.first_rows(chosen + 1)

    def size(self, window: int) -> int:
        starts, stops = self.ranges(window)
        return int((stops - starts).sum())

    def rows(self, window: int, count: int) -> np.ndarray:
        """The order of a window's rows."""
        return self._random(1, window).permutation(count) if self.shuffle else np.arange(count)

    def batches(self, window: int, count: int) -> np.ndarray:
        """The order of a window's batches, where those were formed by length."""
        return self._random(2, window).permutation(count)

    def _random(self, purpose: int, window: int) -> np.random.RandomState:
        # numpy promises that RandomState's streams never change; it does not promise that of Generator.
        return np.random.RandomState([*self._key, purpose, window])
