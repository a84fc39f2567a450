"""`memfit train`."""

from argparse import ArgumentParser
from typing import Any

from memfit.cli import flags
from memfit.memory.allocator import settle_process

SUMMARY = "train a tagger of named entities, in memory that does not grow with the data"
USAGE = "MODEL INPUT... -o FOLDER [flags]"
EXAMPLES = """examples:
  memfit train google-bert/bert-base-cased train.conll -o tagger --validation dev.conll --budget 512MiB
  memfit train glove.6B.100d.txt train.conll -o tagger --validation-split 0.2 --patience 3
  memfit train FacebookAI/roberta-base train.jsonl -o tagger --method finetune --dry-run
  memfit train google-bert/bert-base-cased train.conll -o tagger --workers 4 --budget 2GiB

MODEL may also be a GloVe or word2vec text file. INPUT is CoNLL, or a table with tokens and tags.
If the job is stopped, the same command resumes it."""


def add_flags(parser: ArgumentParser) -> None:
    flags.add_model_and_inputs(parser)
    flags.add_resources(parser)

    add = parser.add_argument_group("training (two defaults are for frozen and for finetune)").add_argument
    add(
        "--method",
        metavar="NAME",
        default="frozen",
        help="frozen (the default): a BiLSTM and a CRF over MODEL's vectors; finetune: the whole encoder",
    )
    add(
        "--validation",
        metavar="FILE",
        action="append",
        help="score this after each epoch, and keep the best model (may be repeated)",
    )
    add("--validation-split", metavar="SHARE", type=float, help="or hold out this share of INPUT, as in 0.2")
    add(
        "--test",
        metavar="FILE",
        action="append",
        help="score the model that is kept on this (may be repeated)",
    )
    add("--epochs", metavar="N", type=int, help="default: 10 and 3")
    add("--patience", metavar="N", type=int, help="stop after N epochs with no better validation F1")
    add("--batch-size", metavar="N", type=int, help="sentences for each update (default: 16 and 32)")
    add("--learning-rate", metavar="RATE", type=float, help="default: 0.002 and 0.00005")
    add(
        "--decay",
        metavar="D",
        type=float,
        help="divide the rate by 1 + D * epochs done (default: 0.05 and 0)",
    )
    add("--dropout", metavar="SHARE", type=float, help="default: 0.5, and the model's own")
    add("--seed", metavar="N", type=int, default=0, help="default: 0")
    add(
        "--max-length",
        metavar="N",
        type=int,
        help="tokens in a window; longer sentences take several (default: the model's)",
    )
    add(
        "--cache-dir",
        metavar="FOLDER",
        help="for word vectors, which later runs reuse (default: ~/.cache/memfit)",
    )

    add(
        "--workers",
        metavar="N",
        type=int,
        help="train in N processes, which share --budget and --threads (for several hosts, use torchrun)",
    )

    flags.add_reading(parser, roles=(), tagged=True)
    add = parser.add_argument_group("output").add_argument
    add("-o", "--output", metavar="FOLDER", required=True, help="a MODEL for predict, evaluate and serve")
    add("--overwrite", action="store_true", help="replace a model that memfit trained before")
    add("--quiet", action="store_true", help="print nothing but errors")


def run(given: dict[str, Any]) -> None:
    settle_process()
    from memfit.train.job import run_train
    from memfit.train.report import describe_dry_run

    receipt = run_train(given, whole_process=True)
    if given["dry_run"] and not receipt.plan.get("rank"):
        print(describe_dry_run(receipt))
