"""Where a reader would break a text: at headings, paragraphs, list items, sentences, and so on down."""

import re
from collections import deque
from collections.abc import Iterator
from typing import Final

# The kinds of line, by how good a place their start is for a break.
_UNDER_HEADING, _LINE, _ITEM, _CODE_PARAGRAPH, _PARAGRAPH, _HEADING = range(6)

_LINES: Final = re.compile(r"[^\S\r\n]*+([^\r\n]*+)(?:\r\n?|\n|\Z)")
_FENCE: Final = re.compile(r"`{3,}+(?![^`]*+`)|~{3,}+")
_MARKED_HEADING: Final = re.compile(r"(?:#{1,6}|={1,6})[ \t]+\S")  # Markdown; AsciiDoc and wikis
_UNDERLINE: Final = re.compile(r"""(?:===++|---++|~~~++|\^\^\^++|\*\*\*++|\#\#\#++|\"\"\"++)[ \t]*+\Z""")
_LIST_ITEM: Final = re.compile(r"(?:[-*+•]|[0-9]{1,3}[.)])[ \t]|\|")
_CLOSERS: Final = r"""["'”’»)\]*_」』）]{0,4}+"""
_SENTENCE_END: Final = re.compile(rf"(?:[.!?…؟।۔]{_CLOSERS}\s++|[。！？]{_CLOSERS}(?![。！？])\s*+)(?=(\S))")
# An initial, a list's number or a short title, before a full stop.
_ABBREVIATION: Final = re.compile(
    r"(?:(?<![^\s.(])[^\W\d]|(?<![^\r\n])[0-9]{1,3}|\b(?:Mrs?|Ms|Dr|Prof|St|No|Fig|vs|cf))\.\Z"
)
_LESSER_BREAKS: Final = [
    re.compile(pattern) for pattern in (r"[\r\n]\s*+", r"[,;:]\s++|[，、；：]\s*+", r"\s++")
]


class Breaks:
    """Of one text, which is gone through once, from its start. A break is where the part after it begins."""

    def __init__(self, text: str) -> None:
        self._text, self._lines = text, _ranked_lines(text)
        self._ahead: deque[tuple[int, int]] = deque()

    def best(self, after: int, limit: int) -> int | None:
        """The last break of the best kind in (after, limit]. `after` is never less than it was before."""
        ahead = self._ahead
        while ahead and ahead[0][1] <= after:
            ahead.popleft()
        while (not ahead or ahead[-1][1] <= limit) and (line := next(self._lines, None)):
            if line[1] > after:
                ahead.append(line)
        rank, place = max((line for line in ahead if line[1] <= limit), default=(_LINE, 0))
        if rank > _LINE:  # Markdown is often wrapped, so the end of a sentence is better than a line's
            return place
        # A heading stays with the start of what it heads.
        body = max((at for rank, at in ahead if rank == _UNDER_HEADING and at <= limit), default=after)
        if place := self._last_sentence(body, limit):
            return place
        for pattern in _LESSER_BREAKS:  # these are not worth a chunk that is half empty
            ends = (found.end() for found in pattern.finditer(self._text, (body + limit) // 2, limit))
            if place := max(ends, default=0):
                return place
        return None

    def _last_sentence(self, after: int, limit: int) -> int:
        text = self._text
        for found in reversed([*_SENTENCE_END.finditer(text, after, limit + 1)]):
            stop = found.start() + 1
            if _ABBREVIATION.search(text, max(0, stop - 6), stop):
                continue
            # In a text with no capitals, a small letter after the stop says nothing.
            if not found[1].islower() or text[after:limit].islower() or not text[stop - 1].isascii():
                return found.end()
        return 0


def _ranked_lines(text: str) -> Iterator[tuple[int, int]]:
    """The kind and first character of each line that is not blank. A line is held back for its underline."""
    held: tuple[int, int] | None = None
    fence, is_after_blank, is_under_heading, may_be_title = "", True, False, False
    for line in _LINES.finditer(text):
        start, end = line.span(1)
        if start == end:
            is_after_blank, may_be_title = True, False
            continue
        mark = _FENCE.match(text, start, end)
        is_rule = not fence and _UNDERLINE.match(text, start, end)
        # Three tildes under a line open a block of code; in reStructuredText they are as long as the title.
        if held and is_rule and may_be_title and (not mark or end - start > 3):
            held = (_HEADING if held[0] != _UNDER_HEADING else _UNDER_HEADING, held[1])
            rank, mark, is_heading = _UNDER_HEADING, None, True
        elif fence:
            rank, is_heading = _CODE_PARAGRAPH if is_after_blank else _ITEM, False
        else:
            is_heading = start - line.start() < 4 and bool(_MARKED_HEADING.match(text, start, end))
            if is_under_heading:
                rank = _UNDER_HEADING
            elif is_heading:
                rank = _HEADING
            elif is_after_blank or mark:
                rank = _PARAGRAPH
            else:
                rank = _ITEM if _LIST_ITEM.match(text, start, end) else _LINE
        if mark and not fence:
            fence = mark[0]
        elif mark and mark[0].startswith(fence):
            fence, rank = "", _LINE
        if held:
            yield held
        held, may_be_title = (rank, start), is_after_blank and not (is_heading or mark or is_rule)
        is_after_blank, is_under_heading = False, is_heading
    if held:
        yield held
