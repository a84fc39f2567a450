"""What a whole column of times says about each of them: their kind, and the order of day and month."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any, Final, Literal

import numpy as np
from numpy.typing import NDArray

from memfit.errors import InputError
from memfit.files.cost import Unusable
from memfit.files.rows import Row
from memfit.series.times import DAY, EITHER, MICROS, NO_OFFSET, NUMBER, Stamp, exists, read_time, swapped

Ticks = NDArray[np.int64]
Kind = Literal["none", "whole", "decimal", "date", "local", "instant"]
TIME_FIELDS: Final = [("form", "u1"), ("date", "<i4"), ("clock", "<i8"), ("offset", "<i4")]  # of a `Stamp`
TIME: Final = np.dtype(TIME_FIELDS)

_PACKED: Final = struct.Struct("<Biqi")
_REMEMBERED: Final = 16_384  # spellings
_FEWEST_TO_JUDGE: Final = 3
_MOST_TO_JUDGE: Final = 512
_DIGITS: Final = (6, 8, 10, 12, 14)  # of a number that spells a time: from 202401 to 20240131134500


@dataclass(frozen=True)
class Axis:
    """Ticks are microseconds on the wall clock since 1970; or the numbers themselves, or their millionths."""

    kind: Kind
    month_first: bool = False
    digits: int = 0  # if whole numbers spell dates
    zone: str | None = None  # if the input names one

    def ticks(self, points: NDArray[Any]) -> Ticks:
        date, clock = points["date"].astype(np.int64), points["clock"].astype(np.int64)
        if self.kind in ("none", "whole", "decimal"):
            return clock * MICROS + date if self.kind == "decimal" else clock
        if self.digits:
            date, hour, minute, second = _split(clock, self.digits)
            return np.asarray(_midnights(date) + ((hour * 60 + minute) * 60 + second) * MICROS)
        if self.month_first:
            date = np.where(points["form"] == EITHER, swapped(date), date)
        return _midnights(date) + clock

    def offsets(self, points: NDArray[Any]) -> Ticks:
        return points["offset"].astype(np.int64) * (MICROS if self.kind == "instant" else 0)


class TimeReader:
    """Reads a column's cells, and gathers the evidence for its `Axis`."""

    def __init__(self) -> None:
        self._known: dict[object, bytes] = {}
        self._first: dict[str, str] = {}  # where each kind of evidence was first seen
        self._kind = ""
        self._digits = set(_DIGITS)
        self._zones: set[str | None] = set()
        self._undecided: set[int] = set()  # dates that read both ways
        # Each date by its `other`, in the order read, while all have one.
        self._others: dict[int, int] | None = {}
        self._largest = 0

    def read(self, cells: list[Any], row: Callable[[int], Row]) -> tuple[NDArray[Any], dict[int, str]]:
        """The times, with the fields of `TIME`; and by its place, why a cell is none."""
        keys = cells if set(map(type, cells)) <= {str, int} else list(map(_key, cells))
        found, faults = list(map(self._known.get, keys, repeat(b""))), {}
        if len(self._known) >= _REMEMBERED:
            self._known.clear()
        for at, key in enumerate(keys) if b"" in found else ():
            if not (stored := found[at] or self._known.get(key)):
                try:
                    stamp = read_time(cells[at])
                    self._weigh(stamp, cells[at], partial(row, at))
                except Unusable as error:
                    faults[at], stored = str(error), bytes(TIME.itemsize)
                else:
                    stored = _PACKED.pack(*stamp[:4])
                    if key is not None and not (isinstance(key, str) and len(key) > 64):
                        self._known[key] = stored
            found[at] = stored
        return np.frombuffer(b"".join(found), TIME), faults

    def _weigh(self, stamp: Stamp, cell: Any, row: Callable[[], Row]) -> None:
        kind = "a number" if stamp.form == NUMBER else "a date"
        if stamp.offset != NO_OFFSET:
            kind = "a time with a UTC offset"
            self._zones.add(getattr(getattr(cell, "clock", None), "zone", None))
        if self._kind and kind != self._kind:
            raise Unusable(
                f"its time {str(cell)[:64]!r} is {kind}, and {self._first[self._kind]} is {self._kind}: "
                "write all times the same way"
            )
        self._kind, seen = kind, [kind]
        if stamp.form == NUMBER:
            seen += ["fraction"] * bool(stamp.date)
            self._largest = max(self._largest, abs(stamp.clock))
            self._digits = {digits for digits in self._digits if _spells_date(stamp, digits)}
        elif stamp.has_clock:
            seen.append("clock")
        if self._others is None or not stamp.other:
            self._others = None
        elif len(self._others) < _REMEMBERED:
            self._others[stamp.other] = stamp.date
        if stamp.form == EITHER:
            year, month, day = stamp.date // 10_000, stamp.date // 100 % 100, stamp.date % 100
            seen += ["dotted"] * stamp.is_dotted
            if not exists(year, month, day) or not exists(year, day, month):
                seen.append("day first" if exists(year, month, day) else "month first")
            elif len(self._undecided) < _MOST_TO_JUDGE:
                self._undecided.add(stamp.date)
                seen += ["either"] * (day != month)
        for evidence in seen:
            if evidence not in self._first:
                self._first[evidence] = f"{str(cell)[:64]!r} ({row().place})"

    def axis(self, notes: list[str]) -> Axis:
        seen = self._first
        if not self._kind:
            return Axis("none")
        if "a number" in seen:
            if "fraction" in seen and self._largest >= (1 << 62) // MICROS:
                raise InputError(f"the times are too large to have fractions, as {seen['fraction']} has")
            if self._digits:
                notes.append(f"times such as {seen['a number']} were read as dates")
                digits = max(self._digits)
                return Axis("local" if digits > 8 else "date", digits=digits)
            return Axis("decimal" if "fraction" in seen else "whole")
        kind: Kind = "instant" if self._zones else "local" if "clock" in seen else "date"
        zone = next(iter(self._zones)) if len(self._zones) == 1 else None
        self._check_years(notes)
        return Axis(kind, self._is_month_first(notes), zone=zone)

    def _check_years(self, notes: list[str]) -> None:
        """24-01-31 is read as a day of 2031, which shuffles a table that has the year first, or none."""
        if not self._others or len(self._others) < _FEWEST_TO_JUDGE:
            return
        others, dates = np.array(list(self._others.items()), np.int64).T
        if not (_is_ordered(others) and _is_mostly_even(others)):
            return
        example = self._first[self._kind]
        if not (_is_ordered(dates) or _is_even(dates)):
            raise InputError(
                f"the dates are ambiguous: they are in order only if {example} ends in its day, and not in "
                "its year. Write them as 2024-01-31"
            )
        notes.append(f"the last two digits of dates such as {example} were read as the year")

    def _is_month_first(self, notes: list[str]) -> bool:
        seen = self._first
        if "day first" in seen and "month first" in seen:
            raise InputError(
                f"{seen['day first']} has the day first and {seen['month first']} the month: "
                "write all dates the same way, best as 2024-01-31"
            )
        if "either" not in seen or seen.keys() & {"day first", "month first", "dotted"}:
            return "month first" in seen
        dates = np.array(sorted(self._undecided), np.int64)
        day_first, month_first = _is_even(dates), _is_even(swapped(dates))
        if day_first == month_first or len(dates) < _FEWEST_TO_JUDGE:
            raise InputError(
                f"the dates are ambiguous: {seen['either']} could have the day or the month first, and no "
                "other date settles it. Write them as 2024-01-31"
            )
        order = "month" if month_first else "day"
        notes.append(
            f"dates such as {seen['either']} were read {order} first: only so are they evenly spaced"
        )
        return month_first


def _key(cell: Any) -> object:
    """What a cell is remembered by, if anything."""
    if type(cell) is str or type(cell) is int:
        return cell
    clock = getattr(cell, "clock", None)  # of an Arrow timestamp
    return clock and (cell.ticks, clock.kind, clock.unit, clock.zone)


def _midnights(dates: Ticks) -> Ticks:
    months = (dates // 10_000 - 1970) * 12 + dates // 100 % 100 - 1
    days = months.astype("M8[M]").astype("M8[D]").astype(np.int64) + dates % 100 - 1
    return days * DAY


def _is_even(dates: Ticks) -> bool:
    dates = np.sort(dates)
    months = dates // 10_000 * 12 + dates // 100 % 100
    by_month = len(set(dates % 100)) == 1 and len(set(np.diff(months))) == 1
    return by_month or len(set(np.diff(_midnights(dates)))) == 1


def _is_mostly_even(dates: Ticks) -> bool:
    distances = np.diff(_midnights(dates))
    return _is_even(dates) or 2 * np.unique(distances, return_counts=True)[1].max() > len(distances)


def _is_ordered(dates: Ticks) -> bool:
    return len(set(np.sign(np.diff(dates)))) == 1


def _split(number: Any, digits: int) -> tuple[Any, Any, Any, Any]:
    """YYYYMMDD, hour, minute and second, of a number or an array."""
    full = (number * 100 + 1) * 10**6 if digits == 6 else number * 10 ** (14 - digits)
    return full // 10**6, full // 10_000 % 100, full // 100 % 100, full % 100


def _spells_date(stamp: Stamp, digits: int) -> bool:
    date, hour, minute, second = _split(stamp.clock, digits)
    year, is_clock = date // 10_000, (hour, minute, second) <= (24, 0, 0) and max(minute, second) < 60
    return not stamp.date and 1900 <= year < 2200 and is_clock and exists(year, date // 100 % 100, date % 100)
