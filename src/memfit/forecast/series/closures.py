"""The hours of the day and of the week at which a series never has a row, such as nights and Sundays."""

import math
from dataclasses import dataclass
from typing import Final

import numpy as np

from memfit.forecast.series.axis import Ticks
from memfit.forecast.series.times import DAY

_FEWEST_WEEKDAYS: Final = 8  # fewer may miss the weekends by chance
_SATURDAY: Final = 2  # day 0 was a Thursday
_MOST_MISSING: Final = 0.4  # of the open times; with more, closures need further signs
_BY_CHANCE: Final = 0.01  # how likely it may be that gaps alone left some time empty in every period


@dataclass(frozen=True)
class _Fold:
    """Takes the same runs of steps out of every period."""

    period: int
    starts: Ticks
    lengths: Ticks

    @property
    def open_steps(self) -> int:
        return self.period - int(self.lengths.sum())

    def close(self, steps: Ticks) -> Ticks:
        periods, rest = np.divmod(steps, self.period)
        before = np.append(0, np.cumsum(self.lengths))
        return np.asarray(periods * self.open_steps + rest - before[self.starts.searchsorted(rest, "right")])

    def reopen(self, steps: Ticks) -> Ticks:
        periods, rest = np.divmod(steps, self.open_steps)
        before = np.append(0, np.cumsum(self.lengths))
        runs = (self.starts - before[:-1]).searchsorted(rest, "right")
        return np.asarray(periods * self.period + rest + before[runs])


@dataclass(frozen=True)
class Closures:
    step: int
    phase: int
    folds: tuple[_Fold, ...]
    places: Ticks  # of the times, counting only open steps
    only_weekends: bool  # of a series of days

    def after(self, ahead: Ticks) -> Ticks:
        steps: Ticks = self.places[-1] + ahead
        for fold in reversed(self.folds):
            steps = fold.reopen(steps)
        return steps * self.step + self.phase


def find_closures(wall: Ticks) -> Closures | None:
    """Nights first, then whole weekends, then whatever else recurs each week. A holiday stays a gap."""
    distances = np.diff(wall)
    if distances.min() <= 0:
        return None
    step = math.gcd(int(np.gcd.reduce(distances)), DAY)
    places, per_day, folds = wall // step, DAY // step, []
    if nights := _recurring(places, per_day):
        places, per_day, folds = nights.close(places), nights.open_steps, [nights]
    per_week = 7 * per_day
    if has_weekends := _skips_weekends(np.unique(wall // DAY), bool(nights)):
        folds.append(_Fold(per_week, np.array([_SATURDAY * per_day]), np.array([2 * per_day])))
        places, per_week = folds[-1].close(places), 5 * per_day
    if weekly := _recurring(places, per_week):
        places, folds = weekly.close(places), [*folds, weekly]
    if not folds:
        return None
    only_weekends = step == DAY and has_weekends and not weekly
    return Closures(step, int(wall[-1] % step), tuple(folds), places, only_weekends)


def _skips_weekends(days: Ticks, has_nights: bool) -> bool:
    weeks, since_saturday = np.divmod(days - _SATURDAY, 7)
    if (since_saturday < 2).any():
        return False
    return len(days) >= _FEWEST_WEEKDAYS or (has_nights and (len(days) == 5 or weeks[0] < weeks[-1]))


def _recurring(steps: Ticks, period: int) -> _Fold | None:
    """The runs of steps that are empty in every period, where that is no accident."""
    periods, rest = np.divmod(steps, period)
    slots, slot_of, counts = np.unique(rest, return_inverse=True, return_counts=True)
    if len(slots) == period or len(steps) < 1.5 * len(slots):
        return None
    used = np.append(0, np.cumsum(np.diff(periods) > 0))  # periods with no rows say nothing
    expected = int(used[-1] * len(slots) + slot_of[-1] - slot_of[0]) + 1
    missing = (expected - len(steps) + 1) / (expected + 2)
    if missing > _MOST_MISSING and (len(steps) < 3 * len(slots) or (np.diff(steps) == 1).mean() < 0.1):
        return None  # too few rows to tell; or one time that wavers, and not two
    usual = slots[2 * counts >= counts.max()]
    if ((slots - usual[0]) % np.gcd.reduce(np.diff(usual), initial=period)).any():
        return None  # a stray row that is off the step is no opening time
    starts, lengths = slots + 1, np.diff(slots, append=slots[0] + period) - 1
    is_closed = lengths > 0
    if len(steps) < max(expected, 2 * len(slots)):  # unless the pattern repeats exactly
        passed = (steps[-1] - starts - lengths) // period - (steps[0] - starts) // period
        passed = np.clip(passed, 0, used[-1] + 1)
        is_closed &= (passed >= 2) & (len(slots) * missing ** (lengths * passed) < _BY_CHANCE)
    if not is_closed.any():
        return None
    starts, lengths = starts[is_closed], lengths[is_closed]
    if (over := starts[-1] + lengths[-1] - period) > 0:  # the last run goes on into the next period
        lengths[-1] -= over
        starts, lengths = np.append(0, starts), np.append(over, lengths)
    return _Fold(period, starts, lengths)
