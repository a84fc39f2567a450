"""A layer's weights, and the graphs that use them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memfit.models.families.spec import AttentionSpec, Tensor
from memfit.models.weights import Weights
from memfit.runtime.encoder.embeddings import outer_norm
from memfit.runtime.encoder.footprint import EncoderCosts, row_stride
from memfit.runtime.kernels import graphs, int8
from memfit.runtime.kernels.onnx_runtime import Arrays, Carver, Graph, allocate
from memfit.runtime.kernels.protobuf import Node

_SHARED_GRAPHS_ROLES = ("attention_norm.", "query_norm.", "key_norm.")


@dataclass(frozen=True)
class Products:
    queries: Graph
    keys_and_values: Graph
    after_attention: Graph


@dataclass(frozen=True)
class Layer:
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
        self._costs, self._weights, self._spec = costs, weights, costs.spec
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

    def buffer(self) -> dict[str, NDArray[Any]]:
        """Room for the weights of any one layer."""
        room, arrays = Carver(allocate(self._costs.layer_floats)), {}
        for role, tensor in self.tensors[-1].items():
            if len(tensor.shape) == 1:
                arrays[role] = room.take(*tensor.shape)
            elif self._costs.int8:
                arrays[role] = room.take(*reversed(tensor.shape), dtype=np.int8)
                arrays[_scales_of(role)] = room.take(tensor.shape[0])
            else:
                arrays[role] = room.take(tensor.shape[0], row_stride(tensor.shape[1]))
        return arrays

    def load(self, buffer: Arrays, number: int, role: str) -> None:
        tensor = self.tensors[number][role]
        if buffer[role].dtype == np.int8:
            spreader = self._spreader if self._nodes.takes_spread(role.removesuffix(".weight")) else None
            int8.convert(self._weights, tensor, buffer[role], buffer[_scales_of(role)], spreader)
        else:
            self._weights.read_into(tensor.name, buffer[role][..., : tensor.shape[-1]], tensor.first_row)

    def products(self, constants: Arrays) -> Products:
        nodes = self._nodes
        parts = nodes.queries(), nodes.keys_and_values(), nodes.after_attention()
        return Products(*(_graph(part, constants) for part in parts))

    def resident(self, buffer: Arrays, number: int) -> Layer:
        """It keeps nothing of `buffer`, which it passes through."""
        for role in self.tensors[number]:
            self.load(buffer, number, role)
        norms = {
            role: array.copy() for role, array in buffer.items() if role.startswith(_SHARED_GRAPHS_ROLES)
        }
        return self.layer(number, self.products(buffer), norms)

    def layer(self, number: int, products: Products, weights: Arrays) -> Layer:
        has_norm = self._has_entry_norm(number)
        last_norm = self._last_norm if number == self._spec.layers - 1 else None
        kind = self._spec.attention_of(number)
        return Layer(kind, has_norm, self._entries.get(has_norm), self._turns, products, last_norm, weights)

    def _has_entry_norm(self, number: int) -> bool:
        return self._spec.pre_norm and "attention_norm.weight" in self.tensors[number]


def _graph(nodes: list[Node], constants: Arrays) -> Graph:
    return Graph(nodes, {**int8.CONSTANTS, **constants})


def _scales_of(role: str) -> str:
    return role.replace(".weight", ".scales")
