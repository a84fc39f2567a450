"""A small virtual machine: Debian's kernel under qemu's emulation, with one disk and no network device.

The disk has busybox, this Python, and the packages that memfit needs, under the paths that they have here.
"""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
DEBIAN_PACKAGES = "qemu-system-x86 busybox-static e2fsprogs"
_KERNEL = "linux-image-cloud-amd64"  # NVMe and ext4 are built into it, so it needs no initial RAM disk
_NEEDED = ("memfit", "torch", "transformers", "msgspec", "prometheus-client", "starlette", "uvicorn")
_UNUSED = shutil.ignore_patterns("site-packages", "test", "config-*", "*.opt-?.pyc")

_INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mkdir -p /dev/shm && mount -t tmpfs tmpfs /dev/shm
mount -t cgroup2 cgroup2 /sys/fs/cgroup
ip link set lo up
export HOME=/root PATH=/bin PYTHONPATH=/memfit:{site} DO_NOT_TRACK=1
cd /job && {python} guest.py
sync
poweroff -f
"""


def fetch_kernel(folder: Path) -> Path:
    """Unpacked, and not installed."""
    if not (found := list(folder.glob("boot/vmlinuz-*"))):
        folder.mkdir(parents=True, exist_ok=True)
        depends = subprocess.check_output(["apt-cache", "depends", _KERNEL], text=True)
        subprocess.run(
            ["apt-get", "download", "-qq", depends.split("Depends:")[1].split()[0]], cwd=folder, check=True
        )
        subprocess.run(["dpkg", "-x", next(folder.glob("*.deb")), folder], check=True)
        found = list(folder.glob("boot/vmlinuz-*"))
    return found[0]


def stage_system(top: Path) -> None:
    python, site = Path(sys.executable).resolve(), sysconfig.get_path("purelib")
    library = Path(sysconfig.get_path("stdlib"))
    shutil.copytree(library, _under(top, library), ignore=_UNUSED, copy_function=_link)
    shutil.copytree(ROOT / "src/memfit", top / "memfit/memfit")
    for path in (python, *_package_files()):
        _link(path, _under(top, path))
    _link(Path(shutil.which("busybox") or ""), top / "bin/busybox")
    binaries = [python, *(path for path in top.rglob("*.so*") if path.is_file())]
    needs = subprocess.run(["ldd", *binaries], capture_output=True, text=True, check=False).stdout
    for name in set(re.findall(r"^\t(?:\S+ => )?(/\S+)", needs, re.MULTILINE)):
        if not Path(name).is_relative_to(top):
            _link(Path(name), _under(top, Path(name)))
    for folder in ("proc", "sys", "dev", "tmp", "var/tmp", "root", "etc"):
        (top / folder).mkdir(parents=True, exist_ok=True)
    (top / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    (top / "init").write_text(_INIT.format(python=python, site=site))
    (top / "init").chmod(0o755)


def boot(kernel: Path, top: Path, disk: Path) -> Iterator[str]:
    """The lines of the console, until the machine powers off."""
    disk.unlink(missing_ok=True)
    subprocess.run(
        ["mke2fs", "-q", "-t", "ext4", "-d", top, disk, "12G"], check=True, stdout=subprocess.DEVNULL
    )
    command = ["qemu-system-x86_64", "-accel", "tcg", "-cpu", "max", "-smp", "2", "-m", "3G", "-nic", "none"]
    command += ["-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot", "-kernel", str(kernel)]
    command += ["-drive", f"file={disk},format=raw,if=none,id=disk", "-device", "nvme,serial=disk,drive=disk"]
    # On a busy host, the kernel would take its timer for broken.
    command += [
        "-append",
        "root=/dev/nvme0n1 rw rootwait init=/init console=ttyS0 quiet panic=-1 no_timer_check",
    ]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, errors="replace"
    ) as qemu:
        try:
            assert qemu.stdout
            yield from qemu.stdout
        finally:
            qemu.kill()


def copy_out(disk: Path, folder: str, target: Path) -> None:
    subprocess.run(["debugfs", "-R", f"rdump {folder} {target}", disk], check=True, capture_output=True)


def _package_files() -> Iterator[Path]:
    waiting, seen = list(_NEEDED), set()
    while waiting:
        try:
            package = importlib.metadata.distribution(waiting.pop())
        except importlib.metadata.PackageNotFoundError:  # it is for another version of Python
            continue
        if package.name not in seen:
            seen.add(package.name)
            needs = map(Requirement, package.requires or ())
            waiting += [one.name for one in needs if not one.marker or one.marker.evaluate({"extra": ""})]
            for file in package.files or ():
                path = Path(os.path.normpath(file.locate()))
                compiled = path.parent / "__pycache__" / f"{path.stem}.{sys.implementation.cache_tag}.pyc"
                yield from filter(Path.is_file, (path, compiled))


def _under(top: Path, path: Path) -> Path:
    return top / path.relative_to("/")


def _link(source: str | Path, target: str | Path) -> None:
    if not os.path.exists(target):
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(os.path.realpath(source), target)
        except OSError:
            shutil.copy2(source, target)
