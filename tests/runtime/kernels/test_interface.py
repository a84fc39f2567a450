"""The kernels are reached through one interface, which refuses whatever the C could not safely take."""

import gc
import os
import re
import subprocess
import sys
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import memfit
from memfit.memory.buffers import Scratch, allocate
from memfit.runtime.kernels import Count, Matrix, Pieces, Program, native, resident
from memfit.runtime.kernels.library import Library


def test_other_packages_use_only_the_interface():
    source = Path(memfit.__file__).parent
    inner = "|".join(path.stem for path in (source / "runtime/kernels").glob("[a-z]*.py"))
    reaching_in = re.compile(rf"runtime\.kernels(\.| import .*\b({inner})\b)")
    outside = [path for path in source.rglob("*.py") if path.parent.name != "kernels"]
    assert not [path for path in outside if reaching_in.search(path.read_text())]


def floats(*shape):
    return np.zeros(shape, np.float32)


def read_only(*shape):
    return np.frombuffer(floats(*shape).tobytes(), np.float32).reshape(shape)


def unaligned(*shape):
    return np.frombuffer(bytearray(floats(*shape).nbytes + 1), np.float32, offset=1).reshape(shape)


def indices(count):
    return np.zeros(count, np.int32)


FOUR, MATRIX = Count(4), Matrix.of(floats(6, 8))
SQUARE = floats(8, 8)
GOOD = {
    "product": {"count": FOUR, "x": floats(4, 8), "matrix": MATRIX, "bias": floats(6), "out": floats(4, 6)},
    "pack": {"matrix": MATRIX, "packed": floats(MATRIX.packed_floats)},
    "quantize": {"count": FOUR, "x": floats(4, 8), "dtype": "int8", "room": floats(4, 200)},
    "norm": {"count": FOUR, "x": floats(4, 8), "gain": floats(4), "bias": floats(4), "out": floats(4, 8)},
    "activate": {"count": FOUR, "x": floats(4, 8), "activation": "relu", "out": floats(4, 8)},
    "rotate": {"count": FOUR, "x": floats(4, 12), "angles": floats(4, 4)},
    "gather": {"count": FOUR, "table": MATRIX, "index": None, "out": floats(4, 8)},
    "attend": {"pieces": Pieces(5, 4, 5), "query": floats(4, 8), "key": floats(5, 4), "value": floats(5, 4)},
}
GOOD["norm"] |= {"epsilon": 1e-5}
GOOD["attend"] |= {"width": 2, "scale": 1, "distances": floats(4, 9), "key_bias": floats(5)}
BAD = {
    "product": [
        *({"x": x} for x in (floats(3, 8), floats(4, 9), floats(32), np.zeros((4, 8)), unaligned(4, 8))),
        *({"x": x} for x in (floats(8, 4).T, floats(4, 16)[:, ::2], floats(4, 8).astype(">f4"))),
        *({"out": out} for out in (floats(3, 6), floats(4, 5), read_only(4, 6))),
        {"out": np.lib.stride_tricks.as_strided(floats(24), (4, 6), (8, 4))},
        *({"bias": bias} for bias in (floats(5), floats(1, 6), np.zeros(6), floats(12)[::2], unaligned(6))),
        {"x": SQUARE[:4], "out": SQUARE[3:7, :6]},
        {"matrix": Matrix.of(floats(6, 8), "int16")},  # with rows that are not quantized
        {"matrix": MATRIX.held_in(floats(MATRIX.packed_floats - 1))},
        {"matrix": replace(MATRIX, damping=floats(7))},
        {"activation": "swish"},
        {"merge": "subtract"},
    ],
    "pack": [
        {"packed": floats(MATRIX.packed_floats - 1)},
        {"packed": read_only(MATRIX.packed_floats)},
        {"matrix": resident([MATRIX])[0]},
    ],
    "quantize": [
        {"room": floats(4, 8)},
        {"room": floats(3, 200)},
        {"x": floats(4, 0)},
        {"dtype": "int4"},
        {"damping": floats(7)},
    ],
    "norm": [{"gain": floats(3)}, {"gain": floats(9)}, {"bias": floats(8)}, {"out": floats(4, 4)}],
    "activate": [{"x": floats(3, 8)}, {"out": floats(4, 7)}, {"out": read_only(4, 8)}],
    "rotate": [
        *({"angles": angles} for angles in (floats(4, 3), floats(4, 8), floats(3, 4))),
        *({"index": index} for index in (indices(3), np.zeros(4, np.int64))),
        {"x": read_only(4, 12)},
    ],
    "gather": [
        {"table": Matrix.of(floats(3, 8))},
        {"table": resident([MATRIX])[0]},
        {"index": indices(3)},
        {"out": floats(4, 7)},
    ],
    "attend": [
        *({"query": query} for query in (floats(3, 8), floats(4, 6), floats(4, 9), read_only(4, 8))),
        *({"key": key} for key in (floats(4, 4), floats(5, 1), floats(5, 5))),
        *({"value": value} for value in (floats(4, 4), floats(5, 8))),
        *({"distances": distances} for distances in (floats(3, 9), floats(4, 7), floats(4, 10))),
        *({"reach": reach} for reach in ((-1, 0), (0, -1))),
        {"key_bias": floats(4)},
    ],
}


@pytest.mark.parametrize("step", GOOD)
def test_bad_operands_are_refused(step):
    getattr(Program(), step)(**GOOD[step])
    for change in BAD[step]:
        with pytest.raises(ValueError, match=r"the kernels need|not in tuple"):
            getattr(Program(), step)(**GOOD[step] | change)
            pytest.fail(f"{step} took {change}")


def test_texts_outside_their_arrays_are_refused():
    pieces = Pieces(keys=10, queries=8, longest=5).set([(1, 2, 5, 1, range(1, 5))])
    by_keys = [(2, 2, 5), (-1, 2, 5), (1, 0, 5), (9, -1, 5), (0, 1, 6), (1, 2, 0)]
    by_queries = [(2, range(1, 5)), (-1, range(1, 5)), (1, range(-1, 3)), (1, range(2, 6)), (1, range(0))]
    texts = [(*keys, 1, range(1, 5)) for keys in by_keys] + [(1, 2, 5, *queries) for queries in by_queries]
    for bad in [*([text] for text in texts), [(0, 1, 1, 0, range(1))] * 9]:
        with pytest.raises(ValueError, match="the kernels need"):
            pieces.set(bad)


def test_bad_counts_matrices_and_late_steps_are_refused(files):
    (tensor, _), program = files.store(floats(6, 8)), Program()
    program.run()
    calls = [lambda: Count(4).set(5), lambda: Count(4).set(-1), lambda: Matrix.of(floats(0, 8))]
    calls += [lambda: Matrix.of(floats(8, 6).T), lambda: program.activate(**GOOD["activate"])]
    calls += [lambda rows=rows: Matrix.stored(tensor, rows) for rows in (range(7), range(-1, 2), range(0))]
    for call in calls:
        with pytest.raises(ValueError, match="the kernels need"):
            call()


def test_a_program_keeps_its_arrays_alive():
    program, arrays = Program(), [floats(4, 8), floats(6, 8), floats(6), floats(4, 6)]
    program.product(Count(4), arrays[0], Matrix.of(arrays[1]), *arrays[2:])
    arrays = [weakref.ref(array) for array in arrays]
    gc.collect()
    assert all(array() is not None for array in arrays)


def test_a_path_is_chosen_by_the_environment_or_refused():
    command = [sys.executable, "-c", "from memfit.runtime.kernels import native; print(native.path)"]
    environment = os.environ | {"MEMFIT_KERNELS": "portable"}
    assert subprocess.check_output(command, env=environment, text=True) == "portable\n"
    with pytest.raises(memfit.InputError, match=r"MEMFIT_KERNELS.*only .*portable"):
        native.use("abacus")


def test_a_library_that_cannot_be_loaded_says_what_to_do(tmp_path):
    with pytest.raises(memfit.MemfitError, match="install memfit"):
        Library(tmp_path / "libkernels.so")


def lay_out(scratch):
    kept = scratch.take(3, 7)
    aside = scratch.branch().take(5, 101, dtype=np.uint8)
    with scratch.frame():
        scratch.take(40)
    return kept, aside, scratch.take(2)


def test_a_measured_layout_fits_in_its_size_and_no_less():
    measuring = Scratch()
    shapes = [(array.shape, array.dtype) for array in lay_out(measuring)]
    kept, aside, last = arrays = lay_out(Scratch(allocate(measuring.peak_floats)))
    assert [(array.shape, array.dtype) for array in arrays] == shapes
    assert np.shares_memory(aside, last) and not np.shares_memory(kept, aside)
    assert all(array.ctypes.data % 64 == 0 for array in arrays)
    with pytest.raises(memfit.MemfitError, match="outgrew"):
        lay_out(Scratch(allocate(measuring.peak_floats - 16)))
