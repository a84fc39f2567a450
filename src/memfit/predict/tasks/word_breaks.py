"""Where the words of a raw text begin and end, for the taggers."""

import re
from collections.abc import Iterator
from functools import cache
from itertools import islice
from string import punctuation
from unicodedata import category

from memfit.predict.tasks.words import LONGEST_WORD

RUN_WORDS = 256
_HAN_AND_KANA = "\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"


@cache
def _word_pattern() -> re.Pattern[str]:
    """Splits raw text as NER corpora do: U.S., 1,200.50 and Rolls-Royce are words, and so is 's."""
    marks = "".join(chr(code) for code in range(0x300, 0x3000) if category(chr(code))[0] == "M")
    letter = rf"(?:[^\W{_HAN_AND_KANA}]|[{marks}\u200c\u200d])"
    clitic = r"(?i:n['’]t|['’](?:s|re|ve|ll|d|m))\b"
    # In early Python 3.11, a possessive repeat keeps what a failed try consumed, unless the try is atomic.
    part = rf"(?>(?!{clitic}){letter})++"
    link = rf"(?:[-&]|(?<=\d)[.,:/](?=\d)|(?!{clitic})['’])"
    return re.compile(rf"https?://\S++|(?>[^\W\d]\.){{2,}}+|(?<=\w){clitic}|{part}(?>{link}{part})*+|\S")


def word_runs(text: str) -> Iterator[tuple[list[str], list[tuple[int, int]]]]:
    """The words that a corpus would have, and their spans, some hundreds at a time."""
    spans = (match.span() for match in _word_pattern().finditer(text))
    while run := list(islice(spans, RUN_WORDS)):
        yield [text[start : min(end, start + LONGEST_WORD)] for start, end in run], run


def is_punctuation(character: str) -> bool:
    """As BERT's tokenizer has it."""
    return character in punctuation or category(character)[0] == "P"


def without_punctuation(text: str, start: int, end: int) -> tuple[int, int]:
    """A word's own span, where its first or last token also holds a mark, as Qwen's `(B` does."""
    if is_punctuation(text[start]) != is_punctuation(text[end - 1]):
        while is_punctuation(text[start]):
            start += 1
        while is_punctuation(text[end - 1]):
            end -= 1
    return start, end
