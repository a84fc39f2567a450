"""Each stored series as a model reads it: sorted, on an even grid, and cut to the context."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Final

import numpy as np
from numpy.typing import NDArray

from memfit.forecast.series.axis import Ticks
from memfit.forecast.series.future import Future
from memfit.forecast.series.gather import Findings
from memfit.forecast.series.steps import Grid, Uneven, find_epoch_grid, find_grid
from memfit.forecast.series.store import PIECE_POINTS, POINT, Points, PointStore
from memfit.forecast.series.times import DAY
from memfit.forecast.series.zones import find_zone, offsets_at
from memfit.memory.sizes import MIB
from memfit.tables.rows import BadRow

# Of a series' newest points so many are kept while it is sorted, and so are checked for repeated times.
_SORTED_POINTS: Final = 32_768
_FEWEST_FOR_A_STEP: Final = 64
_LAST_TICK: Final = (int(np.datetime64("9999-12-30").astype(np.int64))) * DAY
_EMPTY_END: Final = "forecasts start at the last value"
FUTURE_STEP_BYTES: Final = 200  # a time, spelled


def sorting_bytes(context: int) -> int:
    """Points as they are joined and ordered, their ticks and order; and the time zones."""
    return (3 * POINT.itemsize + 64) * (3 * max(_SORTED_POINTS, context) + PIECE_POINTS) + MIB


@dataclass(frozen=True)
class Series:
    name: str
    history: NDArray[np.float64]  # NaN in its gaps
    future: Future | None  # None if it has no times, or one
    is_cut: bool
    steps: Ticks  # of the history's points, up to 0
    wall: Ticks  # their times


@dataclass(frozen=True)
class _Timing:
    wall: Ticks
    offsets: Ticks
    places: Ticks
    future: Future | None


class Histories:
    def __init__(self, store: PointStore, findings: Findings, context: int, horizon: int) -> None:
        self._store, self._findings, self._axis = store, findings, findings.axis
        self._context, self._ahead = context, np.arange(1, horizon + 1)
        self._last: _Timing | None = None  # neighbours often have the same times
        self._has_sparse = False

    def each(self, shard: tuple[int, int]) -> Iterator[Series | BadRow]:
        """This shard's series, or why one cannot be forecast."""
        for name in islice(self._store.names(), shard[0], None, shard[1]):
            try:
                yield self._series(name)
            except _Unfit as unfit:
                yield self._store.bad_row(unfit.point, unfit.reason, name)

    def _series(self, name: str) -> Series:
        called = f"the {'series' if self._findings.is_long else 'column'} {name[:60]!r}"
        points, count = self._newest(name, called)
        timing = self._timing(points, called)
        points = points[-len(timing.places) :]
        back = timing.places[-1] - timing.places
        used = points[back < self._context]
        history = np.full(min(self._context, int(back[0]) + 1), np.nan)
        history[-1 - back[-len(used) :]] = used["value"] * self._findings.factors[used["doubt"]]
        if len(used) == 1 < len(points) and back[-2] >= _FEWEST_FOR_A_STEP:
            raise _Unfit(
                points[-1],
                f"{called} leaps from {self._spell(points[-2])} to {self._spell(points[-1])}, so the model "
                "would read that one row alone: mend its time, or remove the rows before it",
            )
        if 3 * len(used) < 2 * len(history) and not self._has_sparse:
            self._has_sparse = True
            self._findings.notes.append(
                f"{called} has rows for only {len(used):,} of the {len(history):,} steps up to "
                f"{self._spell(points[-1])}. In any series, a time with no row is a gap and not a zero"
            )
        return Series(
            name,
            history,
            timing.future,
            len(used) < count,
            -back[-len(used) :],
            timing.wall[-len(used) :].copy(),
        )

    def _newest(self, name: str, called: str) -> tuple[Points, int]:
        """In the order of their times, up to the last that has a value; and how many there are up to it."""
        most, data, dropped = max(_SORTED_POINTS, self._context), bytearray(), 0
        for piece in self._store.pieces(name):
            data += piece
            if len(data) >= 3 * most * POINT.itemsize:
                points = self._sorted(np.frombuffer(data, POINT), called)
                end = _end_of_values(points)
                start = max(0, end - most)  # the empty rows after the end are gaps if a later value comes
                data, dropped = bytearray(points[start : end + most].tobytes()), dropped + start
        points = self._sorted(np.frombuffer(data, POINT), called)
        if not (end := _end_of_values(points)):
            fix = "remove it" if self._findings.is_long else "choose the others with --value-column"
            raise _Unfit(points[-1], f"{called} has no numbers: {fix}")
        if end < len(points) and _EMPTY_END not in self._findings.rules:
            self._findings.rules.add(_EMPTY_END)
            self._findings.notes.append(
                f"{called} ends in empty rows. Each series is forecast from its own last value"
            )
        return points[max(0, end - most) : end], dropped + end

    def _sorted(self, points: Points, called: str) -> Points:
        instants = self._axis.ticks(points) - self._axis.offsets(points)
        if (instants[1:] > instants[:-1]).all():
            return points
        order = np.argsort(instants, kind="stable")
        if len(repeats := np.flatnonzero(np.diff(instants[order]) == 0)):
            first, second = points[order[repeats[0] : repeats[0] + 2]]
            fix = "keep one of the two"
            if self._axis.kind == "local":
                fix += ". If the clocks went back then, the time is ambiguous: add UTC offsets"
            if self._axis.kind == "date":
                fix += ". If another column has the hour, write it as 13:00, and it is joined to the date"
            if not self._findings.is_long:
                fix += ". For a long table, give --id-column"
            where = self._store.bad_row(first, "", "").place
            raise _Unfit(second, f"{called} has the time {self._spell(second)} here and at {where}: {fix}")
        return points[order]

    def _timing(self, points: Points, called: str) -> _Timing:
        """The step is that of the context's points. Older ones only show when the series is closed."""
        axis, last = self._axis, self._last
        all_wall = axis.ticks(points)
        points = points[-max(self._context, _FEWEST_FOR_A_STEP) :]
        wall, offsets = all_wall[-len(points) :], axis.offsets(points)
        if axis.kind == "none" or len(points) == 1:
            note = "a series with one point has no step, so its forecast has no times"
            if axis.kind != "none" and note not in self._findings.notes:
                self._findings.notes.append(note)
            return _Timing(wall, offsets, np.arange(len(points)), None)
        if last and np.array_equal(all_wall, last.wall) and np.array_equal(offsets, last.offsets):
            return last
        try:
            if axis.per_second:
                grid = find_epoch_grid(wall, axis.per_second, all_wall)
            else:
                grid = find_grid(wall, wall - offsets, axis.kind not in ("whole", "decimal"), all_wall)
            self._last = _Timing(all_wall, offsets, grid.places, self._future(grid, wall, offsets))
            self._findings.rules.update(filter(None, [grid.rule]))
        except Uneven as uneven:
            before, point = points[uneven.at - 1 : uneven.at + 1]
            raise _Unfit(
                point,
                f"{called} is not evenly spaced: from {self._spell(before)} to {self._spell(point)} is not a "
                "whole number of its usual steps. Resample it to one step",
            ) from None
        except OverflowError:
            raise _Unfit(points[-1], f"{called} would run past the last time: shorten --horizon") from None
        return self._last

    def _future(self, grid: Grid, wall: Ticks, offsets: Ticks) -> Future:
        axis, ticks = self._axis, grid.after(self._ahead)
        if axis.kind not in ("whole", "decimal") and ticks[-1] > _LAST_TICK:
            raise OverflowError
        if axis.kind != "instant":
            return Future(axis, ticks, np.zeros_like(ticks))
        zone = find_zone(axis.zone, wall - offsets, offsets, self._findings.notes)
        later = offsets_at(zone, ticks, grid.on_wall)
        return Future(axis, ticks if grid.on_wall else ticks + later, later)

    def _spell(self, point: Points) -> str:
        one = np.array([point], POINT)
        return str(Future(self._axis, self._axis.ticks(one), self._axis.offsets(one)).spelled[0])


def _end_of_values(points: Points) -> int:
    known = np.flatnonzero(~np.isnan(points["value"]))
    return int(known[-1]) + 1 if len(known) else 0


class _Unfit(Exception):
    def __init__(self, point: Points, reason: str) -> None:
        self.point, self.reason = point, reason
