"""`memfit serve`."""

from argparse import ArgumentParser
from typing import Any

from memfit.cli import flags
from memfit.memory.allocator import settle_process

SUMMARY = "serve models over HTTP, with pools of workers sized by one memory budget"
USAGE = "[NAME=]MODEL... [flags]"
EXAMPLES = """examples:
  memfit serve sentence-transformers/all-MiniLM-L6-v2 --budget 400MiB
  memfit serve embed=intfloat/e5-small-v2 ner=dslim/bert-base-NER --budget 640MiB --preload
  memfit serve --config models.toml

A flag overrides the same setting in --config. SIGTERM finishes the accepted requests, and then stops."""


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("models", metavar="MODEL", nargs="*", help="a Hugging Face name or a local folder; NAME= renames it")
    add(
        "--config",
        metavar="FILE",
        help="TOML: any flag, the limits, and a [models.NAME] table for each model",
    )
    add("--revision", metavar="NAME", help="a hub model's branch, tag or commit")
    add("--quiet", action="store_true", help="print nothing but errors")
    flags.add_resources(parser)
    parser.set_defaults(device=None)  # so that --config can give it

    add = parser.add_argument_group("server").add_argument
    add("--host", metavar="ADDRESS", help="default: 127.0.0.1, which only this machine can reach")
    add("--port", metavar="N", type=int, help="default: 8080; 0 takes a free one")
    add("--api-key", metavar="KEY", help="guards every route but /health (default: MEMFIT_API_KEY, API_KEY)")
    add("--max-workers", metavar="N", type=int, help="for each model (default: what memory and cores allow)")
    add(
        "--batch-wait-ms", metavar="MS", type=float, help="how long a free worker waits for more (default: 0)"
    )
    add("--preload", action="store_true", help="start each model now, not on its first request")


def run(given: dict[str, Any]) -> None:
    settle_process()
    from memfit.serve.job import run_serve

    run_serve(given, whole_process=True)
