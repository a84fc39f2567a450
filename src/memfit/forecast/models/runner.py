"""Runs a forecaster over a stream of series: a wave to a thread, and results in order."""

import math
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from functools import partial
from typing import Final, NamedTuple, TypeVar

import numpy as np

from memfit.errors import MemfitError
from memfit.forecast.models.footprint import Costs
from memfit.forecast.models.forecaster import Doubles
from memfit.forecast.models.parameters import ForecasterWeights
from memfit.forecast.models.workspace import Workspace
from memfit.forecast.request import ForecastRequest
from memfit.job.thread_pool import Pending, ThreadPool
from memfit.models.folder import ModelFolder
from memfit.models.weights import Weights
from memfit.runtime.runner import Layout, Runner, Wave
from memfit.runtime.tagger.blas import one_blas_thread

Label = TypeVar("Label")

_DIGITS: Final = 6  # kept below the first of a history's range: float32 has no more


class _Query(NamedTuple):
    history: Doubles
    request: ForecastRequest  # the same throughout a wave


class ForecastRunner(Runner[_Query]):
    def __init__(
        self, costs: Costs, layout: Layout, weights: Weights, folder: ModelFolder | None = None
    ) -> None:
        super().__init__(layout)
        self.costs, self._model, self._folder = costs, costs.model, folder
        self._parameters = ForecasterWeights(costs.model.tensors, weights, layout.resident)
        self._thread_pool = ThreadPool(layout.threads)
        self._local = threading.local()  # a workspace, which ends with its thread

    def run(
        self, series: Iterable[tuple[Label, Doubles]], request: ForecastRequest, count: int
    ) -> Generator[tuple[Label, Doubles], None, None]:
        """Each label with its median and quantiles. A history has a number, and fits the planned context.

        `count` is how many there are, so that even a few are shared among the threads.
        """
        flying: deque[tuple[deque[Label], Wave[_Query]]] = deque()
        with one_blas_thread():
            try:
                for labels, queries in self._batches(series, request, -(-count // self.layout.threads)):
                    flying.append((labels, self.submit(queries)))
                    if len(flying) == self.costs.waves_in_flight(self.layout):
                        yield from self._land(flying)
                while flying:
                    yield from self._land(flying)
            finally:
                for _, wave in flying:
                    wave.cancel()
                if flying:
                    self.release()

    def _batches(
        self, series: Iterable[tuple[Label, Doubles]], request: ForecastRequest, most: int
    ) -> Iterator[tuple[deque[Label], list[_Query]]]:
        labels, queries, used = deque[Label](), list[_Query](), 0
        for label, history in series:
            start = np.argmax(~np.isnan(history))
            history = history[start:].copy()  # a view would keep what it was cut from
            rows = self._model.rows(len(history), request)
            if queries and (used + rows > self.layout.wave_tokens or len(queries) >= most):
                yield labels, queries
                labels, queries, used = deque(), [], 0
            labels.append(label)
            queries.append(_Query(history, request))
            used += rows
        if queries:
            yield labels, queries

    def _land(self, flying: deque[tuple[deque[Label], Wave[_Query]]]) -> Iterator[tuple[Label, Doubles]]:
        labels, wave = flying[0]
        results = wave.result()
        flying.popleft()
        if self._folder:
            self._folder.check_unchanged(only_weights=True)
        for result in results:  # a label may grow as it is written, so none is kept
            yield labels.popleft(), result

    def _start(self, wave: Wave[_Query]) -> Pending:
        return self._thread_pool.submit([partial(self._forecast, wave)])

    def _rest(self, layout: Layout) -> None:
        self._thread_pool.dismiss()

    def _unload(self) -> None:
        self._parameters.close()

    def _forecast(self, wave: Wave[_Query]) -> None:
        histories, request = [query.history for query in wave.sequences], wave.sequences[0].request
        ranges = {}
        for at, history in enumerate(histories):
            if extent := np.nanmax(history) - np.nanmin(history):
                ranges[at] = extent
            else:  # it cannot be scaled, and there is nothing to learn from it
                wave.outputs[at] = np.full((1 + len(request.levels), request.horizon), history[0])
        if not ranges:
            return
        order, work = sorted(ranges, key=lambda at: len(histories[at])), self._workspace()
        with work.serving(wave), np.errstate(all="ignore"):
            found = self._model.forecast(work, [histories[at] for at in order], request)
        for at, result in zip(order, found, strict=True):
            if not np.isfinite(result).all():
                raise MemfitError("the model gave a forecast that is not a number: check its weights")
            wave.outputs[at] = result.round(min(200, _DIGITS - math.floor(math.log10(ranges[at]))))

    def _workspace(self) -> Workspace:
        if not hasattr(self._local, "work"):
            floats = self.costs.scratch_floats(self.layout)
            self._local.work = Workspace(self._parameters, floats, self.layout.wave_tokens)
        work: Workspace = self._local.work
        return work
