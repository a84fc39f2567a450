"""Keywords here are those of the Python API, with its defaults."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from memfit.errors import InputError


def defaults_of(function: Callable[..., object], without: Collection[str] = ()) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY and p.name not in without}


def with_defaults(given: Mapping[str, Any], defaults: Mapping[str, Any], caller: str) -> dict[str, Any]:
    if unknown := sorted(set(given).difference(defaults)):
        raise InputError(f"{caller} does not take {', '.join(unknown)}: it takes {', '.join(defaults)}")
    return {**defaults, **given}
