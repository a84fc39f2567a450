"""What every job over files does around its work: its budget, its notes, and its receipt."""

import json
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from memfit.errors import InputError
from memfit.files.atomic import check_writable, write_atomically
from memfit.jobs.flags import Flags
from memfit.jobs.report import Report, describe_dry_run
from memfit.memory.budget import resolve_budget
from memfit.memory.meter import Meter, process_bytes
from memfit.memory.plan import Plan
from memfit.memory.receipt import Receipt, Stopwatch, receipt_fields
from memfit.memory.sizes import format_size
from memfit.models.folder import ModelFolder

if TYPE_CHECKING:  # they import numpy, which a server's own process does without
    from memfit.files.writers import Output
    from memfit.files.writers.durable import DurableOutput


def input_list(inputs: object) -> list[object]:
    return list(inputs) if isinstance(inputs, list | tuple) else [inputs]


def save_receipt(receipt: Receipt, path: Path) -> None:
    write_atomically(path, (json.dumps(receipt_fields(receipt), indent=2) + "\n").encode())


class Job:
    """`whole_process` says whether the budget covers this process, or only what the call adds to it."""

    counts: tuple[str, ...] = ("truncated", "replaced", "rejected")
    meter: Meter

    def __init__(self, flags: Flags, whole_process: bool) -> None:
        self.stopwatch = Stopwatch("plan")
        self.flags, self.whole_process = flags, whole_process
        self.budget = resolve_budget(flags["budget"], process_bytes("RssAnon") if whole_process else 0)
        self.report = Report(flags["quiet"])
        self.tally: Counter[str] = Counter()  # rows, tokens and the counts

    def begin(self, *files: Path) -> None:
        """Call once the imports are done. `files` are the inputs and the output."""
        self._check_receipt_path(files)
        self.meter = Meter(whole_process=self.whole_process)

    def accept(self, plan: Plan[Any], details: dict[str, Any], name: str) -> Receipt:
        """The plan as a receipt. A plan that does not fit is saved and refused."""
        details["parts_bytes"] = plan.footprint.peak_parts
        receipt = Receipt(plan.budget_bytes, plan.smallest_budget_bytes, plan.footprint.peak_bytes, details)
        if not plan.fits:
            self.save(receipt)
            plan.require_fit(name)
        available = self.budget.available_bytes
        if available is not None and receipt.planned_peak_bytes > available:
            self.report.note(f"only {format_size(available)} is available here, less than the job may need")
        return receipt

    def is_done(
        self, output: "Output | DurableOutput", identity: dict[str, Any] | None, inputs: Sequence[Path]
    ) -> bool:
        """Whether this very job has made the output already; if so, the tally is that run's."""
        earlier = self._earlier_tally(output, identity, inputs)
        self.tally.update(earlier)
        return earlier is not None

    def foresee(
        self,
        output: "Output | DurableOutput",
        identity: Callable[[], dict[str, Any] | None],
        inputs: Sequence[Path],
    ) -> None:
        """Say what a real run would of the output. `identity` reads all the input, so it is a last resort."""
        try:
            output.check(None, self.flags["overwrite"], inputs)
        except InputError:
            try:
                self._earlier_tally(output, identity(), inputs)
            except InputError as error:
                self.report.note(f"a real run would be refused: {error}")

    def end_dry_run(self, receipt: Receipt) -> Receipt:
        receipt = self.save(receipt)
        (print if self.whole_process else self.report.say)(describe_dry_run(receipt))
        return receipt

    def measured(
        self, receipt: Receipt, model: ModelFolder | None = None, tree_peak_bytes: int = 0
    ) -> Receipt:
        stages, hub = self.stopwatch.stages(), model and model.hub
        return replace(
            receipt,
            measured_peak_bytes=self.meter.peak_bytes(hub.peak_with_child_bytes if hub else tree_peak_bytes),
            rows=self.tally["rows"],
            tokens=self.tally["tokens"],
            seconds=round(sum(stages.values()), 4),
            stages=stages,
            counts={name: self.tally[name] for name in self.counts},
        )

    def save(self, receipt: Receipt) -> Receipt:
        """The receipt with every note so far, so call this after the last."""
        receipt = replace(receipt, notes=list(self.report.notes))
        if self.flags["receipt"] is not None:
            save_receipt(receipt, Path(self.flags["receipt"]))
        return receipt

    def _earlier_tally(
        self, output: "Output | DurableOutput", identity: dict[str, Any] | None, inputs: Sequence[Path]
    ) -> dict[str, Any] | None:
        earlier, target = output.check(identity, self.flags["overwrite"], inputs), self.flags["output"]
        if earlier is not None:
            if earlier.get("rejected") and not self.flags["skip_bad_rows"]:
                raise InputError(f"{target} was made with --skip-bad-rows and lacks rows: give that flag")
            self.report.say(f"{target} is up to date; --overwrite makes it again")
        return earlier

    def _check_receipt_path(self, files: Sequence[Path]) -> None:
        if self.flags["receipt"] is None:
            return
        path = Path(self.flags["receipt"])
        if str(path) == "-":
            raise InputError("--receipt takes a file: for a stream, name /dev/stdout or /dev/stderr")
        real = os.path.realpath(path)
        if os.path.isdir(path) or any(real == os.path.realpath(other) for other in files):
            raise InputError(f"--receipt {path} is a folder, an input or the output: name another file")
        check_writable(path, "--receipt")
