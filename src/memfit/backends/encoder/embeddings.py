"""The states that enter the first layer, and MPNet's bias on attention."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from memfit.backends.encoder import graphs
from memfit.backends.encoder.runtime import Graph
from memfit.backends.tiles import Tile
from memfit.models.architectures.spec import EncoderSpec
from memfit.models.weights import Floats, Weights
from memfit.text.tokenizer import TokenSequence

_WORDS = "embeddings.word_embeddings.weight"
_POSITIONS = "embeddings.position_embeddings.weight"
_TYPES = "embeddings.token_type_embeddings.weight"
_ROWS_AT_ONCE = 128  # bounds the copy from which half-precision rows are converted


class Embeddings:
    """The table of words stays on disk, where it can be most of a model: a tile reads only its rows."""

    def __init__(self, spec: EncoderSpec, weights: Weights, max_length: int) -> None:
        self._spec, self._weights = spec, weights
        weights.require(_WORDS, (spec.vocabulary, spec.hidden))
        weights.require(_POSITIONS, (spec.positions, spec.hidden))
        self._positions = np.empty((max_length + spec.positions - spec.max_tokens, spec.hidden), np.float32)
        weights.read_into(_POSITIONS, self._positions)
        self._second_type: Floats | None = None
        if spec.token_types:
            # Every token gets type 0 with its position; those of type 1 then get the difference.
            types = weights.read(_TYPES, (spec.token_types, spec.hidden))
            self._positions += types[0]
            self._second_type = types[1] - types[0] if spec.token_types > 1 else None
        self._norm = Graph(
            [graphs.norm(spec, "norm", "sum", "states")],
            {
                f"norm.{part}": weights.read(f"embeddings.LayerNorm.{part}", (spec.hidden,))
                for part in ("weight", "bias")
            },
        )

    def write(self, tile: Tile, sequences: Sequence[TokenSequence], states: Floats, scratch: Floats) -> None:
        ids, positions = np.empty((2, tile.tokens), np.intp)
        for group in tile.groups:
            block = group.view(ids)
            block.T[:] = [sequences[member].ids for member in group.members]
            if self._spec.padding_id is None:
                group.view(positions).T[:] = np.arange(group.length)
            else:
                counted = block != self._spec.padding_id
                group.view(positions)[:] = np.cumsum(counted, axis=0) * counted + self._spec.padding_id

        total, rows = scratch[: 2 * states.size].reshape(2, *states.shape)
        distinct, places = np.unique(ids, return_inverse=True)
        for start in range(0, len(distinct), _ROWS_AT_ONCE):
            self._weights.read_rows(_WORDS, distinct[start : start + _ROWS_AT_ONCE].tolist(), rows[start:])
        # With any mode but the default, `take` writes straight to `out`.
        np.take(rows, places, axis=0, out=total, mode="clip")
        total += np.take(self._positions, positions, axis=0, out=rows, mode="clip")
        if self._second_type is not None:
            for group in tile.groups:
                for column, member in enumerate(group.members):
                    if (start := sequences[member].second_start) < group.length:
                        group.view(total)[start:, column] += self._second_type
        self._norm.run({"sum": total, "states": states})


class DistanceBias:
    """A learned number for each head and each bucket of distance from query to key."""

    # transformers' MPNet uses these whatever the config says.
    _BUCKETS_A_SIDE = 16
    _EXACT = 8
    _FARTHEST = 128

    def __init__(self, spec: EncoderSpec, weights: Weights, max_length: int) -> None:
        table = weights.read("encoder.relative_attention_bias.weight", (spec.distance_buckets, spec.heads))
        offset = np.arange(1 - max_length, max_length)
        distance = np.abs(offset)
        # Near tokens have a bucket each; farther buckets widen by a constant factor.
        octaves = np.log2(np.maximum(distance, 1) / self._EXACT) / np.log2(self._FARTHEST / self._EXACT)
        far = self._EXACT + (octaves * (self._BUCKETS_A_SIDE - self._EXACT)).astype(int)
        bucket = np.where(distance < self._EXACT, distance, np.minimum(far, self._BUCKETS_A_SIDE - 1))
        bucket += (offset > 0) * self._BUCKETS_A_SIDE
        by_offset = np.ascontiguousarray(table.take(bucket, axis=0, mode="clip").T)
        # [head, query, key], as a view in which each query's row is the one above it, shifted by one.
        self.values: Floats = sliding_window_view(by_offset, max_length, axis=1)[:, ::-1]
