"""The small linear layers of a task's head. They stay resident."""

import numpy as np

from memfit.backends.encoder import graphs
from memfit.backends.encoder.runtime import Graph
from memfit.memory.sizes import KIB
from memfit.models.architectures.spec import DenseSpec
from memfit.models.weights import Floats, Weights

_SESSION_BYTES = 128 * KIB


def dense_bytes(spec: DenseSpec) -> int:
    return 4 * spec.outputs * (spec.inputs + 1) + _SESSION_BYTES


class Dense:
    """Runs on the runtime, not on numpy, whose BLAS would start threads and buffers of its own."""

    def __init__(self, spec: DenseSpec, weights: Weights) -> None:
        self._spec = spec
        bias = weights.read(f"{spec.name}.bias", (spec.outputs,)) if spec.bias else None
        self._weights = {
            "dense.weight": weights.read(f"{spec.name}.weight", (spec.outputs, spec.inputs)),
            "dense.bias": np.zeros(spec.outputs, np.float32) if bias is None else bias,
        }
        after = [graphs.activation(spec.activation, "product", "activated")] if spec.activation else []
        self._graph = Graph([graphs.linear("dense", "rows", "product"), *after])

    def __call__(self, rows: Floats) -> Floats:
        product = np.empty((len(rows), self._spec.outputs), np.float32)
        result = np.empty_like(product) if self._spec.activation else product
        self._graph.run(
            {**self._weights, "rows": np.ascontiguousarray(rows), "product": product, "activated": result}
        )
        return result
