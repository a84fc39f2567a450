"""Runs a forecaster over a stream of series: a wave to a thread, and results in order.

A wave of groups is led by a thread of its own, which shares its tiles among the others.
"""

import math
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from functools import partial
from typing import Any, Final, NamedTuple, TypeVar

import numpy as np

from memfit.errors import MemfitError
from memfit.forecast.models.footprint import GROUP_WAVES, Costs
from memfit.forecast.models.forecaster import Doubles
from memfit.forecast.models.groups import Crew, JointSeries, Tile, forecast_groups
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
    series: Any  # a history, or a `JointSeries`: the same kind throughout a wave
    request: ForecastRequest  # and the same request


class ForecastRunner(Runner[_Query]):
    def __init__(
        self, costs: Costs, layout: Layout, weights: Weights, folder: ModelFolder | None = None
    ) -> None:
        super().__init__(layout)
        self.costs, self._model, self._folder = costs, costs.model, folder
        self._parameters = ForecasterWeights(costs.model.tensors, weights, layout.resident)
        self._thread_pool, self._leader = ThreadPool(layout.threads), ThreadPool(1)
        self._local = threading.local()  # a workspace, which ends with its thread

    def run(
        self, series: Iterable[tuple[Label, Doubles | JointSeries]], request: ForecastRequest, count: int
    ) -> Generator[tuple[Label, Doubles], None, None]:
        """Each label with its median and quantiles. A history has a number, and fits the planned context.

        A group's result has one more axis in front, for its targets.
        `count` is how many there are, so that even a few are shared among the threads.
        """
        flying: deque[tuple[deque[Label], Wave[_Query]]] = deque()
        with one_blas_thread():
            try:
                for labels, queries in self._batches(series, request, -(-count // self.layout.threads)):
                    flying.append((labels, self.submit(queries)))
                    has_groups = any(isinstance(wave.sequences[0].series, JointSeries) for _, wave in flying)
                    del queries
                    while len(flying) >= (
                        GROUP_WAVES if has_groups else self.costs.waves_in_flight(self.layout)
                    ):
                        yield from self._land(flying)
                while flying:
                    yield from self._land(flying)
            finally:
                for _, wave in flying:
                    wave.cancel()
                if flying:
                    self.release()

    def _batches(
        self, series: Iterable[tuple[Label, Doubles | JointSeries]], request: ForecastRequest, most: int
    ) -> Iterator[tuple[deque[Label], list[_Query]]]:
        labels, queries, used, members = deque[Label](), list[_Query](), 0, 0
        costs, layout = self.costs, self.layout
        for label, one in series:
            if isinstance(one, JointSeries):
                rows = sum(costs.grouping.most_tokens(len(history), request) for history in one.histories)
                count = len(one.histories)
                is_full = used + rows > costs.group_rows(layout) or members + count > costs.most_members(
                    layout
                )
            else:
                one = one[np.argmax(~np.isnan(one)) :].copy()  # a view would keep what it was cut from
                rows, count = self._model.rows(len(one), request), 1
                is_full = used + rows > layout.wave_tokens or len(queries) >= most
            if queries and (is_full or type(one) is not type(queries[0].series)):
                yield labels, queries
                labels, queries, used, members = deque(), [], 0, 0
            labels.append(label)
            queries.append(_Query(one, request))
            used, members = used + rows, members + count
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
        if not isinstance(wave.sequences[0].series, JointSeries):
            return self._thread_pool.submit([partial(self._forecast, wave)])
        self._thread_pool.hire(self.layout.threads)
        return self._leader.submit([partial(self._forecast_groups, wave)])

    def _rest(self, layout: Layout) -> None:
        self._leader.dismiss()
        self._thread_pool.dismiss()

    def _unload(self) -> None:
        self._parameters.close()

    def _forecast(self, wave: Wave[_Query]) -> None:
        histories, request = [query.series for query in wave.sequences], wave.sequences[0].request
        varying = []
        for at, history in enumerate(histories):
            if np.nanmax(history) > np.nanmin(history):
                varying.append(at)
            else:  # it cannot be scaled, and there is nothing to learn from it
                wave.outputs[at] = np.full((1 + len(request.levels), request.horizon), history[0])
        if not varying:
            return
        order, work = sorted(varying, key=lambda at: len(histories[at])), self._workspace()
        with work.serving(wave), np.errstate(all="ignore"):
            found = self._model.forecast(work, [histories[at] for at in order], request)
        for at, result in zip(order, found, strict=True):
            wave.outputs[at] = _rounded(result, histories[at])

    def _forecast_groups(self, wave: Wave[_Query]) -> None:
        def run(tile: Tile) -> None:
            work = self._workspace()
            with work.serving(wave), np.errstate(all="ignore"):
                tile(work)

        def share(tiles: list[Tile]) -> None:
            self._thread_pool.submit([partial(run, tile) for tile in tiles]).wait()

        groups, request = [query.series for query in wave.sequences], wave.sequences[0].request
        crew = Crew(share, self.layout.threads, self.layout.wave_tokens)
        with np.errstate(all="ignore"):
            found = forecast_groups(self.costs.grouping, crew, groups, request)
        for group, results in zip(groups, found, strict=True):
            for result, history in zip(results, group.histories, strict=False):
                result[:] = _rounded(result, history)
        wave.finish(range(len(found)), found)

    def _workspace(self) -> Workspace:
        if not hasattr(self._local, "work"):
            floats = self.costs.scratch_floats(self.layout)
            self._local.work = Workspace(self._parameters, floats, self.layout.wave_tokens)
        work: Workspace = self._local.work
        return work


def _rounded(result: Doubles, history: Doubles) -> Doubles:
    """A constant series goes on as that constant."""
    if not (extent := np.nanmax(history) - np.nanmin(history)):
        return np.full_like(result, np.nanmax(history))
    if not np.isfinite(result).all():
        raise MemfitError("the model gave a forecast that is not a number: check its weights")
    return result.round(min(200, _DIGITS - math.floor(math.log10(extent))))
