"""The library runs on any CPU of its architecture."""

from contextlib import closing

import numpy as np
import pytest

from memfit.runtime.kernels import DTYPES, Count, Program, native
from support import builds
from support.kernels import Draw, assert_same_bits, layers, run
from support.remote import Remote


def results(files):
    """Of every kind of step, in every type."""
    programs = [layers(Draw(np.random.default_rng(0)), files, dtype) for dtype in DTYPES]
    for program, _ in programs:
        run(program, 2)
    return np.stack([states for _, states in programs])


@pytest.mark.skipif(builds.MACHINE != "x86_64", reason="needs the library for x86")
@pytest.mark.parametrize(
    "build",
    [builds.INSTALLED, pytest.param(builds.ZIG, marks=pytest.mark.slow)],
    ids=lambda build: build.name,
)
@pytest.mark.parametrize(
    ("cpu", "path"),
    [
        ("Opteron_G1", "portable"),  # nothing past SSE2
        ("Nehalem", "portable"),
        ("SandyBridge", "portable"),  # AVX, but not AVX2
        ("Haswell,-fma", "portable"),
        ("Haswell,-xsave", "portable"),  # as if the system did not save the wide registers
        ("Haswell", "avx2"),
    ],
)
def test_an_older_x86_cpu_gets_a_path_that_it_can_run(build, cpu, path, build_folder, files):
    with closing(Remote(build.command(build_folder, cpu))) as remote:
        assert remote.library.path == path
        with remote.in_use(path):
            got = results(files)
    if path in native.paths:
        with closing(Remote(build.command(build_folder))) as remote, remote.in_use(path):
            assert_same_bits(got, results(files))


@pytest.mark.parametrize(("cpu", "path"), [("cortex-a53", "neon"), ("cortex-a76", "neon_dot")])
def test_an_arm_cpu_gets_its_fastest_path(cpu, path, build_folder):
    with closing(Remote(builds.ARM.command(build_folder, cpu))) as remote:
        assert remote.library.path == path


def test_the_sanitizer_sees_one_float_too_many(build_folder):
    program, count, x = Program(), Count(3), np.ones((3, 1), np.float32)
    program.activate(count, x, None, np.ones((4, 1), np.float32))
    count.most = 4
    count.set(4)
    remote = Remote(builds.SANITIZED.command(build_folder))
    with closing(remote), remote.in_use("portable"), pytest.raises(AssertionError, match="buffer-overflow"):
        program.run()
