"""`train`'s flags: their checks, and each method's defaults."""

import math
from dataclasses import fields
from numbers import Real
from typing import Any

from memfit.errors import InputError
from memfit.job.flags import Flags, check_device_flags, check_kinds
from memfit.train.learner import Hyperparameters

_DEFAULTS: dict[str, dict[str, Any]] = {
    "frozen": {"epochs": 10, "batch_size": 16, "learning_rate": 0.002, "decay": 0.05, "dropout": 0.5},
    "finetune": {"epochs": 3, "batch_size": 32, "learning_rate": 5e-5, "decay": 0.0},
}
_WHOLE_NUMBERS = ("threads", "limit", "max_length", "epochs", "batch_size", "patience", "seed", "workers")
_TEXTS = ("method", "revision", "input_format", "encoding", "device")
# The least and the most, and how to say so.
_RANGES = {
    "epochs": (1, 1e6, "from 1 to 1,000,000"),
    "batch_size": (1, 65536, "from 1 to 65,536"),
    "patience": (1, math.inf, "of 1 or more"),
    "workers": (1, 256, "from 1 to 256"),
    "seed": (0, 2**63 - 1, "below 2^63"),
    "learning_rate": (1e-300, 10, "above 0, such as 0.001"),
    "decay": (0, 1e6, "of 0 or more"),
    "dropout": (0, 0.95, "from 0 to 0.95"),
    "validation_split": (0, 1 - 1e-9, "from 0 to below 1, such as 0.2"),
}


def column_flags(flags: Flags) -> dict[str, Any]:
    """A CoNLL column's number may be an int. No column is copied to any output."""
    numbered = {name: str(flags[name]) for name in ("word_column", "tag_column") if type(flags[name]) is int}
    return {**flags, **numbered, "keep_columns": ()}


def check_flags(flags: Flags) -> Flags:
    flags = check_kinds(column_flags(flags), _WHOLE_NUMBERS, _TEXTS)
    check_device_flags(flags)
    if flags["method"] not in _DEFAULTS:
        raise InputError(f"--method {flags['method']!r} is not a method: give {' or '.join(_DEFAULTS)}")
    for name, (least, most, words) in _RANGES.items():
        value = flags[name]
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if value is not None and not (is_number and least <= value <= most):
            raise InputError(f"--{name.replace('_', '-')} takes a number {words}, not {value!r}")
    if flags["validation"] is not None and flags["validation_split"]:
        raise InputError("give --validation or --validation-split, not both")
    if flags["patience"] and flags["validation"] is None and not flags["validation_split"]:
        raise InputError("--patience watches the validation F1: give --validation or --validation-split too")
    if flags["output"] == "-":
        raise InputError("a model cannot be written to stdout: give -o a folder")
    return flags


def choose_hyperparameters(flags: Flags) -> Hyperparameters:
    given = {field.name: flags[field.name] for field in fields(Hyperparameters)}
    chosen: dict[str, Any] = {
        name: _DEFAULTS[flags["method"]].get(name) if value is None else value
        for name, value in given.items()
    }
    chosen |= {
        name: float(value)
        for name, value in chosen.items()
        if name in _RANGES and name not in _WHOLE_NUMBERS and value is not None
    }
    chosen["seed"] = flags["seed"] or 0
    return Hyperparameters(**chosen)
