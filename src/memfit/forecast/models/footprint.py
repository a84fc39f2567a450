"""The ways to run a forecaster, and what each takes. Pure arithmetic."""

from dataclasses import dataclass
from typing import Final

from memfit.forecast.models.forecaster import Forecaster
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


@dataclass(frozen=True)
class Costs:
    """For histories of up to `context` points, and requests no larger than `request`. A wave is one tile."""

    model: Forecaster
    context: int
    request: ForecastRequest

    @property
    def longest(self) -> int:
        return self.model.rows(self.context, self.request)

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
        a_thread = (
            4 * self.scratch_floats(layout)
            + series * model.series_bytes(request)
            + model.spare_bytes(request)
            + max(model.tensors.room_bytes(not layout.resident), attention_room_bytes(model.width))
        )
        histories = min(series * self.context, (layout.wave_tokens + series) * model.traits.patch)
        results = 2 * series * (1 + len(request.levels)) * request.horizon
        return {
            "weights": 0 if layout.resident else layout.threads * 4 * model.tensors.matrix_floats,
            "activations": layout.threads * (a_thread + _THREAD_BYTES),
            "series in flight": (self.waves_in_flight(layout) + 1) * 8 * (histories + results),
        }
