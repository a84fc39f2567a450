"""A training job's inputs: opened together, and each read once into a corpus."""

import json
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from memfit.errors import InputError
from memfit.memory.sizes import KIB, round_up
from memfit.tables.open import Source, open_source
from memfit.tables.options import input_list
from memfit.tables.rejections import Rejections
from memfit.tables.rows import BadRow
from memfit.tables.storage.listing import Paths
from memfit.train.corpus import Corpus, Whole
from memfit.train.distributed.process_group import ProcessGroup
from memfit.train.gold import MOST_LABELS, Gold, too_many_labels
from memfit.train.options import TrainOptions
from memfit.train.scores import unknown_labels_note

TRAINING = "training"
_ROW_STEP_BYTES = 64 * KIB
_REJECTED_AT_ONCE = 64


class Data:
    """--limit and --shard choose among the training sentences only.

    Ranks that are given the same inputs keep the sentences in turn. Those with inputs of their own keep them
    all, and the whole is these in the order of the ranks. Either way the sentences and the labels get the
    numbers that one process would give them.
    """

    def __init__(self, options: TrainOptions, folder: Path, stack: ExitStack, group: ProcessGroup) -> None:
        self._group, self._own_inputs = group, group.ranks.own_inputs
        self.reading = options.entity_reading
        self._folder, self._stack = folder, stack
        given = {role: input_list(inputs) for role, inputs in options.inputs_by_role.items()}
        piped = sum(any(isinstance(one, str) and one == "-" for one in inputs) for inputs in given.values())
        if piped > 1:
            raise InputError("standard input can be read only once: give - once")
        if piped and group.size > 1:
            raise InputError("several ranks cannot all read standard input: save it, and name the file")
        if self._own_inputs and (self.reading.limit is not None or self.reading.shard != (0, 1)):
            raise InputError("limit and shard do not apply to partitions: choose the rows before training")
        whole = replace(self.reading, limit=None, shard=(0, 1))
        self.sources: dict[str, Source] = {
            role: stack.enter_context(
                closing(
                    open_source(inputs, self.reading if role == TRAINING else whole, folder, one_split=True)
                )
            )
            for role, inputs in given.items()
        }
        self.corpora: dict[str, Corpus] = {}
        self.labels: list[str] = []  # of the training data
        self.notes: list[str] = []
        self.counts: Counter[str] = Counter()

    @property
    def paths(self) -> Paths:
        return Paths(lambda: (path for source in self.sources.values() for path in source.paths))

    @property
    def training(self) -> Corpus:
        return self.corpora[TRAINING]

    @property
    def row_bytes(self) -> int:
        """Room for the largest sentence, in steps so coarse that all ordinary corpora get one plan."""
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

    def read(self, show: Callable[[int], None], known: Sequence[str]) -> None:
        """`known` are the labels of the tagger that training goes on from. They come first."""
        labels = {label: number for number, label in enumerate(known)}
        group, turns = self._group, 1 if self._own_inputs else self._group.size
        for role, source in self.sources.items():
            corpus = self._stack.enter_context(closing(Corpus(f"the {role} data", self._folder, labels)))
            self.corpora[role], gold, seen, checksum = corpus, Gold(labels), 0, 0
            earlier_labels, rejections, rejected = len(labels), Rejections(), 0
            for row in gold.rows(source, self.reading):
                if isinstance(row, BadRow):
                    self._rejected.write(json.dumps(asdict(row)) + "\n")
                    rejections.add(row)
                    rejected += 1
                elif row.fields["tokens"]:
                    words, entities = row.fields["tokens"], list(gold.spans(row))
                    if turns > 1:
                        checksum = zlib.crc32(f"{chr(0).join(words)}\n{entities}".encode(), checksum)
                    if seen % turns == group.rank % turns:
                        corpus.add(words, entities)
                    else:
                        for label, _, _ in entities:
                            labels.setdefault(label, len(labels))
                    seen += 1
                    del words, entities
                    self.counts["replaced"] += row.replaced
                    if len(labels) > MOST_LABELS:
                        raise too_many_labels(row.place)
                    if seen % 1024 == 0:
                        show(seen + sum(corpus.whole.sentences for corpus in self.corpora.values()))
                        group.check()
                del row
            corpus.seal()
            self.counts.update(gold.alignment.counts, rejected=rejected)
            rejections.refuse_if_most(*group.totals(rejected, seen) if self._own_inputs else (rejected, seen))
            labels = self._join(corpus, seen, checksum)
            self._check(corpus, gold, role, earlier_labels)
        for corpus in self.corpora.values():
            corpus.labels = labels
        if self._own_inputs:
            self._collect_rejected()

    def _join(self, corpus: Corpus, seen: int, checksum: int) -> dict[str, int]:
        """Tell the corpus which part of the whole it is. Gives the labels of all the ranks so far."""
        group, labels = self._group, dict[str, int]()
        counts, checksums = zip(*group.gather([seen, checksum]), strict=True)
        if self._own_inputs:
            share = range(sum(counts[: group.rank]), sum(counts[: group.rank + 1]))
        else:
            share = range(group.rank, seen, group.size)
            for rank in range(1, group.size):
                if (counts[rank], checksums[rank]) != (counts[0], checksums[0]):
                    raise InputError(
                        f"{corpus.name} differs between rank 0 ({counts[0]:,} sentences) and rank {rank} "
                        f"({counts[rank]:,}): every host needs the same files, whole, and takes its own share"
                    )
        for rank in range(group.size):
            new = [label for label in corpus.labels if label not in labels] if rank == group.rank else None
            for label in group.broadcast_object(new, rank):
                labels[label] = len(labels)
            if len(labels) > MOST_LABELS:
                raise too_many_labels(corpus.name)
        sentences, words, entities = group.totals(corpus.sentences, corpus.words, corpus.entities)
        corpus.join(Whole(sentences, words, entities, share), labels)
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

    def _check(self, corpus: Corpus, gold: Gold, role: str, earlier_labels: int) -> None:
        whole, schemes = corpus.whole, self._group.gather(corpus.entities and gold.scheme)
        mended = gold.alignment.notes(corpus.name)
        if not whole.sentences:
            chosen = role == TRAINING and (self.reading.limit == 0 or self.reading.shard != (0, 1))
            fix = "check --limit and --shard" if chosen else "name a file that has some"
            raise InputError(f"{corpus.name} has no sentences: {'; '.join(mended) or fix}")
        if role == TRAINING:
            if not whole.entities:
                raise InputError(
                    f"every tag in {corpus.name} is O: name the column of entities with --tag-column"
                )
            self.labels = list(corpus.labels)
        self.notes += self.sources[role].notes + mended
        if not whole.entities:
            self.notes.append(f"every tag in {corpus.name} is O, so its F1 will be 0: check --tag-column")
            return
        self.notes.append(
            f"{corpus.name} has {whole.sentences:,} sentences, {whole.words:,} words and "
            f"{whole.entities:,} entities, tagged in {next(filter(None, schemes))}"
        )
        # Other ranks may have met new labels that this one has not.
        unknown = {*gold.labels, *list(corpus.labels)[earlier_labels:]}.difference(self.labels)
        self.notes += unknown_labels_note(unknown, corpus.name, "which the training data lacks")
