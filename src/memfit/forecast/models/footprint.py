"""The ways to run a forecaster, and what each takes. Pure arithmetic."""

from dataclasses import dataclass
from typing import Final

from memfit.forecast.models.chronos2 import Chronos2
from memfit.forecast.models.forecaster import Forecaster
from memfit.forecast.models.groups import group_bytes
from memfit.forecast.request import ForecastRequest
from memfit.memory.footprint import Parts
from memfit.memory.sizes import MIB
from memfit.runtime.kernels import attention_room_bytes
from memfit.runtime.runner import Layout

_TILE_ROWS: Final = (1024, 512, 256, 64)
# The kernels' and numpy's code as it is paged in; a thread's stack, and the buffers of numpy's matrix library
# for it. `benchmarks/forecast.py` shows how far plans are from measured peaks.
_RUNTIME_BYTES, _THREAD_BYTES = 6 * MIB, 2 * MIB
# What a tile costs beyond its arithmetic, in rows: fetching the weights from memory, or from the file.
_RESIDENT_ROWS, _STREAMED_ROWS = 10, 50
GROUP_WAVES: Final = 2  # in flight: all the threads work on one, and the other waits


@dataclass(frozen=True)
class Costs:
    """For histories of up to `context` points, and requests no larger than `request`.

    A wave of single series is one tile. A wave of groups has a tile for each thread, or else is one group.
    """

    model: Forecaster
    context: int
    request: ForecastRequest
    members: int = 1  # the most series in a group
    targets: int = 1  # those of them that are forecast

    @property
    def longest(self) -> int:
        """The fewest rows of a tile: it takes a whole series, or one token of each series of a group."""
        return max(self.model.rows(self.context, self.request), self.members)

    @property
    def grouping(self) -> Chronos2:
        """The model, where there are groups."""
        assert isinstance(self.model, Chronos2)
        return self.model

    def group_rows(self, layout: Layout) -> int:
        """Of a wave of groups."""
        largest = self.members * self.grouping.most_tokens(self.context, self.request)
        return max(largest, layout.threads * layout.wave_tokens)

    def most_members(self, layout: Layout) -> int:
        """In a wave of groups."""
        return max(self.members, layout.threads * self.most_series(layout))

    def most_targets(self, layout: Layout) -> int:
        """Of those."""
        return self.most_members(layout) // (2 if self.targets == 1 else 1)

    def layouts(self, threads: int) -> list[Layout]:
        """Fastest first."""
        counts = {threads, *(1 << power for power in range(threads.bit_length()))}
        sizes = {max(rows, self.longest) for rows in _TILE_ROWS}
        every = [Layout(kept, count, rows) for kept in (True, False) for count in counts for rows in sizes]
        return sorted(every, key=lambda layout: (-self.speed(layout), layout.threads))

    def speed(self, layout: Layout) -> float:
        """In cores that do nothing but multiply."""
        rows = layout.wave_tokens
        return layout.threads * rows / (rows + (_RESIDENT_ROWS if layout.resident else _STREAMED_ROWS))

    def waves_in_flight(self, layout: Layout) -> int:
        """One waits, so that no thread idles while results are written."""
        return layout.threads + 1

    def scratch_floats(self, layout: Layout) -> int:
        return self.model.scratch_floats(layout.wave_tokens, self.request)

    def most_series(self, layout: Layout) -> int:
        """In one tile."""
        return layout.wave_tokens // self.model.rows(1, self.request)

    def held(self, layout: Layout) -> Parts:
        return {"runtime": _RUNTIME_BYTES, "weights": self.model.tensors.held_bytes(layout.resident)}

    def loading_bytes(self, layout: Layout) -> int:
        return self.model.tensors.room_bytes(streamed=True)

    def running(self, layout: Layout) -> Parts:
        model, request, series = self.model, self.request, self.most_series(layout)
        reads_weights = not layout.resident or self.members > 1
        a_thread = (
            4 * self.scratch_floats(layout)
            + series * model.series_bytes(request)
            + model.spare_bytes(request)
            + max(model.tensors.room_bytes(reads_weights), attention_room_bytes(model.width))
        )
        histories = min(series * self.context, (layout.wave_tokens + series) * model.traits.patch)
        results = 2 * series * (1 + len(request.levels)) * request.horizon
        return {
            "weights": 0 if layout.resident else layout.threads * 4 * model.tensors.matrix_floats,
            "activations": layout.threads * (a_thread + _THREAD_BYTES),
            "series in flight": (self.waves_in_flight(layout) + 1) * 8 * (histories + results),
            **self._groups(layout),
        }

    def _groups(self, layout: Layout) -> Parts:
        if self.members == 1:
            return {}
        model, request, rows = self.grouping, self.request, self.group_rows(layout)
        series = self.most_members(layout)
        given = rows * model.patch + series * request.horizon
        results = self.most_targets(layout) * (1 + len(request.levels)) * request.horizon
        # Beside those in flight, a wave is being filled, and the group that it has no room for waits.
        in_flight = 8 * ((GROUP_WAVES + 2) * given + GROUP_WAVES * results)
        held = group_bytes(model, rows, series, self.members, self.context, request) + _THREAD_BYTES
        return {f"a group of {self.members:,} series": held + in_flight}
