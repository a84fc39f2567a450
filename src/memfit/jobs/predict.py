"""`predict`: a model's result for every row of some files."""

import json
import os
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from memfit.errors import InputError
from memfit.files.atomic import write_atomically
from memfit.files.rows import BadRow, Source, Survey
from memfit.files.source import open_source
from memfit.files.writers import open_output
from memfit.jobs.dry_run import describe_dry_run, estimate_work
from memfit.jobs.flags import Flags
from memfit.jobs.options import check_flags, find_task, read_options, thread_count
from memfit.jobs.pipeline import Finished, Pipeline
from memfit.jobs.report import Report
from memfit.jobs.ways import Ways
from memfit.memory.allocator import trim
from memfit.memory.budget import resolve_budget
from memfit.memory.meter import Meter, process_bytes
from memfit.memory.plan import make_plan
from memfit.memory.receipt import Receipt, Stopwatch, receipt_fields
from memfit.memory.sizes import format_size

_CHECKPOINT_SECONDS = 1.0
_COUNTS = ("truncated", "replaced", "rejected")


def run_predict(flags: Flags, *, whole_process: bool) -> Receipt:
    """`whole_process` says whether the budget covers this process, or only what the call adds to it."""
    job = _Prediction(flags, whole_process)
    inputs = flags["inputs"]
    inputs = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    with closing(job.output), closing(open_source(inputs, job.reading, job.output.folder)) as source:
        return job.run(source)


class _Prediction:
    def __init__(self, flags: Flags, whole_process: bool) -> None:
        self._stopwatch = Stopwatch("plan")
        flags = check_flags(flags)
        self._flags, self._whole_process = flags, whole_process
        self._budget = resolve_budget(flags["budget"], process_bytes("RssAnon") if whole_process else 0)
        self._report = Report(flags["quiet"])
        task, self._backend = find_task(flags)
        self._task = task
        self.reading = read_options(flags, task.wanted)
        self._column = replace(task.column, name=flags["output_column"] or task.column.name)
        self._target = os.fspath(flags["output"])
        self.output = open_output(self._target, self._column, raw_csv=flags["raw_csv"])
        self._tally: Counter[str] = Counter()

    def run(self, source: Source) -> Receipt:
        flags, output, task = self._flags, self.output, self._task
        self._check_receipt_path(source.paths)
        self._meter = Meter(whole_process=self._whole_process)
        ways = self._ways(source)
        plan = make_plan(ways.all, ways.footprint, self._budget)
        details = {
            "task": task.name,
            **self._backend.describe(plan.way.layout),
            "parts_bytes": plan.footprint.peak_parts,
        }
        receipt = Receipt(plan.budget_bytes, plan.smallest_budget_bytes, plan.footprint.peak_bytes, details)
        if not plan.fits:
            self._save(receipt)
            plan.require_fit(task.model.name)
        self._report.note(*source.notes, *self._budget_notes(receipt))

        if flags["dry_run"]:
            details |= estimate_work(ways, plan.way, source, output)
            if (download := task.model.folder.download_bytes(task.weight_files)) is not None:
                details["download_bytes"] = download
            if not self._whole_process:  # the command prints it on stdout
                self._report.say(describe_dry_run(receipt))
            return self._save(receipt)

        self._stopwatch.switch("check")
        identity = None if output.is_stream else self._identity(source)
        if (earlier := output.check(identity, flags["overwrite"], source.paths)) is not None:
            if earlier.get("rejected") and not self.reading.skip_bad_rows:
                raise InputError(
                    f"{self._target} was made with --skip-bad-rows and lacks rows: give that flag"
                )
            self._report.say(f"{self._target} is up to date; --overwrite makes it again")
            self._tally.update(earlier)
            details["resumed_rows"] = self._tally["rows"]
            return self._save(self._measured(receipt))
        # Results on stdout should start at once, so that input is checked only as it is read.
        survey = Survey(None) if output.is_stream else source.survey(output.needs_columns)
        self._report.note(*source.notes)
        trim()
        done, earlier = output.start(identity, survey, flags["overwrite"])
        if done:
            self._tally.update(earlier)
            details["resumed_rows"] = self._tally["rows"]
            self._report.note(f"resuming after {done:,} rows")

        self._stopwatch.switch("load")
        task.model.folder.fetch_weights(task.weight_files, show_progress=self._report.on_terminal)
        with closing(Pipeline(ways, plan, self._meter)) as pipeline:
            self._stream(pipeline, source, survey.rows, done)
        if pipeline.sheds:
            details["after_shedding"] = self._backend.describe(pipeline.way.layout)
            self._report.note("memory came near the budget, so the job went on with smaller buffers")
        self._stopwatch.switch("write")
        output.finish(dict(self._tally))
        receipt = self._save(self._measured(receipt))
        self._report.note(*source.notes)
        self._report.receipt(receipt, "stdout" if output.is_stream else self._target)
        return receipt

    def _ways(self, source: Source) -> Ways:
        held = {
            "Python and libraries": self._meter.baseline_bytes,
            "file buffers": source.buffer_bytes + self.output.buffer_bytes,
        }
        ways = Ways(self._task, self._backend, thread_count(self._flags), self.reading.max_row_bytes, held)
        ways.phases["finishing"] = {"file buffers": self.output.finish_bytes}
        return ways

    def _stream(self, pipeline: Pipeline, source: Source, total: int | None, done: int) -> None:
        rows = source.read(pipeline.way.ordinary_row_bytes, skip=done)
        saved = time.monotonic()
        with (
            self._report.progress(total, done, self._meter, self._budget.limit_bytes) as gauge,
            closing(pipeline.run(rows, self._stopwatch)) as waves,
        ):
            for wave in waves:
                self._write(wave)
                done += len(wave)
                if self.output.is_stream or time.monotonic() - saved >= _CHECKPOINT_SECONDS:
                    self.output.checkpoint(dict(self._tally))
                    saved = time.monotonic()
                gauge.show(done)

    def _write(self, wave: Sequence[Finished]) -> None:
        tally = self._tally
        for finished in wave:
            row = finished.row
            if not isinstance(row, BadRow):
                self.output.write(row, finished.result)
                tally["rows"] += 1
                tally["tokens"] += finished.tokens
                tally["truncated"] += finished.truncated
                tally["replaced"] += row.replaced
            elif self.reading.skip_bad_rows:
                self.output.reject(row)
                tally["rejected"] += 1
            else:
                raise InputError(f"{row.place}: {row.reason}")

    def _identity(self, source: Source) -> dict[str, Any] | None:
        """All that the output depends on. The budget and the threads are not part of it."""
        if (inputs := source.identity()) is None:
            return None
        options = asdict(self.reading) | asdict(self._task.options)
        # Turning --skip-bad-rows on lets a job that a bad row has stopped go on from where it was.
        del options["wanted"], options["skip_bad_rows"]
        options |= {
            "task": self._task.name,
            "output_column": self._column.name,
            "raw_csv": self._flags["raw_csv"],
        }
        identity = {"input": inputs, "model": self._task.model.folder.identity(), "options": options}
        as_stored: dict[str, Any] = json.loads(json.dumps(identity))
        return as_stored

    def _budget_notes(self, receipt: Receipt) -> list[str]:
        available = self._budget.available_bytes
        if available is None or receipt.planned_peak_bytes <= available:
            return []
        return [f"only {format_size(available)} is available here, less than the job may need"]

    def _measured(self, receipt: Receipt) -> Receipt:
        stages, hub = self._stopwatch.stages(), self._task.model.folder.hub
        return replace(
            receipt,
            measured_peak_bytes=self._meter.peak_bytes(hub.peak_with_child_bytes if hub else 0),
            rows=self._tally["rows"],
            tokens=self._tally["tokens"],
            seconds=round(sum(stages.values()), 4),
            stages=stages,
            counts={name: self._tally[name] for name in _COUNTS},
        )

    def _check_receipt_path(self, inputs: Sequence[Path]) -> None:
        if self._flags["receipt"] is None:
            return
        path = Path(self._flags["receipt"])
        if str(path) == "-":
            raise InputError("--receipt takes a file: for a stream, name /dev/stdout or /dev/stderr")
        if path.is_dir() or path.resolve() in [other.resolve() for other in (*inputs, Path(self._target))]:
            raise InputError(f"--receipt {path} is a folder, an input or the output: name another file")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"--receipt {path} cannot be written: {error.strerror}") from None

    def _save(self, receipt: Receipt) -> Receipt:
        if self._flags["receipt"] is not None:
            text = json.dumps(receipt_fields(receipt), indent=2) + "\n"
            write_atomically(Path(self._flags["receipt"]), text.encode())
        return receipt
