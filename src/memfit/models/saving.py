"""Writes safetensors files a tensor at a time, with no copy of the whole."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from memfit.job.atomic import replacing

_ITEM_BYTES = {"F16": 2, "F32": 4, "U64": 8}


def header(tensors: Mapping[str, tuple[str, tuple[int, ...]]], size_bytes: int = 0) -> bytes:
    """The start of a file of tensors with these types and shapes; padded to `size_bytes`, if given."""
    # transformers loads only files that say which framework they are for.
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, (dtype, shape) in tensors.items():
        end = offset + math.prod(shape) * _ITEM_BYTES[dtype]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text = text.ljust(max(size_bytes, -(-(8 + len(text)) // 64) * 64) - 8)
    return len(text).to_bytes(8, "little") + text


def save_floats(path: Path, tensors: Mapping[str, Any], to_numpy: Callable[[Any], Any] = np.asarray) -> None:
    """As float32, whole or not at all."""
    with replacing(path) as file:
        file.write(header({name: ("F32", tuple(tensor.shape)) for name, tensor in tensors.items()}))
        for tensor in tensors.values():
            file.write(np.ascontiguousarray(to_numpy(tensor), "<f4").reshape(-1).data)
