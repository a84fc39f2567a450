"""`forecast`: the next steps of every series in a table."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, Final, NamedTuple

from memfit.forecast import plot
from memfit.forecast.cases import Cases, Grouping
from memfit.forecast.choice import check_groups, choose_columns, find_costs
from memfit.forecast.dry_run import estimate_work, output_bytes, sample_shape
from memfit.forecast.footprint import Footprints
from memfit.forecast.models.runner import ForecastRunner
from memfit.forecast.options import ForecastOptions
from memfit.forecast.report import ForecastReport, describe_way
from memfit.forecast.rows import RowWriter, last_column
from memfit.forecast.scores import add_scores, describe_scores, scores_of
from memfit.forecast.series.cutoffs import Cutoffs
from memfit.forecast.series.frames import with_times
from memfit.forecast.series.gather import Findings, Gatherer
from memfit.forecast.series.histories import Histories
from memfit.forecast.series.store import PointStore
from memfit.forecast.stream import ForecastStream
from memfit.job.life_cycle import WritingJob
from memfit.job.output.packaging import Json
from memfit.job.plots import check_plot, date_plot, is_plot_of
from memfit.job.report import counted
from memfit.memory.allocator import trim
from memfit.memory.plan import Plan, make_plan
from memfit.memory.receipt import Receipt
from memfit.models.folder import WEIGHTS_INDEX, ModelFolder
from memfit.models.weights import Weights
from memfit.runtime.runner import Layout
from memfit.tables.open import Source, open_source
from memfit.tables.options import FormatOptions, input_list
from memfit.tables.output import Output, open_output
from memfit.tables.output.csv import escaped_note
from memfit.tables.rows import ReadOptions

_SHORT_CONTEXT: Final = 512  # a refusal advises no --context below this


class _SortedTable(NamedTuple):
    store: PointStore
    findings: Findings
    cases: Cases


def run_forecast(options: ForecastOptions, *, whole_process: bool) -> Receipt:
    with ExitStack() as stack:
        return _Forecasting(options, whole_process, stack).run()


class _Forecasting(WritingJob):
    counts = ("truncated", "replaced", "rejected", "gaps", "escaped")
    options: ForecastOptions
    output: Output
    _sorts_leanly = False

    def __init__(self, options: ForecastOptions, whole_process: bool, stack: ExitStack) -> None:
        super().__init__(options, whole_process)
        self._cutoffs = options.backtest or 0
        self.report = ForecastReport(options.quiet, options.horizon, self._cutoffs)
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
        self._context = self._costs.context
        check_groups(options, self._costs.model.traits, self.reading.shard[1])
        inputs = list(map(with_times, input_list(options.inputs)))
        # Every shard reads all the rows, and takes its share of the series.
        self._source = open_source(inputs, replace(self.reading, shard=(0, 1)), self.output.folder)
        stack.callback(self._source.close)
        self.inputs, self.skips_bad_rows = self._source.paths, options.skip_bad_rows
        self.other_outputs = (self._plot,) if self._plot else ()
        self._panels: list[plot.Panel] = []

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
            self._context,
            len(self._named.covariates),
            self._cutoffs,
        )
        plan, footprint = self._fit(footprint)
        if self.options.joint or self._named.covariates:
            self._measure_groups(plan)
            plan = replace(self._fit(replace(footprint, costs=self._costs))[0], advice=self._advice)
        self._layout, costs = plan.way, self._costs
        summary = describe_way(plan.way, costs.context, len(self._named.covariates), costs.targets)
        details = {"task": "forecast", **plan.way.describe(), "context": self._context, "summary": summary}
        if costs.members > 1:
            details["group_series"] = costs.members
        receipt = self.accept(plan, details, folder.name)
        self.report.note(*source.notes)
        if costs.model.traits.lowest_level is None:
            self.report.note(f"{costs.model.traits.family} gives one value per step and no quantiles")
        return receipt

    def _fit(self, footprint: Footprints) -> tuple[Plan[Layout], Footprints]:
        source, layouts = self._source, footprint.costs.layouts(self.options.thread_count)
        plan = make_plan(layouts, footprint, self.budget)
        # A pass for the largest row takes longer than sorting the table, so a job that fits does without.
        if (
            source.is_rereadable
            and footprint.largest_row_bytes is None
            and (self.options.dry_run or not plan.fits)
        ):
            scan = source.scan(False, self.room_bytes)
            footprint = replace(footprint, largest_row_bytes=scan.largest_row_bytes)
            plan = make_plan(layouts, footprint, self.budget)
        return plan, footprint

    def _measure_groups(self, alone: Plan[Layout]) -> None:
        """A group is held whole, so the plan needs its size, and the table is sorted first.

        If even that would pass the budget, the job will be refused. The table is then sorted in small pieces,
        only so that the refusal can name the smallest budget.
        """
        self._sorts_leanly = alone.footprint.during("reading") > self.budget.usable_bytes
        cases = self._table.cases
        self.stopwatch.switch("plan")
        self._costs = replace(
            self._costs, context=max(2, cases.longest), members=cases.members, targets=cases.targets
        )

    @property
    def _advice(self) -> str:
        costs = self._costs
        advice = (
            f"lower --context: {costs.members:,} series of up to {costs.context:,} steps are held at once"
        )
        return advice if costs.members > 1 and costs.context > _SHORT_CONTEXT else ""

    def estimate(self) -> Json:
        download = self._folder.download_bytes(self._weight_files)
        known = {} if download is None else {"download_bytes": download}
        if not (shape := sample_shape(self._named, self._source, self.reading.max_row_bytes)):
            return known
        return known | estimate_work(
            self._costs,
            self._layout,
            shape,
            self.output,
            self.reading.shard[1],
            self._cutoffs,
            len(self._named.covariates),
        )

    def identity(self) -> Json | None:
        """It has the rules that the table was read by, so this reads the table."""
        if (inputs := self._source.identity()) is None:
            return None
        self.output.check(None, True, self.inputs)  # what can be refused before that
        options, request, named = asdict(self.options.part(FormatOptions)), self._request, self._named
        del options["skip_bad_rows"]
        options |= {"horizon": request.horizon, "quantiles": request.levels}
        options |= {"samples": request.samples, "seed": request.seed}
        options |= {"time_column": named.time, "id_column": named.id, "value_column": named.values}
        options |= {"time_format": named.time_format, "decimal": named.decimal}
        options |= {"context": self._context, "raw_csv": self.options.raw_csv, "task": "forecast"}
        options |= {"covariates": named.covariates or None, "categorical": named.categorical or None}
        options |= {"known_ahead": self.options.known_ahead, "joint": self.options.joint or None}
        options |= {"backtest": self.options.backtest, "season": self.options.season}
        model, rules = self._folder.identity(with_files=True), sorted(self._table.findings.rules)
        return {"input": inputs, "model": model, "options": options, "rules": rules}

    def complete_earlier(self, details: Json) -> None:
        details["series"] = self._table.cases.series
        if self._plot and not is_plot_of(self._plot, self.options.output):
            self._run_model()
            self._draw()
        if scores := self._scores():
            self.report.say(describe_scores(scores))

    def columns(self) -> Mapping[str, Any]:
        self._writer = RowWriter(self.output, self._table.findings, self._request, bool(self._cutoffs))
        return self._writer.columns

    def describe_done(self, done: int) -> str:
        return counted(self.tally["series"], self.report.rows)

    def work(self, done: int, receipt: Receipt) -> None:
        if not done:
            self._reject()
        self._run_model()

    def publish(self, receipt: Receipt) -> None:
        self.output.finish(dict(self.tally))
        self._draw()
        receipt.plan["series"] = self._table.cases.series
        if self.tally["escaped"]:
            self.report.note(escaped_note(self.tally["escaped"], self.options.output))

    def measured(self, receipt: Receipt) -> Receipt:
        return replace(super().measured(receipt), scores=self._scores())

    def _scores(self) -> dict[str, Any] | None:
        return scores_of(self.tally, self._request.levels) if self._cutoffs else None

    def _output_bytes(self, source: Source) -> int | None:
        """Twice the estimate, which is from the first rows."""
        shape = sample_shape(self._named, source, self.reading.max_row_bytes)
        return shape and 2 * output_bytes(
            shape, self._request, self.output, self.reading.shard[1], self._cutoffs
        )

    def _run_model(self) -> None:
        self.stopwatch.switch("load")
        files = self._folder.fetch_weights(self._weight_files, show_progress=self.report.on_terminal)
        with closing(ForecastRunner(self._costs, self._layout, Weights(files), self._folder)) as runner:
            self.stopwatch.switch("model")
            stream = ForecastStream(self._table.cases, self._cutoffs, bool(self._plot))
            self._write(runner, stream)
            self._panels = list(stream.panels.values())
        del runner
        trim()

    def _draw(self) -> None:
        if self._plot and self._panels:
            self.stopwatch.switch("plot")
            panels, total = self._panels, self._table.cases.series
            plot.draw(
                self._plot, self._folder.name, panels, total, self._request, self._cutoffs, self._scores()
            )
            if self._source.is_rereadable and not self.output.is_stream:
                date_plot(self._plot, self.options.output)

    @cached_property
    def _table(self) -> _SortedTable:
        """Sorts the table, and checks every series before any is forecast."""
        self.stopwatch.switch("read")
        source, store = self._source, self._stack.enter_context(closing(PointStore(self.output.folder)))
        options, skips = self.options, self.reading.skip_bad_rows
        gatherer = Gatherer(self._named, store, skips, self._sorts_leanly)
        findings = gatherer.gather(source.read_blocks(), source.has_semicolons)
        trim()
        self.stopwatch.switch("check")
        histories = Histories(store, findings, self._context, options.horizon)
        if self._cutoffs:
            histories = Cutoffs(
                store, findings, self._context, options.horizon, self._cutoffs, options.season
            )
        known_ahead = None if options.known_ahead is None else tuple(options.known_ahead)
        cases = Cases(
            store, findings, histories, Grouping(options.joint, known_ahead), self.reading.shard, skips
        )
        self.report.note(*source.notes, *findings.notes)
        trim()
        return _SortedTable(store, findings, cases)

    def _reject(self) -> None:
        """A bad row belongs to no series, so the first shard lists it."""
        store = self._table.store
        for some in (
            store.rejected("rejected") if self.reading.shard[0] == 0 else (),
            store.rejected("unfit"),
        ):
            for bad in some:
                self.output.reject(bad)
                self.tally["rejected"] += 1

    def _write(self, runner: ForecastRunner, stream: ForecastStream) -> None:
        """`tally["series"]` counts forecasts, of which a backtest has several for each series."""
        tally, request, total = self.tally, self._request, self._table.cases.total
        done, escaped = tally["series"], tally["escaped"]
        with (
            self.report.progress(total, done, self.meter, self.budget.limit_bytes) as gauge,
            closing(stream.run(runner, done)) as results,
        ):
            for label, result in results:
                with self.stopwatch.stage("write"):
                    self._writer.write(label.name, label.future, label.outcome, result)
                    tally.update(label.counts, series=1, rows=request.horizon)
                    tally["escaped"] = escaped + self.output.escaped
                    if label.outcome:
                        add_scores(tally, label.outcome, result, request.levels)
                    self.checkpoint()
                    gauge.show(tally["series"])
