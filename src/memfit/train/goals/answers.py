"""`--task qa`: where in its context each question is answered, if it is."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from memfit.errors import InputError
from memfit.predict.tasks.task import trim_span
from memfit.tables.answers import ANSWER, wanted_with_answers
from memfit.tables.fields import bad_row
from memfit.tables.open import Source
from memfit.tables.rows import Answer, BadRow, ReadOptions, Row
from memfit.train.corpus import Corpus, MarkedTexts, Texts
from memfit.train.distributed.process_group import ProcessGroup
from memfit.train.goals.goal import TRAINING, Goal, Marked, Tally
from memfit.train.scorers.answers import AnswerScores, checked_question

_ANSWER = "answer"  # the label of every mark


class AnswerGoal(Goal):
    """A row's texts are its question, its context, and the answers that are accepted."""

    name, rows, losses = "qa", "questions", "windows"
    corpus = Texts
    has_unanswerable = False  # the training data

    def reading(self, role: str) -> ReadOptions:
        wanted = wanted_with_answers(self.options.column("question"), self.options.column("context"))
        return replace(ReadOptions.of(self.options, wanted, ()), all_answers=role != TRAINING)

    def read(self, source: Source, role: str, labels: Mapping[str, int]) -> Iterator[Marked | BadRow]:
        self._counts, self._first_moved = Counter[str](), ""
        for row in map(checked_question, source.read()):
            yield self._marked(row) if isinstance(row, Row) else row
            del row

    def _marked(self, row: Row) -> Marked | BadRow:
        texts, answer = [row.fields["question"], row.fields["context"]], row.fields[ANSWER.role]
        if not isinstance(answer, Answer):  # only for scoring, which needs no places
            return Marked(texts + answer, [(_ANSWER, 0, 0)] * bool(answer), row)
        if answer.kind != "span":
            self._counts["no_short_answer"] += answer.kind != "none"
            return Marked(texts, [], row)
        if answer.start < 0:
            return bad_row(row, "its answer is nowhere in its context: copy it from there exactly")
        start, end = trim_span(texts[1], answer.start, answer.end)
        if start == end:
            return bad_row(row, "its answer is only white space: give [] if it has none")
        if answer.mismatched:
            self._counts["mismatched"] += 1
            self._first_moved = self._first_moved or row.place
        return Marked([*texts, texts[1][start:end]], [(_ANSWER, start, end)], row)

    @property
    def counts(self) -> Mapping[str, int]:
        return self._counts

    def notes(self, name: str) -> list[str]:
        notes = []
        if count := self._counts["mismatched"]:
            notes.append(
                f"in {name}, {count:,} answer{'s' * (count > 1)} had a wrong offset or none, and moved to "
                f"the nearest place that has the text (first at {self._first_moved})"
            )
        if count := self._counts["no_short_answer"]:
            notes.append(
                f"in {name}, the answer to {count:,} question{'s' * (count > 1)} is a whole passage, yes or "
                "no, and not a span: these count as unanswerable"
            )
        return notes

    def check(self, corpus: Corpus[Any], role: str, unknown: Iterable[str]) -> list[str]:
        rows, answered = corpus.whole.rows, corpus.whole.marks
        if role == TRAINING:
            if not answered:
                raise InputError(
                    f"no question in {corpus.name} has a span of its context as an answer: give some that "
                    "do, in a table under 'answers'"
                )
            self.has_unanswerable = answered < rows
        return [f"{corpus.name} has {rows:,} question{'s' * (rows > 1)}, {rows - answered:,} with no answer"]

    def names(self, labels: Iterable[str]) -> list[str]:
        return []

    def tally(self, corpus: Corpus[Any]) -> Tally:
        return _Answers(self.group)


class _Answers:
    def __init__(self, group: ProcessGroup) -> None:
        self._group, self._scores = group, AnswerScores()

    def add(self, record: MarkedTexts, found: str) -> None:
        self._scores.add(record.texts[2:], found)

    def total(self) -> dict[str, Any]:
        self._scores.sum_over(self._group)
        return self._scores.as_json()
