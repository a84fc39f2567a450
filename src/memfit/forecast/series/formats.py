"""Times as --time-format spells them."""

import re
from datetime import UTC, datetime, timedelta
from typing import Any, Final

from memfit.errors import InputError
from memfit.forecast.series.times import EPOCH, MICRO, MICROS, Stamp, at_clock, match_clock, read_time
from memfit.tables.cost import Unusable

AS_NUMBER, AS_EXCEL, AS_EPOCH = "number", "excel", "%s"

_EXCEL_ZERO: Final = datetime(1899, 12, 30)
_DIRECTIVES: Final = frozenset("aAbBcdfGHIjmMpqSuUVwWxXyYzZ%")
_TWO_DIGITS_EACH: Final = re.compile(r"%[ymdV](%[YymdHMSUVW])+")
_DECIMAL: Final = re.compile(r"%[YGy][.,]%[mUVW]")
_PACKED_CLOCKS: Final = {"%H%M": 4, "%H%M%S": 6}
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

    def read(self, cell: Any) -> Stamp | int:
        """As `read_time`."""
        text = " ".join(str(cell)[:_LONGEST].split())
        if cell is None or not text or hasattr(cell, "clock"):  # Arrow's dates have no spelling
            return read_time(cell)
        # The time of day may follow in any spelling, as it does when it has a column of its own.
        found = None if self._has_clock else re.search(r"[ T](\d\d?:.*)", text)
        try:
            if not (found and (clock := match_clock(found[1]))):
                return self._read(text)
            if isinstance(stamp := self._read(text[: found.start()]), Stamp) and not stamp.has_clock:
                return at_clock(stamp, clock)
        except (ValueError, OverflowError, re.error, Unusable):
            raise Unusable(f"{text[:64]!r} does not fit --time-format {self.spelled}") from None
        raise Unusable(f"{text[:64]!r} has a time of day, which --time-format {self.spelled} lacks")

    def _read(self, text: str) -> Stamp | int:
        if self.spelled in (AS_NUMBER, AS_EXCEL, AS_EPOCH):
            return self._read_number(text)
        if not re.search("[.,]", self.spelled):
            text = text.removesuffix(".0")  # a column of whole numbers that has been through floats
        # As numbers, 050131 has lost its first zero and 1.2020 its last.
        if text.isdecimal():
            text = text.zfill(self._width)
        if self.spelled[-3:] in (".%Y", ",%Y"):
            text = re.sub(r"(?<=[.,])\d{1,3}\Z", lambda year: year[0].ljust(4, "0"), text)
        if len(words := text.split()) == len(formats := self.spelled.split()):  # and the time 0100 its first
            widths = (_PACKED_CLOCKS.get(format, 0) for format in formats)
            text = " ".join(map(str.zfill, words, widths))
        when = self._parse(text)
        if not _DECIMAL.fullmatch(self.spelled):
            return Stamp(when, self._has_clock)
        # And 2023.1 may be 2023.10, if the other rows show that they have been numbers.
        if text[-2] not in ".,":
            return Stamp(when, signs=("padded",) * (text[-2] == "0") + ("no zero lost",) * (text[-1] == "0"))
        try:
            return Stamp(when, signs=("one digit",), shift_days=(self._parse(text + "0") - when).days)
        except ValueError:
            return Stamp(when, signs=("no zero lost",))

    def _parse(self, text: str) -> datetime:
        try:
            when = datetime.strptime(text + self._weekday, self._format)
        except ValueError:
            if "H" not in self._letters:
                raise
            when = self._end_of_day(text)
        return when.replace(month=3 * when.month - 2) if "q" in self._letters else when

    def _end_of_day(self, text: str) -> datetime:
        """As where hours are numbered from 1 to 24."""
        when = datetime.strptime(text + self._weekday, self._format.replace("%H", "24"))
        if when.minute or when.second:
            raise ValueError
        return when + timedelta(days=1)

    def _read_number(self, text: str) -> Stamp | int:
        if isinstance(millionths := read_time(text), Stamp):
            raise ValueError
        if self.spelled == AS_NUMBER:
            return millionths
        if self.spelled == AS_EPOCH:
            return Stamp(EPOCH.replace(tzinfo=UTC) + millionths * MICRO, True)
        days, fraction = divmod(millionths, MICROS)
        seconds = round(fraction * 86_400 / MICROS)
        return Stamp(_EXCEL_ZERO + timedelta(days, seconds), bool(seconds))
