"""The options of `forecast`."""

from collections.abc import Sequence
from dataclasses import MISSING, dataclass

from memfit.errors import InputError
from memfit.job.options import (
    AS_GIVEN,
    PATH,
    TEXT,
    DeviceOptions,
    ModelOptions,
    Options,
    ValueType,
    option,
    whole_number,
)
from memfit.tables.options import InputOptions, TableOutputOptions


def _decimal_mark(mark: object, flag: str) -> object:
    if mark not in (".", ","):
        raise InputError(f"{flag} takes . or , and not {mark!r}")
    return mark


@dataclass(frozen=True, kw_only=True)
class HorizonOptions(Options):
    """forecast

    What is asked of the model, which has the last word on their ranges.
    """

    horizon: int = option(MISSING, whole_number(), "how many steps to forecast")
    context: int | None = option(
        None, whole_number(), "how many past steps to read (default: the model's most)"
    )
    quantiles: str | Sequence[float] | None = option(None, AS_GIVEN, "default: 0.1,0.5,0.9; '': none", "A,B")
    samples: int | None = option(
        None, whole_number(), "Sundial: the paths drawn for each series (default: 20)"
    )
    seed: int = option(0, whole_number(), "Sundial: of those paths (default: 0)")


@dataclass(frozen=True, kw_only=True)
class ForecastOptions(TableOutputOptions, InputOptions, HorizonOptions, DeviceOptions, ModelOptions):
    """series"""

    time_column: str | None = option(
        None, TEXT, "default: the column with dates, or with a name such as time"
    )
    time_format: str | None = option(
        None, TEXT, "as for strptime, such as %y%m%d; or excel, or number", "FORMAT"
    )
    id_column: str | None = option(None, TEXT, "of a long table: the name of each row's series")
    value_column: str | Sequence[str] | None = option(
        None, AS_GIVEN, "of a long table; of a wide one, A,B (default: all the others)"
    )
    decimal: str | None = option(
        None,
        ValueType(_decimal_mark),
        "the values' decimal mark, . or , (default: as the numbers show)",
        "MARK",
    )
    plot: str | None = option(None, PATH, "draw the first six series, as .png, .svg or .pdf")
