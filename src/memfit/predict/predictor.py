"""`load`: a model kept in memory, for rows that a Python program already holds."""

import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from types import TracebackType
from typing import Any, Self

from memfit.errors import MemfitError
from memfit.job.job import Job
from memfit.job.thread_pool import off_pool
from memfit.memory.allocator import trim
from memfit.memory.budget import resolve_budget
from memfit.models.folder import Checksums
from memfit.predict.choice import find_task
from memfit.predict.footprint import PredictWays
from memfit.predict.options import LoadOptions
from memfit.predict.pipeline import Pipeline, RowResult
from memfit.tables.fields import python_rows
from memfit.tables.rows import ReadOptions, Row


class Predictor:
    """A loaded model; `memfit.load` makes one. Its memory is freed when it is dropped or closed.

    `counts` has a receipt's counts, over all calls: `truncated` is the number of rows that were cut.
    A pickled Predictor holds no weights. It loads the same files at its first `predict`, or raises.
    """

    def __init__(self, options: LoadOptions, checksums: Checksums | None = None) -> None:
        self.counts = dict.fromkeys(Job.counts, 0)
        self._options, self._checksums = options, checksums
        self._pipeline: Pipeline | None = None
        self._closed, self._loading = False, threading.Lock()

    def predict(self, rows: Iterable[Any]) -> Iterator[Any]:
        """Yield a result for each row, in order, reading ahead by at most two batches.

        A row is a text, a mapping with the task's columns, a pair of texts for `qa` and `rerank`, or a
        list of words for `ner`. A result is what the command adds to a row; an embedding is a float32
        array, and a null text gives None.
        """
        pipeline = self._loaded()
        pipeline.folder.check_unchanged(only_weights=True)
        # The rows are the caller's own objects, so there is no room to keep for them, and no limit.
        options = ReadOptions(pipeline.ways.task.wanted, max_row_bytes=1 << 31)
        return self._results(pipeline, python_rows(rows, options))

    def _results(self, pipeline: Pipeline, rows: Iterator[Row]) -> Iterator[Any]:
        task = pipeline.ways.task
        with closing(pipeline.run(rows)) as waves:
            for wave in waves:
                for finished in wave:
                    self._count(finished, task.max_length)
                    result = finished.result
                    yield list(result) if task.column.shape == "records" and result is not None else result

    def _count(self, finished: RowResult, max_length: int) -> None:
        self.counts["replaced"] += isinstance(finished.row, Row) and finished.row.replaced
        self.counts["truncated"] += finished.truncated
        if finished.truncated and self.counts["truncated"] == 1:
            warnings.warn(
                f"a text was cut to {max_length:,} tokens, the most that this Predictor reads: split long "
                'texts, or raise max_length if the model allows. `counts["truncated"]` counts such rows',
                stacklevel=3,
            )

    def _loaded(self) -> Pipeline:
        self._require_open()
        if self._pipeline is None:
            with self._loading:
                self._pipeline = self._pipeline or self._load()
        return self._pipeline

    def _load(self) -> Pipeline:
        budget, (task, backend) = resolve_budget(self._options.budget), find_task(self._options)
        folder = task.model.folder
        held = folder.download_in_memory(task.weight_files)
        ways = PredictWays(task, backend, self._options.thread_count, max_row_bytes=None, held=held)
        plan = ways.plan(budget)
        plan.require_fit(task.model.name)
        folder.fetch_weights(task.weight_files)
        folder.require(self._checksums or {})
        # No meter: between two results the caller's own memory grows, and nothing tells it from ours.
        pipeline = Pipeline(ways, plan)
        self._release = weakref.finalize(self, off_pool, pipeline.close)
        if folder.hub:  # a pickle names the very model that was loaded
            self._options = replace(self._options, revision=folder.hub.snapshot.name)
        else:
            self._options = replace(self._options, model=str(folder.path))
        return pipeline

    def _require_open(self) -> None:
        if self._closed:
            raise MemfitError("this Predictor has been closed: call memfit.load again")

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling loads nothing: an error there would kill a pool's worker, and hang the pool."""
        self._require_open()
        self._checksums = self._checksums or self._loaded().folder.checksums()
        return Predictor, (self._options, self._checksums)

    def close(self) -> None:
        self._closed = True
        if self._pipeline:
            self._pipeline = None
            self._release()
            trim()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()


def run_load(options: LoadOptions) -> Predictor:
    predictor = Predictor(options)
    predictor._loaded()
    return predictor
