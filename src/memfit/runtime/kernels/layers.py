"""A layer's weights, and the graphs that use them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from memfit.job.thread_pool import Call
from memfit.memory.allocator import trim
from memfit.memory.buffers import Scratch, allocate
from memfit.models.families.spec import AttentionSpec, Tensor
from memfit.models.weights import Weights
from memfit.runtime.kernels import graphs, int8
from memfit.runtime.kernels.attention import Attention
from memfit.runtime.kernels.embeddings import outer_norm
from memfit.runtime.kernels.footprint import EncoderCosts
from memfit.runtime.kernels.onnx_runtime import Arrays, Graph
from memfit.runtime.kernels.placement import place_weights
from memfit.runtime.kernels.protobuf import Node

_SHARED_GRAPHS_ROLES = ("attention_norm.", "query_norm.", "key_norm.")


@dataclass(frozen=True)
class Products:
    queries: Graph
    keys_and_values: Graph
    after_attention: Graph


@dataclass(frozen=True)
class Layer:
    """Ready for a `TileRun` or a `BlockRun`. Its fields are for this package alone."""

    attention: AttentionSpec
    has_entry_norm: bool
    entry: Graph | None
    turns: dict[str, Graph]  # for `query` and `key`
    products: Products
    last_norm: Graph | None  # of the whole model, after its last layer
    weights: Arrays  # given at each run: those that the graphs do not hold


class Layers:
    """Makes a model's layers. They share the graphs that have no matrices."""

    def __init__(self, costs: EncoderCosts, weights: Weights) -> None:
        self.costs, self.weights, self._spec = costs, weights, costs.spec
        spec = costs.spec
        self.tensors: list[dict[str, Tensor]] = []
        for number in range(spec.layers):
            self.tensors.append(spec.layer_tensors(number))
            for tensor in self.tensors[-1].values():
                weights.require(tensor.name, tensor.stored_shape)
        self._nodes = graphs.LayerNodes(spec, costs.int8)
        self._spreader = _graph(int8.spread("rows"), {}) if costs.int8 else None
        self._entries = {
            has_norm: _graph(nodes, {})
            for has_norm in set(map(self._has_entry_norm, range(spec.layers)))
            if (nodes := self._nodes.entry(has_norm))
        }
        turned = ("query", "key") if spec.attention[0].rotary else ()
        self._turns = {role: Graph(graphs.turn(spec, role)) for role in turned}
        self._last_norm = outer_norm(spec, weights, "last_norm")
        self.attention = Attention(spec, weights, costs.max_length)

    def resident(self) -> list[Layer]:
        """All of them, with their matrices laid out for faster products."""
        buffer, layers = self.buffer(), []
        for number, tensors in enumerate(self.tensors):
            for role in tensors:
                self.load(buffer, number, role)
            norms = {
                role: array.copy() for role, array in buffer.items() if role.startswith(_SHARED_GRAPHS_ROLES)
            }
            layers.append(self.layer(number, self.products(buffer), norms))
            trim()
        return layers

    def buffer(self) -> Arrays:
        return place_weights(self._spec, self.costs.int8, Scratch(allocate(self.costs.layer_floats)))

    def load(self, buffer: Arrays, number: int, role: str) -> None:
        tensor = self.tensors[number][role]
        if buffer[role].dtype == np.int8:
            spreader = self._spreader if self._nodes.takes_spread(role.removesuffix(".weight")) else None
            int8.convert(self.weights, tensor, buffer[role], buffer[int8.scales_of(role)], spreader)
        else:
            self.weights.read_into(tensor.name, buffer[role][..., : tensor.shape[-1]], tensor.first_row)

    def products(self, constants: Arrays) -> Products:
        nodes = self._nodes
        parts = nodes.queries(), nodes.keys_and_values(), nodes.after_attention()
        return Products(*(_graph(part, constants) for part in parts))

    def layer(self, number: int, products: Products, weights: Arrays) -> Layer:
        has_norm = self._has_entry_norm(number)
        last_norm = self._last_norm if number == self._spec.layers - 1 else None
        kind = self._spec.attention_of(number)
        return Layer(kind, has_norm, self._entries.get(has_norm), self._turns, products, last_norm, weights)

    def _has_entry_norm(self, number: int) -> bool:
        return self._spec.pre_norm and "attention_norm.weight" in self.tensors[number]


class LayerStream:
    """Room for one layer, which each takes in turn."""

    def __init__(self, layers: Layers) -> None:
        self._layers, self._buffer, self._products = layers, layers.buffer(), layers.products({})

    def reads(self, number: int) -> Iterator[Call]:
        """These put a layer's weights in the room. They may run side by side."""
        layers = self._layers
        return (partial(layers.load, self._buffer, number, role) for role in layers.tensors[number])

    def layer(self, number: int) -> Layer:
        """It lasts until the next layer's reads begin."""
        return self._layers.layer(number, self._products, self._buffer)

    def prefetch(self, number: int) -> None:
        self._layers.weights.prefetch({tensor.name for tensor in self._layers.tensors[number].values()})


def _graph(nodes: list[Node], constants: Arrays) -> Graph:
    return Graph(nodes, {**int8.CONSTANTS, **constants})
