"""`memfit evaluate`."""

import json
import sys
from argparse import ArgumentParser
from typing import Any

from memfit.cli import flags
from memfit.memory.allocator import settle_process

SUMMARY = "score a tagger of named entities on tagged sentences"
USAGE = "MODEL INPUT... [flags]"
EXAMPLES = """examples:
  memfit evaluate tagger test.conll --budget 256MiB
  memfit evaluate dslim/bert-base-NER test.jsonl --format json

MODEL is a folder from `memfit train`, or any Hugging Face tagger."""


def add_flags(parser: ArgumentParser) -> None:
    flags.add_model_and_inputs(parser)
    flags.add_resources(parser)
    add = parser.add_argument_group("model").add_argument
    add("--dtype", metavar="NAME", default="float32", help=flags.DTYPE_HELP)
    add("--max-length", metavar="N", type=int, help="tokens in a window (default: the model's)")
    add("--stride", metavar="N", type=int, help="the overlap of windows (default: a quarter)")
    flags.add_reading(parser, roles=(), tagged=True, rejected="on stderr")
    add = parser.add_argument_group("output").add_argument
    add("--format", choices=("table", "json"), default="table", help="table: in percent; json: from 0 to 1")
    add("--quiet", action="store_true", help="print nothing but the scores and errors")


def run(given: dict[str, Any]) -> None:
    settle_process()
    from memfit.train.evaluate import run_evaluate
    from memfit.train.scores import describe_scores

    scores, _ = run_evaluate(given, whole_process=True)
    if given["dry_run"]:
        return
    if given["format"] == "json":
        print(json.dumps(scores, indent=2))
    else:
        table, encoding = "\n".join(describe_scores(scores)), sys.stdout.encoding
        print(table.encode(encoding, "backslashreplace").decode(encoding))  # a label may be in any script
