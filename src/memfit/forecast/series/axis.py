"""The kind of a table's times, and how the stored ones become ticks."""

from dataclasses import dataclass
from typing import Any, Final, Literal

import numpy as np
from numpy.typing import NDArray

from memfit.forecast.series.times import DAY, EITHER, MICROS, ONE_DIGIT, swapped

Ticks = NDArray[np.int64]
Kind = Literal["none", "whole", "decimal", "date", "local", "instant"]
TIME_FIELDS: Final = [("form", "u1"), ("date", "<i4"), ("clock", "<i8"), ("offset", "<i4")]  # of a `Stamp`
TIME: Final = np.dtype(TIME_FIELDS)


@dataclass(frozen=True)
class Axis:
    """Ticks are microseconds on the wall clock since 1970; or the numbers themselves, or their millionths."""

    kind: Kind
    month_first: bool = False
    digits: int = 0  # if whole numbers spell dates
    zone: str | None = None  # if the input names one
    lost_zeros: bool = False  # 2023.1 is 2023.10
    per_second: int = 0  # if whole numbers may count from 1970

    def ticks(self, points: NDArray[Any]) -> Ticks:
        date, clock = points["date"].astype(np.int64), points["clock"].astype(np.int64)
        if self.kind in ("none", "whole", "decimal"):
            return clock * MICROS + date if self.kind == "decimal" else clock
        if self.digits:
            date, hour, minute, second = split_digits(clock, self.digits)
            return np.asarray(midnights(date) + ((hour * 60 + minute) * 60 + second) * MICROS)
        if self.month_first:
            date = np.where(points["form"] == EITHER, swapped(date), date)
        if (is_short := points["form"] == ONE_DIGIT).any():
            date, clock = np.where(is_short & self.lost_zeros, clock, date), np.where(is_short, 0, clock)
        return midnights(date) + clock

    def offsets(self, points: NDArray[Any]) -> Ticks:
        return points["offset"].astype(np.int64) * (MICROS if self.kind == "instant" else 0)


def midnights(dates: Ticks) -> Ticks:
    months = (dates // 10_000 - 1970) * 12 + dates // 100 % 100 - 1
    days = months.astype("M8[M]").astype("M8[D]").astype(np.int64) + dates % 100 - 1
    return days * DAY


def split_digits(number: Any, digits: int) -> tuple[Any, Any, Any, Any]:
    """YYYYMMDD, hour, minute and second, of a number or an array."""
    full = (number * 100 + 1) * 10**6 if digits == 6 else number * 10 ** (14 - digits)
    return full // 10**6, full // 10_000 % 100, full // 100 % 100, full % 100
