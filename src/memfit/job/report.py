"""What a job tells its user on stderr: notes, progress and the short receipt."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from memfit.memory.meter import Meter
from memfit.memory.receipt import Receipt
from memfit.memory.sizes import MIB, format_size

_LOG_SECONDS = 15  # between progress lines, where stderr is not a terminal


def format_seconds(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 48 * 3600 else f"{seconds / 86400:.0f} days"


def counted(count: int, plural: str) -> str:
    """Such as `1 row` and `2,000 rows`."""
    singular = plural if plural == "series" else plural.replace("ities", "ity").removesuffix("s")
    return f"{count:,} {singular if count == 1 else plural}"


class Report:
    def __init__(self, quiet: bool) -> None:
        self.quiet = quiet
        self.on_terminal = not quiet and sys.stderr is not None and sys.stderr.isatty()
        self.notes: list[str] = []  # also those that `quiet` hides
        self.rows = "rows"  # what the job's rows are called

    def say(self, message: str) -> None:
        if not self.quiet and sys.stderr is not None:
            print(message, file=sys.stderr, flush=True)

    def note(self, *notes: str) -> None:
        """Say each note that has not been said yet."""
        for note in notes:
            if note not in self.notes:
                self.notes.append(note)
                self.say(f"note: {note}")

    def receipt(self, receipt: Receipt, output: str) -> None:
        assert receipt.seconds and receipt.stages and receipt.counts and receipt.rows is not None
        amount, done, resumed = self.amount(receipt)
        pace = f"{(done - resumed) / receipt.seconds:,.1f} {self.rows}/s"
        pace += f"; {resumed:,} {'was' if resumed == 1 else 'were'} done by an earlier run" * bool(resumed)
        stages = sorted(receipt.stages.items(), key=lambda stage: -stage[1])
        shares = [
            f"{name} {share:.0%}" for name, spent in stages if (share := spent / receipt.seconds) >= 0.01
        ]
        self.say(
            f"{output}: {amount} in {format_seconds(receipt.seconds)} ({pace})\n"
            f"  memory  {format_size(receipt.measured_peak_bytes or 0)} at the peak; "
            f"{describe_memory(receipt)}\n"
            f"  plan    {describe_plan(receipt)}\n"
            f"  time    {', '.join(shares)}"
        )
        if "work_seconds" in receipt.plan:
            work = receipt.plan["work_seconds"] / receipt.seconds
            self.say(f"          {work:.0%} was real work, {1 - work:.0%} overhead")
        if counts := [
            counted(count, name.replace("_", " ")) for name, count in receipt.counts.items() if count
        ]:
            self.say(f"  counts  {', '.join(counts)}")

    def amount(self, receipt: Receipt) -> tuple[str, int, int]:
        """The work in words; how many `self.rows` that is; and how many of those an earlier run did."""
        rows = receipt.rows or 0
        if epochs := receipt.plan.get("epochs_run"):
            amount = f"{counted(epochs, 'epochs')} of {counted(rows // epochs, self.rows)}"
        else:
            amount = f"{counted(rows, self.rows)}, {counted(receipt.tokens or 0, 'tokens')}"
        return amount, rows, receipt.plan.get("resumed_rows", 0)

    @contextmanager
    def progress(self, total: int | None, done: int, meter: Meter, budget_bytes: int) -> Iterator["Gauge"]:
        if not self.on_terminal:
            yield Gauge(self, None, total, done, meter, budget_bytes)
            return
        columns = BarColumn(bar_width=None), TextColumn("{task.description}")
        console = Console(stderr=True)
        with Progress(
            *columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=2
        ) as bar:
            yield Gauge(self, bar, total, done, meter, budget_bytes)


class Gauge:
    """Rows done, their rate, the time left, and memory against the budget."""

    stage = ""  # which starts each line

    def __init__(
        self,
        report: Report,
        bar: Progress | None,
        total: int | None,
        done: int,
        meter: Meter,
        budget_bytes: int,
    ) -> None:
        self._report, self._bar, self._total, self._meter = report, bar, total, meter
        self._budget_bytes, self._done_before, self.rows = budget_bytes, done, report.rows
        self._started = self._logged = time.monotonic()
        if bar:
            bar.add_task(self._line(done), total=total, completed=done)

    def show(self, done: int) -> None:
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done, description=self._line(done))
        elif time.monotonic() - self._logged >= _LOG_SECONDS:
            self._logged = time.monotonic()
            self._report.say(self._line(done))

    def say(self, message: str) -> None:
        """Above the bar, if there is one."""
        if self._bar:
            self._bar.console.out(message, highlight=False)
        else:
            self._report.say(message)

    def _line(self, done: int) -> str:
        rows, of = self.rows, "" if self._total is None else f"/{self._total:,}"
        parts = [self.stage] * bool(self.stage) + [f"{done:,}{of} {rows}"]
        if rate := (done - self._done_before) / max(time.monotonic() - self._started, 1e-6):
            parts.append(f"{rate:,.1f} {rows}/s")
            if self._total is not None:
                parts.append(f"{format_seconds(max(0, self._total - done) / rate)} left")
        parts.append(f"{format_size(self._meter.used_bytes())} of {format_size(self._budget_bytes)}")
        return ", ".join(parts)


def describe_memory(receipt: Receipt) -> str:
    return (
        f"planned {format_size(receipt.planned_peak_bytes)}, budget {format_size(receipt.budget_bytes)}, "
        f"smallest budget {format_size(receipt.smallest_budget_bytes)}"
    )


def describe_limit(receipt: Receipt) -> str:
    return (
        f"limit   {(receipt.safe_limit_bytes or 0) // MIB}MiB is the container memory limit to set; the job "
        "then needs no --budget"
    )


def describe_plan(receipt: Receipt) -> str:
    plan = receipt.plan
    if "summary" in plan:
        return str(plan["summary"])
    return (
        f"{plan['task']}, weights {plan['weights']}, {plan['threads']} thread{'s' * (plan['threads'] > 1)}, "
        f"{plan['batch_tokens']:,} tokens per batch"
    )


def describe_download(size_bytes: int) -> str:
    """The size is 0 where the hub has not said."""
    return f"{format_size(size_bytes) + ' of' if size_bytes else 'the'} weights must be downloaded"


def describe_dry_run(receipt: Receipt) -> str:
    plan = receipt.plan
    lines = [f"plan    {describe_plan(receipt)}", f"memory  {describe_memory(receipt)}"]
    lines += [f"        {format_size(size):>9}  {name}" for name, size in plan["parts_bytes"].items()]
    lines.append(describe_limit(receipt))
    if "estimated_rows" in plan:
        if plan["disk_bytes"]:
            what = plan.get("disk_summary", "at most, for the output")
            lines.append(f"disk    about {format_size(plan['disk_bytes'])} {what}")
        if "step_bytes" in plan:
            lines.append(f"        each step writes about {format_size(plan['step_bytes'])} there")
        what = plan.get("time_summary", f" for about {counted(plan['estimated_rows'], 'rows')}")
        lines.append(f"time    about {format_seconds(plan['estimated_seconds'])}{what}")
    else:
        lines.append("disk and time depend on the input, which is a stream and was not read")
    if (download := plan.get("download_bytes")) is not None:
        lines.append(f"first   {describe_download(download)}")
    return "\n".join(lines)
