"""A series' own step: where its times lie on an even grid, and the times that come next."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Final, Literal

import numpy as np

from memfit.forecast.series.axis import Ticks, first_days
from memfit.forecast.series.closures import find_closures
from memfit.forecast.series.times import DAY, MICROS

_JITTER: Final = 0.25  # of a step
_LEAST_SHARE: Final = 0.25  # of the distances, for the smallest to be the step
_MOSTLY_FULL: Final = 0.85  # a Saturday that is no longer worked leaves 5/6
_ON_RULE: Final = 0.75  # of a monthly series' days; holidays move the others
_ROUND_STEPS: Final = (DAY, 3600 * MICROS, 60 * MICROS, MICROS, 1000)


@dataclass(frozen=True)
class Grid:
    places: Ticks  # of the times, from 0; a place that is passed over is a gap
    after: Callable[[Ticks], Ticks]  # the times so many steps past the last
    on_wall: bool = False  # these are the wall clock's; else they are instants
    rule: str = ""  # names a grid that the first release lacked, for a job's identity


class Uneven(Exception):
    def __init__(self, at: int) -> None:
        self.at = at  # the first time that is off the grid


def find_grid(wall: Ticks, instants: Ticks, is_calendar: bool, all_wall: Ticks | None = None) -> Grid:
    """For two or more rising times. Of the grids that they lie on, the one with the fewest gaps.

    `all_wall` has older times too, which may show a night or a weekend that these do not reach.
    """
    all_wall = wall if all_wall is None else all_wall
    grids = list(
        filter(None, _calendar_grids(wall, instants, all_wall) if is_calendar else [_fixed(instants)])
    )
    if grids:
        return min(grids, key=lambda grid: grid.places[-1])
    if is_calendar and np.median(np.diff(wall)) >= 27 * DAY and (loose := _months(wall, strictly=False)):
        return loose  # such as the last working day of each month
    return _jittered(instants, _ROUND_STEPS if is_calendar else (1,))


def find_epoch_grid(numbers: Ticks, per_second: int, all_numbers: Ticks) -> Grid:
    """Numbers that may count from 1970 keep the months and closures that they have in UTC."""
    larger, smaller = max(1, MICROS // per_second), max(1, per_second // MICROS)
    if len(set(np.diff(all_numbers))) > 1 and not (all_numbers % smaller).any():
        wall = all_numbers // smaller * larger
        grid = find_grid(wall[-len(numbers) :], wall[-len(numbers) :], True, wall)

        def after(ahead: Ticks) -> Ticks:
            if int((later := grid.after(ahead))[-1]) * smaller >= 1 << 63:
                raise OverflowError
            return later // larger * smaller

        if grid.on_wall:
            return replace(grid, after=after, rule="calendars since 1970")
    return find_grid(numbers, numbers, False)


def _calendar_grids(wall: Ticks, instants: Ticks, all_wall: Ticks) -> list[Grid | None]:
    """Among equals the first wins: a day is a calendar's, and an hour is sixty minutes."""
    distances = np.diff(wall)
    on_wall = _fixed(wall, on_wall=True) if distances.min() > 0 else None
    is_unbroken = not np.ptp(distances) and (len(wall) == len(all_wall) or wall[-1] - wall[0] > 7 * DAY)
    closed = [] if is_unbroken else list(_with_closures(all_wall, len(wall)))
    if distances.min() > 0 and not (distances % DAY).any():
        return [_months(wall, strictly=True), on_wall, *closed, _half_months(wall)]
    return [*closed, _fixed(instants), on_wall]


def _with_closures(wall: Ticks, newest: int) -> Iterator[Grid]:
    """By all the times. Opening hours change, so if that leaves many gaps, also by the newest alone."""
    for count in dict.fromkeys([len(wall), newest] if wall[-1] - wall[-newest] > 8 * DAY else [len(wall)]):
        if (found := find_closures(wall[-count:])) and _step(places := found.places[-newest:]) == 1:
            yield Grid(places - places[0], found.after, True, "" if found.only_weekends else "closures")
            if newest > _MOSTLY_FULL * (places[-1] - places[0]):
                return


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


def _months(wall: Ticks, strictly: bool) -> Grid | None:
    days, clock = wall // DAY, int(wall[-1] % DAY)
    months = days.astype("M8[D]").astype("M8[M]").astype(np.int64)
    if (step := _step(months)) is None:
        return None
    in_month, lengths = days - first_days(months), first_days(months + 1) - first_days(months)
    day = 30 if (in_month == lengths - 1).all() else int(in_month.max())
    by_weekday = None
    if (in_month != np.minimum(day, lengths - 1)).any():
        if strictly or np.ptp(in_month) > 7:
            return None
        day, by_weekday = int(in_month.min()) if day < 7 else day, _weekday_rule(days, months)
    last = int(months[-1])

    def after(ahead: Ticks) -> Ticks:
        later = np.minimum(last + step * ahead, 12 * 10_000)  # any later, and microseconds would overflow
        return (by_weekday(later) if by_weekday else _day_of(later, day)) * DAY + clock

    return Grid((months - months[0]) // step, after, True, "working days" if by_weekday else "")


def _day_of(months: Ticks, day: int) -> Ticks:
    return np.minimum(first_days(months) + day, first_days(months + 1) - 1)


def _weekday_rule(days: Ticks, months: Ticks) -> Callable[[Ticks], Ticks] | None:
    """Such as a month's last working day, or its first Friday: a day, moved on or back to the next such."""
    weekdays, in_month = set(((days + 3) % 7).tolist()), days - first_days(months)
    if len(weekdays) > 1 and max(weekdays) > 4:
        return None
    mask = [at in weekdays if len(weekdays) == 1 else at < 5 for at in range(7)]

    def rule(day: int, roll: Literal["forward", "backward"]) -> Callable[[Ticks], Ticks]:
        return lambda some: np.busday_offset(_day_of(some, day).astype("M8[D]"), 0, roll, mask).astype(
            np.int64
        )

    first, last = int(in_month.min()), int(in_month.max())
    rules = [
        rule(first // 7 * 7, "forward"),
        rule(30, "backward"),
        rule(first, "forward"),
        rule(last, "backward"),
    ]
    best = max(rules, key=lambda one: int((one(months) == days).sum()))
    return best if (best(months) == days).mean() >= _ON_RULE else None


def _half_months(wall: Ticks) -> Grid | None:
    """The 1st and the 15th or 16th; or the 15th and the month's end."""
    days, clock = wall // DAY, int(wall[-1] % DAY)
    months = days.astype("M8[D]").astype("M8[M]").astype(np.int64)

    def dates(halves: Ticks, pair: tuple[int, int]) -> Ticks:
        last_days = first_days(halves // 2 + 1) - 1
        return np.asarray(np.minimum(first_days(halves // 2) + np.take(pair, halves % 2), last_days))

    for pair in (0, 14), (0, 15), (14, 30):
        halves = 2 * months + (days - first_days(months) > pair[0])
        if len(days) > 2 and np.array_equal(dates(halves, pair), days) and _step(halves) == 1:
            break
    else:
        return None
    last = int(halves[-1])
    return Grid(halves - halves[0], lambda ahead: dates(last + ahead, pair) * DAY + clock, on_wall=True)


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
