"""The small linear layers of a task's head. They stay resident."""

from collections.abc import Sequence

import numpy as np

from memfit.memory.sizes import KIB
from memfit.models.families.spec import DenseSpec
from memfit.models.weights import Floats, Weights
from memfit.runtime.kernels import graphs
from memfit.runtime.kernels.onnx_runtime import Graph

_SESSION_BYTES = 128 * KIB


def dense_bytes(spec: DenseSpec) -> int:
    return 4 * spec.outputs * (spec.inputs + 3) + _SESSION_BYTES


def inner_row_bytes(specs: Sequence[DenseSpec]) -> int:
    """What a row takes on its way through all but the last of these layers."""
    return sum(8 * spec.outputs for spec in specs[:-1])


class Dense:
    """Runs on the runtime, not on numpy, whose BLAS would start threads and buffers of its own."""

    def __init__(self, spec: DenseSpec, weights: Weights) -> None:
        self._spec = spec
        bias = weights.read(f"{spec.name}.bias", (spec.outputs,)) if spec.bias else None
        self._weights = {
            "dense.weight": weights.read(f"{spec.name}.weight", (spec.outputs, spec.inputs)),
            "dense.bias": np.zeros(spec.outputs, np.float32) if bias is None else bias,
        }
        nodes = [graphs.linear("dense", "rows", "product")]
        if spec.activation:
            nodes.append(graphs.activation(spec.activation, "product", "activated"))
        if norm := spec.norm:
            for part in ("weight", "bias")[: 1 + norm.bias]:
                self._weights[f"norm.{part}"] = weights.read(f"{norm.name}.{part}", (spec.outputs,))
            nodes.append(graphs.layer_norm("norm", nodes[-1].output, "normed", norm.epsilon, norm.bias))
        self._results, self._graph = [node.output for node in nodes], Graph(nodes)

    def __call__(self, rows: Floats) -> Floats:
        # Each step writes to the array that the one before it did not.
        turns = [np.empty((len(rows), self._spec.outputs), np.float32) for _ in self._results[:2]]
        results = {name: turns[step % 2] for step, name in enumerate(self._results)}
        self._graph.run({**self._weights, "rows": np.ascontiguousarray(rows), **results})
        return results[self._results[-1]]
