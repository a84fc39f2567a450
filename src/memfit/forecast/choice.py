"""From options to a forecaster and what is asked of it, and to the table's columns."""

from dataclasses import replace
from itertools import chain
from typing import Final

from memfit.errors import InputError, spelled
from memfit.forecast.models.choice import read_forecaster
from memfit.forecast.models.footprint import Costs
from memfit.forecast.options import ForecastOptions, HorizonOptions
from memfit.forecast.request import (
    DEFAULT_SAMPLES,
    MOST_SAMPLES,
    MOST_STEPS,
    USUAL_COVARIATES,
    ForecastRequest,
    Traits,
)
from memfit.forecast.series.columns import ColumnChoice, format_of_parts
from memfit.forecast.series.formats import TimeFormat
from memfit.forecast.series.frames import categories_of
from memfit.job.options import NAMES, TEXT
from memfit.models.folder import ModelFolder
from memfit.tables.options import input_list

_MOST_TESTED_STEPS: Final = 1_000_000


def choose_columns(options: ForecastOptions) -> ColumnChoice:
    values = options.value_column
    if isinstance(values, str) and options.id_column is not None:
        values = [values]  # there is only one, so a comma is part of its name
    time = options.time_column
    if time is not None:
        time = (
            TEXT.check(time, "--time-column") if isinstance(time, str) else NAMES.check(time, "--time-column")
        )
    time_format = format_of_parts(time) if options.time_format is None else options.time_format
    if time_format is not None:
        TimeFormat(time_format)
    names = None if values is None else NAMES.check(values, "--value-column") or None
    covariates = tuple(options.covariates or ())
    declared = {
        *(options.categorical or ()),
        *chain.from_iterable(map(categories_of, input_list(options.inputs))),
    }
    categorical = tuple(name for name in covariates if name in declared)
    time = None if time == () else time
    return ColumnChoice(time, options.id_column, names, time_format, options.decimal, covariates, categorical)


def check_groups(options: ForecastOptions, traits: Traits, shards: int) -> None:
    for flag, given in (("--covariates", options.covariates), ("--joint", options.joint)):
        if given:
            traits.require_groups(flag)
    if options.joint and shards > 1:
        raise InputError(
            "--joint forecasts all the series together, so they cannot be sharded: leave out --shard"
        )
    if (options.backtest or 0) * options.horizon > _MOST_TESTED_STEPS:
        raise InputError(
            f"--backtest multiplied by --horizon can be at most {_MOST_TESTED_STEPS:,} steps: lower either"
        )


def with_covariates(costs: Costs, most: int | None) -> list[Costs]:
    """A model that is kept loaded plans before it has seen a series, and takes the first of these that fits.

    With no `most` they go down to no covariates, so that room which nobody asked for causes no refusal.
    """
    if not costs.model.traits.takes_groups:
        return [costs]
    counts = range(USUAL_COVARIATES, -1, -1) if most is None else [most]
    return [replace(costs, members=1 + count, targets=1 + count) for count in counts]


def find_costs(folder: ModelFolder, options: HorizonOptions, device: str) -> Costs:
    model = read_forecaster(folder)
    traits, context, samples = model.traits, options.context, options.samples
    if device != "cpu":
        raise InputError(f"forecasters run on the CPU only: leave out --device {device}")
    if not 1 <= options.horizon <= MOST_STEPS:
        raise InputError(f"{spelled('horizon')} takes a number of steps from 1 to {MOST_STEPS:,}")
    if context is not None and not 2 <= context <= traits.context:
        raise InputError(
            f"{spelled('context')} takes a number from 2 to {traits.context:,}, the most that the model reads"
        )
    if samples is not None and not model.is_sampled:
        raise InputError(f"{traits.family} draws no samples: leave out {spelled('samples')}")
    if samples is not None and not 1 <= samples <= MOST_SAMPLES:
        raise InputError(f"{spelled('samples')} takes a number from 1 to {MOST_SAMPLES:,}")
    levels = traits.levels(options.quantiles)
    request = ForecastRequest(options.horizon, levels, samples or DEFAULT_SAMPLES, options.seed)
    return Costs(model, context or traits.context, request)
