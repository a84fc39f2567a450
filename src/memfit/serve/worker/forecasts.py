"""Serving a forecaster. A row comes as its points, packed as doubles, or with its covariates."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
import orjson

from memfit.errors import InputError
from memfit.forecast.choice import find_costs, with_covariates
from memfit.forecast.given import GivenRow, read_row
from memfit.forecast.models.groups import JointSeries
from memfit.forecast.models.runner import ForecastRunner
from memfit.forecast.request import MOST_LEVELS, WITH_COVARIATES
from memfit.job.children import error_as_json
from memfit.models.folder import ModelFolder
from memfit.models.weights import Weights
from memfit.predict.options import TaskOptions
from memfit.runtime.runner import Layout
from memfit.serve.options import ServedModelOptions
from memfit.serve.server.profile import Forecasting, PoolWay, Profile
from memfit.serve.worker.settling import without
from memfit.serve.worker.worker import RequestPart, Served

PARAMETERS = ("horizon", "quantiles", "seed")
_TILE_ROWS = 512
_UNPACKING_FACTOR = 40  # a row of short categories, as Python's objects and as codes


class ServedForecaster(Served):
    def __init__(self, folder: ModelFolder, options: ServedModelOptions, max_row_bytes: int) -> None:
        super().__init__(folder)
        self._declined, options = options.offered, without(options, options.offered)
        most = options.max_horizon
        usual = find_costs(folder, replace(options, horizon=options.horizon or most), options.device)
        if options.task not in (None, "forecast") or options.dtype != "float32":
            raise InputError(f"{folder.name} is a forecaster, and runs in float32: leave out task and dtype")
        options.refuse(TaskOptions, "forecast")
        request, traits = usual.request, usual.model.traits
        if request.horizon > most:
            raise InputError(f"horizon is above max_horizon, which is {most:,}: raise max_horizon")
        self.folder, self.weight_files = folder, folder.weight_files()
        self._forecasting = Forecasting(traits, most, options.horizon, request.levels, request.seed)
        self._request = replace(request, horizon=1, levels=())
        levels = () if traits.lowest_level is None else (0.5,) * MOST_LEVELS
        costs = replace(usual, request=replace(request, horizon=most, levels=levels))
        # The planner chooses among these, and says which as the `max_covariates` of the load.
        self._offered = [replace(one, targets=1) for one in with_covariates(costs, options.max_covariates)]
        self._costs, self._unpacking_bytes = self._offered[0], _UNPACKING_FACTOR * max_row_bytes
        rows = max(_TILE_ROWS, self._costs.longest)
        self._layouts = {one.weights: one for one in (Layout(True, 1, rows), Layout(False, 1, rows))}

    def profile(self) -> Profile:
        ways = tuple(
            PoolWay(
                weights,
                shared_bytes=sum(costs.held(layout).values()),
                loading_bytes=costs.loading_bytes(layout),
                worker_bytes=sum(costs.running(layout).values())
                + self._unpacking_bytes * (costs.members > 1),
                device_bytes=0,
                batch_tokens=2 * _TILE_ROWS,
                speed=costs.speed(layout),
                covariates=costs.members - 1 if costs.model.traits.takes_groups else None,
            )
            for costs in self._offered
            for weights, layout in self._layouts.items()
        )
        found = Profile(
            "forecast", "cpu", self._costs.context, self._costs.model.token_flops, ways, PARAMETERS
        )
        required = {} if self._forecasting.horizon else {"horizon": 24}
        return replace(found, required=required, forecasting=self._forecasting, declined=self._declined)

    def load(self, weights: str) -> None:
        files = Weights(self.folder.fetch_weights(self.weight_files))
        self._runner = ForecastRunner(self._costs, self._layouts[weights], files, self.folder)

    def warm_up(self) -> None:
        self.run([RequestPart({}, {}, 0, [np.arange(2.0).tobytes()])])

    def take(self, options: dict[str, Any]) -> None:
        """The server has checked them."""
        levels = tuple(options["quantiles"])
        self._request = replace(
            self._request, horizon=options["horizon"], levels=levels, seed=options["seed"]
        )

    def run(self, group: list[RequestPart]) -> None:
        request = self._request
        for piece in group:
            piece.results = [b"null"] * len(piece.rows)
        count = sum(bool(row) for piece in group for row in piece.rows)
        with closing(self._runner.run(self._series(group), request, count)) as results:
            for (piece, at), result in results:
                median, *others = np.ascontiguousarray(result).reshape(-1, request.horizon)
                found = {
                    "forecast": median,
                    "quantiles": dict(zip(map(str, request.levels), others, strict=True)),
                }
                spelled = orjson.dumps(found, option=orjson.OPT_SERIALIZE_NUMPY)
                piece.results[at] = bytes(memoryview(spelled))  # orjson leaves room to spare in its own
                self.show_life()

    def _series(self, group: list[RequestPart]) -> Iterator[tuple[tuple[RequestPart, int], Any]]:
        """A row that cannot be read fails its own request, and no other."""
        patch = self._costs.model.traits.patch
        for piece in group:
            try:
                for at in (at for at, row in enumerate(piece.rows) if row):
                    row = self._read(piece.rows[at], piece.start + at + 1)
                    histories = row.series.histories if isinstance(row.series, JointSeries) else [row.series]
                    piece.tokens += sum(-(-len(history) // patch) for history in histories)
                    piece.truncated += row.truncated
                    yield (piece, at), row.series
            except InputError as error:
                piece.error = error_as_json(error)

    def _read(self, row: bytes, number: int) -> GivenRow:
        if row.startswith(WITH_COVARIATES):
            given = msgspec.msgpack.decode(row[len(WITH_COVARIATES) :])
            return read_row(given, f"input {number}", self._costs, self._request.horizon)
        points, context = np.frombuffer(row), self._costs.context
        return GivenRow(points[-context:], False, len(points) > context, 0)
