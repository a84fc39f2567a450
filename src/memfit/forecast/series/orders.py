"""Where a date such as 24-01-31 has its year."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import pairwise
from typing import Final

import numpy as np

from memfit.forecast.series.steps import Uneven, find_grid
from memfit.forecast.series.times import Days

_YEARLY_DAYS: Final = (1, 30, 31)


def may_end_in_day(days: Iterable[Days], has_names: bool) -> bool:
    """Nearly any date reads both ways. The second is out if it shuffles the rows or leaves more gaps."""
    dates, others = zip(*days, strict=True)
    if _is_ordered(dates) and not _is_ordered(others):
        return False
    if _is_yearly(others) and others[0].day not in _YEARLY_DAYS:
        return False  # the days of one month, and not the 24th of that month in every year
    if has_names and not _is_yearly(dates):  # spreadsheets write Jan-24 and 15-Jan-24
        return _fullness(others) > _fullness(dates)
    return _fullness(others) >= _fullness(dates)


def _is_ordered(dates: Sequence[datetime]) -> bool:
    return len({before < after for before, after in pairwise(dates)}) <= 1


def _is_yearly(dates: Sequence[datetime]) -> bool:
    return len(dates) > 1 and len({(date.month, date.day) for date in dates}) == 1


def _fullness(dates: Sequence[datetime]) -> float:
    """The share of its steps at which a series of these dates has a row."""
    ticks = np.unique(np.array(dates, "M8[us]").astype(np.int64))
    try:
        return len(ticks) / (int(find_grid(ticks, ticks, True).places[-1]) + 1) if len(ticks) > 1 else 1
    except Uneven:
        return 0
