"""`evaluate`: how many of the entities in tagged sentences a model finds."""

from contextlib import closing
from typing import Any

from memfit.errors import InputError
from memfit.job.job import Job
from memfit.memory.sizes import KIB
from memfit.predict.choice import find_task
from memfit.predict.dry_run import estimate_work
from memfit.predict.footprint import PredictWays
from memfit.predict.options import LoadOptions
from memfit.predict.pipeline import Pipeline, RowResult
from memfit.predict.tasks.ner import Ner
from memfit.predict.tasks.tagger import Tagger
from memfit.tables.columns import wanted_columns
from memfit.tables.open import Source, open_source
from memfit.tables.options import input_list
from memfit.tables.rejections import Rejections
from memfit.tables.rows import BadRow, ReadOptions
from memfit.tokenize.tags import UNNAMED
from memfit.train.gold import Gold
from memfit.train.options import EvaluateOptions
from memfit.train.scores import Scores, unknown_labels_note

_LABEL_BYTES = 2 * KIB  # its counts, and its scores as JSON


def run_evaluate(options: EvaluateOptions, *, whole_process: bool) -> dict[str, Any]:
    """The scores, which a dry run leaves empty."""
    job = _Evaluation(options, whole_process)
    with closing(open_source(input_list(options.inputs), job.reading, one_split=True)) as source:
        return job.run(source)


class _Evaluation(Job):
    def __init__(self, options: EvaluateOptions, whole_process: bool) -> None:
        super().__init__(options, whole_process)
        task, self._backend = find_task(options.part(LoadOptions), must_tag=True)
        assert isinstance(task, Ner | Tagger)
        self._labels = {tag.label for tag in task.tags if tag.label}
        self._task, self._gold, self._scores = task, Gold(self._labels), Scores()
        self.reading = ReadOptions.of(
            options, wanted_columns(options.word_column, options.tag_column, named=True), ()
        )
        self._rejections = Rejections()

    @property
    def peak_with_children_bytes(self) -> int:
        return self._task.model.folder.peak_with_download_bytes

    def run(self, source: Source) -> dict[str, Any]:
        task, model = self._task, self._task.model
        self.begin(inputs=source.paths)
        held = {"Python and libraries": self.meter.baseline_bytes, "file buffers": source.buffer_bytes}
        held["labels"] = len(task.tags) * _LABEL_BYTES
        download = model.folder.download_in_memory(task.weight_files)
        self.tmpfs_bytes = sum(download.values())
        scan = source.scan(False, self.room_bytes)
        sizes = self.options.thread_count, self.reading.max_row_bytes
        ways = PredictWays(
            task, self._backend, *sizes, held | download, largest_row_bytes=scan.largest_row_bytes
        )
        plan = ways.plan(self.budget)
        details = {"task": task.name, **self._backend.describe(plan.way.layout)}
        receipt = self.accept(plan, details, model.name)
        self.report.note(*source.notes)
        if self.options.dry_run:
            details |= estimate_work(ways, plan.way, source, None)
            self.end_dry_run(receipt)
            return {}

        self.stopwatch.switch("load")
        model.folder.fetch_weights(task.weight_files, show_progress=self.report.on_terminal)
        rows = self._gold.rows(source, self.reading.skip_bad_rows)
        with (
            closing(Pipeline(ways, plan, self.meter)) as pipeline,
            self.report.progress(scan.rows, 0, self.meter, self.budget.limit_bytes) as gauge,
            closing(pipeline.run(rows, self.stopwatch)) as waves,
        ):
            for wave in waves:
                self._count(wave)
                gauge.show(self.tally["rows"])
        self._rejections.refuse_if_most(self.tally["rejected"], self.tally["rows"])
        if not self.tally["tokens"]:
            raise InputError("the input has no sentences to score: name a file that has some")
        unknown = self._gold.labels.keys() - self._labels
        if unknown and all(map(UNNAMED.fullmatch, self._labels)):
            raise InputError(
                f"{model.name} calls its tags LABEL_0, LABEL_1 and so on, so none can match the input's: "
                "name them under id2label in its config.json"
            )
        self._scores.respell(self._gold.labels)
        self.report.note(*source.notes, *unknown_labels_note(unknown, "the input", "which the model lacks"))
        if not self._scores.marked:
            self.report.note("every tag in the input is O: name the column of entities with --tag-column")
        receipt = self.save(self.measured(receipt))
        self.report.receipt(receipt, f"scored {self._gold.scheme}{' tags' * self._gold.scheme.isupper()}")
        return self._scores.as_json()

    def _count(self, wave: list[RowResult]) -> None:
        for finished in wave:
            row = finished.row
            if isinstance(row, BadRow):
                if not self.reading.skip_bad_rows:
                    raise row.error()
                self.report.say(f"left out {row.place}: {row.reason}")
                self._rejections.add(row)
                self.tally["rejected"] += 1
                continue
            found = finished.result
            self._scores.add(self._gold.spans(row), zip(found.labels, found.starts, found.ends, strict=True))
            self.tally.update(rows=1, tokens=finished.tokens, replaced=row.replaced)
