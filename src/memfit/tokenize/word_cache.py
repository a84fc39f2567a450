"""Tokenizing each distinct word once. A "word" is what lies between two safe cuts.

`tokenizers` stays the authority: it is given the words that are new, and the cache only repeats its answers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from tokenizers import AddedToken, Tokenizer

from memfit.tokenize.cuts import CutRule
from memfit.tokenize.runs import Ints, Runs, bounds_of, ranges
from memfit.tokenize.word_table import ENTRY_BYTES, LONGEST_WORD_BYTES, WordTable

# No text holds a NUL. As an added token it keeps many words apart in one call, which takes half the
# time of a call for each.
_GAP = "\0"
_TOKENS_A_WORD = 4
_STARTS, _ENDS = 1, 2


def cache_bytes(capacity: int, offsets: bool) -> int:
    return capacity * (ENTRY_BYTES + 8 + _TOKENS_A_WORD * (12 if offsets else 4))


@dataclass(frozen=True)
class Split:
    """Some texts, cut into words."""

    data: bytes  # the texts as UTF-8, with a gap before and after each
    starts: Ints
    lengths: Ints
    gaps: Ints  # where each of those is

    def texts_with_a_word_over(self, size_bytes: int) -> Ints:
        return np.unique(np.searchsorted(self.gaps, self.starts[self.lengths > size_bytes]) - 1)


@dataclass(frozen=True)
class Question:
    """New words for `tokenizers`, with a gap before each."""

    tokenizer: Any
    words: str
    numbers: Ints


@dataclass(frozen=True)
class Lookup:
    """Texts whose tokens can be gathered once the answers to `questions` have been learned."""

    numbers: Ints  # of their words
    bounds: Ints  # of the texts, among the words
    characters: Ints | None  # where each word begins in its text
    questions: list[Question]


class WordCache:
    """A lookup also needs the answers to the questions of those before it."""

    def __init__(self, tokenizer: Any, rule: CutRule, capacity: int, offsets: bool) -> None:
        self._tokenizer = tokenizer
        self._model_alone = Tokenizer(tokenizer.model) if rule.respell else tokenizer
        for each in (self._tokenizer, self._model_alone):
            each.add_tokens([AddedToken(_GAP, normalized=False)])
        self._rule, self._table = rule, WordTable(capacity)
        cuts, is_ink = rule.cuts.copy(), np.ones(256, bool)
        cuts[0, :] = cuts[:, 0] = True
        is_ink[[0, *rule.dropped]] = False
        # By two bytes, read as one little-endian number: whether a word starts or ends between them.
        self._marks = (_STARTS * (cuts & is_ink[:, None]) + _ENDS * (cuts & is_ink)).astype(np.uint8).ravel()
        self._firsts, self._counts = np.zeros(capacity + 1, np.int32), np.zeros(capacity + 1, np.int32)
        self._room = capacity * _TOKENS_A_WORD
        self._ids = np.zeros(self._room, np.int32)
        self._spans = np.zeros((self._room, 2), np.int32) if offsets else None
        self._tokens = 0  # that have been learned

    def clear(self) -> None:
        """Forget every word. No lookup from before can be gathered."""
        self._table.clear()
        self._tokens = 0

    def split(self, texts: Sequence[str]) -> Split:
        data = _GAP.join(["", *texts, _GAP * LONGEST_WORD_BYTES]).encode()
        pairs: Ints = np.ndarray(len(data) - 1, "<u2", data, strides=(1,))
        marks = self._marks.take(pairs)
        if self._rule.has_hexagram_trap and b"\xe4\xb7" in data:
            before = np.flatnonzero(pairs == 0xB7E4) - 1
            marks[before] = self._marks.take(pairs[before] & 0xFF | 0xC300)  # as before a letter
        starts = np.flatnonzero((marks & _STARTS).view(bool))
        lengths = np.flatnonzero(marks >= _ENDS) - starts
        starts += 1
        gaps = np.flatnonzero(np.frombuffer(data, np.uint8) == 0)[: len(texts) + 1]
        return Split(data, starts, lengths, gaps)

    def look_up(self, split: Split, question_bytes: int) -> Lookup | None:
        """None if the cache is too full."""
        if self._tokens >= self._room:
            return None
        if (found := self._table.number(split.data, split.starts, split.lengths)) is None:
            return None
        numbers, new = found
        data = np.frombuffer(split.data, np.uint8)
        questions = self._ask(data, split.starts[new], split.lengths[new], numbers[new], question_bytes)
        bounds, characters = np.searchsorted(split.starts, split.gaps), None
        if self._spans is not None:
            characters, origins = split.starts, split.gaps[:-1] + 1
            if not split.data.isascii():
                begun = bounds_of(data.view(np.int8) >= -64)  # all but UTF-8's continuation bytes
                characters, origins = begun[characters], begun[origins]
            characters = characters - np.repeat(origins, np.diff(bounds))
        return Lookup(numbers, bounds, characters, questions)

    def _ask(self, data: Ints, starts: Ints, lengths: Ints, numbers: Ints, size_bytes: int) -> list[Question]:
        places, edges = ranges(starts - 1, lengths + 1)
        spelled, questions = data.take(places), []
        spelled[edges[:-1]] = 0
        is_plain = np.zeros(len(starts), bool)
        if self._rule.respell and len(starts):
            is_sign = ((spelled | 32) - ord("a")) >= 26  # a small letter's place in the alphabet, or over 25
            spaced = spelled[edges[:-1] + 1] == ord(" ")
            is_plain = np.add.reduceat(is_sign, edges[:-1], dtype=np.int32) == 1 + spaced
        for tokenizer, respell, chosen in (
            (self._model_alone, self._rule.respell or str, is_plain),
            (self._tokenizer, str, ~is_plain),
        ):
            if chosen.any():
                text, theirs = spelled[np.repeat(chosen, lengths + 1)].tobytes(), numbers[chosen]
                bounds = bounds_of(lengths[chosen] + 1)
                breaks = np.searchsorted(bounds, [*range(0, len(text), size_bytes), len(text)]).tolist()
                questions += [
                    Question(
                        tokenizer, respell(text[bounds[first] : bounds[end]].decode()), theirs[first:end]
                    )
                    for first, end in pairwise(breaks)
                    if first < end
                ]
        return questions

    def learn(self, question: Question, answer: Runs) -> None:
        is_token, words = answer.ids != answer.ids[0], question.numbers
        gaps = np.flatnonzero(~is_token)
        counts = np.diff(gaps, append=len(is_token)) - 1
        tokens = slice(self._tokens, self._tokens + len(is_token) - len(gaps))
        if tokens.stop > len(self._ids):  # by no more than the lookups under way hold
            self._ids.resize(tokens.stop, refcheck=False)
            if self._spans is not None:
                self._spans.resize((tokens.stop, 2), refcheck=False)
        self._firsts[words], self._counts[words] = self._tokens + gaps - np.arange(len(gaps)), counts
        self._ids[tokens] = answer.ids[is_token]
        if self._spans is not None and answer.spans is not None:
            self._spans[tokens] = answer.spans[is_token] - np.repeat(answer.spans[gaps, 1], counts)[:, None]
        self._tokens = tokens.stop

    def gather(self, lookup: Lookup) -> Runs:
        """A run for each text."""
        known = Runs(self._ids, self._firsts, self._spans)
        words = known.take(self._firsts.take(lookup.numbers), self._counts.take(lookup.numbers))
        if lookup.characters is not None:
            words.shift(lookup.characters)
        return words.merged(lookup.bounds)
