"""Tensors from a checkpoint's files, read as float32 into buffers that the caller owns.

The files are read, never mapped. How much a mapping makes resident depends on how the file came into
the page cache, and a read costs under a hundredth of the arithmetic that follows it.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from io import FileIO
from pathlib import Path

import numpy as np

from memfit.errors import InputError
from memfit.models.adapter import SavedAdapter
from memfit.models.checkpoints import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    modern_name,
    read_entries,
    shapes_of,
)
from memfit.models.safetensors import FETCH_AGAIN, TensorShape
from memfit.models.settings import Settings
from memfit.models.stored import (
    FLOAT_TYPES,
    AddProduct,
    Floats,
    LowRank,
    Stored,
    add_change,
    add_product,
    read_exactly,
    widen,
)
from memfit.models.watch import Watch

__all__ = ["Floats", "Stored", "Weights", "modern_name"]


class Weights:
    """The tensors of one checkpoint. Reading is safe from many threads, and raises if a file has changed."""

    def __init__(self, paths: Sequence[Path], *prefixes: str) -> None:
        """`paths` are a folder's `weight_files`. If an adapter's are among them, it is merged on every read.

        A model with a head stores its encoder's tensors under a prefix; names here are without it.
        """
        self._files: list[FileIO] = []
        self.shapes: dict[str, TensorShape] = {}  # by the names that are stored
        self.add_product: AddProduct = add_product  # a backend that has a faster one may put it here
        self._adapter = next((path for path in paths if path.name in ADAPTER_FILES), None)
        config = next((path for path in paths if path.name == ADAPTER_CONFIG), None)
        try:
            tensors: dict[str, Stored] = {}
            for path in paths:
                if path.suffix != ".json" and path.name not in ADAPTER_FILES:
                    own, shapes = self._open(path)
                    tensors |= own
                    self.shapes |= shapes
            if config and self._adapter:
                self._merge(tensors, SavedAdapter(Settings(config)), self._adapter)
        except BaseException:
            self.close()
            raise
        self._tensors = {
            reduce(str.removeprefix, prefixes, modern_name(name)): tensor for name, tensor in tensors.items()
        }

    def _open(self, path: Path) -> tuple[dict[str, Stored], dict[str, TensorShape]]:
        self._files.append(file := FileIO(path))
        watch, entries = Watch(path, file.fileno()), read_entries(file.fileno(), str(path))
        return {name: Stored(file, *one, watch) for name, one in entries.items()}, shapes_of(
            entries, path.name
        )

    def _merge(self, tensors: dict[str, Stored], adapter: SavedAdapter, path: Path) -> None:
        own, shapes = self._open(path)
        merging = adapter.merging(self.shapes, shapes)
        self.shapes = merging.shapes
        tensors |= {name: own[source] for name, source in merging.replaced.items()}
        for name, pair in merging.pairs.items():
            a, b = own[pair.a], own[pair.b]
            left, right = (a.transposed(), b.transposed()) if pair.is_transposed else (b, a)
            tensors[name] = replace(tensors[name], change=LowRank(left, right, pair.scale))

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
        if tensor is None and self._adapter:
            raise InputError(
                f"neither {self._adapter} nor its base has the tensor {name}. If the adapter was trained for "
                "this task, that layer had random values then, which PEFT did not save: train it again with "
                f"{name.partition('.')[0]!r} among its modules_to_save"
            )
        if tensor is None:
            raise InputError(
                f"{self._files[0].name} has no tensor {name}: the model was not trained for this task, "
                "or its config.json belongs to other weights"
            )
        if tensor.dtype not in FLOAT_TYPES:
            raise InputError(
                f"{tensor.file.name}: {name} is stored as {tensor.dtype}; "
                "use a float32, float16 or bfloat16 checkpoint"
            )
        if tensor.shape != shape:
            raise InputError(
                f"{tensor.file.name}: {name} has the shape {tensor.shape} where the model's settings give "
                f"{shape}; the settings and the weights are from different models"
            )
        return tensor

    def read(self, name: str, shape: tuple[int, ...]) -> Floats:
        self.require(name, shape)
        values = np.empty(shape, np.float32)
        self.read_into(name, values)
        return values

    def read_into(self, name: str, out: Floats, first_row: int = 0) -> None:
        """Fill `out`, which is contiguous and takes whole rows, from a tensor that has passed `require`."""
        tensor = self._tensors[name]
        if out.size:
            rows = out.reshape(-1, *tensor.shape[1:]) if tensor.shape else out.reshape(())
            tensor.read_floats(rows, first_row)
            if tensor.change:
                add_change(tensor.change, rows, range(first_row, first_row + len(rows)), self.add_product)
        tensor.check()

    def read_rows(self, name: str, rows: Sequence[int], out: Floats) -> None:
        """Put these rows of a matrix in the leading rows of `out`."""
        tensor, out = self._tensors[name], out[: len(rows)]
        if tensor.strides:
            for place, row in enumerate(rows):
                tensor.read_floats(out[place : place + 1], row)
        else:
            size = tensor.size_bytes // tensor.shape[0]
            stored = out if tensor.dtype == "F32" else np.empty(out.shape, FLOAT_TYPES[tensor.dtype])
            view = stored.data.cast("B")
            for place, row in enumerate(rows):
                read_exactly(tensor.file, view[place * size : (place + 1) * size], tensor.offset + row * size)
            if stored is not out:
                widen(out, stored)
        if tensor.change:
            add_change(tensor.change, out, list(rows), self.add_product)
        tensor.check()
