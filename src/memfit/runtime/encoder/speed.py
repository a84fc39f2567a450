"""How fast this machine runs an encoder, for a dry run's estimate of the time."""

import time

import numpy as np

from memfit.runtime.kernels import graphs
from memfit.runtime.kernels.onnx_runtime import Graph

_SIDE = 384
_SHARE_OF_PRODUCTS = 0.8  # a whole job's rate against that of its matrix products alone


def flops_a_second() -> float:
    """For one thread."""
    graph = Graph([graphs.linear("probe", "rows", "product")])
    square, product = np.ones((2, _SIDE, _SIDE), np.float32)
    arrays = {"rows": square, "probe.weight": square, "probe.bias": square[0], "product": product}
    timings = []
    for _ in range(15):
        started = time.perf_counter()
        graph.run(arrays)
        timings.append(time.perf_counter() - started)
    return _SHARE_OF_PRODUCTS * 2 * _SIDE**3 / sorted(timings)[len(timings) // 2]
