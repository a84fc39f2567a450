"""Keeping what one micro-batch frees for the next. Touching fresh pages takes a quarter of a step."""

import ctypes

from memfit.memory.allocator import is_settled, settle_process, trim
from memfit.memory.meter import process_bytes
from memfit.memory.sizes import MIB

# glibc's M_MMAP_THRESHOLD, at its largest, and M_TRIM_THRESHOLD.
_KEEPING = {-3: 32 * MIB, -1: 2047 * MIB}


class Heap:
    """Between micro-batches, the process holds at most `kept_bytes` more than it does now."""

    def __init__(self, kept_bytes: int) -> None:
        self._most_bytes, self._keeps = process_bytes() + kept_bytes, bool(kept_bytes)
        # A command's own allocator may be set. A library leaves its host's alone.
        self._unsettled = self._keeps and is_settled()
        for setting in _KEEPING.items() if self._unsettled else ():
            ctypes.CDLL(None).mallopt(*setting)

    def tidy(self) -> None:
        if (self._keeps or not is_settled()) and process_bytes() > self._most_bytes:
            trim()

    def close(self) -> None:
        if self._unsettled:
            settle_process()
