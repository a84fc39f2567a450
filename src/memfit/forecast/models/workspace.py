"""One thread's scratch memory, and the operations that forecasters are written in."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Final

from memfit.forecast.models.parameters import ForecasterWeights
from memfit.memory.buffers import Scratch, allocate
from memfit.models.weights import Floats
from memfit.runtime.kernels import Count, Program, linear
from memfit.runtime.runner import Wave

_ALIGNING_FLOATS: Final = 16 << 10  # lost between the arrays


class Workspace(Scratch):
    """Results are taken from the scratch. Nothing large is allocated elsewhere, so the plan is its size."""

    def __init__(self, parameters: ForecasterWeights, floats: int, rows: int) -> None:
        """`rows` is the most that a tile has."""
        super().__init__(allocate(floats + _ALIGNING_FLOATS))
        self.rows, self._parameters = rows, parameters
        self._streamed = allocate(parameters.tensors.matrix_floats)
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
        shape = parameters.tensors.matrices[name]
        matrix = self._streamed[: math.prod(shape)].reshape(shape)
        parameters.weights.read_into(name, matrix)
        return matrix

    def linear(
        self,
        name: str,
        x: Floats,
        out: Floats | None = None,
        activation: str | None = None,
        merge: str = "store",
    ) -> Floats:
        if self._wave:
            self._wave.check()
        matrix = self._parameters.products[f"{name}.weight"]
        out = self.take(len(x), matrix.outputs) if out is None else out
        linear(x, matrix, self._parameters.arrays.get(f"{name}.bias"), out, activation, merge)
        return out

    def add_linear(self, name: str, x: Floats, total: Floats) -> None:
        self.linear(name, x, total, merge="add")

    def silu(self, x: Floats) -> Floats:
        """In place."""
        program = Program()
        program.activate(Count(len(x)), x, "silu", x)
        program.run()
        return x

    def layer_norm(self, name: str | None, x: Floats, epsilon: float = 1e-5) -> Floats:
        """Without a name it has no weights."""
        out, program = self.take(*x.shape), Program()
        gain, bias = (self.tensor(f"{name}.{part}") if name else None for part in ("weight", "bias"))
        program.norm(Count(len(x)), x, gain, bias, epsilon, out)
        program.run()
        return out

    def rms_norm(self, name: str, x: Floats, epsilon: float, out: Floats | None = None) -> Floats:
        out, program = self.take(*x.shape) if out is None else out, Program()
        program.norm(Count(len(x)), x, self.tensor(f"{name}.weight"), None, epsilon, out, centred=False)
        program.run()
        return out

    def residual_block(self, name: str, x: Floats, activation: str = "relu") -> Floats:
        out = self.linear(f"{name}.residual_layer", x)
        with self.frame():
            hidden = self.linear(f"{name}.hidden_layer", x, activation=activation)
            self.add_linear(f"{name}.output_layer", hidden, out)
        return out
