"""Serving a forecaster. A row comes as its points, packed as doubles."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import fields, replace
from typing import Any

import numpy as np
import orjson

from memfit.errors import InputError
from memfit.forecast.choice import find_costs
from memfit.forecast.models.runner import ForecastRunner
from memfit.forecast.options import HorizonOptions
from memfit.forecast.request import MOST_LEVELS, ForecastRequest
from memfit.models.folder import ModelFolder
from memfit.models.weights import Weights
from memfit.predict.options import TaskOptions
from memfit.runtime.runner import Layout
from memfit.serve.server.profile import Forecasting, Profile
from memfit.serve.worker.served import Holding, Served, refuse_keys
from memfit.serve.worker.worker import RequestPart, WorkerLoop

_MAX_HORIZON = 2880
_TILE_ROWS = 512
_TEXT_KEYS = tuple(option.name for option in fields(TaskOptions))


class ServedForecaster(Served):
    def __init__(self, folder: ModelFolder, options: Mapping[str, Any]) -> None:
        most = options["max_horizon"] or _MAX_HORIZON
        usual = find_costs(
            folder,
            HorizonOptions.parse({**options, "horizon": options["horizon"] or most}),
            options["device"],
        )
        if options["task"] not in (None, "forecast") or options["dtype"] != "float32":
            raise InputError(f"{folder.name} is a forecaster, and runs in float32: leave out task and dtype")
        refuse_keys(options, _TEXT_KEYS, "forecast")
        request = usual.request
        if request.horizon > most:
            raise InputError(f"horizon is above max_horizon, which is {most:,}: raise that")
        self.folder, self.weight_files = folder, folder.weight_files()
        self._forecasting = Forecasting(
            usual.model.traits, most, options["horizon"], request.levels, request.seed
        )
        levels = () if usual.model.traits.lowest_level is None else (0.5,) * MOST_LEVELS
        self._costs = replace(usual, request=replace(request, horizon=most, levels=levels))
        rows = max(_TILE_ROWS, self._costs.longest)
        self._layouts = {one.weights: one for one in (Layout(True, 1, rows), Layout(False, 1, rows))}

    def profile(self) -> Profile:
        costs = self._costs
        return Profile(
            task="forecast",
            device="cpu",
            wanted=(),
            max_length=costs.context,
            has_windows=False,
            labels=(),
            longest_label_bytes=0,
            top_k=1,
            width=0,
            pooling="",
            flops_a_token=costs.model.token_flops,
            ways=(),
            forecasting=self._forecasting,
        )

    def holdings(self) -> list[Holding]:
        costs = self._costs
        return [
            Holding(
                weights,
                shared_bytes=sum(costs.held(layout).values()),
                loading_bytes=costs.loading_bytes(layout),
                worker_bytes=sum(costs.running(layout).values()),
                batch_tokens=2 * _TILE_ROWS,
                speed=costs.speed(layout),
            )
            for weights, layout in self._layouts.items()
        ]

    def load(self, weights: str) -> WorkerLoop:
        files = Weights(self.folder.fetch_weights(self.weight_files))
        return _ForecastWorker(
            self.folder.name, ForecastRunner(self._costs, self._layouts[weights], files, self.folder)
        )


class _ForecastWorker(WorkerLoop):
    def __init__(self, model_name: str, runner: ForecastRunner) -> None:
        super().__init__(model_name)
        self._runner, self._request = runner, replace(runner.costs.request, horizon=1, levels=())

    def warm_up(self) -> None:
        self.run([RequestPart({}, {}, 0, [memoryview(np.arange(2.0).tobytes())])])

    def take(self, options: dict[str, Any]) -> None:
        """The server has checked them."""
        self._request = ForecastRequest(
            options["horizon"], tuple(options["quantiles"]), self._request.samples, options["seed"]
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
