"""Two ranks that one parent forks swap their gradients in memory.

A socket of their own says when a box is ready: gloo's threads take 2 ms to pass on even one byte.
"""

import mmap
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memfit.memory.sizes import MIB

BOX_BYTES = 2 * MIB
_GLANCE_SECONDS = 0.2


class SwapBoxes:
    """Made before the fork."""

    def __init__(self) -> None:
        self._boxes = np.frombuffer(mmap.mmap(-1, 2 * BOX_BYTES), np.uint8).reshape(2, -1)
        self._lines, self._written = socket.socketpair(), [0, 1]  # by rank
        for line in self._lines:
            line.settimeout(_GLANCE_SECONDS)

    def swap(self, rank: int, own: NDArray[Any], check: Callable[[], None]) -> NDArray[Any]:
        """The other rank's values, until the next swap. `check` raises if that rank has failed."""
        box, boxes = self._written[rank], self._boxes[:, : own.nbytes].view(own.dtype)
        boxes[box] = own
        self._lines[rank].send(b".")
        while True:
            with suppress(TimeoutError):
                if self._lines[rank].recv(1):
                    break
            check()
        # A rank next writes to the box that it reads now, which the other has no more use for.
        self._written[rank] = 1 - box
        theirs: NDArray[Any] = boxes[1 - box]
        return theirs

    def close(self) -> None:
        for line in self._lines:
            line.close()
