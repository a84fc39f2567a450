"""A training job's inputs: opened together, and each read once into a corpus."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from memfit.errors import InputError
from memfit.files.rows import BadRow, Row, Source
from memfit.files.source import open_source
from memfit.jobs.flags import Flags, read_options
from memfit.jobs.job import input_list
from memfit.memory.sizes import KIB, round_up
from memfit.training.corpus import Corpus
from memfit.training.gold import MOST_LABELS, Gold, too_many_labels, wanted_columns
from memfit.training.scores import unknown_labels_note

TRAINING = "training"
_FLAGS = {TRAINING: "inputs", "validation": "validation", "test": "test"}
_ROW_STEP_BYTES = 64 * KIB


class Data:
    """--limit and --shard choose among the training sentences only."""

    def __init__(self, flags: Flags, folder: Path, stack: ExitStack) -> None:
        self.reading = read_options(
            flags, wanted_columns(flags["word_column"], flags["tag_column"], named=True)
        )
        self._folder, self._stack = folder, stack
        given = {role: input_list(flags[flag]) for role, flag in _FLAGS.items() if flags[flag] is not None}
        if sum(any(isinstance(one, str) and one == "-" for one in inputs) for inputs in given.values()) > 1:
            raise InputError("standard input can be read only once: give - once")
        whole = replace(self.reading, limit=None, shard=(0, 1))
        self.sources: dict[str, Source] = {
            role: stack.enter_context(
                closing(open_source(inputs, self.reading if role == TRAINING else whole, folder))
            )
            for role, inputs in given.items()
        }
        self.corpora: dict[str, Corpus] = {}
        self.labels: list[str] = []  # of the training data
        self.notes: list[str] = []
        self.counts: Counter[str] = Counter()

    @property
    def paths(self) -> list[Path]:
        return [path for source in self.sources.values() for path in source.paths]

    @property
    def training(self) -> Corpus:
        return self.corpora[TRAINING]

    @property
    def row_bytes(self) -> int:
        """Room for the largest sentence, in steps so coarse that all ordinary corpora get one plan."""
        return round_up(max(corpus.row_bytes for corpus in self.corpora.values()), _ROW_STEP_BYTES)

    def identity(self) -> dict[str, object] | None:
        found = {
            "input" if role == TRAINING else f"{role} data": source.identity()
            for role, source in self.sources.items()
        }
        return None if None in found.values() else found

    def read(self, show: Callable[[int], None]) -> None:
        labels: dict[str, int] = {}
        for role, source in self.sources.items():
            corpus = self._stack.enter_context(closing(Corpus(f"the {role} data", self._folder, labels)))
            self.corpora[role], gold = corpus, Gold()
            for row in gold.rows(source, self.reading.max_row_bytes, self.reading.skip_bad_rows):
                if isinstance(row, BadRow):
                    self._rejected.write(json.dumps(asdict(row)) + "\n")
                    self.counts["rejected"] += 1
                elif isinstance(row, Row) and row.fields["tokens"]:
                    corpus.add(row.fields["tokens"], gold.spans(row))
                    self.counts["replaced"] += row.replaced
                    if len(labels) > MOST_LABELS:
                        raise too_many_labels(row)
                    if corpus.sentences % 1024 == 0:
                        show(sum(corpus.sentences for corpus in self.corpora.values()))
                del row
            corpus.seal()
            self._check(corpus, gold, role)

    def rejected(self) -> Iterator[BadRow]:
        if self.counts["rejected"]:
            self._rejected.seek(0)
            yield from (BadRow(**json.loads(line)) for line in self._rejected)

    @cached_property
    def _rejected(self) -> IO[str]:
        return self._stack.enter_context(TemporaryFile("w+", encoding="ascii", dir=self._folder))

    def _check(self, corpus: Corpus, gold: Gold, role: str) -> None:
        if not corpus.sentences:
            chosen = role == TRAINING and (self.reading.limit == 0 or self.reading.shard != (0, 1))
            fix = "check --limit and --shard" if chosen else "name a file that has some"
            raise InputError(f"{corpus.name} has no sentences: {fix}")
        if role == TRAINING:
            if not corpus.entities:
                raise InputError(
                    f"every tag in {corpus.name} is O: name the column of entities with --tag-column"
                )
            self.labels = list(corpus.labels)
        self.notes += self.sources[role].notes
        if not corpus.entities:
            self.notes.append(f"every tag in {corpus.name} is O, so its F1 will be 0: check --tag-column")
            return
        self.notes.append(
            f"{corpus.name} has {corpus.sentences:,} sentences, {corpus.words:,} words and "
            f"{corpus.entities:,} entities, tagged in {gold.scheme}"
        )
        self.notes += unknown_labels_note(
            gold.labels.difference(self.labels), corpus.name, "which the training data lacks"
        )
