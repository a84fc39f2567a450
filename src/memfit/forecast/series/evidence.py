"""What a whole column of times says about each of them: or what it leaves open, which is refused."""

import re
import struct
from collections.abc import Callable
from functools import partial
from itertools import repeat
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from memfit.errors import InputError
from memfit.forecast.series.axis import TIME, Axis, Kind, split_digits
from memfit.forecast.series.formats import AS_NUMBER, TimeFormat
from memfit.forecast.series.orders import may_end_in_day
from memfit.forecast.series.packed import PackedDates, names_weeks
from memfit.forecast.series.times import EPOCH, MICRO, MICROS, Days, Stamp, existing, read_time
from memfit.tables.cost import Unusable
from memfit.tables.rows import Row

_PACKED: Final = struct.Struct("<qii")
_REMEMBERED: Final = 16_384  # spellings
_MOST_TO_JUDGE: Final = 1024  # numbers
_DIGITS: Final = (6, 8, 10, 12, 14)  # of a number that spells a time: from 202401 to 20240131134500


class TimeReader:
    """Reads a column's cells, and gathers the evidence for its `Axis`."""

    def __init__(self, format: TimeFormat | None) -> None:
        self._format, self._read = format, format.read if format else read_time
        self._known: dict[object, bytes] = {}
        self._first: dict[str, str] = {}  # where each kind of evidence was first seen
        self._kind = self._example = ""
        self._digits = set(_DIGITS)
        self._zones: set[str | None] = set()
        self._numbers: set[int] = set()  # in millionths
        self._days: dict[Days, None] | None = {}  # in the order read, while all dates have them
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
                    stored = self._weigh(self._read(cells[at]), cells[at], partial(row, at))
                except Unusable as error:
                    faults[at], stored = str(error), bytes(TIME.itemsize)
                else:
                    if key is not None and not (isinstance(key, str) and len(key) > 64):
                        self._known[key] = stored
            found[at] = stored
        return np.frombuffer(b"".join(found), TIME), faults

    def _weigh(self, time: Stamp | int, cell: Any, row: Callable[[], Row]) -> bytes:
        """Notes what one cell shows, and gives its fields."""
        kind = "a number"
        if isinstance(time, Stamp):
            kind = "a time with a UTC offset" if time.when.tzinfo else "a date"
        if self._kind and kind != self._kind:
            raise Unusable(
                f"its time {str(cell)[:64]!r} is {kind}, and {self._first[self._kind]} is {self._kind}: "
                "write all times the same way"
            )
        self._kind, self._example = kind, self._example or str(cell)[:64].strip()
        signs, stored = self._weigh_date(time, cell) if isinstance(time, Stamp) else self._weigh_number(time)
        for evidence in (kind, *signs):
            if evidence not in self._first:
                self._first[evidence] = f"{str(cell)[:64]!r} ({row().place})"
        return stored

    def _weigh_number(self, millionths: int) -> tuple[list[str], bytes]:
        whole, fraction = divmod(millionths, MICROS)
        self._largest = max(self._largest, abs(whole))
        self._digits = {digits for digits in self._digits if not fraction and _spells_date(whole, digits)}
        if len(self._numbers) < _MOST_TO_JUDGE:
            self._numbers.add(millionths)
        return ["fraction"] * bool(fraction), _PACKED.pack(whole, fraction, 0)

    def _weigh_date(self, stamp: Stamp, cell: Any) -> tuple[list[str], bytes]:
        wall, east, signs = stamp.when, 0, [*stamp.signs] + ["clock"] * stamp.has_clock
        if (offset := wall.utcoffset()) is not None:
            wall, east = wall.replace(tzinfo=None), int(offset.total_seconds())
            self._zones.add(getattr(getattr(cell, "clock", None), "zone", None))
        if wall.year in (1969, 2068) and str(wall.year) not in str(cell):
            signs.append(str(wall.year))
        if self._days is None or not stamp.days:
            self._days = None
        elif len(self._days) < _REMEMBERED:
            self._days[stamp.days] = None
        return signs, _PACKED.pack((wall - EPOCH) // MICRO, stamp.shift_days, east)

    def axis(self, heading: str, notes: list[str], rules: set[str]) -> Axis:
        seen = self._first
        if not self._kind:
            return Axis("none")
        if "a number" in seen:
            return self._number_axis(PackedDates(self._numbers, heading), notes, rules)
        if not self._format and names_weeks(heading) and re.fullmatch(r"\d{4}[-/]\d\d?", self._example):
            raise self._ambiguous("a date", "a month or a week", [f"%Y{self._example[4]}%{x}" for x in "mV"])
        kind: Kind = "instant" if self._zones else "local" if "clock" in seen else "date"
        zone = next(iter(self._zones)) if len(self._zones) == 1 else None
        self._check_years()
        return Axis(kind, self._is_month_first() or self._has_lost_zeros(), zone=zone)

    def _number_axis(self, numbers: PackedDates, notes: list[str], rules: set[str]) -> Axis:
        seen, digits = self._first, max(self._digits, default=0)
        if "fraction" in seen and self._largest >= (1 << 62) // MICROS:
            raise InputError(f"the times are too large to have fractions, as {seen['fraction']} has")
        kind: Kind = "decimal" if "fraction" in seen else "whole"
        if self._format:
            return Axis(kind)
        if digits and numbers.is_counter:
            rules.add("a counter by its heading")
        elif digits > 6 or (digits and not numbers.may_not_be_months()):
            notes.append(f"times such as {seen['a number']} were read as dates")
            return Axis("local" if digits > 8 else "date", digits=digits)
        elif formats := numbers.formats():
            raise self._ambiguous("a number", "a date or a plain number", [*formats, AS_NUMBER])
        return Axis(kind, per_second=numbers.per_second if kind == "whole" else 0)

    def _check_years(self) -> None:
        seen = self._first
        if "1969" in seen and "2068" in seen:
            raise InputError(
                f"the years are ambiguous: {seen['2068']} would be in 2068, and {seen['1969']} in 1969. "
                "Write them with four digits"
            )
        if self._days and may_end_in_day(self._days, has_names="in figures" not in seen):
            readings = "a date that ends in its day, or in its year"
            raise self._ambiguous(self._kind, readings, self._like(["ymd", "dmy", "mdy"]))

    def _is_month_first(self) -> bool:
        seen = self._first
        if "day first" in seen and "month first" in seen:
            raise InputError(
                f"{seen['day first']} has the day first and {seen['month first']} the month: "
                "write all dates the same way, best as 2024-01-31"
            )
        # Nobody writes 31.12.2024 with the month first.
        if "either" in seen and not seen.keys() & {"day first", "month first", "dotted"}:
            raise self._ambiguous("either", "day first or month first", self._like(["dmy", "mdy"]))
        return "month first" in seen

    def _has_lost_zeros(self) -> bool:
        seen = self._first
        if "one digit" in seen and ("padded" in seen) == ("no zero lost" in seen):
            raise InputError(
                f"the times are ambiguous: {seen['one digit']} may have lost a zero at its end, as numbers "
                "do. Write two digits after the mark in every row"
            )
        return "padded" in seen and "no zero lost" not in seen

    def _like(self, orders: list[str]) -> list[str]:
        """Formats for the first date, with its fields in each of these orders."""
        if found := re.match(r"\d+([-/.] ?)\d+\1(\d+)", self._example):
            year = "Y" if len(found[2]) == 4 else "y"
            return [found[1].join(f"%{field}" for field in order.replace("y", year)) for order in orders]
        date = re.sub(r" \d\d?:.*", "", self._example)
        spelled = re.sub(r"\d+", "%{}", re.sub(r"[A-Za-z]+", "%b", date), count=2)
        return [spelled.format(*fields) for fields in ("yd", "dy") if "y" in fields[: spelled.count("{}")]]

    def _ambiguous(self, evidence: str, readings: str, formats: list[str]) -> InputError:
        return InputError(
            f"the times are ambiguous: {self._first[evidence]} could be {readings}, and no other row settles "
            f"it. Say which with --time-format: {' or '.join(map(repr, formats))}"
        )


def _key(cell: Any) -> object:
    """What a cell is remembered by, if anything."""
    if type(cell) is str or type(cell) is int:
        return cell
    clock = getattr(cell, "clock", None)  # of an Arrow timestamp
    return clock and (cell.ticks, clock.kind, clock.unit, clock.zone)


def _spells_date(number: int, digits: int) -> bool:
    year, month, day, *clock = split_digits(number, digits)
    is_clock = clock <= [24, 0, 0] and max(clock) < 60
    return 1900 <= year < 2200 and is_clock and bool(existing(year, month, day))
