"""What the container or host allows: memory and cores, from cgroup v1, cgroup v2 and /proc."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_ROOT = Path("/")

# cgroup v1 spells "no limit" as the largest multiple of the page size under 2**63.
_UNLIMITED = 1 << 60

# For each cgroup version: the files that hold limits, the file of use, and the prefix in memory.stat.
_MEMORY_FILES = {
    1: (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
    2: (("memory.max", "memory.high"), "memory.current", ""),
}


def available_bytes(root: Path = _ROOT) -> int | None:
    """Memory that can still be taken, or None if the system does not say. Page cache counts as free."""
    return max(0, min(rooms)[0]) if (rooms := _rooms(root)) else None


def container_bytes(root: Path = _ROOT) -> int | None:
    """The cgroup's limit that leaves the least, if it leaves less than the host has."""
    limit = min(_rooms(root), default=(0, _UNLIMITED))[1]
    return limit if limit < _UNLIMITED else None


def _rooms(root: Path) -> list[tuple[int, int]]:
    """What is left under each limit, and the limit."""
    host = _table(root / "proc/meminfo").get("MemAvailable")
    rooms = [] if host is None else [(host * 1024, _UNLIMITED)]
    for version, group in _groups(root, "memory"):
        limit_files, usage_file, prefix = _MEMORY_FILES[version]
        stat = _table(group / "memory.stat")
        # In v1 this row also tells the limit of a parent that a container cannot see.
        limits = [stat.get("hierarchical_memory_limit", _UNLIMITED)]
        limits += [n for name in limit_files for n in _numbers(group / name)]
        if min(limits) < _UNLIMITED:
            # Not the "file" or "cache" rows: those include tmpfs, which the kernel cannot drop.
            cache = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
            used = max(0, sum(_numbers(group / usage_file)) - cache)
            rooms.append((min(limits) - used, min(limits)))
    return rooms


def usable_cores(root: Path = _ROOT) -> int:
    """Cores that the affinity mask and the tightest CPU quota allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for version, group in _groups(root, "cpu"):
        names = ("cpu.max",) if version == 2 else ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        match [n for name in names for n in _numbers(group / name)]:
            case [quota, period] if period:
                # Rounded up: 1.5 cores do more with two threads than with one.
                cores = min(cores, -(-quota // period))
    return max(1, cores)


def is_in_memory(folder: Path) -> bool:
    """Whether the folder's files take memory, not disk. It need not exist yet."""
    folder = Path(os.path.realpath(folder))
    device = next(filter(os.path.exists, (folder, *folder.parents))).stat().st_dev
    mounts = (line.partition(" - ") for line in _text(_ROOT / "proc/self/mountinfo").splitlines())
    return any(
        mount.split()[2] == f"{os.major(device)}:{os.minor(device)}" and kind.startswith(("tmpfs ", "ramfs "))
        for mount, _, kind in mounts
    )


def _groups(root: Path, controller: str) -> Iterator[tuple[int, Path]]:
    """This process's cgroup folder for `controller`, then each parent that is visible."""
    paths: dict[int, PurePosixPath] = {}
    for line in _text(root / "proc/self/cgroup").splitlines():
        match line.split(":", 2):
            case ["0", "", path]:
                paths[2] = PurePosixPath(path)
            case [_, controllers, path] if controller in controllers.split(","):
                paths[1] = PurePosixPath(path)
    for line in _text(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        if len(mount) < 5 or len(filesystem) < 3:
            continue
        version = {"cgroup": 1, "cgroup2": 2}.get(filesystem[0], 0)
        if version not in paths or (version == 1 and controller not in filesystem[2].split(",")):
            continue
        # A container often has its own group mounted as the top, under a path that it cannot see.
        own = paths[version]
        below = own.relative_to(mount[3]).parts if own.is_relative_to(mount[3]) else ()
        if ".." in below:
            below = ()
        top = root / mount[4].lstrip("/")
        for depth in range(len(below), -1, -1):
            yield version, top.joinpath(*below[:depth])


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    """The whole numbers in a file; `max` and `-1`, which mean no limit, are left out."""
    return [int(word) for word in _text(path).split() if word.isdecimal()]


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _text(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}
