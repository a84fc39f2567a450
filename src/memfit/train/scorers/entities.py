"""Scores a tagger by the whole entities that it finds."""

from collections.abc import Iterator, Mapping
from typing import Any

from memfit.errors import InputError
from memfit.predict.tasks.ner import Entities, Ner
from memfit.predict.tasks.tagger import Tagger
from memfit.predict.tasks.task import Task
from memfit.tables.open import Source
from memfit.tables.rows import BadRow, Row
from memfit.tokenize.tags import UNNAMED
from memfit.train.gold import Gold
from memfit.train.options import EvaluateOptions
from memfit.train.scorers.scorer import LABEL_BYTES, Scorer
from memfit.train.scores import Scores, unknown_labels_note


class EntityScorer(Scorer):
    flags = ("tag_column", "offsets")
    unit = "sentences"

    def __init__(self, task: Task, options: EvaluateOptions) -> None:
        assert isinstance(task, Ner | Tagger)
        self._model, self._labels = task.model.name, {tag.label for tag in task.tags if tag.label}
        self._gold, self._scores = Gold(self._labels), Scores()
        self.held_bytes = len(task.tags) * LABEL_BYTES
        self.reading = options.entity_reading

    def rows(self, source: Source) -> Iterator[Row | BadRow]:
        return self._gold.rows(source, self.reading)

    def add(self, row: Row, result: Entities) -> None:
        self._scores.add(self._gold.spans(row), zip(result.labels, result.starts, result.ends, strict=True))

    def finish(self) -> dict[str, Any]:
        if self._unknown and all(map(UNNAMED.fullmatch, self._labels)):
            raise InputError(
                f"{self._model} calls its tags LABEL_0, LABEL_1 and so on, so none can match the input's: "
                "name them under id2label in its config.json"
            )
        self._scores.respell(self._gold.labels)
        return self._scores.as_json()

    def notes(self) -> list[str]:
        notes = self._gold.alignment.notes("the input")
        notes += unknown_labels_note(self._unknown, "the input", "which the model lacks")
        if not self._scores.marked:
            notes.append("every tag in the input is O: name the column of entities with --tag-column")
        return notes

    @property
    def counts(self) -> Mapping[str, int]:
        return self._gold.alignment.counts

    @property
    def subject(self) -> str:
        return self._gold.scheme + " tags" * self._gold.scheme.isupper()

    @property
    def _unknown(self) -> set[str]:
        return self._gold.labels.keys() - self._labels
