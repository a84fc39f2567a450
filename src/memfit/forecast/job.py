"""`forecast`: the next steps of every series in a table."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from memfit.errors import InputError
from memfit.forecast import plot
from memfit.forecast.choice import choose_columns, find_costs
from memfit.forecast.dry_run import estimate_work, output_bytes, sample_shape
from memfit.forecast.footprint import Footprints
from memfit.forecast.models.forecaster import Doubles
from memfit.forecast.models.runner import ForecastRunner
from memfit.forecast.options import ForecastOptions
from memfit.forecast.rows import RowWriter, last_column
from memfit.forecast.series.frames import with_times
from memfit.forecast.series.future import Future
from memfit.forecast.series.gather import Findings, Gatherer
from memfit.forecast.series.histories import Histories, Series
from memfit.forecast.series.store import PointStore
from memfit.job.life_cycle import WritingJob
from memfit.job.output.packaging import Json
from memfit.job.plots import check_plot, date_plot, is_plot_of
from memfit.memory.allocator import trim
from memfit.memory.plan import make_plan
from memfit.memory.receipt import Receipt
from memfit.models.folder import WEIGHTS_INDEX, ModelFolder
from memfit.models.weights import Weights
from memfit.tables.open import Source, open_source
from memfit.tables.options import input_list
from memfit.tables.output import Output, open_output
from memfit.tables.output.csv import escaped_note
from memfit.tables.rejections import Rejections
from memfit.tables.rows import BadRow, ReadOptions

_Label = tuple[str, Future | None, int, bool, int]  # a series' name and times; its points, its cut, its gaps


class _SortedTable(NamedTuple):
    store: PointStore
    findings: Findings
    histories: Histories
    series: int  # that this shard can forecast


def run_forecast(options: ForecastOptions, *, whole_process: bool) -> Receipt:
    with ExitStack() as stack:
        return _Forecasting(options, whole_process, stack).run()


class _Forecasting(WritingJob):
    counts = ("truncated", "replaced", "rejected", "gaps", "escaped")
    options: ForecastOptions
    output: Output

    def __init__(self, options: ForecastOptions, whole_process: bool, stack: ExitStack) -> None:
        super().__init__(options, whole_process)
        self._plot = None if options.plot is None else check_plot(options.plot)
        self._named, self._stack = choose_columns(options), stack
        self._folder = ModelFolder(
            options.model, options.revision, ("config.json", WEIGHTS_INDEX), subfolder=options.subfolder
        )
        self._costs = find_costs(self._folder, options, options.device)
        self._request, self._weight_files = self._costs.request, self._folder.weight_files()
        self.output = open_output(options.output, last_column(self._request), raw_csv=options.raw_csv)
        stack.callback(self.output.close)
        self.reading = ReadOptions.of(options, (), None)
        inputs = list(map(with_times, input_list(options.inputs)))
        # Every shard reads all the rows, and takes its share of the series.
        self._source = open_source(inputs, replace(self.reading, shard=(0, 1)), self.output.folder)
        stack.callback(self._source.close)
        self.inputs, self.skips_bad_rows = self._source.paths, options.skip_bad_rows
        self.other_outputs = (self._plot,) if self._plot else ()
        self._panels: list[tuple[Series, Doubles]] = []
        self._rejections, self._unfit = Rejections(), 0  # series that cannot be forecast

    @property
    def peak_with_children_bytes(self) -> int:
        return self._folder.peak_with_download_bytes

    def plan(self) -> Receipt:
        source, costs, folder = self._source, self._costs, self._folder
        files = folder.download_in_memory(self._weight_files)
        self.tmpfs_bytes = sum(files.values())
        files |= self.output_in_memory(lambda: self._output_bytes(source))
        downloads = (
            bool(folder.peak_with_download_bytes) or folder.download_bytes(self._weight_files) is not None
        )
        footprint = Footprints(
            costs,
            source,
            self.output,
            self.reading.max_row_bytes,
            self.meter.baseline_bytes,
            downloads,
            bool(self._plot),
            files,
        )
        layouts = costs.layouts(self.options.thread_count)
        plan = make_plan(layouts, footprint, self.budget)
        # A pass for the largest row takes longer than sorting the table, so a job that fits does without.
        if source.is_rereadable and (self.options.dry_run or not plan.fits):
            scan = source.scan(False, self.room_bytes)
            plan = make_plan(
                layouts, replace(footprint, largest_row_bytes=scan.largest_row_bytes), self.budget
            )
        self._layout = plan.way
        details = {"task": "forecast", **plan.way.describe(), "context": costs.context}
        receipt = self.accept(plan, details, folder.name)
        self.report.note(*source.notes)
        if costs.model.traits.lowest_level is None:
            self.report.note(f"{costs.model.traits.family} gives one value a step and no quantiles")
        return receipt

    def estimate(self) -> Json:
        download = self._folder.download_bytes(self._weight_files)
        known = {} if download is None else {"download_bytes": download}
        if not (shape := sample_shape(self._named, self._source, self.reading.max_row_bytes)):
            return known
        return known | estimate_work(self._costs, self._layout, shape, self.output, self.reading.shard[1])

    def identity(self) -> Json | None:
        """It has the rules that the table was read by, so this reads the table."""
        if (inputs := self._source.identity()) is None:
            return None
        self.output.check(None, True, self.inputs)  # what can be refused before that
        options, request, named = asdict(self.reading), self._request, self._named
        del options["wanted"], options["keep_columns"], options["skip_bad_rows"]
        options |= {"horizon": request.horizon, "quantiles": request.levels}
        options |= {"samples": request.samples, "seed": request.seed}
        options |= {"time_column": named.time, "id_column": named.id, "value_column": named.values}
        options |= {"time_format": named.time_format, "decimal": named.decimal}
        options |= {"context": self._costs.context, "raw_csv": self.options.raw_csv, "task": "forecast"}
        model, rules = self._folder.identity(with_files=True), sorted(self._table.findings.rules)
        return {"input": inputs, "model": model, "options": options, "rules": rules}

    def complete_earlier(self, details: Json) -> None:
        details["series"] = self.tally["series"]
        if self._plot and not is_plot_of(self._plot, self.options.output):
            self._run_model(writes=False)
            self._draw()

    def columns(self) -> Mapping[str, Any]:
        self._writer = RowWriter(self.output, self._table.findings, self._request)
        return self._writer.columns

    def describe_done(self, done: int) -> str:
        return f"{self.tally['series']:,} series"

    def work(self, done: int, receipt: Receipt) -> None:
        if not done:
            self._reject()
        self._run_model(writes=True)

    def publish(self, receipt: Receipt) -> None:
        self.output.finish(dict(self.tally))
        self._draw()
        receipt.plan["series"] = self.tally["series"]
        if self.tally["escaped"]:
            self.report.note(escaped_note(self.tally["escaped"], self.options.output))

    def _output_bytes(self, source: Source) -> int | None:
        """Twice the estimate, which is from the first rows."""
        shape = sample_shape(self._named, source, self.reading.max_row_bytes)
        return shape and 2 * output_bytes(shape, self._request, self.output, self.reading.shard[1])

    def _run_model(self, writes: bool) -> None:
        """Unless it `writes`, the output is done, and only the plot's series are forecast."""
        self.stopwatch.switch("load")
        files = self._folder.fetch_weights(self._weight_files, show_progress=self.report.on_terminal)
        with closing(ForecastRunner(self._costs, self._layout, Weights(files), self._folder)) as runner:
            self.stopwatch.switch("model")
            shown = list(islice(self._usable(), plot.PANELS)) if self._plot else []
            if shown and self.tally["series"]:
                self._panels += runner.run(((one, one.history) for one in shown), self._request, len(shown))
            if writes:
                self._stream(runner, shown)
        del runner
        trim()

    def _draw(self) -> None:
        if self._plot and self._panels:
            self.stopwatch.switch("plot")
            plot.draw(self._plot, self._folder.name, self._panels, self._table.series, self._request)
            if self._source.is_rereadable and not self.output.is_stream:
                date_plot(self._plot, self.options.output)

    @cached_property
    def _table(self) -> _SortedTable:
        """Sorts the table, and checks every series before any is forecast."""
        self.stopwatch.switch("read")
        source, store = self._source, self._stack.enter_context(closing(PointStore(self.output.folder)))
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
                self._rejections.add(one)
                self._unfit += 1
            else:
                raise InputError(
                    f"{one.place}: {one.reason}. --skip-bad-rows sets such series aside and goes on"
                )
        if self.reading.shard[1] == 1:  # a shard may rightly get only the odd bad one
            self._rejections.refuse_if_most(self._unfit, total, "series")
        self.report.note(*source.notes, *findings.notes)
        trim()
        return _SortedTable(store, findings, histories, total)

    def _reject(self) -> None:
        """A bad row belongs to no series, so the first shard lists it."""
        store, histories = self._table.store, self._table.histories
        rows = store.rejected() if self.reading.shard[0] == 0 else ()
        for some in (rows, histories.each(self.reading.shard) if self._unfit else ()):
            for bad in some:
                if isinstance(bad, BadRow):
                    self.output.reject(bad)
                    self.tally["rejected"] += 1

    def _usable(self) -> Iterator[Series]:
        return (one for one in self._table.histories.each(self.reading.shard) if isinstance(one, Series))

    def _stream(self, runner: ForecastRunner, shown: list[Series]) -> None:
        tally, request, traits = self.tally, self._request, self._costs.model.traits

        def labelled() -> Iterator[tuple[_Label, Doubles]]:
            for one in islice(self._usable(), tally["series"], None):
                gaps = int(np.isnan(one.history).sum())
                yield (one.name, one.future, len(one.history), one.is_cut, gaps), one.history

        total, limit, escaped = self._table.series, self.budget.limit_bytes, tally["escaped"]
        with (
            self.report.progress(total * request.horizon, tally["rows"], self.meter, limit) as gauge,
            closing(runner.run(labelled(), request, total - tally["series"])) as results,
        ):
            for (name, future, points, is_cut, gaps), result in results:
                with self.stopwatch.stage("write"):
                    if len(self._panels) < len(shown):
                        self._panels.append((shown[len(self._panels)], result))
                    self._writer.write(name, future, result)
                    tokens = -(-points // traits.patch)
                    tally.update(
                        series=1, rows=request.horizon, tokens=tokens, truncated=int(is_cut), gaps=gaps
                    )
                    tally["escaped"] = escaped + self.output.escaped
                    self.checkpoint()
                    gauge.show(tally["rows"])
