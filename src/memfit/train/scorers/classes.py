"""Scores a classifier by its accuracy, and by the F1 of each class."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from memfit.errors import InputError
from memfit.predict.tasks.classify import MULTI_LABEL, Classify
from memfit.predict.tasks.task import Task
from memfit.tables.columns import listed
from memfit.tables.cost import Unusable
from memfit.tables.fields import bad_row
from memfit.tables.labels import LABEL, wanted_with_labels
from memfit.tables.open import Source
from memfit.tables.rows import BadRow, ReadOptions, Row
from memfit.tokenize.tags import UNNAMED
from memfit.train.classes import ClassNames, split_label
from memfit.train.options import EvaluateOptions
from memfit.train.scorers.scorer import LABEL_BYTES, Scorer
from memfit.train.scores import ClassScores


class ClassScorer(Scorer):
    flags = ("label_column", "label_separator", "labels")
    unit = "labelled texts"

    def __init__(self, task: Task, options: EvaluateOptions) -> None:
        assert isinstance(task, Classify)
        model, own, problem = task.model, task.labels, task.problem
        if problem == "regression" or len(own) == 1:
            raise InputError(f"{model.name} gives a number for each text, and no class: name a classifier")
        names = own if options.labels is None else options.labels
        if len(names) != len(own):
            raise InputError(
                f"--labels has {len(names):,} different names, and {model.name} has {len(own):,} classes: "
                f"give one for each of {listed(own)}, in that order"
            )
        self._renamed, self._separator = dict(zip(own, names, strict=True)), options.label_separator
        if len(self._renamed) < len(set(names)):
            raise InputError(f"{model.name} has two classes of one name: leave --labels out")
        self._classes = ClassNames(names, multi_label=problem == MULTI_LABEL)
        self._scores, self.held_bytes = ClassScores(), len(own) * LABEL_BYTES
        if self._classes.multi_label:
            task.vary(replace(task.options, top_k=len(own)), raw=True)
        # A ClassLabel's names are of no use with a model that knows its classes only by their numbers.
        named = not all(map(UNNAMED.fullmatch, names))
        wanted = wanted_with_labels(task.wanted[0], options.label_column, named)
        self.reading = ReadOptions.of(options, wanted, ())

    def rows(self, source: Source) -> Iterator[Row | BadRow]:
        return map(self._checked, source.read())

    def _checked(self, row: Row | BadRow) -> Row | BadRow:
        if isinstance(row, Row):
            try:
                row.fields[LABEL] = self._classes.of(split_label(row.fields[LABEL], self._separator))
            except Unusable as error:
                return bad_row(row, str(error))
            if None in row.fields.values():
                return bad_row(row, "its text is null: give each label its text")
        return row

    def add(self, row: Row, result: list[dict[str, Any]] | None) -> None:
        # A logit above 0 is a score above a half. A text with no token at all has no result.
        chosen = (one for one in result or () if one["score"] > 0 or not self._classes.multi_label)
        self._scores.add(set(row.fields[LABEL]), {self._renamed[one["label"]] for one in chosen})

    def finish(self) -> dict[str, Any]:
        return self._scores.as_json()

    def notes(self) -> list[str]:
        return self._classes.numbering_note()
