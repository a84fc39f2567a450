"""int16 and int8 at their worst: no sum overflows, and no value drowns the others."""

import numpy as np
import pytest

from memfit.runtime.kernels import Count, Program, input_floats
from support.kernels import Frame, assert_near, assert_same_bits, lengths, packed, product, run

both_types = pytest.mark.parametrize("dtype", ["int16", "int8"])

# Of the most that a result can be, when all the errors of rounding point one way. An overflow is far more.
WORST_ERROR = {"int16": 1.3e-3, "int8": 0.03}
# Of a whole row of results, for random values.
USUAL_ERROR = {"int16": 4e-4, "int8": 0.03}


def check_every_pair(rows, dtype):
    """So each row meets weights that are parallel to it, and weights that are opposite."""
    rows = np.asarray(rows, np.float32)
    both = np.vstack([rows, -rows])
    for x, weights in ((both, rows), (rows, -rows)):
        allowed = WORST_ERROR[dtype] * lengths(x, weights)
        assert_near(product(x, packed(weights, dtype)), x.astype(float) @ weights.T, allowed, rows.shape)


@both_types
def test_rows_parallel_to_weights(draw, dtype):
    for inputs in [1, 2, 128, 768, 769, *(draw.size(2000) for _ in draw.cases(12))]:
        places, noise = np.arange(inputs), draw.floats(inputs)
        rows = [np.ones(inputs), (-1) ** places, noise, np.sign(noise), 1 + noise / 100, noise**5]
        rows += [places == 0, places == inputs - 1, places < 2, places < 4, places < 5, np.zeros(inputs)]
        check_every_pair(rows, dtype)


def test_int16_sums_hold_when_every_value_rounds_up(draw):
    """Equal values all round one way, and some of these counts make that way up by nearly a half."""
    counts = np.arange(768, 700, -1)[: len(draw.cases(68)) + 8]
    check_every_pair(np.arange(768) < counts[:, None], "int16")


def rotation(inputs):
    """For each byte of a quantized row, the direction that it measures; found by trying each channel."""
    x = np.vstack([np.eye(inputs), -np.eye(inputs), np.zeros(inputs)]).astype(np.float32)
    program, room = Program(), np.zeros((len(x), input_floats(inputs, "int8")), np.float32)
    program.quantize(Count(len(x)), x, "int8", room)
    run(program)
    up, down = np.split((room.view(np.int8)[:-1] - room.view(np.int8)[-1]).astype(float), 2)
    up = up[:, (up == -down).all(axis=0) & up.any(axis=0)]  # the bytes of a scale do not change sign
    directions = (up / np.linalg.norm(up, axis=1, keepdims=True)).T
    assert np.abs(directions @ directions.T - np.eye(inputs)).max() < 0.1
    return directions


def test_int8_sums_hold_for_the_worst_bytes(draw):
    """Without VNNI, x86 adds two products with saturation, and then several such pairs in 16 bits."""
    for inputs in [128, 256, 384, 640, 768][: len(draw.cases(5))]:
        places = np.arange(inputs)
        kinds = [places >= 0, places % 4 == 0, places % 4 < 2, places % 4 >= 2, places % 2 == 1]
        rows = [kind & (places < count) for kind in kinds for count in (4, 8, 12, 20, 32, 64, inputs)]
        rows += [(places // 32 == run) * (1 + draw.floats(inputs) / 20) for run in range(4)]
        rows += [(-1) ** places, (-1) ** (places // 2), np.sign(draw.floats(inputs))]
        check_every_pair(np.linalg.solve(rotation(inputs), np.array(rows, float).T).T.copy(), "int8")


def relative_errors(x, weights, dtype):
    wanted = x.astype(float) @ weights.T
    errors = product(x, packed(weights, dtype)) - wanted
    return np.linalg.norm(errors, axis=1) / np.linalg.norm(wanted, axis=1)


@both_types
def test_a_loud_token_or_output_does_not_drown_a_quiet_one(draw, dtype):
    sizes = np.logspace(-12, 15, 28, dtype=np.float32)[:, None]
    x, weights = draw.floats(2, 28, 200)
    assert relative_errors(x * sizes, weights, dtype).max() < USUAL_ERROR[dtype]
    wanted = x.astype(float) @ weights.T
    errors = product(x, packed(weights * sizes, dtype)) / sizes.T - wanted
    assert (np.linalg.norm(errors, axis=0) < USUAL_ERROR[dtype] * np.linalg.norm(wanted, axis=0)).all()


@both_types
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


@both_types
def test_zeros_give_exactly_the_bias(draw, dtype):
    x, weights, bias = draw.floats(3, 900), draw.floats(5, 900), draw.floats(5)
    x[1] = weights[2] = 0
    got = product(x, packed(weights, dtype), bias)
    assert np.array_equal(got[1], bias) and (got[:, 2] == bias[2]).all()


@both_types
def test_one_huge_channel_does_not_drown_the_others(draw, dtype):
    """With one scale and no more, int8 would round the others to steps of 0.8: an error of 23%."""
    for inputs in (384, 768):
        x, weights = draw.floats(4, inputs), draw.floats(40, inputs)
        channel = draw.rng.integers(inputs)
        x[:, channel], weights[:, channel] = 100, 0
        assert relative_errors(x, weights, dtype).max() < {"int16": 3e-3, "int8": 0.12}[dtype]


@both_types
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
