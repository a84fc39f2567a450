"""The ways to run a task over a stream of rows, and the footprint of each."""

from collections import Counter
from copy import copy
from dataclasses import dataclass, field, replace

from memfit.job.options import USUAL_LENGTH, advise_shorter
from memfit.memory.budget import Budget
from memfit.memory.footprint import Footprint, Parts
from memfit.memory.plan import Plan, make_plan
from memfit.memory.sizes import KIB, MIB
from memfit.models.hub import DOWNLOAD_BYTES
from memfit.predict.tasks.task import Task
from memfit.runtime.backend import Backend
from memfit.runtime.encoder.backend import EncoderBackend
from memfit.runtime.runner import Layout
from memfit.tables.rows import BYTES_PER_VALUE, HELD_FACTOR, PEAK_FACTOR, room_for_row, row_room_name
from memfit.tokenize.tokenizer import TOKENIZING_BYTES

RUNNING = "running"

# A row up to one of these sizes may flow with the others. A larger one is finished before the next row is
# read, so the plan needs room for only one.
_ORDINARY_ROW_BYTES = (512 * KIB, 64 * KIB)
# A wave closes early once its rows and results take this much for each token that it could hold.
_ROW_BYTES_A_TOKEN = 96
# Python's own allocator, and library code that is paged in as it first runs.
_SLACK_BYTES = 3 * MIB


@dataclass(frozen=True)
class PredictWay:
    layout: Layout
    ordinary_row_bytes: int
    vector_bytes: int = 0  # of each token, where a task keeps its states

    @property
    def wave_row_bytes(self) -> int:
        """What the rows, tokens and results of one wave may take."""
        layout = self.layout
        rows = max(_ROW_BYTES_A_TOKEN * layout.wave_tokens, 2 * layout.threads * self.ordinary_row_bytes)
        return rows + self.vector_bytes * layout.wave_tokens


@dataclass
class PredictWays:
    """Pure arithmetic, once the tokenizer's files have been sized."""

    task: Task
    backend: Backend
    threads: int
    max_row_bytes: int | None  # None where the rows are the caller's own objects
    held: Parts = field(default_factory=dict)  # what the job holds besides the model
    phases: dict[str, Parts] = field(default_factory=dict)  # and what it does when the model is idle
    largest_row_bytes: int | None = None  # if the input has been scanned
    before_loading: Parts = field(default_factory=dict)  # by phase: work that has the model's room

    def __post_init__(self) -> None:
        folder, self._tokenizer = self.task.model.folder, self.task.tokenizer_cost()
        is_cached = folder.download_bytes(self.task.weight_files) is None
        self._downloads = bool(folder.peak_with_download_bytes) or not is_cached
        self._row_bytes = limit = self.max_row_bytes or _ORDINARY_ROW_BYTES[0]
        if self.largest_row_bytes is not None:
            self._row_bytes = limit = room_for_row(self.largest_row_bytes, limit)
        sizes = sorted({limit, *(min(size, limit) for size in _ORDINARY_ROW_BYTES)}, reverse=True)
        # The sort is stable, so among equally fast ways the one that takes larger rows comes first.
        layouts = sorted(self.backend.layouts(self.threads), key=self.backend.speed, reverse=True)
        self.all = [PredictWay(layout, size, self.task.vector_bytes) for layout in layouts for size in sizes]

    def plan(self, budget: Budget) -> Plan[PredictWay]:
        plan = replace(make_plan(self.all, self.footprint, budget), device=self.backend.device_plan)
        return plan if plan.fits else replace(plan, advice=self._shorter_texts(budget))

    def _shorter_texts(self, budget: Budget) -> str:
        """A --max-length that needs less. It changes results, so it is only ever advised."""
        length = self.task.max_length
        if length <= USUAL_LENGTH or not isinstance(self.backend, EncoderBackend):
            return advise_shorter(length)
        shorter = copy(self)
        shorter.task = copy(self.task)
        while length > USUAL_LENGTH:
            shorter.task.max_length = length = 1 << ((length - 1).bit_length() - 1)
            shorter.backend = self.backend.for_length(length)
            needed_bytes = make_plan(self.all, shorter.footprint, budget).smallest_budget_bytes
            if needed_bytes <= budget.limit_bytes:
                break
        fate = "read in windows" if hasattr(self.task, "overlap") else "cut"
        return (
            f"give --max-length {length}, which needs {needed_bytes // MIB}MiB: it is now "
            f"{self.task.max_length:,} tokens, and longer texts are {fate}"
        )

    def footprint(self, way: PredictWay) -> Footprint:
        model = Counter(self.backend.held(way.layout))
        model.update(
            runtime=_SLACK_BYTES,
            tokenizer=self._tokenizer.held_bytes + TOKENIZING_BYTES,
            weights=self.task.head_bytes + self.task.resident_head_bytes * way.layout.resident,
        )
        # The tokenizer is loaded before the weights, and a download comes before both: they have that room.
        phases = {
            **self.phases,
            "loading the tokenizer": {"tokenizer": max(0, self._tokenizer.loading_bytes - model["weights"])},
            "loading the weights": {"weights": self.backend.loading_bytes(way.layout)},
            RUNNING: self._running(way),
        }
        for phase, size_bytes in self.before_loading.items():
            phases[phase] = {phase: max(0, size_bytes - model.total())}
        if self._downloads:
            phases["downloading"] = {"download": max(0, DOWNLOAD_BYTES - model.total())}
        return Footprint({**self.held, **model}, phases)

    def leaner(self, way: PredictWay, saving_bytes: int) -> PredictWay:
        """The fastest way that runs in at least `saving_bytes` less; failing that, the leanest."""
        # A running job can give up threads and resident weights, but not take them.
        resident, threads = way.layout.resident, way.layout.threads
        ways = [one for one in self.all if one.layout.resident <= resident and one.layout.threads <= threads]
        room_bytes = self._running_bytes(way) - saving_bytes
        fitting = next((one for one in ways if self._running_bytes(one) <= room_bytes), None)
        return fitting or min(ways, key=self._running_bytes)

    def _running_bytes(self, way: PredictWay) -> int:
        return self.footprint(way).during(RUNNING)

    def _running(self, way: PredictWay) -> dict[str, int]:
        task = self.task
        # One wave runs while the next one fills, and each may be over its allowance by its last row.
        rows = 2 * (way.wave_row_bytes + task.sequence_bytes + task.token_bytes * task.max_length)
        parts = dict(self.backend.running(way.layout, task))
        if self.max_row_bytes:
            ordinary, largest = way.ordinary_row_bytes, self._row_bytes
            rows += (2 * HELD_FACTOR + PEAK_FACTOR) * ordinary + self._items_bytes(ordinary)
            if ordinary < largest:
                room_bytes = PEAK_FACTOR * largest + self._items_bytes(largest)
                parts[row_room_name(largest, self.max_row_bytes)] = room_bytes
        return parts | {"rows in flight": rows}

    def _items_bytes(self, row_bytes: int) -> int:
        """A result that grows with its row has at most an item for each byte, up to the limit."""
        return self.task.item_bytes * min(row_bytes, self.max_items)

    @property
    def max_items(self) -> int:
        return self.max_row_bytes // BYTES_PER_VALUE if self.max_row_bytes else 1 << 62
