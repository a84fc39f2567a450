"""`predict`: a model's result for every row of some files."""

import os
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from memfit.errors import InputError
from memfit.job.flags import Flags, read_options, thread_count
from memfit.job.job import Job, input_list
from memfit.memory.allocator import trim
from memfit.memory.receipt import Receipt
from memfit.predict.dry_run import estimate_work, size_output
from memfit.predict.footprint import PredictWays
from memfit.predict.options import check_flags, find_task
from memfit.predict.pipeline import Pipeline, RowResult
from memfit.tables.open import Source, open_source
from memfit.tables.output import open_output
from memfit.tables.output.csv import escaped_note
from memfit.tables.rows import BadRow, Row, Scan
from memfit.tables.scan import count_columns

_CHECKPOINT_SECONDS = 1.0


def run_predict(flags: Flags, *, whole_process: bool) -> Receipt:
    job, inputs = _Prediction(check_flags(flags), whole_process), input_list(flags["inputs"])
    # Columns that are not written are not read.
    reading = job.reading if job.output.writes_columns else replace(job.reading, keep_columns=())
    with closing(job.output), closing(open_source(inputs, reading, job.output.folder)) as source:
        return job.run(source)


class _Prediction(Job):
    _escaped_before = 0  # a resume

    def __init__(self, flags: Flags, whole_process: bool) -> None:
        super().__init__(flags, whole_process)
        task, self._backend = find_task(flags)
        self._task = task
        self.reading = read_options(flags, task.wanted)
        self._column = replace(task.column, name=flags["output_column"] or task.column.name)
        self._target = os.fspath(flags["output"])
        self.output = open_output(self._target, self._column, raw_csv=flags["raw_csv"])

    def run(self, source: Source) -> Receipt:
        flags, output, task = self.flags, self.output, self._task
        self.begin(Path(self._target), inputs=source.paths)
        ways = self._ways(source, source.column_count)
        plan = ways.plan(self.budget)
        details = {"task": task.name, **self._backend.describe(plan.way.layout)}
        receipt = self.accept(plan, details, task.model.name)
        self.report.note(*source.notes)

        if flags["dry_run"]:
            self.foresee(output, lambda: self._identity(source), source.paths)
            details |= estimate_work(ways, plan.way, source, output)
            return self.end_dry_run(receipt)

        self.stopwatch.switch("check")
        identity = None if output.is_stream else self._identity(source)
        if self.is_done(output, identity, source.paths):
            details["resumed_rows"] = self.tally["rows"]
            return self.save(self.measured(receipt, task.model.folder))
        # Results on stdout should start at once, so that input is checked only as it is read; unless bad rows
        # are skipped, for most may be bad, and what has been printed cannot be taken back.
        is_checked = not output.is_stream or self.reading.skip_bad_rows
        scan = source.scan(output.needs_columns) if is_checked else Scan(None)
        if (columns := count_columns(scan.columns.values())) > source.column_count:
            ways = self._ways(source, columns)  # JSON's rows had more keys than its first ones showed
            plan = ways.plan(self.budget)
            details |= self._backend.describe(plan.way.layout)
            receipt = self.accept(plan, details, task.model.name)
        self.report.note(*source.notes)
        trim()
        done, earlier = output.start(identity, scan.columns, flags["overwrite"])
        if done:
            self.tally.update(earlier)
            self._escaped_before = self.tally["escaped"]
            details["resumed_rows"] = self.tally["rows"]
            self.report.note(f"resuming after {done:,} rows")

        self.stopwatch.switch("load")
        task.model.folder.fetch_weights(task.weight_files, show_progress=self.report.on_terminal)
        with closing(Pipeline(ways, plan, self.meter)) as pipeline:
            self._stream(pipeline, source, scan.rows, done)
        if pipeline.sheds:
            details["after_shedding"] = self._backend.describe(pipeline.way.layout)
            self.report.note("memory came near the budget, so the job went on with smaller buffers")
        self.stopwatch.switch("write")
        self._conclude(source)
        output.finish(dict(self.tally))
        self.report.note(*source.notes)
        receipt = self.save(self.measured(receipt, task.model.folder))
        self.report.receipt(receipt, "stdout" if output.is_stream else self._target)
        return receipt

    def _ways(self, source: Source, columns: int) -> PredictWays:
        task, output = self._task, self.output
        output.expect(columns)
        held = {
            "Python and libraries": self.meter.baseline_bytes,
            "file buffers": source.buffer_bytes + output.buffer_bytes,
            **self.files_in_memory(
                output, partial(self._output_bytes, source), task.model.folder, task.weight_files
            ),
        }
        ways = PredictWays(
            self._task, self._backend, thread_count(self.flags), self.reading.max_row_bytes, held
        )
        ways.phases["finishing"] = {"file buffers": self.output.finish_bytes}
        return ways

    def _output_bytes(self, source: Source) -> int | None:
        most_bytes = self.budget.available_bytes or self.budget.limit_bytes
        return size_output(self._task, source, self.output, self.reading.max_row_bytes, most_bytes)

    def _conclude(self, source: Source) -> None:
        try:
            self.rejections.refuse_if_most(self.tally["rejected"], self.tally["rows"])
        except InputError:
            self.output.abandon()
            raise
        self.tally["blank_lines"] = source.blank_lines
        if self.tally["escaped"]:
            self.report.note(escaped_note(self.tally["escaped"], self._target))

    def _stream(self, pipeline: Pipeline, source: Source, total: int | None, done: int) -> None:
        # A generator would hold a large row while the next is read.
        rows = map(self._screened, source.read(skip=done))
        saved = time.monotonic()
        with (
            self.report.progress(total, done, self.meter, self.budget.limit_bytes) as gauge,
            closing(pipeline.run(rows, self.stopwatch)) as waves,
        ):
            for wave in waves:
                self._write(wave)
                done += len(wave)
                if self.output.is_stream or time.monotonic() - saved >= _CHECKPOINT_SECONDS:
                    self.output.checkpoint(dict(self.tally))
                    saved = time.monotonic()
                gauge.show(done)

    def _screened(self, row: Row | BadRow) -> Row | BadRow:
        return self._task.screened(row) if isinstance(row, Row) else row

    def _write(self, wave: Sequence[RowResult]) -> None:
        tally = self.tally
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
                self.rejections.add(row)
                tally["rejected"] += 1
            else:
                raise row.error()
        tally["escaped"] = self._escaped_before + self.output.escaped

    def _identity(self, source: Source) -> dict[str, Any] | None:
        """All that the output depends on. The budget and the threads are not part of it."""
        if (inputs := source.identity()) is None:
            return None
        options = asdict(self.reading) | asdict(self._task.options)
        # Turning --skip-bad-rows on lets a job that a bad row has stopped go on from where it was.
        del options["wanted"], options["skip_bad_rows"]
        options |= {
            "task": self._task.name,
            "dtype": self.flags["dtype"],
            "output_column": self._column.name,
            "raw_csv": self.flags["raw_csv"],
        }
        model = self._task.model
        return {
            "input": inputs,
            "model": model.folder.identity(with_files=True),
            "rules": sorted(model.rules),
            "options": options,
        }
