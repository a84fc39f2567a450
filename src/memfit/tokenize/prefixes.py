"""How many nodes a trie of some strings would have, without building it."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_BITS = 19
_UTF8_STEPS = np.array([0x80, 0x800, 0x10000], np.uint32)
_LONGEST = 128  # prefixes past this length are taken to be all distinct


class PrefixCounter:
    """Counts distinct prefixes to within 1%, by the share of a table that their hashes hit."""

    def __init__(self) -> None:
        self._hit = np.zeros(1 << _BITS, np.uint8)  # with the bytes that a prefix's last character takes
        self._unhashed = self._added = 0

    def add(self, data: NDArray[Any], lengths: NDArray[Any], *, whole: bool) -> None:
        """Strings of unsigned numbers, end to end. With `whole`, a string counts as a prefix of itself."""
        at, hashes = np.cumsum(lengths) - lengths, np.zeros(len(lengths), np.uint64)
        left = lengths if whole else lengths - 1
        self._added += len(data)
        sizes = 1 + np.searchsorted(_UTF8_STEPS, data, "right").astype(np.uint8)
        for _ in range(_LONGEST):
            alive = left > 0
            if not alive.any():
                return
            at, left, hashes = at[alive], left[alive], hashes[alive]
            hashes = (hashes + data[at] + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
            hashes = (hashes ^ (hashes >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
            self._hit[hashes >> np.uint64(64 - _BITS)] = sizes[at]
            at, left = at + 1, left - 1
        self._unhashed += int(left.sum())

    def count(self) -> int:
        slots = len(self._hit)
        empty = slots - int(np.count_nonzero(self._hit))
        if empty < slots // 1000:  # too full to tell
            return self._added
        return math.ceil(slots * math.log(slots / empty)) + self._unhashed

    def count_in_bytes(self) -> int:
        """For strings of characters: the count if no two characters began with the same byte of UTF-8."""
        return self.count() * int(self._hit.sum(dtype=np.int64)) // max(1, int(np.count_nonzero(self._hit)))
