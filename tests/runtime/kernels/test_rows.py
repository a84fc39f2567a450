"""The operations that take one row at a time, against numpy's float64."""

import numpy as np
import pytest

from memfit.errors import InputError
from memfit.runtime.kernels import Count, Matrix, Program
from support.kernels import ACTIVATIONS, MERGES, STORED, Frame, assert_near, assert_same_bits, run


def shapes(draw, count):
    """Rows and a width."""
    yield from [(0, 3), (1, 1), (67, 5), (2, 2000)]
    for _ in draw.cases(count):
        width = draw.size(2000)
        yield draw.size(max(1, min(600, int(1e5 * draw.share / width)))), width


def heads_of(draw, width):
    """A number of heads and their width, which together are no wider."""
    heads = min(width, draw.one_of([1, 1, 2, 3, 12]))
    return heads, width // heads


def norm(x, gain, bias, epsilon, centred, in_place=False, threads=1):
    out, program = Frame(x if in_place else np.full(x.shape, np.nan)), Program()
    program.norm(Count(len(x)), out.inside if in_place else x, gain, bias, epsilon, out.inside, centred)
    run(program, threads)
    return out.result()


def test_norms(draw):
    for rows, width in shapes(draw, 40):
        heads, width = heads_of(draw, width)
        gain = draw.floats(width) if heads > 1 else draw.perhaps(draw.floats(width))
        bias, epsilon = draw.perhaps(draw.floats(width)), draw.one_of([1e-12, 1e-5, 0.5])
        centred, x = (
            draw.one_of([True, False]),
            draw.floats(rows, heads * width) * draw.one_of([1e-3, 1, 1e4]),
        )
        split = x.astype(float).reshape(rows, heads, width)
        wanted = split - centred * split.mean(axis=2, keepdims=True)
        spread = np.sqrt((wanted**2).mean(axis=2, keepdims=True) + epsilon)
        factor = (1 if gain is None else gain) / spread
        wanted = wanted * factor + (0 if bias is None else bias)
        allowed = 1e-6 * (np.abs(wanted) + np.abs(split).max(axis=2, keepdims=True) * np.abs(factor))
        got, case = norm(draw.placed(x), gain, bias, epsilon, centred), (rows, heads, width, centred)
        assert_near(got.reshape(split.shape), wanted, allowed, case)
        assert_same_bits(norm(x[::-2], gain, bias, epsilon, centred, True, threads=3), got[::-2], case)


def test_a_norm_of_rows_far_from_zero_or_flat(draw):
    """A variance taken as the mean square less the squared mean would lose every digit."""
    x = np.vstack([draw.floats(389) + 3000, np.full(389, 2), np.zeros(389)]).astype(np.float32)
    centred = x - x.mean(axis=1, keepdims=True, dtype=float)
    wanted = centred / np.sqrt(centred.var(axis=1, keepdims=True) + 1e-12)
    assert_near(norm(x, None, None, 1e-12, True), wanted, 2e-3)


def activate(x, activation, merge="store", held=None, threads=1):
    """In place, unless something is `held`."""
    out, program = Frame(x if held is None else held), Program()
    program.activate(Count(len(x)), out.inside if held is None else x, activation, out.inside, merge)
    run(program, threads)
    return out.result()


def test_activations_over_the_whole_range(draw):
    far = np.logspace(-40, 30, 141)
    x = np.concatenate([np.linspace(-12, 12, 4001), np.arange(-130, 130), far, -far]).astype(np.float32)[None]
    for activation, function in ACTIVATIONS.items():
        wanted = function(x.astype(float))
        assert_near(activate(x, activation), wanted, 5e-7 * (1 + np.abs(wanted)), activation)


def test_activations_merged_in_odd_shapes(draw):
    for shape in shapes(draw, 30):
        (x, held), activation, merge = draw.floats(2, *shape), draw.one_of(ACTIVATIONS), draw.one_of(MERGES)
        wanted, case = (
            MERGES[merge](held, ACTIVATIONS[activation](x.astype(float))),
            (shape, activation, merge),
        )
        got = activate(draw.placed(x), activation, merge, held)
        assert_near(got, wanted, 1e-6 * (1 + np.abs(x)) * (1 + np.abs(held)), case)
        assert_same_bits(activate(x[::-2], activation, merge, held[::-2], threads=3), got[::-2], case)


def test_what_is_not_a_number_shows(draw):
    x = draw.floats(3, 37)
    x[0, 0] = x[2, 36] = np.nan
    for activation in ACTIVATIONS:
        assert np.array_equal(np.isnan(activate(x, activation)), np.isnan(x)), activation
    for centred in (True, False):
        assert np.isnan(norm(x, None, None, 1e-5, centred)).sum(axis=1).tolist() == [37, 0, 37]


def rotate(x, angles, index, threads=1):
    out, program = Frame(x), Program()
    program.rotate(Count(len(x)), out.inside, angles, index)
    run(program, threads)
    return out.result()


def test_rotary_positions(draw):
    for rows, width in shapes(draw, 30):
        heads, half = heads_of(draw, -(-width // 2))
        index = draw.perhaps(draw.rng.integers(11, size=rows, dtype=np.int32))
        turns = np.exp(3j * draw.floats(rows if index is None else 11, half))
        x, angles = draw.floats(rows, heads * 2 * half), np.hstack([turns.real, turns.imag])
        halves, picked = (
            x.astype(float).reshape(rows, heads, 2, half),
            np.arange(rows) if index is None else index,
        )
        turned = (halves[:, :, 0] + 1j * halves[:, :, 1]) * turns[picked, None]
        got, case = rotate(x, draw.placed(angles), index), (rows, heads, half)
        assert_near(got, np.stack([turned.real, turned.imag], axis=2).reshape(x.shape), 1e-6, case)
        assert_same_bits(rotate(x[::-2], angles[picked[::-2]], None, threads=3), got[::-2], case)


def gather(table, index, held, merge="store", threads=1):
    out, program = Frame(held), Program()
    program.gather(Count(len(held)), table, index, out.inside, merge)
    run(program, threads)
    return out.result()


def test_rows_are_gathered_exactly(draw, files):
    for rows, width in shapes(draw, 30):
        values, held, merge = draw.floats(rows + 3, width), draw.floats(rows, width), draw.one_of(MERGES)
        if stored := draw.one_of([*STORED, None]):
            tensor, values = files.store(values, stored)
            table, values = Matrix.stored(tensor, range(2, rows + 3)), values[2:]
        else:
            table = Matrix.of(draw.placed(values))
        index = draw.perhaps(draw.rng.integers(len(values), size=rows, dtype=np.int32))
        wanted = MERGES[merge](held, values[:rows] if index is None else values[index])
        got = gather(table, index, held, merge, threads=draw.one_of([1, 3]))
        assert_same_bits(got, wanted, (rows, width, stored, merge))


def test_every_16_bit_value_is_read_exactly(draw, files):
    bits = np.arange(1 << 16, dtype=np.uint32).reshape(64, -1)
    every = {"F16": bits.astype(np.uint16).view(np.float16), "BF16": (bits << 16).view(np.float32)}
    for stored, values in every.items():
        tensor, wanted = files.store(values, stored)
        got, is_number = gather(Matrix.stored(tensor), None, np.zeros(bits.shape)), ~np.isnan(wanted)
        assert_same_bits(got[is_number], wanted[is_number], stored)
        assert np.isnan(got[~is_number]).all()


def test_unfolding_interleaves_the_rows_that_it_names(draw):
    for _ in draw.cases(30):
        rows, width, taps, count = draw.size(40), draw.size(70), draw.size(5), draw.size(100, least=0)
        x, index = draw.placed(draw.floats(rows, width)), draw.rng.integers(-1, rows, (count, taps), np.int32)
        out, program = Frame(np.full((count, width * taps), np.nan)), Program()
        program.unfold(Count(count), x, index, out.inside)
        run(program, draw.one_of([1, 3]))
        wanted = np.vstack((x, np.zeros((1, width), np.float32)))[index].swapaxes(1, 2)
        assert_same_bits(out.result(), wanted.reshape(count, width * taps))
    program = Program()
    program.unfold(Count(1), x, np.array([[rows]], np.int32), np.empty((1, width), np.float32))
    with pytest.raises(InputError, match="has no row"):
        run(program)
