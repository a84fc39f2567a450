"""Programs of many steps: their order among threads, and how a run ends early."""

import ctypes
import errno
import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from memfit.errors import InputError
from memfit.runtime.kernels import DTYPES, Count, Matrix, Program, resident
from support.kernels import STORED, Frame, assert_same_bits, layers, packed, product, run


@pytest.mark.parametrize("dtype", DTYPES)
def test_steps_keep_their_order_on_any_threads(draw, files, dtype):
    program, states = layers(draw, files, dtype)
    run(program)
    wanted = states.copy()
    assert np.isfinite(wanted).all()
    for case in draw.cases(24):
        states[:] = np.nan
        run(program, [3, 2, 8, 5][case % 4])
        assert_same_bits(states, wanted)


def test_helpers_may_come_late_or_never(draw, files):
    (program, states), calls = layers(draw, files, "float32"), []
    run(program)
    wanted = states.copy()
    program.run(4, calls.extend)
    assert_same_bits(states, wanted)
    states[:] = 7
    for call in calls:
        call()
    assert (states == 7).all()


def test_an_empty_program_and_an_empty_step(draw):
    run(Program(), 2)
    program, x = Program(), np.ones((3, 5), np.float32)
    for count in (0, 3, 0, 0, 1, 0):
        program.activate(Count(count), x, None, x, "add")
    run(program, 2)
    assert x[:, 0].tolist() == [4, 2, 2]


def test_a_stopped_run_does_nothing_and_the_next_is_whole(draw, files):
    program, states = layers(draw, files, "float32")
    run(program, 3, stop=ctypes.c_int(1))
    assert not states.any()
    run(program, 3, stop=ctypes.c_int(0))
    assert states.all()


def test_a_stop_is_seen_in_the_middle_of_a_run(draw):
    """The flag is a float that the first step writes."""
    program, ones, x = Program(), np.ones((1, 1), np.float32), np.zeros((2, 1), np.float32)
    program.activate(Count(1), ones, None, x[:1])
    program.activate(Count(1), ones, None, x[1:])
    run(program, 2, stop=ctypes.c_int.from_buffer(x))
    assert x.tolist() == [[1], [0]]


@pytest.mark.parametrize("bad", [-1, 6, 2**31 - 1, -(2**31)])
def test_an_index_out_of_range_ends_the_run(draw, files, bad):
    (tensor, values), count = files.store(draw.floats(6, 4)), Count(3)
    steps = [
        lambda program, index, out: program.gather(count, Matrix.stored(tensor), index, out),
        lambda program, index, out: program.gather(count, Matrix.of(values), index, out),
        lambda program, index, out: program.rotate(count, out, values, index),
    ]
    for step in steps:
        program, index, out = Program(), np.array([0, bad, 5], np.int32), Frame(np.ones((3, 4)))
        step(program, index, out.inside)
        program.activate(count, out.inside, None, later := np.zeros((3, 4), np.float32))
        with pytest.raises(InputError, match="has no row"):
            run(program, 2)
        assert (out.result()[1] == 1).all() and not later.any()
        index[1] = 5
        run(program, 2)
        assert later.all()


def readers(tensor):
    """Each way to read all of a tensor."""
    (rows, width), matrix, program = tensor.shape, Matrix.stored(tensor), Program()
    program.gather(Count(rows), matrix, None, np.zeros(tensor.shape, np.float32))
    x = np.ones((2, width), np.float32)
    return [lambda: product(x, matrix, threads=3), lambda: resident([matrix]), lambda: run(program, 2)]


@pytest.mark.parametrize("stored", STORED)
def test_a_file_cut_short_is_noticed(draw, files, stored):
    tensor, _ = files.store(draw.floats(70, 9), stored)
    unwatched = replace(tensor, watch=SimpleNamespace(check=lambda: None))  # the kernels must see it too
    for size in (tensor.offset + tensor.size_bytes - 1, tensor.offset):
        os.truncate(tensor.file.name, size)
        for read in readers(tensor) + readers(unwatched):
            with pytest.raises(InputError, match="safetensors has changed"):
                read()


def test_a_file_that_is_written_to_is_noticed(draw, files):
    tensor, _ = files.store(draw.floats(7, 9))
    os.utime(tensor.file.name, (1, 1))
    for read in readers(tensor):
        with pytest.raises(InputError, match="safetensors has changed"):
            read()


def test_a_read_that_fails_gives_its_reason(draw, files, tmp_path):
    tensor, _ = files.store(draw.floats(7, 9))
    folder = os.open(tmp_path, os.O_RDONLY)
    for read in readers(replace(tensor, file=SimpleNamespace(fileno=lambda: folder, name=str(tmp_path)))):
        with pytest.raises(OSError, match=tmp_path.name) as raised:
            read()
        assert raised.value.errno == errno.EISDIR
    os.close(folder)


def test_a_run_leaves_the_threads_arithmetic_as_it_was(draw):
    product(draw.floats(2, 3), packed(draw.floats(2, 3), "float32"))
    assert (np.float32(1e-30) * np.float32(1e-10)).view(np.int32) > 0  # a run flushes these to zero
