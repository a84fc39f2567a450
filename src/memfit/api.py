"""The functions of the Python API. Each takes its command's arguments in order, and its flags as keywords.

The signatures are written out for editors to show. A test holds them to the options' fields.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from memfit.estimate.job import run_estimate
from memfit.estimate.options import EstimateOptions
from memfit.estimate.result import Estimate
from memfit.forecast.options import ForecastOptions
from memfit.memory.receipt import Receipt
from memfit.predict.job import run_predict
from memfit.predict.options import LoadOptions, PredictOptions
from memfit.predict.predictor import Predictor, run_load
from memfit.prepare.options import PrepareOptions
from memfit.serve.options import ServeOptions
from memfit.train.evaluate import run_evaluate
from memfit.train.job import run_train
from memfit.train.options import EvaluateOptions, TrainOptions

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
    return run_predict(PredictOptions.parse(locals()), whole_process=False)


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
) -> Predictor:
    """Load `model` once, to call `predict(rows)` on many times, within `budget`.

    Raises `DoesNotFit` before loading anything if the budget is too small.
    """
    return run_load(LoadOptions.parse(locals()))


def forecast(
    model: _Path,
    inputs: object,
    output: _Path,
    *,
    horizon: int,
    context: int | None = None,
    quantiles: str | Sequence[float] | None = None,
    samples: int | None = None,
    seed: int = 0,
    time_column: str | None = None,
    time_format: str | None = None,
    id_column: str | None = None,
    value_column: str | Sequence[str] | None = None,
    decimal: str | None = None,
    plot: _Path | None = None,
    budget: str | int | None = None,
    threads: int | None = None,
    device: str = "cpu",
    device_budget: str | int | None = None,
    revision: str | None = None,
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
    receipt: _Path | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> Receipt:
    """Write the next `horizon` steps of every series in `inputs` to `output`, as `memfit forecast` does.

    `inputs` is as for `predict`: a wide table, or with `id_column` a long one.
    """
    options = ForecastOptions.parse(locals())
    from memfit.forecast.job import run_forecast

    return run_forecast(options, whole_process=False)


def prepare(
    tokenizer: _Path,
    inputs: object,
    output: _Path,
    *,
    task: str = "text",
    budget: str | int | None = None,
    threads: int | None = None,
    revision: str | None = None,
    max_length: int | None = None,
    stride: int | None = None,
    seed: int | None = None,
    labels: str | Sequence[str] | None = None,
    text_column: str | None = None,
    question_column: str | None = None,
    context_column: str | None = None,
    word_column: str | None = None,
    tag_column: str | None = None,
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
    dry_run: bool = False,
    receipt: _Path | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> Receipt:
    """Tokenize `inputs` into the folder `output`, as `memfit prepare` does.

    `memfit.Loader` and `datasets.load_from_disk` read the folder. Inputs, budget and errors are as in
    `predict`.
    """
    options = PrepareOptions.parse(locals())
    from memfit.prepare.job import run_prepare  # it imports pyarrow, which `predict` may do without

    return run_prepare(options, whole_process=False)


def estimate(
    model: _Path,
    *,
    task: str | None = None,
    mode: str = "inference",
    batch_size: int = 1,
    length: int | None = None,
    dtype: str = "float32",
    optimizer: str = "adamw",
    checkpointing: bool = False,
    autocast: str | None = None,
    lora_rank: int | None = None,
    new_tokens: int | None = None,
    allocations: int = 1,
    malloc: str = "default",
    device: str = "cpu",
    revision: str | None = None,
    budget: str | int | None = None,
    device_budget: str | int | None = None,
    verify: bool = False,
    plot: _Path | None = None,
) -> Estimate:
    """The peak memory of an ordinary `transformers` job on `model`, from its config alone.

    The budgets are that job's. One that is too small raises nothing: `fits` is False, and `suggestions`
    says what would help. The work is done in a child process, so the caller never imports torch.
    """
    return run_estimate(EstimateOptions.parse(locals()))


def train(
    model: _Path,
    inputs: object,
    output: _Path,
    *,
    method: str = "frozen",
    validation: object = None,
    validation_split: float | None = None,
    test: object = None,
    epochs: int | None = None,
    patience: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    decay: float | None = None,
    dropout: float | None = None,
    seed: int = 0,
    cache_dir: _Path | None = None,
    workers: int | None = None,
    budget: str | int | None = None,
    threads: int | None = None,
    device: str = "cpu",
    device_budget: str | int | None = None,
    revision: str | None = None,
    max_length: int | None = None,
    text_column: str | None = None,
    word_column: str | int | None = None,
    tag_column: str | int | None = None,
    offsets: str | None = None,
    input_format: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    escape_char: str | None = None,
    column_names: str | Sequence[str] | None = None,
    limit: int | None = None,
    shard: str | tuple[int, int] | None = None,
    max_row_bytes: str | int | None = None,
    skip_bad_rows: bool = False,
    dry_run: bool = False,
    receipt: _Path | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> Receipt:
    """Train a tagger of named entities into the folder `output`, as `memfit train` does.

    `inputs`, `validation` and `test` are what `predict` takes, with words and tags, or texts and spans. The
    receipt's plan has `validation_f1` and `test_f1`; the folder has the scores of every label.
    """
    return run_train(TrainOptions.parse(locals()), whole_process=False)


def evaluate(
    model: _Path,
    inputs: object,
    *,
    task: str | None = None,
    budget: str | int | None = None,
    threads: int | None = None,
    device: str = "cpu",
    device_budget: str | int | None = None,
    revision: str | None = None,
    max_length: int | None = None,
    stride: int | None = None,
    dtype: str = "float32",
    text_column: str | None = None,
    query_column: str | None = None,
    label_column: str | None = None,
    labels: str | Sequence[str] | None = None,
    question_column: str | None = None,
    context_column: str | None = None,
    allow_no_answer: bool | None = None,
    word_column: str | int | None = None,
    tag_column: str | int | None = None,
    offsets: str | None = None,
    input_format: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    escape_char: str | None = None,
    column_names: str | Sequence[str] | None = None,
    limit: int | None = None,
    shard: str | tuple[int, int] | None = None,
    max_row_bytes: str | int | None = None,
    skip_bad_rows: bool = False,
    dry_run: bool = False,
    receipt: _Path | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """A tagger's or a classifier's `f1` and `per_label`, or a QA model's `f1` and `exact_match`; 0 to 1."""
    return run_evaluate(EvaluateOptions.parse(locals()), whole_process=False)


def serve(
    models: _Path | Sequence[_Path] | Mapping[str, _Path] = (),
    *,
    config: _Path | None = None,
    budget: str | int | None = None,
    threads: int | None = None,
    device: str | None = None,
    device_budget: str | int | None = None,
    revision: str | None = None,
    host: str | None = None,
    port: int | None = None,
    api_key: str | None = None,
    max_workers: int | None = None,
    batch_wait_ms: float | None = None,
    preload: bool = False,
    dry_run: bool = False,
    receipt: _Path | None = None,
    quiet: bool = False,
) -> Receipt:
    """Serve `models` over HTTP, as `memfit serve` does, until SIGTERM or Ctrl-C.

    A model is `"MODEL"` or `"NAME=MODEL"`; a mapping gives names too. The models run in processes of their
    own, which the budget covers whole. A keyword that is left out comes from `config`.
    """
    options = ServeOptions.parse(locals())
    from memfit.serve.job import run_serve

    return run_serve(options, whole_process=False)
