"""Tensors from safetensors files, read as float32 into buffers that the caller owns.

The files are read, never mapped. How much a mapping makes resident depends on how the file came into
the page cache, and a read costs under a hundredth of the arithmetic that follows it.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memfit.errors import InputError
from memfit.models.safetensors import FETCH_AGAIN, read_header
from memfit.models.watch import Watch, changed

Floats = NDArray[np.float32]

_STORED_AS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_PIECE_VALUES = 1 << 17


@dataclass(frozen=True, slots=True)
class Stored:
    file: FileIO
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size_bytes: int
    watch: Watch


def modern_name(name: str) -> str:
    """Checkpoints that came from TensorFlow call a layer norm's tensors gamma and beta."""
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


class Weights:
    """The tensors of one checkpoint. Reading is safe from many threads, and raises if a file has changed."""

    def __init__(self, paths: Sequence[Path], *prefixes: str) -> None:
        """A model with a head stores its encoder's tensors under a prefix; names here are without it."""
        self._files: list[FileIO] = []
        self._tensors: dict[str, Stored] = {}
        try:
            for path in paths:
                self._files.append(file := FileIO(path))
                watch = Watch(path, file.fileno())
                for name, entry in read_header(file.fileno(), str(path)).items():
                    name = modern_name(name)
                    self._tensors[reduce(str.removeprefix, prefixes, name)] = Stored(file, *entry, watch)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for file in self._files:
            file.close()

    def stored(self, name: str) -> Stored | None:
        return self._tensors.get(name)

    def largest(self) -> Stored:
        if not any(tensor.size_bytes for tensor in self._tensors.values()):
            raise InputError(f"{self._files[0].name} holds no tensors: {FETCH_AGAIN}")
        return max(self._tensors.values(), key=lambda tensor: tensor.size_bytes)

    def require(self, name: str, shape: tuple[int, ...]) -> Stored:
        tensor = self._tensors.get(name)
        if tensor is None:
            raise InputError(
                f"{self._files[0].name} has no tensor {name}: the model was not trained for this task, "
                "or its config.json belongs to other weights"
            )
        if tensor.dtype not in _STORED_AS:
            raise InputError(
                f"{tensor.file.name}: {name} is stored as {tensor.dtype}; "
                "use a float32, float16 or bfloat16 checkpoint"
            )
        if tensor.shape != shape:
            raise InputError(
                f"{tensor.file.name}: {name} has the shape {tensor.shape} where the model's settings give "
                f"{shape}; they belong to other weights"
            )
        return tensor

    def read(self, name: str, shape: tuple[int, ...]) -> Floats:
        self.require(name, shape)
        values = np.empty(shape, np.float32)
        self.read_into(name, values)
        return values

    def read_into(self, name: str, out: Floats, first_row: int = 0) -> None:
        """Fill `out`, which is contiguous, from a tensor that has passed `require`."""
        tensor, values = self._tensors[name], out.reshape(-1)
        stored = np.dtype(_STORED_AS[tensor.dtype])
        offset = tensor.offset + first_row * math.prod(tensor.shape[1:]) * stored.itemsize
        if tensor.dtype == "F32":
            _read_exactly(tensor.file, values.data.cast("B"), offset)
        else:
            room = np.empty(min(len(values), _PIECE_VALUES), stored)
            for start in range(0, len(values), _PIECE_VALUES):
                piece = room[: len(values) - start]
                _read_exactly(tensor.file, piece.data.cast("B"), offset + start * stored.itemsize)
                _convert(piece, values[start : start + _PIECE_VALUES])
        tensor.watch.check()

    def read_rows(self, name: str, rows: Sequence[int], out: Floats) -> None:
        """Put these rows of a matrix in the leading rows of `out`."""
        tensor = self._tensors[name]
        size = tensor.size_bytes // tensor.shape[0]
        stored = out[: len(rows)]
        if tensor.dtype != "F32":
            stored = np.empty(stored.shape, _STORED_AS[tensor.dtype])
        view = stored.data.cast("B")
        for place, row in enumerate(rows):
            _read_exactly(tensor.file, view[place * size : (place + 1) * size], tensor.offset + row * size)
        tensor.watch.check()
        if tensor.dtype != "F32":
            _convert(stored, out[: len(rows)])


def _convert(stored: NDArray[Any], out: Floats) -> None:
    if stored.dtype.kind == "u":  # bfloat16 is the upper half of a float32
        np.left_shift(stored, 16, out=out.view(np.uint32), dtype=np.uint32)
    else:
        out[:] = stored


def _read_exactly(file: FileIO, rest: memoryview, offset: int) -> None:
    while rest:
        done = os.preadv(file.fileno(), [rest], offset)
        if not done:
            raise changed(file.name)
        rest, offset = rest[done:], offset + done
