"""The flags that commands share, so that the same thing is spelled and explained the same way."""

from argparse import Action, ArgumentParser, Namespace
from typing import Any

DTYPE_HELP = "float32 (the default) or int8; on CUDA float32, bfloat16 or float16"


class _Names(Action):
    """Names with commas between them; giving the flag again adds to them."""

    def __call__(self, parser: ArgumentParser, into: Namespace, names: Any, flag: str | None = None) -> None:
        setattr(into, self.dest, f"{getattr(into, self.dest) or ''},{names}")


def add_model_and_inputs(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a Hugging Face name or a local folder, with safetensors weights"
    )
    add_inputs(parser)


def add_inputs(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "inputs",
        metavar="INPUT",
        nargs="+",
        help="files or globs: .txt, .csv, .tsv, .jsonl, .json, CoNLL (all also as .gz or .zst), .parquet, "
        ".arrow, a datasets folder; - for stdin",
    )
    add("--revision", metavar="NAME", help="a hub model's branch, tag or commit")


def add_resources(parser: ArgumentParser, devices: bool = True) -> None:
    add = parser.add_argument_group("memory and speed").add_argument
    add(
        "--budget",
        metavar="SIZE",
        help="peak memory of the whole command: 512MiB, 2GB, 40%% (default: MEMFIT_BUDGET, else 80%% of "
        "what is available)",
    )
    add("--threads", metavar="N", type=int, help="default: the cores that the CPU quota allows")
    if devices:
        add("--device", metavar="NAME", default="cpu", help="cpu (the default), cuda or cuda:N")
        add("--device-budget", metavar="SIZE", help="peak memory on the GPU (default: 80%% of what is free)")
    add("--dry-run", action="store_true", help="print the plan and what it would take; run nothing")
    add("--receipt", metavar="FILE", help="write planned and measured memory and the timings, as JSON")


def add_reading(
    parser: ArgumentParser,
    roles: tuple[str, ...] = ("text", "question", "context", "query"),
    largest: str = "4MiB",
    tagged: bool = False,
    shared: str = "rows",
    rejected: str = "in OUTPUT.rejected",
) -> None:
    add = parser.add_argument_group("input").add_argument
    for role, name in (("word", "tokens"), ("tag", "tags, ner_tags or labels")) if tagged else ():
        add(
            f"--{role}-column", metavar="NAME", help=f"default: {name}; in CoNLL a number from 1, or detected"
        )
    for role in roles:
        add(f"--{role}-column", metavar="NAME", help=f"default: {role}")
    add("--input-format", metavar="FORMAT", help="overrides what the file's name or content says")
    add("--encoding", metavar="NAME", help="of text that is not UTF-8, 16 or 32, as in windows-1252")
    add("--delimiter", metavar="CHAR", help="what separates a table's cells, or tab (default: detected)")
    add("--escape-char", metavar="CHAR", help="what escapes a quote in a cell (Spark's is \\), or none")
    add("--column-names", metavar="A,B", help="the columns of a table that has no header")
    add("--limit", metavar="N", type=int, help="read the first N rows and no more")
    add("--shard", metavar="I/N", help=f"take one of N disjoint shares of the {shared}; I counts from 0")
    add(
        "--max-row-bytes",
        metavar="SIZE",
        help=f"the largest row; the plan keeps room for it (default: {largest})",
    )
    add("--skip-bad-rows", action="store_true", help=f"list malformed rows {rejected}, and go on")


def add_writing(parser: ArgumentParser, formats: str, kept: str | None = "all; '': none") -> Any:
    """Returns the group, for a command's own flags."""
    group = parser.add_argument_group("output")
    add = group.add_argument
    add("-o", "--output", required=True, help=formats)
    if kept is not None:
        add("--keep-columns", metavar="A,B", action=_Names, help=f"input columns to copy (default: {kept})")
    add("--overwrite", action="store_true", help="replace an output that exists")
    add("--quiet", action="store_true", help="print nothing but errors")
    return group
