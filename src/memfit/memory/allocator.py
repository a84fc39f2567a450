"""Making freed memory really leave the process.

A command fixes glibc's mmap threshold and turns huge pages off, so that its peaks repeat. Buffers are reused,
so this costs almost no time. From Python, the process is left as it is.
"""

import ctypes
import os
import sys

from memfit.memory.sizes import KIB, MIB

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_PR_SET_THP_DISABLE = 41

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None
_settled = False


def trim() -> None:
    """Hand the C heap's free pages back to the kernel."""
    if malloc_trim := getattr(_libc, "malloc_trim", None):
        malloc_trim(0)


def is_settled() -> bool:
    """Whether a large block leaves the process as soon as it is freed."""
    return _settled


def keep_freed() -> None:
    """Have a settled process reuse the large blocks that it frees, until it is settled again."""
    _mallopt(_M_MMAP_THRESHOLD, 32 * MIB)  # glibc's largest
    _mallopt(_M_TRIM_THRESHOLD, 2047 * MIB)


def _mallopt(setting: int, value: int) -> bool:
    mallopt = getattr(_libc, "mallopt", None)
    return bool(mallopt and mallopt(setting, value))


def settle_process(*, many_arrays: bool = False) -> None:
    """Make this process's memory and time repeatable. For commands only: a library leaves its host alone.

    Call it before numpy and pyarrow are imported. `many_arrays` is for a job whose time goes into short-lived
    arrays and small blocks, in several threads: they are then reused, at the cost of some MiB.
    """
    global _settled
    # A thread needs the GIL for a moment between two products, and by default waits 5 ms for it.
    sys.setswitchinterval(0.0005)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # unused here, and each thread would map a buffer
    os.environ["TOKIO_WORKER_THREADS"] = "2"  # of the client for buckets, which would start one for each core
    os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"  # the others keep what is freed
    # glibc raises this threshold as it goes, and then keeps large freed blocks in its heaps.
    if many_arrays:
        _mallopt(_M_MMAP_THRESHOLD, 2 * MIB)
        _mallopt(_M_TRIM_THRESHOLD, 8 * MIB)
    else:
        _settled = _mallopt(_M_MMAP_THRESHOLD, 128 * KIB)
        _mallopt(_M_TRIM_THRESHOLD, 128 * KIB)  # the default, which `keep_freed` may have raised
        _mallopt(_M_ARENA_MAX, 1)
    if prctl := getattr(_libc, "prctl", None):
        # Where huge pages are always on, one touched byte of a stack or heap can cost 2 MiB.
        prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))
