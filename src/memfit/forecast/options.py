"""From the flags of `forecast`, or a served model's keys, to a model and what is asked of it."""

from pathlib import Path

from memfit.errors import InputError
from memfit.estimate.plot import FORMATS
from memfit.forecast.models.choice import read_forecaster
from memfit.forecast.models.footprint import Costs
from memfit.forecast.request import DEFAULT_SAMPLES, MOST_SAMPLES, MOST_STEPS, ForecastRequest
from memfit.forecast.series.columns import ColumnChoice
from memfit.forecast.series.formats import TimeFormat
from memfit.job.atomic import refuse_url
from memfit.job.extras import require_extra
from memfit.job.flags import Flags, check_device_flags, check_kinds, name_list
from memfit.models.folder import ModelFolder

_WHOLE_NUMBERS = ("threads", "limit", "horizon", "context", "samples", "seed")
_TEXTS = ("revision", "input_format", "encoding", "device", "time_format", "decimal")


def check_flags(flags: Flags) -> tuple[Flags, ColumnChoice]:
    """What can be refused before the model is looked for."""
    values = flags["value_column"]
    flags = check_kinds({**flags, "value_column": None, "keep_columns": None}, _WHOLE_NUMBERS, _TEXTS)
    check_device_flags(flags)
    if flags["plot"] is not None:
        require_extra("plot", "--plot")
        refuse_url(flags["plot"], "--plot")
        path = Path(flags["plot"])
        if path.suffix.lower() not in FORMATS or path.is_dir():
            raise InputError(f"--plot {path}: name a file that ends in {', '.join(FORMATS)}")
    if isinstance(values, str) and flags["id_column"] is not None:
        values = [values]  # there is only one, so a comma is part of its name
    if flags["time_format"] is not None:
        TimeFormat(flags["time_format"])
    if flags["decimal"] not in (None, ".", ","):
        raise InputError(f"--decimal takes . or , and not {flags['decimal']!r}")
    values = name_list(values, "--value-column") or None
    return flags, ColumnChoice(
        flags["time_column"], flags["id_column"], values, flags["time_format"], flags["decimal"]
    )


def find_costs(folder: ModelFolder, flags: Flags) -> Costs:
    model = read_forecaster(folder)
    traits, context, samples = model.traits, flags["context"], flags["samples"]
    if flags["device"] != "cpu":
        raise InputError(f"forecasters run on the CPU only: leave out --device {flags['device']}")
    if not 1 <= (flags["horizon"] or 0) <= MOST_STEPS:
        raise InputError(f"--horizon takes a number of steps from 1 to {MOST_STEPS:,}")
    if context is not None and not 2 <= context <= traits.context:
        raise InputError(
            f"--context takes a number from 2 to {traits.context:,}, the most that this model reads"
        )
    if samples is not None and not model.is_sampled:
        raise InputError(f"{traits.family} draws no samples: leave out --samples")
    if samples is not None and not 1 <= samples <= MOST_SAMPLES:
        raise InputError(f"--samples takes a number from 1 to {MOST_SAMPLES:,}")
    levels = traits.levels(flags["quantiles"])
    request = ForecastRequest(flags["horizon"], levels, samples or DEFAULT_SAMPLES, flags["seed"] or 0)
    return Costs(model, context or traits.context, request)
