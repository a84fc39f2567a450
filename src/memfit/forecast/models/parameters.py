"""A forecaster's weights: laid out once for fast products, or read again for each."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Final

from memfit.memory.allocator import trim
from memfit.memory.sizes import KIB
from memfit.models.weights import Floats, Weights
from memfit.runtime.kernels import graphs
from memfit.runtime.kernels.onnx_runtime import Graph, allocate
from memfit.runtime.kernels.protobuf import Node

Shape = tuple[int, ...]

# `benchmarks/forecast.py` shows how far plans are from measured peaks.
_SESSION_BYTES: Final = 96 * KIB
_PACKED_SIDE: Final = 16  # the runtime pads a matrix's outputs to a multiple of this


@dataclass
class Tensors:
    """All that a model reads from its checkpoint, by name."""

    products: dict[str, Shape] = field(default_factory=dict)  # matrices that `Workspace.linear` applies
    matrices: dict[str, Shape] = field(default_factory=dict)  # those that are used as they are stored
    small: dict[str, Shape] = field(default_factory=dict)
    looped: set[str] = field(default_factory=set)  # products that run too often to be read each time

    def linear(self, name: str, inputs: int, outputs: int, bias: bool = False, looped: bool = False) -> None:
        self.products[f"{name}.weight"] = outputs, inputs
        if bias:
            self.small[f"{name}.bias"] = (outputs,)
        if looped:
            self.looped.add(f"{name}.weight")

    def norm(self, name: str, width: int, bias: bool = False) -> None:
        for part in ("weight", "bias")[: 1 + bias]:
            self.small[f"{name}.{part}"] = (width,)

    def residual_block(self, name: str, inputs: int, inner: int, outputs: int) -> None:
        self.linear(f"{name}.hidden_layer", inputs, inner, bias=True)
        self.linear(f"{name}.output_layer", inner, outputs, bias=True)
        self.linear(f"{name}.residual_layer", inputs, outputs, bias=True)

    @property
    def largest_floats(self) -> int:
        return max(map(math.prod, (self.products | self.matrices).values()))

    def held_bytes(self, resident: bool) -> int:
        packed = [shape for name, shape in self.products.items() if resident or name in self.looped]
        plain = self.small | self.matrices if resident else self.small
        floats = sum((outputs + -outputs % _PACKED_SIDE) * inputs for outputs, inputs in packed)
        return 4 * (floats + sum(map(math.prod, plain.values()))) + _SESSION_BYTES * len(packed)

    def loading_bytes(self, resident: bool) -> int:
        """A matrix as it was read, and the runtime's copy of it before that is laid out."""
        return 2 * 4 * self.largest_floats if resident or self.looped else 0


def _product(bias: bool) -> list[Node]:
    return [Node("Gemm", ("x", "weight", "bias")[: 2 + bias], "y", {"transB": 1})]


class ForecasterWeights:
    """Shared by all threads. It closes `weights`."""

    def __init__(self, tensors: Tensors, weights: Weights, resident: bool) -> None:
        self.tensors, self.weights = tensors, weights
        try:
            for name, shape in (tensors.products | tensors.matrices | tensors.small).items():
                weights.require(name, shape)
            self.packed = self._pack(resident)
            plain = tensors.small | tensors.matrices if resident else tensors.small
            self.arrays: Mapping[str, Floats] = {
                name: weights.read(name, shape) for name, shape in plain.items()
            }
        except BaseException:
            weights.close()
            raise
        self.product = {bias: Graph(_product(bias)) for bias in (False, True)}
        self.silu = Graph([graphs.activation("silu", "x", "y")])
        self.softmax = Graph([Node("Softmax", ("x",), "y")])
        self.norms = {
            epsilon: Graph([Node("LayerNormalization", ("x", "weight", "bias"), "y", {"epsilon": epsilon})])
            for epsilon in (1e-5, 1e-6)
        }

    def _pack(self, resident: bool) -> dict[str, Graph]:
        tensors, packed = self.tensors, {}
        buffer = allocate(tensors.largest_floats)
        for name, shape in tensors.products.items():
            if resident or name in tensors.looped:
                matrix = buffer[: math.prod(shape)].reshape(shape)
                self.weights.read_into(name, matrix)
                has_bias = name.removesuffix("weight") + "bias" in tensors.small
                packed[name] = Graph(_product(has_bias), {"weight": matrix})
                trim()
        return packed

    def close(self) -> None:
        self.weights.close()
