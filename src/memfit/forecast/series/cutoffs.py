"""A series as it stood at earlier times, for a backtest.

The whole series says only where the cutoffs are. Each history is then made from the rows up to its cutoff, as
if the table ended there: so its step, its calendar and its baseline know nothing of what came later.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Final

import numpy as np

from memfit.forecast.series.gather import Findings
from memfit.forecast.series.histories import Histories, Outcome, Series, Timing, Unfit, kept_points
from memfit.forecast.series.seasons import find_season, seasonal_naive
from memfit.forecast.series.store import Points, PointStore

_FEWEST_BEFORE: Final = 2  # rows, for a step


class Cutoffs(Histories):
    def __init__(
        self,
        store: PointStore,
        findings: Findings,
        context: int,
        horizon: int,
        count: int,
        season: int | None,
    ) -> None:
        super().__init__(store, findings, context, horizon, count * horizon)
        self.count, self._season = count, season

    def of(self, name: str, numbers: Iterable[int]) -> Iterator[Series]:
        points, end, older = self.newest(name)
        whole = self.timing(name, points[:end], self.reach + self.step_points)
        back = whole.places[-1] - whole.places
        if (back >= self.reach).sum() < _FEWEST_BEFORE:
            raise Unfit(
                points[end - 1],
                f"{self.called(name)} has {back[0] + 1:,} steps, and --backtest {self.count:,} with "
                f"--horizon {self.horizon:,} needs {_FEWEST_BEFORE} rows before its last {self.reach:,}: "
                "lower either",
            )
        beyond = self.rows_ahead(points[end:], whole)
        for number in numbers:
            steps = (self.count - number) * self.horizon
            split = end - int((back < steps).sum())
            skip = int(back[split - end - 1]) - steps  # if no row is at the cutoff
            past, later = points[:split][-kept_points(self.context) :], points[split:]
            timing = self._timing_before(name, past, skip, later)
            series = self.series(name, past, older + split, timing)
            at = self.match(later, timing)
            actual = np.where(at >= 0, self.values(later[at]), np.nan)
            if series.rows:
                rows = series.rows._replace(ahead=self.rows_ahead(later, timing), beyond=beyond)
                series = replace(series, rows=rows)
            yield replace(series, outcome=self._outcome(name, past, older + split, timing, actual))

    def _timing_before(self, name: str, past: Points, skip: int, later: Points) -> Timing:
        """If the past has a calendar of its own, `skip` of its steps may pass the next row."""
        following = (self.axis.ticks(later[:1]) - self.axis.offsets(later[:1]))[0]

        def is_late(steps: int) -> bool:
            cutoff = self.timing(name, past, self.step_points, steps).cutoff
            return bool(cutoff and (cutoff.wall - cutoff.offsets)[0] >= following)

        if skip and is_late(skip):
            skip = bisect_left(range(1, skip), True, key=is_late)
        return self.timing(name, past, self.step_points, skip)

    def _outcome(self, name: str, past: Points, count: int, timing: Timing, actual: np.ndarray) -> Outcome:
        """The baseline reads all the past and not only the context, so that models can be compared by it."""
        longest = timing
        if len(past) > len(timing.places):
            with suppress(Unfit):
                found = self.timing(name, past, len(past), timing.skip)
                newest = found.places[-len(timing.places) :]
                longest = found if np.array_equal(newest - newest[0], timing.places) else timing
        past, steps = past[-len(longest.places) :], longest.places - longest.places[-1] - timing.skip
        season = self._season or find_season(self.axis, self.axis.ticks(past), steps)
        cutoff = timing.cutoff or count  # with no times, the number of the series' row
        return Outcome(cutoff, actual, seasonal_naive(steps, self.values(past), season, self.horizon))
