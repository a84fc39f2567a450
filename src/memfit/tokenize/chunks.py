"""Cutting a text of any length into chunks that a model reads whole, in a fixed amount of memory."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Final, TypeVar

import numpy as np

from memfit.tokenize.breaks import Breaks
from memfit.tokenize.tokenizer import END, FIRST, START, TextTokenizer, Tokens

T = TypeVar("T")

_INK: Final = re.compile(r"\S")
# White space and unknown words can be any length for one token, and a chunk must not be.
_MOST_CHARACTERS_A_TOKEN, _MOST_IN_SMALL_CHUNKS = 32, 2048
_USUAL_CHARACTERS_A_TOKEN: Final = 5


class ChunkTooSmall(Exception):
    """Not even the character at `args[0]` fits by itself."""


def most_characters(room: int) -> int:
    return max(_MOST_IN_SMALL_CHUNKS, _MOST_CHARACTERS_A_TOKEN * room)


def chunks(
    tokenizer: TextTokenizer, text: str, room: int, overlap: int, admit: Callable[[str], T | None]
) -> Iterator[tuple[int, int, str, T]]:
    """Each chunk's start, end and text, and what `admit` gave for it. Together they have all but white space.

    A chunk has about `room` tokens at most, and repeats up to `overlap` of the one before. A part may have
    more tokens by itself than it has in the whole text, so `admit` has the last word: None is too long.
    """
    start = done = _next_ink(text, 0)  # all that lies before `done` is in a chunk
    last = _trimmed(text, start, len(text))
    # Most short texts are one chunk, and are then tokenized only once.
    if (
        0 < last - start <= _USUAL_CHARACTERS_A_TOKEN * room
        and (whole := admit(text[start:last])) is not None
    ):
        yield start, last, text[start:last], whole
        return
    breaks, pieces = Breaks(text), tokenizer.pieces(text)
    tokens: Tokens = np.empty((0, 4), np.int32)
    while done < last:
        tokens = tokens[tokens[:, END] > start]
        while len(tokens) <= room and (piece := next(pieces, None)) is not None:
            tokens = np.concatenate((tokens, piece[piece[:, END] > start]))
        limit = min(int(tokens[room, START]) if len(tokens) > room else last, start + most_characters(room))
        fewer = 1
        while limit > done or start == done:
            limit = max(_next_ink(text, limit), done + 1)  # white space at a chunk's end is not part of it
            end = (
                last if limit >= last else breaks.best(done, limit) or _inside_run(text, tokens, done, limit)
            )
            end = _trimmed(text, done, end)
            if (admitted := admit(text[start:end])) is not None:
                break
            if end == done + 1 and start == done:
                raise ChunkTooSmall(done)
            starts = tokens[(tokens[:, START] < end) & (tokens[:, START] > done), START]
            limit = int(starts[-fewer]) if fewer <= len(starts) else (done + end) // 2
            limit, fewer = min(limit, end - 1), 2 * fewer
        else:  # the overlap leaves no room for anything new
            start = done
            continue
        yield start, end, text[start:end], admitted
        done = _next_ink(text, end)
        start = _overlapping(text, tokens, start, end, overlap) or done
        if done - start > most_characters(room) // 2:
            start = done


def _next_ink(text: str, at: int) -> int:
    found = _INK.search(text, at)
    return found.start() if found else len(text)


def _trimmed(text: str, start: int, end: int) -> int:
    while end > start and text[end - 1].isspace():
        end -= 1
    return end


def _inside_run(text: str, tokens: Tokens, after: int, limit: int) -> int:
    """For a stretch with no space: the start of a word, or else of a character with its accents."""
    starts = tokens[:, START]
    words = starts[(tokens[:, FIRST] == 1) & (starts > after) & (starts <= limit)]
    end = int(words.max()) if len(words) else limit
    for at in range(end, max(after, end - 16), -1):
        if not unicodedata.category(text[at]).startswith("M") and "\u200d" not in text[at - 1 : at + 1]:
            return at
    return end


def _overlapping(text: str, tokens: Tokens, start: int, end: int, overlap: int) -> int | None:
    """Where the chunk after this one starts, if before its end: at a word, where the overlap has one."""
    if not overlap:
        return None
    tail = tokens[(tokens[:, START] > start) & (tokens[:, START] < end)][-overlap:]
    words = tail[tail[:, FIRST] == 1, START].tolist()
    spaced = (at for at in words if text[at].isspace() or text[at - 1].isspace())
    at = next(spaced, None) if words and text[words[0]].isascii() else None
    return _next_ink(text, at or (words or tail[:, START].tolist() or [end])[0])
