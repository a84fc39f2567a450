"""A hash table from short strings of bytes to numbers, worked a whole array at a time."""

import numpy as np
from numpy.typing import NDArray

from memfit.tokenize.runs import Ints

LONGEST_WORD_BYTES = 32
# A key, a spelling, and up to four slots.
ENTRY_BYTES = 8 + LONGEST_WORD_BYTES + 4 * 4

_Words = NDArray[np.uint64]
# By a word's length: the bits of each 8 bytes that belong to it.
_MASKS = (255 * np.tri(LONGEST_WORD_BYTES + 1, LONGEST_WORD_BYTES, -1, np.uint8)).view("<u8")
_FIRST_MASKS = _MASKS[:, 0].copy()
_MIXERS = np.array(
    [0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0xD6E8FEB86659FD93], np.uint64
)
_BLOCKS = LONGEST_WORD_BYTES // 8


class WordTable:
    """Words are numbered from 1 as they are first seen. They hold no NUL."""

    def __init__(self, capacity: int) -> None:
        bits = (2 * capacity - 1).bit_length()
        self._shift, self._last_slot = np.uint64(64 - bits), (1 << bits) - 1
        self._slots = np.zeros(1 << bits, np.int32)
        self._keys = np.zeros(capacity + 1, np.uint64)
        self._spellings = np.zeros((capacity + 1, _BLOCKS), np.uint64)
        self.capacity, self.count = capacity, 0

    def clear(self) -> None:
        self._slots[:] = self.count = 0

    def number(self, data: bytes, starts: Ints, lengths: Ints) -> tuple[Ints, Ints] | None:
        """Each word's number, and which of the words got the new numbers, in their order.

        A word that is too long to be remembered gets a new number each time. `data` goes on for
        LONGEST_WORD_BYTES past its last word. None, with nothing changed, if there may not be room.
        """
        keys: _Words = np.ndarray(len(data) - 7, "<u8", data, strides=(1,)).take(starts)
        keys &= _FIRST_MASKS.take(lengths, mode="clip")
        # A word of up to 8 bytes is its own key. A longer one has a hash, whose first byte is NUL.
        long = np.flatnonzero(lengths > 8)
        stretches: Ints = np.ndarray(
            len(data) - LONGEST_WORD_BYTES + 1, f"V{LONGEST_WORD_BYTES}", data, strides=(1,)
        )
        spellings = stretches[starts[long]].view("<u8").reshape(-1, _BLOCKS)
        spellings &= _MASKS.take(lengths[long], 0, mode="clip")
        keys[long] = _hashes(spellings)
        too_long = lengths[long] > LONGEST_WORD_BYTES

        numbers, missed = self._find(keys)
        if too_long.any():
            missed = missed[lengths[missed] <= LONGEST_WORD_BYTES]
        new_keys, firsts, same = np.unique(keys[missed], return_index=True, return_inverse=True)
        if self.count + len(new_keys) + len(long) > self.capacity:
            return None
        numbers[missed] = self.count + 1 + same
        new = missed[firsts]
        self._insert(new_keys)
        new_long = new[lengths[new] > 8]
        self._spellings[numbers[new_long]] = spellings[np.searchsorted(long, new_long)]

        differs = self._spellings.take(numbers[long], 0) != spellings
        loners = long[too_long | (differs.view(np.uint32)[:, 0] != 0)]
        numbers[loners] = self.count + 1 + np.arange(len(loners))
        self.count += len(loners)
        return numbers, np.concatenate((new, loners))

    def _first_slots(self, keys: _Words) -> Ints:
        mixed: _Words = keys * _MIXERS[0]
        mixed >>= self._shift
        return mixed.view(np.int64)

    def _find(self, keys: _Words) -> tuple[Ints, Ints]:
        """The keys' numbers, and which keys have none."""
        slots = self._first_slots(keys)
        numbers = self._slots.take(slots).astype(np.intp)
        unsure = searching = np.flatnonzero(self._keys.take(numbers) != keys)
        searching, step = searching[numbers[searching] != 0], 0
        while len(searching):
            step += 1
            numbers[searching] = found = self._slots.take(
                slots[searching] + step * (step + 1) // 2, mode="wrap"
            )
            searching = searching[(self._keys.take(found) != keys[searching]) & (found != 0)]
        return numbers, unsure[numbers[unsure] == 0]

    def _insert(self, keys: _Words) -> None:
        numbers = np.arange(self.count + 1, self.count + 1 + len(keys))
        self._keys[numbers] = keys
        self.count += len(keys)
        slots, step = self._first_slots(keys), 0
        while len(slots):
            free = self._slots[slots] == 0
            self._slots[slots[free]] = numbers[free]  # of several that want one slot, one gets it
            waiting, step = self._slots[slots] != numbers, step + 1
            slots, numbers = (slots[waiting] + step) & self._last_slot, numbers[waiting]


def _hashes(spellings: _Words) -> _Words:
    mixed = spellings * _MIXERS
    mixed ^= mixed >> np.uint64(29)
    hashes: _Words = (mixed[:, 0] + mixed[:, 1] + mixed[:, 2] + mixed[:, 3]) << np.uint64(8) | np.uint64(256)
    return hashes
