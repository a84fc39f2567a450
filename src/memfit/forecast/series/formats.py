"""Times as --time-format spells them."""

import datetime
import re
from typing import Any, Final

from memfit.errors import InputError
from memfit.forecast.series.times import (
    DATE,
    MICROS,
    NO_OFFSET,
    NUMBER,
    ONE_DIGIT,
    Stamp,
    is_clock,
    read_time,
)
from memfit.tables.cost import Unusable

AS_NUMBER, AS_EXCEL, AS_EPOCH = "number", "excel", "%s"

_EXCEL_ZERO: Final = datetime.datetime(1899, 12, 30)
_EPOCH: Final = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_DIRECTIVES: Final = frozenset("aAbBcdfGHIjmMpqSuUVwWxXyYzZ%")
_TWO_DIGITS_EACH: Final = re.compile(r"%[ymdV](%[YymdHMSUVW])+")
_DECIMAL: Final = re.compile(r"%[YGy][.,]%[mUVW]")
_LONGEST: Final = 128


class TimeFormat:
    """`strptime`'s, where a week needs no weekday and %q is a quarter; or one of the three names above."""

    def __init__(self, spelled: str) -> None:
        self.spelled = spelled
        self._letters = letters = set(re.findall("%(.?)", spelled))
        if spelled not in (AS_NUMBER, AS_EXCEL, AS_EPOCH) and not (
            letters <= _DIRECTIVES and letters & set("YyGcx")
        ):
            raise InputError(
                f"--time-format {spelled!r} should be a format of strptime that has the year, such as "
                f"%d/%m/%Y; or one of {AS_EPOCH}, {AS_EXCEL} and {AS_NUMBER}"
            )
        self._format, self._weekday = spelled.replace("%q", "%m"), ""
        if "V" in letters:
            self._format = self._format.replace("%Y", "%G")
        if letters & set("UVW") and not letters & set("aAuw"):  # strptime would ignore the week
            self._format, self._weekday = self._format + "|%w", "|0" if "U" in letters else "|1"
        self._has_clock = bool(letters & set("HIXc"))
        self._width = len(spelled) + 2 * ("Y" in letters) if _TWO_DIGITS_EACH.fullmatch(spelled) else 0

    def read(self, cell: Any) -> Stamp:
        """Raises `Unusable`."""
        text = " ".join(str(cell)[:_LONGEST].split())
        if cell is None or not text or hasattr(cell, "clock"):  # Arrow's dates have no spelling
            return read_time(cell)
        # The time of day may follow in any spelling, as it does when it has a column of its own.
        date, clock = text, ""
        if not self._has_clock and (found := re.search(r"[ T](\d\d?:.*)", text)) and is_clock(found[1]):
            date, clock = text[: found.start()], found[1]
        try:
            stamp = self._read(date)
        except (ValueError, OverflowError, re.error, Unusable):
            raise Unusable(f"{text[:64]!r} does not fit --time-format {self.spelled}") from None
        if not clock:
            return stamp
        if stamp.form != DATE or stamp.has_clock:
            raise Unusable(f"{text[:64]!r} has a time of day, which --time-format {self.spelled} lacks")
        return read_time(f"{stamp.date:08d} {clock}")

    def _read(self, text: str) -> Stamp:
        if self.spelled in (AS_NUMBER, AS_EXCEL, AS_EPOCH):
            return self._read_number(text)
        if not re.search("[.,]", self.spelled):
            text = text.removesuffix(".0")  # a column of whole numbers that has been through floats
        # As numbers, 050131 has lost its first zero and 1.2020 its last.
        if text.isdecimal():
            text = text.zfill(self._width)
        if self.spelled[-3:] in (".%Y", ",%Y"):
            text = re.sub(r"(?<=[.,])\d{1,3}\Z", lambda year: year[0].ljust(4, "0"), text)
        if not (_DECIMAL.fullmatch(self.spelled) and re.search(r"[.,]\d\Z", text)):
            return self._parse(text)
        stamp = self._parse(text)._replace(form=ONE_DIGIT)
        try:
            return stamp._replace(clock=self._parse(text + "0").date)
        except ValueError:
            return stamp

    def _parse(self, text: str) -> Stamp:
        when = datetime.datetime.strptime(text + self._weekday, self._format)
        if "q" in self._letters:
            when = when.replace(month=3 * when.month - 2)
        return _stamp(when, self._has_clock)

    def _read_number(self, text: str) -> Stamp:
        number = read_time(text)
        if number.form != NUMBER:
            raise ValueError
        if self.spelled == AS_NUMBER:
            return number
        if self.spelled == AS_EPOCH:
            return _stamp(_EPOCH + datetime.timedelta(seconds=number.clock, microseconds=number.date), True)
        seconds = round(number.date * 86_400 / MICROS)
        return _stamp(_EXCEL_ZERO + datetime.timedelta(number.clock, seconds), bool(seconds))

    @property
    def is_decimal(self) -> bool:
        """Whether a time looks like a number with a fraction, whose last zero a spreadsheet drops."""
        return bool(_DECIMAL.fullmatch(self.spelled))


def _stamp(when: datetime.datetime, has_clock: bool) -> Stamp:
    clock = ((when.hour * 60 + when.minute) * 60 + when.second) * MICROS + when.microsecond
    east = when.utcoffset()
    offset = NO_OFFSET if east is None else int(east.total_seconds())
    return Stamp(DATE, when.year * 10_000 + when.month * 100 + when.day, clock, offset, has_clock)
