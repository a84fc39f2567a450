"""The threads with which a worker uses idle cores."""

import ctypes
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from memfit.job.thread_pool import Call, Pending, ThreadPool

_current_core = getattr(ctypes.PyDLL(None), "sched_getcpu", None) if sys.platform == "linux" else None


class HelpingThreads(ThreadPool):
    """They wake on any core but their caller's.

    Linux often wakes a thread on the core of the one that woke it, above all in a virtual machine whose other
    cores sleep. By the time that it moves one of the two, a short query is over.
    """

    def submit(self, calls: Iterable[Call]) -> Pending:
        if _current_core is None:
            return super().submit(calls)
        self.hire(self._size)
        cores = os.sched_getaffinity(0)
        if others := cores - {_current_core()}:
            for thread in self._threads:
                _confine(thread.native_id or 0, others)
        return super().submit(partial(_run_anywhere, cores, call) for call in calls)


def _run_anywhere(cores: set[int], call: Call) -> None:
    _confine(0, cores)  # another process may come to want the core that it woke on
    call()


def _confine(thread_id: int, cores: set[int]) -> None:
    with suppress(OSError):  # a sandbox may forbid it
        os.sched_setaffinity(thread_id, cores)
