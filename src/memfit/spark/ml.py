"""`train` and `predict` as stages of a `pyspark.ml` Pipeline. Their keywords are Params, in camel case."""

import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from pyspark.ml import Estimator, Model
from pyspark.ml.param import Param, Params
from pyspark.ml.util import (
    DefaultParamsReadable,
    DefaultParamsReader,
    DefaultParamsWritable,
    DefaultParamsWriter,
    MLReadable,
    MLReader,
    MLWritable,
    MLWriter,
)
from pyspark.sql import DataFrame, functions

from memfit.errors import InputError
from memfit.predict.options import RuntimeOptions, WindowOptions
from memfit.spark.keywords import keywords_of
from memfit.spark.predicting import predict
from memfit.spark.shipping import address_of, copy_folder, is_url, local_path, qualified, scratch_folder
from memfit.spark.training import KEYWORDS, train
from memfit.train.options import TASK_OPTIONS

_PREDICTING = (
    keywords_of(RuntimeOptions) | keywords_of(WindowOptions) | {"max_row_bytes": None, "skip_bad_rows": False}
)
_NOT_PARAMS = {"validation", "test", "task", "dry_run"}.union(*TASK_OPTIONS.values())
_TRAINING = {name: value for name, value in KEYWORDS.items() if name not in _NOT_PARAMS}
_INHERITED = (
    "tokensCol",
    "textCol",
    "outputCol",
    "budget",
    "threads",
    "device",
    "deviceBudget",
    "maxRowBytes",
)
_COLUMNS = {
    "tokensCol": ("tokens", "the words: an array of strings, or of Spark NLP annotations"),
    "textCol": ("text", "what is tagged in a DataFrame that lacks tokensCol"),
    "outputCol": ("entities", "the column of entities"),
}
_FOLDER = "tagger"  # in a saved stage

_Kind = TypeVar("_Kind", bound="type[_Stage]")


def _camel(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(map(str.title, rest))


def _plain(value: Any) -> Any:
    """Params are saved as JSON."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    return value.item() if hasattr(value, "item") else value


class _Stage(Params):
    keywords: ClassVar[Mapping[str, Any]]
    defaults: ClassVar[dict[str, Any]]

    def __init__(self, model: str | os.PathLike[str] | None = None, **params: Any) -> None:
        super().__init__()
        self._setDefault(**self.defaults)
        self.setParams(model=model, **params)

    def setParams(self, **params: Any) -> Self:
        if unknown := sorted(set(params).difference(self.defaults)):
            known = ", ".join(self.defaults)
            raise InputError(f"{type(self).__name__} has no Param {', '.join(unknown)}: it has {known}")
        return self._set(**params)

    def _model(self) -> str:
        if not (model := self.getOrDefault("model")):
            raise InputError(f'{type(self).__name__} has no model: give one, as in model="FOLDER"')
        return str(model)

    def _options(self) -> dict[str, Any]:
        return {name: self.getOrDefault(_camel(name)) for name in self.keywords}


def _with_params(
    own: Mapping[str, tuple[Any, str]], keywords: Mapping[str, Any], verb: str
) -> Callable[[_Kind], _Kind]:
    """Gives a stage a Param, a getter and a setter for each of its `own`, and for each keyword."""
    params = {**own, **{_camel(name): (value, f"{name}, as in {verb}") for name, value in keywords.items()}}

    def add(stage: _Kind) -> _Kind:
        stage.keywords, stage.defaults = keywords, {name: default for name, (default, _) in params.items()}
        stage.__module__ = "memfit.spark"  # a saved Pipeline records it
        for name, (_, meaning) in params.items():
            title = name[0].upper() + name[1:]
            setattr(stage, name, Param(Params._dummy(), name, meaning, _plain))
            setattr(stage, f"get{title}", lambda self, name=name: self.getOrDefault(name))
            setattr(stage, f"set{title}", lambda self, value, name=name: self._set(**{name: value}))
        return stage

    return add


@_with_params({"model": (None, "a tagger's folder or Hugging Face name"), **_COLUMNS}, _PREDICTING, "predict")
class NerTaggerModel(_Stage, Model, MLWritable, MLReadable["NerTaggerModel"]):
    """Adds each row's entities. It is saved with its folder, to any of Spark's file systems."""

    def _transform(self, dataset: DataFrame) -> DataFrame:
        words = self.getOrDefault("tokensCol")
        return predict(
            dataset,
            self._model(),
            task="ner",
            text_column=words if words in dataset.columns else self.getOrDefault("textCol"),
            output_column=self.getOrDefault("outputCol"),
            **self._options(),
        )

    def write(self) -> MLWriter:
        return _Writer(self)

    @classmethod
    def read(cls) -> "_Reader":
        return _Reader()


@_with_params(
    {
        "model": (None, "an encoder's folder or Hugging Face name, or a file of word vectors"),
        **_COLUMNS,
        "tagsCol": ("tags", "the words' tags: an array of strings, or of Spark NLP annotations"),
        "validationIndicatorCol": (None, "a boolean column: its true rows are for validation"),
        "output": (None, "a folder that keeps the model and lets a fit resume; by default a temporary one"),
    },
    _TRAINING,
    "train",
)
class NerTagger(_Stage, Estimator[NerTaggerModel], DefaultParamsWritable, DefaultParamsReadable["NerTagger"]):
    """Trains a tagger of named entities on the executors."""

    def _fit(self, dataset: DataFrame) -> NerTaggerModel:
        options = self._options()
        options |= {"word_column": self.getOrDefault("tokensCol"), "tag_column": self.getOrDefault("tagsCol")}
        if name := self.getOrDefault("validationIndicatorCol"):
            if (name, "boolean") not in dataset.dtypes:
                raise InputError(f"validationIndicatorCol is {name!r}, and no boolean column has that name")
            held_out = functions.col("`" + name.replace("`", "``") + "`").eqNullSafe(True)
            dataset, options["validation"] = dataset.where(~held_out), dataset.where(held_out)
        with tempfile.TemporaryDirectory(dir=scratch_folder()) as scratch:
            output = self.getOrDefault("output") or Path(scratch, _FOLDER)
            train(dataset, self._model(), output, task="ner", **options)
            # A copy of its own: the next fit may write the same folder.
            folder = address_of(dataset.sparkSession, output, private=True).resolve()
        return NerTaggerModel(folder, **{name: self.getOrDefault(name) for name in _INHERITED})


class _Writer(MLWriter):
    def __init__(self, stage: NerTaggerModel) -> None:
        super().__init__()
        self._stage = stage

    def saveImpl(self, path: str) -> None:
        stage, spark, model = self._stage, self.sparkSession, self._stage._model()
        is_folder = local_path(model).is_dir() or (is_url(model) and not model.startswith("local:"))
        params = {param.name: stage.getOrDefault(param) for param in stage.params if stage.isSet(param)}
        if is_folder:
            del params["model"]
        DefaultParamsWriter.saveMetadata(stage, path, spark, paramMap=params)
        if is_folder:
            source = model if is_url(model) else local_path(model).as_uri()
            copy_folder(spark, source, f"{path}/{_FOLDER}")


class _Reader(MLReader[NerTaggerModel]):
    def load(self, path: str) -> NerTaggerModel:
        spark, stage = self.sparkSession, NerTaggerModel()
        metadata = DefaultParamsReader.loadMetadata(path, spark)
        if not metadata["class"].endswith(".NerTaggerModel"):
            raise InputError(f"{path} holds a {metadata['class']}: load it with that class")
        stage._resetUid(metadata["uid"])
        DefaultParamsReader.getAndSetParams(stage, metadata)
        if not stage.getOrDefault("model"):
            # A copy of its own, as Spark's models have: saving over `path` deletes what is there first.
            folder = address_of(spark, qualified(spark, f"{path}/{_FOLDER}"), private=True)
            stage.setParams(model=folder.resolve())
        return stage
