"""A training job's inputs: opened together, and each read once into a corpus."""

import json
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from memfit.errors import InputError
from memfit.memory.sizes import KIB, round_up
from memfit.tables.columns import MissingColumn
from memfit.tables.open import Source, open_source
from memfit.tables.options import input_list
from memfit.tables.rejections import Rejections
from memfit.tables.rows import BadRow
from memfit.tables.storage.listing import Paths
from memfit.train.corpus import Corpus, Whole
from memfit.train.goals.goal import TRAINING, Goal
from memfit.train.gold import MOST_LABELS, too_many_labels

_ROW_STEP_BYTES = 64 * KIB
_REJECTED_AT_ONCE = 64


class Data:
    """--limit and --shard choose among the training rows only.

    Ranks that are given the same inputs keep the rows in turn. Those with inputs of their own keep them
    all, and the whole is these in the order of the ranks. Either way the rows and the labels get the
    numbers that one process would give them.
    """

    def __init__(self, goal: Goal, folder: Path, stack: ExitStack) -> None:
        options, group = goal.options, goal.group
        self.goal, self._group, self._own_inputs = goal, group, group.ranks.own_inputs
        self.reading = goal.reading(TRAINING)
        self._folder, self._stack = folder, stack
        given = {role: input_list(inputs) for role, inputs in options.inputs_by_role.items()}
        piped = sum(any(isinstance(one, str) and one == "-" for one in inputs) for inputs in given.values())
        if piped > 1:
            raise InputError("standard input can be read only once: give - once")
        if piped and group.size > 1:
            raise InputError("several ranks cannot all read standard input: save it, and name the file")
        if self._own_inputs and (self.reading.limit is not None or self.reading.shard != (0, 1)):
            raise InputError("limit and shard do not apply to partitions: choose the rows before training")
        self.sources: dict[str, Source] = {}
        self.corpora: dict[str, Corpus[Any]] = {}
        for role, inputs in given.items():
            reading = (
                self.reading if role == TRAINING else replace(goal.reading(role), limit=None, shard=(0, 1))
            )
            with self.naming_other_tasks():
                self.sources[role] = source = open_source(inputs, reading, folder, one_split=True)
            stack.callback(source.close)
        self.labels: list[str] = []  # the model's, by their names
        self.trained_labels: set[str] = set()  # those of them that the training data has
        self.notes: list[str] = []
        self.counts: Counter[str] = Counter()

    @contextmanager
    def naming_other_tasks(self) -> Iterator[None]:
        """Whoever forgets --task gets the default task's complaint about the columns."""
        try:
            yield
        except MissingColumn as error:
            if not self.goal.other_tasks or any(corpus.rows for corpus in self.corpora.values()):
                raise
            raise MissingColumn(f"{error}. {self.goal.other_tasks}") from None

    @property
    def paths(self) -> Paths:
        return Paths(lambda: (path for source in self.sources.values() for path in source.paths))

    @property
    def training(self) -> Corpus[Any]:
        return self.corpora[TRAINING]

    @property
    def row_bytes(self) -> int:
        """Room for the largest row, in steps so coarse that all ordinary corpora get one plan."""
        return round_up(max(corpus.row_bytes for corpus in self.corpora.values()), _ROW_STEP_BYTES)

    def identity(self) -> dict[str, object] | None:
        found: dict[str, Any] = {
            "input" if role == TRAINING else f"{role} data": source.identity()
            for role, source in self.sources.items()
        }
        if self._own_inputs:  # a partition's file has a new name each time
            for name, files in found.items():
                parts = self._group.gather(files and [[file["bytes"], file["crc32"]] for file in files])
                found[name] = None if None in parts else parts
        return None if None in found.values() else found

    def read(self, show: Callable[[int], None], known: Sequence[str], multi_label: bool) -> None:
        """`known` are the labels of the model that training goes on from. They come first."""
        goal, group, turns = self.goal, self._group, 1 if self._own_inputs else self._group.size
        labels = {label: number for number, label in enumerate(goal.start_from(known, multi_label))}
        for role, source in self.sources.items():
            corpus = self._stack.enter_context(closing(goal.corpus(f"the {role} data", self._folder, labels)))
            self.corpora[role], seen, checksum, met = corpus, 0, 0, set[str]()
            earlier, rejections, rejected = list(labels), Rejections(), 0
            for one in goal.read(source, role, labels):
                if isinstance(one, BadRow):
                    if not self.reading.skip_bad_rows:
                        raise one.error()
                    self._rejected.write(json.dumps(asdict(one)) + "\n")
                    rejections.add(one)
                    rejected += 1
                    continue
                if turns > 1:
                    checksum = zlib.crc32(f"{chr(0).join(one.texts)}\n{one.marks}".encode(), checksum)
                for label, _, _ in one.marks:
                    labels.setdefault(label, len(labels))
                    met.add(label)
                if len(labels) > MOST_LABELS:
                    raise too_many_labels(one.row.place, goal.label_flag)
                if seen % turns == group.rank % turns:
                    corpus.add(one.texts, one.marks)
                seen += 1
                self.counts["replaced"] += one.row.replaced
                if seen % 1024 == 0:
                    show(seen + sum(corpus.whole.rows for corpus in self.corpora.values()))
                    group.check()
                del one
            corpus.seal()
            self.counts.update(goal.counts, rejected=rejected)
            rejections.refuse_if_most(*group.totals(rejected, seen) if self._own_inputs else (rejected, seen))
            labels = self._join(corpus, seen, checksum, earlier)
            self._check(corpus, role, met.union(list(labels)[len(earlier) :]))
        for corpus in self.corpora.values():
            corpus.labels = labels
        if self._own_inputs:
            self._collect_rejected()

    def _join(self, corpus: Corpus[Any], seen: int, checksum: int, earlier: list[str]) -> dict[str, int]:
        """Tell the corpus which part of the whole it is. Gives the labels of all the ranks so far."""
        group, new = self._group, dict[str, None]()
        counts, checksums = zip(*group.gather([seen, checksum]), strict=True)
        if self._own_inputs:
            share = range(sum(counts[: group.rank]), sum(counts[: group.rank + 1]))
        else:
            share = range(group.rank, seen, group.size)
            for rank in range(1, group.size):
                if (counts[rank], checksums[rank]) != (counts[0], checksums[0]):
                    raise InputError(
                        f"{corpus.name} differs between rank 0 ({counts[0]:,} {self.goal.rows}) and rank "
                        f"{rank} ({counts[rank]:,}): every host needs the same files, whole, and takes its "
                        "own share"
                    )
        for rank in range(group.size):
            own = [label for label in islice(corpus.labels, len(earlier), None) if label not in new]
            new |= dict.fromkeys(group.broadcast_object(own, rank))
            if len(earlier) + len(new) > MOST_LABELS:
                raise too_many_labels(corpus.name, self.goal.label_flag)
        labels = {label: number for number, label in enumerate([*earlier, *self.goal.agree(new)])}
        rows, units, marks = group.totals(corpus.rows, corpus.units, corpus.marks)
        corpus.join(Whole(rows, units, marks, share), labels)
        return dict(labels)

    def _collect_rejected(self) -> None:
        """The leader gets the rows that the others set aside, and every rank the counts of all."""
        group, rows = self._group, iter(()) if self._group.is_leader else map(asdict, self.rejected())
        while any(parts := group.gather(list(islice(rows, _REJECTED_AT_ONCE)))):
            if group.is_leader:
                self._rejected.writelines(json.dumps(row) + "\n" for part in parts for row in part)
        names = "rejected", "replaced"
        self.counts = Counter(
            dict(zip(names, group.totals(*map(self.counts.__getitem__, names)), strict=True))
        )

    def rejected(self) -> Iterator[BadRow]:
        if self.counts["rejected"]:
            self._rejected.seek(0)
            yield from (BadRow(**json.loads(line)) for line in self._rejected)

    @cached_property
    def _rejected(self) -> IO[str]:
        return self._stack.enter_context(TemporaryFile("w+", encoding="ascii", dir=self._folder))

    def _check(self, corpus: Corpus[Any], role: str, met: set[str]) -> None:
        """`met` are labels that the input has, and among them all that no earlier input had."""
        goal, mended = self.goal, self.goal.notes(corpus.name)
        if not corpus.whole.rows:
            chosen = role == TRAINING and (self.reading.limit == 0 or self.reading.shard != (0, 1))
            fix = "check --limit and --shard" if chosen else "name a file that has some"
            raise InputError(f"{corpus.name} has no {goal.rows}: {'; '.join(mended) or fix}")
        if role == TRAINING:
            self.labels = goal.names(corpus.labels)
            self.trained_labels = set(goal.names(met))
        unknown = (label for label in met if corpus.labels[label] >= len(self.labels))
        self.notes += [*self.sources[role].notes, *mended, *goal.check(corpus, role, unknown)]
