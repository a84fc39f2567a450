"""`predict`: a model's result for every row of some files."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from memfit.errors import InputError
from memfit.job.life_cycle import WritingJob
from memfit.job.options import DeviceOptions, JobOptions, ModelOptions
from memfit.job.output.changes import READING
from memfit.job.output.packaging import Json
from memfit.memory.footprint import Parts
from memfit.memory.receipt import Receipt
from memfit.predict.choice import find_task
from memfit.predict.chunking import RowMaker, limit_to_chunks, takes_chunks, task_options
from memfit.predict.dry_run import estimate_work, size_output
from memfit.predict.options import PredictOptions
from memfit.predict.origin import Origin, TextCheck
from memfit.predict.pipeline import RowResult
from memfit.predict.recall import Recall
from memfit.predict.repeats import REPEATS_BYTES, Repeats
from memfit.predict.task_job import TaskJob
from memfit.predict.tasks.task import Reading
from memfit.tables.open import open_source
from memfit.tables.options import input_list
from memfit.tables.output import Output, open_output
from memfit.tables.output.csv import escaped_note
from memfit.tables.rejections import Rejections
from memfit.tables.rows import BadRow, ReadOptions, Row, Scan
from memfit.tables.scan import count_columns

if TYPE_CHECKING:
    from memfit.predict.reuse import EarlierOutput

# Every other option may change the output. The model and the inputs are known by their contents, and turning
# --skip-bad-rows on lets a job that a bad row has stopped go on from where it was.
_NOT_IN_IDENTITY = {*JobOptions.declarations(), *DeviceOptions.declarations(), *ModelOptions.declarations()}
_NOT_IN_IDENTITY |= {
    "inputs",
    "output",
    "overwrite",
    "skip_bad_rows",
    "reuse",
    "source_columns",
    "returns_table",
}
_WITHOUT_TEXT = "rows without their text"  # in the tally


def run_predict(options: PredictOptions, *, whole_process: bool) -> Receipt:
    with ExitStack() as stack:
        return _Prediction(options, whole_process, stack).run()


class _Prediction(WritingJob, TaskJob):
    options: PredictOptions
    output: Output
    counts = (*TaskJob.counts, "reused")

    def __init__(self, options: PredictOptions, whole_process: bool, stack: ExitStack) -> None:
        super().__init__(options, whole_process)
        self.task, self.backend = find_task(
            task_options(options), vectors=options.output.lower().endswith(".npy")
        )
        if options.chunk:
            self.backend = limit_to_chunks(self.task, self.backend, options.chunk)
        self._maker = RowMaker(self.task, options, self.tally)
        self._folder, column = self.task.model.folder, self.task.column
        self._column = replace(column, name=options.output_column or column.name)
        self.output = output = open_output(
            options.output, self._column, raw_csv=options.raw_csv, origin=self._record
        )
        stack.callback(output.close)
        if self._column.name in self._maker.added and output.writes_columns:
            raise InputError(
                f"--output-column {self._column.name} is the name of another column that the job adds: "
                "choose a different name"
            )
        if self._maker.added and not output.writes_columns:
            self.report.note(f"{options.output} holds only vectors, and not where each came from")
        # Columns that are not written are not read.
        reading = ReadOptions.of(
            options, self.task.wanted, options.keep_columns if output.writes_columns else ()
        )
        self._reading = reading = replace(reading, expects_documents=bool(options.chunk))
        self.source = open_source(input_list(options.inputs), reading, output.folder)
        stack.callback(self.source.close)
        self.inputs, self.skips_bad_rows = self.source.paths, options.skip_bad_rows
        self._rejections = Rejections()
        self._earlier = self._earlier_output(stack)
        self.other_outputs = (Path(options.reuse),) if options.reuse else ()  # no receipt may replace it

    def _earlier_output(self, stack: ExitStack) -> "EarlierOutput | None":
        name, target = self.options.reuse, self.options.output
        if name is None:
            return None
        from memfit.predict.reuse import open_earlier  # with SQLite and OpenSSL

        if (earlier := open_earlier(name, target, self.task, self.output.folder)) is None:
            self.report.note(f"there is no {name} to reuse yet, so every row is computed")
            return None
        return stack.enter_context(closing(earlier))

    def plan(self) -> Receipt:
        """One pass checks every row, and finds the columns and the largest row that the plan is for."""
        source, output = self.source, self.output
        receipt = self._plan_for(self.scan_input(output.needs_columns and source.is_rereadable))
        if output.needs_columns and not source.is_rereadable and not self.options.dry_run:
            # JSON's columns are known only once the stream has been read, which a refusal must not wait for.
            output.check(None, self.options.overwrite, self.inputs)
            receipt = self._plan_for(self.scan_input(need_columns=True))
        self.report.note(*source.notes)
        self._origin = Origin(self.task, self.options, self._column.name)
        if self._earlier:
            self._earlier.require_recipe(self._origin.recipe)
        return receipt

    def _plan_for(self, scan: Scan) -> Receipt:
        task, source, output = self.task, self.source, self.output
        self._columns = self._maker.columns(scan.columns)
        output.expect(max(source.column_count, count_columns(self._columns.values())))
        most_bytes = self.budget.available_bytes or self.budget.limit_bytes
        own = self.output_in_memory(lambda: size_output(task, source, output, most_bytes, self._maker))
        phases: dict[str, Parts] = {"finishing": {"file buffers": output.finish_bytes}}
        before_loading = {}
        if self._earlier:
            # A chunk's row has the chunk in place of the text.
            held_bytes, indexing_bytes = self._earlier.plan(
                0 if self.options.chunk else scan.largest_row_bytes
            )
            own, before_loading = {**own, "reused results": held_bytes}, {"indexing": indexing_bytes}
        buffer_bytes = output.buffer_bytes + REPEATS_BYTES
        return self.plan_task(self.options.max_row_bytes, own, phases, buffer_bytes, before_loading)

    def estimate(self) -> Json:
        if self._earlier:
            self.report.note("this time assumes that every row is computed; --reuse will shorten it")
        return estimate_work(self.ways, self.chosen.way, self.source, self.output, self._maker)

    def identity(self) -> Json | None:
        if (inputs := self.source.identity()) is None:
            return None
        options = {name: value for name, value in vars(self.options).items() if name not in _NOT_IN_IDENTITY}
        options |= {"task": self.task.name, "output_column": self._column.name}
        names = {"documents' paths": self.source.document_paths}
        if self.options.source_columns:
            options["source_columns"], names["input's names"] = True, self.source.file_names
        model, rules = self._folder.identity(with_files=True), sorted(self.task.model.rules)
        return {
            "input": inputs,
            "model": model,
            "rules": rules,
            "options": options,
            READING: self.source.rules,
            **{key: checksum for key, checksum in names.items() if checksum},
        }

    def columns(self) -> Mapping[str, Any]:
        return self._columns

    def inputs_done(self, finished: int) -> int:
        return self._maker.inputs_done(finished)

    def describe_done(self, done: int) -> str:
        return f"{done:,} {'chunks' if self.options.chunk else 'rows'}"

    def work(self, done: int, receipt: Receipt) -> None:
        if self._earlier:
            self.stopwatch.switch("index")
            self._earlier.index()
        repeats = Repeats(self.output.folder)
        recall = Recall(
            self.task, self.ways.max_items, repeats, self._earlier.find if self._earlier else None
        )
        self._texts = TextCheck(self._reading, self._columns if self.output.is_parquet else None)

        def begin_chunk(fields: dict[str, Any]) -> Reading:
            self.stopwatch.switch("tokenize")
            return recall.begin_chunk(fields)

        # A generator would hold on to a large row.
        read = map(self._screened, self.source.read(skip=self.inputs_done(done)))
        rows = self._maker.rows(read, begin_chunk)
        escaped_before = self.tally["escaped"]
        with closing(repeats), closing(self.waves(rows, done, receipt, recall)) as waves:
            for wave in waves:
                self._write(wave)
                self.tally["escaped"] = escaped_before + self.output.escaped
                self.checkpoint()

    def publish(self, receipt: Receipt) -> None:
        try:
            self._rejections.refuse_if_most(
                self.tally["rejected"], self.tally["rows"] + self._maker.empty_rows
            )
        except InputError:
            self.output.abandon()
            raise
        self.tally["blank_lines"] = self.source.blank_lines
        if empty := self._maker.empty_rows:
            self.report.note(
                f"{empty:,} of the input's texts {'is' if empty == 1 else 'are'} empty, and gave no chunk"
            )
        if self.tally["truncated"] and self.source.document_paths and takes_chunks(self.task):
            self.report.note(
                f"{self.tally['truncated']:,} of the documents were cut short: "
                f"--chunk {self.task.max_length} reads them whole, with a row for each chunk"
            )
        if self.tally["escaped"]:
            self.report.note(escaped_note(self.tally["escaped"], self.options.output))
        self.output.finish(dict(self.tally))
        self.report.note(*self.source.notes)

    def _record(self) -> Json:
        return self._origin.record(holds_texts=not self.tally[_WITHOUT_TEXT])

    def _screened(self, row: Row | BadRow) -> Row | BadRow:
        return self.task.screened(row) if isinstance(row, Row) else row

    def _write(self, wave: Sequence[RowResult]) -> None:
        tally = self.tally
        for finished in wave:
            row = finished.row
            self._maker.written()
            if not isinstance(row, BadRow):
                self.output.write(row, finished.result)
                tally["rows"] += 1
                tally["tokens"] += finished.tokens
                tally["truncated"] += finished.truncated
                if finished.result is not None and not self._texts.holds_text(row):
                    tally[_WITHOUT_TEXT] += 1
                tally["reused"] += finished.reused
                tally["replaced"] += row.replaced
            elif self.skips_bad_rows:
                self.output.reject(row)
                self._rejections.add(row)
                tally["rejected"] += 1
            else:
                raise row.error()
