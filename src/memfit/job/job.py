"""What every job has around its work: its budget, its notes, and its receipt."""

import json
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from memfit.errors import InputError
from memfit.job.atomic import check_writable, write_atomically
from memfit.job.cloud.urls import is_url, refuse_credentials
from memfit.job.options import JobOptions
from memfit.job.report import Report, describe_dry_run
from memfit.memory.budget import resolve_budget
from memfit.memory.meter import Meter, process_bytes
from memfit.memory.plan import Plan
from memfit.memory.receipt import Receipt, Stopwatch, receipt_fields

# Of some formats alone, and left out of a receipt when 0.
_RARE_COUNTS = ("blank_lines", "escaped", "cut_spans", "overlapping_spans", "empty_spans", "left_out_rows")


def save_receipt(receipt: Receipt, path: Path) -> None:
    write_atomically(path, (json.dumps(receipt_fields(receipt), indent=2) + "\n").encode())


class Job:
    """`whole_process` says whether the budget covers this process, or only what the call adds to it."""

    counts: tuple[str, ...] = ("truncated", "replaced", "rejected")
    is_one_process = True  # as far as this plan goes; a ulimit is for each process
    meter: Meter

    def __init__(self, options: JobOptions, whole_process: bool) -> None:
        self.stopwatch = Stopwatch("plan")
        self.options, self.whole_process = options, whole_process
        self.budget = resolve_budget(options.budget, process_bytes("RssAnon") if whole_process else 0)
        self._callers_bytes = 0  # of a Python program, with our imports, which its container holds too
        self.report = Report(options.quiet)
        self.tally: Counter[str] = Counter()  # rows, tokens and the counts
        self.tmpfs_bytes = 0  # of files that it leaves in memory, besides its output

    @property
    def room_bytes(self) -> int:
        """What the budget leaves beside Python and the libraries."""
        return self.budget.usable_bytes - self.meter.baseline_bytes

    @property
    def peak_with_children_bytes(self) -> int:
        """Of this process together with those that it started, such as a download."""
        return 0

    def begin(self, *files: Path, inputs: Iterable[Path] = ()) -> None:
        """Call once the imports are done. `files` are those that the job writes."""
        self._check_receipt_path(files, inputs)
        self.meter = Meter(whole_process=self.whole_process)
        self._callers_bytes = 0 if self.whole_process else process_bytes()
        if self.is_one_process:
            self.budget = self.budget.within_ulimits(self.meter.baseline_bytes, self.options.thread_count)

    def accept(self, plan: Plan[Any], details: dict[str, Any], name: str) -> Receipt:
        """The plan as a receipt. A plan that does not fit is saved and refused."""
        if shortage := plan.fits and self.budget.shortage(plan.footprint.peak_bytes):
            plan = replace(plan, shortage=shortage)  # several ranks' plans, added up
        details |= plan.describe()
        receipt = self.receipt_of(
            plan.budget_bytes, plan.smallest_budget_bytes, plan.footprint.peak_bytes, details
        )
        if not plan.fits:
            self.save(receipt)
            plan.require_fit(name)
        return receipt

    def receipt_of(
        self, budget_bytes: int, smallest_bytes: int, planned_bytes: int, plan: dict[str, Any]
    ) -> Receipt:
        limit_bytes = self.budget.safe_limit(planned_bytes, smallest_bytes, self._callers_bytes)
        return Receipt(budget_bytes, smallest_bytes, planned_bytes, plan, safe_limit_bytes=limit_bytes)

    def end_dry_run(self, receipt: Receipt) -> Receipt:
        receipt = self.save(receipt)
        (print if self.whole_process else self.report.say)(describe_dry_run(receipt))
        return receipt

    def measured(self, receipt: Receipt) -> Receipt:
        stages = self.stopwatch.stages()
        return replace(
            receipt,
            measured_peak_bytes=self.meter.peak_bytes(self.peak_with_children_bytes) + self.tmpfs_bytes,
            rows=self.tally["rows"],
            tokens=self.tally["tokens"],
            seconds=round(sum(stages.values()), 4),
            stages=stages,
            counts={name: self.tally[name] for name in (*self.counts, *filter(self.tally.get, _RARE_COUNTS))},
        )

    def save(self, receipt: Receipt) -> Receipt:
        """The receipt with every note so far, so call this after the last."""
        receipt = replace(receipt, notes=list(self.report.notes))
        if self.options.receipt is not None:
            save_receipt(receipt, Path(self.options.receipt))
        return receipt

    def _check_receipt_path(self, files: Iterable[Path], inputs: Iterable[Path]) -> None:
        if self.options.receipt is None:
            return
        refuse_credentials(self.options.receipt)
        path = Path(self.options.receipt)
        if str(path) == "-":
            raise InputError("--receipt takes a file: for a stream, name /dev/stdout or /dev/stderr")
        real = os.path.realpath(path)
        files = chain(files, inputs if os.path.isfile(path) or is_url(path) else ())
        if os.path.isdir(path) or any(real == os.path.realpath(other) for other in files):
            raise InputError(f"--receipt {path} is a folder, an input or the output: name another file")
        check_writable(path, "--receipt")
