"""The spellings of a time. Whether the day or the month comes first is left for the whole column to say.

dateutil would guess for each cell on its own.
"""

import math
import re
from contextlib import suppress
from datetime import datetime, time, timedelta
from numbers import Integral
from typing import Any, Final, NamedTuple

from memfit.tables.cost import Unusable
from memfit.tables.kinds import SpelledNumber

MICROS: Final = 1_000_000
DAY: Final = 86_400 * MICROS
EPOCH, MICRO = datetime(1970, 1, 1), timedelta(microseconds=1)
Days = tuple[datetime, datetime]  # one date, read as ending in its year and as ending in its day


class Stamp(NamedTuple):
    """A cell that holds a date."""

    when: datetime
    has_clock: bool = False
    signs: tuple[str, ...] = ()  # what it shows of how the whole column is written
    shift_days: int = 0  # to its second reading: with the month first, or with 2023.1 as October
    days: Days | None = None  # if its short year may really be the day, as in 24-01-31 or Jan 31


# `fromisoformat` is given no other text, as it takes any mark for the T: 2024-01-31+01:00 would be 1 o'clock.
_ISO: Final = re.compile(
    r"\d{4}-\d\d-\d\d([t ](?!24)\d\d:\d\d(:\d\d(\.\d{1,9})?)?(z|[+-]\d\d:[0-5]\d)?)?"
    r"|\d{8}t(?!24)\d{6}z?|\d{4}-?w\d\d",
    re.ASCII,
)
_NAMES: Final = "january february march april may june july august september october november december"
_MONTHS: Final = {full[:size]: at for at, full in enumerate(_NAMES.split(), 1) for size in (3, 4, 9)}
_CLOCK: Final = (
    r"(?P<hour>\d\d?)(?P<rest>(?::\d\d(?::\d\d(?:[.,]\d{1,9})?)?)?)(?: ?(?P<half>[ap])\.?m\.?)?"
    r" ?(?P<zone>z|utc|gmt|(?:utc|gmt)?(?P<offset>[+-]\d\d(?::?[0-5]\d)?))?"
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
    )
]
_NUMBER: Final = re.compile(r"([+-]?\d{1,19})(?:[.,](\d{1,20}))?", re.ASCII)
_ONLY_CLOCK: Final = re.compile(rf"(?=\d\d?:){_CLOCK}", re.ASCII)
_LONGEST: Final = 64
_PIVOT_YEAR: Final = 69  # as in POSIX: 68 is 2068, and 69 is 1969


def read_time(cell: Any) -> Stamp | int:
    """A date, or else a number in millionths. Raises `Unusable`."""
    if isinstance(cell, Integral) and not isinstance(cell, bool):
        return _number(int(cell) * MICROS)
    if isinstance(cell, float | SpelledNumber) and math.isfinite(value := float(cell)) and abs(value) < 1e15:
        return round(value * MICROS)
    text = "" if cell is None else " ".join(str(cell)[: 2 * _LONGEST].lower().split())
    if not text:
        raise Unusable("the time is missing: fill it in, or delete a row of units or totals")
    if number := _NUMBER.fullmatch(text):
        millionths = round(float(f"0.{number[2] or 0}") * MICROS) * (-1 if text[0] == "-" else 1)
        return _number(int(number[1]) * MICROS + millionths)
    with suppress(ValueError, KeyError, OverflowError):
        if _ISO.fullmatch(text):
            return Stamp(datetime.fromisoformat(text.upper()), has_clock=len(text) > len("2024-01-31"))
        for pattern in (*_DATES, *_PERIODS):
            if found := pattern.fullmatch(text):
                parts = found.groupdict()
                return at_clock(_stamp(parts), found) if parts.get("hour") else _stamp(parts)
    fix = "write it as 2024-01-31 or 2024-01-31 13:45:00, or give --time-format"
    if not re.search(r"\d", text):
        fix = "if its row is a second header row, or holds units or totals, delete it"
    raise Unusable(f"{str(cell)[:_LONGEST]!r} is not a time: {fix}")


def match_clock(cell: Any) -> re.Match[str] | None:
    """A time of day, with no date."""
    return _ONLY_CLOCK.fullmatch(str(cell)[:_LONGEST].strip().lower())


def at_clock(stamp: Stamp, clock: re.Match[str]) -> Stamp:
    """A date at that time of day. Raises `ValueError`."""
    when, hour, rest = stamp.when, int(clock["hour"]), clock["rest"]
    if clock["half"]:
        if not 1 <= hour <= 12:
            raise ValueError
        hour = hour % 12 + 12 * (clock["half"] == "p")
    if hour == 24 and not rest.strip(":.,0"):  # 24:00 ends a day
        when, hour = when + timedelta(days=1), 0
    zone = clock["offset"] or ("Z" if clock["zone"] else "")
    return Stamp(datetime.combine(when, time.fromisoformat(f"{hour:02}{rest}{zone}")), True, *stamp[2:])


def existing(year: int, month: int, day: int) -> datetime | None:
    try:
        return datetime(year, month, day)
    except ValueError:
        return None


def _number(millionths: int) -> int:
    if abs(millionths // MICROS) >= 1 << 62:
        raise Unusable(f"{millionths // MICROS} is too large for a time")
    return millionths


def _stamp(parts: dict[str, Any]) -> Stamp:
    year, day, ending_in_day = int(parts["year"]), int(parts.get("day") or 1), None
    if "quarter" in parts:
        month = 3 * int(parts["quarter"]) - 2
    else:
        month = _MONTHS[parts["name"]] if "name" in parts else int(parts["month"])
    if len(parts["year"]) == 2:
        if len(leading := parts.get("day", "00")) == 2:
            ending_in_day = existing(2000 + int(leading), month, year)
        year += 2000 if year < _PIVOT_YEAR else 1900
    if "mark" not in parts:
        when = datetime(year, month, day)
        return Stamp(when, days=(when, ending_in_day) if ending_in_day else None)
    signs = ("in figures", "dotted") if parts["mark"] == "." else ("in figures",)
    if (day_first := existing(year, month, day)) is None:
        return Stamp(datetime(year, day, month), signs=(*signs, "month first"))
    days = (day_first, ending_in_day) if ending_in_day else None
    if (month_first := existing(year, day, month)) is None:
        return Stamp(day_first, signs=(*signs, "day first"), days=days)
    shift_days = (month_first - day_first).days
    return Stamp(day_first, False, (*signs, "either") if shift_days else signs, shift_days, days)
