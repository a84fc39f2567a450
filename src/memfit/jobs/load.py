"""`load`: a model kept in memory, for rows that a Python program already holds."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import closing
from types import TracebackType
from typing import Any, Self

from memfit.errors import MemfitError
from memfit.files.fields import python_rows
from memfit.files.rows import ReadOptions, Row
from memfit.jobs.flags import Flags, thread_count
from memfit.jobs.options import check_flags, find_task
from memfit.jobs.pipeline import Pipeline
from memfit.jobs.ways import Ways
from memfit.memory.budget import resolve_budget


class Predictor:
    """A loaded model; `memfit.load` makes one. Its memory is freed when it is dropped or closed."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._close = weakref.finalize(self, pipeline.close)

    def predict(self, rows: Iterable[Any]) -> Iterator[Any]:
        """Yield a result for each row, in order, reading ahead by at most two batches.

        A row is a text, a mapping with the task's columns, a pair of texts for `qa` and `rerank`, or a
        list of words for `ner`. A result is what the command adds to a row; an embedding is a float32
        array, and a null text gives None.
        """
        if not self._close.alive:
            raise MemfitError("this Predictor has been closed: call memfit.load again")
        # The rows are the caller's own objects, so there is no room to keep for them, and no limit.
        options = ReadOptions(self._pipeline.ways.task.wanted, max_row_bytes=1 << 31)
        return self._results(python_rows(rows, options))

    def _results(self, rows: Iterator[Row]) -> Iterator[Any]:
        is_list = self._pipeline.ways.task.column.shape == "records"
        with closing(self._pipeline.run(rows)) as waves:
            for wave in waves:
                for finished in wave:
                    result = finished.result
                    yield list(result) if is_list and result is not None else result

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._close()


def run_load(flags: Flags) -> Predictor:
    flags = check_flags(flags)
    budget, (task, backend) = resolve_budget(flags["budget"]), find_task(flags)
    ways = Ways(task, backend, thread_count(flags), max_row_bytes=None)
    plan = ways.plan(budget)
    plan.require_fit(task.model.name)
    task.model.folder.fetch_weights(task.weight_files)
    # No meter: between two results the caller's own memory grows, and nothing tells it from ours.
    return Predictor(Pipeline(ways, plan))
