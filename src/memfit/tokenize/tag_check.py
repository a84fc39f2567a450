"""Whether a column holds tags of entities at all. Any text at all could pass for a bare label."""

import re
from collections.abc import Collection
from itertools import islice

from memfit.errors import InputError
from memfit.tables.columns import listed
from memfit.tables.rows import Row
from memfit.tokenize.tags import OUTSIDE, Form, forms_of, usual_form

_LABEL = re.compile(r"(?!.*(?:[=|]|[,;+][BI]-)).*[^\W\d_]", re.DOTALL)
_USUAL_LABELS = ("PER", "PERSON", "LOC", "LOCATION", "ORG", "ORGANIZATION", "MISC")
_LEAST_OUTSIDE = 0.1  # of the words; in a column of words, "o" is rarer
_ENOUGH_WORDS = 10_000
_SHOWN = 6
_FIX = "Name the column of tags with --tag-column, or write them as O, B-PER and I-PER"


class TagCheck:
    """A file's tags all have one form. Bare labels count only if O is among them, or they are `known`."""

    def __init__(self, known: Collection[str] = ()) -> None:
        self.form: Form | None = None  # of the file that is being read
        self._known = {label.casefold() for label in (*known, *_USUAL_LABELS)}
        self._file, self._passed = "", dict[str, None]()
        self._words = self._outside = 0  # in files that do not mark where entities start
        self._unknown: dict[str, None] = {}  # the first few bare labels
        self._first_place = ""

    def fault(self, row: Row, tags: list[str]) -> str | None:
        """Why this row is a bad one. Raises InputError if the whole column is."""
        if row.file != self._file:
            self._file, self._passed, self.form = row.file, {}, None
        if not all(map(self._passed.__contains__, tags)) and (fault := self._admit(row, tags)):
            return fault
        if self.form in (None, "bare"):
            self._words += len(tags)
            self._outside += sum(tag.strip() in OUTSIDE for tag in tags)
            if self._words >= _ENOUGH_WORDS:
                self.finish()
        return None

    def finish(self, other_fix: str = "") -> None:
        if self._unknown and self._outside < _LEAST_OUTSIDE * self._words:
            raise InputError(
                f"{self._first_place}: the values {listed(self._unknown)} do not look like tags, since they "
                f"have no B- or I-, and {'few' if self._outside else 'none'} are O. {_FIX}{other_fix}"
            )

    def _admit(self, row: Row, tags: list[str]) -> str | None:
        new = dict.fromkeys(tag for tag in tags if tag not in self._passed)
        names = [name for name in map(str.strip, new) if name not in OUTSIDE]
        form = self.form or usual_form(names)
        for name in names:
            if not _LABEL.match(name) or form not in forms_of(name):
                others = (tag for tag in dict.fromkeys((*self._passed, *new)) if tag.strip() != name)
                beside = f", beside {shown}" if (shown := listed(list(islice(others, _SHOWN)))) else ""
                return f"its value {name[:60]!r} does not look like a tag{beside}. {_FIX}"
            if form == "bare" and name.casefold() not in self._known and len(self._unknown) < _SHOWN:
                self._unknown[name], self._first_place = None, self._first_place or row.place
        self.form = form
        self._passed |= new
        return None
