"""--skip-bad-rows is for the odd row. When most are bad, the input is being misread, and so are the rest."""

import re
from collections import Counter
from typing import Final

from memfit.errors import InputError
from memfit.tables.rows import BadRow

_MOST_CAUSES: Final = 256
_PARTICULARS: Final = re.compile(r"""\B'.*?'\B|\B".*?"\B|[0-9][0-9,]*""")


class Rejections:
    """Counts the rows that a job sets aside, by cause."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def add(self, bad: BadRow) -> None:
        cause = _PARTICULARS.sub("", bad.reason)  # rows with one fault differ in what they quote and count
        if cause in self._counts or len(self._counts) < _MOST_CAUSES:
            self._counts[cause] += 1
            self._examples.setdefault(cause, f"{bad.place}: {bad.reason}")

    def refuse_if_most(self, rejected: int, usable: int, unit: str = "rows") -> None:
        """The counts are the whole job's, with those from before it resumed."""
        if rejected <= usable:
            return
        message = f"{rejected:,} of {rejected + usable:,} {unit} are bad, too many for --skip-bad-rows"
        for cause, count in self._counts.most_common(1):
            message += f". The most common cause ({count:,} of them) first occurs at {self._examples[cause]}"
        raise InputError(message)
