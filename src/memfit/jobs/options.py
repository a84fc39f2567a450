"""From the flags of `predict` and `load` to a task, its backend and the options for reading."""

import re
from collections.abc import Collection
from dataclasses import fields
from functools import partial

from memfit.backends.backend import Backend
from memfit.backends.choice import describe_model, make_backend
from memfit.errors import InputError
from memfit.files.rows import DEFAULT_MAX_ROW_BYTES, ReadOptions, Wanted
from memfit.jobs.flags import Flags, check_device_flags, check_kinds
from memfit.memory.limits import usable_cores
from memfit.memory.sizes import KIB, parse_size
from memfit.models.model import Model
from memfit.tasks import make_task
from memfit.tasks.task import Task, TaskOptions
from memfit.tracing.job import DTYPES

_WHOLE_NUMBERS = ("threads", "limit", "max_length", "stride", "top_k", "dimensions")
_TEXTS = ("task", "revision", "prompt", "prompt_name", "input_format", "encoding", "device", "dtype")
_MOST_THREADS = 1024


def check_flags(flags: Flags) -> Flags:
    """What can be refused before the model is looked for."""
    flags = check_kinds(flags, _WHOLE_NUMBERS, _TEXTS)
    if flags["threads"] is not None and not 1 <= flags["threads"] <= _MOST_THREADS:
        raise InputError(f"--threads takes a number from 1 to {_MOST_THREADS}, or can be left out")
    check_device_flags(flags)
    if flags["dtype"] not in (("float32",) if flags["device"] == "cpu" else DTYPES):
        raise InputError(
            f"--dtype {flags['dtype']} is not available: float32 is, and on CUDA {', '.join(DTYPES)}"
        )
    return flags


def thread_count(flags: Flags) -> int:
    threads: int = flags["threads"] or usable_cores()
    return threads


def find_task(flags: Flags) -> tuple[Task, Backend]:
    options = TaskOptions(**{option.name: flags[option.name] for option in fields(TaskOptions)})
    model = Model(flags["model"], flags["revision"], partial(describe_model, device=flags["device"]))
    task = make_task(flags["task"], model, options)
    device = flags["device"], flags["dtype"], flags["device_budget"]
    return task, make_backend(model, task.name, task.max_length, *device)


def read_options(flags: Flags, wanted: tuple[tuple[Wanted, ...], ...]) -> ReadOptions:
    limit = flags["max_row_bytes"]
    if isinstance(limit, str) and limit.isascii() and limit.isdecimal():
        limit += "B"  # the flag's name gives the unit
    max_row_bytes = DEFAULT_MAX_ROW_BYTES if limit is None else parse_size(limit, "--max-row-bytes")
    if max_row_bytes < KIB // 4:
        raise InputError(f"--max-row-bytes {flags['max_row_bytes']} is too small for a row: give 256 or more")
    return ReadOptions(
        wanted=wanted,
        keep_columns=_column_names(flags["keep_columns"]),
        input_format=flags["input_format"],
        encoding=flags["encoding"],
        limit=flags["limit"],
        shard=_shard(flags["shard"]),
        max_row_bytes=max_row_bytes,
        skip_bad_rows=flags["skip_bad_rows"],
    )


def _column_names(names: object) -> tuple[str, ...] | None:
    if isinstance(names, str):
        names = [name.strip() for name in names.split(",") if name.strip()]
    if names is not None and not (isinstance(names, Collection) and all(isinstance(n, str) for n in names)):
        raise InputError(f"--keep-columns takes the names of columns, not {names!r}")
    return None if names is None else tuple(dict.fromkeys(names))


def _shard(shard: str | tuple[int, int] | None) -> tuple[int, int]:
    if shard is None:
        return 0, 1
    spelled = "/".join(map(str, shard)) if isinstance(shard, tuple | list) else str(shard)
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", spelled)
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"--shard {spelled} should be I/N with I from 0 to N-1, such as 0/4")
    return int(match[1]), int(match[2])
