"""Keeps a job's large files out of its container's page cache.

A container is charged for the pages that it reads and writes. The kernel cannot drop one that is dirty, and
Kubernetes counts one that was read twice in the working set, by which it evicts pods. Such pages also push
out the weights that a job streams. Libraries write many of these files, so one thread looks after them all.
"""

import os
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from memfit.memory.limits import container_bytes

_PAUSE_SECONDS = 0.05
_SHARE = 16  # a file below this part of the limit stays: it costs little, and may be read again


@contextmanager
def dropping_spent_pages() -> Iterator[None]:
    """For a process that is all memfit's own. With no container limit, it does nothing."""
    if (limit_bytes := container_bytes()) is None:
        yield
        return
    ended = threading.Event()

    def keep_dropping() -> None:
        while not ended.wait(_PAUSE_SECONDS):
            drop_spent_pages(limit_bytes // _SHARE)

    threading.Thread(target=keep_dropping, name="page-cache", daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def drop_spent_pages(least_bytes: int) -> None:
    """Of each open file, those before its position. Linux drops the clean ones, and writes the others out.

    Weights and scratch files are read at offsets, which leaves their position at the start, so they stay.
    This is only advice: it changes no data, and hides no error of a write from the file's owner.
    """
    with suppress(OSError):
        for name in os.listdir("/proc/self/fd"):
            with suppress(OSError):  # it may have been closed since
                if stat.S_ISREG(os.fstat(int(name)).st_mode) and (spent := _position(name)) >= least_bytes:
                    os.posix_fadvise(int(name), 0, spent, os.POSIX_FADV_DONTNEED)


def _position(descriptor: str) -> int:
    """Not by lseek, which would wait for a write that is under way."""
    with open(f"/proc/self/fdinfo/{descriptor}", "rb", buffering=0) as info:
        return int(info.read(64).split()[1])
