"""The kind of a table's times, and how the stored ones become ticks."""

from dataclasses import dataclass
from typing import Any, Final, Literal

import numpy as np
from numpy.typing import NDArray

from memfit.forecast.series.times import DAY, MICROS

Ticks = NDArray[np.int64]
Kind = Literal["none", "whole", "decimal", "date", "local", "instant"]
# A date's microseconds, the days to its second reading, and its seconds east of UTC; or a number's whole
# part, and its millionths.
TIME_FIELDS: Final = [("ticks", "<i8"), ("rest", "<i4"), ("offset", "<i4")]
TIME: Final = np.dtype(TIME_FIELDS)


@dataclass(frozen=True)
class Axis:
    """Ticks are microseconds on the wall clock since 1970; or the numbers themselves, or their millionths."""

    kind: Kind
    is_shifted: bool = False  # dates take their second reading
    digits: int = 0  # if whole numbers spell dates
    zone: str | None = None  # if the input names one
    per_second: int = 0  # if whole numbers may count from 1970

    def ticks(self, points: NDArray[Any]) -> Ticks:
        ticks: Ticks = points["ticks"].astype(np.int64)
        if self.kind == "decimal":
            return ticks * MICROS + points["rest"].astype(np.int64)
        if self.digits:
            year, month, day, hour, minute, second = split_digits(ticks, self.digits)
            days = first_days((year - 1970) * 12 + month - 1) + day - 1
            return np.asarray((((days * 24 + hour) * 60 + minute) * 60 + second) * MICROS)
        return ticks + points["rest"].astype(np.int64) * DAY if self.is_shifted else ticks

    def offsets(self, points: NDArray[Any]) -> Ticks:
        return points["offset"].astype(np.int64) * MICROS


def first_days(months: Ticks) -> Ticks:
    """Both count from 1970."""
    return months.astype("M8[M]").astype("M8[D]").astype(np.int64)


def split_digits(number: Any, digits: int) -> tuple[Any, ...]:
    """Year, month, day, hour, minute and second, of a number or an array."""
    full = (number * 100 + 1) * 10**6 if digits == 6 else number * 10 ** (14 - digits)
    return full // 10**10, *(full // 10**place % 100 for place in (8, 6, 4, 2, 0))
