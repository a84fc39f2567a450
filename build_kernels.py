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
    compiler = shlex.split(os.environ.get("CC") or "cc")
    flags = [flag for own in paths_of(MACHINE).values() for flag in own]
    with tempfile.TemporaryDirectory() as folder:
        probe = Path(folder, "probe.c")
        probe.write_text("#include <math.h>\n#if !__has_builtin(__builtin_convertvector)\n#error\n#endif\n")
        try:
            command = [*compiler, *flags, "-shared", str(probe), "-o", f"{folder}/probe.so"]
            subprocess.run(command, capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError):
            return None
    return compiler


def zig_for(machine: str) -> tuple[list[str], dict[str, list[str]]]:
    """The compiler and its paths. Left alone, zig compiles for this very CPU."""
    compiler, paths = [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline", "-g0"], paths_of(machine)
    if "neon_dot" in paths:  # it names Arm's features in its own way
        paths["neon_dot"] = ["-mcpu=baseline+dotprod"]
    return compiler, paths


def build() -> None:
    compiler = system_compiler()
    compiler, paths = (compiler, paths_of(MACHINE)) if compiler else zig_for(MACHINE)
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
