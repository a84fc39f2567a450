"""The one life cycle of the jobs that write: plan, check, resume, work, publish, receipt."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar

from memfit.errors import InputError
from memfit.job.job import Job
from memfit.job.options import WritingOptions
from memfit.job.output.durable import DurableOutput
from memfit.job.output.packaging import Json
from memfit.job.report import counted
from memfit.memory.footprint import Parts
from memfit.memory.limits import is_in_memory
from memfit.memory.receipt import Receipt
from memfit.memory.sizes import MIB

T = TypeVar("T")

CHECKPOINT_SECONDS = 1.0
_STREAMED_OUTPUT_BYTES = 16 * MIB


class Resumable(Protocol):
    """An output, as the life cycle sees it.

    An `identity` is JSON that names the job's input, model and options; None means that the job cannot
    resume. A `tally` is the job's own JSON, saved with the rows.
    """

    @property
    def is_stream(self) -> bool: ...

    @property
    def folder(self) -> Path | None:
        """An existing folder on the output's disk."""

    @property
    def peak_bytes(self) -> int:
        """The most that the rows so far take on the output's disk, until they are published."""

    def limit_to(self, limit_bytes: int) -> None:
        """Stop the job before `peak_bytes` passes this."""

    def check(self, identity: Json | None, overwrite: bool, inputs: Iterable[Path]) -> Json | None:
        """Refuse an output that may not be written. Gives the tally if this job has nothing left to do."""

    def start(self, identity: Json | None, columns: Mapping[str, Any], overwrite: bool) -> tuple[int, Json]:
        """Lock the output. Gives the rows already done and the tally saved with them."""

    def checkpoint(self, tally: Json) -> None:
        """Make every row so far survive a crash."""


class WritingJob(Job, ABC):
    """A feature gives the steps, and `run` takes them in order."""

    options: WritingOptions
    output: Resumable
    inputs: Iterable[Path]  # the files that are read
    other_outputs: tuple[Path, ...] = ()
    skips_bad_rows = False
    _reserved_bytes = 0  # for an output in memory

    def run(self) -> Receipt:
        self.begin(Path(self.options.output), *self.other_outputs, inputs=self.inputs)
        if receipt := self.earlier_receipt():
            return self.save(self.measured(receipt))
        receipt = self.plan()
        if self.options.dry_run:
            self.on_leader(self._foresee)
            receipt.plan.update(self.estimate())
            return self.end_dry_run(receipt)
        if self._reserved_bytes:  # it may take what the plan leaves of the budget, and no more
            self.output.limit_to(self._reserved_bytes + self.budget.usable_bytes - receipt.planned_peak_bytes)

        self.stopwatch.switch("check")
        identity = None if self.output.is_stream else self.identity()
        if self.is_done(identity):
            receipt.plan["resumed_rows"] = self.tally["rows"]
            self.complete_earlier(receipt.plan)
            return self.save(self.measured(receipt))

        columns = self.columns()
        if isinstance(self.output, DurableOutput):
            self.output.say = self.report.note
        done, earlier = self.on_leader(lambda: self.output.start(identity, columns, self.options.overwrite))
        self.resume(done, earlier, receipt.plan)
        self._saved = time.monotonic()
        self.work(done, receipt)
        self.stopwatch.switch("write")
        self.publish(receipt)

        self.tmpfs_bytes += self.output.peak_bytes if self._reserved_bytes else 0
        receipt = self.save(self.measured(receipt))
        self.report.receipt(receipt, "stdout" if self.output.is_stream else self.options.output_name)
        return receipt

    @abstractmethod
    def plan(self) -> Receipt:
        """Chooses a way to run, and gives it to `accept`."""

    @abstractmethod
    def estimate(self) -> Json:
        """For a dry run: more keys for the receipt's plan, such as disk and time."""

    @abstractmethod
    def identity(self) -> Json | None:
        """All that the output depends on, which the budget and the threads are not. None for a stream."""

    def earlier_receipt(self) -> Receipt | None:
        """For a job whose plan is slow to make: the receipt of its output, if that is up to date."""
        return None

    def complete_earlier(self, details: Json) -> None:
        """Makes what is missing beside an output that is up to date."""

    def columns(self) -> Mapping[str, Any]:
        """The input's columns that are written, with their types."""
        return {}

    def resume(self, done: int, earlier: Json, details: Json) -> None:
        """Takes up what a stopped run saved. `done` counts the input's rows, and is 0 at a fresh start."""
        self.tally.update(earlier)
        if done:
            details["resumed_rows"] = self.tally["rows"]
            self.report.note(f"resuming after {self.describe_done(done)}")

    def describe_done(self, done: int) -> str:
        return counted(done, "rows")

    @abstractmethod
    def work(self, done: int, receipt: Receipt) -> None:
        """Loads the model and writes the rest, with a call of `checkpoint` wherever it could resume."""

    @abstractmethod
    def publish(self, receipt: Receipt) -> None: ...

    def checkpoint(self, **more: object) -> None:
        """Saves the rows so far, with the tally and `more`, unless it did so a moment ago."""
        if self.output.is_stream or time.monotonic() - self._saved >= CHECKPOINT_SECONDS:
            self.output.checkpoint({**self.tally, **more})
            self._saved = time.monotonic()

    def on_leader(self, call: Callable[[], T]) -> T:
        """Of several ranks, only the first touches the output, and it tells the others what it found."""
        return call()

    def output_in_memory(self, output_bytes: Callable[[], int | None]) -> Parts:
        """For the footprint, if the output is on tmpfs. `output_bytes` foresees it, but not for a stream."""
        if not (self.output.folder and is_in_memory(self.output.folder)):
            return {}
        self._reserved_bytes = output_bytes() or _STREAMED_OUTPUT_BYTES
        return {f"the output ({self.output.folder} is held in memory, as tmpfs)": self._reserved_bytes}

    def is_done(self, identity: Json | None) -> bool:
        """Whether this very job has made the output already; if so, the tally is that run's."""
        earlier = self.on_leader(lambda: self._earlier_tally(identity))
        self.tally.update(earlier)
        return earlier is not None

    def _foresee(self) -> None:
        """Says what a real run would of the output. `identity` reads all the input, so it comes last."""
        try:
            self.output.check(None, self.options.overwrite, self.inputs)
        except InputError:
            try:
                self._earlier_tally(self.identity())
            except InputError as error:
                self.report.note(f"a real run would be refused: {error}")

    def _earlier_tally(self, identity: Json | None) -> Json | None:
        earlier, target = (
            self.output.check(identity, self.options.overwrite, self.inputs),
            self.options.output,
        )
        if earlier is not None:
            if earlier.get("rejected") and not self.skips_bad_rows:
                raise InputError(
                    f"{target} was made with --skip-bad-rows and lacks some rows: add --skip-bad-rows to "
                    "accept it"
                )
            self.report.say(f"{target} is up to date; --overwrite makes it again")
        return earlier
