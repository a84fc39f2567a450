"""Single operations on contiguous float32 arrays. numpy's BLAS would start threads and buffers of its own."""

import math
import time
from functools import cache

import numpy as np

from memfit.memory.sizes import KIB
from memfit.models.weights import Floats
from memfit.runtime.kernels import graphs
from memfit.runtime.kernels.onnx_runtime import Graph
from memfit.runtime.kernels.protobuf import Node

# `benchmarks/forecast.py` shows how far plans are from measured peaks.
_SESSION_BYTES = 96 * KIB
_PACKED_SIDE = 16  # the runtime pads a matrix's outputs to a multiple of this

_PROBE_SIDE = 384
_SHARE_OF_PRODUCTS = 0.8  # a whole job's rate against that of its matrix products alone


def linear(x: Floats, weight: Floats, bias: Floats | None, out: Floats) -> None:
    """`x @ weight.T + bias`."""
    arrays = {"x": x, "linear.weight": weight, "out": out}
    _linear(bias is not None).run(arrays if bias is None else arrays | {"linear.bias": bias})


class PackedLinear:
    """`linear` with its own copy of the matrix, laid out once for faster products."""

    def __init__(self, weight: Floats, bias: Floats | None) -> None:
        self._bias = {} if bias is None else {"linear.bias": bias}
        self._graph = Graph(
            [graphs.linear("linear", "x", "out", bias is not None)], {"linear.weight": weight}
        )

    def __call__(self, x: Floats, out: Floats) -> None:
        self._graph.run({"x": x, "out": out, **self._bias})

    @staticmethod
    def held_bytes(shape: tuple[int, ...]) -> int:
        outputs, inputs = shape
        return 4 * (outputs + -outputs % _PACKED_SIDE) * inputs + _SESSION_BYTES

    @staticmethod
    def packing_bytes(shape: tuple[int, ...]) -> int:
        """While it is made: the runtime copies the matrix before it lays it out."""
        return 4 * math.prod(shape)


def layer_norm(x: Floats, weight: Floats, bias: Floats, epsilon: float, out: Floats) -> None:
    _layer_norm(epsilon).run({"x": x, "norm.weight": weight, "norm.bias": bias, "out": out})


def silu(x: Floats, out: Floats) -> None:
    _silu().run({"x": x, "out": out})


def softmax(x: Floats) -> None:
    """Over the last axis, in place."""
    _softmax().run({"x": x, "out": x})


def flops_a_second() -> float:
    """Of one thread of a whole job on this machine, for a dry run's estimate of the time."""
    square, product = np.ones((2, _PROBE_SIDE, _PROBE_SIDE), np.float32)
    timings = []
    for _ in range(15):
        started = time.perf_counter()
        linear(square, square, square[0], product)
        timings.append(time.perf_counter() - started)
    return _SHARE_OF_PRODUCTS * 2 * _PROBE_SIDE**3 / sorted(timings)[len(timings) // 2]


@cache
def _linear(has_bias: bool) -> Graph:
    return Graph([graphs.linear("linear", "x", "out", has_bias)])


@cache
def _layer_norm(epsilon: float) -> Graph:
    return Graph([graphs.layer_norm("norm", "x", "out", epsilon)])


@cache
def _silu() -> Graph:
    return Graph([graphs.activation("silu", "x", "out")])


@cache
def _softmax() -> Graph:
    return Graph([Node("Softmax", ("x",), "out")])
