"""Loads a model from files that `transformers` must not be given: pickles, and an adapter with its base."""

import os
from collections.abc import Callable
from contextlib import closing
from copy import deepcopy
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from memfit.memory.sizes import MIB
from memfit.models.folder import ModelFolder
from memfit.models.stored import FLOAT_TYPES, Floats
from memfit.models.weights import Weights, modern_name
from memfit.runtime.torch.tracing.configs import build_empty, read_config
from memfit.runtime.torch.tracing.job import TorchJob
from memfit.runtime.torch.tracing.loading import destinations, is_read_whole

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
DTYPES = FLOATS | {"F64": torch.float64, "I64": torch.int64, "I32": torch.int32, "I16": torch.int16}
DTYPES |= {"I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PIECE_FLOATS = MIB // 4


def merge_with_torch(weights: Weights) -> None:
    """Its products are many times faster than numpy's without BLAS, and its buffers are planned for."""

    def add_product(*arrays: Floats) -> None:
        out, left, right = map(torch.from_numpy, arrays)
        out.addmm_(left, right)

    weights.add_product = add_product


def read_tensor(weights: Weights, name: str, dtype: torch.dtype) -> torch.Tensor:
    """One of a checkpoint's, as `dtype`. Floats are converted a piece at a time."""
    stored = weights.stored(name)
    assert stored
    if (
        stored.dtype not in FLOAT_TYPES
        or not stored.shape
        or (stored.is_plain and DTYPES[stored.dtype] == dtype)
    ):
        values = torch.empty(stored.shape, dtype=DTYPES[stored.dtype])
        stored.read_bits(values.view(_BITS[values.itemsize]).numpy())
        stored.check()
        return values.to(dtype)
    values = torch.empty(stored.shape, dtype=dtype)
    if dtype == torch.float32:
        weights.read_into(name, values.numpy())
        return values
    rows = max(1, _PIECE_FLOATS // max(1, values.shape[1:].numel()))
    for start in range(0, len(values), rows):
        piece = torch.empty(values[start : start + rows].shape, dtype=torch.float32)
        weights.read_into(name, piece.numpy(), start)
        values[start : start + rows] = piece
    return values


def load_folder(
    path: Path, job: TorchJob, *, config: Any = None, as_usual: bool = False, **options: Any
) -> Any:
    """`from_pretrained` is handed only the tensors that the model takes, each in its final type.

    `as_usual` takes the memory that `transformers` would take for such files, to measure a job by.
    """
    folder = ModelFolder(path, None, ())
    config = config or read_config(folder.config())
    empty = build_empty(deepcopy(config), job.task, job.dtype)
    places = empty.state_dict()
    with closing(Weights(folder.fetch_weights(folder.weight_files()))) as weights:
        merge_with_torch(weights)
        found = destinations(empty, weights.shapes)
        wanted = {stored: places[name].dtype for stored, name, _ in found if name in places}
        read = _as_torch_load(weights) if as_usual else partial(read_tensor, weights)
        state = {name: read(modern_name(name), dtype) for name, dtype in wanted.items()}
    return type(empty).from_pretrained(
        None, config=config, state_dict=state, dtype=getattr(torch, job.dtype), **options
    )


def _as_torch_load(weights: Weights) -> Callable[[str, torch.dtype], torch.Tensor]:
    @cache
    def mapping(path: str) -> Any:
        return torch.UntypedStorage.from_file(path, False, os.path.getsize(path))

    def read(name: str, _: torch.dtype) -> torch.Tensor:
        stored = weights.stored(name)
        assert stored
        dtype, item_bytes = DTYPES[stored.dtype], max(1, stored.item_bytes)
        if stored.change or stored.offset % item_bytes or is_read_whole(stored):
            return read_tensor(weights, name, dtype)
        strides = [step // item_bytes for step in stored.steps]
        storage = mapping(str(stored.file.name))
        return torch.empty(0, dtype=dtype).set_(storage, stored.offset // item_bytes, stored.shape, strides)

    return read
