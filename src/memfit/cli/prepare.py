"""`memfit prepare`."""

from argparse import ArgumentParser
from typing import Any

from memfit.cli import flags
from memfit.memory.allocator import settle_process

SUMMARY = "tokenize some files into training rows that datasets and memfit.Loader read"
USAGE = "TOKENIZER INPUT... -o FOLDER [flags]"
EXAMPLES = """examples:
  memfit prepare google-bert/bert-base-uncased 'corpus/*.txt' -o blocks --task pack --budget 256MiB
  memfit prepare FacebookAI/roberta-base train-v2.0.json -o squad --task qa --max-length 384 --stride 128

If the job is stopped, the same command resumes it."""


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("tokenizer", metavar="TOKENIZER", help="a Hugging Face name or a local folder")
    flags.add_inputs(parser)
    flags.add_resources(parser, devices=False)

    add = parser.add_argument_group("task").add_argument
    add("--task", metavar="NAME", default="text", help="text (the default), pack, pretrain, qa or ner")
    add("--max-length", metavar="N", type=int, help="tokens in a row (default: the model's)")
    add("--stride", metavar="N", type=int, help="the overlap of windows (default: qa a quarter, ner 0)")
    add("--seed", metavar="N", type=int, help="pretrain: decides the pairs and the masks (default: 0)")
    add("--labels", metavar="A,B", help="ner: the tags, in the order of their ids (default: found)")

    flags.add_reading(parser, ("text", "question", "context"), "4MiB; for qa 32MiB", tagged=True)
    flags.add_writing(parser, "the folder to write", kept="none")


def run(given: dict[str, Any]) -> None:
    settle_process(many_arrays=True)
    # Imported here, so that --help is quick and the process is settled before numpy loads.
    from memfit.prepare.job import run_prepare

    run_prepare(given, whole_process=True)
