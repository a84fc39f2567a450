"""The tokens that are likeliest to stand at a text's mask."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from memfit.errors import InputError, spelled
from memfit.models.families.masked_lm import describe_masked_lm
from memfit.models.families.spec import EncoderSpec
from memfit.models.model import Model
from memfit.models.weights import Floats, Weights
from memfit.predict.options import TaskOptions
from memfit.predict.tasks import vocabulary_head
from memfit.predict.tasks.task import Reading, Task
from memfit.predict.tasks.vocabulary_head import Leaders, VocabularyHead
from memfit.predict.traits import HubDialect, ResultTraits
from memfit.runtime.tiles import Tile
from memfit.tables.rows import ResultColumn
from memfit.tokenize.tokenizer import TokenSequence
from memfit.tokenize.windows import truncate_around

_USUAL_TOP_K = 5
MOST_VARIED_TOP_K = 100  # every plan has room for this many, whatever it was made for
_FILL_BYTES = 420  # a record and its text, and the pair that it is made from
_TEXT_BYTES = 80  # a token's text: the longest of any usual vocabulary


class FillMask(Task):
    """The encoder gives states, and the head runs here; `transformers` gives the logits at the mask."""

    name = "fill-mask"
    head = "fill-mask"
    parameters = ("top_k",)
    hub = HubDialect(keys={"text": "token_str"})

    def __init__(self, model: Model, options: TaskOptions) -> None:
        super().__init__(model, options)
        self.wanted = ((self._wanted("text"),),)
        self.column = ResultColumn("fills", "records", fields=(("text", str), ("score", float)))
        self._spec = None
        if isinstance(model.spec, EncoderSpec):
            self._spec = describe_masked_lm(model.config, model.spec.hidden)
            self.vector_bytes = self.token_bytes = 4 * model.spec.hidden
        self.first_token_only = self._spec is None
        self.most_top_k = max(options.top_k or 0, MOST_VARIED_TOP_K)
        self._local = threading.local()
        if mask := self.tokenizer_files.special("mask_token"):  # a server asks before anything is loaded
            self.example_text = mask.content
        self._take_options()

    def _take_options(self) -> None:
        if (top_k := self._count(_USUAL_TOP_K, "token")) > self.most_top_k:
            raise InputError(
                f"{spelled('top_k')} {top_k} is more than the memory plan allows: give at most "
                f"{self.most_top_k}"
            )
        self.top_k = min(top_k, self.model.spec.vocabulary)
        self.sequence_bytes = 512 + _FILL_BYTES * self.top_k

    def result_traits(self) -> ResultTraits:
        return ResultTraits(text_bytes=_TEXT_BYTES, records=self.top_k, most_records=self.most_top_k)

    @property
    def head_bytes(self) -> int:
        return vocabulary_head.held_bytes(self._spec, self.model.spec.vocabulary) if self._spec else 0

    def reducing_bytes(self, tile_tokens: int) -> int:
        shape = self.model.spec
        top_k = min(self.most_top_k, shape.vocabulary)
        width = max(shape.hidden, self._spec.dense.outputs if self._spec else 0)
        search = vocabulary_head.working_bytes(width, top_k) if self._spec else 28 * shape.vocabulary
        return search + 2 * _FILL_BYTES * MOST_VARIED_TOP_K

    def load_tokenizer(self) -> None:
        super().load_tokenizer()
        mask = self.tokenizer_files.special("mask_token")
        number = mask and self.tokenizer.library.token_to_id(mask.content)
        if number is None:
            raise InputError(f"{self.model.name} has no mask token: name it in tokenizer_config.json")
        self._mask_id: int = number
        self.example_text = mask.content

    def load_head(self, weights: Weights) -> None:
        self._head = self._spec and VocabularyHead(self._spec, weights, self.model.spec.vocabulary)

    def objection(self, fields: Mapping[str, Any]) -> str | None:
        mask = self.example_text
        masks = fields["text"].count(mask)
        if masks > 1:
            return f"the text holds {mask} {masks} times, and one is filled at a time: make a row for each"
        if not masks:
            return (
                f"the text has no {mask} to fill: put one in, or for vectors load the model with "
                f"{spelled('task')} embed"
            )
        return None

    def begin(self, fields: Mapping[str, Any], max_items: int) -> Reading:
        text, found = fields["text"], None
        if not (objection := self.objection(fields)):
            found = truncate_around(self.tokenizer, text, self.max_length, self._mask_id)
        if found is None:
            objection = (
                objection or f"its {self.example_text} is read as part of a word: put spaces around it"
            )
            return _Refused(f"{text[:60]!r}: {objection}")
        return _Filling(self, *found)

    def reduce(self, tile: Tile, states: Floats) -> Sequence[Any]:
        if self._head:
            return [rows.copy() for group in tile.views(states) for rows in group.swapaxes(0, 1)]
        found = []
        for logits in states:
            leaders = Leaders(1, self.top_k)
            leaders.add(logits[None])
            found += leaders.best(self.raw)
        return found

    def take(self, filling: "_Filling", output: Any) -> None:
        if self._head:
            self._local.__dict__.setdefault("waiting", []).append((filling, output[filling.focus].copy()))
        else:
            filling.best = output

    def fills(self, filling: "_Filling") -> list[dict[str, Any]]:
        # A wave's outputs are all taken before its first result is asked for, so they share their passes.
        if self._head and (waiting := self._local.__dict__.pop("waiting", None)):
            found = self._head.best([state for _, state in waiting], self.top_k, self.raw)
            for (other, _), best in zip(waiting, found, strict=True):
                other.best = best
        return [{"text": self.tokenizer.spell(token), "score": score} for token, score in filling.best]


class _Filling:
    __slots__ = ("_sequence", "_task", "best", "focus", "truncated")
    best: list[tuple[int, float]]

    def __init__(self, task: FillMask, sequence: TokenSequence, truncated: bool) -> None:
        self._task, self._sequence, self.truncated, self.focus = task, sequence, truncated, sequence.focus

    def sequences(self) -> Iterator[tuple[TokenSequence, Any]]:
        yield self._sequence, None

    def absorb(self, note: Any, output: Any) -> None:
        self._task.take(self, output)

    def result(self) -> list[dict[str, Any]]:
        return self._task.fills(self)


class _Refused:
    """Its error comes in its turn, so that a dry run can pass over it."""

    truncated = False

    def __init__(self, message: str) -> None:
        self._message = message

    def sequences(self) -> Iterator[tuple[TokenSequence, Any]]:
        return iter(())

    def absorb(self, note: Any, output: Any) -> None:
        raise AssertionError("it has no sequence")

    def result(self) -> Any:
        raise InputError(self._message)
