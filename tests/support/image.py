"""Builds the Dockerfile and runs its image with no container engine.

A stage is a folder. A command has that folder as its root, in namespaces of its own, so it sees the
Dockerfile's paths and is process 1. This machine's Python and libraries stand in for the base images.
"""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pytest

import memfit
from support.server import PATIENCE_SECONDS, tree, wait_for

PROJECT = Path(__file__).parents[2]
_SLIM_TOOLS = ("cat", "chmod", "env", "mkdir", "sh", "sleep")
_COMPILER = ("/usr/bin", "/usr/include", "/usr/libexec", "/etc/alternatives")
_LIBRARIES = ("/usr/lib", "/usr/lib64", "/etc/ssl/certs", "/dev/null", "/dev/urandom")
_NETWORK = ("/etc/hosts", "/etc/resolv.conf", "/etc/pip.conf")
_NAMESPACES = ("unshare", "--mount", "--pid", "--fork", "--kill-child")


def require_namespaces():
    if os.geteuid() or not shutil.which("unshare") or subprocess.run([*_NAMESPACES, "true"]).returncode:
        pytest.skip("the image runs in namespaces, which take util-linux and root")


def instructions():
    lines = [line for line in (PROJECT / "Dockerfile").read_text().splitlines() if not line.startswith("#")]
    return [line.split(maxsplit=1) for line in "\n".join(lines).replace("\\\n", "").splitlines() if line]


def is_in_context(path):
    """By .dockerignore, where the last pattern that matches a path or a folder above it decides."""
    is_sent = True
    for line in (PROJECT / ".dockerignore").read_text().splitlines():
        pattern = re.escape(line.removeprefix("!")).replace(r"\*\*/", "(.+/)?").replace(r"\*", "[^/]*")
        if re.fullmatch(f"{pattern}(/.*)?", str(path)):
            is_sent = line.startswith("!")
    return is_sent


@dataclass
class Image:
    root: Path
    lent: list[str]  # this machine's files, which it sees read-only
    variables: dict[str, str]
    user: str = "0:0"
    folder: str = "/"
    words: dict[str, list[str]] = field(default_factory=dict)  # ENTRYPOINT and CMD

    def at(self, path):
        return self.root / os.path.join(self.folder, path).lstrip("/")

    def run(self, *arguments, **options):
        """As `docker run`."""
        return Container(self, [*self.words["ENTRYPOINT"], *(arguments or self.words["CMD"])], **options)


class Container:
    """`volumes` and `read_only_volumes` map its paths to ours."""

    def __init__(
        self,
        image,
        command,
        variables=None,
        volumes=None,
        read_only_volumes=None,
        user=None,
        read_only=False,
        network=True,
    ):
        root, self._log = image.root, tempfile.NamedTemporaryFile("a+")  # noqa: SIM115 - it lives as long as this
        lent = {path: path for path in image.lent if os.path.exists(path)} | (read_only_volumes or {})
        steps = [["mount", "--bind", root, root], ["mount", "-t", "proc", "proc", root / "proc"]]
        for inside, source in (lent | (volumes or {})).items():
            target = image.at(inside)
            if not target.exists() and not inside.startswith("/proc/"):
                target.parent.mkdir(parents=True, exist_ok=True)
                target.mkdir() if os.path.isdir(source) else target.touch()
            steps.append(["mount", "--bind", "-o", "ro" if inside in lent else "rw", source, target])
        steps += [["mount", "-o", "remount,bind,ro", root]] * read_only
        uid, gid = (user or image.user).split(":")
        pairs = {"HOME": "/", "HOSTNAME": "memfit-7c9f-x2k4q"} | image.variables | (variables or {})
        self._as_user = ["--setuid", uid, "--setgid", gid, "env", "-i", *map("=".join, pairs.items())]
        steps.append(["exec", "unshare", "--root", root, "--wd", image.folder, *self._as_user, *command])
        script = " && ".join(shlex.join(map(str, step)) for step in steps)
        self._process = subprocess.Popen(
            [*_NAMESPACES, *["--net"] * (not network), "sh", "-c", script],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
        )
        self.log_path = Path(self._log.name)

    @property
    def log(self):
        return self.log_path.read_text()

    @property
    def pid(self):
        """Of its process 1, as we see it."""
        return tree(self._process.pid)[1]

    @property
    def entry(self):
        """The words before a command that runs inside it, as under `kubectl exec`."""
        return ["nsenter", "--target", str(self.pid), "--mount", "--pid", "--root", "--wd", *self._as_user]

    def signal(self, number=signal.SIGTERM):
        os.kill(self.pid, number)

    def wait_for(self, condition):
        wait_for(lambda: condition() or self._process.poll() is not None)
        assert self._process.poll() is None, self.log

    def wait(self, seconds=PATIENCE_SECONDS):
        with self:
            status = self._process.wait(seconds)
        assert "Traceback" not in self.log, self.log
        return status

    def succeed(self):
        assert self.wait() == 0, self.log
        return self.log

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self._process.poll() is None:  # a change of user undoes --kill-child
            with suppress(OSError, ValueError, IndexError):
                self.signal(signal.SIGKILL)
        self._process.kill()
        self._process.wait()


class BuildFailed(Exception):
    pass


def build(folder, arguments, secrets=None, variables=None, with_pip=False):
    """`variables` are for RUN alone. Unless `with_pip`, the first stage is the tests' own install."""
    stages, image = {}, None
    for verb, rest in instructions():
        if verb == "FROM":
            base, *_, name = (*rest.split(), "last") if " AS " not in rest else rest.split()
            image = stages[name] = _base_image(folder / name, base, with_pip)
            declared, is_skipped = {}, name != "last" and not with_pip
        elif verb in ("ARG", "ENV"):
            for key, value in (one.split("=", 1) for one in _expanded(rest, declared | image.variables)):
                if verb == "ARG":
                    declared[key] = arguments.get(key, value)
                else:
                    image.variables[key] = value
        elif verb == "WORKDIR":
            image.folder = rest
            image.at(".").mkdir(exist_ok=True)
        elif verb == "COPY":
            _copy(image, rest.split(), stages)
        elif verb == "RUN" and not is_skipped:
            _run(image, rest, (variables or {}) | declared, secrets or {})
        elif verb == "USER":
            image.user = rest
        elif verb in ("ENTRYPOINT", "CMD"):
            image.words[verb] = json.loads(rest)
        else:
            assert verb in ("RUN", "EXPOSE"), f"{verb} is not imitated"
    return image


def _expanded(words, variables):
    printed = subprocess.check_output(["/bin/sh", "-c", f"printf '%s\\n' {words}"], env=variables, text=True)
    return printed.splitlines()


def _copy(image, words, stages):
    *sources, target = words
    if sources[0].startswith("--from="):
        shutil.copytree(stages[sources[0].removeprefix("--from=")].at(sources[1]), image.at(target), True)
        return
    for source in map(PROJECT.joinpath, sources):
        assert is_in_context(source.relative_to(PROJECT)), source
        for file in filter(Path.is_file, source.rglob("*")) if source.is_dir() else [source]:
            if is_in_context(file.relative_to(PROJECT)):
                to = image.at(target) / file.relative_to(source if source.is_dir() else source.parent)
                to.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, to)


def _run(image, script, variables, secrets):
    mounts = {}
    while found := re.match(r"--mount=(\S+)\s+", script):
        keys, script = dict(pair.split("=") for pair in found[1].split(",")), script[found.end() :]
        if keys["type"] == "bind":
            assert is_in_context(keys["source"])
            mounts[keys["target"]] = PROJECT / keys["source"]
        elif keys["id"] in secrets:
            mounts[f"/run/secrets/{keys['id']}"] = secrets[keys["id"]]
    container = Container(image, ["sh", "-c", script], variables, read_only_volumes=mounts)
    if container.wait(1800):
        raise BuildFailed(container.log)
    for path in mounts:
        image.at(path).unlink()


def _base_image(root, name, with_pip):
    for path in ("usr/bin", "usr/local/bin", "usr/local/lib", "proc", "tmp", "var/tmp"):
        (root / path).mkdir(parents=True)
    for path in ("tmp", "var/tmp"):
        (root / path).chmod(0o1777)
    for path in ("bin", "lib", "lib64"):
        (root / path).symlink_to(f"usr/{path}")
    for tool in _SLIM_TOOLS:
        shutil.copy(shutil.which(tool), root / "usr/bin")
    image = Image(root, [*_LIBRARIES, *_COMPILER * ("slim" not in name)], {"PATH": "/usr/local/bin:/usr/bin"})
    if with_pip:
        _copy_python(image, name)
        return image
    source = str(Path(memfit.__file__).parents[1])
    image.lent += [sys.base_prefix, sys.prefix, source]
    start = f"#!/bin/sh\nPYTHONPATH={shlex.quote(source)} exec {shlex.quote(sys.executable)} -P"
    programs = {"usr/local/bin/python": ""} if "slim" in name else {"opt/memfit/bin/memfit": "-m memfit"}
    for path, words in programs.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(f'{start} {words} "$@"\n')
        (root / path).chmod(0o755)
    return image


def _copy_python(image, name):
    """The base image's version if it is here, and as that has it: with pip, and with no bytecode."""
    where = "import os, sys; print(os.path.realpath(sys.executable), os.path.dirname(os.__file__), sep='\\n')"
    for python in filter(
        None, (shutil.which(re.match(r"python:[\d.]+", name)[0].replace(":", "")), sys.executable)
    ):
        if (found := subprocess.run([python, "-c", where], capture_output=True, text=True)).returncode == 0:
            break
    program, library = map(Path, found.stdout.splitlines())
    unwanted = shutil.ignore_patterns("__pycache__", "site-packages", "test", "tests", "*.a", "EXTERNALLY-*")
    shutil.copytree(library, image.at("/usr/local/lib") / library.name, ignore=unwanted)
    shutil.copy(program, image.at("/usr/local/bin/python"))
    for shared in library.parent.glob("libpython*.so.*"):
        shutil.copy(shared, image.at("/usr/local/lib"))
    image.variables["LD_LIBRARY_PATH"] = "/usr/local/lib"
    image.lent += _NETWORK
    if "slim" not in name:
        Container(image, ["python", "-m", "ensurepip"]).succeed()
