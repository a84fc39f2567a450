"""Calls that name no output: a dry run, and a call that returns its rows as a table."""

import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

from memfit.errors import InputError
from memfit.memory.receipt import Receipt
from memfit.memory.tmpfs import scratch_folder

Given = Mapping[str, Any]  # options, by name


@contextmanager
def _scratch_output(given: Given, name: str) -> Iterator[Given]:
    with TemporaryDirectory(prefix="memfit-", dir=scratch_folder()) as folder:
        yield {**given, "output": os.path.join(folder, name)}


@contextmanager
def with_output(given: Given, name: str = "output") -> Iterator[Given]:
    """The options. A dry run that has no output is planned for a new one on a disk, called `name`."""
    if given["output"] is not None:
        yield given
    elif given["dry_run"]:
        with _scratch_output(given, name) as completed:
            yield completed
    else:
        raise InputError("output must be given: only a dry run does without it")


def receipt_or_table(given: Given, run: Callable[[Given], Receipt]) -> Any:
    """With no output, the rows go to a scratch file, so they take memory only once the job has ended."""
    if given["output"] is not None:
        return run(given)
    with _scratch_output(given, "table.parquet") as completed:
        receipt = run({**completed, "returns_table": True})
        if given["dry_run"]:
            return receipt
        if rejected := (receipt.counts or {}).get("rejected"):
            with open(f"{completed['output']}.rejected", "rb") as listed:
                first = json.loads(listed.readline())
            warnings.warn(
                f"the table lacks {rejected:,} bad row{'s' * (rejected > 1)}; with an output, they are "
                f"listed beside it. The first is in {first['file']}, line {first['line']}: {first['reason']}",
                stacklevel=3,
            )
        from pyarrow.parquet import ParquetFile

        with ParquetFile(completed["output"]) as file:
            return file.read().replace_schema_metadata()  # the footer describes the scratch file
