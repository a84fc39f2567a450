"""Operands of odd shapes for the kernels, and ways to run a program."""

import math
import threading
from dataclasses import dataclass

import numpy as np
import orjson

from memfit.models.weights import Weights
from memfit.runtime.kernels import Count, Matrix, Pieces, Program, RelativePositions, input_floats, resident

_erf = np.vectorize(math.erf, otypes=[float])


def _sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


ACTIVATIONS = {
    None: lambda x: x,
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * _sigmoid(x),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
}
MERGES = {"store": lambda held, new: new, "add": np.add, "multiply": np.multiply}
STORED = ("F32", "F16", "BF16")

# Sizes of vectors, tiles, blocks and chunks, beside which mistakes gather.
_EDGES = (1, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 264, 384, 512, 528, 640, 768, 1152, 1536)


@dataclass
class Draw:
    """Seeded choices. An emulated CPU gets a `share` of the cases, and of the work in each."""

    rng: np.random.Generator
    share: float = 1

    def cases(self, count):
        return range(math.ceil(count * self.share))

    def one_of(self, choices):
        return list(choices)[self.rng.integers(len(choices))]

    def perhaps(self, value):
        return self.one_of([value, None])

    def size(self, most, least=1):
        near_edge = self.one_of([edge for edge in _EDGES if edge <= most]) + self.rng.integers(-1, 2)
        size = self.one_of([near_edge, self.rng.integers(most + 1), round(most ** self.rng.random())])
        return int(np.clip(size, least, most))

    def product_shape(self):
        """Rows, inputs and outputs."""
        while True:
            rows, inputs, outputs = self.size(600, least=0), self.size(2000), self.size(2000)
            if (rows + 20) * (inputs + 64) * (outputs + 16) < 3e7 * self.share:
                return rows, inputs, outputs

    def floats(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def placed(self, values):
        """With nothing around it, for a sanitizer to watch; or amid NaN, which shows if it is used."""
        return self.one_of([values.copy(), Frame(values, np.nan).inside])


class Frame:
    """A copy of some rows inside a larger array, on no boundary but a float's."""

    def __init__(self, values, filling=-1234.5):
        self._all = np.full((len(values) + 2, values.shape[1] + 37), filling, np.float32)
        self._filling, self.inside = filling, self._all[1:-1, 3:-34]
        self.inside[:] = values

    def result(self):
        """The rows, once it is sure that nothing was written around them."""
        around = self._all != self._filling
        around[1:-1, 3:-34] = False
        assert not around.any(), "written outside the result"
        return self.inside


class Files:
    def __init__(self, folder):
        self._folder, self._open = folder, []

    def store(self, values, stored="F32"):
        """The tensor in a file, and the values that it has there."""
        if stored == "BF16":
            data = (values.view(np.uint32) >> 16).astype("<u2")
            values = (data.astype(np.uint32) << 16).view(np.float32)
        else:
            data = values.astype({"F32": "<f4", "F16": "<f2"}[stored])
            values = data.astype(np.float32)
        entry = {"dtype": stored, "shape": values.shape, "data_offsets": [0, data.nbytes]}
        header, path = orjson.dumps({"w": entry}), self._folder / f"{len(self._open)}.safetensors"
        path.write_bytes(len(header).to_bytes(8, "little") + header + data.tobytes())
        self._open.append(Weights([path]))
        return self._open[-1].require("w", values.shape), values

    def close(self):
        for weights in self._open:
            weights.close()


def run(program, threads=1, **flags):
    helpers = []

    def share(calls):
        helpers.extend(threading.Thread(target=call) for call in calls)
        for helper in helpers:
            helper.start()

    try:
        program.run(threads, share, **flags)
    finally:
        for helper in helpers:
            helper.join()


def product(x, matrix, bias=None, activation=None, merge="store", held=None, threads=1):
    """Quantizes `x` as the matrix asks, and multiplies."""
    out = Frame(np.full((len(x), matrix.outputs), np.nan) if held is None else held)
    room = Frame(np.full((len(x), input_floats(matrix.inputs, matrix.dtype)), np.nan))
    program, count = Program(), Count(len(x))
    rows = program.quantize(count, x, matrix.dtype, room.inside, matrix.damping)
    program.product(count, rows, matrix, bias, out.inside, activation, merge)
    run(program, threads)
    room.result()
    return out.result()


def packed(weights, dtype):
    return resident([Matrix.of(weights, dtype)])[0]


def layers(draw, files, dtype, rows=37, width=24):
    """Every kind of step, each of which needs those before it. Gives the program and its result."""
    program, count, pieces = Program(), Count(rows), Pieces(rows, rows, rows)
    pieces.set([(0, 1, 9, 0, range(9)), (9, 1, rows - 9, 9, range(rows - 9))])
    states, normed, *parts = np.zeros((5, rows, width), np.float32)
    room = np.zeros((rows, input_floats(width, dtype)), np.float32)
    program.gather(count, Matrix.of(draw.floats(rows, width)), None, states)
    for _ in range(2):
        program.norm(count, states, None, None, 1e-5, normed)
        x = program.quantize(count, normed, dtype, room)
        for at, part in enumerate(parts):
            matrix = Matrix.stored(files.store(draw.floats(width, width) / 5)[0], dtype=dtype)
            program.product(count, x, resident([matrix])[0] if at else matrix, None, part, beside=at > 0)
        program.rotate(count, parts[0], draw.floats(rows, 8))
        by_distance = draw.rng.integers(5, size=2 * rows - 1, dtype=np.int32)
        program.attend(
            pieces, *parts, 8, 0.3, relative=RelativePositions(by_distance, *draw.floats(2, 5, width))
        )
        program.unfold(count, parts[0][:, :8], draw.rng.integers(-1, rows, (rows, 3), np.int32), parts[1])
        program.activate(count, parts[1], None, parts[0], "add")
        program.activate(count, parts[0], "gelu", states, "add")
    return program, states


def lengths(x, weights):
    """For each result of a product, its two vectors' lengths multiplied: the most that it can be."""
    return np.outer(*(np.linalg.norm(rows.astype(float), axis=1) for rows in (x, weights)))


def assert_near(got, wanted, allowed, case=""):
    assert got.shape == wanted.shape
    wrong = np.argwhere(~(np.abs(got - wanted) <= allowed))
    if len(wrong):
        at = tuple(wrong[0].tolist())
        raise AssertionError(f"{len(wrong)} wrong, as {got[at]} for {wanted[at]} at {at}: {case}")


def assert_same_bits(got, wanted, case=""):
    np.testing.assert_array_equal(got.view(np.uint32), wanted.view(np.uint32), str(case), strict=True)
