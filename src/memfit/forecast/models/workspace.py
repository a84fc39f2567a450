"""One thread's scratch memory, and the operations that forecasters are written in."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

import numpy as np

from memfit.errors import MemfitError
from memfit.forecast.models.parameters import ForecasterWeights
from memfit.models.weights import Floats
from memfit.runtime.kernels.onnx_runtime import allocate

_ALIGNMENT: Final = 16
_ALIGNING_FLOATS: Final = 16 << 10  # lost between the arrays


class Abandoned(MemfitError):
    """The job no longer wants this tile."""


class Workspace:
    """A stack of arrays in one buffer. Nothing large is allocated elsewhere, so the plan is its size."""

    def __init__(self, parameters: ForecasterWeights, floats: int, rows: int) -> None:
        """`rows` is the most that a tile has."""
        self.rows, self.abandoned = rows, False
        self._parameters, self._buffer, self._used = parameters, allocate(floats + _ALIGNING_FLOATS), 0
        self._streamed = allocate(parameters.tensors.largest_floats)

    def take(self, *shape: int) -> Floats:
        """An array that lasts until the enclosing `frame` ends."""
        start, count = self._used, math.prod(shape)
        if start + count > len(self._buffer):
            raise MemfitError("a forecaster outgrew its planned buffer: this is a bug in memfit")
        self._used += count + -count % _ALIGNMENT
        return self._buffer[start : start + count].reshape(shape)

    @contextmanager
    def frame(self) -> Iterator[None]:
        used = self._used
        try:
            yield
        finally:
            self._used = used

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
        if self.abandoned:
            raise Abandoned
        parameters, weight = self._parameters, f"{name}.weight"
        out = self.take(len(x), parameters.tensors.products[weight][0]) if out is None else out
        arrays = {"x": x, "y": out}
        if (bias := parameters.arrays.get(f"{name}.bias")) is not None:
            arrays["bias"] = bias
        if packed := parameters.packed.get(weight):
            packed.run(arrays)
        else:
            parameters.product[bias is not None].run(arrays | {"weight": self.tensor(weight)})
        return out

    def add_linear(self, name: str, x: Floats, total: Floats) -> None:
        with self.frame():
            total += self.linear(name, x)

    def relu(self, x: Floats) -> Floats:
        return np.maximum(x, 0, out=x)

    def silu(self, x: Floats) -> Floats:
        out = self.take(*x.shape)
        self._parameters.silu.run({"x": x, "y": out})
        return out

    def softmax(self, x: Floats) -> None:
        self._parameters.softmax.run({"x": x, "y": x})

    def layer_norm(self, name: str | None, x: Floats, epsilon: float = 1e-5) -> Floats:
        """Without a name it has no weights."""
        out, width = self.take(*x.shape), x.shape[-1]
        weight = self.tensor(f"{name}.weight") if name else np.ones(width, np.float32)
        bias = self.tensor(f"{name}.bias") if name else np.zeros(width, np.float32)
        self._parameters.norms[epsilon].run({"x": x, "weight": weight, "bias": bias, "y": out})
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
