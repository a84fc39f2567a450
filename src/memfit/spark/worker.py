"""`predict` on a DataFrame: the Python worker's half. It keeps one model loaded, from task to task."""

import gc
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql.pandas.types import from_arrow_type
from pyspark.sql.types import StructField

from memfit.errors import DoesNotFit, InputError
from memfit.job.children import Json
from memfit.memory.allocator import trim
from memfit.memory.meter import Meter, process_bytes
from memfit.memory.plan import Plan
from memfit.memory.sizes import MIB, format_size, round_up
from memfit.models.folder import Checksums
from memfit.predict.choice import find_task
from memfit.predict.footprint import PredictWay, PredictWays
from memfit.predict.options import LoadOptions
from memfit.predict.pipeline import Pipeline, RowResult
from memfit.spark.room import Room
from memfit.spark.session import BATCH_SETTING, Batches
from memfit.spark.shares import Executors
from memfit.spark.shipping import Address
from memfit.tables.formats.arrow import objects  # noqa: F401 - imported before the baseline is measured
from memfit.tables.open import open_source
from memfit.tables.output.builders import builder_for
from memfit.tables.output.parquet_types import result_type
from memfit.tables.rows import BadRow, InputColumn, ReadOptions, ResultColumn, Row

# The oldest and the newest batch with rows in flight, and the one that is arriving. Those between them are
# charged to their rows.
BATCHES_HELD = 3
_READING_BYTES = 4 * MIB  # a window of rows, and Arrow's code as it is paged in
_OUTPUT_BYTES = MIB
# A worker grows by up to 4 MiB in its first task. The budget that a new one names must work on it afterwards.
_GROWTH_BYTES = 6 * MIB


@dataclass(frozen=True)
class ModelRequest:
    """All that the loaded model depends on."""

    model: Address
    options: LoadOptions
    executors: Executors
    batch_bytes: int
    max_row_bytes: int
    commit: str | None = None  # of a model on the hub, once one executor has said what the revision means
    checksums: Checksums | None = None  # of a folder's files, as that executor found them


@dataclass(frozen=True)
class RowsRead:
    places: Mapping[str, int]  # of each role's column
    kept: int  # the first so many columns go back
    skip_bad_rows: bool


@dataclass(frozen=True)
class _Loaded:
    key: object
    request: ModelRequest
    pipeline: Pipeline


_loaded: _Loaded | None = None


def describe(request: ModelRequest) -> Json:
    """What the driver needs to know of the task. Raises if it does not fit."""
    pipeline = _reuse(request)
    task = pipeline.ways.task if pipeline else _plan(request)[0].task
    folder = task.model.folder
    is_one_commit = folder.hub and not folder.base
    checksums = _loaded.request.checksums if _loaded else None if is_one_commit else folder.checksums()
    return {
        "task": task.name,
        "wanted": [[asdict(column) for column in alternative] for alternative in task.wanted],
        "field": StructField(task.column.name, from_arrow_type(_result_type(task.column))).jsonValue(),
        "commit": folder.hub and folder.hub.snapshot.name,
        "checksums": checksums,
    }


def predict_batches(request: ModelRequest, reading: RowsRead, batches: Batches) -> Batches:
    partition, before_bytes = _Partition(request, reading), process_bytes()
    if (first := next(batches, None)) is not None:  # an empty partition needs no model
        partition.pending.append(first)
        del first
        arrived_bytes = max(0, process_bytes() - before_bytes)
        yield from partition.run(_reuse(request) or _load(request, arrived_bytes), batches)


def unload() -> None:
    global _loaded
    if _loaded:
        _loaded.pipeline.close()
        _loaded = None
        gc.collect()
        trim()


def task_threads(given: int | None) -> int:
    context = TaskContext.get()
    return given or max(1, int(context.cpus()) if context else 1)


def _key(request: ModelRequest) -> object:
    pinned = replace(request.options, threads=task_threads(request.options.threads))
    return request.model, pinned, request.executors, request.batch_bytes, request.max_row_bytes


def _reuse(request: ModelRequest) -> Pipeline | None:
    """Another model is unloaded; so is this one, if other tasks' leavings have used up its room."""
    if _loaded and _loaded.key == _key(request) and not _loaded.pipeline.excess_bytes():
        files = request.commit, request.checksums
        if files in ((None, None), (_loaded.request.commit, _loaded.request.checksums)):
            with suppress(InputError):
                _loaded.pipeline.folder.check_unchanged()
                return _loaded.pipeline
    unload()
    return None


def _plan(request: ModelRequest, arrived_bytes: int = 0) -> tuple[PredictWays, Plan[PredictWay]]:
    """`arrived_bytes` came with the first batch. Counted twice, they would outgrow the named budget."""
    threads = task_threads(request.options.threads)
    revision = request.commit or request.options.revision
    task, backend = find_task(replace(request.options, model=request.model.resolve(), revision=revision))
    task.model.folder.require(request.checksums or {})
    trim()
    room = Room(request.options.budget, request.executors, threads)
    batch_bytes = request.batch_bytes + request.max_row_bytes  # the row that fills a batch is in it
    held = {
        "Python and libraries": process_bytes() - min(arrived_bytes, batch_bytes + _READING_BYTES),
        "Spark's batches": BATCHES_HELD * batch_bytes,
        "file buffers": _READING_BYTES + 2 * _OUTPUT_BYTES,
    }
    ways = PredictWays(task, backend, threads, request.max_row_bytes, held)
    plan = ways.plan(room.budget)
    try:
        named_bytes = plan.smallest_budget_bytes + _GROWTH_BYTES
        replace(plan, smallest_budget_bytes=named_bytes).require_fit(task.model.name)
    except DoesNotFit as error:
        raise room.advised(error) from None
    return ways, plan


def _load(request: ModelRequest, arrived_bytes: int) -> Pipeline:
    global _loaded
    ways, plan = _plan(request, arrived_bytes)
    ways.task.model.folder.fetch_weights(ways.task.weight_files)
    _loaded = _Loaded(_key(request), request, Pipeline(ways, plan, Meter(whole_process=True)))
    planned, budget = format_size(plan.footprint.peak_bytes), format_size(plan.budget_bytes)
    print(f"memfit: loaded {ways.task.model.name}; planned {planned}, budget {budget}", file=sys.stderr)
    return _loaded.pipeline


def _result_type(column: ResultColumn) -> Any:
    kind = result_type(column)
    return pa.list_(kind.value_type) if pa.types.is_fixed_size_list(kind) else kind  # Spark has no such type


class _Partition:
    """Rows flow through the pipeline across batches; the kept columns go back as slices, never copied."""

    def __init__(self, request: ModelRequest, reading: RowsRead) -> None:
        self._request, self._reading = request, reading
        self.pending: deque[Any] = deque()  # the batches, from the first row that has no result yet
        self._done = 0

    def run(self, pipeline: Pipeline, batches: Batches) -> Batches:
        self._results = builder_for(_result_type(pipeline.ways.task.column))
        with closing(pipeline.run(self._rows(pipeline, batches))) as waves:
            for wave in waves:
                yield from self._answer(wave)

    def _rows(self, pipeline: Pipeline, batches: Batches) -> Iterator[Row | BadRow]:
        places = self._reading.places
        wanted = tuple(InputColumn(role, role, "", words=role == "tokens") for role in places)
        options = ReadOptions((wanted,), (), max_row_bytes=self._request.max_row_bytes, skip_bad_rows=True)
        batch = self.pending.pop()
        while batch is not None:
            if len(batch):
                self.pending.append(batch)
                share_bytes = self._weigh(batch, pipeline) // len(batch)
                fields = pa.RecordBatch.from_arrays(list(map(batch.column, places.values())), list(places))
                with closing(open_source([fields], options)) as source:
                    for row in source.read():
                        if isinstance(row, Row):
                            row.held_bytes += share_bytes
                            row = pipeline.ways.task.screened(row)
                        yield row
                        del row
                del fields, source
            del batch
            batch = next(batches, None)

    def _weigh(self, batch: Any, pipeline: Pipeline) -> int:
        size_bytes: int = batch.get_total_buffer_size()
        spare_bytes = size_bytes - self._request.batch_bytes - self._request.max_row_bytes
        plan = pipeline.plan
        if (needed := plan.footprint.peak_bytes + BATCHES_HELD * spare_bytes) > plan.budget_bytes:
            raise DoesNotFit(
                f"Spark sent a batch of {format_size(size_bytes)}, more than was planned for: raise "
                "max_row_bytes to the size of the largest row, or leave large columns out with keep_columns; "
                f"and do not raise {BATCH_SETTING} after calling predict",
                round_up(needed),
            )
        return size_bytes

    def _answer(self, wave: Sequence[RowResult]) -> Batches:
        count = size_bytes = 0
        for finished in wave:
            self._done += 1
            if isinstance(finished.row, BadRow):
                self._reject(finished.row)
            count, size_bytes = count + 1, size_bytes + self._results.append(finished.result)
            if count == len(self.pending[0]) or size_bytes >= _OUTPUT_BYTES:
                yield self._take(count)
                count = size_bytes = 0
        if count:
            yield self._take(count)

    def _take(self, count: int) -> Any:
        batch = self.pending.popleft()
        if count < len(batch):
            self.pending.appendleft(batch.slice(count))
        columns = [*batch.slice(0, count).columns[: self._reading.kept], self._results.finish()]
        return pa.RecordBatch.from_arrays(columns, list(map(str, range(len(columns)))))

    def _reject(self, bad: BadRow) -> None:
        context = TaskContext.get()
        place = f"partition {context.partitionId() if context else 0}, row {self._done}"
        problem = f"{place}, which starts {bad.raw[:60]!r}: {bad.reason}"
        if not self._reading.skip_bad_rows:
            raise InputError(f"{problem}. With skip_bad_rows=True, such rows get a null result")
        print(f"memfit: no result for {problem}", file=sys.stderr)
