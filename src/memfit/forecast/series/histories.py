"""Each stored series as a model reads it: sorted, on an even grid, and cut to the context."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from memfit.forecast.series.axis import Ticks
from memfit.forecast.series.covariates import NO_ROW
from memfit.forecast.series.future import Future
from memfit.forecast.series.gather import Findings
from memfit.forecast.series.seasons import NaiveForecast
from memfit.forecast.series.steps import Grid, Uneven, find_epoch_grid, find_grid
from memfit.forecast.series.store import PIECE_POINTS, POINT, Points, PointStore
from memfit.forecast.series.times import DAY
from memfit.forecast.series.zones import find_zone, offsets_at
from memfit.memory.sizes import MIB

# Of a series' newest points so many are kept while it is sorted, and so are checked for repeated times.
_SORTED_POINTS: Final = 32_768
_FEWEST_FOR_A_STEP: Final = 64
_LAST_TICK: Final = (int(np.datetime64("9999-12-30").astype(np.int64))) * DAY
_EMPTY_END: Final = "forecasts start at the last value"
FUTURE_STEP_BYTES: Final = 200  # a time, spelled


def kept_points(context: int) -> int:
    return max(_SORTED_POINTS, context)


def sorting_bytes(context: int, reach: int) -> int:
    """Points as they are joined and ordered, their ticks and order; and the time zones."""
    return (3 * POINT.itemsize + 64) * (3 * (kept_points(context) + reach) + PIECE_POINTS) + MIB


class Unfit(Exception):
    """A series that cannot be forecast."""

    def __init__(self, point: Points, reason: str) -> None:
        self.point, self.reason = point, reason


class SeriesRows(NamedTuple):
    """Where a series' covariates are: the table's rows by their numbers, or `NO_ROW`."""

    past: Ticks  # all that are kept, also from before the context
    values: NDArray[np.float64]  # the series' own, in those
    history: Ticks  # for each step of the history
    ahead: Ticks  # and of the forecast
    beyond: Ticks  # and of a forecast from the series' last value, which a backtest's is not


class Outcome(NamedTuple):
    """What a backtest's forecast is judged by."""

    cutoff: Future | int
    actual: NDArray[np.float64]  # NaN where the table has no value
    baseline: NaiveForecast


@dataclass(frozen=True)
class Series:
    name: str
    history: NDArray[np.float64]  # NaN in its gaps
    future: Future | None  # None if it has no times, or one
    is_cut: bool
    steps: Ticks  # of the history's points, up to 0
    wall: Ticks  # their times
    end: tuple[int, Points]  # the instant of the history's last step, and its last point
    rows: SeriesRows | None = None
    outcome: Outcome | None = None


@dataclass(frozen=True)
class Timing:
    wall: Ticks
    offsets: Ticks
    places: Ticks
    skip: int = 0  # steps with no row at the end of the history
    cutoff: Future | None = None  # the time of its last step
    future: Future | None = None
    on_wall: bool = False


class Histories:
    count = 1  # forecasts of each series

    def __init__(
        self, store: PointStore, findings: Findings, context: int, horizon: int, reach: int = 0
    ) -> None:
        """`reach` is how many steps before its end a series may be cut."""
        self._store, self._findings, self.axis = store, findings, findings.axis
        self.context, self.horizon, self.reach = context, horizon, reach
        self.step_points = max(context, _FEWEST_FOR_A_STEP)
        self._last: Timing | None = None  # neighbours often have the same times
        self._has_sparse = False

    def of(self, name: str, numbers: Iterable[int]) -> Iterator[Series]:
        """For these of its `count` forecasts. Raises `Unfit`."""
        points, end, older = self.newest(name)
        timing = self.timing(name, points[:end], self.step_points)
        series = self.series(name, points[:end], older + end, timing)
        if series.rows:
            ahead = self.rows_ahead(points[end:], timing)
            series = replace(series, rows=series.rows._replace(ahead=ahead, beyond=ahead))
        del points
        for _ in numbers:
            yield series

    def called(self, name: str) -> str:
        return f"the {'series' if self._findings.is_long else 'column'} {name[:60]!r}"

    def values(self, points: Points) -> NDArray[np.float64]:
        return np.asarray(points["value"] * self._findings.factors[points["doubt"]])

    def series(self, name: str, past: Points, count: int, timing: Timing) -> Series:
        """`past` has the newest of its `count` points."""
        called, points = self.called(name), past[-len(timing.places) :]
        back = timing.places[-1] - timing.places + timing.skip
        used = points[back < self.context]
        if np.isnan(used["value"]).all():
            raise Unfit(
                points[-1],
                f"{called} has no numbers in the {self.context:,} steps up to a cutoff: lower --backtest",
            )
        history, steps = np.full(min(self.context, int(back[0]) + 1), np.nan), -back[-len(used) :]
        history[steps - 1] = self.values(used)
        if len(used) == 1 < len(points) and back[-2] - back[-1] >= _FEWEST_FOR_A_STEP:
            raise Unfit(
                points[-1],
                f"{called} jumps from {self.spell(points[-2])} to {self.spell(points[-1])}, so the model "
                "would read that one row alone: correct its time, or remove the rows before it",
            )
        if 3 * len(used) < 2 * len(history) and not self._has_sparse:
            self._has_sparse = True
            self._findings.notes.append(
                f"{called} has rows for only {len(used):,} of the {len(history):,} steps up to "
                f"{self.spell(points[-1])}. In any series, a time with no row is a gap and not a zero"
            )
        last, wall, rows = past[-1:].copy()[0], timing.wall[-len(used) :].copy(), None
        if self._findings.covariates:
            placed = np.full(len(history), NO_ROW)
            placed[steps - 1] = used["row"]
            rows = SeriesRows(past["row"].copy(), self.values(past), placed, placed[:0], placed[:0])
        ending = timing.cutoff or Future(self.axis, timing.wall[-1:], timing.offsets[-1:])
        instant = count if self.axis.kind == "none" else int(ending.wall[0] - ending.offsets[0])
        return Series(name, history, timing.future, len(used) < count, steps, wall, (instant, last), rows)

    def match(self, later: Points, timing: Timing) -> Ticks:
        """For each step ahead, the place in `later` of the nearest row within half a step; or -1."""
        if not (timing.future and timing.cutoff and len(later)):
            in_order = np.arange(self.horizon)
            return np.where(in_order < len(later) * (self.axis.kind == "none"), in_order, -1)

        def ticks(wall: Ticks, offsets: Ticks) -> Ticks:
            return wall if timing.on_wall else wall - offsets

        wanted, found = (
            ticks(timing.future.wall, timing.future.offsets),
            ticks(self.axis.ticks(later), self.axis.offsets(later)),
        )
        before = ticks(timing.wall[-len(timing.offsets) :], timing.offsets)
        step = int(np.diff(np.concatenate([before, wanted])).min())
        above = np.minimum(found.searchsorted(wanted), len(found) - 1)
        below = np.maximum(above - 1, 0)
        nearest = np.where(np.abs(found[above] - wanted) <= np.abs(found[below] - wanted), above, below)
        return np.where(np.abs(found[nearest] - wanted) < step / 2, nearest, -1)

    def rows_ahead(self, later: Points, timing: Timing) -> Ticks:
        return np.append(later["row"], NO_ROW)[self.match(later, timing)]

    def newest(self, name: str) -> tuple[Points, int, int]:
        """In the order of their times; where the values end among them; and how many older ones there are."""
        most, called = kept_points(self.context) + self.reach, self.called(name)
        data, dropped = bytearray(), 0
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
            raise Unfit(points[-1], f"{called} has no numbers: {fix}")
        if end < len(points) and _EMPTY_END not in self._findings.rules:
            self._findings.rules.add(_EMPTY_END)
            if not self._findings.covariates:  # which such rows are there for
                self._findings.notes.append(
                    f"{called} ends in empty rows. Each series is forecast from its own last value"
                )
        start = max(0, end - most)
        return points[start:], end - start, dropped + start

    def _sorted(self, points: Points, called: str) -> Points:
        instants = self.axis.ticks(points) - self.axis.offsets(points)
        if (instants[1:] > instants[:-1]).all():
            return points
        order = np.argsort(instants, kind="stable")
        if len(repeats := np.flatnonzero(np.diff(instants[order]) == 0)):
            first, second = points[order[repeats[0] : repeats[0] + 2]]
            fix = "keep one of the two"
            if self.axis.kind == "local":
                fix += ". If the clocks went back then, the time is ambiguous: add UTC offsets"
            if self.axis.kind == "date":
                fix += ". If another column has the hour, name both, as in --time-column date,hour"
            if not self._findings.is_long:
                fix += ". For a long table, give --id-column"
            where = self._store.bad_row(first, "", "").place
            raise Unfit(second, f"{called} has the time {self.spell(second)} here and at {where}: {fix}")
        return points[order]

    def timing(self, name: str, points: Points, count: int, skip: int = 0) -> Timing:
        """The step is that of the newest `count` points. Older ones only show when the series is closed."""
        axis, last, called = self.axis, self._last, self.called(name)
        all_wall, points = axis.ticks(points), points[-count:]
        wall, offsets = all_wall[-len(points) :], axis.offsets(points)
        if axis.kind == "none" or len(points) == 1:
            note = "a series with one point has no step, so its forecast has no times"
            if axis.kind != "none" and note not in self._findings.notes:
                self._findings.notes.append(note)
            return Timing(wall, offsets, np.arange(len(points)))
        if (
            last
            and last.skip == skip
            and np.array_equal(all_wall, last.wall)
            and np.array_equal(offsets, last.offsets)
        ):
            return last
        try:
            if axis.per_second:
                grid = find_epoch_grid(wall, axis.per_second, all_wall)
            else:
                grid = find_grid(wall, wall - offsets, axis.kind not in ("whole", "decimal"), all_wall)
            future = self._future(grid, wall, offsets, np.arange(skip + 1, skip + self.horizon + 1))
            cutoff = Future(axis, wall[-1:].copy(), offsets[-1:].copy())
            if skip:
                cutoff = self._future(grid, wall, offsets, np.array([skip]))
            self._last = Timing(all_wall, offsets, grid.places, skip, cutoff, future, grid.on_wall)
            self._findings.rules.update(filter(None, [grid.rule]))
        except Uneven as uneven:
            before, point = points[uneven.at - 1 : uneven.at + 1]
            raise Unfit(
                point,
                f"{called} is not evenly spaced: from {self.spell(before)} to {self.spell(point)} is not a "
                "whole number of its usual steps. Resample it to one step",
            ) from None
        except OverflowError:
            raise Unfit(points[-1], f"{called} would run past the last time: shorten --horizon") from None
        return self._last

    def _future(self, grid: Grid, wall: Ticks, offsets: Ticks, ahead: Ticks) -> Future:
        axis, ticks = self.axis, grid.after(ahead)
        if axis.kind not in ("whole", "decimal") and ticks[-1] > _LAST_TICK:
            raise OverflowError
        if axis.kind != "instant":
            return Future(axis, ticks, np.zeros_like(ticks))
        zone = find_zone(axis.zone, wall - offsets, offsets, self._findings.notes)
        later = offsets_at(zone, ticks, grid.on_wall)
        return Future(axis, ticks if grid.on_wall else ticks + later, later)

    def spell(self, point: Points) -> str:
        one = np.array([point], POINT)
        return str(Future(self.axis, self.axis.ticks(one), self.axis.offsets(one)).spelled[0])


def _end_of_values(points: Points) -> int:
    known = np.flatnonzero(~np.isnan(points["value"]))
    return int(known[-1]) + 1 if len(known) else 0
