"""Say how much memory you have; memfit says what fits, then runs the transformer job inside it."""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING

from memfit.errors import DoesNotFit, InputError, MemfitError

if TYPE_CHECKING:
    from memfit.api.estimate import estimate
    from memfit.api.forecast import forecast
    from memfit.api.predict import load, predict
    from memfit.api.prepare import prepare
    from memfit.api.serve import serve
    from memfit.api.train import evaluate, train
    from memfit.estimate.result import Estimate
    from memfit.loader.loader import Loader
    from memfit.memory.receipt import Receipt
    from memfit.predict.predictor import Predictor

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
    "estimate": "memfit.api.estimate",
    "Estimate": "memfit.estimate.result",
    "evaluate": "memfit.api.train",
    "forecast": "memfit.api.forecast",
    "load": "memfit.api.predict",
    "Loader": "memfit.loader.loader",
    "predict": "memfit.api.predict",
    "prepare": "memfit.api.prepare",
    "Predictor": "memfit.predict.predictor",
    "Receipt": "memfit.memory.receipt",
    "serve": "memfit.api.serve",
    "train": "memfit.api.train",
}


class _Package(ModuleType):
    """`predict` and others name a function and also its package, which an import would put in its place."""

    def __setattr__(self, name: str, value: object) -> None:
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'memfit' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
