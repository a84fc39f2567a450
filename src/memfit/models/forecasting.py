"""Which configs are those of models that forecast time series."""

from typing import Final

from memfit.errors import InputError
from memfit.models.settings import Settings

# By a class in `architectures`, or by `model_type`. Both Chronos families call their type t5.
_FAMILIES: Final = ("ChronosBoltModelForForecasting", "Chronos2Model", "sundial", "timer")


class NotTextModel(InputError):
    """A forecaster was named where a model of text is needed."""


def family_of(config: Settings) -> str | None:
    names = [*(config.optional("architectures", list) or ()), config.optional("model_type", str)]
    return next((name for name in names if name in _FAMILIES), None)


def refuse_forecaster(name: str, config: Settings) -> None:
    if family_of(config):
        raise NotTextModel(
            f"{name} forecasts time series and reads no text: run it with `memfit forecast`; `memfit "
            "forecast --dry-run` gives its memory"
        )
