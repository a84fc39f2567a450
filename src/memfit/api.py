"""The functions of the Python API. Each takes its command's arguments in order, and its flags as keywords."""

import os
from collections.abc import Sequence

from memfit.jobs.load import Predictor, run_load
from memfit.jobs.predict import run_predict
from memfit.memory.receipt import Receipt

_Path = str | os.PathLike[str]


def predict(
    model: _Path,
    inputs: object,
    output: _Path,
    *,
    task: str | None = None,
    budget: str | int | None = None,
    threads: int | None = None,
    device: str = "cpu",
    device_budget: str | int | None = None,
    dtype: str = "float32",
    revision: str | None = None,
    max_length: int | None = None,
    stride: int | None = None,
    top_k: int | None = None,
    prompt: str | None = None,
    prompt_name: str | None = None,
    dimensions: int | None = None,
    text_column: str | None = None,
    question_column: str | None = None,
    context_column: str | None = None,
    query_column: str | None = None,
    input_format: str | None = None,
    encoding: str | None = None,
    limit: int | None = None,
    shard: str | tuple[int, int] | None = None,
    max_row_bytes: str | int | None = None,
    skip_bad_rows: bool = False,
    keep_columns: str | Sequence[str] | None = None,
    output_column: str | None = None,
    raw_csv: bool = False,
    dry_run: bool = False,
    receipt: _Path | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> Receipt:
    """Write `model`'s result for every row of `inputs` to `output`, as `memfit predict` does.

    `inputs` is a path or a glob, a `datasets.Dataset`, a table with `__arrow_c_stream__` (pandas, polars,
    pyarrow), or a list of those. The budget covers what this call holds: not imports, and not the
    caller's own objects. Raises `DoesNotFit` before any work if it is too small, and `InputError` for a
    bad option, model or row.
    """
    return run_predict(locals(), whole_process=False)


def load(
    model: _Path,
    *,
    task: str | None = None,
    budget: str | int | None = None,
    threads: int | None = None,
    device: str = "cpu",
    device_budget: str | int | None = None,
    dtype: str = "float32",
    revision: str | None = None,
    max_length: int | None = None,
    stride: int | None = None,
    top_k: int | None = None,
    prompt: str | None = None,
    prompt_name: str | None = None,
    dimensions: int | None = None,
    text_column: str | None = None,
    question_column: str | None = None,
    context_column: str | None = None,
    query_column: str | None = None,
) -> Predictor:
    """Load `model` once, to call `predict(rows)` on many times, within `budget`.

    Raises `DoesNotFit` before loading anything if the budget is too small.
    """
    return run_load(locals())
