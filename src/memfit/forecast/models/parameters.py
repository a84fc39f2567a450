"""A forecaster's weights: laid out once for fast products, or read again for each."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from memfit.memory.allocator import trim
from memfit.memory.buffers import allocate
from memfit.models.weights import Floats, Weights
from memfit.runtime.kernels import PackedLinear, softmax

Shape = tuple[int, ...]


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
        return sum(map(PackedLinear.held_bytes, packed)) + 4 * sum(map(math.prod, plain.values()))

    def loading_bytes(self, resident: bool) -> int:
        """A matrix as it was read, and what packing it takes."""
        if not resident and not self.looped:
            return 0
        return 4 * self.largest_floats + PackedLinear.packing_bytes((self.largest_floats,))


class ForecasterWeights:
    """Shared by all threads. It closes `weights`."""

    def __init__(self, tensors: Tensors, weights: Weights, resident: bool) -> None:
        self.tensors, self.weights = tensors, weights
        try:
            for name, shape in (tensors.products | tensors.matrices | tensors.small).items():
                weights.require(name, shape)
            plain = tensors.small | tensors.matrices if resident else tensors.small
            self.arrays: Mapping[str, Floats] = {
                name: weights.read(name, shape) for name, shape in plain.items()
            }
            self.packed = self._pack(resident)
        except BaseException:
            weights.close()
            raise
        # The kernels take 1 MiB at their first use. Taken now, a server's forked workers share it.
        softmax(np.zeros(1, np.float32))

    def _pack(self, resident: bool) -> dict[str, PackedLinear]:
        tensors, packed = self.tensors, {}
        buffer = allocate(tensors.largest_floats)
        for name, shape in tensors.products.items():
            if resident or name in tensors.looped:
                matrix = buffer[: math.prod(shape)].reshape(shape)
                self.weights.read_into(name, matrix)
                packed[name] = PackedLinear(matrix, self.arrays.get(name.removesuffix("weight") + "bias"))
                trim()
        return packed

    def close(self) -> None:
        self.weights.close()
