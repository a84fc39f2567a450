"""A forecast as rows of an output: one for each series and step."""

from typing import Any

from memfit.forecast.models.forecaster import Doubles
from memfit.forecast.request import ForecastRequest
from memfit.forecast.series.future import Future, column_type
from memfit.forecast.series.gather import Findings
from memfit.tables.kinds import FLOAT, INT64, STRING
from memfit.tables.output import Output
from memfit.tables.rows import ResultColumn, Row


def value_columns(request: ForecastRequest) -> list[str]:
    return ["forecast", *(f"q{level}" for level in request.levels)]


def last_column(request: ForecastRequest) -> ResultColumn:
    """A writer takes a row's cells and then its result, which here is simply the last of them."""
    return ResultColumn(value_columns(request)[-1], "number")


class RowWriter:
    def __init__(self, output: Output, findings: Findings, request: ForecastRequest) -> None:
        self._output, self._findings = output, findings
        self.columns = {
            "series": INT64 if findings.has_whole_names else STRING,
            "step": INT64,
            "time": column_type(findings.axis, output.is_parquet),
            **dict.fromkeys(value_columns(request)[:-1], FLOAT),
        }

    def write(self, name: str, future: Future | None, result: Doubles) -> None:
        series = int(name) if self._findings.has_whole_names else name
        times: list[Any] = [None] * result.shape[1]
        if future:
            times = future.typed if self._output.is_parquet else future.spelled
        row, columns, write = (
            Row("the forecast", 0, "row", {}, {}, 0),
            list(self.columns),
            self._output.write,
        )
        for step, (time, values) in enumerate(zip(times, result.T.tolist(), strict=True), 1):
            row.cells = dict(zip(columns, (series, step, time, *values), strict=False))
            write(row, values[-1])
