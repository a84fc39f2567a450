"""Compiles the kernels. hatchling calls the hook below; `python build_kernels.py` rebuilds them in place."""

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).parent
LIBRARY = Path("src/memfit/runtime/kernels/native/libkernels.so")
SOURCES = ROOT / LIBRARY.parent

# If the compiler fused sums as it liked, a row's bits would depend on the rows beside it.
FLAGS = ["-std=gnu11", "-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno"]
FLAGS += ["-fno-strict-aliasing", "-Wall", "-Wextra"]
_AVX2 = ["-mavx2", "-mfma"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]
# Every library has all the paths of its architecture, and `run.c` chooses among them.
PATHS = {
    "x86_64": {
        "avx512_vnni": [*_AVX512, "-mavx512vnni"],
        "avx512": _AVX512,
        "avx2_vnni": [*_AVX2, "-mavxvnni"],
        "avx2": _AVX2,
    },
    "aarch64": {"neon_dot": ["-march=armv8.2-a+dotprod"], "neon": []},
}
MACHINE = {"arm64": "aarch64"}.get(platform.machine(), platform.machine())
ZIG = "ziglang>=0.14"
# The assembler may be older than the compiler.
_PROBE = """
#include <math.h>
#if !__has_builtin(__builtin_convertvector)
#error
#elif defined(__x86_64__)
#include <immintrin.h>
__m256i probe(__m256i v) { return _mm256_dpbusd_avx_epi32(v, v, v); }
#endif
"""


def paths_of(machine: str) -> dict[str, list[str]]:
    return {**PATHS.get(machine, {}), "portable": []}


def compile_library(
    compiler: Sequence[str], output: Path, paths: dict[str, list[str]], flags: Sequence[str] = ()
) -> None:
    units = {name: ["path.c", f"-DPATH={name}", f"-DPATH_{name}", *own] for name, own in paths.items()}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as threads:

        def run(*arguments: str, result: str) -> str:
            caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), folder)
            command = [*compiler, *FLAGS, *flags, *arguments, "-o", result]
            subprocess.run(command, cwd=SOURCES, env=os.environ | caches, check=True)
            return result

        units["run"] = ["run.c"]
        objects = threads.map(lambda name: run("-c", *units[name], result=f"{folder}/{name}.o"), units)
        # A running process may have the old library mapped, so that one is replaced, not written over.
        linked = output.absolute().with_name(f"new-{output.name}")
        Path(run("-shared", *objects, "-lm", result=str(linked))).replace(output)


@cache
def system_compiler() -> list[str] | None:
    """`$CC` or `cc`, if it has the C library's headers and knows every instruction set."""
    flags = [flag for own in paths_of(MACHINE).values() for flag in own]
    with tempfile.TemporaryDirectory() as folder:
        probe = Path(folder, "probe.so")
        try:
            compiler = shlex.split(os.environ.get("CC") or "cc")
            command = [*compiler, *FLAGS, *flags, "-shared", "-x", "c", "-", "-lm", "-o", str(probe)]
            subprocess.run(command, input=_PROBE, text=True, capture_output=True, check=True)
        except (OSError, ValueError, subprocess.CalledProcessError):
            return None
        return compiler if probe.exists() else None


def zig_for(machine: str) -> tuple[list[str], dict[str, list[str]]]:
    """The compiler and its paths. Left alone, zig compiles for this very CPU."""
    compiler, paths = [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline", "-g0"], paths_of(machine)
    if "neon_dot" in paths:  # it names Arm's features in its own way
        paths["neon_dot"] = ["-mcpu=baseline+dotprod"]
    for name in paths.keys() & {"avx512", "avx512_vnni"}:  # or older versions allow no 512-bit vector
        paths[name] = ["-mcpu=x86_64_v4", *paths[name]]
    return compiler, paths


def build() -> None:
    if compiler := system_compiler():
        compile_library(compiler, ROOT / LIBRARY, paths_of(MACHINE))
        return
    lack = f"`{os.environ.get('CC') or 'cc'}` is missing, broken or too old for memfit's kernels"
    if not find_spec("ziglang"):  # pip installs it, unless it is told not to isolate the build
        raise SystemExit(f'{lack}: set CC to GCC 11 or Clang 12 or later, or pip install "{ZIG}"')
    print(f"{lack}: using zig", file=sys.stderr)
    compiler, paths = zig_for(MACHINE)
    compile_library(compiler, ROOT / LIBRARY, paths)


class KernelsHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        return [] if system_compiler() else [ZIG]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build()
        # The library does not use Python's own interface, so one wheel serves every version.
        system = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{system}")
        build_data["artifacts"].append(f"/{LIBRARY}")


if __name__ == "__main__":
    build()
