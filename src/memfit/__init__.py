"""Say how much memory you have; memfit says what fits, then runs the transformer job inside it."""

import importlib
from typing import TYPE_CHECKING

from memfit.errors import DoesNotFit, InputError, MemfitError

if TYPE_CHECKING:
    from memfit.api import estimate, evaluate, forecast, load, predict, prepare, serve, train
    from memfit.jobs.estimating.result import Estimate
    from memfit.jobs.load import Predictor
    from memfit.loading.loader import Loader
    from memfit.memory.receipt import Receipt

__all__ = [
    "DoesNotFit",
    "Estimate",
    "InputError",
    "Loader",
    "MemfitError",
    "Predictor",
    "Receipt",
    "estimate",
    "evaluate",
    "forecast",
    "load",
    "predict",
    "prepare",
    "serve",
    "train",
]

# Imports count against a command's budget, so each name is imported when it is first used.
_HOMES = {
    "estimate": "memfit.api",
    "Estimate": "memfit.jobs.estimating.result",
    "evaluate": "memfit.api",
    "forecast": "memfit.api",
    "load": "memfit.api",
    "Loader": "memfit.loading.loader",
    "predict": "memfit.api",
    "prepare": "memfit.api",
    "Predictor": "memfit.jobs.load",
    "Receipt": "memfit.memory.receipt",
    "serve": "memfit.api",
    "train": "memfit.api",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'memfit' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
