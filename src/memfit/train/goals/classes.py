"""`--task classify`: one class for each text or pair of texts, or any number of them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from memfit.errors import InputError, spelled
from memfit.tables.columns import listed
from memfit.tables.cost import Unusable
from memfit.tables.fields import bad_row
from memfit.tables.labels import LABEL, wanted_with_labels
from memfit.tables.open import Source
from memfit.tables.rows import BadRow, ReadOptions, Row
from memfit.train.classes import (
    ClassNames,
    is_number,
    loosely,
    refuse_gap_among_numbers,
    refuse_joined,
    split_label,
)
from memfit.train.corpus import Corpus, MarkedTexts, Texts
from memfit.train.distributed.process_group import ProcessGroup
from memfit.train.goals.goal import TRAINING, Goal, Marked, Tally
from memfit.train.scores import ClassScores, unknown_labels_note

_LONGEST_LABEL = 256
_FRACTION = re.compile(r"-?[0-9]*\.[0-9]*[1-9][0-9]*(e-?[0-9]+)?")
_NO_VALUE = re.compile(r"NaN|<NA>|#(N/A|NAME\?|(DIV/0|NULL|NUM|REF|VALUE)!)")  # from pandas and spreadsheets
_TOO_FEW_TO_JUDGE = 20  # texts


class ClassGoal(Goal):
    """A corpus knows a class that the data brought by its loose name, so that all ranks call it the same."""

    name, rows, losses, label_flag = "classify", "texts", "texts", "--label-column"
    corpus = Texts

    def reading(self, role: str) -> ReadOptions:
        roles = ("text",) if self.options.query_column is None else ("query", "text")
        wanted = wanted_with_labels(tuple(map(self.options.column, roles)), self.options.label_column)
        return ReadOptions.of(self.options, wanted, ())

    def start_from(self, known: Sequence[str], multi_label: bool) -> Sequence[str]:
        """--labels are all the classes, whatever the model's were."""
        self.multi_label, self._is_closed = multi_label, self.options.labels is not None
        names = list(dict.fromkeys(self.options.labels or known))
        self._named = ClassNames(names, multi_label=True)
        self._spellings = {name: name for name in names}
        return names

    def read(self, source: Source, role: str, labels: Mapping[str, int]) -> Iterator[Marked | BadRow]:
        self._texts_of, self._respelled = Counter[str](), ""
        self._named.saw_numbers = False
        for row in source.read():
            yield self._marked(row, role) if isinstance(row, Row) else row
            del row

    def _marked(self, row: Row, role: str) -> Marked | BadRow:
        label = split_label(row.fields[LABEL], self.options.label_separator)
        texts = [row.fields[one] for one in ("query", "text") if one in row.fields]
        if None in texts:
            return bad_row(row, "its text is null: give each label its text")
        try:
            classes = self._classes(label)
        except Unusable as error:
            return bad_row(row, str(error))
        if role == TRAINING:
            self.multi_label |= isinstance(label, list)
        elif len(classes) != 1 and not self.multi_label:
            return bad_row(
                row, f"it has {len(classes):,} labels, and each training text has one: give it one"
            )
        self._texts_of.update(classes)
        return Marked(texts, [(name, 0, 0) for name in classes], row)

    def _classes(self, label: str | list[str] | None) -> list[str]:
        if label is None:
            raise Unusable(
                "it has no label: give each text one, or a list of any number; with "
                f"{spelled('label_separator')}, an empty cell means none"
            )
        if self._is_closed:
            return self._named.of(label)
        labels = [label] if isinstance(label, str) else label
        if len(flags := {*map(loosely, labels)}) < len(labels) and flags <= {"0", "1"}:
            if len(labels) != len(self._named.names):
                raise Unusable(
                    f"its labels are a 0 or 1 for each class: name those in order with {spelled('labels')}"
                )
            return self._named.of(labels)
        return list(dict.fromkeys(map(self._class, labels)))

    def _class(self, label: str) -> str:
        if (name := self._named.find(label)) is not None:
            return name
        if is_number(label) and self._named.names and self._named.takes_numbers:
            raise Unusable(
                f"its label is {label}, but the model's classes, {listed(self._named.names)}, are "
                f"numbered from 0 to {len(self._named.names) - 1}: name all the data's classes in order with "
                f"{spelled('labels')}"
            )
        if _FRACTION.fullmatch(label):
            raise Unusable(
                f"its label {label[:20]} is a fraction, and memfit does not train regression models: round "
                f"the labels, or list them as classes with {spelled('labels')}"
            )
        if _NO_VALUE.fullmatch(label):
            raise Unusable(f"its label is {label}, which stands for a missing one: give it a class")
        if len(label) > _LONGEST_LABEL:
            raise Unusable(f"its label is over {_LONGEST_LABEL} characters long: check {self.label_flag}")
        key = loosely(label)
        first = self._spellings.setdefault(key, key if is_number(label) else label)
        if first != label and not (self._respelled or is_number(label)):
            self._respelled = f"{label!r} is read as {first!r}"
        return key

    def notes(self, name: str) -> list[str]:
        notes = self._named.numbering_note()
        if self._respelled:
            notes.append(
                f"in {name}, labels that differ only in letter case or Unicode form are one class "
                f"({self._respelled}); {spelled('labels')} keeps them apart"
            )
        return notes

    def agree(self, new: Iterable[str]) -> list[str]:
        """In order, so that the classes 0, 1 and 2 have those numbers."""
        new = sorted(new, key=lambda key: (0, int(key), "") if is_number(key) else (1, 0, key))
        for rank in range(self.group.size):  # the earliest rank's spelling stands
            own = {key: self._spellings[key] for key in new if key in self._spellings}
            self._spellings |= self.group.broadcast_object(own, rank)
        self.multi_label = any(self.group.gather(self.multi_label))
        return new

    def check(self, corpus: Corpus[Any], role: str, unknown: Iterable[str]) -> list[str]:
        rows, labels = corpus.whole.rows, list(corpus.labels)
        counts = [self._texts_of[label] for label in labels]
        counts = self.group.totals(*counts) if self.group.ranks.own_inputs else counts
        used = [count for count in counts if count]
        if role == TRAINING:
            new = self.names(set(labels).difference(self._named.names))
            refuse_gap_among_numbers(new, corpus.name)
            if self.options.label_separator is None:
                refuse_joined(new, self.names(labels), corpus.name)
            if set(used) <= {rows} and (len(labels) < 2 or len(used) == len(labels)):
                raise InputError(
                    f"every text in {corpus.name} has the same label{'s' * (len(used) != 1)}, so there is "
                    f"nothing to learn: check {self.label_flag}, or if it has a 0 or 1 for each class, give "
                    f"{spelled('labels')}"
                )
            if len(used) == rows > _TOO_FEW_TO_JUDGE and not (self._is_closed or self.multi_label):
                return [f"every text in {corpus.name} has a label of its own: check {self.label_flag}"]
        several = ", any number for each" * self.multi_label
        return [
            f"{corpus.name} has {rows:,} texts of {len(used):,} class{'es' * (len(used) != 1)}{several}",
            *unknown_labels_note(self.names(unknown), corpus.name, "which the training data lacks"),
        ]

    def names(self, labels: Iterable[str]) -> list[str]:
        return [self._spellings[label] for label in labels]

    def details(self, labels: Sequence[str]) -> dict[str, Any]:
        return {"classes": len(labels), "multi_label": self.multi_label}

    def tally(self, corpus: Corpus[Any]) -> Tally:
        return _Classes(self.names(corpus.labels), self.group)


class _Classes:
    def __init__(self, names: list[str], group: ProcessGroup) -> None:
        self._names, self._group, self._scores = names, group, ClassScores()

    def add(self, record: MarkedTexts, found: Sequence[int]) -> None:
        name = self._names.__getitem__
        self._scores.add({*map(name, record.marks[:, 0].tolist())}, {*map(name, found)})

    def total(self) -> dict[str, Any]:
        self._scores.sum_over(self._group, self._names)
        return self._scores.as_json()
