"""A series' own step: where its times lie on an even grid, and the times that come next."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Final

import numpy as np

from memfit.series.axis import Ticks
from memfit.series.times import DAY, MICROS

_JITTER: Final = 0.25  # of a step
_LEAST_SHARE: Final = 0.25  # of the distances, for the smallest to be the step
_FEWEST_WEEKDAYS: Final = 8  # fewer may miss the weekends by chance
_ROUND_STEPS: Final = (DAY, 3600 * MICROS, 60 * MICROS, MICROS, 1000)


@dataclass(frozen=True)
class Grid:
    places: Ticks  # of the times, from 0; a place that is passed over is a gap
    after: Callable[[Ticks], Ticks]  # the times so many steps past the last
    on_wall: bool = False  # these are the wall clock's; else they are instants


class Uneven(Exception):
    def __init__(self, at: int) -> None:
        self.at = at  # the first time that is off the grid


def find_grid(wall: Ticks, instants: Ticks, is_calendar: bool) -> Grid:
    """For two or more rising times. Of the grids that they lie on, the one with the fewest gaps."""
    grids = list(_calendar_grids(wall, instants) if is_calendar else filter(None, [_fixed(instants)]))
    if grids:
        return min(grids, key=lambda grid: grid.places[-1])
    if is_calendar and np.median(np.diff(wall)) >= 27 * DAY and (loose := _months(wall, strictly=False)):
        return loose  # such as the last working day of each month
    return _jittered(instants, _ROUND_STEPS if is_calendar else (1,))


def _calendar_grids(wall: Ticks, instants: Ticks) -> Iterator[Grid]:
    """Among equals the first wins: a day is a calendar's, and an hour is sixty minutes."""
    distances = np.diff(wall)
    in_days = bool(distances.min() > 0 and not (distances % DAY).any())
    on_wall = _fixed(wall, on_wall=True) if distances.min() > 0 else None
    grids = [_fixed(instants), on_wall]
    if in_days:
        grids = [_months(wall, strictly=True), on_wall, _weekdays(wall), _half_months(wall)]
    return filter(None, grids)


def _step(ticks: Ticks) -> int | None:
    distances = np.diff(ticks)
    sizes, counts = np.unique(distances, return_counts=True)
    if sizes[0] <= 0 or (sizes % sizes[0]).any():
        return None
    is_usual = counts[0] == counts.max() or counts[0] >= _LEAST_SHARE * len(distances)
    return int(sizes[0]) if is_usual else None


def _fixed(ticks: Ticks, on_wall: bool = False) -> Grid | None:
    if (step := _step(ticks)) is None:
        return None
    last = int(ticks[-1])
    return Grid((ticks - ticks[0]) // step, lambda ahead: _advance(last, step, ahead), on_wall)


def _advance(last: int, step: int, ahead: Ticks) -> Ticks:
    if abs(last + step * int(ahead[-1])) >= 1 << 63:
        raise OverflowError
    return last + step * ahead


def _first_days(months: Ticks) -> Ticks:
    return months.astype("M8[M]").astype("M8[D]").astype(np.int64)


def _months(wall: Ticks, strictly: bool) -> Grid | None:
    days, clock = wall // DAY, int(wall[-1] % DAY)
    months = days.astype("M8[D]").astype("M8[M]").astype(np.int64)
    if (step := _step(months)) is None:
        return None
    in_month, lengths = days - _first_days(months), _first_days(months + 1) - _first_days(months)
    day = 30 if (in_month == lengths - 1).all() else int(in_month.max())
    if (in_month != np.minimum(day, lengths - 1)).any():
        if strictly or np.ptp(in_month) > 7:
            return None
        day = int(in_month.min()) if day < 7 else day
    last = int(months[-1])

    def after(ahead: Ticks) -> Ticks:
        later = np.minimum(last + step * ahead, 12 * 10_000)  # any later, and microseconds would overflow
        dates: Ticks = np.minimum(_first_days(later) + day, _first_days(later + 1) - 1)
        return dates * DAY + clock

    return Grid((months - months[0]) // step, after, on_wall=True)


def _half_months(wall: Ticks) -> Grid | None:
    """The 1st and the 15th or 16th; or the 15th and the month's end."""
    days, clock = wall // DAY, int(wall[-1] % DAY)
    months = days.astype("M8[D]").astype("M8[M]").astype(np.int64)

    def dates(halves: Ticks, pair: tuple[int, int]) -> Ticks:
        last_days = _first_days(halves // 2 + 1) - 1
        return np.asarray(np.minimum(_first_days(halves // 2) + np.take(pair, halves % 2), last_days))

    for pair in (0, 14), (0, 15), (14, 30):
        halves = 2 * months + (days - _first_days(months) > pair[0])
        if len(days) > 2 and np.array_equal(dates(halves, pair), days) and _step(halves) == 1:
            break
    else:
        return None
    last = int(halves[-1])
    return Grid(halves - halves[0], lambda ahead: dates(last + ahead, pair) * DAY + clock, on_wall=True)


def _weekdays(wall: Ticks) -> Grid | None:
    """Monday to Friday. A holiday is a gap."""
    days, clock = (wall // DAY).astype("M8[D]"), int(wall[-1] % DAY)
    if len(days) < _FEWEST_WEEKDAYS or not np.is_busday(days).all():
        return None
    places, last = np.busday_count(days[0], days).astype(np.int64), days[-1]
    if _step(places) != 1:
        return None
    return Grid(places, lambda ahead: np.busday_offset(last, ahead).astype(np.int64) * DAY + clock, True)


def _jittered(ticks: Ticks, units: tuple[int, ...]) -> Grid:
    """Readings that are each a little early or late."""
    distances = np.diff(ticks)
    usual = float(np.sort(distances)[(len(distances) - 1) // 2])
    counts = np.rint(distances / usual).astype(np.int64)
    off = (counts < 1) | (np.abs(distances - counts * usual) > _JITTER * usual)
    if off.any():
        raise Uneven(int(np.argmax(off)) + 1)
    mean, last = float(distances.sum() / counts.sum()), int(ticks[-1])
    rounded = (round(mean / unit) * unit for unit in units)
    step = next((size for size in rounded if abs(size - mean) <= 0.02 * mean), max(1, round(mean)))
    return Grid(np.concatenate([[0], np.cumsum(counts)]), lambda ahead: _advance(last, step, ahead))
