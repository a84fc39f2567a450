"""Fitting tokens to the model's length: by truncation, or by overlapping windows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from memfit.tokenize.tokenizer import ID, TextTokenizer, Tokens, TokenSequence


def truncate_text(
    tokenizer: TextTokenizer, text: str, max_length: int, prompt: str = ""
) -> tuple[TokenSequence, bool]:
    """The model's input for a text, and whether some of the text was cut."""
    room = max_length - tokenizer.template.single_specials
    ids = tokenizer.leading_ids(text, room + 1, prompt)
    return tokenizer.template.single(tokenizer.cut(ids, room)), len(ids) > room


def truncate_around(
    tokenizer: TextTokenizer, text: str, max_length: int, token: int
) -> tuple[TokenSequence, bool] | None:
    """As `truncate_text`, with its focus on `token`; None if the text does not have it.

    Where that would cut the token off, the tokens on both sides of it are kept instead.
    """
    sequence, truncated = truncate_text(tokenizer, text, max_length)
    if truncated and token not in sequence.ids:
        room, ids = max_length - tokenizer.template.single_specials, list[int]()
        for piece in tokenizer.pieces(text):
            ids = (ids if token in ids else ids[-room:]) + piece[:, ID].tolist()
            if token in ids[:-room]:
                break
        if token in ids:
            start = max(0, min(ids.index(token) - room // 2, len(ids) - room))
            sequence = tokenizer.template.single(ids[start : start + room])
    places = np.flatnonzero(sequence.ids == token)
    return (replace(sequence, focus=int(places[0])), truncated) if len(places) else None


def truncate_pair(
    tokenizer: TextTokenizer, first: str, second: str, max_length: int
) -> tuple[TokenSequence, bool]:
    """As `transformers`' longest_first: the longer text gives way, down to half of the room."""
    room = max_length - tokenizer.template.pair_specials
    one, two = (tokenizer.leading_ids(text, room + 1) for text in (first, second))
    if len(one) + len(two) <= room:
        return tokenizer.template.pair(one, two), False
    first_is_longer = len(one) > len(two)
    if room % 2 and len(one) == len(two) > room:  # only the whole texts tell which gets the odd token
        first_is_longer = tokenizer.count(first) > tokenizer.count(second)
    shorter = min(len(one), len(two), room // 2)
    kept = room - shorter if first_is_longer else shorter
    return tokenizer.template.pair(tokenizer.cut(one, kept), tokenizer.cut(two, room - kept)), True


@dataclass(frozen=True, slots=True)
class Window:
    tokens: Tokens
    central: slice  # the tokens that are nearer to this window's middle than to any other's


def windows(pieces: Iterable[Tokens], size: int, overlap: int) -> Iterator[Window]:
    """Windows of `size` tokens that overlap as `transformers`' do. Each token is central in one."""
    step = size - overlap
    left_to_earlier = (overlap + 1) // 2
    pending, own_from = np.empty((0, 4), np.int32), 0
    for piece in pieces:
        pending = np.concatenate((pending, piece))
        while len(pending) > size:
            yield Window(pending[:size].copy(), slice(own_from, step + left_to_earlier))
            pending, own_from = pending[step:], left_to_earlier
    if len(pending):
        yield Window(pending.copy(), slice(own_from, len(pending)))
