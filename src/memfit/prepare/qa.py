"""`--task qa`: a row for each window of a context, with the tokens where the answer starts and ends."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import ClassVar

import numpy as np

from memfit.errors import InputError
from memfit.prepare.chunks import Chunk, Part, size_of
from memfit.prepare.frames import Windows, row_edges
from memfit.prepare.output import Choices, Lists
from memfit.prepare.recipe import Made, Recipe
from memfit.prepare.tokenizing import SEGMENT_CHARACTERS, BulkTokenizer
from memfit.tables.answers import wanted_with_answers
from memfit.tables.rows import Answer, InputColumn, Row
from memfit.tokenize.runs import Ints, Runs

_KINDS = ("none", "span", "passage", "yes", "no")
_UNLABELLED = Answer("none")


class QaRecipe(Recipe):
    name = "qa"
    flags = ("question_column", "context_column", "stride")
    texts = 2
    counts = ("mismatched", "unlabelled")
    more_columns: ClassVar = {
        "example_id": "int64",
        "offset_mapping": "list<pair>",
        **dict.fromkeys(("context_start", "context_end", "start_positions", "end_positions"), "int32"),
        "answer_type": "string",
    }
    needs_offsets = has_repeats = True
    token_bytes = 112

    @property
    def wanted(self) -> tuple[tuple[InputColumn, ...], ...]:
        return wanted_with_answers(self._column("question"), self._column("context"))

    def load(self, tokenizer: BulkTokenizer) -> None:
        super().load(tokenizer)
        self._stride = self._overlap(self.max_length // 4, spare=2)
        self._windows = Windows(self._stride)
        ids, _ = self._template.layouts[1]
        self._ends_with_cls = ids[0] != ids[-1] == self.special_id("cls_token")  # as XLNet's rows do
        self._open_tokens = 0  # how many the context that goes on in the next chunk has had so far

    def _most_rows(self, tokens: int) -> tuple[int, int]:
        stride = self.max_length // 4 if self.options.stride is None else self.options.stride
        return self._most_windows(tokens, (self.max_length - stride) // 2)  # each repeats the question

    def parts(self, row: Row) -> Iterable[Part]:
        """Each has the question, and a stretch of the context. The note has its place, and the answer."""
        question, answer = row.fields["question"] or "", row.fields.get("answer") or _UNLABELLED
        if len(question) > SEGMENT_CHARACTERS // 4:
            question = self.tokenizer.leading(question, self.max_length)
        for piece, begin in self.tokenizer.segments(row.fields["context"] or ""):
            yield (question, piece), size_of(question) + size_of(piece), (begin, answer)

    def make(self, chunk: Chunk, tokens: Runs) -> Iterator[Made]:
        edges = row_edges(np.array(chunk.numbers))
        numbers, questions = np.array(chunk.numbers)[edges[:-1]], tokens.select(2 * edges[:-1])
        contexts = tokens.select(np.arange(1, len(tokens), 2))
        if len(contexts) > len(numbers) or chunk.serial:
            contexts.shift(np.array([begin for begin, _ in chunk.notes]))
        contexts = contexts.merged(edges)
        asked = self._question_lengths(questions.lengths, contexts.lengths, chunk.is_open)
        contexts = self._windows.continued(contexts)
        answers: list[Answer] = [chunk.notes[at][1] for at in edges[:-1].tolist()]
        for answer in answers[: len(answers) - chunk.is_open]:
            self.tally["mismatched"] += answer.mismatched
            self.tally["unlabelled"] += answer is _UNLABELLED
            if answer.kind in ("span", "passage"):
                self.tally["placed" if answer.start >= 0 else "unplaced"] += 1
        kinds = np.array([_KINDS.index(answer.kind) for answer in answers])
        gold = np.array([(a.start, a.end) if a.kind in ("span", "passage") else (-1, -1) for a in answers])
        firsts, lasts = _answer_tokens(contexts, gold)

        both, costs = Runs.join([contexts, questions]), asked + self._row_costs(chunk, numbers)
        question_starts = both.bounds[len(contexts) : -1]
        for owners, (starts, lengths) in self._windows.cut(
            contexts, self._room - asked, chunk.is_open, costs
        ):
            framed = self._frame(both, (question_starts[owners], asked[owners]), (starts, lengths))
            assert both.spans is not None and framed.runs.spans is not None
            inside = (gold[owners, 0] >= 0) & (lengths > 0)
            at, ends = np.flatnonzero(inside), starts + lengths - 1
            inside[at] = both.spans[starts[at], 0] <= gold[owners[at], 0]
            inside[at] &= both.spans[ends[at], 1] >= gold[owners[at], 1]
            context_start = framed.text_starts[1]
            cls = framed.runs.lengths - 1 if self._ends_with_cls else 0
            first, last = (
                np.where(inside, np.clip(found[owners], starts, ends) - starts + context_start, cls)
                for found in (firsts, lasts)
            )
            more = {
                "example_id": numbers[owners],
                "offset_mapping": Lists(framed.runs.spans, framed.runs.bounds),
                "context_start": context_start,
                "context_end": context_start + lengths,
                "start_positions": first,
                "end_positions": last,
            }
            yield framed.columns() | more | {"answer_type": Choices(_KINDS, kinds[owners])}, numbers[owners]

    def finish(self, output: Path) -> None:
        unplaced, answers = self.tally["unplaced"], self.tally["placed"] + self.tally["unplaced"]
        if 2 * unplaced > answers:
            raise InputError(
                f"{unplaced:,} of {answers:,} answers are nowhere in their contexts, and would be trained as "
                "unanswerable: copy each answer from its context exactly, or check --context-column"
            )

    def _question_lengths(self, questions: Ints, contexts: Ints, is_open: bool) -> Ints:
        """A question that would keep the windows from moving on is cut to half of what the overlap leaves."""
        contexts[0] += self._open_tokens
        self._open_tokens = int(contexts[-1]) if is_open else 0
        too_long = (questions + contexts > self._room) & (self._room - questions <= self._stride)
        self.tally["truncated"] += int(too_long[: len(too_long) - is_open].sum())
        return np.where(too_long, (self._room - self._stride) // 2, questions)


def _answer_tokens(contexts: Runs, gold: Ints) -> tuple[Ints, Ints]:
    """The last token that starts at or before each answer, and the first that ends at or after its end."""
    assert contexts.spans is not None
    apart = np.arange(len(contexts)) << 32  # makes the spans rise through the whole array
    origins = np.repeat(apart, contexts.lengths)
    firsts = np.searchsorted(origins + contexts.spans[:, 0], apart + gold[:, 0], "right") - 1
    return firsts, np.searchsorted(origins + contexts.spans[:, 1], apart + gold[:, 1])
