"""Running one layer over one tile, inside one thread's scratch buffer."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from memfit.backends.crew import Call
from memfit.backends.encoder import graphs
from memfit.backends.encoder.costs import TILE_TOKENS, EncoderCosts, aligned
from memfit.backends.encoder.embeddings import DistanceBias
from memfit.backends.encoder.runtime import Graph, allocate
from memfit.backends.tiles import Group, Tile
from memfit.models.weights import Floats, Weights


@dataclass(frozen=True)
class Layer:
    projections: Graph
    after_attention: Graph
    weights: Mapping[str, Floats]  # given at each run; empty where the graphs hold their own


class LayerBuffer:
    """Room for one layer's weights."""

    def __init__(self, costs: EncoderCosts, weights: Weights) -> None:
        self._spec, self._weights = costs.spec, weights
        self.arrays: dict[str, Floats] = {}
        rest = allocate(costs.layer_floats)
        for role, (_, shape) in self._spec.layer_tensors(0).items():
            self.arrays[role] = rest[: math.prod(shape)].reshape(shape)
            rest = rest[aligned(math.prod(shape)) :]

    def load(self, number: int, role: str) -> None:
        self._weights.read_into(self._spec.layer_tensors(number)[role][0], self.arrays[role])

    def resident_layer(self, number: int) -> Layer:
        for role in self.arrays:
            self.load(number, role)
        nodes = graphs.projections(), graphs.after_attention(self._spec)
        return Layer(Graph(nodes[0], self.arrays), Graph(nodes[1], self.arrays), {})

    def streamed_layer(self) -> Layer:
        """A layer that is whichever one was loaded last."""
        return Layer(Graph(graphs.projections()), Graph(graphs.after_attention(self._spec)), self.arrays)


class Attention:
    """It has no weights of a layer, so the calls made for a tile serve in every layer."""

    def __init__(self, costs: EncoderCosts, weights: Weights) -> None:
        self._spec = spec = costs.spec
        scores, mix = graphs.attention_scores(spec), graphs.attention_mix()
        self._bias = DistanceBias(spec, weights, costs.max_length).values if spec.distance_buckets else None
        self._scores = None if self._bias is None else Graph(scores)
        self._mix = Graph(mix if self._scores else scores + mix)

    def calls(self, group: Group, projected: Floats, out: Floats, spare: Floats) -> Iterator[Call]:
        """These fill `out` with the context of the group's leading positions."""
        heads, length = self._spec.heads, group.length
        width, batch = self._spec.hidden // heads, len(group.members) * heads
        query, key, value = projected[:, group.start : group.end].reshape(3, length, batch, width)
        context = out.reshape(-1, batch, width)
        # As many queries at once as there is room to score, so memory grows in line with length.
        blocks = -(-len(context) // (len(spare) // (batch * (length + width))))
        step = -(-len(context) // blocks)
        for start in range(0, len(context), step):
            end = min(start + step, len(context))
            cells = batch * (end - start)
            scores = spare[: cells * length].reshape(batch, -1, length)
            arrays = {
                "query": query[start:end],
                "key": key,
                "value": value,
                "scores": scores,
                "shares": scores,
                "by_head": spare[cells * length : cells * (length + width)].reshape(batch, -1, width),
                "context": context[start:end],
            }
            if self._scores and self._bias is not None:
                yield self._scores.bind(arrays)
                by_sequence = scores.reshape(-1, heads, end - start, length)
                yield partial(np.add, by_sequence, self._bias[:, start:end, :length], out=by_sequence)
            yield self._mix.bind(arrays)


class TileRun:
    """One tile's states, and where each value of a layer lies in one thread's scratch buffer.

    With `first_only`, only each sequence's first token is finished, in the leading rows of the states.
    """

    def __init__(
        self, attention: Attention, inner: int, tile: Tile, states: Floats, scratch: Floats, first_only: bool
    ) -> None:
        projected = scratch[: 3 * states.size].reshape(3, *states.shape)
        self._projections = dict(zip(("states", "query", "key", "value"), (states, *projected), strict=True))
        context, rows = projected[0], 0  # it overwrites queries that have been used
        self._attention: list[Call] = []
        for group in tile.groups:
            kept = slice(rows, rows + len(group.members) * (1 if first_only else group.length))
            self._attention += attention.calls(group, projected, context[kept], scratch[projected.size :])
            if first_only:
                self._attention.append(partial(np.copyto, states[kept], group.view(states)[0]))
            rows = kept.stop
        blocks = (slice(start, min(start + TILE_TOKENS, rows)) for start in range(0, rows, TILE_TOKENS))
        self._blocks = [
            _block(context[block], states[block], scratch[states.size :], inner) for block in blocks
        ]

    def run(self, layer: Layer) -> None:
        """Replace the states by the layer's output."""
        layer.projections.run({**layer.weights, **self._projections})
        for call in self._attention:
            call()
        for block in self._blocks:
            layer.after_attention.run({**layer.weights, **block})


def _block(context: Floats, states: Floats, spare: Floats, inner: int) -> dict[str, Floats]:
    rows, narrow = len(states), 2 * states.size
    total, middle = spare[:narrow].reshape(2, *states.shape)
    expanded, activated = spare[narrow : narrow + 2 * rows * inner].reshape(2, rows, inner)
    return {
        **dict.fromkeys(("mixed", "mixed_sum", "shrunk", "shrunk_sum"), total),
        "context": context,
        "states": states,
        "middle": middle,
        "expanded": expanded,
        "activated": activated,
        "new_states": states,
    }
