"""A masked-LM head that need not hold its matrix: the tokens are scored a piece of it at a time."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from memfit.memory.buffers import aligned
from memfit.memory.sizes import KIB
from memfit.models.families.masked_lm import MaskedLmSpec
from memfit.models.weights import Floats, Weights
from memfit.runtime.kernels import (
    Dense,
    Matrix,
    dense_bytes,
    linear,
    packed_floats,
    product_room_bytes,
    resident,
)

# One pass over the matrix serves this many masks, or fewer if they would have more logits than this at once.
_MOST_ROWS, _MOST_LOGITS = 128, 64 * KIB
PIECE_TOKENS = _MOST_LOGITS // _MOST_ROWS
_BYTES_A_LOGIT = 40  # with its token, its place in an order, and their copies


def held_bytes(spec: MaskedLmSpec, vocabulary: int) -> int:
    return dense_bytes(spec.dense) + 4 * vocabulary + 128 * KIB


def resident_bytes(spec: MaskedLmSpec, vocabulary: int) -> int:
    """The matrix, and the room in which it is packed."""
    pieces, hidden = -(-vocabulary // PIECE_TOKENS), spec.dense.outputs
    return 4 * pieces * aligned(packed_floats(PIECE_TOKENS, hidden)) + product_room_bytes(
        hidden, streamed=True
    )


def working_bytes(hidden: int, top_k: int) -> int:
    """A slab of the matrix, the masks' states, and their logits."""
    logits = max(_MOST_LOGITS, top_k + PIECE_TOKENS)
    return product_room_bytes(hidden, streamed=True) + 4 * _MOST_ROWS * 4 * hidden + _BYTES_A_LOGIT * logits


class Leaders:
    """For each row, the best tokens so far, and what a softmax over all those seen would divide by."""

    def __init__(self, rows: int, top_k: int) -> None:
        self._top_k, self._seen = top_k, 0
        self._logits, self._tokens = np.empty((rows, 0), np.float32), np.empty((rows, 0), np.int32)
        self._log_total = np.full(rows, -np.inf)

    def add(self, logits: Floats) -> None:
        """The logits of the vocabulary's next tokens."""
        highest = logits.max(axis=1)
        total = np.exp(logits - highest[:, None]).sum(axis=1, dtype=np.float64)
        self._log_total = np.logaddexp(self._log_total, highest + np.log(total))
        tokens = np.arange(self._seen, self._seen + logits.shape[1], dtype=np.int32)
        self._seen += len(tokens)
        if self._logits.shape[1] < self._top_k:
            self._logits, self._tokens = self._merged(slice(None), logits, tokens)
        elif len(rows := np.flatnonzero(highest > self._logits.min(axis=1))):
            self._logits[rows], self._tokens[rows] = self._merged(rows, logits, tokens)

    def _merged(
        self, rows: slice | NDArray[np.intp], logits: Floats, tokens: NDArray[np.int32]
    ) -> tuple[Floats, NDArray[np.int32]]:
        both = np.hstack((self._logits[rows], logits[rows]))
        theirs = np.hstack((self._tokens[rows], np.broadcast_to(tokens, (len(both), len(tokens)))))
        dropped = max(0, both.shape[1] - self._top_k)
        best = np.argpartition(both, dropped, axis=1)[:, dropped:]
        return np.take_along_axis(both, best, 1), np.take_along_axis(theirs, best, 1)

    def best(self, raw: bool) -> list[list[tuple[int, float]]]:
        """For each row, its tokens and their scores, best first."""
        order = np.lexsort((self._tokens, -self._logits))
        logits, tokens = (np.take_along_axis(each, order, 1) for each in (self._logits, self._tokens))
        scores = logits if raw else np.exp(logits - self._log_total[:, None]).astype(np.float32)
        return [list(zip(*row, strict=True)) for row in zip(tokens.tolist(), scores.tolist(), strict=True)]


class VocabularyHead:
    def __init__(self, spec: MaskedLmSpec, weights: Weights, vocabulary: int) -> None:
        """`weights` must stay open."""
        self._vocabulary = vocabulary
        hidden = spec.dense.outputs
        self._dense = Dense(spec.dense, weights)
        self._vectors = weights.require(_stored_name(weights, spec.vectors), (vocabulary, hidden))
        self._bias = np.zeros(vocabulary, np.float32)
        if spec.bias:
            self._bias = weights.read(_stored_name(weights, spec.bias), (vocabulary,))
        self.keep(False)

    def best(self, states: list[Floats], top_k: int, raw: bool) -> list[list[tuple[int, float]]]:
        step = max(1, min(_MOST_ROWS, _MOST_LOGITS // (top_k + PIECE_TOKENS)))
        groups = (np.stack(states[start : start + step]) for start in range(0, len(states), step))
        return [fills for group in groups for fills in self._search(group, top_k).best(raw)]

    def _search(self, states: Floats, top_k: int) -> Leaders:
        leaders = Leaders(len(states), top_k)
        for _, logits in self.pieces(states):
            leaders.add(logits)
        return leaders

    def pieces(self, states: Floats) -> Iterator[tuple[slice, Floats]]:
        """Each run of the vocabulary's tokens, with their logits for every row. The next overwrites them."""
        rows, room = self._dense(states), np.empty((len(states), PIECE_TOKENS), np.float32)
        for start, piece in zip(range(0, self._vocabulary, PIECE_TOKENS), self._matrices, strict=True):
            tokens, logits = slice(start, start + piece.outputs), room[:, : piece.outputs]
            linear(rows, piece, self._bias[tokens], logits)
            yield tokens, logits

    def keep(self, is_resident: bool) -> None:
        """Hold the matrix, or read it again in every pass."""
        tokens = range(self._vocabulary)
        stored = [
            Matrix.stored(self._vectors, tokens[at : at + PIECE_TOKENS]) for at in tokens[::PIECE_TOKENS]
        ]
        if not is_resident:
            self._matrices = stored
        elif self._matrices[0].packed is None:
            self._matrices = resident(stored)


def _stored_name(weights: Weights, names: tuple[str, ...]) -> str:
    return next((name for name in names if weights.stored(name)), names[-1])
