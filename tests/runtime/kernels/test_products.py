"""Matrix products in every type: near numpy's float64, and the same bits however they are run."""

from itertools import product as combinations

import numpy as np
import pytest

from memfit.runtime.kernels import DTYPES, Count, Matrix, Program, input_floats, resident
from support.kernels import (
    ACTIVATIONS,
    MERGES,
    STORED,
    Frame,
    assert_near,
    assert_same_bits,
    lengths,
    packed,
    product,
    run,
)

pytestmark = pytest.mark.parametrize("dtype", DTYPES)

# No rows; the least; several blocks of rows with several chunks; several groups of columns; the widest.
SHAPES = [(0, 5, 3), (1, 1, 1), (267, 769, 3), (26, 9, 261), (2, 2000, 33)]


def allowed_error(x, weights, dtype):
    """For random values, whose errors of rounding mostly cancel."""
    # Of a few values, the largest sets the scale, and not their length.
    in_int16 = 8e-5 if x.shape[1] > 32 else 1.6e-4
    share = {"float32": 5e-7, "int8": min(0.04, 0.13 / x.shape[1] ** 0.5)}.get(dtype, in_int16)
    return share * lengths(x, weights)


def check(draw, matrix, weights, rows, activation, merge, has_bias):
    x, held = draw.floats(rows, matrix.inputs), draw.floats(rows, matrix.outputs)
    bias = draw.floats(matrix.outputs) if has_bias else None
    sums = x.astype(float) @ weights.T + (bias if has_bias else 0)
    wanted = MERGES[merge](held, ACTIVATIONS[activation](sums))
    allowed = (1.2 * allowed_error(x, weights, matrix.dtype) + 1e-6 * (1 + np.abs(sums))) * np.maximum(
        1, np.abs(held) if merge == "multiply" else 0
    )
    got = product(draw.placed(x), matrix, bias, activation, merge, held, threads=draw.one_of([1, 1, 2, 3]))
    assert_near(got, wanted, allowed, (rows, weights.shape, activation, merge, has_bias))


def test_odd_shapes_from_every_source(draw, files, dtype):
    for rows, inputs, outputs in [*SHAPES, *(draw.product_shape() for _ in draw.cases(40))]:
        weights = draw.floats(outputs, inputs) / np.float32(inputs**0.5)
        if stored := draw.one_of([*STORED, None]):
            tensor, weights = files.store(weights, stored)
            matrix = Matrix.stored(tensor, dtype=dtype)
        else:
            matrix = Matrix.of(draw.placed(weights), dtype)
        matrix = draw.one_of([matrix, *resident([matrix])])
        activation = draw.perhaps(draw.one_of(ACTIVATIONS))
        check(draw, matrix, weights, rows, activation, draw.one_of(MERGES), draw.perhaps(True))


def test_every_activation_merge_and_bias(draw, dtype):
    weights = draw.floats(19, 21)
    matrix = packed(weights, dtype)
    for case in combinations(ACTIVATIONS, MERGES, [True, False]):
        check(draw, matrix, weights, 2, *case)


def test_a_row_has_the_same_bits_among_any_number_of_others(draw, dtype):
    """Each height of a tile has a loop of its own."""
    x, matrix = draw.floats(30, 131), packed(draw.floats(18, 131), dtype)
    together = product(x, matrix, activation="gelu")
    for rows in [*range(1, 14), 25]:
        assert_same_bits(product(x[-rows:], matrix, activation="gelu"), together[-rows:], rows)


def test_the_same_bits_packed_or_streamed_on_any_threads(draw, files, dtype):
    for case in draw.cases(9):
        rows, inputs, outputs = shape = draw.product_shape()
        tensor, weights = files.store(draw.floats(outputs, inputs), STORED[case % 3])
        x, flags = draw.floats(rows, inputs), (draw.floats(outputs), draw.one_of(ACTIVATIONS))
        wanted = product(x, packed(weights, dtype), *flags)
        streamed = Matrix.stored(tensor, dtype=dtype)
        for matrix in (streamed, Matrix.of(draw.placed(weights), dtype), *resident([streamed])):
            some = draw.rng.permutation(rows)[: draw.one_of([rows, draw.size(600)])]
            got = product(x[some], matrix, *flags, threads=draw.one_of([1, 2, 3, 7, 40]))
            assert_same_bits(got, wanted[some], shape)


def test_some_rows_of_a_stored_tensor(draw, files, dtype):
    x = draw.floats(3, 35)
    for stored in STORED:
        tensor, weights = files.store(draw.floats(50, 35), stored)
        whole = product(x, packed(weights, dtype))
        for rows in (range(1), range(7, 42), range(49, 50)):
            assert_same_bits(product(x, Matrix.stored(tensor, rows, dtype)), whole[:, rows], (stored, rows))


def test_a_matrix_so_wide_that_a_slab_has_few_panels(draw, files, dtype):
    inputs = 50_001 if draw.share == 1 else 9_729
    tensor, weights = files.store(draw.floats(35, inputs) / 100, "BF16")
    check(draw, Matrix.stored(tensor, dtype=dtype), weights, 1, None, "store", True)


def test_packing_keeps_to_its_room_and_ignores_what_it_held(draw, dtype):
    for _ in draw.cases(10):
        _, inputs, outputs = draw.product_shape()
        matrix, x = Matrix.of(draw.floats(outputs, inputs), dtype), draw.floats(2, inputs)
        room, program = np.full(matrix.packed_floats + 128, np.nan, np.float32), Program()
        start = 32 + -room.ctypes.data % 64 // 4
        inside = slice(start, start + matrix.packed_floats)
        held = program.pack(matrix, room[inside])
        run(program, draw.one_of([1, 3]))
        assert np.isnan(np.delete(room, inside)).all()
        assert_same_bits(product(x, held), product(x, matrix), (inputs, outputs))


def test_the_count_may_change_between_runs(draw, dtype):
    x, matrix = draw.floats(40, 33), packed(draw.floats(9, 33), dtype)
    program, count, out, wanted = Program(), Count(40), Frame(np.zeros((40, 9))), product(x, matrix)
    room = np.empty((40, input_floats(33, dtype)), np.float32)
    program.product(count, program.quantize(count, x, dtype, room), matrix, None, out.inside)
    for rows in (7, 0, 40, 1):
        out.inside[:] = 5
        count.set(rows)
        run(program, 2)
        assert_same_bits(out.result()[:rows], wanted[:rows])
        assert (out.inside[rows:] == 5).all()


def test_what_is_not_a_number_shows_in_its_own_results_alone(draw, dtype):
    for inputs, activation in zip([1, 7, 128, 130, 300, 768, 901], ACTIVATIONS, strict=True):
        x, weights = draw.floats(7, inputs), draw.floats(9, inputs)
        clean = product(x, packed(weights, dtype), activation=activation)
        x[1, 0] = x[2, -1] = x[4, inputs // 2] = weights[0, -1] = weights[5, inputs // 3] = np.nan
        got, broken = product(x, packed(weights, dtype), activation=activation), np.isnan(x @ weights.T)
        assert np.isnan(got[broken]).all(), (inputs, activation)
        assert_same_bits(got[~broken], clean[~broken], (inputs, activation))


def test_an_infinity_gives_no_finite_result(draw, dtype):
    x, weights = draw.floats(3, 200), draw.floats(5, 200)
    x[1, 77], weights[3, 199] = np.inf, -np.inf
    finite = np.isfinite(product(x, packed(weights, dtype)))
    assert np.array_equal(finite, np.outer([1, 0, 1], [1, 1, 1, 0, 1]))
