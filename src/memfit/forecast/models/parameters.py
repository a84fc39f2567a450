"""A forecaster's weights: packed once, or read a slab at a time for each product."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from memfit.memory.buffers import aligned
from memfit.models.weights import Floats, Weights
from memfit.runtime.kernels import Matrix, packed_floats, product_room_bytes, resident

Shape = tuple[int, ...]


@dataclass
class Tensors:
    """All that a model reads from its checkpoint, by name."""

    products: dict[str, Shape] = field(default_factory=dict)  # matrices that `Workspace.linear` applies
    matrices: dict[str, Shape] = field(default_factory=dict)  # those that are used as they are stored
    small: dict[str, Shape] = field(default_factory=dict)
    looped: set[str] = field(default_factory=set)  # products that run too often to be read each time
    on_demand: set[str] = field(default_factory=set)  # those that only some jobs use, and that are never held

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
    def matrix_floats(self) -> int:
        """Of the largest that is used as it is stored."""
        return max(map(math.prod, self.matrices.values()), default=0)

    def held(self, is_resident: bool) -> tuple[dict[str, Shape], dict[str, Shape]]:
        """Those that are packed, and those that are held as they are."""
        kept = self.products.keys() - self.on_demand if is_resident else self.looped
        packed = {name: shape for name, shape in self.products.items() if name in kept}
        return packed, self.small | self.matrices if is_resident else self.small

    def held_bytes(self, is_resident: bool) -> int:
        packed, plain = self.held(is_resident)
        floats = sum(aligned(packed_floats(outputs, inputs)) for outputs, inputs in packed.values())
        return 4 * (floats + sum(map(math.prod, plain.values())))

    def room_bytes(self, streamed: bool) -> int:
        """What a thread takes for its products."""
        return max(product_room_bytes(inputs, streamed=streamed) for _, inputs in self.products.values())


class ForecasterWeights:
    """Shared by all threads. It closes `weights`."""

    def __init__(self, tensors: Tensors, weights: Weights, is_resident: bool) -> None:
        self.tensors, self.weights = tensors, weights
        packed, plain = tensors.held(is_resident)
        try:
            every = tensors.products | tensors.matrices | tensors.small
            stored = {name: weights.require(name, shape) for name, shape in every.items()}
            self.arrays: Mapping[str, Floats] = {
                name: weights.read(name, shape) for name, shape in plain.items()
            }
            self.products = {name: Matrix.stored(stored[name]) for name in tensors.products}
            self.products.update(zip(packed, resident([self.products[name] for name in packed]), strict=True))
        except BaseException:
            weights.close()
            raise

    def close(self) -> None:
        self.weights.close()
