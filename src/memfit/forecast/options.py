"""The options of `forecast`."""

from collections.abc import Sequence
from dataclasses import MISSING, dataclass

from memfit.errors import InputError
from memfit.forecast.request import MOST_COVARIATES
from memfit.job.options import (
    AS_GIVEN,
    NAMES,
    PATH,
    SWITCH,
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
class GroupOptions(Options):
    """covariates and joint forecasts (Chronos-2)"""

    covariates: Sequence[str] | None = option(
        None, NAMES, "columns that help to forecast; rows after a series' last value carry their future"
    )
    categorical: Sequence[str] | None = option(None, NAMES, "the covariates whose numbers name categories")
    known_ahead: Sequence[str] | None = option(
        None, NAMES, "the covariates whose future may be read (default: as far as the table has it)"
    )
    joint: bool = option(
        False, SWITCH, "forecast all the series together, so that each learns from the others"
    )

    def check(self) -> None:
        super().check()
        if len(self.covariates or ()) > MOST_COVARIATES:
            raise InputError(f"--covariates takes up to {MOST_COVARIATES:,} columns")
        for flag, names in (("--categorical", self.categorical), ("--known-ahead", self.known_ahead)):
            if others := [name for name in names or () if name not in (self.covariates or ())]:
                raise InputError(f"{flag} names {others[0]!r}, and --covariates does not: add it there")


@dataclass(frozen=True, kw_only=True)
class BacktestOptions(Options):
    """backtest"""

    backtest: int | None = option(
        None,
        whole_number(1, 10_000),
        "forecast from N earlier cutoffs, a horizon apart, and score the results",
    )
    season: int | None = option(
        None, whole_number(1, 1 << 20), "its steps, for MASE and the naive forecast (default: from the times)"
    )

    def check(self) -> None:
        super().check()
        if self.season and not self.backtest:
            raise InputError("--season is for the scores of --backtest: give that too, or leave it out")


@dataclass(frozen=True, kw_only=True)
class ForecastOptions(
    TableOutputOptions,
    InputOptions,
    BacktestOptions,
    GroupOptions,
    HorizonOptions,
    DeviceOptions,
    ModelOptions,
):
    """series"""

    time_column: str | Sequence[str] | None = option(
        None, AS_GIVEN, "A,B joins several (default: the column with dates, or with a name such as time)"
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
