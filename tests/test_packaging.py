"""What is built for pip: one wheel for every Python, from any compiler that can, or else from zig."""

import os
import platform
import subprocess
import sys
import tarfile
import zipfile

import pytest

import build_kernels
from support.builds import require

NATIVE = "memfit/runtime/kernels/native"


def hook(name, *arguments, folder=build_kernels.ROOT, **environment):
    """Calls the build backend, as pip does."""
    code = f"import hatchling.build as backend, sys; print(backend.{name}(*sys.argv[1:]))"
    command, environment = [sys.executable, "-c", code, *arguments], os.environ | environment
    return subprocess.check_output(command, cwd=folder, env=environment, text=True).strip()


@pytest.mark.parametrize("kind", ["wheel", "editable"])
def test_zig_is_required_only_where_there_is_no_compiler(kind, tmp_path):
    assert "ziglang" not in hook(f"get_requires_for_build_{kind}", CC=require("gcc"))
    assert "ziglang" in hook(f"get_requires_for_build_{kind}", CC="", PATH=str(tmp_path))


def test_a_broken_or_old_compiler_is_not_used(tmp_path, monkeypatch):
    gcc, old = require("gcc"), tmp_path / "old"
    old.write_text(f'#!/bin/sh\ncase "$*" in *vnni*|*dotprod*) exit 1;; esac; exec {gcc} "$@"\n')
    old.chmod(0o755)
    for compiler in ("false", "true", str(tmp_path / "none"), "'gcc", f"{gcc} -nostdinc", str(old)):
        monkeypatch.setenv("CC", compiler)
        assert build_kernels.system_compiler.__wrapped__() is None, compiler


def test_the_sdist_compiles_with_no_warning_to_one_wheel_for_every_python(tmp_path):
    with tarfile.open(tmp_path / hook("build_sdist", tmp_path)) as sdist:
        assert not [name for name in sdist.getnames() if name.endswith(".so")]
        sdist.extractall(tmp_path / "source", filter="data")
    compiler = f"{require('gcc')} -Werror"
    name = hook("build_wheel", tmp_path, folder=next((tmp_path / "source").iterdir()), CC=compiler)
    assert name.endswith(f"-py3-none-linux_{platform.machine()}.whl")
    with zipfile.ZipFile(tmp_path / name) as wheel:
        assert [name for name in wheel.namelist() if name.startswith(NATIVE)] == [f"{NATIVE}/libkernels.so"]
        wheel.extractall(tmp_path / "site")
    assert "Requires-Dist: onnx" not in next(tmp_path.glob("site/*.dist-info/METADATA")).read_text()
    code = "from memfit.runtime import kernels; assert kernels.flops_a_second(); print(kernels.__file__)"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert str(tmp_path) in subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)


@pytest.mark.parametrize("call", ["memfit.cli.main()", "memfit.serve('model')"])
def test_serving_without_its_extra_names_it(call):
    absent = dict.fromkeys(["msgspec", "prometheus_client", "starlette", "uvicorn"])
    code = f"import sys; sys.modules.update({absent}); import memfit.cli; {call}"
    said = subprocess.run([sys.executable, "-c", code, "serve", "model"], capture_output=True, text=True)
    assert said.returncode and 'pip install "memfit[serve]"' in said.stderr
