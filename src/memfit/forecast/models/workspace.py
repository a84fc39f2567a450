"""One thread's scratch memory, and the operations that forecasters are written in."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Final

import numpy as np

from memfit.forecast.models.parameters import ForecasterWeights
from memfit.memory.buffers import Scratch, allocate
from memfit.models.weights import Floats
from memfit.runtime import kernels
from memfit.runtime.runner import Wave

_ALIGNING_FLOATS: Final = 16 << 10  # lost between the arrays


class Workspace(Scratch):
    """Results are taken from the scratch. Nothing large is allocated elsewhere, so the plan is its size."""

    def __init__(self, parameters: ForecasterWeights, floats: int, rows: int) -> None:
        """`rows` is the most that a tile has."""
        super().__init__(allocate(floats + _ALIGNING_FLOATS))
        self.rows, self._parameters = rows, parameters
        self._streamed = allocate(parameters.tensors.largest_floats)
        self._wave: Wave[Any] | None = None

    @contextmanager
    def serving(self, wave: Wave[Any]) -> Iterator[None]:
        """One pass of the model, which stops at its next product once `wave` is cancelled."""
        self.reset()
        self._wave = wave
        try:
            yield
        finally:
            self._wave = None

    def tensor(self, name: str) -> Floats:
        """A streamed matrix lasts only until the next one is asked for."""
        parameters = self._parameters
        if (held := parameters.arrays.get(name)) is not None:
            return held
        shape = parameters.tensors.products.get(name) or parameters.tensors.matrices[name]
        matrix = self._streamed[: math.prod(shape)].reshape(shape)
        parameters.weights.read_into(name, matrix)
        return matrix

    def linear(self, name: str, x: Floats, out: Floats | None = None) -> Floats:
        if self._wave:
            self._wave.check()
        parameters, weight = self._parameters, f"{name}.weight"
        out = self.take(len(x), parameters.tensors.products[weight][0]) if out is None else out
        if packed := parameters.packed.get(weight):
            packed(x, out)
        else:
            kernels.linear(x, self.tensor(weight), parameters.arrays.get(f"{name}.bias"), out)
        return out

    def add_linear(self, name: str, x: Floats, total: Floats) -> None:
        with self.frame():
            total += self.linear(name, x)

    def relu(self, x: Floats) -> Floats:
        return np.maximum(x, 0, out=x)

    def silu(self, x: Floats) -> Floats:
        out = self.take(*x.shape)
        kernels.silu(x, out)
        return out

    def layer_norm(self, name: str | None, x: Floats, epsilon: float = 1e-5) -> Floats:
        """Without a name it has no weights."""
        out, width = self.take(*x.shape), x.shape[-1]
        weight = self.tensor(f"{name}.weight") if name else np.ones(width, np.float32)
        bias = self.tensor(f"{name}.bias") if name else np.zeros(width, np.float32)
        kernels.layer_norm(x, weight, bias, epsilon, out)
        return out

    def rms_norm(self, name: str, x: Floats, epsilon: float, out: Floats | None = None) -> Floats:
        out = self.take(*x.shape) if out is None else out
        np.multiply(x, 1 / np.sqrt(np.vecdot(x, x) / x.shape[1] + epsilon)[:, None], out=out)
        out *= self.tensor(f"{name}.weight")
        return out

    def residual_block(self, name: str, x: Floats, silu: bool = False) -> Floats:
        out = self.linear(f"{name}.residual_layer", x)
        with self.frame():
            hidden = self.linear(f"{name}.hidden_layer", x)
            self.add_linear(f"{name}.output_layer", self.silu(hidden) if silu else self.relu(hidden), out)
        return out
