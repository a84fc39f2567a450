"""The span of each context that best answers its question."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from memfit.errors import MemfitError
from memfit.models.model import Model
from memfit.models.weights import Floats
from memfit.predict.options import TaskOptions
from memfit.predict.tasks.task import Reading, Task, softmax, trim_span
from memfit.predict.traits import HubDialect
from memfit.runtime.kernels import inner_row_bytes
from memfit.runtime.tiles import Tile
from memfit.tables.rows import ResultColumn
from memfit.tokenize.tokenizer import END, ID, START, Tokens, TokenSequence
from memfit.tokenize.windows import windows

MAX_ANSWER_TOKENS = 30

_CARD = "README.md"
_CARD_BYTES = 1 << 18
_CARD_DATASETS = re.compile(r"\A\s*---\s*\n(?:(?!---).*\n)*?datasets *:(.*(?:\n(?!---)[ \t-].*)*)")
_SQUAD_2 = re.compile(r"squad[ _-]?v?2", re.IGNORECASE)


class Qa(Task):
    name = "qa"
    head = "qa"
    flags = ("question_column", "context_column")
    parameters = ("stride", "allow_no_answer")
    hub = HubDialect(
        {"doc_stride": "stride", "max_seq_len": "max_length", "handle_impossible_answer": "allow_no_answer"},
        keys={"text": "answer"},
        choices={"top_k": (1,)},
        reads_null=False,
    )
    sequence_bytes = 1024
    token_bytes = 32  # a row of the token table, two logits, and the question's ids

    def __init__(self, model: Model, options: TaskOptions) -> None:
        super().__init__(model, options)
        self.overlap = self._overlap()
        self.dense_specs = model.spec.head_layers(self.name, 2)
        self.wanted = ((self._wanted("question"), self._wanted("context")),)
        fields = (("text", str), ("start", int), ("end", int), ("score", float))
        self.column = ResultColumn("answer", "record", fields=fields)
        self._abstains_unasked = options.allow_no_answer is None and _saw_unanswerable(model)
        if self._abstains_unasked:
            model.rules.add("may give no answer")

    @property
    def may_abstain(self) -> bool:
        asked = self.options.allow_no_answer
        return self._abstains_unasked if asked is None else asked

    def reducing_bytes(self, tile_tokens: int) -> int:
        return tile_tokens * (8 + inner_row_bytes(self.dense_specs))

    def begin(self, fields: Mapping[str, Any], max_items: int) -> Reading:
        return _Search(self, fields["question"], fields["context"])

    def reduce(self, tile: Tile, states: Floats) -> Sequence[Any]:
        return [logits for group in tile.views(self._logits(states)) for logits in group.swapaxes(0, 1)]


def _saw_unanswerable(model: Model) -> bool:
    """Whether the model's files say that it was trained on questions with no answer."""
    config = model.config
    for key in ("allow_no_answer", "version_2_with_negative"):
        if (stated := config.optional(key, bool)) is not None:
            return stated
    for_pipeline = config.section("task_specific_params").section("question-answering")
    if for_pipeline.get("handle_impossible_answer", False):
        return True
    if _SQUAD_2.search(str(config.values.get("finetuning_task"))):
        return True
    # The best-known checkpoints, deepset's, say so only in the metadata at the top of their cards.
    try:
        path = model.folder.find(_CARD)
    except MemfitError as error:
        raise type(error)(
            f"{error}. Only the model's default for `memfit predict --allow-no-answer` depends on that "
            "file, so giving that flag or its --no- form also works"
        ) from None
    if path is None:
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as card:
        datasets = _CARD_DATASETS.match(card.read(_CARD_BYTES))
    return bool(datasets and _SQUAD_2.search(datasets[1]))


class _Search:
    """Keeps the best span of the windows seen so far."""

    def __init__(self, task: Qa, question: str, context: str) -> None:
        self._task, self._question, self._context = task, question, context
        self._best = (0.0, 0, 0)  # score, start, end
        self._empty_score = math.inf  # the lowest of any window: only one of them need hold the answer
        self.truncated = False

    def sequences(self) -> Iterator[tuple[TokenSequence, Any]]:
        tokenizer, overlap = self._task.tokenizer, self._task.overlap
        room = self._task.max_length - tokenizer.template.pair_specials
        # A question may take half of what the overlap leaves, so that the windows always move on.
        longest = (room - overlap) // 2
        question = tokenizer.leading_ids(self._question, longest + 1)
        self.truncated, question = len(question) > longest, tokenizer.cut(question, longest)
        context_at = tokenizer.template.before_second + len(question)
        for window in windows(tokenizer.pieces(self._context), room - len(question), overlap):
            yield tokenizer.template.pair(question, window.tokens[:, ID]), (window.tokens, context_at)

    def absorb(self, note: tuple[Tokens, int], output: Floats) -> None:
        tokens, context_at = note
        # The first token stands for "no answer here". It takes its share of the probability, so a window
        # without the answer scores low.
        logits = np.concatenate((output[:1], output[context_at : context_at + len(tokens)]))
        shares = softmax(logits.T.astype(np.float64))
        self._empty_score = min(self._empty_score, float(shares[:, 0].prod()))
        starts, ends = shares[:, 1:]
        reachable = sliding_window_view(np.pad(ends, (0, MAX_ANSWER_TOKENS - 1)), MAX_ANSWER_TOKENS)
        scores = starts * reachable.max(axis=1)
        first = int(scores.argmax())
        if scores[first] > self._best[0]:
            last = first + int(reachable[first].argmax())
            self._best = float(scores[first]), int(tokens[first, START]), int(tokens[last, END])

    def result(self) -> dict[str, Any] | None:
        score, start, end = self._best
        if self._task.may_abstain and score <= self._empty_score:
            if not self._task.raw:
                return None
            score, start, end = min(self._empty_score, 1.0), 0, 0
        start, end = trim_span(self._context, start, end)
        return {"text": self._context[start:end], "start": start, "end": end, "score": score}
