"""The kernels are reached through one interface, and their buffers are sized by their own layout."""

import re
from pathlib import Path

import numpy as np
import pytest

import memfit
from memfit.memory.buffers import Scratch, allocate


def test_other_packages_use_only_the_interface():
    source = Path(memfit.__file__).parent
    inner = "|".join(path.stem for path in (source / "runtime/kernels").glob("[a-z]*.py"))
    reaching_in = re.compile(rf"runtime\.kernels(\.| import .*\b({inner})\b)|import onnx")
    outside = [path for path in source.rglob("*.py") if path.parent.name != "kernels"]
    assert not [path for path in outside if reaching_in.search(path.read_text())]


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
