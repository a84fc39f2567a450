"""Where a stored tensor's values come from."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import torch
from torch.nn import functional

from memfit.memory.buffers import allocate
from memfit.memory.sizes import MIB
from memfit.models.weights import Floats, Weights

# Large enough for a product to run at full speed, and small enough to be in the processor's cache still.
PIECE_BYTES = 4 * MIB
HOST = torch.device("cpu")


def piece_floats(shapes: Sequence[torch.Size]) -> int:
    """The size of a buffer that takes a piece of any of these, which is at least a row."""
    return max((min(shape.numel(), max(PIECE_BYTES // 4, shape[1:].numel())) for shape in shapes), default=0)


class PieceBuffer:
    """The one buffer that all of a model's tensors pass through."""

    def __init__(self, floats: int) -> None:
        self._floats = allocate(floats)

    def cut(self, shape: Sequence[int]) -> Iterator[tuple[slice, Floats]]:
        """A tensor's rows in runs of about one size, each with room for it."""
        width = math.prod(shape[1:])
        count = -(-shape[0] // (len(self._floats) // width))
        for number in range(count):
            start, stop = shape[0] * number // count, shape[0] * (number + 1) // count
            yield slice(start, stop), self._floats[: (stop - start) * width].reshape(-1, *shape[1:])


class FileTensor(ABC):
    def __init__(self, shape: torch.Size, buffer: PieceBuffer) -> None:
        self.shape, self._buffer = shape, buffer

    @abstractmethod
    def read(self, out: Floats, first_row: int) -> None: ...

    @abstractmethod
    def read_rows(self, numbers: Sequence[int], out: Floats) -> None: ...

    def rooms(self, rows: int | None = None) -> Iterator[tuple[slice, Floats]]:
        """For so many rows, or for all."""
        return self._buffer.cut(self.shape if rows is None else (rows, *self.shape[1:]))

    def pieces(self) -> Iterator[tuple[slice, torch.Tensor]]:
        for span, room in self.rooms():
            self.read(room, span.start)
            yield span, torch.from_numpy(room)

    def rows(self, numbers: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        distinct, places = torch.unique(numbers, return_inverse=True)
        wanted = distinct.tolist()
        found = torch.empty(len(wanted), self.shape[1], dtype=dtype, device=numbers.device)
        if wanted and not 0 <= wanted[0] <= wanted[-1] < self.shape[0]:
            raise IndexError("index out of range in self")  # as torch says it
        if wanted:
            self._read_into(found, lambda span, room: self.read_rows(wanted[span], room))
        return functional.embedding(places, found)

    def whole(self, device: torch.device = HOST, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        values = torch.empty(self.shape, dtype=dtype, device=device)
        self._read_into(values, lambda span, room: self.read(room, span.start))
        return values

    def _read_into(self, out: torch.Tensor, read: Callable[[slice, Floats], None]) -> None:
        """What is for a GPU goes through the buffer, so the host holds no more than a piece of it."""
        if out.is_cpu and out.dtype == torch.float32:
            read(slice(0, len(out)), out.numpy())
            return
        for span, room in self.rooms(len(out)):
            read(span, room)
            out[span].copy_(torch.from_numpy(room))


class ReadAhead:
    """Has the kernel fetch the tensor that followed this one last time, if it is not in the page cache."""

    def __init__(self, weights: Weights) -> None:
        self._weights, self._latest = weights, ""
        self._following: dict[str, str] = {}

    def note(self, name: str) -> None:
        self._following[self._latest], self._latest = name, name
        if hasattr(os, "posix_fadvise") and (ahead := self._weights.stored(self._following.get(name, ""))):
            size_bytes = min(ahead.size_bytes, 4 * PIECE_BYTES)
            os.posix_fadvise(ahead.file.fileno(), ahead.offset, size_bytes, os.POSIX_FADV_WILLNEED)


class CheckpointTensor(FileTensor):
    """Reading raises if the file has changed."""

    def __init__(
        self, weights: Weights, name: str, shape: torch.Size, buffer: PieceBuffer, ahead: ReadAhead
    ) -> None:
        super().__init__(shape, buffer)
        weights.require(name, tuple(shape))
        self._weights, self._name, self._ahead = weights, name, ahead

    def read(self, out: Floats, first_row: int) -> None:
        if not first_row:
            self._ahead.note(self._name)
        self._weights.read_into(self._name, out, first_row)

    def read_rows(self, numbers: Sequence[int], out: Floats) -> None:
        self._weights.read_rows(self._name, numbers, out)
