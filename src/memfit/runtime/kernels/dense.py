"""The small linear layers of a task's head. They stay resident."""

from collections.abc import Sequence

import numpy as np

from memfit.memory.sizes import KIB
from memfit.models.families.spec import DenseSpec
from memfit.models.weights import Floats, Weights
from memfit.runtime.kernels.operands import Count, Matrix, packed_floats
from memfit.runtime.kernels.operations import resident
from memfit.runtime.kernels.program import Program


def dense_bytes(spec: DenseSpec) -> int:
    """With the rows that pass through the loading thread's room as it is packed."""
    return 4 * (packed_floats(spec.outputs, spec.inputs) + 3 * spec.outputs + 16 * spec.inputs) + 8 * KIB


def inner_row_bytes(specs: Sequence[DenseSpec]) -> int:
    """What a row takes on its way through all but the last of these layers."""
    return sum(4 * spec.outputs for spec in specs[:-1])


class Dense:
    def __init__(self, spec: DenseSpec, weights: Weights) -> None:
        def vector(name: str) -> Floats:
            return weights.read(name, (spec.outputs,))

        self._spec, norm = spec, spec.norm
        self._bias = vector(f"{spec.name}.bias") if spec.bias else None
        stored = weights.require(f"{spec.name}.weight", (spec.outputs, spec.inputs))
        (self._matrix,) = resident([Matrix.stored(stored)])
        self._gain = vector(f"{norm.name}.weight") if norm else None
        self._shift = vector(f"{norm.name}.bias") if norm and norm.bias else None

    def __call__(self, rows: Floats) -> Floats:
        spec, program, count = self._spec, Program(), Count(len(rows))
        out = np.empty((len(rows), spec.outputs), np.float32)
        program.product(count, rows, self._matrix, self._bias, out, spec.activation)
        if spec.norm:
            program.norm(count, out, self._gain, self._shift, spec.norm.epsilon, out)
        program.run()
        return out
