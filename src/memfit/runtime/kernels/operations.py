"""Single operations, on the calling thread. numpy's BLAS would start threads and buffers of its own."""

import time
from collections.abc import Sequence

import numpy as np

from memfit.memory.buffers import Scratch, aligned, allocate
from memfit.models.weights import Floats
from memfit.runtime.kernels.operands import Count, Matrix, input_floats
from memfit.runtime.kernels.program import Program

_PROBE_SIDE = 384
# A whole job's rate against that of its matrix products alone.
_SHARE_OF_PRODUCTS = {"float32": 0.9, "int16": 0.85, "int8": 0.75}


def linear(
    x: Floats,
    matrix: Matrix,
    bias: Floats | None,
    out: Floats,
    activation: str | None = None,
    merge: str = "store",
) -> None:
    program = Program()
    program.product(Count(len(x)), x, matrix, bias, out, activation, merge)
    program.run()


def pack_into(program: Program, matrices: Sequence[Matrix]) -> list[Matrix]:
    """The matrices as they are once `program` has run: resident, in one buffer."""
    room = Scratch(allocate(sum(aligned(matrix.packed_floats) for matrix in matrices)))
    return [program.pack(matrix, room.take(matrix.packed_floats)) for matrix in matrices]


def resident(matrices: Sequence[Matrix]) -> list[Matrix]:
    packed = pack_into(program := Program(), matrices)
    program.run()
    return packed


def flops_a_second(dtype: str = "float32") -> float:
    """Of one thread of a whole job on this machine, for a dry run's estimate of the time."""
    square, product = np.ones((2, _PROBE_SIDE, _PROBE_SIDE), np.float32)
    rows = np.zeros((_PROBE_SIDE, input_floats(_PROBE_SIDE, dtype)), np.float32)
    (matrix,), timings = resident([Matrix.of(square, dtype)]), []
    for _ in range(15):
        started = time.perf_counter()
        linear(rows, matrix, None, product)
        timings.append(time.perf_counter() - started)
    return _SHARE_OF_PRODUCTS[dtype] * 2 * _PROBE_SIDE**3 / sorted(timings)[len(timings) // 2]
