"""The spellings of a time. Whether the day or the month comes first is left for the whole column to say."""

import calendar
import datetime
import math
import re
from numbers import Integral
from typing import Any, Final, NamedTuple

from memfit.tables.cost import Unusable
from memfit.tables.kinds import SpelledNumber

MICROS: Final = 1_000_000
DAY: Final = 86_400 * MICROS

# Forms. EITHER is a date whose first two numbers have yet to be told apart; it is stored day first.
# ONE_DIGIT is 2023.1: its `date` is January's, and its `clock` is October's date, or 0 if there is none.
NUMBER, DATE, EITHER, ONE_DIGIT = 0, 1, 2, 3
NO_OFFSET: Final = -(1 << 31)


class Stamp(NamedTuple):
    form: int
    date: int  # as the number YYYYMMDD; of a NUMBER, its millionths
    clock: int  # microseconds since midnight; of a NUMBER, its whole part
    offset: int = NO_OFFSET  # seconds east of UTC
    has_clock: bool = False
    is_dotted: bool = False  # 31.12.2024, which nobody writes month first
    other: int = 0  # the date if its short year is really the day, as in 24-01-31 or Jan 31


_NAMES: Final = "january february march april may june july august september october november december"
_MONTHS: Final = {full[:size]: at for at, full in enumerate(_NAMES.split(), 1) for size in (3, 4, 9)}
_CLOCK: Final = (
    r"(?P<hour>\d\d?)(?::(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,9}))?)?)?"
    r"(?: ?(?P<half>[ap])\.?m\.?)?"
    r" ?(?P<zone>z|utc|gmt|(?:utc|gmt)?[+-]\d\d(?::?\d\d)?)?"
)
_WEEKDAY: Final = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_DATES: Final = [
    re.compile(rf"{_WEEKDAY}{date}(?:(?:t|_|,? ){_CLOCK})?", re.ASCII)
    for date in (
        r"(?P<year>\d{4})[-/.年](?P<month>\d\d?)[-/.月](?P<day>\d\d?)日?",
        r"(?P<day>\d\d?)(?P<mark>[-/.]) ?(?P<month>\d\d?)(?P=mark) ?(?P<year>\d{4}|\d\d)",
        r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[- /]?(?P<name>[a-z]{3,9})\.?,?[- /]?(?P<year>\d{4}|\d\d)",
        r"(?P<name>[a-z]{3,9})\.?[- ](?P<day>\d\d?)(?:st|nd|rd|th)?,?[- ](?P<year>\d{4})",
        r"(?P<year>\d{4})[-/](?P<name>[a-z]{3,9})[-/](?P<day>\d\d?)",
        r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)",
    )
]
_PERIODS: Final = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        r"(?P<year>\d{4})(?:[-/年]| ?m)(?P<month>\d\d?)月?",
        r"(?P<month>\d\d?)[-/](?P<year>\d{4})",
        r"(?P<name>[a-z]{3,9})\.?[- /]?(?P<year>\d{4}|\d\d)",
        r"(?P<year>\d{4})[- ](?P<name>[a-z]{3,9})",
        r"(?P<year>\d{4})[- ]?q(?P<quarter>[1-4])",
        r"q(?P<quarter>[1-4])[- /]?(?P<year>\d{4})",
        r"(?P<year>\d{4})-?w(?P<week>\d\d)",
        r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)t(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)(?P<zone>z)?",
    )
]
_NUMBER: Final = re.compile(r"([+-]?\d{1,19})(?:[.,](\d{1,20}))?", re.ASCII)
_ONLY_CLOCK: Final = re.compile(rf"(?=\d\d?:){_CLOCK}", re.ASCII)
_LONGEST: Final = 64
_PIVOT_YEAR: Final = 69  # as in POSIX: 68 is 2068, and 69 is 1969


def read_time(cell: Any) -> Stamp:
    """Raises `Unusable`."""
    if isinstance(cell, Integral) and not isinstance(cell, bool):
        return _number(int(cell), 0)
    if isinstance(cell, float | SpelledNumber) and math.isfinite(value := float(cell)) and abs(value) < 1e15:
        return _number(*divmod(round(value * MICROS), MICROS))
    text = "" if cell is None else " ".join(str(cell)[: 2 * _LONGEST].lower().split())
    if not text:
        raise Unusable("the time is missing: fill it in, or delete a row of units or totals")
    if number := _NUMBER.fullmatch(text):
        millionths = round(float(f"0.{number[2] or 0}") * MICROS) * (-1 if text[0] == "-" else 1)
        return _number(*divmod(int(number[1]) * MICROS + millionths, MICROS))
    for pattern in (*_DATES, *_PERIODS):
        if found := pattern.fullmatch(text):
            try:
                return _stamp(found.groupdict())
            except (ValueError, KeyError):
                break
    fix = "write it as 2024-01-31 or 2024-01-31 13:45:00, or give --time-format"
    if not re.search(r"\d", text):
        fix = "if its row is a further heading, or holds units or totals, delete it"
    raise Unusable(f"{str(cell)[:_LONGEST]!r} is not a time: {fix}")


def is_date(cell: Any) -> bool:
    try:
        return read_time(cell).form != NUMBER
    except Unusable:
        return False


def is_clock(cell: Any) -> bool:
    """A time of day, with no date."""
    return bool(_ONLY_CLOCK.fullmatch(str(cell)[:_LONGEST].strip().lower()))


def exists(year: int, month: int, day: int) -> bool:
    return year >= 1 and 1 <= month <= 12 and 1 <= day <= calendar.monthrange(year, month)[1]


def swapped(date: Any) -> Any:
    """YYYYDDMM for YYYYMMDD, of a number or an array."""
    return date // 10_000 * 10_000 + date % 100 * 100 + date // 100 % 100


def _number(whole: int, millionths: int) -> Stamp:
    if abs(whole) >= 1 << 62:
        raise Unusable(f"{whole} is too large for a time")
    return Stamp(NUMBER, millionths, whole)


def _stamp(parts: dict[str, Any]) -> Stamp:
    year, day, mark = int(parts["year"]), int(parts.get("day") or 1), parts.get("mark")
    short_year = year if len(parts["year"]) == 2 else None
    if short_year is not None:
        year += 2000 if year < _PIVOT_YEAR else 1900
    if parts.get("week"):
        year, month, day = datetime.date.fromisocalendar(year, int(parts["week"]), 1).timetuple()[:3]
    elif parts.get("quarter"):
        month = 3 * int(parts["quarter"]) - 2
    else:
        month = _MONTHS[parts["name"]] if parts.get("name") else int(parts["month"])
    if not (exists(year, month, day) or (mark and exists(year, day, month))):
        raise ValueError
    form, date = EITHER if mark else DATE, year * 10_000 + month * 100 + day
    other, other_year = 0, 2000 + int(parts.get("day") or 0)
    if (
        short_year is not None
        and len(parts.get("day") or "00") == 2
        and exists(other_year, month, short_year)
    ):
        other = other_year * 10_000 + month * 100 + short_year
    if parts.get("hour") is None:
        return Stamp(form, date, 0, is_dotted=mark == ".", other=other)
    return Stamp(form, date, _clock(parts), _offset(parts["zone"]), True, mark == ".", other)


def _clock(parts: dict[str, Any]) -> int:
    hour, minute, second = (int(parts[name] or 0) for name in ("hour", "minute", "second"))
    if parts.get("half"):
        if not 1 <= hour <= 12:
            raise ValueError
        hour = hour % 12 + 12 * (parts["half"] == "p")
    micros = ((hour * 60 + minute) * 60 + second) * MICROS + int(
        (parts.get("fraction") or "").ljust(6, "0")[:6]
    )
    if minute > 59 or second > 59 or micros > DAY:  # 24:00 ends a day
        raise ValueError
    return micros


def _offset(zone: str | None) -> int:
    if zone is None:
        return NO_OFFSET
    digits = re.sub(r"\D", "", zone).ljust(4, "0")
    if int(digits[:2]) > 23 or int(digits[2:]) > 59:
        raise ValueError
    return (int(digits[:2]) * 3600 + int(digits[2:]) * 60) * (-1 if "-" in zone else 1)
