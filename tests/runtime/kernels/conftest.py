import zlib

import numpy as np
import pytest

from build_kernels import paths_of
from memfit.runtime.kernels import native
from support import builds
from support.kernels import Draw, Files
from support.remote import Remote

# The oldest of qemu's CPUs that has each path, so that a newer instruction would end the process.
_ARM_CPUS = {"neon_dot": "cortex-a76", "neon": "cortex-a53", "portable": "cortex-a53"}
# The share of the cases that each build runs, and its paths that are not left to `make test-all`.
_BUILDS = {
    builds.SANITIZED: (0.1, ["avx512_vnni", "avx512", "avx2_vnni", "avx2", "portable"]),
    builds.ARM: (0.1, ["neon_dot", "neon"]),
    builds.ZIG: (1, []),
    builds.ZIG_ARM: (0.1, []),
}


def _targets():
    yield from (pytest.param((None, path), id=path) for path in native.paths)
    for build, (_, quick) in _BUILDS.items():
        for path in native.paths if build is builds.ZIG else paths_of(build.machine):
            marks = [] if path in quick else [pytest.mark.slow]
            yield pytest.param((build, path), id=f"{build.name}_{path}", marks=marks)


@pytest.fixture(scope="session")
def build_folder(request, tmp_path_factory):
    cache = getattr(request.config, "cache", None)
    return cache.mkdir("kernels") if cache else tmp_path_factory.mktemp("kernels")


@pytest.fixture(scope="package")
def remotes(build_folder):
    """Gives the process of a build; a new one, if a test has ended the last."""
    started, failures = {}, {}

    def remote(build, cpu):
        if build in failures:
            raise failures[build]
        if (build, cpu) not in started or not started[build, cpu].is_alive:
            try:
                started[build, cpu] = Remote(build.command(build_folder, cpu))
            except Exception as error:  # or each test would compile it again
                raise failures.setdefault(build, error) from None
        return started[build, cpu]

    yield remote
    for process in started.values():
        process.close()


@pytest.fixture(params=_targets())
def draw(request, remotes):
    """Runs a test on each path of each build, with cases of its own."""
    (build, path), rng = request.param, np.random.default_rng(zlib.crc32(request.node.name.encode()))
    if build is None:
        before = native.path
        native.use(path)
        yield Draw(rng)
        native.use(before)
        return
    remote = remotes(build, _ARM_CPUS[path] if build.machine != builds.MACHINE else None)
    if path not in remote.library.paths:
        pytest.skip(f"this CPU can neither run nor emulate {path}")
    with remote.in_use(path):
        yield Draw(rng, _BUILDS[build][0])


@pytest.fixture
def files(tmp_path):
    yield (files := Files(tmp_path))
    files.close()
