"""`--task ner`: a row for each window of a sentence, with each word's label on its first token."""

import re
from collections.abc import Container, Iterable, Iterator, Set
from itertools import chain
from pathlib import Path
from typing import ClassVar

import numpy as np

from memfit.errors import InputError
from memfit.job.report import counted
from memfit.prepare.chunks import Chunk, Part, size_of
from memfit.prepare.frames import Windows, row_edges
from memfit.prepare.numbering import MOST_LISTED, by_name, neighbours, require_agreement
from memfit.prepare.options import RecipeOptions
from memfit.prepare.output import Lists
from memfit.prepare.recipe import Made, Recipe, Rows
from memfit.prepare.tokenizing import BulkTokenizer
from memfit.tables.columns import wanted_columns
from memfit.tables.fields import bad_row
from memfit.tables.rows import BadRow, InputColumn, Row
from memfit.tokenize.runs import Runs, bounds_of
from memfit.tokenize.tag_check import TagCheck
from memfit.tokenize.tags import OUTSIDE
from memfit.tokenize.tokenizer_folder import TokenizerFolder

_IGNORED = -100
_WORD_CHARACTERS = 1024  # a longer word is cut, and counted
_PART_WORDS, _LONG_PART_WORDS = 512, 8
_PART_BYTES = 32 << 10
_MOST_TAG_CHARACTERS = 1 << 20  # of all the distinct tags, each with 48 for its objects
_NUMBER = re.compile(r"(-?[0-9]{1,9})(\.0+)?")


class NerRecipe(Recipe):
    name = "ner"
    flags = ("word_column", "tag_column", "stride", "labels")
    more_columns: ClassVar = {"labels": "list<int32>", "word_ids": "list<int32>", "example_id": "int64"}
    has_repeats = True
    token_bytes = 96

    def __init__(self, folder: TokenizerFolder, options: RecipeOptions) -> None:
        super().__init__(folder, options)
        self._name_labels(options.labels)
        self.needs_scan = options.labels is None
        self._only_tokenizer: str | None = None

    @property
    def wanted(self) -> tuple[tuple[InputColumn, ...], ...]:
        """A `ClassLabel`'s numbers stay as they are, unless --labels gives its names another order."""
        options = self.options
        return wanted_columns(options.word_column, options.tag_column, named=options.labels is not None)

    def scan(self, rows: Rows | None, output: Path, skip_bad_rows: bool) -> None:
        """Numbers the tags as a folder beside the output or the model does, if one has all; else by name."""
        named = self.folder.config.optional("id2label", dict) or {}
        known = [str(named.get(str(number))) for number in range(len(named))]
        if rows is None and "O" not in known:
            raise InputError(
                "a stream is read only once, so its tags cannot be collected in advance: list them with "
                "--labels"
            )
        places = _first_places(rows or (), known, skip_bad_rows)
        numbers = {tag: int(tag) for tag in places if _NUMBER.fullmatch(tag)}
        if not numbers:
            self._number_names(places.keys(), known, output)
        elif len(numbers) == len(places):
            self._numbers = numbers
        else:
            number, name = next(iter(numbers)), next(tag for tag in places if tag not in numbers)
            raise InputError(
                f"the tags mix numbers, such as {number} ({places[number]}), and names, such as "
                f"{name[:60]!r} ({places[name]}): use one kind, or list the names with --labels"
            )

    def _number_names(self, tags: Set[str], known: list[str], output: Path) -> None:
        is_known = "O" in known and tags <= set(known)
        # Another model's folders rightly have that model's numbers.
        self._only_tokenizer = self.folder.name if is_known else None
        beside = sorted(
            neighbours(output, self._only_tokenizer), key=lambda one: (-len(one.labels), one.folder)
        )
        if whole := next((one for one in beside if tags and tags <= set(one.labels)), None):
            names = whole.labels
            self.notes.append(f"the tags are numbered as in {whole.folder}")
        elif is_known:
            names = known
        else:
            names = by_name(tags)
            if 1 < len(names) <= MOST_LISTED:
                self.notes.append(
                    f"to number another file's tags the same way, give --labels {','.join(names)}"
                )
        require_agreement(names, beside)
        self._name_labels(names)

    def finish(self, output: Path) -> None:
        """A job that ran at the same time may have put a folder beside this one since the scan."""
        if self.options.labels is None and self.labels:
            require_agreement(self.labels, list(neighbours(output, self._only_tokenizer)))

    def _name_labels(self, names: Iterable[str] | None) -> None:
        self.labels = None if names is None else list(names)
        self._numbers = {str(number): number for number in (_IGNORED, *range(len(self.labels or ())))}
        self._numbers |= {name: number for number, name in enumerate(self.labels or ())}

    def load(self, tokenizer: BulkTokenizer) -> None:
        super().load(tokenizer)
        self._windows = Windows(self._overlap(0, spare=1))

    def _most_rows(self, tokens: int) -> tuple[int, int]:
        return self._most_windows(tokens, self.max_length - (self.options.stride or 0))

    def checked(self, rows: Rows) -> Iterator[Row | BadRow]:
        for row in rows:
            if isinstance(row, Row) and (fault := self._fault(row)):
                row = bad_row(row, fault)
            yield row
            del row

    def _fault(self, row: Row) -> str | None:
        """Tidies the row's tags too."""
        tags, numbers = row.fields["tags"] or [], self._numbers
        if (fault := _miscount(row)) or all(map(numbers.__contains__, tags)):
            return fault
        if blank := next((at for at, tag in enumerate(tags, 1) if not tag.strip()), 0):
            return f"word {blank:,} has a blank tag: give it one, such as O"
        tags = row.fields["tags"] = list(tags)  # a kept column may share the list
        for at, tag in enumerate(tags):
            if tag not in numbers:
                if (tidied := _tidied(tag, numbers)) not in numbers:
                    return f"its tag {tag[:60]!r} is not among the labels: list them all with --labels"
                tags[at] = tidied
        return None

    def parts(self, row: Row) -> Iterable[Part]:
        """The note has the number of the part's first word, its labels, and whether a word was cut."""
        words, tags, prefix = (
            row.fields["tokens"] or [],
            row.fields["tags"] or [],
            self.tokenizer.plain.word_prefix,
        )
        at = 0
        while True:
            some = words[at : at + _PART_WORDS]
            if sum(map(len, some)) > _PART_BYTES // 4:
                some = some[:_LONG_PART_WORDS]
            is_cut = max(map(len, some), default=0) > _WORD_CHARACTERS
            if is_cut:
                some = [word[:_WORD_CHARACTERS] for word in some]
            if prefix:
                some = [prefix + word if word[:1] not in " " else word for word in some]
            labels = list(map(self._numbers.__getitem__, tags[at : at + len(some)]))
            yield some, size_of("".join(some)) + 2 * len(some), (at, labels, is_cut)
            if (at := at + len(some)) >= len(words):
                return

    def make(self, chunk: Chunk, tokens: Runs) -> Iterator[Made]:
        firsts, labels, cut = zip(*chunk.notes, strict=True)
        counts = np.array([len(some) for some in labels])
        part_bounds, edges = bounds_of(counts), row_edges(np.array(chunk.numbers))
        self.tally.update(empty=int((counts == 0).sum()), truncated=sum(cut))
        ids, lengths = tokens.ids, tokens.lengths
        if len(silent := np.flatnonzero(lengths == 0)):  # such a word keeps its place and its label
            ids, lengths[silent] = np.insert(ids, tokens.bounds[silent], self.tokenizer.plain.unknown_id), 1
        bounds = bounds_of(lengths)
        # Each token's word and label travel where its span would.
        marks = np.full((len(ids), 2), _IGNORED, np.int32)
        marks[:, 0] = np.repeat(
            np.arange(len(lengths)) + np.repeat(firsts - part_bounds[:-1], counts), lengths
        )
        marks[bounds[:-1], 1] = list(chain.from_iterable(labels))
        sentences = self._windows.continued(Runs(ids, bounds, marks).merged(part_bounds[edges]))
        numbers = np.array(chunk.numbers)[edges[:-1]]
        sizes, costs = np.full(len(numbers), self._room), self._row_costs(chunk, numbers)
        for owners, stretches in self._windows.cut(sentences, sizes, chunk.is_open, costs):
            framed = self._frame(sentences, stretches, blank=(-1, _IGNORED))
            assert framed.runs.spans is not None
            words, tags = (Lists(values, framed.runs.bounds) for values in framed.runs.spans.T)
            yield (
                framed.columns() | {"labels": tags, "word_ids": words, "example_id": numbers[owners]},
                numbers[owners],
            )


def _first_places(rows: Rows, known: list[str], skip_bad_rows: bool) -> dict[str, str]:
    """Each tag, and the row that first has it. A row that will be refused has no say."""
    places: dict[str, str] = {}
    listed, check, size = set(known), TagCheck(known), 0
    tidied: dict[str, str] = {}
    for row in rows:
        tags = isinstance(row, Row) and not _miscount(row) and row.fields["tags"]
        if isinstance(row, Row) and tags and all(map(str.strip, new := set(tags).difference(tidied))):
            tidied |= {tag: _tidied(tag, listed) for tag in new}
            if (size := size + sum(len(tag) + 48 for tag in new)) > _MOST_TAG_CHARACTERS:
                raise InputError(f"{row.place}: {len(tidied):,} tags so far are too many: check --tag-column")
            names = set(map(tidied.__getitem__, tags))
            is_listed = names <= listed or any(map(_NUMBER.fullmatch, names))
            if is_listed or not (fault := check.fault(row, tags)):
                places |= dict.fromkeys(sorted(names.difference(places)), row.place)
            elif not skip_bad_rows:
                raise bad_row(row, f"{fault}, or list them with --labels").error()
        del row, tags
    check.finish(", or list them with --labels")
    return places


def _miscount(row: Row) -> str | None:
    words, tags = len(row.fields["tokens"] or ()), len(row.fields["tags"] or ())
    if words == tags:
        return None
    return f"it has {counted(words, 'words')} and {counted(tags, 'tags')}: give each word one tag"


def _tidied(tag: str, listed: Container[str]) -> str:
    """Without spaces around it, or the `.0` that pandas gives whole numbers; and with one spelling of O."""
    tag = tag.strip()
    if tag in OUTSIDE and tag not in listed:
        return "O"
    return match[1] if (match := _NUMBER.fullmatch(tag)) else tag
