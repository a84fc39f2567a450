"""Which forecaster a model's config describes."""

from collections.abc import Callable
from typing import Final

from memfit.backends.forecasters.bolt import ChronosBolt
from memfit.backends.forecasters.chronos2 import Chronos2
from memfit.backends.forecasters.forecaster import Forecaster
from memfit.backends.forecasters.sundial import Sundial
from memfit.backends.forecasters.timer import Timer
from memfit.errors import InputError
from memfit.models.folder import ModelFolder
from memfit.models.settings import Settings

# By a class in `architectures`, or by `model_type`. Both Chronos families call their type t5.
_FAMILIES: Final[dict[str, Callable[[Settings], Forecaster]]] = {
    "ChronosBoltModelForForecasting": ChronosBolt,
    "Chronos2Model": Chronos2,
    "sundial": Sundial,
    "timer": Timer,
}


def _family(config: Settings) -> Callable[[Settings], Forecaster] | None:
    names = [*(config.optional("architectures", list) or ()), config.optional("model_type", str)]
    return next((_FAMILIES[str(name)] for name in names if str(name) in _FAMILIES), None)


def is_forecaster(folder: ModelFolder) -> bool:
    config = folder.settings("config.json")
    return _family(config) is not None or "chronos_config" in config.values


def read_forecaster(folder: ModelFolder) -> Forecaster:
    config = folder.settings("config.json", required=True)
    if (family := _family(config)) is None:
        raise InputError(
            f"{folder.name} is not a forecaster that memfit runs: name a Chronos-Bolt, Chronos-2, Sundial or "
            "Timer-XL model, such as amazon/chronos-bolt-small"
        )
    return family(config)
