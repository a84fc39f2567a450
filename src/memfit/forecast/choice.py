"""From options to a forecaster and what is asked of it, and to the table's columns."""

from memfit.errors import InputError, spelled
from memfit.forecast.models.choice import read_forecaster
from memfit.forecast.models.footprint import Costs
from memfit.forecast.options import ForecastOptions, HorizonOptions
from memfit.forecast.request import DEFAULT_SAMPLES, MOST_SAMPLES, MOST_STEPS, ForecastRequest
from memfit.forecast.series.columns import ColumnChoice
from memfit.forecast.series.formats import TimeFormat
from memfit.job.options import NAMES
from memfit.models.folder import ModelFolder


def choose_columns(options: ForecastOptions) -> ColumnChoice:
    values = options.value_column
    if isinstance(values, str) and options.id_column is not None:
        values = [values]  # there is only one, so a comma is part of its name
    if options.time_format is not None:
        TimeFormat(options.time_format)
    names = None if values is None else NAMES.check(values, "--value-column") or None
    return ColumnChoice(options.time_column, options.id_column, names, options.time_format, options.decimal)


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
