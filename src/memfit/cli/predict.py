"""`memfit predict`."""

from typing import Annotated

import typer

from memfit.cli import flags
from memfit.cli.flags import OUTPUT, flag

EXAMPLES = """Examples:

memfit predict dslim/bert-base-NER news.csv -o entities.jsonl --budget 256MiB

memfit predict sentence-transformers/all-MiniLM-L6-v2 'docs/*.parquet' -o vectors.npy

Exit status: 0 done, 2 bad usage or input, 3 does not fit, 1 anything else."""

_TASK = "Task"


def predict(
    model: flags.Model,
    inputs: flags.Inputs,
    output: Annotated[
        str,
        typer.Option(
            "--output",
            "-o",
            metavar="OUTPUT",
            help="A .jsonl, .parquet or .csv file; .npy for embeddings; FOLDER/ for Parquet parts; "
            "- for stdout.",
        ),
    ],
    budget: flags.Budget = None,
    threads: flags.Threads = None,
    device: flags.Device = "cpu",
    device_budget: flags.DeviceBudget = None,
    dry_run: flags.DryRun = False,
    receipt: flags.ReceiptFile = None,
    task: Annotated[
        str | None, flag(_TASK, "embed, classify, ner, qa or rerank. Default: what the model is.", "NAME")
    ] = None,
    revision: Annotated[str | None, flag(_TASK, "A hub model's branch, tag or commit.", "NAME")] = None,
    dtype: Annotated[str, flag(_TASK, "Only float32 is available.", "NAME", "--dtype")] = "float32",
    max_length: Annotated[
        int | None, flag(_TASK, "Tokens in a text, or in a window for ner and qa. Default: the model's.", "N")
    ] = None,
    stride: Annotated[
        int | None, flag(_TASK, "For ner and qa: tokens by which windows overlap. Default: a quarter.", "N")
    ] = None,
    top_k: Annotated[
        int | None, flag(_TASK, "For classify: how many labels to give. Default: 1.", "N")
    ] = None,
    prompt: Annotated[str | None, flag(_TASK, "For embed: text to put before each text.", "TEXT")] = None,
    prompt_name: Annotated[
        str | None, flag(_TASK, "For embed: one of the model's own prompts.", "NAME")
    ] = None,
    dimensions: Annotated[int | None, flag(_TASK, "For embed: keep the first N dimensions.", "N")] = None,
    input_format: flags.InputFormat = None,
    encoding: flags.Encoding = None,
    text_column: flags.TextColumn = None,
    question_column: flags.QuestionColumn = None,
    context_column: flags.ContextColumn = None,
    query_column: flags.QueryColumn = None,
    limit: flags.Limit = None,
    shard: flags.Shard = None,
    max_row_bytes: flags.MaxRowBytes = None,
    skip_bad_rows: flags.SkipBadRows = False,
    keep_columns: flags.KeepColumns = None,
    output_column: Annotated[str | None, flag(OUTPUT, "The name of the added column.", "NAME")] = None,
    raw_csv: Annotated[
        bool,
        flag(OUTPUT, "In .csv, leave cells that a spreadsheet would run as formulas.", None, "--raw-csv"),
    ] = False,
    overwrite: flags.Overwrite = False,
    quiet: flags.Quiet = False,
) -> None:
    """Run a model over every row of some files, inside a memory budget.

    If the job is stopped, the same command resumes it.
    """
    given = locals() | {"keep_columns": ",".join(keep_columns) if keep_columns else None}
    # Imported here, so that --help is quick and the process is settled before numpy loads.
    from memfit.jobs.dry_run import describe_dry_run
    from memfit.jobs.predict import run_predict

    result = run_predict(given, whole_process=True)
    if dry_run:
        print(describe_dry_run(result))
