"""The flags that commands share, so that the same thing is spelled and explained the same way."""

from typing import Annotated, Any

import typer


def flag(panel: str, help: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=panel, show_default=False)


_RESOURCES, _INPUT, OUTPUT = "Memory and speed", "Input", "Output"

Model = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="A Hugging Face name or a local folder, with safetensors weights."),
]
Inputs = Annotated[
    list[str],
    typer.Argument(
        metavar="INPUT...",
        help="Files or globs: .txt, .csv, .tsv, .jsonl, .json, CoNLL (all also as .gz or .zst), .parquet, "
        ".arrow, a datasets folder; - for stdin.",
    ),
]

Budget = Annotated[
    str | None,
    flag(
        _RESOURCES,
        "Peak memory of the whole command: 512MiB, 2GB, 40%. Default: MEMFIT_BUDGET, else 80% of what "
        "is available.",
        "SIZE",
    ),
]
Threads = Annotated[int | None, flag(_RESOURCES, "Default: the cores that the CPU quota allows.", "N")]
Device = Annotated[str, flag(_RESOURCES, "Only cpu is available.", "NAME", "--device")]
DeviceBudget = Annotated[str | None, typer.Option(hidden=True)]
DryRun = Annotated[
    bool,
    flag(
        _RESOURCES, "Print the plan, the disk and the time that it needs; write no output.", None, "--dry-run"
    ),
]
ReceiptFile = Annotated[
    str | None,
    flag(_RESOURCES, "Write planned and measured memory, and where the time went, as JSON.", "FILE"),
]

InputFormat = Annotated[str | None, flag(_INPUT, "Overrides what the file's name or content says.", "FORMAT")]
Encoding = Annotated[str | None, flag(_INPUT, "Overrides the detected one, as in cp1251.", "NAME")]
TextColumn = Annotated[str | None, flag(_INPUT, "Default: text.", "NAME")]
QuestionColumn = Annotated[str | None, flag(_INPUT, "For qa. Default: question.", "NAME")]
ContextColumn = Annotated[str | None, flag(_INPUT, "For qa. Default: context.", "NAME")]
QueryColumn = Annotated[str | None, flag(_INPUT, "For rerank. Default: query.", "NAME")]
Limit = Annotated[int | None, flag(_INPUT, "Read the first N rows and no more.", "N")]
Shard = Annotated[
    str | None, flag(_INPUT, "Take one of N disjoint shares of the rows; I counts from 0.", "I/N")
]
MaxRowBytes = Annotated[
    str | None, flag(_INPUT, "The largest row, for which the plan keeps room. Default: 4MiB.", "SIZE")
]
SkipBadRows = Annotated[
    bool,
    flag(_INPUT, "Write malformed and oversized rows to OUTPUT.rejected and go on.", None, "--skip-bad-rows"),
]

KeepColumns = Annotated[
    list[str] | None, flag(OUTPUT, "The input's columns to copy; '' for none. Default: all.", "A,B")
]
Overwrite = Annotated[bool, flag(OUTPUT, "Replace an output that exists.", None, "--overwrite")]
Quiet = Annotated[bool, flag(OUTPUT, "Print nothing but errors.", None, "--quiet")]
