"""Running one layer over one tile, inside one thread's scratch buffer."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from memfit.backends.encoder import graphs
from memfit.backends.encoder.costs import TILE_TOKENS, EncoderCosts, aligned
from memfit.backends.encoder.embeddings import DistanceBias
from memfit.backends.encoder.runtime import Graph, allocate
from memfit.backends.encoder.tiles import Group, Tile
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


class LayerRunner:
    def __init__(self, costs: EncoderCosts, weights: Weights) -> None:
        self._spec = spec = costs.spec
        scores, mix = graphs.attention_scores(spec), graphs.attention_mix()
        self._bias = DistanceBias(spec, weights, costs.max_length).values if spec.distance_buckets else None
        self._scores = None if self._bias is None else Graph(scores)
        self._mix = Graph(mix if self._scores else scores + mix)

    def run(self, layer: Layer, tile: Tile, states: Floats, scratch: Floats, first_only: bool) -> None:
        """Replace `states` by the layer's output.

        With `first_only`, only each sequence's first token is finished, in the leading rows of `states`.
        """
        query, key, value = scratch[: 3 * states.size].reshape(3, *states.shape)
        layer.projections.run({**layer.weights, "states": states, "query": query, "key": key, "value": value})
        spare, rows = scratch[3 * states.size :], 0
        for group in tile.groups:
            # The context overwrites queries that have been used.
            count = len(group.members) * (1 if first_only else group.length)
            self._attend(group, query, key, value, query[rows : rows + count], spare)
            if first_only:
                states[rows : rows + count] = group.view(states)[0]
            rows += count
        for start in range(0, rows, TILE_TOKENS):
            block = slice(start, min(start + TILE_TOKENS, rows))
            self._finish(layer, query[block], states[block], scratch[states.size :])

    def _attend(
        self, group: Group, query: Floats, key: Floats, value: Floats, out: Floats, spare: Floats
    ) -> None:
        heads, length = self._spec.heads, group.length
        width, batch = self._spec.hidden // heads, len(group.members) * heads
        query, key, value = (group.view(rows).reshape(length, batch, width) for rows in (query, key, value))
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
                self._scores.run(arrays)
                by_sequence = scores.reshape(-1, heads, end - start, length)
                np.add(by_sequence, self._bias[:, start:end, :length], out=by_sequence)
            self._mix.run(arrays)

    def _finish(self, layer: Layer, context: Floats, states: Floats, spare: Floats) -> None:
        rows, narrow = len(states), 2 * states.size
        total, middle = spare[:narrow].reshape(2, *states.shape)
        expanded, activated = spare[narrow : narrow + 2 * rows * self._spec.inner].reshape(2, rows, -1)
        layer.after_attention.run(
            {
                **layer.weights,
                **dict.fromkeys(("mixed", "mixed_sum", "shrunk", "shrunk_sum"), total),
                "context": context,
                "states": states,
                "middle": middle,
                "expanded": expanded,
                "activated": activated,
                "new_states": states,
            }
        )
