"""`memfit.forecast`."""

from collections.abc import Sequence
from typing import Any

from memfit.api.outputs import Given, receipt_or_table
from memfit.api.paths import AnyPath
from memfit.forecast.options import ForecastOptions
from memfit.memory.receipt import Receipt


def forecast(
    model: AnyPath,
    inputs: object,
    output: AnyPath | None = None,
    *,
    horizon: int,
    context: int | None = None,
    quantiles: str | Sequence[float] | None = None,
    samples: int | None = None,
    seed: int = 0,
    covariates: str | Sequence[str] | None = None,
    categorical: str | Sequence[str] | None = None,
    known_ahead: str | Sequence[str] | None = None,
    joint: bool = False,
    backtest: int | None = None,
    season: int | None = None,
    time_column: str | Sequence[str] | None = None,
    time_format: str | None = None,
    id_column: str | None = None,
    value_column: str | Sequence[str] | None = None,
    decimal: str | None = None,
    plot: AnyPath | None = None,
    budget: str | int | None = None,
    threads: int | None = None,
    device: str = "cpu",
    device_budget: str | int | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    input_format: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    escape_char: str | None = None,
    column_names: str | Sequence[str] | None = None,
    limit: int | None = None,
    shard: str | tuple[int, int] | None = None,
    max_row_bytes: str | int | None = None,
    skip_bad_rows: bool = False,
    raw_csv: bool = False,
    dry_run: bool = False,
    receipt: AnyPath | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> Any:
    """Write the next `horizon` steps of every series in `inputs` to `output`, as `memfit forecast` does.

    `inputs` is as for `predict`: a wide table, or with `id_column` a long one. So is what it returns: a
    `Receipt`, or with no `output` a `pyarrow.Table`. With `backtest`, the receipt has `scores`.
    """
    return receipt_or_table(locals(), _run)


def _run(given: Given) -> Receipt:
    options = ForecastOptions.parse(given)
    from memfit.forecast.job import run_forecast

    return run_forecast(options, whole_process=False)
