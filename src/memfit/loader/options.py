"""A loader's arguments, checked."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, Final

import numpy as np

from memfit.errors import InputError

_DEFAULT_BATCH_SIZE: Final = 32
_MOST: Final = 2**31 - 1


@dataclass(frozen=True)
class LoaderOptions:
    """All that decides which rows a batch holds, beside the data and the epoch."""

    batch_size: int | None
    max_tokens: int | None
    shuffle: bool
    seed: int
    drop_last: bool
    rank: int
    world_size: int


def whole_number(name: str, value: object, least: int, most: int = _MOST) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise InputError(f"{name} takes a whole number from {least:,} to {most:,}, not {value!r}")
    return int(value)


def check_settings(
    batch_size: object,
    max_tokens: object,
    shuffle: object,
    seed: object,
    drop_last: object,
    rank: object,
    world_size: object,
) -> LoaderOptions:
    if batch_size is not None and max_tokens is not None:
        raise InputError("batch_size and max_tokens each set the size of a batch: give only one")
    if batch_size is None and max_tokens is None:
        batch_size = _DEFAULT_BATCH_SIZE
    for name, value in (("shuffle", shuffle), ("drop_last", drop_last)):
        if not isinstance(value, bool | np.bool_):
            raise InputError(f"{name} takes True or False, not {value!r}")
    return LoaderOptions(
        None if batch_size is None else whole_number("batch_size", batch_size, 1),
        None if max_tokens is None else whole_number("max_tokens", max_tokens, 1),
        bool(shuffle),
        whole_number("seed", seed, -(2**63), 2**64 - 1),
        bool(drop_last),
        *_place(rank, world_size),
    )


def _place(rank: object, world_size: object) -> tuple[int, int]:
    import torch.distributed as distributed

    grouped = distributed.is_available() and distributed.is_initialized()
    launched = os.environ.get("WORLD_SIZE", "")
    if world_size is None and not grouped and launched.isdecimal() and int(launched) > 1:
        warnings.warn(
            f"WORLD_SIZE is {launched} and torch.distributed is not set up, so every process will read every "
            "row: make the loader after init_process_group, or give rank and world_size",
            stacklevel=4,
        )
    if world_size is None:
        world_size = distributed.get_world_size() if grouped else 1
    ranks = whole_number("world_size", world_size, 1)
    if rank is None:
        if ranks > 1 and not grouped:
            raise InputError(f"world_size is {ranks} and torch.distributed is not set up: give rank as well")
        rank = distributed.get_rank() if ranks > 1 else 0
    return whole_number(f"with world_size {ranks}, rank", rank, 0, ranks - 1), ranks


def check_folder(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise InputError(
            f"the loader takes the path of a folder, not a {type(folder).__name__}: "
            "write a `datasets.Dataset` to one with save_to_disk"
        )
    return Path(os.path.expanduser(os.fsdecode(folder))).absolute()


def check_columns(columns: object) -> list[str] | None:
    if columns is None:
        return None
    if isinstance(columns, str):
        columns = [name.strip() for name in columns.split(",")]
    names = list(columns) if isinstance(columns, Iterable) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError(f"columns takes the names of one or more columns, not {columns!r}")
    return names


def check_device(device: Any) -> Any:
    import torch

    try:
        device = torch.device("cpu" if device is None else device)
    except (RuntimeError, TypeError):
        raise InputError(f"device {device!r} is not one that torch knows: try cpu, cuda or cuda:0") from None
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise InputError(f"device {device} is not available, since torch sees {count} GPUs: try cpu")
    if device.type not in ("cpu", "cuda"):
        try:
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError, ImportError):  # each backend has its own way to be absent
            raise InputError(f"device {device} is not available in this torch: try cpu") from None
    return device
