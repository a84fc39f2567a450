"""Streams rows through a task and a backend, in order, within a plan.

The calling thread reads, tokenizes and writes while the backend's threads run the wave before.
"""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from memfit.errors import spelled
from memfit.memory.allocator import trim
from memfit.memory.meter import Meter
from memfit.memory.plan import Plan
from memfit.memory.receipt import Stopwatch
from memfit.memory.sizes import MIB
from memfit.predict.footprint import RUNNING, PredictWay, PredictWays
from memfit.predict.recall import Recall, Recalled
from memfit.predict.tasks.task import Reading, ResultTooLarge, Task
from memfit.runtime.backend import TextWave
from memfit.tables.fields import bad_row
from memfit.tables.rows import HELD_FACTOR, BadRow, Row
from memfit.tokenize.tokenizer import TokenSequence

# Of our own records of a row and of a sequence, and of a sequence's ids for each token.
_ROW_BYTES, _SEQUENCE_BYTES, _TOKEN_BYTES = 192, 320, 4
_NEAR_BUDGET = 0.97


@dataclass(slots=True)
class RowResult:
    row: Row | BadRow
    result: Any = None
    tokens: int = 0
    truncated: bool = False
    reused: bool = False


@dataclass
class _Load:
    """A wave's sequences, and the rows that end in it."""

    sequences: list[TokenSequence] = field(default_factory=list)
    owners: list[tuple[Reading, Any]] = field(default_factory=list)
    rows: list[tuple[RowResult, Reading | None]] = field(default_factory=list)
    tokens: int = 0
    held_bytes: int = 0
    wave: TextWave | None = None


class Pipeline:
    """A loaded task. Each call of `run` is one stream of rows."""

    def __init__(self, ways: PredictWays, plan: Plan[PredictWay], meter: Meter | None = None) -> None:
        self.ways, self.plan, self.meter = ways, plan, meter
        self.way = plan.way
        self.sheds = 0
        self.folder = ways.task.model.folder
        self.folder.check_unchanged()
        ways.task.load_tokenizer()
        trim()
        self.runner = ways.backend.open(ways.task, self.way.layout)
        try:
            ways.task.keep_head(self.way.layout.resident)
            self.folder.check_unchanged()  # what was loaded is what was planned
        except BaseException:
            self.close()
            raise
        trim()

    def run(
        self,
        rows: Iterable[Row | BadRow],
        stopwatch: Stopwatch | None = None,
        few: bool = False,
        task: Task | None = None,
        recall: Recall | None = None,
    ) -> Generator[list[RowResult], None, None]:
        """The finished rows, a wave at a time. A list is emptied once the next is asked for.

        `few` says that the rows are about one wave's worth, which should not be split to start sooner.
        `task` is a copy of the loaded one, with this stream's own options. `recall` spares it some rows.
        """
        stream = _Stream(self, stopwatch or Stopwatch("read"), few, task or self.ways.task, recall)
        try:
            yield from stream.run(rows)
        finally:
            stream.cancel()

    def close(self) -> None:
        self.runner.close()

    def excess_bytes(self) -> int:
        """How far memory has gone past what was planned, towards the budget."""
        if self.meter is None:
            return 0
        planned = self.plan.footprint.during(RUNNING) - MIB
        ceiling = max(planned, int(_NEAR_BUDGET * self.plan.budget_bytes))
        if self.meter.used_bytes() <= ceiling:
            return 0
        trim()
        return max(0, self.meter.used_bytes() - ceiling)


class _Stream:
    def __init__(
        self, pipeline: Pipeline, stopwatch: Stopwatch, few: bool, task: Task, recall: Recall | None
    ) -> None:
        self._pipeline, self._stopwatch, self._recall = pipeline, stopwatch, recall
        self._task, self._runner = task, pipeline.runner
        self._filling, self._running = _Load(), _Load()
        # The first wave is small, so that the threads start at once.
        layout = self._pipeline.way.layout
        first_tokens = layout.threads * pipeline.ways.backend.tile_tokens
        self._wave_tokens = layout.wave_tokens if few else min(first_tokens, layout.wave_tokens)

    def run(self, rows: Iterable[Row | BadRow]) -> Iterator[list[RowResult]]:
        self._stopwatch.switch("read")
        for row in rows:
            held_bytes = row.held_bytes if isinstance(row, Row) else 4 * len(row.raw) + 512
            if held_bytes <= HELD_FACTOR * self._pipeline.way.ordinary_row_bytes:
                yield from self._add(row, held_bytes)
            else:  # the plan has room for one such row
                yield from self._add(row, held_bytes=0)
                yield from self._drain()
            del row
            self._stopwatch.switch("read")
        yield from self._drain()

    def cancel(self) -> None:
        for load in (self._running, self._filling):
            if load.wave:
                load.wave.cancel()

    def _add(self, row: Row | BadRow, held_bytes: int) -> Iterator[list[RowResult]]:
        self._stopwatch.switch("tokenize")
        task, finished, reading = self._task, RowResult(row), None
        if isinstance(row, Row) and None not in row.fields.values():
            if self._recall:
                reading, more_bytes = self._recall.begin(row)
                held_bytes += more_bytes
            else:
                reading = task.begin(row.fields, self._pipeline.ways.max_items)
            for sequence, note in reading.sequences():
                length = len(sequence.ids)
                if self._filling.tokens + length > self._wave_tokens or self._is_heavy():
                    yield from self._turn()
                    self._stopwatch.switch("tokenize")
                load = self._filling
                load.sequences.append(sequence)
                load.owners.append((reading, note))
                load.tokens += length
                load.held_bytes += _SEQUENCE_BYTES + task.sequence_bytes
                load.held_bytes += length * (_TOKEN_BYTES + task.token_bytes)
                finished.tokens += length
        self._filling.rows.append((finished, reading))
        self._filling.held_bytes += _ROW_BYTES + held_bytes
        if self._is_heavy():
            yield from self._turn()

    def _is_heavy(self) -> bool:
        return self._filling.held_bytes >= self._pipeline.way.wave_row_bytes

    def _turn(self) -> Iterator[list[RowResult]]:
        """Start the wave that has filled, and finish the one before it."""
        self._filling.wave = self._runner.submit(self._filling.sequences, self._task)
        self._wave_tokens = self._pipeline.way.layout.wave_tokens
        yield from self._finish_running()
        self._running, self._filling = self._filling, _Load()
        pipeline = self._pipeline
        if excess := pipeline.excess_bytes():
            # A few MiB more than the excess, or the next wave would find the job just as near.
            leaner = pipeline.ways.leaner(pipeline.way, excess + 4 * MIB)
            if leaner != pipeline.way:
                pipeline.way, pipeline.sheds = leaner, pipeline.sheds + 1
                self._wave_tokens = leaner.layout.wave_tokens
                self._runner.release(leaner.layout)
                self._task.keep_head(leaner.layout.resident)

    def _drain(self) -> Iterator[list[RowResult]]:
        yield from self._turn()
        yield from self._finish_running()

    def _finish_running(self) -> Iterator[list[RowResult]]:
        load = self._running
        if load.wave is None:
            return
        self._stopwatch.switch("model")
        outputs = load.wave.result()
        self._pipeline.folder.check_unchanged(only_weights=True)
        self._stopwatch.switch("decode")
        for (reading, note), output in zip(load.owners, outputs, strict=True):
            reading.absorb(note, output)
        finished = [_conclude(*row) for row in load.rows]
        for held in (outputs, load.owners, load.rows, load.sequences):
            held.clear()
        self._running = _Load()
        self._stopwatch.switch("write")
        yield finished
        finished.clear()


def _conclude(finished: RowResult, reading: Reading | None) -> RowResult:
    if reading is not None:
        try:
            finished.result, finished.truncated = reading.result(), reading.truncated
            if isinstance(reading, Recalled):
                finished.tokens, finished.reused = reading.tokens, True
        except ResultTooLarge as error:
            assert isinstance(finished.row, Row)
            finished.row = bad_row(finished.row, f"{error}: split it, or raise {spelled('max_row_bytes')}")
    return finished
