"""Serving a forecaster. A row comes as its points, packed as doubles."""

from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import orjson

from memfit.errors import InputError
from memfit.forecast.choice import find_costs
from memfit.forecast.models.runner import ForecastRunner
from memfit.forecast.request import MOST_LEVELS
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


class ServedForecaster(Served):
    def __init__(self, folder: ModelFolder, options: ServedModelOptions) -> None:
        super().__init__(folder)
        self._declined, options = options.offered, without(options, options.offered)
        most = options.max_horizon
        usual = find_costs(folder, replace(options, horizon=options.horizon or most), options.device)
        if options.task not in (None, "forecast") or options.dtype != "float32":
            raise InputError(f"{folder.name} is a forecaster, and runs in float32: leave out task and dtype")
        options.refuse(TaskOptions, "forecast")
        request, traits = usual.request, usual.model.traits
        if request.horizon > most:
            raise InputError(f"horizon is above max_horizon, which is {most:,}: raise that")
        self.folder, self.weight_files = folder, folder.weight_files()
        self._forecasting = Forecasting(traits, most, options.horizon, request.levels, request.seed)
        self._request = replace(request, horizon=1, levels=())
        levels = () if traits.lowest_level is None else (0.5,) * MOST_LEVELS
        self._costs = replace(usual, request=replace(request, horizon=most, levels=levels))
        rows = max(_TILE_ROWS, self._costs.longest)
        self._layouts = {one.weights: one for one in (Layout(True, 1, rows), Layout(False, 1, rows))}

    def profile(self) -> Profile:
        costs = self._costs
        ways = tuple(
            PoolWay(
                weights,
                shared_bytes=sum(costs.held(layout).values()),
                loading_bytes=costs.loading_bytes(layout),
                worker_bytes=sum(costs.running(layout).values()),
                device_bytes=0,
                batch_tokens=2 * _TILE_ROWS,
                speed=costs.speed(layout),
            )
            for weights, layout in self._layouts.items()
        )
        found = Profile("forecast", "cpu", costs.context, costs.model.token_flops, ways, PARAMETERS)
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
        request, costs = self._request, self._runner.costs
        for piece in group:
            piece.results = [b"null"] * len(piece.rows)
        places = [(piece, at) for piece in group for at, row in enumerate(piece.rows) if row]
        series = (((piece, at), np.frombuffer(piece.rows[at])[-costs.context :]) for piece, at in places)
        with closing(self._runner.run(series, request, len(places))) as results:
            for (piece, at), result in results:
                median, *others = np.ascontiguousarray(result)
                found = {
                    "forecast": median,
                    "quantiles": dict(zip(map(str, request.levels), others, strict=True)),
                }
                spelled = orjson.dumps(found, option=orjson.OPT_SERIALIZE_NUMPY)
                piece.results[at] = bytes(memoryview(spelled))  # orjson leaves room to spare in its own
                points = len(piece.rows[at]) // 8
                piece.tokens += -(-min(points, costs.context) // costs.model.traits.patch)
                piece.truncated += points > costs.context
                self.show_life()
