"""`forecast`: the next steps of every series in a table."""

import os
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from memfit.errors import InputError
from memfit.forecast import plot
from memfit.forecast.dry_run import estimate_work, output_bytes, sample_shape
from memfit.forecast.footprint import Footprints
from memfit.forecast.models.forecaster import Doubles
from memfit.forecast.models.runner import ForecastRunner
from memfit.forecast.options import check_flags, find_costs
from memfit.forecast.rows import RowWriter, last_column
from memfit.forecast.series.columns import ColumnChoice
from memfit.forecast.series.frames import with_times
from memfit.forecast.series.future import Future
from memfit.forecast.series.gather import Findings, Gatherer
from memfit.forecast.series.histories import Histories, Series
from memfit.forecast.series.store import PointStore
from memfit.job.atomic import check_writable
from memfit.job.flags import Flags, read_options, thread_count
from memfit.job.job import Job, input_list
from memfit.memory.allocator import trim
from memfit.memory.plan import make_plan
from memfit.memory.receipt import Receipt
from memfit.models.folder import WEIGHTS_INDEX, ModelFolder
from memfit.models.weights import Weights
from memfit.runtime.runner import Layout
from memfit.tables.open import Source, open_source
from memfit.tables.output import open_output
from memfit.tables.output.csv import escaped_note
from memfit.tables.rows import BadRow

_CHECKPOINT_SECONDS = 1.0

_Label = tuple[str, Future | None, int, bool, int]  # a series' name and times; its points, its cut, its gaps


def run_forecast(flags: Flags, *, whole_process: bool) -> Receipt:
    job, inputs = _Forecasting(*check_flags(flags), whole_process), input_list(flags["inputs"])
    inputs = list(map(with_times, inputs))
    # Every shard reads all the rows, and takes its share of the series.
    reading = replace(job.reading, shard=(0, 1))
    with closing(job.output), closing(open_source(inputs, reading, job.output.folder)) as source:
        return job.run(source)


class _Forecasting(Job):
    counts = ("truncated", "replaced", "rejected", "gaps", "escaped")

    def __init__(self, flags: Flags, named: ColumnChoice, whole_process: bool) -> None:
        super().__init__(flags, whole_process)
        self.reading, self._named = read_options(flags, ()), named
        self._folder = ModelFolder(flags["model"], flags["revision"], ("config.json", WEIGHTS_INDEX))
        self._costs = find_costs(self._folder, flags)
        self._request, self._weight_files = self._costs.request, self._folder.weight_files()
        self._target = os.fspath(flags["output"])
        self._plot = None if flags["plot"] is None else Path(flags["plot"])
        self._panels: list[tuple[Series, Doubles]] = []
        self._unfit = 0  # series that cannot be forecast
        self.output = open_output(self._target, last_column(self._request), raw_csv=flags["raw_csv"])

    def run(self, source: Source) -> Receipt:
        flags, output, costs, folder = self.flags, self.output, self._costs, self._folder
        self.begin(Path(self._target), *filter(None, [self._plot]), inputs=source.paths)
        if self._plot:
            check_writable(self._plot, "--plot")
        download, row_bytes = folder.download_bytes(self._weight_files), self.reading.max_row_bytes
        downloads = bool(folder.hub and (folder.hub.peak_with_child_bytes or download is not None))
        files = self.files_in_memory(output, lambda: self._output_bytes(source), folder, self._weight_files)
        cost = Footprints(
            costs, source, output, row_bytes, self.meter.baseline_bytes, downloads, bool(self._plot), files
        )
        plan = make_plan(costs.layouts(thread_count(flags)), cost, self.budget)
        details = {"task": "forecast", **plan.way.describe(), "context": costs.context}
        receipt = self.accept(plan, details, folder.name)
        self.report.note(*source.notes)
        if costs.model.traits.lowest_level is None:
            self.report.note(f"{costs.model.traits.family} gives one value a step and no quantiles")

        if flags["dry_run"]:
            self.foresee(output, lambda: self._dry_identity(source), source.paths)
            if shape := sample_shape(self._named, source, row_bytes):
                details |= estimate_work(costs, plan.way, shape, output, self.reading.shard[1])
            details |= {} if download is None else {"download_bytes": download}
            return self.end_dry_run(receipt)

        self.stopwatch.switch("check")
        output.check(None, True, source.paths)  # what can be refused before the table is read
        identity = None if output.is_stream else self._identity(source)
        with closing(PointStore(output.folder)) as store:
            findings, histories, total = self._read(source, store)
            identity = identity and identity | {"rules": sorted(findings.rules)}
            is_done = self.is_done(output, identity, source.paths)
            writer = RowWriter(output, findings, self._request)
            if not is_done:
                self._start(store, histories, writer, identity, details)
            if not is_done or (self._plot and not self._is_drawn(self._plot)):
                self._work(plan.way, histories, None if is_done else writer, total, identity is not None)
        if self.tally["escaped"]:
            self.report.note(escaped_note(self.tally["escaped"], self._target))
        if is_done:
            details["resumed_rows"] = self.tally["rows"]
        details["series"] = self.tally["series"]
        receipt = self.save(self.measured(receipt, folder))
        if not is_done:
            self.report.receipt(receipt, "stdout" if output.is_stream else self._target)
        return receipt

    def _output_bytes(self, source: Source) -> int | None:
        """Twice the estimate, which is from the first rows."""
        shape = sample_shape(self._named, source, self.reading.max_row_bytes)
        return shape and 2 * output_bytes(shape, self._request, self.output, self.reading.shard[1])

    def _start(
        self,
        store: PointStore,
        histories: Histories,
        writer: RowWriter,
        identity: dict[str, Any] | None,
        details: dict[str, Any],
    ) -> None:
        done, earlier = self.output.start(identity, writer.scan.columns, self.flags["overwrite"])
        if done:
            self.tally.update(earlier)
            details["resumed_rows"] = self.tally["rows"]
            self.report.note(f"resuming after {self.tally['series']:,} series")
        else:
            self._reject(store, histories)

    def _work(
        self, layout: Layout, histories: Histories, writer: RowWriter | None, total: int, has_identity: bool
    ) -> None:
        """With no `writer` the output is done, and only the plot is made."""
        self.stopwatch.switch("load")
        files = self._folder.fetch_weights(self._weight_files, show_progress=self.report.on_terminal)
        with closing(ForecastRunner(self._costs, layout, Weights(files), self._folder)) as runner:
            self.stopwatch.switch("model")
            shown = list(islice(self._usable(histories), plot.PANELS)) if self._plot else []
            if shown and self.tally["series"]:
                self._panels += runner.run(((one, one.history) for one in shown), self._request, len(shown))
            if writer:
                self._stream(runner, histories, writer, total, shown)
        del runner
        trim()
        self.stopwatch.switch("write")
        if writer:
            self.output.finish(dict(self.tally))
        if self._plot and self._panels:
            self.stopwatch.switch("plot")
            plot.draw(self._plot, self._folder.name, self._panels, total, self._request)
            if has_identity:
                written = os.stat(self._target)
                os.utime(self._plot, ns=(written.st_atime_ns, written.st_mtime_ns))

    def _is_drawn(self, picture: Path) -> bool:
        """A plot is given the date of the output that it shows."""
        return picture.exists() and picture.stat().st_mtime_ns == os.stat(self._target).st_mtime_ns

    def _read(self, source: Source, store: PointStore) -> tuple[Findings, Histories, int]:
        """Sorts the table, and checks every series before any is forecast."""
        self.stopwatch.switch("read")
        rows = source.read_blocks()
        findings = Gatherer(self._named, store, self.reading.skip_bad_rows).gather(
            rows, source.has_semicolons
        )
        trim()
        self.stopwatch.switch("check")
        histories, total = Histories(store, findings, self._costs.context, self._request.horizon), 0
        for one in histories.each(self.reading.shard):
            if isinstance(one, Series):
                total += 1
            elif self.reading.skip_bad_rows:
                self.rejections.add(one)
                self._unfit += 1
            else:
                raise InputError(
                    f"{one.place}: {one.reason}. --skip-bad-rows sets such series aside and goes on"
                )
        if self.reading.shard[1] == 1:  # a shard may rightly get only the odd bad one
            self.rejections.refuse_if_most(self._unfit, total, "series")
        self.report.note(*source.notes, *findings.notes)
        trim()
        return findings, histories, total

    def _reject(self, store: PointStore, histories: Histories) -> None:
        """A bad row belongs to no series, so the first shard lists it."""
        rows = store.rejected() if self.reading.shard[0] == 0 else ()
        for some in (rows, histories.each(self.reading.shard) if self._unfit else ()):
            for bad in some:
                if isinstance(bad, BadRow):
                    self.output.reject(bad)
                    self.tally["rejected"] += 1

    def _usable(self, histories: Histories) -> Iterator[Series]:
        return (one for one in histories.each(self.reading.shard) if isinstance(one, Series))

    def _stream(
        self, runner: ForecastRunner, histories: Histories, writer: RowWriter, total: int, shown: list[Series]
    ) -> None:
        tally, request, traits = self.tally, self._request, self._costs.model.traits

        def labelled() -> Iterator[tuple[_Label, Doubles]]:
            for one in islice(self._usable(histories), tally["series"], None):
                gaps = int(np.isnan(one.history).sum())
                yield (one.name, one.future, len(one.history), one.is_cut, gaps), one.history

        saved, limit, escaped = time.monotonic(), self.budget.limit_bytes, tally["escaped"]
        with (
            self.report.progress(total * request.horizon, tally["rows"], self.meter, limit) as gauge,
            closing(runner.run(labelled(), request, total - tally["series"])) as results,
        ):
            for (name, future, points, is_cut, gaps), result in results:
                with self.stopwatch.stage("write"):
                    if len(self._panels) < len(shown):
                        self._panels.append((shown[len(self._panels)], result))
                    writer.write(name, future, result)
                    tokens = -(-points // traits.patch)
                    tally.update(
                        series=1, rows=request.horizon, tokens=tokens, truncated=int(is_cut), gaps=gaps
                    )
                    tally["escaped"] = escaped + self.output.escaped
                    if self.output.is_stream or time.monotonic() - saved >= _CHECKPOINT_SECONDS:
                        self.output.checkpoint(dict(tally))
                        saved = time.monotonic()
                        gauge.show(tally["rows"])

    def _dry_identity(self, source: Source) -> dict[str, Any] | None:
        if identity := self._identity(source):
            with closing(PointStore(self.output.folder)) as store:
                identity["rules"] = sorted(self._read(source, store)[0].rules)
        return identity

    def _identity(self, source: Source) -> dict[str, Any] | None:
        """All that the output depends on but the table's `rules`: not the budget, nor the threads."""
        if (inputs := source.identity()) is None:
            return None
        options, request, named = asdict(self.reading), self._request, self._named
        del options["wanted"], options["keep_columns"], options["skip_bad_rows"]
        options |= {
            "horizon": request.horizon,
            "quantiles": request.levels,
            "samples": request.samples,
            "seed": request.seed,
        }
        options |= {"time_column": named.time, "id_column": named.id, "value_column": named.values}
        options |= {"time_format": named.time_format, "decimal": named.decimal}
        options |= {"context": self._costs.context, "raw_csv": self.flags["raw_csv"], "task": "forecast"}
        return {"input": inputs, "model": self._folder.identity(with_files=True), "options": options}
