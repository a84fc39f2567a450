"""Scores answers to questions by exact match and by the F1 of their words, as SQuAD 2.0 does."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from string import punctuation
from typing import Any

import numpy as np

from memfit.predict.tasks.qa import Qa
from memfit.predict.tasks.task import Task
from memfit.tables.answers import ANSWER, wanted_with_answers
from memfit.tables.fields import bad_row
from memfit.tables.open import Source
from memfit.tables.rows import BadRow, ReadOptions, Row
from memfit.train.distributed.process_group import ProcessGroup
from memfit.train.options import EvaluateOptions
from memfit.train.scorers.scorer import Scorer

_NO_PUNCTUATION = str.maketrans("", "", punctuation)
_ARTICLE, _WORD = re.compile(r"\b(?:an?|the)\b"), re.compile(r"\S+")


@dataclass
class _Sums:
    exact: int = 0
    f1: float = 0.0
    questions: int = 0

    def as_json(self) -> dict[str, Any]:
        count = max(self.questions, 1)
        return {"exact_match": self.exact / count, "f1": self.f1 / count, "support": self.questions}


class AnswerScores:
    def __init__(self) -> None:
        self._all, self._answerable, self._unanswerable = _Sums(), _Sums(), _Sums()

    @property
    def unanswerable(self) -> int:
        return self._unanswerable.questions

    def add(self, accepted: list[str], answer: str) -> None:
        """One question. With none `accepted`, the right answer is the empty one."""
        found = list(_words(answer))
        worded = [text for text in accepted if any(_words(text))] or [""]
        exact, f1 = map(max, zip(*(_compare(_words(text), found) for text in worded), strict=True))
        for sums in self._all, self._answerable if accepted else self._unanswerable:
            sums.exact, sums.f1, sums.questions = sums.exact + exact, sums.f1 + f1, sums.questions + 1

    def sum_over(self, group: ProcessGroup) -> None:
        for sums in self._all, self._answerable, self._unanswerable:
            group.all_reduce(totals := np.array([sums.exact, sums.f1, sums.questions], np.float64))
            sums.exact, sums.f1, sums.questions = int(totals[0]), float(totals[1]), int(totals[2])

    def as_json(self) -> dict[str, Any]:
        kinds = {"answerable": self._answerable, "unanswerable": self._unanswerable}
        return self._all.as_json() | {
            name: sums.as_json() for name, sums in kinds.items() if self.unanswerable
        }


def _words(text: str) -> Iterator[str]:
    """One at a time, since a row's answer may be as long as the row."""
    return (word[0] for word in _WORD.finditer(_ARTICLE.sub(" ", text.lower().translate(_NO_PUNCTUATION))))


def _compare(right: Iterable[str], found: list[str]) -> tuple[bool, float]:
    unmatched, count, shared, in_place = Counter(found), 0, 0, 0
    for count, word in enumerate(right, 1):
        in_place += count <= len(found) and found[count - 1] == word
        if unmatched[word]:
            unmatched[word] -= 1
            shared += 1
    is_exact = in_place == count == len(found)
    return is_exact, 1.0 if is_exact else 2 * shared / (count + len(found))


class AnswerScorer(Scorer):
    unit = "questions"

    def __init__(self, task: Task, options: EvaluateOptions) -> None:
        assert isinstance(task, Qa)
        self._may_abstain, self._scores = task.may_abstain, AnswerScores()
        reading = ReadOptions.of(options, wanted_with_answers(*task.wanted[0]), ())
        self.reading = replace(reading, all_answers=True)

    def rows(self, source: Source) -> Iterator[Row | BadRow]:
        return map(checked_question, source.read())

    def add(self, row: Row, result: dict[str, Any] | None) -> None:
        self._scores.add(row.fields[ANSWER.role], result["text"] if result else "")

    def finish(self) -> dict[str, Any]:
        return self._scores.as_json()

    def notes(self) -> list[str]:
        if self._may_abstain or not (count := self._scores.unanswerable):
            return []
        return [
            f"the input has {count:,} question{'s' * (count > 1)} with no answer, and the model answered "
            "every one: --allow-no-answer lets it give none"
        ]


def checked_question(row: Row | BadRow) -> Row | BadRow:
    if isinstance(row, Row):
        if row.fields.get(ANSWER.role) is None:
            return bad_row(row, "its answers are not given: put them under 'answers', with [] if it has none")
        if None in row.fields.values():
            return bad_row(row, "its question or its context is null: give both")
    return row
