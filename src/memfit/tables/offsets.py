"""Which characters a row's offsets mean. Python counts an emoji as one, and a browser as two.

doccano counts in UTF-16, as early versions of Label Studio did, and both may count a CRLF as one.

The first rule that applies settles a row: the spans' own texts; --offsets; Python's count, for objects with
`start` and `end` and for spaCy's pairs; and the one count that puts every span on whole words.
"""

import re
from collections.abc import Iterator
from typing import Final, NamedTuple

from memfit.tables.cost import Unusable

_WIDE: Final = "[\U00010000-\U0010ffff]"
_IN_UTF16: Final = (re.compile(_WIDE), re.compile(f"{_WIDE}|\r\n"))
# For each value of --offsets: the ways of counting to try, as what they count otherwise than Python.
_COUNTINGS: Final = {None: (None, *_IN_UTF16, re.compile("\r\n")), "characters": (None,), "utf-16": _IN_UTF16}
_SPACE: Final = re.compile(r"\s+|\\[nr]")  # Label Studio spells out the line breaks in a span's text


class TextMark(NamedTuple):
    """An entity, by the characters of its text."""

    label: str
    start: int
    end: int
    quote: str | None = None  # what the file says that it covers


def in_characters(text: str, marks: list[TextMark], offsets: str | None, in_doubt: bool) -> list[TextMark]:
    """`offsets` is the flag, and `in_doubt` says that a browser may have counted them. Raises Unusable."""
    if any(mark.quote is not None for mark in marks):
        for reading in _readings(text, marks, None):
            if not misquoted(text, reading):
                return reading
        if wrong := misquoted(text, marks):
            raise Unusable(
                f"its span from {wrong.start} to {wrong.end} covers {text[wrong.start : wrong.end][:60]!r}, "
                f"and says that it is {(wrong.quote or '')[:60]!r}: correct one of them"
            )
    first, whole, is_alone = None, [], True
    for reading in _readings(text, marks, offsets if offsets or in_doubt else "characters"):
        first = first or reading
        is_alone &= reading == first
        if reading not in whole and all(_is_whole_words(text, mark) for mark in reading):
            whole.append(reading)
    if first is None:
        raise Unusable(
            f"a span ends at {max(mark.end for mark in marks)}, and its text has {len(text)} characters: "
            "count offsets in characters, from 0"
        )
    if len(whole) == 1:
        return whole[0]
    if is_alone or offsets:
        return first
    raise Unusable(
        "its text has an emoji or a CRLF, which tools count differently, and its spans do not show how "
        "they were counted: give --offsets utf-16 if it was annotated in doccano, or --offsets characters "
        "if the offsets came from Python"
    )


def misquoted(text: str, marks: list[TextMark]) -> TextMark | None:
    for mark in marks:
        covered = "" if mark.quote is None else text[mark.start : mark.end]
        if mark.quote not in (None, covered) and _SPACE.sub("", mark.quote or "") != _SPACE.sub("", covered):
            return mark
    return None


def _readings(text: str, marks: list[TextMark], offsets: str | None) -> Iterator[list[TextMark]]:
    """Those that lie inside the text."""
    for uneven in _COUNTINGS[offsets]:
        reading = _recounted(text, marks, uneven) if uneven and uneven.search(text) else marks
        if all(mark.end <= len(text) for mark in reading):
            yield reading


def _recounted(text: str, marks: list[TextMark], uneven: re.Pattern[str]) -> list[TextMark]:
    places, shift, matches = {}, 0, uneven.finditer(text)
    match = next(matches, None)
    for offset in sorted({at for mark in marks for at in (mark.start, mark.end)}):
        while match and match.start() < offset + shift:
            shift += 1 if match[0] == "\r\n" else -1
            match = next(matches, None)
        places[offset] = offset + shift
    return [mark._replace(start=places[mark.start], end=places[mark.end]) for mark in marks]


def _is_whole_words(text: str, mark: TextMark) -> bool:
    _, start, end, _ = mark
    if start == end or text[start].isspace() or text[end - 1].isspace():
        return False
    return not any(0 < at < len(text) and text[at - 1 : at + 1].isalnum() for at in (start, end))
