"""`--task pretrain`: BERT's pairs of sentences, half of them true neighbours, with 15% of tokens masked.

In half of the pairs the second sentence follows the first. In the rest it has about the same length, and
comes from another document nearby. 15% of the tokens are chosen; 80% of those become the mask token, and 10%
a random token.
"""

import random
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from memfit.errors import InputError
from memfit.prepare.chunks import Chunk, Part, size_of
from memfit.prepare.frames import Framed, groups
from memfit.prepare.output import Lists
from memfit.prepare.recipe import Made, Recipe
from memfit.prepare.tokenizing import BulkTokenizer, Piece
from memfit.tables.rows import Row
from memfit.tokenize.runs import Ints, Runs, bounds_of, ranges

# Each begins with one set of characters, which `re` scans for several times as fast as for alternatives.
_SENTENCE_END = re.compile(r"""[.!?؟।。！？](?:(?<=[。！？])|["'”’)]?(?= \S))""")
_LINE_BREAK = re.compile(r"[\r\n](?<=\S[\r\n])(?:(?<=\n)|\n)")  # after a line's last word
_MASKED_SHARE = 0.15
_IS_NEXT, _IS_RANDOM = 0, 1

_Pair = tuple[int, int, int, int, int]  # the start and length of A, those of B, and the label


class PretrainRecipe(Recipe):
    name = "pretrain"
    texts = 2
    more_columns: ClassVar = {"labels": "list<int32>", "next_sentence_label": "int8"}
    mixes_rows = True
    token_bytes = 64

    def load(self, tokenizer: BulkTokenizer) -> None:
        super().load(tokenizer)
        if (mask_id := self.special_id("mask_token")) is None:
            raise InputError(f"{self.folder.name} has no mask token: for a causal model, use --task pack")
        library = tokenizer.plain.library
        self._mask_id = mask_id
        self._ordinary_ids = np.setdiff1d(
            np.arange(library.get_vocab_size(with_added_tokens=False), dtype=np.int32),
            [number for number, token in library.get_added_tokens_decoder().items() if token.special],
        )

    def _most_rows(self, tokens: int) -> tuple[int, int]:
        return super()._most_rows(2 * tokens)  # a sentence may be used again, as another pair's B

    def parts(self, row: Row) -> Iterable[Part]:
        """The note is how many sentences the part has, and its place if it is a line of plain text."""
        is_line = row.file in self.plain_text_files
        for piece, _ in self.tokenizer.segments(row.fields["text"] or ""):
            sentences = _sentences(piece) if isinstance(piece, str) else [piece]
            size_bytes = size_of(piece) + 8 * len(sentences)
            yield sentences, size_bytes, (len(sentences), (row.file, row.line) if is_line else None)

    def make(self, chunk: Chunk, tokens: Runs) -> Iterator[Made]:
        part_bounds = tokens.bounds[bounds_of(np.array([count for count, _ in chunk.notes]))]
        self.tally["empty"] += chunk.pieces.count("")
        begins = [True]
        for (number, (_, place)), (following, (_, after)) in pairwise(
            zip(chunk.numbers, chunk.notes, strict=True)
        ):
            begins.append(number != following and not (place and after == (place[0], place[1] + 1)))
        documents = _distinct(part_bounds[[*begins, True]])
        key = [self.options.seed or 0, chunk.numbers[0], chunk.serial]
        pairing = _Pairing(_distinct(tokens.bounds), documents, self._room, random.Random(str(key)))
        pairs, rng = np.array(list(pairing.pairs()), np.intp).reshape(-1, 5), np.random.default_rng(key)
        for group in groups(pairs[:, 1] + pairs[:, 3] + 16):
            first, first_length, second, second_length, label = pairs[group].T
            framed = self._frame(tokens, (first, first_length), (second, second_length))
            labels = Lists(self._mask(framed, first_length, second_length, rng), framed.runs.bounds)
            yield framed.columns() | {"labels": labels, "next_sentence_label": label}, np.empty(0)

    def _mask(self, framed: Framed, first_lengths: Ints, second_lengths: Ints, rng: Any) -> Ints:
        """Changes the ids, and gives the labels. Every row has at least one."""
        ids, row_starts = framed.runs.ids, framed.runs.bounds[:-1]
        starts = (np.column_stack(framed.text_starts) + row_starts[:, None]).ravel()
        places, bounds = ranges(starts, np.column_stack((first_lengths, second_lengths)).ravel())
        chosen, firsts = rng.random(len(places), np.float32) < _MASKED_SHARE, bounds[:-1:2]
        bare = np.flatnonzero(~np.logical_or.reduceat(chosen, firsts))
        chosen[firsts[bare] + rng.integers((first_lengths + second_lengths)[bare])] = True
        places, labels = places[chosen], np.full(len(ids), -100, np.int32)
        labels[places] = ids[places]
        fate = rng.random(len(places))
        ids[places[fate < 0.8]] = self._mask_id
        swapped = places[fate >= 0.9]
        ids[swapped] = rng.choice(self._ordinary_ids, len(swapped))
        return labels


def _sentences(text: str) -> list[Piece]:
    ends = [match.end() for match in _SENTENCE_END.finditer(text)]
    if "\n" in text:
        ends = sorted({*ends, *(match.start() for match in _LINE_BREAK.finditer(text))})
    return [text[start:end] for start, end in pairwise((0, *ends, len(text))) if start < end] or [text]


def _distinct(rising: Ints) -> list[int]:
    return list(dict.fromkeys(rising.tolist()))


class _Pairing:
    """Every token of a document is in an A, or in the B that truly follows one."""

    def __init__(self, sentences: list[int], documents: list[int], room: int, rng: random.Random) -> None:
        """Both lists hold where each begins among the tokens, and where the last one ends."""
        self._sentences, self._documents, self._room, self._random = sentences, documents, room, rng.random

    def pairs(self) -> Iterator[_Pair]:
        for begin, end in pairwise(self._documents):
            at = begin
            while at < end:
                is_next = self._random() < 0.5
                start, middle, stop = self._spans(begin, at, end, is_next)
                other = None
                if not is_next or middle == stop:
                    other = self._elsewhere(begin, end, start, middle, stop)
                if other:
                    yield start, middle - start, *other, _IS_RANDOM
                elif middle < stop:
                    yield start, middle - start, middle, stop - middle, _IS_NEXT
                at = middle if other else stop

    def _spans(self, begin: int, at: int, end: int, is_next: bool) -> tuple[int, int, int]:
        """Where A starts, where it ends, and where its true B ends."""
        sentences, room = self._sentences, self._room
        first, stop = bisect_right(sentences, at), min(at + room, end)
        last = bisect_right(sentences, stop) - 1
        if last > first:
            return at, sentences[first + self._below(last - first)], sentences[last]
        if sentences[first] < stop:  # one sentence, and the start of a long one
            return at, sentences[first], stop
        if stop == end and at > begin and end - at < room:  # the last sentence
            if not is_next:
                return at, end, end
            return max(sentences[bisect_left(sentences, at) - 1], end - room), at, end
        return at, at + 1 + self._below(stop - at - 1), stop

    def _elsewhere(self, begin: int, end: int, start: int, middle: int, stop: int) -> tuple[int, int] | None:
        """A false B that looks like the true one: from another document, or else from far off in this."""
        total, sentences = self._documents[-1], self._sentences
        if end - begin == total:
            begin, end = start, stop
        if end - begin == total:
            return None
        at = self._below(total - (end - begin))
        at += (end - begin) * (at >= begin)
        if sentences[bisect_left(sentences, middle)] == middle:
            at = max(sentences[bisect_right(sentences, at) - 1], end if at >= end else 0)
        wanted = min(stop - middle or middle - start, self._room - (middle - start))
        limit = min(self._documents[bisect_right(self._documents, at)], begin if at < begin else total)
        until = min(at + wanted, limit)
        longer = sentences[bisect_left(sentences, until)]
        if longer <= min(limit, at + self._room - (middle - start)):
            return at, longer - at
        shorter = sentences[bisect_right(sentences, until) - 1]
        return at, (shorter if shorter > at else until) - at

    def _below(self, count: int) -> int:
        return int(self._random() * count)  # `random()` alone is the same in every version of Python
