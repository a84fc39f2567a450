"""Finds which columns of a CoNLL file hold the words and the tags, from its first lines."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import islice
from typing import Final

from memfit.errors import InputError
from memfit.files.columns import loosely
from memfit.files.readers.text_input import Sample
from memfit.files.rows import Wanted

DOCUMENT_START: Final = b"-DOCSTART-"
TAG: Final = re.compile(rb"(?:[OBI]|[BIESLUM][-_]\S+)\Z")

_SAMPLE_LINES: Final = 2000
_MAX_WIDTH: Final = 32
_MOSTLY: Final = 0.9
_CHUNKS: Final = frozenset(b"NP VP PP ADJP ADVP SBAR PRT CONJP INTJ LST UCP NC VC PC".split())
_TAG_HEADING: Final = re.compile(rb"(?i)(?:ner?[-_]?)?(?:tags?|labels?|ner?|entity|bio|iob2?)\Z")


@dataclass(frozen=True)
class Layout:
    separator: bytes | None  # a tab, or None for any run of spaces
    width: int
    word: int
    tag: int | None
    numbered: bool  # the first column counts the words of each sentence
    heading_line: int  # a line that names the columns; 0 if there is none
    unmistakable: bool
    headings: tuple[str, ...] = ()


def find_layout(sample: Sample) -> Layout:
    lines = [line.strip(b" \r\n") for line in islice(sample.lines(), _SAMPLE_LINES)]
    # A line that starts with # may be a comment or a word, so it is no evidence.
    evidence = [line for line in lines if line.strip() and not line.startswith((b"#", DOCUMENT_START))]
    evidence = evidence or [line for line in lines if line.startswith(b"#") and not line.startswith(b"# ")]
    separator = b"\t" if 2 * sum(b"\t" in line.strip() for line in evidence) > len(evidence) else None
    split = [line.rstrip().split(separator, _MAX_WIDTH) for line in evidence]
    if not split:
        return Layout(None, 1, 0, None, False, 0, False)
    width = Counter(map(len, split)).most_common(1)[0][0]
    rows = [cells for cells in split if len(cells) == width]
    heading_line = 0
    if width > 1 and any(map(_TAG_HEADING.match, split[0])) and not any(map(TAG.match, split[0])):
        heading_line = lines.index(evidence[0]) + 1
        rows = rows[1:] or rows
    columns = [[cell.strip() for cell in column] for column in zip(*rows, strict=True)]
    numbered = width > 1 and _counts_words(columns[0]) and (width > 2 or not _is_tags(columns[1]))
    tag = _tag_column(columns, first=int(numbered)) if width > 1 + numbered else None
    word = next(at for at in range(int(numbered), width) if at != tag)
    unmistakable = (
        tag is not None
        and len(rows) + 1 >= _MOSTLY * len(split) - (len(split) > 3)
        and sum(b" " in cell for cell in columns[word]) <= (1 - _MOSTLY) * len(rows)
        and (
            any(len(cell) > 2 and TAG.match(cell) for cell in columns[tag])
            or (len(rows) > 3 and b"O" in columns[tag] and not all(line.strip() for line in lines))
        )
    )
    is_conllu = numbered and width == 10 and separator is not None
    headings = tuple(loosely(cell.decode(errors="replace")) for cell in split[0]) if heading_line else ()
    return Layout(separator, width, word, tag, numbered, heading_line, unmistakable or is_conllu, headings)


def chosen_columns(wanted: tuple[tuple[Wanted, ...], ...]) -> dict[str, Wanted]:
    """By role: the columns of words and of tags that a flag has named."""
    first = wanted[0] if wanted else ()
    return {ask.role: ask for ask in first if ask.role in ("tokens", "tags") and ask.column != ask.role}


def choose_columns(layout: Layout, chosen: dict[str, Wanted], name: str) -> Layout:
    """A flag gives a column's number, from 1, or its heading."""
    places = {"tokens": layout.word, "tags": layout.tag}
    for role, ask in chosen.items():
        if ask.column.isdecimal() and len(ask.column) < 9 and 1 <= int(ask.column) <= layout.width:
            places[role] = int(ask.column) - 1
        elif loosely(ask.column) in layout.headings[: layout.width]:
            places[role] = layout.headings.index(loosely(ask.column))
        else:
            raise InputError(
                f"{name} is CoNLL and has no column {ask.column!r}: "
                f"give {ask.flag} a number from 1 to {layout.width}"
            )
    if places["tokens"] == places["tags"]:
        raise InputError(
            f"{name}: the words and the tags would be one column; give --word-column and --tag-column"
        )
    word = places["tokens"] or 0
    return replace(layout, word=word, tag=places["tags"], numbered=layout.numbered and word > 0)


def _counts_words(column: list[bytes]) -> bool:
    numbers = [int(cell) for cell in column if cell.isdigit() and len(cell) < 9]
    steps = sum(b == a + 1 or b <= 1 for a, b in zip([0, *numbers], numbers, strict=False))
    return steps >= 0.8 * len(column)


def _is_tags(column: list[bytes]) -> bool:
    # Some files tag with bare labels (PER), and then most words are still O.
    return sum(1 for cell in column if TAG.match(cell)) >= _MOSTLY * len(column) or (
        2 * column.count(b"O") >= len(column)
    )


def _tag_column(columns: list[list[bytes]], first: int) -> int | None:
    """The first column of entity tags: CoNLL-2003 has phrase chunks before it, GermEval nested tags after."""
    found = [at for at in range(first, len(columns)) if _is_tags(columns[at])]
    if len(found) > 1 and found[0] == first:  # words that happen to look like tags
        found.pop(0)
    entities = [at for at in found if not any(cell[2:] in _CHUNKS for cell in columns[at])]
    return entities[0] if entities else found[-1] if found else None
