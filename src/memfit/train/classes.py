"""From the label in a row, as `tables/labels.py` reads it, to some of a classifier's classes."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import product
from unicodedata import normalize

from memfit.errors import InputError, spelled
from memfit.tables.columns import listed
from memfit.tables.cost import Unusable
from memfit.tokenize.tags import UNNAMED

_WHOLE_NUMBER = re.compile(r"(-?[0-9]{1,9})(\.0*)?")  # pandas makes floats of a column that has a null
_NAMED_IN_NOTE = 4
_GAPS = {"na", "n/a", "nan", "none", "null", "inf", "-", "?"}
_SEPARATORS = ",;|#"  # doccano joins labels with the last
_RENAME = "If the input has other names for the same classes, list them in that order with --labels"


class ClassNames:
    """A label is a class's name, in any letter case; or its number from 0, unless some name is a number."""

    def __init__(self, names: Sequence[str], multi_label: bool) -> None:
        self.names, self.multi_label = names, multi_label
        self.saw_numbers = False
        folded = Counter(map(loosely, names))
        self._by_name = {loosely(name): name for name in names if folded[loosely(name)] == 1}
        self._by_name |= {name: name for name in names}
        self.takes_numbers = not any(map(_WHOLE_NUMBER.fullmatch, names))

    def of(self, label: str | list[str] | None) -> list[str]:
        """The names of a row's classes. Raises Unusable."""
        if label is None:
            none = ", or [] for none" * self.multi_label
            raise Unusable(f"it has no label: give each text one{none}")
        labels = [label] if isinstance(label, str) else label
        if self._is_a_flag_for_each(labels):
            self.saw_numbers = True
            found = [name for name, flag in zip(self.names, labels, strict=True) if loosely(flag) == "1"]
        else:
            found = list(dict.fromkeys(map(self._name, labels)))
        if len(found) != 1 and not self.multi_label:
            raise Unusable(
                f"it has {len(found):,} labels, and the model gives a text exactly one. If it was trained to "
                'give several, set problem_type to "multi_label_classification" in its config.json'
            )
        return found

    def _is_a_flag_for_each(self, labels: list[str]) -> bool:
        """As in [0, 1, 0], which `transformers` trains on."""
        if len(labels) != len(self.names) or not {*map(loosely, labels)} <= {"0", "1"}:
            return False
        if sorted(labels) != ["0", "1"]:  # class numbers would not repeat, or be floats
            return True
        if self.takes_numbers and self.multi_label:
            raise Unusable(
                "its labels could be the numbers of both classes, or a 0 or 1 for each: if they are class "
                "numbers, write the classes' names instead; if they are indicators, write 0.0 and 1.0"
            )
        return not self.multi_label

    def find(self, label: str) -> str | None:
        if (name := self._by_name.get(label) or self._by_name.get(loosely(label))) is not None:
            return name
        if self.takes_numbers and is_number(label) and 0 <= int(loosely(label)) < len(self.names):
            self.saw_numbers = True
            return self.names[int(loosely(label))]
        return None

    def _name(self, label: str) -> str:
        if (name := self.find(label)) is not None:
            return name
        if not (self.takes_numbers and is_number(label)):
            raise Unusable(f"its label {label[:60]!r} is not among {listed(self.names)}. {_RENAME}")
        unlabelled = ", and datasets gives -1 to a row with no label" * (loosely(label) == "-1")
        raise Unusable(
            f"its label is {label}, but the classes {listed(self.names)} are numbered from 0 to "
            f"{len(self.names) - 1}{unlabelled}. {_RENAME}"
        )

    def numbering_note(self) -> list[str]:
        names = self.names
        if not self.saw_numbers or all(map(UNNAMED.fullmatch, names)):
            return []
        some = ", ".join(f"{number} is {name!r}" for number, name in enumerate(names[:_NAMED_IN_NOTE]))
        more = " and so on" * (len(names) > _NAMED_IN_NOTE)
        return [
            f"numeric labels were read as the model's class numbers: {some}{more}; --labels gives another "
            "order"
        ]


def split_label(label: str | list[str] | None, separator: str | None) -> str | list[str] | None:
    """By --label-separator. An empty cell then means no class."""
    if separator in (None, "none") or isinstance(label, list):
        return label
    return [part for part in map(str.strip, (label or "").split(separator)) if part]


def refuse_joined(new: Iterable[str], names: Iterable[str], where: str) -> None:
    """A new class that is made of the names of others may be several labels in one cell."""
    known = set(map(loosely, names))
    for name, sign in product(sorted(new), _SEPARATORS):
        parts = {loosely(part.strip()) for part in name.split(sign)}
        if len(parts) > 1 and parts <= known:
            raise InputError(
                f"{where} has the label {name[:60]!r}, whose parts are also classes: give "
                f"{spelled('label_separator')} {sign!r} if a text has all of those, or "
                f"{spelled('label_separator')} none if this is a class of its own"
            )


def refuse_gap_among_numbers(new: Collection[str], where: str) -> None:
    words = {name for name in new if not is_number(name)}
    if words and len(words) < len(new) and {*map(loosely, words)} <= _GAPS:
        raise InputError(
            f"{where} has the label {min(words)!r} among numbers, which may stand for a missing one: list "
            f"the classes with {spelled('labels')}, and if it is not one, give {spelled('skip_bad_rows')}"
        )


def is_number(label: str) -> bool:
    return bool(_WHOLE_NUMBER.fullmatch(normalize("NFKC", label)))


def loosely(label: str) -> str:
    label = normalize("NFKC", label)
    return number[1] if (number := _WHOLE_NUMBER.fullmatch(label)) else label.strip().casefold()
