"""Which rows make each batch. Nothing is stored: a shuffle is a function of the place."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from memfit.runtime.tagger.packing import Places

_ROUNDS, _BLOCK = 6, 4096
_SPLITTING, _SHUFFLING = 0, 1


def permute(places: Places, size: int, seed: tuple[int, ...]) -> Places:
    """A random permutation of range(size), at these places: a Feistel network, repeated until in range."""
    bits = max(2, -(-(size - 1).bit_length() // 2))
    keys, mask = np.random.SeedSequence(seed).generate_state(_ROUNDS, np.uint64), (1 << bits) - 1
    values, waiting = places.astype(np.uint64), np.arange(len(places))
    while len(waiting):
        left, right = values[waiting] >> bits, values[waiting] & mask
        for key in keys:
            mixed = (right + key) * 0x9E3779B97F4A7C15
            mixed = (mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9
            left, right = right, left ^ mixed >> (64 - bits)
        values[waiting] = left << bits | right
        waiting = waiting[values[waiting] >= size]
    return values.astype(np.intp)


@dataclass(frozen=True)
class BatchOrder:
    """The logical batches. They are the same whatever the budget, and however many processes share them."""

    rows: int
    held_out: int  # for validation
    batch_size: int
    seed: int

    @property
    def trained(self) -> int:
        return self.rows - self.held_out

    @property
    def steps(self) -> int:
        """In an epoch."""
        return -(-self.trained // self.batch_size)

    def batches(self, epoch: int, first_step: int = 0) -> Iterator[list[int]]:
        block = max(1, _BLOCK // self.batch_size) * self.batch_size
        for start in range(first_step * self.batch_size, self.trained, block):
            places = np.arange(start, min(start + block, self.trained))
            numbers = self._split(
                self.held_out + permute(places, self.trained, (self.seed, _SHUFFLING, epoch))
            )
            yield from (numbers[at : at + self.batch_size] for at in range(0, len(numbers), self.batch_size))

    def validation(self) -> Iterator[int]:
        for start in range(0, self.held_out, _BLOCK):
            yield from self._split(np.arange(start, min(start + _BLOCK, self.held_out)))

    def _split(self, places: Places) -> list[int]:
        numbers: list[int] = permute(places, self.rows, (self.seed, _SPLITTING)).tolist()
        return numbers
