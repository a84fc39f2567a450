"""Other builds of the kernels than the installed one, and the emulators that run them."""

import fcntl
import hashlib
import importlib.util
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

import build_kernels
from build_kernels import MACHINE, SOURCES, compile_library, paths_of, zig_for

_DRIVER = Path(__file__).with_name("kernel_driver.c")
_ARM_LIBRARIES = "/usr/aarch64-linux-gnu"
_SANITIZERS = ("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")


@dataclass(frozen=True)
class Build:
    name: str
    machine: str = MACHINE
    flags: tuple[str, ...] = ()
    by_zig: bool = False

    @property
    def gcc(self):
        return require("gcc") if self.machine == MACHINE else require(f"{self.machine}-linux-gnu-gcc")

    def library(self, folder):
        """Any warning fails it."""
        compiler, paths, flags = [self.gcc], paths_of(self.machine), [*self.flags, "-Werror"]
        if self.by_zig:
            if not importlib.util.find_spec("ziglang"):
                pytest.skip("needs `pip install ziglang`")
            compiler, paths = zig_for(self.machine)
            compiler += ["-target", f"{self.machine}-linux-gnu"] * (self.machine != MACHINE)
        if "-DEMULATED" in flags:
            if not Path("/usr/include/simde").exists():
                pytest.skip("needs Debian's libsimde-dev")
            paths = {name: paths["avx2"] if own else [] for name, own in paths.items()}
        sources = [*sorted(SOURCES.glob("*.[ch]")), Path(build_kernels.__file__)]
        return _made(
            folder / f"{self.name}.so", sources, lambda to: compile_library(compiler, to, paths, flags)
        )

    def driver(self, folder):
        sanitizers = [flag for flag in self.flags if "sanitize" in flag]
        command = [self.gcc, *sanitizers, "-Wall", "-Wextra", "-Werror", _DRIVER, "-pthread", "-ldl", "-o"]
        return _made(folder / self.name, [_DRIVER], lambda to: subprocess.run([*command, to], check=True))

    def command(self, folder, cpu=None):
        """That starts the driver: under qemu, if it is for some `cpu`."""
        emulator = [require(f"qemu-{self.machine}"), "-cpu", cpu] if cpu else []
        if self.machine != MACHINE:
            emulator += ["-L", _ARM_LIBRARIES]
        library = build_kernels.ROOT / build_kernels.LIBRARY if self is INSTALLED else self.library(folder)
        return [*emulator, self.driver(folder), library]


# Inlined, the sanitizers' checks take eight times as long to compile.
_NO_INLINING = ("-fno-inline", "-Dalways_inline=unused")
# SIMDe makes the instructions of newer x86 CPUs out of AVX2's.
_SIMDE = ("-DEMULATED", "-DSIMDE_NO_INLINE", "-Wno-psabi") if MACHINE == "x86_64" else ()

INSTALLED = Build("installed")
SANITIZED = Build("sanitized", flags=("-O1", "-g1", *_SANITIZERS, *_NO_INLINING, *_SIMDE))
ARM = Build("arm", "aarch64")
ZIG = Build("zig", by_zig=True)
ZIG_ARM = Build("zig_arm", "aarch64", by_zig=True)


def require(program):
    return shutil.which(program) or pytest.skip(f"needs {program}")


def _made(file, sources, make):
    """Once for each version of the sources, among all of pytest's processes and runs."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in [*sources, Path(__file__)])).hexdigest()
    with open(f"{file}.made", "a+") as made:
        fcntl.flock(made, fcntl.LOCK_EX)
        made.seek(0)
        if made.read() != digest or not file.exists():
            made.truncate(0)
            make(file)
            made.write(digest)
    return file
