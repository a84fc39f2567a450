"""`memfit.predict` and `memfit.load`."""

from collections.abc import Mapping, Sequence
from typing import Any

from memfit.api.outputs import receipt_or_table
from memfit.api.paths import AnyPath
from memfit.predict.job import run_predict
from memfit.predict.options import LoadOptions, PredictOptions
from memfit.predict.predictor import Predictor, run_load


def predict(
    model: AnyPath,
    inputs: object,
    output: AnyPath | None = None,
    *,
    task: str | None = None,
    budget: str | int | None = None,
    threads: int | None = None,
    device: str = "cpu",
    device_budget: str | int | None = None,
    dtype: str = "float32",
    revision: str | None = None,
    subfolder: str | None = None,
    max_length: int | None = None,
    stride: int | None = None,
    top_k: int | None = None,
    prompt: str | None = None,
    prompt_name: str | None = None,
    dimensions: int | None = None,
    pooling: str | None = None,
    raw_scores: bool = False,
    allow_no_answer: bool | None = None,
    labels: str | Sequence[str] | None = None,
    template: str | None = None,
    text_column: str | None = None,
    question_column: str | None = None,
    context_column: str | None = None,
    query_column: str | None = None,
    word_column: str | int | None = None,
    input_format: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    escape_char: str | None = None,
    column_names: str | Sequence[str] | None = None,
    limit: int | None = None,
    shard: str | tuple[int, int] | None = None,
    max_row_bytes: str | int | None = None,
    skip_bad_rows: bool = False,
    keep_columns: str | Sequence[str] | None = None,
    output_column: str | None = None,
    chunk: int | None = None,
    source_columns: bool = False,
    reuse: AnyPath | None = None,
    raw_csv: bool = False,
    dry_run: bool = False,
    receipt: AnyPath | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> Any:
    """Write `model`'s result for every row of `inputs` to `output`, as `memfit predict` does.

    It returns a `Receipt`. With no `output` it returns the rows as a `pyarrow.Table`, unless it is a dry run.

    `inputs` is a path or a glob, a `datasets.Dataset`, a table with `__arrow_c_stream__` (pandas, polars,
    pyarrow), or a list of those. The budget covers what this call holds: not imports, the caller's own
    objects or the table that is returned. Raises `DoesNotFit` before any work if it is too small, and
    `InputError` for a bad option, model or row.
    """
    return receipt_or_table(
        locals(), lambda given: run_predict(PredictOptions.parse(given), whole_process=False)
    )


def load(
    model: AnyPath,
    *,
    task: str | None = None,
    budget: str | int | None = None,
    threads: int | None = None,
    device: str = "cpu",
    device_budget: str | int | None = None,
    dtype: str = "float32",
    revision: str | None = None,
    subfolder: str | None = None,
    max_length: int | None = None,
    stride: int | None = None,
    top_k: int | None = None,
    prompt: str | None = None,
    prompt_name: str | None = None,
    dimensions: int | None = None,
    pooling: str | None = None,
    raw_scores: bool = False,
    allow_no_answer: bool | None = None,
    labels: str | Sequence[str] | None = None,
    template: str | None = None,
    text_column: str | None = None,
    question_column: str | None = None,
    context_column: str | None = None,
    query_column: str | None = None,
    word_column: str | None = None,
    prompts: Mapping[str, str] | None = None,
    horizon: int | None = None,
    context: int | None = None,
    quantiles: str | Sequence[float] | None = None,
    samples: int | None = None,
    seed: int | None = None,
    max_covariates: int | None = None,
) -> Predictor:
    """Load `model` once, to call `predict`, `encode` or `rank` on many times, within `budget`.

    `prompts` adds to an embedder's own, such as "query" and "document". From `horizon` on, the keywords are a
    forecaster's, as in `memfit.forecast`; no call can ask for a longer horizon (by default, 1,024 steps),
    and no row for Chronos-2 can bring more than `max_covariates` series beside its target (by default 8,
    or as many as the budget has room for).
    Raises `DoesNotFit` before loading anything if the budget is too small.
    """
    options = LoadOptions.parse(locals())
    return run_load(
        options,
        prompts,
        horizon=horizon,
        context=context,
        quantiles=quantiles,
        samples=samples,
        seed=seed,
        max_covariates=max_covariates,
    )
