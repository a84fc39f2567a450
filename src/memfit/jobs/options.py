"""Checks on the flags that jobs share, as they come from the command line or from Python."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from memfit.errors import InputError
from memfit.files.rows import DEFAULT_MAX_ROW_BYTES, ReadOptions, Wanted
from memfit.memory.limits import usable_cores
from memfit.memory.sizes import KIB, parse_size
from memfit.models.model import Model
from memfit.tasks import make_task
from memfit.tasks.task import Task, TaskOptions

Flags = Mapping[str, Any]  # by their Python names

_WHOLE_NUMBERS = ("threads", "limit", "max_length", "stride", "top_k", "dimensions")
_TEXTS = ("task", "revision", "prompt", "prompt_name", "input_format", "encoding", "device", "dtype")
_MOST_THREADS = 1024


def check_flags(flags: Flags) -> None:
    """What can be refused before the model is looked for."""
    for name, value in flags.items():
        flag = f"--{name.replace('_', '-')}"
        if value is None:
            continue
        if name in _WHOLE_NUMBERS and (type(value) is not int or value < 0):
            raise InputError(f"{flag} takes a whole number that is not negative, not {value!r}")
        if (name in _TEXTS or name.endswith("_column")) and not _is_text(value):
            raise InputError(f"{flag} takes text, not {value!r}")
    if flags["threads"] is not None and not 1 <= flags["threads"] <= _MOST_THREADS:
        raise InputError(f"--threads takes a number from 1 to {_MOST_THREADS}, or can be left out")
    if not re.fullmatch(r"cpu|cuda(:\d+)?", flags["device"]):
        raise InputError(f"--device {flags['device']!r} is not a device: give cpu")
    if flags["device"] != "cpu":
        raise InputError("this version of memfit runs on the CPU alone: leave --device out")
    if flags["device_budget"] is not None:
        raise InputError("--device-budget is for a GPU's memory, and the job runs on the CPU: use --budget")
    if flags["dtype"] != "float32":
        raise InputError(f"--dtype {flags['dtype']} is not available: this version of memfit runs in float32")


def _is_text(value: object) -> bool:
    # Bytes on a command line that are not UTF-8 arrive as lone surrogates.
    return isinstance(value, str) and not re.search("[\ud800-\udfff]", value)


def thread_count(flags: Flags) -> int:
    threads: int = flags["threads"] or usable_cores()
    return threads


def find_task(flags: Flags) -> Task:
    options = TaskOptions(**{option.name: flags[option.name] for option in fields(TaskOptions)})
    return make_task(flags["task"], Model(flags["model"], flags["revision"]), options)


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


def _column_names(names: str | Sequence[str] | None) -> tuple[str, ...] | None:
    if isinstance(names, str):
        names = [name.strip() for name in names.split(",") if name.strip()]
    return None if names is None else tuple(dict.fromkeys(names))


def _shard(shard: str | tuple[int, int] | None) -> tuple[int, int]:
    if shard is None:
        return 0, 1
    spelled = "/".join(map(str, shard)) if isinstance(shard, tuple | list) else str(shard)
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", spelled)
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"--shard {spelled} should be I/N with I from 0 to N-1, such as 0/4")
    return int(match[1]), int(match[2])
