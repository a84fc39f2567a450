"""Where a date such as 24-01-31 has its year."""

from typing import Final

import numpy as np

from memfit.forecast.series.axis import Ticks, midnights
from memfit.forecast.series.steps import Uneven, find_grid

_YEARLY_DAYS: Final = (1, 30, 31)


def may_end_in_day(dates: Ticks, others: Ticks, has_names: bool) -> bool:
    """`dates` end in their year. `others` are the same cells read as ending in their day, and all exist.

    Nearly any date reads both ways. The second reading is out if it shuffles the rows or leaves more gaps.
    """
    if _is_ordered(dates) and not _is_ordered(others):
        return False
    if len(dates) > 1 and _is_yearly(others) and others[0] % 100 not in _YEARLY_DAYS:
        return False  # the days of one month, and not the 24th of that month in every year
    fullness, others_fullness = _fullness(dates), _fullness(others)
    if has_names and not (len(dates) > 1 and _is_yearly(dates)):  # spreadsheets write Jan-24 and 15-Jan-24
        return others_fullness > fullness
    return others_fullness >= fullness


def _is_ordered(dates: Ticks) -> bool:
    return len(set(np.sign(np.diff(dates)))) <= 1


def _is_yearly(dates: Ticks) -> bool:
    return len(set(dates % 10_000)) == 1


def _fullness(dates: Ticks) -> float:
    """The share of its steps at which a series of these dates has a row."""
    ticks = np.unique(midnights(dates))
    try:
        return len(ticks) / (int(find_grid(ticks, ticks, True).places[-1]) + 1) if len(ticks) > 1 else 1
    except Uneven:
        return 0
