"""The yardstick of a backtest: a series' season, and the forecast that repeats the last one."""

from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from memfit.forecast.series.axis import Axis, Ticks
from memfit.forecast.series.times import DAY, MICROS

_YEAR: Final = 365.25 * DAY
_WAVERING: Final = 0.02


class NaiveForecast(NamedTuple):
    season: int
    forecast: NDArray[np.float64]
    scale: float  # the mean absolute change from one season to the next, which MASE divides by; or 0
    deviation: float  # the root mean square of those changes

    def quantile(self, deviations: float) -> NDArray[np.float64]:
        """With normal errors, which add up from season to season."""
        seasons = np.arange(len(self.forecast)) // self.season + 1
        return np.asarray(self.forecast + deviations * self.deviation * np.sqrt(seasons))


def find_season(axis: Axis, wall: Ticks, steps: Ticks) -> int:
    """The steps in a day, a week or a year: the shortest of those that is longer than a step."""
    if axis.per_second:
        wall = wall * max(1, MICROS // axis.per_second) // max(1, axis.per_second // MICROS)
    elif axis.kind in ("none", "whole", "decimal"):
        return 1
    step = float(np.median(np.diff(wall) / np.diff(steps)))
    if step >= 6.5 * DAY:
        return max(1, round(_YEAR / float((wall[-1] - wall[0]) / (steps[-1] - steps[0]))))
    period = DAY if step < 0.9 * DAY else 7 * DAY
    earlier = wall.searchsorted(wall - period)
    apart = (steps - steps[earlier])[wall[earlier] == wall - period]  # closed times are no steps
    if len(apart):
        return int(np.sort(apart)[len(apart) // 2])
    count = period / max(step, 1)  # of times that waver
    return round(count) if abs(count - round(count)) < _WAVERING * count else 1


def seasonal_naive(steps: Ticks, values: NDArray[np.float64], season: int, horizon: int) -> NaiveForecast:
    """`steps` count up to the cutoff, which is 0. A past with no two values a season apart has no season."""
    steps, values = steps[~np.isnan(values)], values[~np.isnan(values)]
    earlier = steps.searchsorted(steps - season)
    changes = (values - values[earlier])[steps[earlier] == steps - season]
    if not len(changes) and season > 1:
        return seasonal_naive(steps, values, 1, horizon)
    phases, newest = np.unique(steps[::-1] % season, return_index=True)
    wanted = np.arange(1, horizon + 1) % season
    at = np.minimum(phases.searchsorted(wanted), len(phases) - 1)
    forecast = np.where(phases[at] == wanted, values[::-1][newest[at]], values[-1])
    if not len(changes):
        return NaiveForecast(season, forecast, 0, 0)
    return NaiveForecast(
        season, forecast, float(np.abs(changes).mean()), float(np.sqrt(np.square(changes).mean()))
    )
