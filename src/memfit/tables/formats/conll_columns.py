"""Which columns hold the words, the tags and the sentences' ids: by flag, by heading, and then by values."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Final

from memfit.errors import InputError
from memfit.tables.columns import Alternatives, MissingColumn, listed, loosely
from memfit.tables.rows import InputColumn

TAG: Final = re.compile(rb"(?:[OoBI]|[BIESLUM][-_]\S+|[bi]-\S+|[BI]:\w+|[^\s=|]+[-_][BIESLU])\Z")
NOT_A_WORD: Final = re.compile(rb"\d+[-.]\d+\Z")  # CoNLL-U's ranges and empty nodes
MOSTLY: Final = 0.9

_OUTSIDE: Final = frozenset(b"O o - _".split())
_CHUNKS: Final = frozenset(b"NP VP PP ADJP ADVP SBAR PRT CONJP INTJ LST UCP NC VC PC".split())
_PART_OF_SPEECH: Final = re.compile(
    rb"(?:NNP?S?|VB[DGNPZ]?|JJ|RB|DT|IN|PRP|CD|CC|NOUN|PROPN|VERB|AUX|ADJ|ADV|ADP|DET|PRON|PUNCT)\Z"
)
_HEADINGS: Final = {
    "tokens": re.compile(r"(?:word|token|char(?:acter)?)s?|(?:word.?|surface.?)?form|token.?text|text"),
    "tags": re.compile(
        r"(?:(?:ner?|bio|iob2?|entity|gold|true|word|token).?)?(?:tags?|labels?)|(?:\w+:)?ner?|entit(?:y|ies)"
        r"|bio(?:es)?|iob2?|bilou"
    ),
    "sentence": re.compile(r"sent(?:ence)?\W?_?(?:#|id|idx|index|no\.?|nr|num|number)?"),
    "document": re.compile(
        r"(?:doc(?:ument)?|seq(?:uence)?|text|tweet|file)\W?_?(?:#|id|idx|no\.?|nr|num|number|name)?|s?id"
    ),
    "pos": re.compile(r"[ux]?pos(?:.?tags?)?|lemma"),
}


@dataclass(frozen=True)
class TagColumn:
    place: int
    key: bytes | None = None  # the tag is one of the cell's pairs, as in CoNLL-U's SpaceAfter=No|name=B-LOC

    def tag(self, cell: bytes) -> bytes:
        pairs = (pair.partition(b"=") for pair in cell.split(b"|"))
        return next((value for key, _, value in pairs if key == self.key), b"O") if self.key else cell


def chosen_columns(wanted: Alternatives) -> dict[str, InputColumn]:
    """By role: the columns of words and of tags that a flag has named."""
    first = wanted[0] if wanted else ()
    return {ask.role: ask for ask in first if ask.role in ("tokens", "tags") and ask.column != ask.role}


def heading_role(name: str, chosen: dict[str, InputColumn]) -> str | None:
    named = (role for role, ask in chosen.items() if loosely(ask.column) == name and not name.isdecimal())
    return next(named, None) or next((role for role, rule in _HEADINGS.items() if rule.fullmatch(name)), None)


@dataclass
class ConllColumns:
    """The cells of a file's first lines."""

    values: list[list[bytes]]  # by column
    headings: tuple[str, ...]  # none, or one for each column
    starts: set[int]  # the first row, and those after a blank line
    is_regular: bool  # nearly every line has these columns
    chosen: dict[str, InputColumn]

    @cached_property
    def is_numbered(self) -> bool:
        """Whether the first column counts the words."""
        if len(self.values) < 2 or (len(self.values) == 2 and _is_tags(self.values[1])):
            return False
        column = self.values[0]
        steps, before = sum(bool(NOT_A_WORD.match(cell)) for cell in column[1:]), 0
        for row, cell in enumerate(column):
            if cell.isdigit() and len(cell) < 9:
                number = int(cell)
                steps += number == before + 1 or (number <= 1 and (number < before or row in self.starts))
                before = number
        return any(map(bytes.isdigit, column)) and steps >= 0.8 * len(column)

    @cached_property
    def tag_columns(self) -> list[TagColumn]:
        """Those of entities. CoNLL-2003 has phrase chunks before them, and GermEval nested tags after."""
        first, words = int(self.is_numbered), self._headed("tokens")
        if len(self.values) < first + 2:
            return []
        found = {
            column: tags
            for place in range(first, len(self.values))
            for column, tags in _readings(place, self.values[place])
            if _is_tags(tags) and place not in words
        }
        if len(found) > 1 and not words:  # words that happen to look like tags
            found.pop(TagColumn(first), None)
        entities = [column for column, tags in found.items() if not any(tag[2:] in _CHUNKS for tag in tags)]
        entities.sort(key=lambda column: set(found[column]) <= _OUTSIDE)  # one that tags nothing comes last
        return entities or list(found)[-1:]

    @property
    def are_unmistakable(self) -> bool:
        """Whether these are single words, and no texts or lists."""
        tags = self.tag_columns[0] if self.tag_columns else None
        headed = self._headed("tokens")
        others = [place for place in self._others(tags) if _is_words(self.values[place])]
        if not self.is_regular or not (set(headed) & set(others) if headed else others):
            return False
        for place in self._headed("tags"):
            if {cell[:1] + cell[-1:] for cell in self.values[place] if cell} == {b"[]"}:
                return False
        if headed and (self._headed("tags") or self._headed("sentence")):
            return True
        values = [tags.tag(cell) for cell in self.values[tags.place]] if tags else []
        if not headed and not _is_words(self.values[self._others(tags)[0]]):
            return False
        return any(len(tag) > 2 and TAG.match(tag) for tag in values) or (
            len(values) > 3 and b"O" in values and len(self.starts) > 1
        )

    def choose(self, name: str, needs_tags: bool, has_flag: bool) -> tuple[int, TagColumn | None]:
        """The words' column and the tags'. `has_flag` says that the job has --word-column."""
        word = self._named("tokens", name).place if "tokens" in self.chosen else None
        tags = self._named("tags", name) if "tags" in self.chosen else self._find_tags(name, needs_tags)
        word = self._find_words(name, tags, has_flag) if word is None else word
        if tags and tags.place == word:
            fix = "give --word-column and --tag-column" if needs_tags else "check --word-column"
            raise InputError(f"{name}: the words and the tags would be one column" + f"; {fix}" * has_flag)
        if needs_tags and not tags and (others := [at for at in self._others(None) if at != word]):
            raise MissingColumn(
                f"{name} has no column that looks like tags, such as O and B-PER: "
                f"{self._shown(others[-3:])}. Name the right one with --tag-column"
            )
        return word, tags

    def ids(self, name: str, word: int, tags: TagColumn | None) -> tuple[list[int], bool]:
        """The columns whose value changes where a sentence ends, and whether one ends nowhere else."""
        free = [place for place in range(len(self.values)) if place not in (word, tags and tags.place)]
        sentences = [place for place in self._headed("sentence") if place in free and any(self.values[place])]
        for place in sentences:
            column = self.values[place]
            if not self._repeats(place) and 2 * len(set(column)) <= len(column) and len(self.starts) == 1:
                raise InputError(
                    f"{name}: the words of a sentence are not together, since {self._shown([place])} "
                    "in turn: sort the rows by sentence, and then by their place in it"
                )
        others = self._headed("document")
        if not sentences and len(self.starts) == 1:  # nothing else ends a sentence
            others += [place for place in free if self._may_be_ids(place, word)]
        others = [place for place in free if place in others and self._repeats(place)]
        return sentences + others, bool(sentences)

    def _may_be_ids(self, place: int, word: int) -> bool:
        column = self.values[place]
        if place < word:
            return not _is_tags(column) and place not in self._headed("pos")
        numbers = [int(cell) for cell in column if cell.isdigit() and len(cell) < 19]
        return len(numbers) + column.count(b"") == len(column) and numbers == sorted(numbers)

    def _named(self, role: str, name: str) -> TagColumn:
        """A flag gives a column's number, from 1, or its heading, or the key of a pair."""
        ask, width = self.chosen[role], len(self.values)
        pairs = [column for column in self.tag_columns if column.key and role == "tags"]
        if ask.column.isdecimal() and len(ask.column) < 9 and 1 <= int(ask.column) <= width:
            place = int(ask.column) - 1
        elif loosely(ask.column) in self.headings:
            place = self.headings.index(loosely(ask.column))
        elif keyed := [column for column in pairs if column.key == ask.column.encode()]:
            return keyed[0]
        else:
            raise InputError(
                f"{name} is CoNLL and has no column {ask.column!r}: "
                f"give {ask.flag} a number from 1 to {width}"
            )
        return next((column for column in pairs if column.place == place), TagColumn(place))

    def _find_tags(self, name: str, needs_tags: bool) -> TagColumn | None:
        headed = self._headed("tags")
        both = [column for column in self.tag_columns if column.place in headed]
        if needs_tags and len(both) > 1:
            shown = self._shown([column.place for column in both])
            raise InputError(f"{name} has several columns of tags: {shown}. Name one with --tag-column")
        return next(iter(both or self.tag_columns or map(TagColumn, headed)), None)

    def _find_words(self, name: str, tags: TagColumn | None, has_flag: bool) -> int:
        """With no heading it is the first column, unless that holds ids, parts of speech or other labels."""
        others = self._others(tags) or [0]
        if not self._headed("tokens"):
            others = [place for place in others if place not in self._headed("sentence")]
        headed = [place for place in self._headed("tokens") if not tags or place != tags.place]
        candidates = [place for place in headed if self.headings[place] != "text"] or headed
        if not candidates:
            likely = [place for place in others if not self._is_codes(place)]
            # Labels, such as languages or dependencies, take far fewer values than words do.
            kinds = [len(set(column)) for column in self.values]
            richer = [place for place in likely if kinds[place] > 2 * kinds[others[0]]]
            candidates = list(dict.fromkeys([*others[:1], *likely[:1], *richer[:1]]))
        if not candidates or (len(self.values[0]) > 1 and not any(self.values[candidates[0]]) and headed):
            shown = self._shown(list(range(len(self.values)))[:4])
            raise MissingColumn(
                f"{name} has no column of words: {shown}" + ". Name one with --word-column" * has_flag
            )
        if len(candidates) > 1:
            raise InputError(
                f"{name}: either column could hold the words: {self._shown(candidates)}"
                + ". Name the right one with --word-column" * has_flag
            )
        return candidates[0]

    def _others(self, tags: TagColumn | None) -> list[int]:
        return [at for at in range(self.is_numbered, len(self.values)) if not tags or at != tags.place]

    def _headed(self, role: str) -> list[int]:
        return [place for place, name in enumerate(self.headings) if heading_role(name, self.chosen) == role]

    def _repeats(self, place: int) -> bool:
        """As an id does, on every word of a sentence or on only its first."""
        pairs = [pair for row, pair in enumerate(pairwise(self.values[place]), 1) if row not in self.starts]
        return 2 * sum(cell in (before, b"") for before, cell in pairs) >= len(pairs) > 0

    def _is_codes(self, place: int) -> bool:
        column = self.values[place]
        return (
            self._repeats(place)
            or sum(bool(re.search(rb"[0-9]|\A[-_]?\Z", cell)) for cell in column) >= MOSTLY * len(column)
            or 3 * sum(bool(_PART_OF_SPEECH.match(cell)) for cell in column) >= len(column)
            or _is_tags(column)
        )

    def _shown(self, places: list[int]) -> str:
        def values(place: int) -> str:
            return listed([cell.decode(errors="replace") for cell in dict.fromkeys(self.values[place])][:4])

        return "; ".join(f"column {place + 1} has {values(place)}" for place in places)


def _readings(place: int, column: list[bytes]) -> list[tuple[TagColumn, list[bytes]]]:
    """The column as it stands, and under each key whose pairs hold tags."""
    by_key: defaultdict[bytes, list[bytes]] = defaultdict(list)
    if 2 * sum(b"=" in cell or cell == b"_" for cell in column) >= len(column):
        for key, is_pair, value in (pair.partition(b"=") for cell in column for pair in cell.split(b"|", 32)):
            if is_pair and value not in (b"B", b"I"):  # a feature's value may be one letter
                by_key[key].append(value)
    keys = [key for key, values in by_key.items() if _is_tags(values)][:4]
    readings = [TagColumn(place, key) for key in keys] or [TagColumn(place)]
    return [(reading, list(map(reading.tag, column))) for reading in readings]


def _is_tags(column: list[bytes]) -> bool:
    tags, dashes = sum(1 for cell in column if TAG.match(cell)), column.count(b"-") + column.count(b"_")
    # Some files tag with bare labels (PER), and then many words are still O.
    return tags > 0 and (
        (tags + dashes >= MOSTLY * len(column) and (tags > dashes or any(b"B" in cell for cell in column)))
        or 4 * column.count(b"O") + 2 * column.count(b"o") >= len(column)
    )


def _is_words(column: list[bytes]) -> bool:
    texts = sum(b" " in cell or (len(cell) > 1 and cell[0] in b"[(" and cell[-1] in b"])") for cell in column)
    return texts <= (1 - MOSTLY) * len(column)
