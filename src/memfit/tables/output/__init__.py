"""Writers: one row out for each row in, absent or whole, and resumable."""

import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Final

from memfit.errors import InputError
from memfit.job.cloud.urls import is_url, parse_target
from memfit.job.output.packaging import Json
from memfit.tables.output.contract import Format, Output, Style
from memfit.tables.output.file import RowOutput
from memfit.tables.output.stdout import StandardOutput
from memfit.tables.rows import ResultColumn

__all__ = ["Output", "open_output"]

# By name, so that only Parquet pays for importing pyarrow.
_FORMATS: Final = {
    ".jsonl": ("jsonl", "JsonLines"),
    ".ndjson": ("jsonl", "JsonLines"),
    ".csv": ("csv", "Csv"),
    ".npy": ("npy", "Npy"),
    ".parquet": ("parquet", "ParquetFile"),
    "/": ("parquet", "ParquetFolder"),
}


def open_output(
    target: str, result: ResultColumn, *, raw_csv: bool = False, origin: Callable[[], Json] | None = None
) -> Output:
    """The writer for `target`, with its imports done. Nothing on disk is touched."""
    style = Style(result, raw_csv, origin)
    if target == "-":
        return StandardOutput(style)
    if is_url(target):
        parse_target(target)  # before any message repeats it
    suffix = Path(target).suffix.lower()
    if target.endswith(("/", os.sep)) or (suffix not in _FORMATS and os.path.isdir(target)):
        suffix = "/"
    if suffix not in _FORMATS:
        raise InputError(
            f"cannot tell what format to write from the name {target!r}: end it in .jsonl, .parquet, .csv, "
            ".npy (embeddings) or / (a folder of Parquet parts; in Python as a str, since a Path drops the "
            "slash), or give - for JSON lines on stdout"
        )
    module, name = _FORMATS[suffix]
    format: Format = getattr(importlib.import_module(f"{__name__}.{module}"), name)(style)
    return RowOutput(target, format)
