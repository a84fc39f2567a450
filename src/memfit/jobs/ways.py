"""The ways to run a task over a stream of rows, and the footprint of each."""

from dataclasses import dataclass, field
from typing import Any

from memfit.backends.encoder.costs import EncoderCosts
from memfit.backends.encoder.encoder import Layout
from memfit.files.rows import BYTES_PER_VALUE, HELD_FACTOR, PEAK_FACTOR
from memfit.memory.footprint import Footprint, Parts
from memfit.memory.sizes import KIB, MIB
from memfit.models.hub import DOWNLOAD_BYTES
from memfit.tasks.task import Task
from memfit.text.tokenizer import TOKENIZING_BYTES
from memfit.text.tokenizer_cost import tokenizer_cost

RUNNING = "running"

# A row up to one of these sizes, or up to the row limit, may flow with the others. For a larger one the
# job drains and frees its buffers, so the room for the largest row costs nothing beside them.
_ORDINARY_ROW_BYTES = (512 * KIB, 64 * KIB)
# A wave closes early once its rows and results take this much for each token that it could hold.
_ROW_BYTES_A_TOKEN = 96
_RESIDENT_TILES_A_THREAD = 4
# Streamed waves gain little past this size, and results come out a wave at a time.
_STATES_BYTES, _STATES_BYTES_A_THREAD, _MOST_WAVE_TOKENS = 24 * MIB, 6 * MIB, 1 << 16
# Python's own allocator, and library code that is paged in as it first runs.
_SLACK_BYTES = 3 * MIB


@dataclass(frozen=True)
class Way:
    layout: Layout
    ordinary_row_bytes: int

    @property
    def wave_row_bytes(self) -> int:
        """What the rows, tokens and results of one wave may take."""
        layout = self.layout
        return max(_ROW_BYTES_A_TOKEN * layout.wave_tokens, 2 * layout.threads * self.ordinary_row_bytes)

    @property
    def speed(self) -> float:
        """In cores. Streamed threads wait for each other after each layer, for about half a tile."""
        layout = self.layout
        if layout.resident:
            return layout.threads
        return 0.95 * layout.threads * layout.wave_tokens / (layout.wave_tokens + 256 * layout.threads)

    def describe(self) -> dict[str, Any]:
        return {
            "weights": "resident" if self.layout.resident else "streamed",
            "threads": self.layout.threads,
            "batch_tokens": self.layout.wave_tokens,
        }


@dataclass
class Ways:
    """Pure arithmetic, once the tokenizer's files have been sized."""

    task: Task
    threads: int
    max_row_bytes: int | None  # None where the rows are the caller's own objects
    held: Parts = field(default_factory=dict)  # what the job holds besides the model
    phases: dict[str, Parts] = field(default_factory=dict)  # and what it does when the model is idle

    def __post_init__(self) -> None:
        self.costs = EncoderCosts(self.task.model.spec, self.task.max_length)
        self._tokenizer = tokenizer_cost(self.task.tokenizer_files.paths)
        hub = self.task.model.folder.hub
        self._downloads = bool(hub and (hub.peak_with_child_bytes or hub.missing(self.task.weight_files)))
        limit = self.max_row_bytes or _ORDINARY_ROW_BYTES[0]
        self._row_sizes = sorted({limit, *(min(size, limit) for size in _ORDINARY_ROW_BYTES)}, reverse=True)
        # The sort is stable, so among equally fast ways the one that takes larger rows comes first.
        self.all = sorted(
            (Way(layout, size) for layout in self._layouts() for size in self._row_sizes),
            key=lambda way: -way.speed,
        )

    def _layouts(self) -> list[Layout]:
        tile, layouts = self.costs.tile_tokens, []
        for threads in range(self.threads, 0, -1):
            layouts.append(Layout(True, threads, _RESIDENT_TILES_A_THREAD * threads * tile))
            most = max(_STATES_BYTES, _STATES_BYTES_A_THREAD * threads) // self.costs.state_bytes
            tiles = min(most, _MOST_WAVE_TOKENS) // tile
            while tiles > threads:
                layouts.append(Layout(False, threads, tiles * tile))
                tiles = tiles * 9 // 10
            layouts.append(Layout(False, threads, threads * tile))
        return layouts

    def footprint(self, way: Way) -> Footprint:
        costs, resident = self.costs, way.layout.resident
        model = {
            "runtime": costs.fixed_bytes + _SLACK_BYTES,
            "tokenizer": self._tokenizer.held_bytes + TOKENIZING_BYTES,
            "weights": self.task.head_bytes + (costs.resident_bytes if resident else 0),
        }
        phases = {
            **self.phases,
            "loading the tokenizer": {"tokenizer": self._tokenizer.loading_bytes},
            "loading the weights": {"weights": costs.packing_bytes if resident else 0},
            RUNNING: self._running(way),
        }
        if self._downloads:
            # It comes before the model is loaded, and so has the model's room.
            phases["downloading"] = {"download": max(0, DOWNLOAD_BYTES - sum(model.values()))}
        if self.max_row_bytes and way.ordinary_row_bytes < self.max_row_bytes:
            largest = "room for one row of --max-row-bytes"
            items = self._items_bytes(self.max_row_bytes)
            phases["reading or writing a large row"] = {largest: PEAK_FACTOR * self.max_row_bytes + items}
            phases["running a large row"] = {
                largest: HELD_FACTOR * self.max_row_bytes + items,
                **self._running(self._leanest(resident)),
            }
        return Footprint({**self.held, **model}, phases)

    def beside_large_row(self, way: Way, held_bytes: int, peak_bytes: int) -> Way:
        """The fastest way to run one large row that stays within the plan's peak."""
        room = peak_bytes - held_bytes - self._items_bytes(held_bytes)
        like = (other for other in self.all if other.layout.resident == way.layout.resident)
        fitting = (other for other in like if self.footprint(other).during(RUNNING) <= room)
        return next(fitting, self._leanest(way.layout.resident))

    def leaner(self, way: Way, saving_bytes: int) -> Way:
        """The fastest way that runs in at least `saving_bytes` less; failing that, the leanest."""
        room = self.footprint(way).during(RUNNING) - saving_bytes
        slower = (
            other
            for other in self.all
            if other.layout.resident <= way.layout.resident and other.layout.threads <= way.layout.threads
        )
        fitting = (other for other in slower if self.footprint(other).during(RUNNING) <= room)
        return next(fitting, self._leanest(resident=False))

    def _leanest(self, resident: bool) -> Way:
        tiles = _RESIDENT_TILES_A_THREAD if resident else 1
        return Way(Layout(resident, 1, tiles * self.costs.tile_tokens), self._row_sizes[-1])

    def _running(self, way: Way) -> dict[str, int]:
        costs, layout, task = self.costs, way.layout, self.task
        states = layout.threads * costs.tile_tokens if layout.resident else layout.wave_tokens
        # One wave runs while the next one fills, and each may be over its allowance by its last row.
        last_row = task.sequence_bytes + task.token_bytes * task.max_length
        rows = 2 * (way.wave_row_bytes + last_row)
        if self.max_row_bytes:
            row_bytes = way.ordinary_row_bytes
            rows += (2 * HELD_FACTOR + PEAK_FACTOR) * row_bytes + self._items_bytes(row_bytes)
        return {
            "weights": 0 if layout.resident else costs.layer_bytes,
            "threads' buffers": layout.threads
            * (costs.thread_bytes + task.reducing_bytes(costs.tile_tokens)),
            "token states": states * costs.state_bytes,
            "rows in flight": rows,
        }

    def _items_bytes(self, row_bytes: int) -> int:
        """A result that grows with its row has at most an item for each byte, up to the limit."""
        return self.task.item_bytes * min(row_bytes, self.max_items)

    @property
    def max_items(self) -> int:
        return self.max_row_bytes // BYTES_PER_VALUE if self.max_row_bytes else 1 << 62
