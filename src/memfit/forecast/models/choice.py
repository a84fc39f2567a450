"""Which forecaster a model's config describes."""

from collections.abc import Callable
from typing import Final

from memfit.errors import InputError
from memfit.forecast.models.bolt import ChronosBolt
from memfit.forecast.models.chronos2 import Chronos2
from memfit.forecast.models.forecaster import Forecaster
from memfit.forecast.models.sundial import Sundial
from memfit.forecast.models.timer import Timer
from memfit.models.folder import ModelFolder
from memfit.models.forecasting import family_of
from memfit.models.settings import Settings

_FAMILIES: Final[dict[str, Callable[[Settings], Forecaster]]] = {
    "ChronosBoltModelForForecasting": ChronosBolt,
    "Chronos2Model": Chronos2,
    "sundial": Sundial,
    "timer": Timer,
}


def is_forecaster(folder: ModelFolder) -> bool:
    config = folder.settings("config.json")
    return family_of(config) is not None or "chronos_config" in config.values


def read_forecaster(folder: ModelFolder) -> Forecaster:
    config = folder.settings("config.json", required=True)
    if (family := family_of(config)) is None:
        raise InputError(
            f"{folder.name} is not a forecaster that memfit runs: name a Chronos-Bolt, Chronos-2, Sundial or "
            "Timer-XL model, such as amazon/chronos-bolt-small. `memfit predict` runs models of text"
        )
    return _FAMILIES[family](config)
