"""`memfit predict`."""

from argparse import ArgumentParser, BooleanOptionalAction
from typing import Any

from memfit.cli import flags
from memfit.memory.allocator import settle_process

SUMMARY = "run a model over every row of some files, inside a memory budget"
USAGE = "MODEL INPUT... -o OUTPUT [flags]"
EXAMPLES = """examples:
  memfit predict dslim/bert-base-NER news.csv -o entities.jsonl --budget 256MiB
  memfit predict sentence-transformers/all-MiniLM-L6-v2 'docs/*.parquet' -o vectors.npy

If the job is stopped, the same command resumes it."""


def add_flags(parser: ArgumentParser) -> None:
    flags.add_model_and_inputs(parser)
    flags.add_resources(parser)

    add = parser.add_argument_group("task").add_argument
    tasks = "embed, classify, ner, qa, rerank, fill-mask or zero-shot"
    add("--task", metavar="NAME", help=f"{tasks} (default: what the model is)")
    add("--dtype", metavar="NAME", default="float32", help=flags.DTYPE_HELP)
    add("--max-length", metavar="N", type=int, help="tokens in a text or a window (default: the model's)")
    add("--stride", metavar="N", type=int, help="ner, qa: the overlap of windows (default: a quarter)")
    add(
        "--top-k", metavar="N", type=int, help="classify, zero-shot: labels to give (1); fill-mask: fills (5)"
    )
    add("--labels", metavar="A,B", help="zero-shot: the labels to choose among")
    add("--template", metavar="TEXT", help="zero-shot: the hypothesis (default: 'This example is {}.')")
    add("--prompt", metavar="TEXT", help="embed: text to put before each text")
    add("--prompt-name", metavar="NAME", help="embed: one of the model's own prompts")
    add("--dimensions", metavar="N", type=int, help="embed: keep the first N dimensions")
    add("--pooling", metavar="NAME", help="embed: mean, cls, last or max (default: the model's own)")
    add(
        "--word-column",
        metavar="NAME",
        help="ner: the column of words; in CoNLL a number from 1, or a heading",
    )
    add("--raw-scores", action="store_true", help="classify, rerank: give logits")
    add(
        "--allow-no-answer",
        action=BooleanOptionalAction,
        help="qa: give null if no span beats the empty one (the default if the model's files say so)",
    )

    flags.add_reading(parser)
    formats = ".jsonl, .parquet or .csv; .npy for embeddings; FOLDER/ for Parquet parts; - for stdout"
    add = flags.add_writing(parser, formats).add_argument
    add("--output-column", metavar="NAME", help="the name of the added column")
    add("--raw-csv", action="store_true", help="leave cells that a spreadsheet would run as formulas")


def run(given: dict[str, Any]) -> None:
    settle_process()
    # Imported here, so that --help is quick and the process is settled before numpy loads.
    from memfit.predict.job import run_predict

    run_predict(given, whole_process=True)
