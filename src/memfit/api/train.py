"""`memfit.train` and `memfit.evaluate`."""

from collections.abc import Sequence
from typing import Any

from memfit.api.outputs import with_output
from memfit.api.paths import AnyPath
from memfit.memory.receipt import Receipt
from memfit.train.evaluate import run_evaluate
from memfit.train.job import run_train
from memfit.train.options import EvaluateOptions, TrainOptions


def train(
    model: AnyPath,
    inputs: object,
    output: AnyPath | None = None,
    *,
    task: str | None = None,
    method: str | None = None,
    lora_rank: int | None = None,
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
    cache_dir: AnyPath | None = None,
    workers: int | None = None,
    budget: str | int | None = None,
    threads: int | None = None,
    device: str = "cpu",
    device_budget: str | int | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    max_length: int | None = None,
    stride: int | None = None,
    text_column: str | None = None,
    query_column: str | None = None,
    label_column: str | None = None,
    label_separator: str | None = None,
    labels: str | Sequence[str] | None = None,
    question_column: str | None = None,
    context_column: str | None = None,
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
    receipt: AnyPath | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> Receipt:
    """Train a tagger, a classifier or a model that answers questions into `output`, as `memfit train` does.

    `inputs`, `validation` and `test` are what `predict` takes, with the right tags, spans, labels or answers.
    The receipt's plan has `validation_f1` and `test_f1`; the folder has the scores of every label.
    """
    with with_output(locals()) as given:
        return run_train(TrainOptions.parse(given), whole_process=False)


def evaluate(
    model: AnyPath,
    inputs: object,
    *,
    task: str | None = None,
    budget: str | int | None = None,
    threads: int | None = None,
    device: str = "cpu",
    device_budget: str | int | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    max_length: int | None = None,
    stride: int | None = None,
    dtype: str = "float32",
    text_column: str | None = None,
    query_column: str | None = None,
    label_column: str | None = None,
    label_separator: str | None = None,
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
    receipt: AnyPath | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """A tagger's or a classifier's `f1` and `per_label`, or a QA model's `f1` and `exact_match`; 0 to 1."""
    return run_evaluate(EvaluateOptions.parse(locals()), whole_process=False)
