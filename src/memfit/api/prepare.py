"""`memfit.prepare`."""

from collections.abc import Sequence

from memfit.api.outputs import with_output
from memfit.api.paths import AnyPath
from memfit.memory.receipt import Receipt
from memfit.prepare.options import PrepareOptions


def prepare(
    tokenizer: AnyPath,
    inputs: object,
    output: AnyPath | None = None,
    *,
    task: str = "text",
    budget: str | int | None = None,
    threads: int | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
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
    receipt: AnyPath | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> Receipt:
    """Tokenize `inputs` into the folder `output`, as `memfit prepare` does.

    `memfit.Loader` and `datasets.load_from_disk` read the folder. Inputs, budget and errors are as in
    `predict`. A dry run needs no `output`.
    """
    with with_output(locals()) as given:
        options = PrepareOptions.parse(given)
        from memfit.prepare.job import run_prepare  # it imports pyarrow, which `predict` may do without

        return run_prepare(options, whole_process=False)
