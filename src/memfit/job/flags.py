"""Checks that every job makes on its flags, as they come from the command line or from Python."""

import re
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from typing import Any

from memfit.errors import InputError
from memfit.memory.limits import usable_cores
from memfit.memory.sizes import KIB, parse_size
from memfit.tables.options import DEFAULT_MAX_ROW_BYTES
from memfit.tables.rows import InputColumn, ReadOptions

Flags = Mapping[str, Any]  # by their Python names
USUAL_LENGTH = 512  # a refusal advises no --max-length below this

_MOST_THREADS = 1024


def check_kinds(flags: Flags, whole_numbers: Sequence[str], texts: Sequence[str]) -> dict[str, Any]:
    """The flags, with numpy's integers made Python's."""
    checked = dict(flags)
    for name, value in flags.items():
        flag = f"--{name.replace('_', '-')}"
        if value is not None and name in whole_numbers:
            if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 0:
                raise InputError(f"{flag} takes a whole number that is not negative, not {value!r}")
            checked[name] = int(value)
        if value is not None and (name in texts or name.endswith("_column")) and not _is_text(value):
            raise InputError(f"{flag} takes text, not {value!r}")
    if checked.get("threads") is not None and not 1 <= checked["threads"] <= _MOST_THREADS:
        raise InputError(f"--threads takes a number from 1 to {_MOST_THREADS}, or can be left out")
    return checked


def check_device_flags(flags: Flags) -> None:
    if not re.fullmatch(r"cpu|cuda(:[0-9]{1,2})?", str(flags["device"])):
        raise InputError(f"--device {flags['device']!r} is not a device: give cpu, cuda or cuda:N")
    if flags["device_budget"] is not None and flags["device"] == "cpu":
        raise InputError("--device-budget is for a GPU's memory, and the job runs on the CPU: use --budget")


def thread_count(flags: Flags) -> int:
    threads: int = flags["threads"] or usable_cores()
    return threads


def read_options(
    flags: Flags, wanted: tuple[tuple[InputColumn, ...], ...], row_bytes: int = DEFAULT_MAX_ROW_BYTES
) -> ReadOptions:
    """`row_bytes` is the default of --max-row-bytes."""
    limit = flags["max_row_bytes"]
    if isinstance(limit, str) and limit.isascii() and limit.isdecimal():
        limit += "B"  # the flag's name gives the unit
    max_row_bytes = row_bytes if limit is None else parse_size(limit, "--max-row-bytes")
    if max_row_bytes < KIB // 4:
        raise InputError(f"--max-row-bytes {flags['max_row_bytes']} is too small for a row: give 256 or more")
    options = ReadOptions(
        wanted=wanted,
        keep_columns=name_list(flags["keep_columns"], "--keep-columns"),
        input_format=flags["input_format"],
        encoding=flags["encoding"],
        delimiter=_character(flags["delimiter"], "--delimiter", {"tab": "\t", "\\t": "\t", "space": " "}),
        escape_char=_character(flags["escape_char"], "--escape-char", {"none": "", "\\\\": "\\"}),
        column_names=_column_names(flags["column_names"]),
        limit=flags["limit"],
        shard=_shard(flags["shard"]),
        max_row_bytes=max_row_bytes,
        skip_bad_rows=flags["skip_bad_rows"],
    )
    if options.escape_char and options.escape_char in (options.delimiter or ",;\t|"):
        raise InputError(f"--escape-char {options.escape_char!r} could separate cells too: give another")
    return options


def name_list(names: object, flag: str) -> tuple[str, ...] | None:
    if isinstance(names, str):
        names = [name.strip() for name in names.split(",") if name.strip()]
    if names is not None and not (isinstance(names, Collection) and all(isinstance(n, str) for n in names)):
        raise InputError(f"{flag} takes names, not {names!r}")
    return None if names is None else tuple(dict.fromkeys(names))


def _column_names(given: Any) -> tuple[str, ...] | None:
    names = name_list(given, "--column-names")
    # A name that was dropped would give its column's cells to the next.
    if names is not None and not 0 < len(names) == len(given.split(",") if isinstance(given, str) else given):
        raise InputError(f"--column-names takes a different name for each column, not {given!r}")
    return names


def _character(given: object, flag: str, spelled: Mapping[str, str]) -> str | None:
    if isinstance(given, str) and given.lower() in spelled:
        return spelled[given.lower()]
    if given is None or (
        isinstance(given, str) and re.fullmatch(r'[^0-9A-Za-z\r\n\0"\x80-\U0010ffff]', given)
    ):
        return given
    raise InputError(
        f"{flag} takes one ASCII sign other than a quote, or {next(iter(spelled))}; not {given!r}"
    )


def _shard(shard: str | tuple[int, int] | None) -> tuple[int, int]:
    if shard is None:
        return 0, 1
    spelled = "/".join(map(str, shard)) if isinstance(shard, tuple | list) else str(shard)
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", spelled)
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"--shard {spelled} should be I/N with I from 0 to N-1, such as 0/4")
    return int(match[1]), int(match[2])


def _is_text(value: object) -> bool:
    # Bytes on a command line that are not UTF-8 arrive as lone surrogates.
    return isinstance(value, str) and not re.search("[\ud800-\udfff]", value)


def advise_shorter(max_length: int, setting: str = "--max-length") -> str:
    """For a plan that does not fit."""
    advice = f"lower {setting}: the plan keeps room for a text of {max_length:,} tokens"
    return advice if max_length > USUAL_LENGTH else ""
