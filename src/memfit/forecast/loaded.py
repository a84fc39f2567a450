"""A forecaster kept in memory, for series that a Python program already holds."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from operator import length_hint
from typing import Any

from memfit.errors import InputError
from memfit.forecast.choice import find_costs, with_covariates
from memfit.forecast.given import read_row
from memfit.forecast.models.footprint import Costs
from memfit.forecast.models.forecaster import Doubles
from memfit.forecast.models.groups import JointSeries
from memfit.forecast.models.runner import ForecastRunner
from memfit.forecast.options import HorizonOptions
from memfit.forecast.request import MOST_COVARIATES, MOST_LEVELS, ForecastRequest
from memfit.forecast.rows import value_columns
from memfit.job.options import whole_number
from memfit.memory.budget import Budget
from memfit.memory.footprint import Footprint
from memfit.memory.plan import make_plan
from memfit.models.folder import Checksums, ModelFolder
from memfit.models.hub import DOWNLOAD_BYTES
from memfit.models.weights import Weights
from memfit.runtime.runner import Layout

_USUAL_MOST_STEPS = 1024  # what is planned for if only the calls give a horizon


class LoadedForecaster:
    """`given` has some of `HorizonOptions`. They are each call's defaults, and `horizon` is its limit.

    It may also have `max_covariates`.
    """

    def __init__(
        self,
        folder: ModelFolder,
        given: Mapping[str, Any],
        budget: Budget,
        threads: int,
        checksums: Checksums,
    ) -> None:
        self.folder, self._given, self._files = folder, given, folder.weight_files()
        usual = find_costs(folder, HorizonOptions.parse({"horizon": _USUAL_MOST_STEPS, **given}), "cpu")
        levels = () if usual.model.traits.lowest_level is None else (0.5,) * MOST_LEVELS
        if (most := given.get("max_covariates")) is not None:
            most = whole_number(0, MOST_COVARIATES).check(most, "max_covariates")
        if most:
            usual.model.traits.require_groups("max_covariates")
        self._in_memory = folder.download_in_memory(self._files)
        self._downloads = (
            bool(folder.peak_with_download_bytes) or folder.download_bytes(self._files) is not None
        )
        for costs in with_covariates(replace(usual, request=replace(usual.request, levels=levels)), most):
            self.costs, plan = (
                costs,
                make_plan(costs.layouts(threads), partial(self._footprint, costs), budget),
            )
            if plan.fits:
                break
        plan.require_fit(folder.name)
        paths = folder.fetch_weights(self._files)
        folder.require(checksums)
        self._runner = ForecastRunner(self.costs, plan.way, Weights(paths), folder)

    def _footprint(self, costs: Costs, layout: Layout) -> Footprint:
        held = costs.held(layout)
        phases = {"loading": {"weights": costs.loading_bytes(layout)}, "running": costs.running(layout)}
        if self._downloads:
            phases["downloading"] = {"download": max(0, DOWNLOAD_BYTES - sum(held.values()))}
        return Footprint({**held, **self._in_memory}, phases)

    def predict(
        self, series: Iterable[Any], changes: Mapping[str, Any], counts: dict[str, int]
    ) -> Iterator[dict[str, Doubles] | None]:
        given, most = {**self._given, **changes}, self.costs.request.horizon
        if "horizon" not in given:
            raise InputError("give horizon, the number of steps to forecast, to predict or to memfit.load")
        options = HorizonOptions.parse(given)
        if not 1 <= options.horizon <= most:
            raise InputError(
                f"horizon takes from 1 to {most:,} steps, the most that the memory plan allows: "
                "give memfit.load a longer horizon"
            )
        if isinstance(series, Mapping) and "target" in series:
            raise InputError("rows must be a list: for one series with its covariates, pass [row]")
        if isinstance(series, str | bytes | Mapping) or hasattr(series, "columns"):
            raise InputError(
                'rows must be a list of series: pass columns, as in [table["load"]], or use memfit.forecast'
            )
        levels = self.costs.model.traits.levels(options.quantiles)
        request = replace(self.costs.request, horizon=options.horizon, levels=levels, seed=options.seed)
        return self._results(series, request, counts)

    def _results(
        self, series: Iterable[Any], request: ForecastRequest, counts: dict[str, int]
    ) -> Iterator[dict[str, Doubles] | None]:
        """A round ends before its results are given, since the runner holds numpy's BLAS to one thread."""
        layout, names = self._runner.layout, value_columns(request)
        size = self.costs.waves_in_flight(layout) * self.costs.most_series(layout)
        numbered, left = enumerate(series, 1), length_hint(series)
        results: list[Any] = []

        def histories() -> Iterator[tuple[tuple[int, bool], Doubles | JointSeries]]:
            for number, one in islice(numbered, size):
                results.append(None)
                if one is not None:
                    row = read_row(one, f"the input, row {number}", self.costs, request.horizon)
                    counts["truncated"] += row.truncated
                    counts["gaps"] += row.gaps
                    yield (len(results) - 1, row.is_nested), row.series
                    if row.is_nested:  # a round has room for the results of `size` series, and of one group
                        return

        while True:
            count = left if 0 < left < size else size
            for (at, is_nested), result in self._runner.run(histories(), request, count):
                by_name = result.reshape(-1, len(names), request.horizon).transpose(1, 0, 2).copy()
                results[at] = dict(zip(names, by_name if is_nested else by_name[:, 0], strict=True))
            if not results:
                return
            left -= len(results)
            yield from results
            results.clear()

    def close(self) -> None:
        self._runner.close()
