"""Checks that every job makes on its flags, as they come from the command line or from Python."""

import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from memfit.errors import InputError

Flags = Mapping[str, Any]  # by their Python names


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
    return checked


def check_device_flags(flags: Flags) -> None:
    if not re.fullmatch(r"cpu|cuda(:[0-9]{1,2})?", str(flags["device"])):
        raise InputError(f"--device {flags['device']!r} is not a device: give cpu, cuda or cuda:N")
    if flags["device_budget"] is not None and flags["device"] == "cpu":
        raise InputError("--device-budget is for a GPU's memory, and the job runs on the CPU: use --budget")


def _is_text(value: object) -> bool:
    # Bytes on a command line that are not UTF-8 arrive as lone surrogates.
    return isinstance(value, str) and not re.search("[\ud800-\udfff]", value)
