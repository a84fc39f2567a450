"""Memory for batches. Fresh pages cost more to touch than a batch costs to copy, so they are used again."""

import contextlib
import mmap
import weakref
from typing import Any, Final

import numpy as np

from memfit.memory.sizes import KIB, MIB

_SMALL_BYTES: Final = 16 * KIB  # malloc reuses these as well as we would


def own_pages(size_bytes: int) -> mmap.mmap:
    """Memory that leaves the process when it is dropped, whatever malloc's settings are."""
    pages = mmap.mmap(-1, max(1, size_bytes), flags=mmap.MAP_PRIVATE)
    if size_bytes >= 2 * MIB:
        with contextlib.suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


class BufferPool:
    """Buffers of one size. One comes back only when the last array or tensor on it is gone."""

    def __init__(self, size_bytes: int, most_spare: int) -> None:
        self._size_bytes, self._most_spare = size_bytes, most_spare
        self._spare: list[mmap.mmap] = []
        self._lent: dict[int, tuple[weakref.ref[np.ndarray], mmap.mmap]] = {}

    def take(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        if self._size_bytes <= _SMALL_BYTES:
            return np.empty(shape, dtype)
        # The last to come back is the likeliest to be in the CPU's cache. A new one has no huge pages, so
        # that a batch that the caller keeps holds only the pages that it fills.
        pages = self._spare.pop() if self._spare else mmap.mmap(-1, self._size_bytes, flags=mmap.MAP_PRIVATE)
        # Every view of this array has it as its base, and a tensor holds the array.
        array = np.ndarray(shape, dtype, pages)
        watch = weakref.ref(array, self._give_back)
        self._lent[id(watch)] = watch, pages
        return array

    def _give_back(self, watch: "weakref.ref[np.ndarray]") -> None:
        lent = self._lent.pop(id(watch), None)
        if lent and len(self._spare) < self._most_spare:
            self._spare.append(lent[1])

    def close(self) -> None:
        """Arrays that are still in use keep their pages alive by themselves."""
        self._most_spare = 0
        self._lent.clear()
        self._spare.clear()
