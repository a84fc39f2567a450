"""The files that hold a streamed model while it trains. They have no names, so a kill leaves none behind."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from itertools import pairwise, starmap
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from memfit.errors import MemfitError
from memfit.memory.sizes import KIB
from memfit.models.weights import Floats
from memfit.runtime.torch.streaming.sources import PIECE_BYTES, FileTensor, PieceBuffer

_PAGE_BYTES = 4 * KIB
_GAP_BYTES = 16 * KIB  # rows that are closer than this take one call, with what lies between them

Marks = NDArray[np.bool_]


class ScratchFile:
    """What has not been written reads as zeros. Several threads may use it at once."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._size_bytes = folder, 0
        try:
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        except OSError as error:
            raise self._failure(error) from None

    def close(self) -> None:
        self._file.close()

    def reserve(self, size_bytes: int) -> int:
        offset = self._size_bytes
        self._size_bytes += -(-size_bytes // _PAGE_BYTES) * _PAGE_BYTES
        return offset

    def read(self, out: NDArray[Any], offset: int) -> None:
        rest = out.data.cast("B")
        try:
            while rest and (done := os.preadv(self._file.fileno(), [rest], offset)):
                rest, offset = rest[done:], offset + done
        except OSError as error:
            raise self._failure(error) from None
        if rest:
            np.frombuffer(rest, np.uint8).fill(0)

    def write(self, values: NDArray[Any], offset: int) -> None:
        rest = values.data.cast("B")
        try:
            while rest:
                done = os.pwrite(self._file.fileno(), rest, offset)
                rest, offset = rest[done:], offset + done
        except OSError as error:
            raise self._failure(error) from None

    def put(self, flat: torch.Tensor, offset: int) -> None:
        """A GPU's tensor goes through the host, a piece at a time."""
        for number, piece in enumerate(torch.split(flat.view(torch.uint8), PIECE_BYTES)):
            self.write(piece.cpu().numpy(), offset + number * PIECE_BYTES)

    def get(self, dtype: torch.dtype, device: torch.device, elements: int, offset: int) -> torch.Tensor:
        flat = torch.empty(elements, dtype=dtype, device=device)
        for number, piece in enumerate(torch.split(flat.view(torch.uint8), PIECE_BYTES)):
            on_host = piece if piece.is_cpu else torch.empty(len(piece), dtype=torch.uint8)
            self.read(on_host.numpy(), offset + number * PIECE_BYTES)
            if on_host is not piece:
                piece.copy_(on_host)
        return flat

    def _failure(self, error: OSError) -> MemfitError:
        return MemfitError(
            f"a scratch file of training in {self._folder} failed: {error.strerror}. Make room on that disk; "
            "the same command then goes on from the last checkpoint"
        )


class ScratchTensor(FileTensor):
    """It starts as zeros, and knows which of its rows have been written: the others cost no reading."""

    def __init__(self, file: ScratchFile, shape: torch.Size, buffer: PieceBuffer) -> None:
        super().__init__(shape, buffer)
        self._file, self._offset = file, file.reserve(4 * shape.numel())
        self._row_bytes = 4 * shape[1:].numel()
        self.written: Marks = np.zeros(shape[0], np.bool_)

    def clear(self) -> None:
        self.written[:] = False

    def read(self, out: Floats, first_row: int) -> None:
        written = self.written[first_row : first_row + len(out)]
        for run in self._runs(written):
            self._file.read(out[run], self._offset + (first_row + run.start) * self._row_bytes)
        if not written.all():
            out[~written if written.any() else slice(None)] = 0

    def read_rows(self, numbers: Sequence[int], out: Floats) -> None:
        written = self.written[numbers]
        if written.any():
            for run in _neighbours(numbers):
                self._file.read(out[run], self._offset + numbers[run.start] * self._row_bytes)
        out[~written] = 0

    def write(self, values: Floats, first_row: int, only: Marks | None = None) -> None:
        """With `only`, the other rows must hold what they held."""
        only = np.ones(len(values), np.bool_) if only is None else only
        for run in self._runs(only):
            self._file.write(values[run], self._offset + (first_row + run.start) * self._row_bytes)
        self.written[first_row : first_row + len(values)] |= only

    def write_rows(self, numbers: Sequence[int], values: Floats) -> None:
        for run in _neighbours(numbers):
            self._file.write(values[run], self._offset + numbers[run.start] * self._row_bytes)
        self.written[numbers] = True

    def fill(self, values: Floats, first_row: int) -> None:
        """After `clear`. Rows of zeros, as most of a table's moments are, stay unwritten."""
        self.write(values, first_row, np.asarray(values.reshape(len(values), -1).any(axis=1)))

    def _runs(self, marks: Marks) -> Iterator[slice]:
        if marks.all():
            yield slice(0, len(marks))
        elif len(rows := np.flatnonzero(marks)):
            gaps = np.flatnonzero(np.diff(rows) > 1 + _GAP_BYTES // self._row_bytes)
            starts, lasts = rows[np.append(0, gaps + 1)].tolist(), rows[np.append(gaps, -1)].tolist()
            yield from (slice(start, last + 1) for start, last in zip(starts, lasts, strict=True))


def _neighbours(numbers: Sequence[int]) -> Iterator[slice]:
    """The runs of `numbers` that rise by one."""
    starts = np.flatnonzero(np.diff(numbers, prepend=-2) != 1).tolist()
    return starmap(slice, pairwise([*starts, len(numbers)]))
