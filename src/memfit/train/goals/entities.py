"""`--task ner`: the entities in sentences."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from memfit.errors import InputError
from memfit.job.report import counted
from memfit.tables.open import Source
from memfit.tables.rows import BadRow, ReadOptions
from memfit.tokenize.tags import iob2_names, parse_tags, spans
from memfit.train.corpus import Corpus, Sentence, Sentences
from memfit.train.distributed.process_group import ProcessGroup
from memfit.train.goals.goal import TRAINING, Goal, Marked, Tally
from memfit.train.gold import Gold
from memfit.train.scores import Scores, unknown_labels_note


class EntityGoal(Goal):
    name, rows, losses, label_flag = "ner", "sentences", "words", "--tag-column"
    other_tasks = "To learn classes or answers instead of entities, give --task classify or --task qa"
    corpus = Sentences

    def reading(self, role: str) -> ReadOptions:
        return self.options.entity_reading

    def read(self, source: Source, role: str, labels: Mapping[str, int]) -> Iterator[Marked | BadRow]:
        self._gold = gold = Gold(labels)
        for row in gold.rows(source, self.reading(role)):
            if isinstance(row, BadRow):
                yield row
            elif row.fields["tokens"]:
                yield Marked(row.fields["tokens"], list(gold.spans(row)), row)
            del row

    @property
    def counts(self) -> Mapping[str, int]:
        return self._gold.alignment.counts

    def notes(self, name: str) -> list[str]:
        return self._gold.alignment.notes(name)

    def check(self, corpus: Corpus[Any], role: str, unknown: Iterable[str]) -> list[str]:
        whole, schemes = corpus.whole, self.group.gather(corpus.marks and self._gold.scheme)
        if not whole.marks:
            if role == TRAINING:
                raise InputError(
                    f"every tag in {corpus.name} is O: name the column of entities with --tag-column"
                )
            return [f"every tag in {corpus.name} is O, so its F1 will be 0: check --tag-column"]
        return [
            f"{corpus.name} has {counted(whole.rows, 'sentences')}, {counted(whole.units, 'words')} and "
            f"{counted(whole.marks, 'entities')}, tagged in {next(filter(None, schemes))}",
            *unknown_labels_note(unknown, corpus.name, "which the training data lacks"),
        ]

    def details(self, labels: Sequence[str]) -> dict[str, Any]:
        return {"tags": 1 + 2 * len(labels)}

    def tally(self, corpus: Corpus[Any]) -> Tally:
        return _Entities(list(corpus.labels), self.group)


class _Entities:
    def __init__(self, labels: list[str], group: ProcessGroup) -> None:
        self._labels, self._group = labels, group
        self._scores, self._tags = Scores(), parse_tags(iob2_names(labels))

    def add(self, record: Sentence, found: Sequence[int]) -> None:
        tag = self._tags.__getitem__
        self._scores.add(spans(map(tag, record.tags)), spans(map(tag, found)))

    def total(self) -> dict[str, Any]:
        self._scores.sum_over(self._group, self._labels)
        return self._scores.as_json()
