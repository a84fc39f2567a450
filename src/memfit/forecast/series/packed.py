"""Numbers that may spell dates, as 240131 and 2023.12 do, or may count something."""

import re
from collections.abc import Collection
from decimal import Decimal
from itertools import pairwise
from typing import Final

from memfit.forecast.series.formats import AS_EXCEL, TimeFormat
from memfit.forecast.series.times import MICROS, Stamp
from memfit.tables.cost import Unusable

# By the digits of the largest number, which may have lost a zero in front.
_WHOLE: Final = {
    4: "%y%m %y%W",
    5: "%Y%q %y%j %y%m%d %d%m%y %m%d%y",
    6: "%Y%m %G%V %Y%q %y%m%d %d%m%y %m%d%y",
    7: "%Y%j %d%m%Y %m%d%Y",
    8: "%Y%m%d %d%m%Y %m%d%Y %y%m%d%H",
    10: "%Y%m%d%H %y%m%d%H%M",
    12: "%Y%m%d%H%M %y%m%d%H%M%S",
    14: "%Y%m%d%H%M%S",
}
_WITH_FRACTIONS: Final = "%Y.%m %G.%V %Y.%q %m.%Y"
_YEARS: Final = range(1800, 2200)
_EXCEL_DAYS: Final = range(25_569, 54_789)  # 1970 to 2049
_EPOCH_SECONDS: Final = range(300_000_000, 4_200_000_000)  # 1979 to 2103
_MISTYPED: Final = 0.1  # a few bad dates do not make a counter of the rest

_COUNTING: Final = frozenset(("step", "index", "counter", "count", "iteration", "sample", "tick", "frame"))
_WEEKS: Final = frozenset(("week", "wk", "yearweek", "yyyyww", "kw", "woche", "semana", "semaine"))
_PARTS: Final = _WEEKS | {"month", "quarter", "yymm"}
_DATES: Final = _PARTS | {"date", "datetime", "timestamp", "ds", "day", "period", "datum", "fecha"}


def names_weeks(heading: str) -> bool:
    return bool(_words(heading) & _WEEKS)


def _words(heading: str) -> set[str]:
    return set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", heading).lower()))


class PackedDates:
    """Some of a column's distinct numbers, in millionths, and its heading."""

    def __init__(self, millionths: Collection[int], heading: str) -> None:
        self._numbers = numbers = sorted(millionths)
        self._words = _words(heading)
        self._low, self._high = numbers[0] // MICROS, numbers[-1] // MICROS
        self._has_fractions = any(number % MICROS for number in numbers)
        self.is_even = len({after - before for before, after in pairwise(numbers)}) <= 1
        self.are_years = self._low in _YEARS and self._high in _YEARS and not self._has_fractions
        self.is_counter = self.is_even and bool(self._words & _COUNTING)

    @property
    def per_second(self) -> int:
        """Their unit, if they lie where times since 1970 do; else 0."""
        units = () if self._has_fractions or self._words & _COUNTING else (1, 10**3, 10**6, 10**9)
        ends = self._low, self._high
        return next((unit for unit in units if all(end // unit in _EPOCH_SECONDS for end in ends)), 0)

    def formats(self) -> list[str]:
        """Those that they may be written in. Short numbers fit by chance, so they need a further sign."""
        digits = len(str(self._high))
        if self.is_counter or self._low < 0 or (self.are_years and self._words == {"year"}):
            return []
        is_named = bool(self._words & (_PARTS if self.are_years else _DATES))
        is_evidence = is_named or digits >= 6 or self._has_fractions
        formats = [
            format
            for format in (_WITH_FRACTIONS if self._has_fractions else _WHOLE.get(digits, "")).split()
            if (
                self._fit(format, _MISTYPED) if self._roll_over(format) else is_evidence and self._fit(format)
            )
        ]
        if self._low // 100 == self._high // 100 and not self._has_fractions:
            # Only the year of such a date would change, and it goes on as a counter does.
            formats = [format for format in formats if format[-1] not in "yY"]
        is_serial = self._low in _EXCEL_DAYS and self._high in _EXCEL_DAYS and not self._words & _COUNTING
        return formats + [AS_EXCEL] * (is_serial and (is_named or not self.is_even))

    @property
    def spell_dates(self) -> bool:
        """Rising values often lie where Excel's days do, so those need an even step."""
        return any(format != AS_EXCEL or self.is_even for format in self.formats())

    def may_not_be_months(self) -> bool:
        """202401 is January 2024, unless the heading or the other numbers allow a second reading."""
        if self._words & _WEEKS or (
            self._fit("%Y%q") and ("quarter" in self._words or self._roll_over("%Y%m"))
        ):
            return True
        return self._fit("%y%m%d") and not self._roll_over("%Y%m")

    def _fit(self, format: str, mistyped: float = 0) -> bool:
        read, spare = TimeFormat(format).read, mistyped * len(self._numbers)
        for number in self._numbers:
            try:
                stamp = read(f"{Decimal(number) / MICROS:f}")
                spare -= not (isinstance(stamp, Stamp) and stamp.when.year in _YEARS)
            except Unusable:
                spare -= 1
            if spare < 0:
                return False
        return True

    def _roll_over(self, format: str) -> bool:
        """Whether they jump wherever the last field starts again, as from 2312 to 2401."""
        unit = MICROS * (1 if self._has_fractions else 10 if format.endswith("%q") else 100)
        inside, across = set[int](), set[int]()
        for before, after in pairwise(self._numbers):
            (inside if before // unit == after // unit else across).add(after - before)
        return bool(inside and across) and min(across) > min(inside)
