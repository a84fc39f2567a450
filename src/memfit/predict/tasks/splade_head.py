"""Pools a masked-LM head's scores over each text, a piece of the vocabulary at a time.

For 512 tokens of BERT those scores would take 60 MiB, and a piece of them takes one.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from memfit.memory.sizes import MIB
from memfit.models.families.masked_lm import MaskedLmSpec
from memfit.models.sparse_modules import SpladeRecipe
from memfit.models.weights import Floats, Weights
from memfit.predict.tasks.vocabulary_head import PIECE_TOKENS, VocabularyHead
from memfit.runtime.kernels import product_room_bytes

SparseVector = dict[str, np.ndarray]  # "indices", which rise, and "values"

# One pass over the matrix serves this many tokens, of as many texts as have room for their vectors.
_PASS_ROWS, _POOLED_BYTES = 512, 4 * MIB
_BYTES_AN_ENTRY = 32  # while one vector is made sparse, and its highest entries are chosen


def _texts_a_pass(vocabulary: int) -> int:
    return max(1, min(_PASS_ROWS, _POOLED_BYTES // (4 * vocabulary)))


def pooling_bytes(hidden: int, vocabulary: int) -> int:
    """On one thread: a slab of the matrix, the rows before and after the dense layer, and the scores."""
    floats = _PASS_ROWS * (2 * hidden + PIECE_TOKENS) + _texts_a_pass(vocabulary) * vocabulary
    return product_room_bytes(hidden, streamed=True) + 4 * floats + _BYTES_AN_ENTRY * vocabulary


def sparse_vector(indices: np.ndarray, values: Floats, top_k: int | None) -> SparseVector:
    """Of equal values, the first ones are kept."""
    if top_k is not None and top_k < len(indices):
        kept = np.sort(np.argsort(-np.abs(values), kind="stable")[:top_k])
        indices, values = indices[kept], values[kept]
    return {"indices": indices.astype(np.int32), "values": values}


class SpladeHead(VocabularyHead):
    def __init__(self, spec: MaskedLmSpec, weights: Weights, vocabulary: int, recipe: SpladeRecipe) -> None:
        super().__init__(spec, weights, vocabulary)
        self._recipe = recipe

    def vectors(self, texts: Iterable[Floats], top_k: int | None) -> Iterator[SparseVector]:
        """For each text's states."""
        room = np.empty((_texts_a_pass(self._vocabulary), self._vocabulary), np.float32)
        for together in self._passes(texts, len(room)):
            pooled = room[: len(together)]
            pooled.fill(0)
            for start in range(0, len(together[0]), _PASS_ROWS):  # a longer text is alone
                self._add([states[start : start + _PASS_ROWS] for states in together], pooled)
            for vector in pooled:
                indices = np.flatnonzero(vector)
                values = vector[indices]
                # The logarithm keeps the order, so only the highest score needs it.
                yield sparse_vector(indices, values if self._recipe.sums else self._damp(values), top_k)

    def _passes(self, texts: Iterable[Floats], most: int) -> Iterator[list[Floats]]:
        together, rows = list[Floats](), 0
        for states in texts:
            if together and (rows + len(states) > _PASS_ROWS or len(together) == most):
                yield together
                together, rows = [], 0
            together.append(states)
            rows += len(states)
        if together:
            yield together

    def _add(self, texts: list[Floats], pooled: Floats) -> None:
        ends = np.cumsum(list(map(len, texts))).tolist()
        merge = np.add if self._recipe.sums else np.maximum
        for tokens, logits in self.pieces(np.concatenate(texts)):
            if self._recipe.sums:
                self._damp(np.maximum(logits, 0, out=logits))
            for so_far, start, end in zip(pooled[:, tokens], (0, *ends), ends, strict=False):
                merge(so_far, merge.reduce(logits[start:end]), out=so_far)

    def _damp(self, scores: Floats) -> Floats:
        for _ in range(self._recipe.logarithms):
            np.log1p(scores, out=scores)
        return scores
