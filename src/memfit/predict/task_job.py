"""What `predict` and `evaluate` share: planning a task over an input's rows, and running it."""

from collections.abc import Generator, Iterable
from contextlib import closing

from memfit.job.job import Job
from memfit.memory.allocator import trim
from memfit.memory.footprint import Parts
from memfit.memory.receipt import Receipt
from memfit.predict.footprint import PredictWays
from memfit.predict.pipeline import Pipeline, RowResult
from memfit.predict.recall import Recall
from memfit.predict.tasks.task import Task
from memfit.runtime.backend import Backend
from memfit.tables.open import Source
from memfit.tables.rows import BadRow, Row, Scan


class TaskJob(Job):
    """The calls come in the order in which they stand here."""

    task: Task
    backend: Backend
    source: Source

    @property
    def peak_with_children_bytes(self) -> int:
        return self.task.model.folder.peak_with_download_bytes

    def inputs_done(self, finished: int) -> int:
        """Of the input's rows, once so many have come out of the pipeline."""
        return finished

    def scan_input(self, need_columns: bool = False) -> Scan:
        """One pass checks every row, and finds the largest, which the plan is for."""
        with self.stopwatch.stage("check"):
            self.scan = self.source.scan(need_columns, self.room_bytes)
            trim()
        return self.scan

    def plan_task(
        self,
        max_row_bytes: int,
        own: Parts,
        phases: dict[str, Parts],
        buffer_bytes: int = 0,
        before_loading: Parts | None = None,
    ) -> Receipt:
        """The job holds `own` and `buffer_bytes` besides the model and the input."""
        task = self.task
        download = task.model.folder.download_in_memory(task.weight_files)
        self.tmpfs_bytes = sum(download.values())
        held = {
            "Python and libraries": self.meter.baseline_bytes,
            "file buffers": self.source.buffer_bytes + buffer_bytes,
            **download,
            **own,
        }
        threads, largest_bytes = self.options.thread_count, self.scan.largest_row_bytes
        self.ways = PredictWays(
            task, self.backend, threads, max_row_bytes, held, phases, largest_bytes, before_loading or {}
        )
        self.chosen = self.ways.plan(self.budget)
        details = {"task": task.name, **self.backend.describe(self.chosen.way.layout)}
        return self.accept(self.chosen, details, task.model.name)

    def waves(
        self, rows: Iterable[Row | BadRow], done: int, receipt: Receipt, recall: Recall | None = None
    ) -> Generator[list[RowResult], None, None]:
        """Loads the model, and gives the rows that come after the first `done`, as `Pipeline.run` does."""
        self.stopwatch.switch("load")
        self.task.model.folder.fetch_weights(self.task.weight_files, show_progress=self.report.on_terminal)
        with (
            closing(Pipeline(self.ways, self.chosen, self.meter)) as pipeline,
            self.report.progress(
                self.scan.rows, self.inputs_done(done), self.meter, self.budget.limit_bytes
            ) as gauge,
            closing(pipeline.run(rows, self.stopwatch, recall=recall)) as waves,
        ):
            for wave in waves:
                yield wave
                gauge.show(self.inputs_done(done := done + len(wave)))
        if pipeline.sheds:
            receipt.plan["after_shedding"] = self.backend.describe(pipeline.way.layout)
            self.report.note("memory came near the budget, so the job went on with smaller buffers")
