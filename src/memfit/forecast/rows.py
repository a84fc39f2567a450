"""A forecast as rows of an output: one for each series and step, and in a backtest for each cutoff."""

import math
from typing import Any

from memfit.forecast.models.forecaster import Doubles
from memfit.forecast.request import ForecastRequest
from memfit.forecast.series.future import Future, column_type
from memfit.forecast.series.gather import Findings
from memfit.forecast.series.histories import Outcome
from memfit.tables.kinds import FLOAT, INT64, STRING
from memfit.tables.output import Output
from memfit.tables.rows import ResultColumn, Row


def value_columns(request: ForecastRequest) -> list[str]:
    return ["forecast", *(f"q{level}" for level in request.levels)]


def last_column(request: ForecastRequest) -> ResultColumn:
    """A writer takes a row's cells and then its result, which here is simply the last of them."""
    return ResultColumn(value_columns(request)[-1], "number")


class RowWriter:
    def __init__(
        self, output: Output, findings: Findings, request: ForecastRequest, is_backtest: bool
    ) -> None:
        self._output, self._findings = output, findings
        time = column_type(findings.axis, output.is_parquet)
        self.columns = {
            "series": INT64 if findings.has_whole_names else STRING,
            **({"cutoff": time} if is_backtest else {}),
            "step": INT64,
            "time": time,
            **({"actual": FLOAT} if is_backtest else {}),
            **dict.fromkeys(value_columns(request)[:-1], FLOAT),
        }

    def write(self, name: str, future: Future | None, outcome: Outcome | None, result: Doubles) -> None:
        series = int(name) if self._findings.has_whole_names else name
        horizon = result.shape[1]
        leading: list[Any] = [
            [series] * horizon,
            range(1, horizon + 1),
            self._times(future) if future else [None] * horizon,
        ]
        if outcome:
            cutoff = outcome.cutoff
            leading.insert(1, ([cutoff] if isinstance(cutoff, int) else self._times(cutoff)) * horizon)
            leading.append([None if math.isnan(value) else value for value in outcome.actual.tolist()])
        row, columns, write = (
            Row("the forecast", 0, "row", {}, {}, 0),
            list(self.columns),
            self._output.write,
        )
        for cells in zip(*leading, *result.tolist(), strict=True):
            row.cells = dict(zip(columns, cells, strict=False))
            write(row, cells[-1])

    def _times(self, future: Future) -> list[Any]:
        return future.typed if self._output.is_parquet else future.spelled
