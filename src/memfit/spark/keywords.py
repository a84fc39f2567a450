"""Keywords on Spark are the fields of a job's options."""

from collections.abc import Collection, Mapping
from dataclasses import MISSING, fields
from typing import Any

from memfit.errors import InputError
from memfit.job.options import Options


def keywords_of(options: type[Options], without: Collection[str] = ()) -> dict[str, Any]:
    """Each with its default."""
    return {
        one.name: one.default
        for one in fields(options)
        if one.default is not MISSING and one.name not in without
    }


def refuse_unknown(given: Mapping[str, object], known: Collection[str], caller: str) -> None:
    if unknown := sorted(set(given).difference(known)):
        raise InputError(f"{caller} does not take {', '.join(unknown)}: it takes {', '.join(known)}")
