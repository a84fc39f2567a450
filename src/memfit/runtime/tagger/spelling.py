"""What a word's characters say: a convolution over them, and its casing. Neither needs a vocabulary."""

from collections.abc import Sequence

import numpy as np

from memfit.memory.buffers import Scratch
from memfit.models.weights import Floats
from memfit.runtime.tagger.packing import Packing

# Characters below the first number have a row each. The rest share rows, and no alphabet is so long that
# two of its own letters meet.
_OWN_ROWS, CHARACTER_ROWS = 384, 1024
_HEAD, _TAIL = 10, 6  # a longer word is known by its two ends
MOST_CHARACTERS = _HEAD + _TAIL
CASINGS = 8
WINDOW = 3


def shorten(word: str) -> str:
    return word if 0 < len(word) <= MOST_CHARACTERS else word[:_HEAD] + word[-_TAIL:] or " "


def _casing(word: str) -> tuple[bool, ...]:
    rest = word[1:]
    return (
        word[0].isupper(),
        word.isupper(),
        word.islower(),
        rest.islower(),
        word.isalpha(),
        word.isdigit(),
        any(map(str.isdigit, word)),
        not any(map(str.isalnum, word)),
    )


class CharacterFeatures:
    """`features` has a row for each word: the filters' largest values, then the casing."""

    def __init__(self, words: Sequence[str], table: Floats, filters: Floats, scratch: Scratch) -> None:
        self._table, self._filters, self._scratch = table, filters, scratch
        # Readers leave no NUL in a word, so it can mark where one ends.
        codes = np.frombuffer("\0".join(("", *words, "")).encode("utf-32-le"), np.uint32).astype(np.intp)
        # Characters are packed as a sentence's words are, which is several times as fast as `reduceat`.
        packing = Packing(list(map(len, words)))
        centres = np.flatnonzero(codes)[packing.order]
        rows = np.where(codes < _OWN_ROWS, codes, _OWN_ROWS + codes % (CHARACTER_ROWS - _OWN_ROWS))
        self._rows, self._steps = rows[centres[:, None] + np.arange(-1, WINDOW - 1)].ravel(), packing.steps
        self._words = np.argsort(packing.order[: len(words)])  # for each word, its row in every step
        self._windows = scratch.gather(table, self._rows).reshape(len(centres), -1)
        self._values = np.matmul(self._windows, filters, out=scratch.take(len(centres), filters.shape[1]))
        self._largest = scratch.take(len(words), filters.shape[1])
        self._over_characters(np.maximum, self._values, self._largest)
        self.features = scratch.take(len(words), filters.shape[1] + CASINGS)
        self.features[:, :-CASINGS] = scratch.gather(self._largest, self._words)
        self.features[:, -CASINGS:] = list(map(_casing, words))

    def backward(self, d_features: Floats, d_table: Floats, d_filters: Floats) -> None:
        """Fills the last two."""
        chosen = self._values
        for start, end in self._steps:
            np.equal(chosen[start:end], self._largest[: end - start], out=chosen[start:end])
        shared = self._over_characters(np.add, chosen, self._largest)  # "aaaa" has equal windows
        d_largest = self._scratch.take(*shared.shape)
        d_largest[self._words] = d_features[:, :-CASINGS]
        d_largest /= np.maximum(shared, 1, out=shared)
        for start, end in self._steps:
            chosen[start:end] *= d_largest[: end - start]
        np.matmul(self._windows.T, chosen, out=d_filters)
        d_windows = np.matmul(chosen, self._filters.T, out=self._windows).reshape(len(self._rows), -1)
        for column in range(d_table.shape[1]):
            d_table[:, column] = np.bincount(self._rows, d_windows[:, column], CHARACTER_ROWS)

    def _over_characters(self, join: np.ufunc, values: Floats, out: Floats) -> Floats:
        out[:] = values[: len(out)]
        for start, end in self._steps[1:]:
            join(out[: end - start], values[start:end], out=out[: end - start])
        return out
