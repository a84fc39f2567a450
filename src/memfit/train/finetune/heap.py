"""Keeping what one micro-batch frees for the next. Touching fresh pages takes a quarter of a step."""

from memfit.memory.allocator import is_settled, keep_freed, settle_process, trim
from memfit.memory.meter import process_bytes


class Heap:
    """Between micro-batches, the process holds at most `kept_bytes` more than it does now."""

    def __init__(self, kept_bytes: int) -> None:
        self._most_bytes, self._keeps = process_bytes() + kept_bytes, bool(kept_bytes)
        # A command's own allocator may be set. A library leaves its host's alone.
        self._unsettled = self._keeps and is_settled()
        if self._unsettled:
            keep_freed()

    def tidy(self) -> None:
        if (self._keeps or not is_settled()) and process_bytes() > self._most_bytes:
            trim()

    def close(self) -> None:
        if self._unsettled:
            settle_process()
