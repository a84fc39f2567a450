"""Finds the wanted columns among JSON rows, any of which may leave its null keys out."""

from collections.abc import Collection, Mapping
from itertools import islice
from typing import Any, Final

from memfit.errors import InputError
from memfit.tables.answers import ANSWER, answers_column
from memfit.tables.columns import Alternatives, find_column, find_fields, missing_column

_REMEMBERED_KEYS: Final = 32
_REMEMBERED_CHARS: Final = 256


class WantedKeys:
    """A role prefers the first key that is found for it, so one file is read one way throughout."""

    def __init__(self, alternatives: Alternatives, first_keys: Collection[str], name: str) -> None:
        # Any row may have answers, whatever the first rows have, and no row needs them.
        self._answers_key: str | None = None
        if any(ANSWER in alternative for alternative in alternatives):
            self._answers_key = answers_column(first_keys, name) or ANSWER.column
            alternatives = [[w for w in alternative if w != ANSWER] for alternative in alternatives]
        self._alternatives = self._all_alternatives = alternatives
        self._name = name
        self.has_rows = False
        self._seen: dict[str, None] = {}  # for the message
        found = find_fields(alternatives, first_keys, name)
        self.settled = found is not None
        self._keys: Mapping[str, str | None] = found or {}
        if found is None:
            self._keys = {w.role: None for w in alternatives[0]}
            self._learn(first_keys)

    def fields(self, row: Mapping[Any, Any]) -> dict[str, Any]:
        if not self.settled:
            self.has_rows = True
            self._learn(row)
        fields = {}
        complete = True
        for role, key in self._keys.items():
            value = fields[role] = row.get(key)
            if value is None:
                complete = False
        if not complete:  # files joined with cat may spell a key in two ways
            for w in (w for alternative in self._alternatives for w in alternative if w.role in fields):
                if self._keys[w.role] not in row:
                    fields[w.role] = row.get(find_column(w.column, row, self._name, w.flag))
        if key := self._answers_key:
            spelled = key if key in row else answers_column(row, self._name)
            fields[ANSWER.role] = row.get(spelled)
        return fields

    def missing(self, hint: str = "") -> InputError:
        return missing_column(self._alternatives, self._seen, self._name, hint)

    def _learn(self, names: Collection[str]) -> None:
        for name in islice(names, _REMEMBERED_KEYS):
            if len(self._seen) < _REMEMBERED_KEYS:
                self._seen[name[:_REMEMBERED_CHARS]] = None
        # A first row that is too long for the sample may still show which alternative the file has.
        if found := find_fields(self._all_alternatives, names, self._name):
            self._alternatives, self._keys, self.settled = self._all_alternatives, found, True
            return
        for alternative in self._alternatives:
            keys = {
                w.role: self._keys.get(w.role) or find_column(w.column, names, self._name, w.flag)
                for w in alternative
            }
            if any(keys.values()):
                self._alternatives, self._keys = [alternative], keys
                self._seen.update((key, None) for key in keys.values() if key)
                self.settled = all(keys.values())
                return
