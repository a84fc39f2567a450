"""Runs a forecaster over a stream of series: a tile to a thread, and results in order."""

import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Final, Generic, TypeVar

import numpy as np

from memfit.errors import MemfitError
from memfit.forecast.models.footprint import Costs, Layout
from memfit.forecast.models.forecaster import Doubles
from memfit.forecast.models.parameters import ForecasterWeights
from memfit.forecast.models.workspace import Workspace
from memfit.forecast.request import ForecastRequest
from memfit.job.thread_pool import Pending, ThreadPool
from memfit.models.folder import ModelFolder
from memfit.models.weights import Weights
from memfit.runtime.tagger.blas import one_blas_thread

Label = TypeVar("Label")

_DIGITS: Final = 6  # kept below the first of a history's range: float32 has no more


@dataclass
class _Tile(Generic[Label]):
    labels: deque[Label] = field(default_factory=deque)
    histories: list[Doubles] = field(default_factory=list)
    results: dict[int, Doubles] = field(default_factory=dict)
    rows: int = 0


class Runner:
    def __init__(
        self, costs: Costs, layout: Layout, weights: Weights, folder: ModelFolder | None = None
    ) -> None:
        self._folder = folder
        self.costs, self._model, self._layout = costs, costs.model, layout
        self._parameters = ForecasterWeights(costs.model.tensors, weights, layout.resident)
        self._thread_pool = ThreadPool(layout.threads)
        floats = costs.scratch_floats(layout)
        self._workspaces = [Workspace(self._parameters, floats, layout.rows) for _ in range(layout.threads)]
        self._free: SimpleQueue[Workspace] = SimpleQueue()
        for workspace in self._workspaces:
            self._free.put(workspace)

    def run(
        self, series: Iterable[tuple[Label, Doubles]], request: ForecastRequest, count: int
    ) -> Generator[tuple[Label, Doubles], None, None]:
        """Each label with its median and quantiles. A history has a number, and fits the planned context.

        `count` is how many there are, so that even a few are shared among the threads.
        """
        flying: deque[tuple[_Tile[Label], Pending]] = deque()
        with one_blas_thread():
            try:
                for tile in self._tiles(series, request, -(-count // self._layout.threads)):
                    flying.append((tile, self._thread_pool.submit([partial(self._forecast, tile, request)])))
                    if len(flying) == self._layout.tiles:
                        yield from self._land(flying)
                while flying:
                    yield from self._land(flying)
            finally:
                self._abandon([pending for _, pending in flying])

    def close(self) -> None:
        for workspace in self._workspaces:
            workspace.abandoned = True
        self._thread_pool.dismiss()
        self._parameters.close()

    def _tiles(
        self, series: Iterable[tuple[Label, Doubles]], request: ForecastRequest, most: int
    ) -> Iterator[_Tile[Label]]:
        tile = _Tile[Label]()
        for label, history in series:
            history = history[
                np.argmax(~np.isnan(history)) :
            ].copy()  # a view would keep what it was cut from
            rows = self._model.rows(len(history), request)
            if tile.labels and (tile.rows + rows > self._layout.rows or len(tile.labels) >= most):
                yield tile
                tile = _Tile()
            tile.labels.append(label)
            tile.histories.append(history)
            tile.rows += rows
        if tile.labels:
            yield tile

    def _land(self, flying: deque[tuple[_Tile[Label], Pending]]) -> Iterator[tuple[Label, Doubles]]:
        tile, pending = flying[0]
        pending.wait()
        flying.popleft()
        if self._folder:
            self._folder.check_unchanged(only_weights=True)
        for at in range(len(tile.labels)):  # a label may grow as it is written, so none is kept
            yield tile.labels.popleft(), tile.results.pop(at)

    def _abandon(self, unfinished: list[Pending]) -> None:
        if not unfinished:
            return
        for workspace in self._workspaces:
            workspace.abandoned = True
        self._thread_pool.dismiss()
        for workspace in self._workspaces:
            workspace.abandoned = False

    def _forecast(self, tile: _Tile[Label], request: ForecastRequest) -> None:
        histories, ranges = tile.histories, {}
        for at, history in enumerate(histories):
            if extent := np.nanmax(history) - np.nanmin(history):
                ranges[at] = extent
            else:  # it cannot be scaled, and there is nothing to learn from it
                tile.results[at] = np.full((1 + len(request.levels), request.horizon), history[0])
        if not ranges:
            return
        order, work = sorted(ranges, key=lambda at: len(histories[at])), self._free.get()
        try:
            with work.frame(), np.errstate(all="ignore"):
                found = self._model.forecast(work, [histories[at] for at in order], request)
        finally:
            self._free.put(work)
        for at, result in zip(order, found, strict=True):
            if not np.isfinite(result).all():
                raise MemfitError("the model gave a forecast that is not a number: check its weights")
            tile.results[at] = result.round(min(200, _DIGITS - math.floor(math.log10(ranges[at]))))
