"""The requests that deal in tokens: their text, their ids, and their states.

Such a result can be far larger than its row, so it is made and sent in chunks, and a worker never holds it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Final

import numpy as np
import orjson

from memfit.errors import InputError
from memfit.models.model import Model
from memfit.models.weights import Floats
from memfit.predict.options import TaskOptions
from memfit.predict.tasks.embed import Embed
from memfit.predict.tasks.splade_head import SparseVector
from memfit.runtime.tiles import Tile
from memfit.serve.server.refusals import FOREIGN_IDS
from memfit.tables.output.spelling import as_json
from memfit.tokenize.tokenizer import END, ID, START, TextTokenizer, TokenSequence

_NUMBERS_AT_ONCE: Final = 8192  # about 100 KiB of JSON
_TOKENS_AT_ONCE: Final = 512
_CHARACTERS_AT_ONCE: Final = 16384


class TokenEmbed(Embed):
    """An embedder that can hand over each token's state, straight from the model's own buffer."""

    def __init__(self, model: Model, options: TaskOptions) -> None:
        super().__init__(model, options)
        self._receiver: Callable[[int, Floats], None] | None = None
        self._pooling_needs = self.first_token_only, self.last_token_only

    def give_states(self, receiver: Callable[[int, Floats], None] | None) -> bool:
        """`receiver` gets a sequence's place in its wave, and its states. None brings pooling back.

        Returns whether the runner must be released, since its programs finish other tokens than are needed.
        """
        before, self._receiver = (self.first_token_only, self.last_token_only), receiver
        self.first_token_only, self.last_token_only = (False, False) if receiver else self._pooling_needs
        return before != (self.first_token_only, self.last_token_only)

    def reduce(self, tile: Tile, states: Floats) -> Sequence[Any]:
        if self._receiver is None:
            return super().reduce(tile, states)
        for group in tile.groups:
            for column, member in enumerate(group.members):
                self._receiver(member, group.view(states)[:, column])
        return [None] * len(tile.members)


def spell_states(states: Floats) -> Iterator[bytes]:
    return _one_array(map(as_json, _slices(states, max(1, _NUMBERS_AT_ONCE // states.shape[1]))))


def spell_sparse(vector: SparseVector, as_entries: bool) -> Iterator[bytes]:
    """`as_entries` asks for text-embeddings-inference's form."""
    if not as_entries:
        for before, key in ((b'{"indices":', "indices"), (b',"values":', "values")):
            yield before
            yield from _one_array(map(as_json, _slices(vector[key], _NUMBERS_AT_ONCE)))
        yield b"}"
        return
    parts = zip(*(_slices(vector[key], _TOKENS_AT_ONCE) for key in ("indices", "values")), strict=True)
    yield from _one_array(
        as_json([{"index": index, "value": value} for index, value in zip(*part, strict=True)])
        for part in parts
    )


def _slices(array: np.ndarray, step: int) -> Iterator[np.ndarray]:
    return (np.ascontiguousarray(array[at : at + step]) for at in range(0, len(array), step))


def _one_array(arrays: Iterable[bytes]) -> Iterator[bytes]:
    """The items of some JSON arrays as one, in chunks."""
    before = b"["
    for array in arrays:
        if len(array) > 2:
            yield before + array[1:-1]
            before = b","
    yield b"]" if before == b"," else b"[]"


class TokenSpeller:
    def __init__(self, tokenizer: TextTokenizer, vocabulary: int, max_row_bytes: int) -> None:
        self._tokenizer, self._vocabulary, self._max_row_bytes = tokenizer, vocabulary, max_row_bytes
        frame, middle = tokenizer.template.single([]).ids.tolist(), tokenizer.template.before_single
        self._before, self._after = frame[:middle], frame[middle:]
        added = tokenizer.library.get_added_tokens_decoder()
        self._special = {number for number, token in added.items() if token.special}

    def tokens(self, text: str, with_special: bool) -> Iterator[bytes]:
        """As text-embeddings-inference gives them, whose places count bytes of UTF-8."""
        return _one_array(map(orjson.dumps, self._records(text, with_special)))

    def _records(self, text: str, with_special: bool) -> Iterator[list[dict[str, Any]]]:
        yield [self._special_record(number) for number in self._before if with_special]
        # The bytes that begin a character, and the end.
        places = np.flatnonzero(np.frombuffer(text.encode() + b".", np.uint8) & 0xC0 != 0x80)
        for table in self._tokenizer.pieces(text):
            for at in range(0, len(table), _TOKENS_AT_ONCE):
                some = table[at : at + _TOKENS_AT_ONCE, [ID, START, END]]
                yield [
                    {"id": number, "text": text[start:end], "special": False, "start": first, "stop": stop}
                    for (number, start, end), (first, stop) in zip(
                        some.tolist(), places[some[:, 1:]].tolist(), strict=True
                    )
                ]
        yield [self._special_record(number) for number in self._after if with_special]

    def _special_record(self, number: int) -> dict[str, Any]:
        text = self._tokenizer.library.id_to_token(number)
        return {"id": number, "text": text, "special": True, "start": None, "stop": None}

    def decode(self, ids: list[int], skip_special: bool) -> str:
        library, characters = self._tokenizer.library, 0
        for number in ids:
            if (token := library.id_to_token(number)) is None:
                raise InputError(f"has the id {number}, which this model's tokenizer does not have")
            characters += len(token)
        if characters > self._max_row_bytes:
            raise InputError(f"decodes to more than {self._max_row_bytes:,} characters: split it")
        kept = [number for number in ids if number not in self._special] if skip_special else ids
        text: str = library.decode(kept, skip_special_tokens=False)
        return text

    def spell_text(self, text: str) -> Iterator[bytes]:
        yield b'"'
        for at in range(0, len(text), _CHARACTERS_AT_ONCE):
            yield orjson.dumps(text[at : at + _CHARACTERS_AT_ONCE])[1:-1]
        yield b'"'

    def require_own(self, ids: list[int]) -> None:
        """Only its special tokens tell this tokenizer's ids from another's."""
        ends = ids[: len(self._before)] + ids[len(ids) - len(self._after) :]
        if not ends or ends != self._before + self._after:
            raise InputError(FOREIGN_IDS)

    def sequence(self, ids: list[int], max_length: int) -> tuple[TokenSequence, bool]:
        """The ids as they are, with no special token added; and whether they were cut."""
        if (largest := max(ids)) >= self._vocabulary:
            raise InputError(f"has the id {largest}, and this model's ids end at {self._vocabulary - 1}")
        kept = np.array(self._tokenizer.cut(ids, max_length), np.int32)
        return TokenSequence(kept, len(kept)), len(ids) > max_length

    def first_tokens(self, text: str, count: int) -> str:
        """The text of no more than `count` tokens."""
        for table in self._tokenizer.pieces(text):
            if count < len(table):
                return text[: table[count, START]].rstrip()
            count -= len(table)
        return text
