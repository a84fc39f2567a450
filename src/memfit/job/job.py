"""What every job over files does around its work: its budget, its notes, and its receipt."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from memfit.errors import InputError
from memfit.job.atomic import check_writable, write_atomically
from memfit.job.flags import Flags, thread_count
from memfit.job.report import Report, describe_dry_run
from memfit.memory.budget import resolve_budget
from memfit.memory.footprint import Parts
from memfit.memory.limits import is_in_memory
from memfit.memory.meter import Meter, process_bytes
from memfit.memory.plan import Plan
from memfit.memory.receipt import Receipt, Stopwatch, receipt_fields
from memfit.memory.sizes import MIB
from memfit.models.folder import ModelFolder
from memfit.tables.rejections import Rejections

if TYPE_CHECKING:  # they import numpy, which a server's own process does without
    from memfit.job.output.durable import DurableOutput
    from memfit.tables.output import Output

_STREAMED_OUTPUT_BYTES = 16 * MIB
_RARE_COUNTS = ("blank_lines", "escaped")  # of some formats alone, and left out of a receipt when 0


def download_in_memory(model: ModelFolder, weight_files: Sequence[str]) -> dict[str, int]:
    """Weights that are still to be fetched, if the hub's cache is on a memory-backed file system."""
    if not (
        model.hub and (size_bytes := model.download_bytes(weight_files)) and is_in_memory(model.hub.snapshot)
    ):
        return {}
    return {"the download (HF_HOME is held in memory, as tmpfs)": size_bytes}


def input_list(inputs: object) -> list[object]:
    return list(inputs) if isinstance(inputs, list | tuple) else [inputs]


def save_receipt(receipt: Receipt, path: Path) -> None:
    write_atomically(path, (json.dumps(receipt_fields(receipt), indent=2) + "\n").encode())


class Job:
    """`whole_process` says whether the budget covers this process, or only what the call adds to it."""

    counts: tuple[str, ...] = ("truncated", "replaced", "rejected")
    is_one_process = True  # as far as this plan goes; a ulimit is for each process
    meter: Meter

    def __init__(self, flags: Flags, whole_process: bool) -> None:
        self.stopwatch = Stopwatch("plan")
        self.flags, self.whole_process = flags, whole_process
        self.budget = resolve_budget(flags["budget"], process_bytes("RssAnon") if whole_process else 0)
        self.report = Report(flags["quiet"])
        self.tally: Counter[str] = Counter()  # rows, tokens and the counts
        self.rejections = Rejections()
        self._held_output: tuple[Output | DurableOutput, int] | None = None
        self._downloaded_bytes = 0

    def begin(self, *files: Path, inputs: Iterable[Path] = ()) -> None:
        """Call once the imports are done. `files` are those that the job writes."""
        self._check_receipt_path(files, inputs)
        self.meter = Meter(whole_process=self.whole_process)
        if self.is_one_process:
            self.budget = self.budget.within_ulimits(self.meter.baseline_bytes, thread_count(self.flags))

    def files_in_memory(
        self,
        output: "Output | DurableOutput | None",
        output_bytes: Callable[[], int | None],
        model: ModelFolder,
        weight_files: Sequence[str] = (),
    ) -> Parts:
        """What the job will write to a memory-backed file system, for its footprint to hold.

        `output_bytes` foresees the output's peak, or gives None for a stream. It is called only if the output
        is in memory. An output that outgrows it may take what the plan leaves of the budget, and no more.
        """
        parts = download_in_memory(model, weight_files)
        self._downloaded_bytes = sum(parts.values())
        if output and output.folder and is_in_memory(output.folder):
            reserved_bytes = output_bytes() or _STREAMED_OUTPUT_BYTES
            self._held_output = output, reserved_bytes
            parts[f"the output ({output.folder} is held in memory, as tmpfs)"] = reserved_bytes
        return parts

    def accept(self, plan: Plan[Any], details: dict[str, Any], name: str) -> Receipt:
        """The plan as a receipt. A plan that does not fit is saved and refused."""
        if shortage := plan.fits and self.budget.shortage(plan.footprint.peak_bytes):
            plan = replace(plan, shortage=shortage)  # several ranks' plans, added up
        details |= plan.describe()
        receipt = Receipt(plan.budget_bytes, plan.smallest_budget_bytes, plan.footprint.peak_bytes, details)
        if not plan.fits:
            self.save(receipt)
            plan.require_fit(name)
        if self._held_output:
            output, reserved_bytes = self._held_output
            output.limit_to(reserved_bytes + self.budget.usable_bytes - receipt.planned_peak_bytes)
        return receipt

    def is_done(
        self, output: "Output | DurableOutput", identity: dict[str, Any] | None, inputs: Iterable[Path]
    ) -> bool:
        """Whether this very job has made the output already; if so, the tally is that run's."""
        earlier = self._earlier_tally(output, identity, inputs)
        self.tally.update(earlier)
        return earlier is not None

    def foresee(
        self,
        output: "Output | DurableOutput",
        identity: Callable[[], dict[str, Any] | None],
        inputs: Iterable[Path],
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
        peak_bytes = self.meter.peak_bytes(hub.peak_with_child_bytes if hub else tree_peak_bytes)
        peak_bytes += self._downloaded_bytes + (self._held_output[0].peak_bytes if self._held_output else 0)
        return replace(
            receipt,
            measured_peak_bytes=peak_bytes,
            rows=self.tally["rows"],
            tokens=self.tally["tokens"],
            seconds=round(sum(stages.values()), 4),
            stages=stages,
            counts={name: self.tally[name] for name in (*self.counts, *filter(self.tally.get, _RARE_COUNTS))},
        )

    def save(self, receipt: Receipt) -> Receipt:
        """The receipt with every note so far, so call this after the last."""
        receipt = replace(receipt, notes=list(self.report.notes))
        if self.flags["receipt"] is not None:
            save_receipt(receipt, Path(self.flags["receipt"]))
        return receipt

    def _earlier_tally(
        self, output: "Output | DurableOutput", identity: dict[str, Any] | None, inputs: Iterable[Path]
    ) -> dict[str, Any] | None:
        earlier, target = output.check(identity, self.flags["overwrite"], inputs), self.flags["output"]
        if earlier is not None:
            if earlier.get("rejected") and not self.flags["skip_bad_rows"]:
                raise InputError(f"{target} was made with --skip-bad-rows and lacks rows: give that flag")
            self.report.say(f"{target} is up to date; --overwrite makes it again")
        return earlier

    def _check_receipt_path(self, files: Iterable[Path], inputs: Iterable[Path]) -> None:
        if self.flags["receipt"] is None:
            return
        path = Path(self.flags["receipt"])
        if str(path) == "-":
            raise InputError("--receipt takes a file: for a stream, name /dev/stdout or /dev/stderr")
        real = os.path.realpath(path)
        files = chain(files, inputs if os.path.isfile(path) else ())
        if os.path.isdir(path) or any(real == os.path.realpath(other) for other in files):
            raise InputError(f"--receipt {path} is a folder, an input or the output: name another file")
        check_writable(path, "--receipt")
