"""What every task is: rows to tokens, the model's states to outputs, and outputs to a result."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Protocol

import numpy as np

from memfit.errors import InputError, spelled
from memfit.models.families.spec import DenseSpec
from memfit.models.model import Model
from memfit.models.settings import Settings
from memfit.models.weights import Floats, Weights
from memfit.predict.options import TaskOptions
from memfit.predict.traits import HubDialect, ResultTraits
from memfit.runtime.kernels import Dense, dense_bytes
from memfit.runtime.tiles import Tile
from memfit.tables.fields import bad_row
from memfit.tables.rows import BadRow, InputColumn, ResultColumn, Row
from memfit.tokenize.tokenizer import TextTokenizer, TokenSequence
from memfit.tokenize.tokenizer_cost import TokenizerCost
from memfit.tokenize.tokenizer_files import TokenizerFiles

# Room for the special tokens of a pair, and for a few tokens of each text.
_SHORTEST_LENGTH = 8


class Reading(Protocol):
    """One row's passage through the model."""

    @property
    def truncated(self) -> bool: ...

    def sequences(self) -> Iterator[tuple[TokenSequence, Any]]:
        """The model's inputs, made as they are asked for, each with a note for `absorb`."""

    def absorb(self, note: Any, output: Any) -> None:
        """Take the head's output for a sequence. They come in order."""

    def result(self) -> Any: ...


class ResultTooLarge(Exception):
    """A row's result has more items than the plan reserved."""


@dataclass(slots=True)
class WholeText:
    """The reading of a row that is one sequence, and whose result is the head's output."""

    sequence: TokenSequence
    truncated: bool
    output: Any = None

    def sequences(self) -> Iterator[tuple[TokenSequence, Any]]:
        if len(self.sequence.ids):  # an empty text has no token at all under some tokenizers
            yield self.sequence, None

    def absorb(self, note: Any, output: Any) -> None:
        self.output = output

    def result(self) -> Any:
        return self.output


class Task(ABC):
    """Making a task reads only the model's settings, so that it can be planned before `load`."""

    name: ClassVar[str]
    head: ClassVar[str | None] = None  # the one of `heads.CLASS_ENDINGS` that it needs
    # The options that it takes besides max_length: those that are fixed, and those that `vary` can change.
    flags: ClassVar[tuple[str, ...]] = ("text_column",)
    parameters: ClassVar[tuple[str, ...]] = ()
    # Parameters that have no default, with a value that a server loads it with if requests will bring theirs.
    stand_ins: ClassVar[Mapping[str, Any]] = {}
    hub: ClassVar[HubDialect] = HubDialect()

    column: ResultColumn
    wanted: tuple[tuple[InputColumn, ...], ...]
    dense_specs: Sequence[DenseSpec] = ()
    first_token_only = mean_of_layers = False
    lowercase = False
    _settings = Settings(None)  # sentence-transformers', in a task that follows them
    example_text = "a"  # one that the loaded task takes, for a trial run
    # Results stop short of their last step: logits for scores, vectors of any length, tokens that are not
    # joined into words, and the empty answer for a null.
    raw: bool
    overlap: int  # of windows, in a task that takes a stride

    # Bytes until a wave's results are written, for each sequence and for each token; and for each item
    # of a result whose length follows the text's.
    sequence_bytes = 256
    token_bytes = 0
    item_bytes = 0
    vector_bytes = 0  # the part of `token_bytes` that every wave must have room for, if it is large
    resident_head_bytes = 0  # besides `head_bytes`, where the model's weights are resident

    def __init__(self, model: Model, options: TaskOptions) -> None:
        self.model, self.options, self.raw = model, options, bool(options.raw_scores)
        self.weight_files = list(model.weight_files)
        self.max_length = self._planned_length = self._length(
            self._default_length(), model.spec.longest_tokens
        )

    def _length(self, usual: int, most: int) -> int:
        length = usual if self.options.max_length is None else self.options.max_length
        if not _SHORTEST_LENGTH <= length <= most:
            raise InputError(
                f"{spelled('max_length')} {length} is out of range: the model takes from "
                f"{_SHORTEST_LENGTH} to {most} tokens"
            )
        return length

    def vary(self, options: TaskOptions, raw: bool) -> None:
        """Give a loaded task other options, while none of its rows is running."""
        self.options, self.raw = options, raw or bool(options.raw_scores)
        self.max_length = self._length(self._planned_length, self._planned_length)
        self._take_options()

    def _take_options(self) -> None:
        """Follow the `parameters`: at the end of `__init__`, and whenever they change."""
        if "stride" in self.parameters:
            self.overlap = self._overlap()

    def _count(self, usual: int, of: str) -> int:
        """How many records a result has."""
        if self.options.top_k == 0:
            raise InputError(f"{spelled('top_k')} 0 keeps no {of}: give 1 or more")
        return self.options.top_k or usual

    def result_traits(self) -> ResultTraits:
        return ResultTraits(width=self.column.dimensions)

    @cached_property
    def tokenizer_files(self) -> TokenizerFiles:
        return TokenizerFiles(self.model)

    def tokenizer_cost(self) -> TokenizerCost:
        """With the one thread that tokenizes counted in what it holds."""
        cost = self.tokenizer_files.cost()
        return TokenizerCost(
            cost.held_bytes + cost.piece_bytes, max(0, cost.loading_bytes - cost.piece_bytes)
        )

    @property
    def backend_task(self) -> str:
        """The task whose class a backend loads."""
        return self.head or "embed"

    @property
    def stated_length(self) -> int | None:
        """The one in sentence-transformers' settings, if the task reads those."""
        return self._settings.optional("max_seq_length", int)

    def _default_length(self) -> int:
        if not (stated := self.stated_length):
            return self.tokenizer_files.max_length
        return stated if stated <= self.model.spec.longest_tokens else self.model.spec.max_tokens

    def _wanted(self, role: str) -> InputColumn:
        column = getattr(self.options, f"{role}_column")
        return InputColumn(role, role if column is None else column, spelled(f"{role}_column"))

    def _overlap(self) -> int:
        """For tasks that cover a long text by windows."""
        stride = self.max_length // 4 if self.options.stride is None else self.options.stride
        if not 0 <= stride <= self.max_length - _SHORTEST_LENGTH // 2 - 2:
            raise InputError(
                f"{spelled('stride')} {stride} is the overlap of windows of {self.max_length} tokens: "
                f"give from 0 to {self.max_length - _SHORTEST_LENGTH // 2 - 2}"
            )
        return stride

    @property
    def head_bytes(self) -> int:
        return sum(map(dense_bytes, self.dense_specs))

    def head_flops(self, length: int) -> int:
        """For a head that is not negligible beside the model."""
        return 0

    @abstractmethod
    def reducing_bytes(self, tile_tokens: int) -> int: ...

    def load_tokenizer(self) -> None:
        self.tokenizer = TextTokenizer(
            self.tokenizer_files, self.model.spec.vocabulary, lowercase=self.lowercase
        )

    def load_head(self, weights: Weights) -> None:
        self._dense = [Dense(spec, weights) for spec in self.dense_specs]

    def keep_head(self, resident: bool) -> None:  # noqa: B027 - most heads are small, and always resident
        """Take `resident_head_bytes`, or give them up, while none of its rows is running."""

    def _logits(self, rows: Floats) -> Floats:
        for dense in self._dense:
            rows = dense(rows)
        return rows

    def screened(self, row: Row) -> Row | BadRow:
        """The row, or a bad row in its place if the task objects to it."""
        if None in row.fields.values() or (reason := self.objection(row.fields)) is None:
            return row
        return bad_row(row, reason)

    def objection(self, fields: Mapping[str, Any]) -> str | None:
        """Why a row with no null field is a bad one for this task, and the fix. Running it would raise."""
        return None

    @abstractmethod
    def begin(self, fields: Mapping[str, Any], max_items: int) -> Reading:
        """Start on a row with no null field. A result of over `max_items` raises `ResultTooLarge`."""

    @abstractmethod
    def reduce(self, tile: Tile, states: Floats) -> Sequence[Any]: ...


def softmax(logits: Floats) -> Floats:
    """Along the last axis, in place."""
    logits -= logits.max(axis=-1, keepdims=True)
    np.exp(logits, out=logits)
    logits /= logits.sum(axis=-1, keepdims=True)
    return logits


def sigmoid(logits: Floats) -> Floats:
    scores: Floats = np.exp(-np.logaddexp(0, -logits))  # never overflows
    return scores


def trim_span(text: str, start: int, end: int) -> tuple[int, int]:
    """Without the white space that some tokenizers count as part of a token."""
    while start < end and text[start].isspace():
        start += 1
    while start < end and text[end - 1].isspace():
        end -= 1
    return start, end
