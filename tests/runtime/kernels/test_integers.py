"""int16 and int8 at their worst: no sum overflows, and no value drowns the others."""

from dataclasses import replace

import numpy as np
import pytest

from memfit.runtime.kernels import DTYPES, Count, Matrix, Program, input_floats, resident
from support.kernels import Frame, assert_near, assert_same_bits, lengths, packed, product, run

each_type = pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype != "float32"])

# Of the most that a result can be, when all the errors of rounding point one way. An overflow is far more.
WORST_ERROR = {"int16": 1.3e-3, "fine_int16": 6e-4, "int8": 0.03}
# Of a whole row of results, for random values.
USUAL_ERROR = {"int16": 4e-4, "fine_int16": 2e-4, "int8": 0.03}


def check_every_pair(rows, dtype):
    """So each row meets weights that are parallel to it, and weights that are opposite."""
    rows = np.asarray(rows, np.float32)
    both = np.vstack([rows, -rows])
    for x, weights in ((both, rows), (rows, -rows)):
        allowed = WORST_ERROR[dtype] * lengths(x, weights)
        assert_near(product(x, packed(weights, dtype)), x.astype(float) @ weights.T, allowed, rows.shape)


@each_type
def test_rows_parallel_to_weights(draw, dtype):
    for inputs in [1, 2, 128, 768, 769, *(draw.size(2000) for _ in draw.cases(12))]:
        places, noise = np.arange(inputs), draw.floats(inputs)
        rows = [np.ones(inputs), (-1) ** places, noise, np.sign(noise), 1 + noise / 100, noise**5]
        rows += [places == 0, places == inputs - 1, places < 2, places < 4, places < 5, np.zeros(inputs)]
        check_every_pair(rows, dtype)


def rotation(inputs, dtype):
    """For each integer of a quantized row, the direction that it measures; found by trying each channel."""
    x = np.vstack([np.eye(inputs), -np.eye(inputs), np.zeros(inputs)]).astype(np.float32)
    program, room = Program(), np.zeros((len(x), input_floats(inputs, dtype)), np.float32)
    program.quantize(Count(len(x)), x, dtype, room)
    run(program)
    integers = room.view(dtype.removeprefix("fine_"))
    up, down = np.split((integers[:-1] - integers[-1]).astype(float), 2)
    up = up[:, (up == -down).all(axis=0) & up.any(axis=0)]  # a scale does not change its sign
    directions = (up / np.linalg.norm(up, axis=1, keepdims=True)).T
    assert np.abs(directions @ directions.T - np.eye(inputs)).max() < 0.1
    return directions


def check_as_integers(rows, dtype):
    """With the rows that are quantized to these, but for a scale."""
    rows = np.array(rows, float)
    check_every_pair(np.linalg.solve(rotation(rows.shape[1], dtype), rows.T).T.copy(), dtype)


@pytest.mark.parametrize(("dtype", "inputs"), [("int16", 384), ("fine_int16", 128)])
def test_int16_sums_hold_for_the_worst_integers(draw, dtype, inputs):
    """Many equal values all round one way, and a few are so large that two might not add up in 16 bits."""
    counts = [*range(1, 10), *range(inputs, inputs - 8 - len(draw.cases(40)), -1)]
    check_as_integers([*(np.arange(inputs) < np.c_[counts]), *np.eye(inputs)[1:5]], dtype)


def test_int8_sums_hold_for_the_worst_bytes(draw):
    """Without VNNI, x86 adds two products with saturation, and then several such pairs in 16 bits."""
    for inputs in [128, 256, 384, 640, 768][: len(draw.cases(5))]:
        places = np.arange(inputs)
        kinds = [places >= 0, places % 4 == 0, places % 4 < 2, places % 4 >= 2, places % 2 == 1]
        rows = [kind & (places < count) for kind in kinds for count in (4, 8, 12, 20, 32, 64, inputs)]
        rows += [(places // 32 == run) * (1 + draw.floats(inputs) / 20) for run in range(4)]
        rows += [(-1) ** places, (-1) ** (places // 2), np.sign(draw.floats(inputs))]
        check_as_integers(rows, "int8")


def relative_errors(x, weights, dtype):
    wanted = x.astype(float) @ weights.T
    errors = product(x, packed(weights, dtype)) - wanted
    return np.linalg.norm(errors, axis=1) / np.linalg.norm(wanted, axis=1)


@each_type
def test_a_loud_token_or_output_does_not_drown_a_quiet_one(draw, dtype):
    sizes = np.logspace(-12, 15, 28, dtype=np.float32)[:, None]
    x, weights = draw.floats(2, 28, 200)
    assert relative_errors(x * sizes, weights, dtype).max() < USUAL_ERROR[dtype]
    wanted = x.astype(float) @ weights.T
    errors = product(x, packed(weights * sizes, dtype)) / sizes.T - wanted
    assert (np.linalg.norm(errors, axis=0) < USUAL_ERROR[dtype] * np.linalg.norm(wanted, axis=0)).all()


@each_type
def test_tiny_and_huge_values_never_give_a_wrong_number(draw, dtype):
    """Tiny ones may vanish, and huge ones may give a result that is not finite."""
    sizes = 10.0 ** np.array([-44, -38, -33, -30, -27, -24, -22, -20, -19, -18, -16, -15, 17, 18, 19, 25, 37])
    plain = np.vstack([np.ones(300), draw.floats(300), np.arange(300) == 7]).astype(np.float32)
    extreme = (sizes[:, None, None] * plain).reshape(-1, 300).astype(np.float32)
    for x, weights in ((extreme, plain), (plain, extreme)):
        got, most = product(x, packed(weights, dtype)), lengths(x, weights)
        wanted = x.astype(float) @ weights.T
        got = np.where(~np.isfinite(got) & (most > 1e17), wanted, got)
        assert_near(got, wanted, WORST_ERROR[dtype] * most + 1e-27)


@each_type
def test_zeros_give_exactly_the_bias(draw, dtype):
    x, weights, bias = draw.floats(3, 900), draw.floats(5, 900), draw.floats(5)
    x[1] = weights[2] = 0
    got = product(x, packed(weights, dtype), bias)
    assert np.array_equal(got[1], bias) and (got[:, 2] == bias[2]).all()


@each_type
def test_one_huge_channel_does_not_drown_the_others(draw, dtype):
    """With one scale and no more, int8 would round the others to steps of 0.8: an error of 23%."""
    for inputs in (384, 768):
        x, weights = draw.floats(4, inputs), draw.floats(40, inputs)
        channel = draw.rng.integers(inputs)
        x[:, channel], weights[:, channel] = 100, 0
        assert relative_errors(x, weights, dtype).max() < (0.12 if dtype == "int8" else 3e-3)


@each_type
def test_damping_tames_huge_channels_and_cancels_out(draw, files, dtype):
    for inputs in [1, 769, *(draw.size(2000) for _ in draw.cases(8))]:
        damping = np.where(draw.rng.random(inputs) < 0.05, 1e-3, 1).astype(np.float32)
        x, weights = draw.floats(3, inputs), draw.floats(19, inputs)
        tensor, stored = files.store(weights * damping)
        matrix, loud = replace(Matrix.stored(tensor, dtype=dtype), damping=damping), x / damping
        got = product(loud, matrix)
        allowed = min(WORST_ERROR[dtype], 10 * USUAL_ERROR[dtype] / inputs**0.5) * lengths(x, weights)
        assert_near(got, x.astype(float) @ weights.T, allowed, inputs)
        for other in (*resident([matrix]), replace(Matrix.of(stored, dtype), damping=damping)):
            assert_same_bits(product(loud, other, threads=2), got, inputs)
        assert np.array_equal(stored, weights * damping) and np.array_equal(loud, x / damping)


@each_type
def test_quantizing_in_place_changes_nothing(draw, dtype):
    for inputs in [1, 769, 1537, *(draw.size(2000) for _ in draw.cases(30))]:
        x = draw.floats(draw.size(40), inputs)
        matrix, width = packed(draw.floats(3, inputs), dtype), input_floats(inputs, dtype)
        room, out = Frame(np.full((len(x), max(inputs, width)), np.nan)), np.empty((len(x), 3), np.float32)
        room.inside[:, :inputs] = x
        program, count = Program(), Count(len(x))
        rows = program.quantize(count, room.inside[:, :inputs], dtype, room.inside)
        program.product(count, rows, matrix, None, out)
        run(program, draw.one_of([1, 3]))
        assert_same_bits(out, product(x, matrix), inputs)
        assert_same_bits(room.result()[:, width:], x[:, width:], inputs)
