"""What a forecast of files costs. The table is sorted before the model is loaded, so they take turns."""

from collections import Counter
from dataclasses import dataclass
from typing import Final

from memfit.forecast import plot
from memfit.forecast.cases import building_bytes
from memfit.forecast.models.footprint import GROUP_WAVES, Costs
from memfit.forecast.series.gather import GATHERING_BYTES
from memfit.forecast.series.histories import FUTURE_STEP_BYTES, sorting_bytes
from memfit.forecast.series.store import STORE_BYTES
from memfit.memory.footprint import Footprint, Parts
from memfit.memory.sizes import KIB, MIB
from memfit.models.hub import DOWNLOAD_BYTES
from memfit.runtime.runner import Layout
from memfit.tables.open import Source
from memfit.tables.output import Output
from memfit.tables.rows import PEAK_FACTOR, room_for_row, row_room_name

_SLACK_BYTES: Final = 8 * MIB  # what Python's own allocator keeps of the rows, and library code paged in
_NAME_BYTES: Final = 5 * KIB
_CELL_BYTES: Final = 40
_BLOCK_BYTES: Final = MIB  # short rows are read many at a time, in the room for one large row


@dataclass(frozen=True)
class Footprints:
    costs: Costs
    source: Source
    output: Output
    max_row_bytes: int
    baseline_bytes: int
    downloads: bool
    plots: bool
    files_in_memory: Parts
    context: int  # that the table is read by; the longest history may be shorter
    covariates: int
    cutoffs: int  # of a backtest, or 0
    largest_row_bytes: int | None = None  # if the table has been scanned

    def __call__(self, layout: Layout) -> Footprint:
        costs, request = self.costs, self.costs.request
        held = {
            "Python and libraries": self.baseline_bytes + _SLACK_BYTES,
            "file buffers": STORE_BYTES + self.output.buffer_bytes,
            "plot": plot.held_bytes(costs, self.cutoffs) if self.plots else 0,
            **self.files_in_memory,
        }
        row_bytes = self.max_row_bytes
        if self.largest_row_bytes is not None:
            row_bytes = room_for_row(max(self.largest_row_bytes, _BLOCK_BYTES), row_bytes)
        sorting = sorting_bytes(self.context, self.cutoffs * request.horizon)
        is_ranked = costs.targets > 1 and costs.members == costs.targets + self.covariates
        sorting += building_bytes(self.covariates, self.context, request.horizon, is_ranked)
        reading = {
            "file buffers": self.source.buffer_bytes,
            row_room_name(row_bytes, self.max_row_bytes): PEAK_FACTOR * row_bytes,
            "sorting": max(GATHERING_BYTES, sorting),
        }
        labelled = (costs.waves_in_flight(layout) + 1) * costs.most_series(layout)
        if costs.members > 1:
            labelled = (GROUP_WAVES + 2) * costs.most_targets(layout)
        labels = labelled * (_NAME_BYTES + (32 if self.cutoffs else 16) * request.horizon)
        labels += costs.targets * 16 * costs.context  # the times of a group's histories, while it is made
        writing = request.horizon * (2 * FUTURE_STEP_BYTES + _CELL_BYTES * (5 + len(request.levels)))
        beside = {"sorting": sorting, "series in flight": labels + writing}
        model = costs.held(layout)
        left = {"runtime": model["runtime"]}
        phases = {
            "reading": reading,
            "loading": _joined(model, {"weights": costs.loading_bytes(layout)}),
            "running": _joined(model, costs.running(layout), beside),
            "finishing": left | {"file buffers": self.output.finish_bytes},
        }
        if self.downloads:
            phases["downloading"] = {"download": DOWNLOAD_BYTES}
        if self.plots:
            phases["plotting"] = {**phases["finishing"], "plot": plot.DRAWING_BYTES}
        return Footprint(held, phases)


def _joined(*several: Parts) -> Parts:
    return sum(map(Counter, several), Counter[str]())
