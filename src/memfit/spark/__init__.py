"""memfit's jobs on Spark's executors. No row reaches the driver."""

import importlib
from typing import TYPE_CHECKING

from memfit.job.extras import require_extra

if TYPE_CHECKING:
    from memfit.spark.conll import read_conll
    from memfit.spark.ml import NerTagger, NerTaggerModel
    from memfit.spark.predicting import predict
    from memfit.spark.training import train

__all__ = ["NerTagger", "NerTaggerModel", "predict", "read_conll", "train"]

# Executors import this package too, and `pyspark.ml` would count against their budgets.
_HOMES = {
    "NerTagger": "ml",
    "NerTaggerModel": "ml",
    "predict": "predicting",
    "read_conll": "conll",
    "train": "training",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'memfit.spark' has no attribute {name!r}")
    require_extra("spark", "memfit.spark", "pandas")  # `mapInArrow` asks for pandas, on the driver only
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
