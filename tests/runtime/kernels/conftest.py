import zlib

import numpy as np
import pytest

from memfit.runtime.kernels import native
from support.kernels import Draw, Files


@pytest.fixture(params=native.paths)
def draw(request):
    """Runs a test on each path, with cases of its own."""
    before = native.path
    native.use(request.param)
    yield Draw(np.random.default_rng(zlib.crc32(request.node.name.encode())))
    native.use(before)


@pytest.fixture
def files(tmp_path):
    yield (files := Files(tmp_path))
    files.close()
