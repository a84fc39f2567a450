"""Tokenizing texts of any length in a fixed amount of memory.

`tokenizers` takes hundreds of bytes for each character that it is given, so a long text goes through
it in pieces. The pieces overlap, and tokens are kept only from where a piece has context on both
sides, so they are the tokens of the whole text.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import pre_tokenizers

from memfit.errors import InputError
from memfit.memory.sizes import MIB
from memfit.tokenize.compact import front_of, is_unigram
from memfit.tokenize.cuts import find_rule, splits_as_qwen
from memfit.tokenize.tokenizer_files import TokenizerFiles

# A table of tokens has one row for each, with these columns. START and END count characters, or
# words where the text came as words; FIRST is 1 on a word's first token.
Tokens = NDArray[np.int32]
ID, START, END, FIRST = range(4)

_PIECE_CHARACTERS = 3072
# Longer than an added token, and than the longest word that WordPiece splits (100 characters).
_CONTEXT_CHARACTERS = 160
# More than a token takes in most texts, so that this many for each are usually enough.
CHARACTERS_A_TOKEN = 7
_WORD_CHARACTERS = 1024  # of a pre-split word, which is tagged by its first token alone

# The most that one piece takes (of characters that become four tokens each), and the library's own
# cache of recent words; `tests/support/tokenizer_memory.py` measures both.
TOKENIZING_BYTES = 4 * MIB
_CACHED_WORDS = 1024

# Scripts written without spaces: Thai and Lao, Myanmar, Khmer, then kana and Han with their punctuation.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3001-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]"
)


@dataclass(frozen=True, slots=True)
class TokenSequence:
    """One input of the model, special tokens included."""

    ids: NDArray[np.int32]
    second_start: int  # where token type 1 begins; the length, if it never does
    focus: int = 0  # the one position whose output is wanted, if the task names one


class Template:
    """Where a tokenizer puts its special tokens, found by letting it frame one token and then two."""

    def __init__(self, tokenizer: Any, token_types: bool) -> None:
        probe = tokenizer.encode("a", add_special_tokens=False)
        probe.truncate(1)
        single, pair = tokenizer.post_process(probe), tokenizer.post_process(probe, probe)
        (only,) = (at for at, special in enumerate(single.special_tokens_mask) if not special)
        first, second = (at for at, special in enumerate(pair.special_tokens_mask) if not special)
        ids, pair_ids = np.array(single.ids, np.int32), np.array(pair.ids, np.int32)
        self._single = ids[:only], ids[only + 1 :]
        self._pair = pair_ids[:first], pair_ids[first + 1 : second], pair_ids[second + 1 :]
        # For one text and for two: each place's id, or -1 for a text, and its token type.
        self.layouts = [
            (np.where(framed.special_tokens_mask, framed.ids, -1), np.array(framed.type_ids, np.int8))
            for framed in (single, pair)
        ]
        self._second_type_at = pair.type_ids.index(1) if token_types and 1 in pair.type_ids else None
        types = pair.type_ids
        # Whether a `TokenSequence` can say what the types are.
        self.has_usual_types = not token_types or (
            not any(single.type_ids) and types == sorted(types) and types[first] == 0 and types[-1] <= 1
        )
        self.single_specials, self.pair_specials = len(ids) - 1, len(pair_ids) - 2
        self.before_single, self.before_second = only, second - 1

    def single(self, ids: Sequence[int] | NDArray[np.int32]) -> TokenSequence:
        framed = np.concatenate((self._single[0], np.asarray(ids, np.int32), self._single[1]))
        return TokenSequence(framed, len(framed))

    def pair(self, first: Sequence[int], second: Sequence[int] | NDArray[np.int32]) -> TokenSequence:
        before, between, after = self._pair
        framed = np.concatenate(
            (before, np.asarray(first, np.int32), between, np.asarray(second, np.int32), after)
        )
        typed_at = self._second_type_at
        return TokenSequence(framed, len(framed) if typed_at is None else typed_at - 1 + len(first))


class TextTokenizer:
    in_threads = False

    def __init__(
        self, files: TokenizerFiles, vocabulary: int, *, lowercase: bool = False, compact: bool = True
    ) -> None:
        self.library = tokenizer = files.build(lowercase=lowercase, compact=compact)
        if resize_cache := getattr(tokenizer.model, "_resize_cache", None):
            resize_cache(_CACHED_WORDS)
        try:
            self.template = Template(front_of(tokenizer), files.gives_token_types)
        except Exception as error:  # `tokenizers` raises nothing narrower
            raise InputError(f"{files.paths[0]} does not tokenize plain text ({error})") from None
        self._name, self._vocabulary = files.paths[0], vocabulary
        if files.feeds_model and not self.template.has_usual_types:
            raise InputError(
                f"{self._name}: its post_processor gives token types other than 0 for the first text and 1 "
                "for the second, which memfit does not support"
            )
        self._check(self.template.layouts[1][0].tolist())
        self.keeps_end = files.keeps_end
        unknown = files.special("unk_token")
        self.unknown_id: int = (unknown and tokenizer.token_to_id(unknown.content)) or 0
        splitter = tokenizer.pre_tokenizer
        # A byte-level vocabulary spells a word with the space before it.
        lacks_space = isinstance(splitter, pre_tokenizers.ByteLevel) and not splitter.add_prefix_space
        self.takes_prefix_space = lacks_space  # Qwen's would put one before every digit and sign too
        self._splits_only_at_spaces = is_unigram(tokenizer)
        self.word_prefix = " " if lacks_space or splits_as_qwen(tokenizer) else ""
        self._rule = find_rule(tokenizer, offsets=False)

    def leading_ids(self, text: str, limit: int, prompt: str = "") -> list[int]:
        """The ids that truncating `prompt + text` to `limit` keeps. No more is tokenized than needed."""
        enough, size = CHARACTERS_A_TOKEN * limit, _piece_size(prompt + text[:_PIECE_CHARACTERS])
        if self._rule and not self.keeps_end and enough < min(len(text), size - len(prompt)):
            head = text[: self._rule.cut_before(text, enough)]
            if self._rule.allows(prompt + text[:_PIECE_CHARACTERS]):
                found = self._encode(prompt + head)[1]
                if head and len(found) >= limit:
                    return found[:limit]
        if len(prompt) + len(text) <= size:
            return self.cut(self._encode(prompt + text)[1], limit)
        ids: list[int] = []
        for tokens in self.pieces(text, prompt):
            ids = self.cut(ids + tokens[:, ID].tolist(), limit)
            if len(ids) == limit and not self.keeps_end:
                break
        return ids

    def cut(self, ids: list[int], limit: int) -> list[int]:
        return ids[max(0, len(ids) - limit) :] if self.keeps_end else ids[:limit]

    def spell(self, token: int) -> str:
        """One token as text."""
        text: str = self.library.decode([token], skip_special_tokens=False)
        return text

    def count(self, text: str) -> int:
        return sum(map(len, self.pieces(text)))

    def pieces(self, text: str, prompt: str = "", begin: int = 0) -> Iterator[Tokens]:
        """All the tokens of `prompt + text`, a table at a time; or those after a safe cut at `begin`."""
        total, done = len(prompt) + len(text), begin
        last = np.empty((0, 4), np.int32)  # held back: the next piece may show that it is longer
        while True:
            end = begin + _PIECE_CHARACTERS
            piece = prompt[begin:end] + text[max(0, begin - len(prompt)) : max(0, end - len(prompt))]
            end = begin + _piece_size(piece)
            tokens = self._table(piece[: end - begin])
            tokens[:, START : END + 1] += begin
            seen = tokens[:, START] < done
            if len(last) and seen.any() and tokens[seen][-1, END] > done:
                last[0, END] = max(last[0, END], tokens[seen][-1, END])
            if end >= total:
                yield np.concatenate((last, tokens[~seen]))
                return
            done, begin = _next_piece(tokens, end)
            fresh = np.concatenate((last, tokens[~seen & (tokens[:, START] < done)]))
            last = fresh[-1:].copy()
            yield fresh[:-1]

    def word_pieces(self, words: Sequence[str]) -> Iterator[Tokens]:
        """The tokens of pre-split words. A word that gives none gets the unknown token."""
        batch: list[str] = []
        characters = 0
        for number, word in enumerate(words, 1):
            batch.append(self.word_prefix + word[:_WORD_CHARACTERS] if word else "")
            characters += len(batch[-1]) + 2 + 2 * _phrases(batch[-1])
            if characters >= _PIECE_CHARACTERS - _WORD_CHARACTERS or number == len(words):
                encoding, ids = self._encode(batch)
                owners = np.array(encoding.word_ids, np.int32)
                silent = np.flatnonzero(np.bincount(owners, minlength=len(batch)) == 0)
                places = np.searchsorted(owners, silent)
                owners = np.insert(owners, places, silent) + (number - len(batch))
                filled = np.insert(np.array(ids, np.int32), places, self.unknown_id)
                yield np.column_stack((filled, owners, owners + 1, _changes(owners))).astype(np.int32)
                batch, characters = [], 0

    def _table(self, piece: str) -> Tokens:
        encoding, ids = self._encode(piece)
        tokens = np.empty((len(ids), 4), np.int32)
        if ids:
            tokens[:, ID] = ids
            tokens[:, START : END + 1] = encoding.offsets
            tokens[:, FIRST] = _changes(np.array(encoding.word_ids))
            if self._splits_only_at_spaces and _UNSPACED.search(piece):
                # A whole Chinese sentence would be one word. Each of its tokens is a word instead.
                for at in np.flatnonzero(tokens[1:, START] >= np.maximum(tokens[:-1, END], 1)) + 1:
                    start = int(tokens[at, START])
                    tokens[at, FIRST] |= bool(_UNSPACED.search(piece, start - 1, start + 1))
        return tokens

    def _encode(self, text: str | list[str]) -> tuple[Any, list[int]]:
        options = {"is_pretokenized": isinstance(text, list), "add_special_tokens": False}
        if self.in_threads:  # only a batch lets go of the GIL
            encoding = self.library.encode_batch([text], **options)[0]
        else:
            encoding = self.library.encode(text, **options)
        return encoding, self._check(encoding.ids)

    def _check(self, ids: list[int]) -> list[int]:
        if ids and max(ids) >= self._vocabulary:
            raise InputError(
                f"{self._name} gives the token {self.library.id_to_token(max(ids))!r}, for which the "
                "model has no vector: use the tokenizer that the model was trained with"
            )
        return ids


def _phrases(text: str) -> int:
    """Normalizing makes 18 and 8 characters of these two Arabic ligatures, and at most 6 of any other."""
    return text.count("\ufdfa") + text.count("\ufdfb")


def _piece_size(piece: str) -> int:
    return _PIECE_CHARACTERS // (3 if _phrases(piece) > _PIECE_CHARACTERS // 12 else 1)


def _changes(numbers: NDArray[Any]) -> NDArray[np.bool_]:
    changed: NDArray[np.bool_] = np.diff(numbers, prepend=-1) != 0
    return changed


def _next_piece(tokens: Tokens, end: int) -> tuple[int, int]:
    """Where the tokens kept from a piece stop, and where the next piece begins.

    Both move back to a token's start if one is near, so that a run of one repeated character splits
    in the next piece as it did in this one.
    """
    starts = tokens[:, START]

    def settle(position: int) -> int:
        near = starts[(starts <= position) & (starts > position - _CONTEXT_CHARACTERS)]
        return int(near.max()) if len(near) else position

    done = settle(end - _CONTEXT_CHARACTERS)
    return done, settle(done - _CONTEXT_CHARACTERS)
