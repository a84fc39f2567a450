"""The files that hold a streamed model while it trains. They have no names, so a kill leaves none behind."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from memfit.errors import MemfitError
from memfit.memory.sizes import KIB
from memfit.models.weights import Floats
from memfit.runtime.torch.streaming.sources import FileTensor, PieceBuffer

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
        self.write(flat.view(torch.uint8).numpy(), offset)

    def get(self, dtype: torch.dtype, elements: int, offset: int) -> torch.Tensor:
        flat = torch.empty(elements, dtype=dtype)
        self.read(flat.view(torch.uint8).numpy(), offset)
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
        for place, number in enumerate(numbers):
            if self.written[number]:
                self._file.read(out[place], self._offset + number * self._row_bytes)
            else:
                out[place] = 0

    def write(self, values: Floats, first_row: int, only: Marks | None = None) -> None:
        """With `only`, the other rows must hold what they held."""
        only = np.ones(len(values), np.bool_) if only is None else only
        for run in self._runs(only):
            self._file.write(values[run], self._offset + (first_row + run.start) * self._row_bytes)
        self.written[first_row : first_row + len(values)] |= only

    def write_rows(self, numbers: Sequence[int], values: Floats) -> None:
        for number, row in zip(numbers, values, strict=True):
            self._file.write(row, self._offset + number * self._row_bytes)
        self.written[numbers] = True

    def _runs(self, marks: Marks) -> Iterator[slice]:
        if marks.all():
            yield slice(0, len(marks))
        elif len(rows := np.flatnonzero(marks)):
            gaps = np.flatnonzero(np.diff(rows) > 1 + _GAP_BYTES // self._row_bytes)
            starts, lasts = rows[np.append(0, gaps + 1)].tolist(), rows[np.append(gaps, -1)].tolist()
            yield from (slice(start, last + 1) for start, last in zip(starts, lasts, strict=True))
