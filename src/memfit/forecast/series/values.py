"""The spellings of a number. Whether 1,234 is large or small is left for the whole table to say."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from numbers import Real
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from memfit.errors import InputError
from memfit.forecast.request import LARGEST_VALUE
from memfit.tables.cost import Unusable
from memfit.tables.kinds import SpelledNumber
from memfit.tables.rows import Row

# Doubts. Such a value is stored as if its mark were the decimal one, and is else a thousand times that.
SURE, DOTTED, WITH_COMMA = 0, 1, 2

_GAPS: Final = frozenset(
    (
        "",
        "-",
        "--",
        "–",
        "—",
        ".",
        "..",
        "...",
        ":",
        "?",
        "na",
        "n/a",
        "n.a.",
        "<na>",
        "nan",
        "null",
        "none",
        "#n/a",
    )
)
_NOT_PLAIN: Final = re.compile(r"[^0-9eE+\-.]")
_CURRENCY: Final = "[$€£¥₹]?"
_DRESSED: Final = re.compile(
    rf"([+-]?){_CURRENCY} ?([+-]?)([0-9][0-9.,' ]*?|[.,][0-9]+)(e[+-]?[0-9]{{1,3}})? ?(?:%|{_CURRENCY})"
)
_DOUBTFUL: Final = re.compile(r"[1-9][0-9]{0,2}([.,])[0-9]{3}")
_BY_MARK: Final = {
    # Groups of two are India's: 12,34,567.
    mark: re.compile(
        rf"([0-9]*|[0-9]{{1,3}}(?:[{other}' ][0-9]{{2,3}})*[{other}' ][0-9]{{3}})(?:[{mark}]([0-9]*))?"
    )
    for mark, other in (".,", ",.")
}
_PLAIN_FORMS: Final = str.maketrans({"−": "-", "\xa0": " ", "\u202f": " ", "\u2009": " ", "’": "'"})
_PLAIN_FORMS.update(
    {wide: chr(wide - 0xFEE0) for wide in range(0xFF01, 0xFF5F)}
)  # full-width digits and signs
_LONGEST: Final = 400


class NumberReader:
    def __init__(self, decimal: str | None) -> None:
        self._decimal = decimal
        self._marks = set(decimal or "")  # that were surely decimal
        self._has_dots_among_whole = False
        self._doubtful: dict[int, str] = {}  # the first of each doubt, and its place

    def read_all(self, cells: list[Any]) -> NDArray[np.float64] | None:
        """Quickly, if they are all plain and leave no doubt. A gap is NaN."""
        kinds = set(map(type, cells))
        if kinds == {str}:
            text = "".join(cells)
            if _NOT_PLAIN.search(text) or ("." in text and "." not in self._marks):
                return None
            cells = [cell or "nan" for cell in cells] if "" in cells else cells
        elif not kinds <= {int, float, np.float32, type(None)}:
            return None
        with suppress(ValueError, OverflowError):
            values = np.array(cells, np.float64)
            if not (np.abs(values) > LARGEST_VALUE).any():
                return values
        return None

    def read(self, cell: Any, row: Callable[[], Row]) -> tuple[float, int]:
        """The value and its doubt. Raises `Unusable`."""
        doubt = SURE
        if cell is None:
            value = math.nan
        elif isinstance(cell, Real | SpelledNumber) and not isinstance(cell, bool):
            value = float(cell)
        elif isinstance(cell, str) and len(cell) <= _LONGEST:
            value, doubt = self._read_text(cell)
        else:
            raise Unusable(f"{str(cell)[:40]!r} is not a number")
        if abs(value) > LARGEST_VALUE:
            raise Unusable(f"{str(cell)[:40]} is too large to forecast")
        if doubt and doubt not in self._doubtful:
            self._doubtful[doubt] = f"{cell!r} ({row().place})"
        return value, doubt

    def _read_text(self, cell: str) -> tuple[float, int]:
        text = cell.translate(_PLAIN_FORMS).strip().lower()
        if text in _GAPS:
            return math.nan, SURE
        if text[0] == "(" and text[-1] == ")":  # as in accounts
            text = "-" + text[1:-1]
        if (dressed := _DRESSED.fullmatch(text)) and not (dressed[1] and dressed[2]):
            sign, digits, exponent = dressed[1] + dressed[2], dressed[3], dressed[4] or ""
            if not exponent and not self._decimal and (doubtful := _DOUBTFUL.fullmatch(digits)):
                return float(sign + digits.replace(",", ".")), DOTTED if doubtful[1] == "." else WITH_COMMA
            marks = ",." if digits.count(",") == 1 and digits.rfind(",") > digits.rfind(".") else ".,"
            for mark in self._decimal or marks:
                if parts := _BY_MARK[mark].fullmatch(digits):
                    if "." in digits or "," in digits:
                        self._marks.add(mark)
                    return float(f"{sign}0{re.sub('[^0-9]', '', parts[1])}.{parts[2] or 0}{exponent}"), SURE
        given = f" with --decimal {self._decimal}" if self._decimal and dressed else ""
        raise Unusable(f"{cell[:40]!r} is not a number{given}")

    def weigh(self, values: NDArray[np.float64], doubts: NDArray[np.uint8]) -> None:
        """With a row for each of the table's columns. Prices of 1.459 may stand beside a column of counts."""
        is_large = (doubts == SURE) & (np.abs(values) >= 100)
        self._has_dots_among_whole |= bool((is_large.any(axis=1) & (doubts == DOTTED).any(axis=1)).any())

    def factors(self, has_semicolons: bool, notes: list[str]) -> NDArray[np.float64]:
        """What to multiply a value by, for each doubt."""
        marks, doubtful = self._marks, self._doubtful
        # Programs write 1.234 with a decimal point. Only a sign of the other convention puts that in doubt.
        is_dot_open = bool(marks) or has_semicolons or self._has_dots_among_whole
        for doubt in (WITH_COMMA, DOTTED) if is_dot_open else (WITH_COMMA,):
            if doubt in doubtful and len(marks) != 1:
                raise InputError(
                    f"the numbers are ambiguous: the mark in {doubtful[doubt]} could mark decimals or "
                    "thousands, and no other number settles it. Name the decimal mark: "
                    "--decimal . or --decimal ,"
                )
        factors = np.ones(3)
        if len(marks) == 1 and (grouped := WITH_COMMA if "." in marks else DOTTED) in doubtful:
            factors[grouped] = 1000
            notes.append(f"the mark in numbers such as {doubtful[grouped]} was read as a thousands separator")
        return factors
