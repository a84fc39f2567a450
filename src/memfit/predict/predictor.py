"""`load`: a model kept in memory, for rows that a Python program already holds."""

import sys
import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from copy import copy
from dataclasses import fields, replace
from itertools import takewhile
from traceback import walk_stack
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from memfit.errors import InputError, MemfitError, options_as_keys
from memfit.job.cloud.urls import is_url
from memfit.job.job import Job
from memfit.job.thread_pool import off_pool
from memfit.memory.allocator import trim
from memfit.memory.budget import resolve_budget
from memfit.models.folder import WEIGHTS_INDEX, Checksums, ModelFolder
from memfit.models.forecasting import NotTextModel
from memfit.predict.choice import find_task
from memfit.predict.drop_in import DropInMethods
from memfit.predict.footprint import PredictWays
from memfit.predict.options import LoadOptions, TaskOptions
from memfit.predict.pipeline import Pipeline, RowResult
from memfit.predict.tasks.prompted import PromptedTask, choose_prompt
from memfit.predict.tasks.task import Task
from memfit.tables.fields import python_rows
from memfit.tables.rows import ReadOptions, Row

if TYPE_CHECKING:
    from memfit.forecast.loaded import LoadedForecaster


class Predictor(DropInMethods):
    """A loaded model; `memfit.load` makes one. Its memory is freed when it is dropped or closed.

    `counts` has a receipt's counts, over all calls: `truncated` is the number of rows that were cut.
    `prompts` has the texts that `prompt_name` chooses among.
    A pickled Predictor holds no weights. It loads the same files at its first call, or raises.
    """

    def __init__(
        self,
        options: LoadOptions,
        checksums: Checksums | None = None,
        prompts: Mapping[str, str] | None = None,
        forecasting: Mapping[str, Any] | None = None,
    ) -> None:
        self.counts, self.prompts = dict.fromkeys(Job.counts, 0), dict(prompts or {})
        self._options, self._checksums, self._forecasting = options, checksums, forecasting or {}
        self._pipeline: Pipeline | LoadedForecaster | None = None
        self._closed, self._loading = False, threading.Lock()

    def predict(
        self,
        rows: Iterable[Any],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        horizon: int | None = None,
        quantiles: str | Sequence[float] | None = None,
        seed: int | None = None,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
    ) -> Iterator[Any]:
        """Yield a result for each row, in order, reading ahead by at most a few batches.

        A row is a text, a mapping with the task's columns, a pair of texts for `qa` and `rerank`, a list of
        words for `ner`, or a series of numbers for a forecaster. A result is what the command adds to a row;
        an embedding is a float32 array, and a null text gives None. The keywords hold for this call alone.
        `batch_size` and `show_progress_bar` are for programs written for `CrossEncoder`, and have no effect.
        """
        loaded = self._loaded()
        for_texts = _given(prompt=prompt, prompt_name=prompt_name)
        for_series = _given(horizon=horizon, quantiles=quantiles, seed=seed)
        if not isinstance(loaded, Pipeline):
            _refuse(for_texts, "forecast")
            with options_as_keys():
                return loaded.predict(rows, for_series, self.counts)
        task = loaded.ways.task
        _refuse(for_series if isinstance(task, PromptedTask) else for_series | for_texts, task.name)
        if for_texts:
            task = self._varied(task, **for_texts)
        return self._run(task, rows)

    @property
    def max_length(self) -> int:
        """The most tokens of a text, or points of a series, that the model reads at once.

        Setting it loads the model again, with a new plan.
        """
        loaded = self._loaded()
        return loaded.ways.task.max_length if isinstance(loaded, Pipeline) else loaded.costs.context

    @max_length.setter
    def max_length(self, length: int) -> None:
        if length == self._task("max_length").max_length:
            return
        self._loaded().folder.check_unchanged()  # or later results would be another model's
        with self._loading:
            before = self._options
            self._options = LoadOptions.parse(vars(before) | {"max_length": length})
            self._unload()
            try:
                self._pipeline = self._load()
            except BaseException:
                self._options = before  # the next call loads the model as it was
                raise

    max_seq_length = max_length  # its name in sentence-transformers

    @property
    def dimension(self) -> int | None:
        """The length of each vector; None if the model's results are not vectors."""
        loaded = self._loaded()
        if not (isinstance(loaded, Pipeline) and isinstance(task := loaded.ways.task, PromptedTask)):
            return None
        return task.column.dimensions if task.column.shape == "vector" else task.width

    def _task(self, method: str) -> Task:
        if not isinstance(loaded := self._loaded(), Pipeline):
            raise InputError(f"{method} is for models of text, and this one forecasts: call predict")
        return loaded.ways.task

    def _varied(self, task: Task, *, raw: bool = False, **changes: Any) -> Task:
        """A copy for one call, which shares all that is loaded. Other calls may be running."""
        varied, name = copy(task), changes.get("prompt_name")
        with options_as_keys():
            if chooses := changes.keys() & {"prompt", "prompt_name"}:
                changes |= {"prompt": choose_prompt(self.prompts, changes.get("prompt"), name)}
            options = vars(task.options) | changes | ({"prompt_name": None} if chooses else {})
            varied.vary(TaskOptions.parse(options), raw)
        if isinstance(varied, PromptedTask) and isinstance(task, PromptedTask):
            varied.route = name or task.route
        return varied

    def _run(self, task: Task, rows: Iterable[Any]) -> Iterator[Any]:
        pipeline = self._loaded()
        assert isinstance(pipeline, Pipeline)
        pipeline.folder.check_unchanged(only_weights=True)
        # The rows are the caller's own objects, so there is no room to keep for them, and no limit.
        options = ReadOptions(task.wanted, max_row_bytes=1 << 31)
        return self._results(pipeline, task, python_rows(rows, options))

    def _results(self, pipeline: Pipeline, task: Task, rows: Iterator[Row]) -> Iterator[Any]:
        with closing(pipeline.run(rows, task=task)) as waves:
            for wave in waves:
                for finished in wave:
                    self._count(finished, task.max_length)
                    result = finished.result
                    yield list(result) if task.column.shape == "records" and result is not None else result

    def _count(self, finished: RowResult, max_length: int) -> None:
        self.counts["replaced"] += isinstance(finished.row, Row) and finished.row.replaced
        self.counts["truncated"] += finished.truncated
        if finished.truncated and self.counts["truncated"] == 1:
            names = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe()))
            warnings.warn(
                f"a text was cut to {max_length:,} tokens, the most that this Predictor reads: split long "
                'texts, or raise max_length if the model allows. `counts["truncated"]` counts such rows',
                stacklevel=1 + len(list(takewhile(lambda name: name.startswith("memfit."), names))),
            )

    def _loaded(self) -> "Pipeline | LoadedForecaster":
        self._require_open()
        if self._pipeline is None:
            with self._loading:
                self._pipeline = self._pipeline or self._load()
        return self._pipeline

    def _load(self) -> "Pipeline | LoadedForecaster":
        loaded: Pipeline | LoadedForecaster
        try:
            loaded = self._load_forecaster() if self._options.task == "forecast" else self._load_task()
        except NotTextModel:
            if self._options.task is not None:
                raise
            self._options = replace(self._options, task="forecast")
            return self._load()
        self._release = weakref.finalize(self, off_pool, loaded.close)
        if hub := loaded.folder.hub:  # a pickle names the very model that was loaded
            self._options = replace(self._options, revision=hub.snapshot.name)
        elif not is_url(self._options.model):  # whose copy here goes with this object
            self._options = replace(self._options, model=str(loaded.folder.path))
        return loaded

    def _load_task(self) -> Pipeline:
        options, name = self._options, self._options.prompt_name
        if name in self.prompts:
            text = choose_prompt(self.prompts, options.prompt, name)
            options = replace(options, prompt=text, prompt_name=None)
        budget, (task, backend) = resolve_budget(options.budget), find_task(options)
        _refuse(self._forecasting, task.name)
        if isinstance(task, PromptedTask):
            task.route = name
            self.prompts = {"query": "", "document": ""} | task.saved_prompts() | self.prompts
        elif self.prompts:
            _refuse(["prompts"], task.name)
        folder = task.model.folder
        held = folder.download_in_memory(task.weight_files)
        ways = PredictWays(task, backend, options.thread_count, max_row_bytes=None, held=held)
        plan = ways.plan(budget)
        plan.require_fit(task.model.name)
        folder.fetch_weights(task.weight_files)
        folder.require(self._checksums or {})
        # No meter: between two results the caller's own memory grows, and nothing tells it from ours.
        return Pipeline(ways, plan)

    def _load_forecaster(self) -> "LoadedForecaster":
        from memfit.forecast.loaded import LoadedForecaster

        options = self._options
        usual = {one.name: one.default for one in fields(options)}
        for_texts = (*TaskOptions.declarations(), "device", "dtype")
        _refuse([name for name in for_texts if getattr(options, name) != usual[name]], "forecast")
        _refuse(["prompts"] * bool(self.prompts), "forecast")
        folder = ModelFolder(
            options.model, options.revision, ("config.json", WEIGHTS_INDEX), subfolder=options.subfolder
        )
        budget, threads = resolve_budget(options.budget), options.thread_count
        self.counts.setdefault("gaps", 0)
        return LoadedForecaster(folder, self._forecasting, budget, threads, self._checksums or {})

    def _require_open(self) -> None:
        if self._closed:
            raise MemfitError("this Predictor has been closed: call memfit.load again")

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling loads nothing: an error there would kill a pool's worker, and hang the pool."""
        self._require_open()
        self._checksums = self._checksums or self._loaded().folder.checksums()
        return Predictor, (self._options, self._checksums, self.prompts, self._forecasting)

    def close(self) -> None:
        self._closed = True
        self._unload()

    def _unload(self) -> None:
        if self._pipeline:
            self._pipeline = None
            self._release()
            trim()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()


def _given(**options: object) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _refuse(names: Iterable[str], task: str) -> None:
    for name in names:
        raise InputError(f"{name} does not apply to the task {task}: leave it out")


def run_load(options: LoadOptions, prompts: object = None, **forecasting: object) -> Predictor:
    if not (
        isinstance(prompts := {} if prompts is None else prompts, Mapping)
        and all(isinstance(text, str) for pair in prompts.items() for text in pair)
    ):
        raise InputError(f'prompts takes names and texts, as in {{"query": "query: "}}, not {prompts!r:.80}')
    predictor = Predictor(options, None, prompts, _given(**forecasting))
    predictor._loaded()
    # Some of LangChain's classes take only an instance of its own base class.
    if langchain := sys.modules.get("langchain_core.embeddings"):
        langchain.Embeddings.register(Predictor)
    return predictor
