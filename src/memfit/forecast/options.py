"""The options of `forecast`."""

from collections.abc import Sequence
from dataclasses import MISSING, dataclass

from memfit.errors import InputError
from memfit.forecast.request import MOST_COVARIATES, MOST_LEVELS, MOST_SAMPLES, MOST_STEPS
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

    horizon: int = option(MISSING, whole_number(), f"how many steps to forecast, up to {MOST_STEPS:,}")
    context: int | None = option(
        None, whole_number(), "how many past steps to read (default: the model's limit)"
    )
    quantiles: str | Sequence[float] | None = option(
        None,
        AS_GIVEN,
        f"up to {MOST_LEVELS} quantiles within the model's range, or '' for none (default: 0.1,0.5,0.9)",
        "A,B",
    )
    samples: int | None = option(
        None, whole_number(), f"Sundial: the sample paths per series, up to {MOST_SAMPLES:,} (default: 20)"
    )
    seed: int = option(0, whole_number(), "Sundial: the random seed (default: 0)")


@dataclass(frozen=True, kw_only=True)
class GroupOptions(Options):
    """covariates and joint forecasts (Chronos-2)"""

    covariates: Sequence[str] | None = option(
        None,
        NAMES,
        "Chronos-2: columns of covariates; rows after a series' last value give their future values",
    )
    categorical: Sequence[str] | None = option(
        None, NAMES, "the numeric covariates that are really categories"
    )
    known_ahead: Sequence[str] | None = option(
        None,
        NAMES,
        "the covariates whose future values the model may read (default: those that the table has)",
    )
    joint: bool = option(
        False, SWITCH, "Chronos-2: forecast all the series together, so that each informs the others"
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
        "forecast from N earlier cutoffs, one horizon apart, and score the results",
    )
    season: int | None = option(
        None,
        whole_number(1, 1 << 20),
        "the season's length in steps, for MASE and the seasonal naive forecast (default: inferred from "
        "the times)",
    )

    def check(self) -> None:
        super().check()
        if self.season and not self.backtest:
            raise InputError("--season is for the scores of --backtest: add that flag, or leave it out")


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
        None,
        AS_GIVEN,
        "the column of times; A,B joins several columns (default: the column with dates, or with a name "
        "such as time)",
    )
    time_format: str | None = option(
        None, TEXT, "a strptime format such as %y%m%d, or excel, or number (default: detected)", "FORMAT"
    )
    id_column: str | None = option(None, TEXT, "in a long table, the column that names each row's series")
    value_column: str | Sequence[str] | None = option(
        None,
        AS_GIVEN,
        "the column of values in a long table, or the columns A,B in a wide one (default: all other columns)",
    )
    decimal: str | None = option(
        None,
        ValueType(_decimal_mark),
        "the values' decimal mark, . or , (default: detected)",
        "MARK",
    )
    plot: str | None = option(
        None, PATH, "plot the first six series, as .png, .svg or .pdf (needs the plot extra)"
    )
