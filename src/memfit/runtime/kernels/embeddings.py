"""The states that enter the first layer, and the norm of those that leave the last."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from memfit.memory.buffers import Scratch
from memfit.models.families.spec import EncoderSpec
from memfit.models.weights import Floats, Weights
from memfit.runtime.kernels import graphs
from memfit.runtime.kernels.onnx_runtime import Graph
from memfit.runtime.kernels.placement import place_embeddings
from memfit.runtime.kernels.tiling import TILE_TOKENS
from memfit.runtime.tiles import Tile

if TYPE_CHECKING:  # a forecast must not load the tokenizers library
    from memfit.tokenize.tokenizer import TokenSequence

_ROWS_AT_ONCE = 128  # bounds the copy from which half-precision rows are converted


def outer_norm(spec: EncoderSpec, weights: Weights, role: str) -> Graph | None:
    """`first_norm` or `last_norm`, from `plain` to `states`."""
    if (name := getattr(spec.names, role)) is None:
        return None
    parts = ("weight", "bias")[: 1 + (role in spec.biased)]
    tensors = {f"{role}.{part}": weights.read(f"{name}.{part}", (spec.hidden,)) for part in parts}
    return Graph([graphs.norm(spec, role, "plain", "states")], tensors)


class Embeddings:
    """The table of words stays on disk, where it can be most of a model: a tile reads only its rows."""

    def __init__(self, spec: EncoderSpec, weights: Weights, max_length: int) -> None:
        self._spec, self._weights, names = spec, weights, spec.names
        self._words = f"{names.words}.weight"
        weights.require(self._words, (spec.vocabulary, spec.hidden))
        # Where there is no table of positions, one row stands for them all.
        self._positions = np.zeros((1, spec.hidden), np.float32)
        if names.positions:
            weights.require(f"{names.positions}.weight", (spec.positions, spec.hidden))
            self._positions = np.empty(
                (max_length + spec.positions - spec.max_tokens, spec.hidden), np.float32
            )
            weights.read_into(f"{names.positions}.weight", self._positions)
        self._second_type: Floats | None = None
        if spec.token_types:
            # Every token gets type 0 with its position; those of type 1 then get the difference.
            types = weights.read(f"{names.types}.weight", (spec.token_types, spec.hidden))
            self._positions += types[0]
            self._second_type = types[1] - types[0] if spec.token_types > 1 else None
        self._norm = outer_norm(spec, weights, "first_norm")

    def write(
        self, tile: Tile, sequences: Sequence["TokenSequence"], states: Floats, scratch: Floats
    ) -> None:
        ids, positions = np.empty((2, tile.tokens), np.intp)
        second = np.zeros(tile.tokens, bool)
        for group in tile.groups:
            block = group.view(ids)
            block.T[:] = [sequences[member].ids for member in group.members]
            if self._spec.padding_id is None:
                group.view(positions).T[:] = np.arange(group.length)
            else:
                counted = block != self._spec.padding_id
                group.view(positions)[:] = np.cumsum(counted, axis=0) * counted + self._spec.padding_id
            for column, member in enumerate(group.members):
                if (start := sequences[member].second_start) < group.length:
                    group.view(second)[start:, column] = True
        for start in range(0, tile.tokens, TILE_TOKENS):
            rows = slice(start, start + TILE_TOKENS)
            self._write(ids[rows], positions[rows], second[rows], states[rows], scratch)

    def _write(
        self, ids: np.ndarray, positions: np.ndarray, second: np.ndarray, states: Floats, scratch: Floats
    ) -> None:
        total, rows = place_embeddings(Scratch(scratch), states)
        total = total if self._norm else states
        distinct, places = np.unique(ids, return_inverse=True)
        for start in range(0, len(distinct), _ROWS_AT_ONCE):
            self._weights.read_rows(
                self._words, distinct[start : start + _ROWS_AT_ONCE].tolist(), rows[start:]
            )
        # With any mode but the default, `take` writes straight to `out`.
        np.take(rows, places, axis=0, out=total, mode="clip")
        total += np.take(self._positions, positions, axis=0, out=rows, mode="clip")
        if self._second_type is not None and second.any():
            np.add(total, self._second_type, out=total, where=second[:, None])
        if self._norm:
            self._norm.run({"plain": total, "states": states})
