"""Matrices that have strides or an adapter's change, as the kernels read them."""

from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from memfit.models.stored import LowRank
from memfit.models.weights import Weights
from memfit.runtime.kernels import Count, Matrix, Program, resident
from memfit.runtime.kernels.library import DTYPES
from support.kernels import assert_same_bits, product


@pytest.fixture
def store(draw, tmp_path):
    """Gives a random matrix in some layout in a file, and its values."""

    def make(rows, columns):
        wide = torch.from_numpy(draw.floats(2 * rows + 1, 3 * columns + 1))
        wide = wide.to(draw.one_of([torch.float32, torch.float16, torch.bfloat16]))
        views = [wide[1 : rows + 1, 1 : columns + 1], wide[: 2 * rows : 2, : 3 * columns : 3]]
        view = draw.one_of([*views, views[0].contiguous(), views[0].T.contiguous().T])
        torch.save({"w": view}, path := tmp_path / f"{draw.rng.integers(1 << 60)}.bin")
        return stack.enter_context(closing(Weights([path]))).require(
            "w", (rows, columns)
        ), view.float().numpy()

    with ExitStack() as stack:
        yield make


def test_they_give_the_products_of_their_values(draw, store):
    for _ in draw.cases(24):
        outputs, inputs, rank = draw.size(300), draw.size(1100), draw.perhaps(draw.size(20))
        tensor, values = store(outputs, inputs)
        if rank:
            (left, b), (right, a) = store(outputs, rank), store(rank, inputs)
            tensor, values = replace(tensor, change=LowRank(left, right, 0.25)), values + 0.25 * b @ a
        rows = range(first := int(draw.rng.integers(outputs)) * draw.one_of([0, 1]), outputs)
        program, found = Program(), np.empty((len(rows), inputs), np.float32)
        program.gather(Count(len(rows)), Matrix.stored(tensor, rows), None, found)
        program.run()
        np.testing.assert_allclose(found, values[first:], atol=1e-5 if rank else 0)

        dtype, x = draw.one_of(DTYPES), draw.floats(5, inputs)
        damping = draw.perhaps(np.abs(draw.floats(inputs)) + 0.5) if dtype != "float32" else None
        matrix, plain = (
            replace(one, damping=damping)
            for one in (Matrix.stored(tensor, rows, dtype), Matrix.of(found, dtype))
        )
        wanted = product(x, plain)
        assert_same_bits(product(x, matrix, threads=draw.one_of([1, 3])), wanted)
        assert_same_bits(product(x, resident([matrix])[0]), wanted)
