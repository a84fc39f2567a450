"""Large arrays whose memory is planned: each comes from one buffer, so shapes that vary leave no holes."""

import math
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memfit.errors import InputError, MemfitError

_MOST_FLOATS = 1 << 60  # numpy cannot describe an array that is much larger


def allocate(count: int) -> NDArray[np.float32]:
    """Page-aligned floats that take memory only once written, and return it the moment they are dropped."""
    return np.frombuffer(mmap.mmap(-1, 4 * max(count, 1), access=mmap.ACCESS_COPY), np.float32)


def aligned(floats: int) -> int:
    """Rounded up to whole cache lines."""
    return -(-floats // 16) * 16


class Scratch:
    """Hands out the parts of a buffer, one after another, each on a cache line.

    Without a buffer it only measures: its arrays have shapes but no memory. A plan runs the code that lays
    out a job's arrays on such a scratch, and reads `peak_floats`.
    """

    def __init__(self, buffer: NDArray[np.float32] | None = None) -> None:
        self._buffer, self._used = buffer, 0
        self._peak = [0]  # shared with its branches

    @classmethod
    def resident(cls, floats: int) -> "Scratch":
        """One whose memory is taken at once, so that a job's peak does not wait for its largest batch."""
        buffer = allocate(floats)
        buffer[:] = 0
        return cls(buffer)

    @property
    def peak_floats(self) -> int:
        """The size of a buffer that holds all that has been taken, from here or from a branch."""
        return self._peak[0]

    def take(self, *shape: int, dtype: type[np.generic] = np.float32) -> NDArray[Any]:
        count = math.prod(shape)
        start, floats = self._used, count if dtype is np.float32 else -(-count * dtype().itemsize // 4)
        self._used += aligned(floats)
        if self._buffer is None:
            if floats > _MOST_FLOATS:
                raise InputError(
                    "a model of these sizes would not fit on any machine: check its config and the input "
                    "length"
                )
            self._peak[0] = max(self._peak[0], self._used)
            return np.broadcast_to(dtype(), shape)
        part: NDArray[Any] = self._buffer[start : start + floats]
        if len(part) < floats:
            raise MemfitError("a job outgrew its planned buffer: this is a bug in memfit")
        return (part if dtype is np.float32 else part.view(dtype)[:count]).reshape(shape)

    def gather(self, source: NDArray[np.float32], rows: NDArray[np.intp]) -> NDArray[np.float32]:
        # With any mode but the default, numpy's `take` writes straight to `out`.
        return np.take(source, rows, axis=0, out=self.take(len(rows), *source.shape[1:]), mode="clip")

    def branch(self) -> "Scratch":
        """Another scratch over what is left. Its arrays overlap those that this one hands out later."""
        other = Scratch(self._buffer)
        other._used, other._peak = self._used, self._peak
        return other

    @contextmanager
    def frame(self) -> Iterator[None]:
        """What is taken inside is given back at the end."""
        used = self._used
        try:
            yield
        finally:
            self._used = used

    def reset(self) -> None:
        self._used = 0
