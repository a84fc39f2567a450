"""A Unigram tokenizer in a tenth of the memory, with as much of `tokenizers.Tokenizer` as memfit uses.

`tokenizers` still finds the added tokens, normalizes and keeps track of offsets, but it gives a token for
each character. Those are cut into words here, as `Metaspace` would, and `Unigram` joins them into pieces.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np
import orjson
from tokenizers import Tokenizer, models

from memfit.tokenize.runs import Ints, bounds_of
from memfit.tokenize.unigram import NO_CHARACTER, Unigram
from memfit.tokenize.unigram_file import WORD_START, UnigramFile

_WORD_START = ord(WORD_START)
# Unicode's White_Space, at which `WhitespaceSplit` splits. Python's `isspace` takes four more.
_SPACES = [
    *range(9, 14),
    32,
    0x85,
    0xA0,
    0x1680,
    *range(0x2000, 0x200B),
    0x2028,
    0x2029,
    0x202F,
    0x205F,
    0x3000,
]
_LETTER, _MARK, _DROPPED, _ADDED = range(4)  # what a character's token is to the words


@dataclass(slots=True)
class CompactEncoding:
    ids: list[int]
    _characters: Any  # the front's encoding
    _firsts: Ints  # of each token, in that
    _lasts: Ints
    _begins_word: Ints | None  # None where the text came as words

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def offsets(self) -> list[tuple[int, int]]:
        span = self._characters.token_to_chars
        return [
            span(first) if first == last else (span(first)[0], span(last)[1])
            for first, last in zip(self._firsts.tolist(), self._lasts.tolist(), strict=True)
        ]

    @property
    def word_ids(self) -> list[int]:
        if self._begins_word is None:
            return list(map(self._characters.token_to_word, self._firsts.tolist()))
        numbers: list[int] = (self._begins_word.cumsum() - 1).tolist()
        return numbers


class CompactTokenizer:
    """Its normalizer and decoder are set on `front`. No added token may be a single character of a piece."""

    def __init__(self, file: UnigramFile) -> None:
        self.model = Unigram(file)
        alphabet = sorted({*map(ord, file.alphabet), *_SPACES})
        unknown = "\0\0"
        vocabulary = {unknown: 0} | {chr(code): number for number, code in enumerate(alphabet, 1)}
        characters = {"type": "BPE", "vocab": vocabulary, "merges": [], "unk_token": unknown}
        self.front: Any = Tokenizer.from_buffer(orjson.dumps(file.whole_settings() | {"model": characters}))
        if resize_cache := getattr(self.front.model, "_resize_cache", None):
            resize_cache(0)
        self._alphabet = np.array([NO_CHARACTER, *alphabet], np.int32)
        self.pre_tokenizer = self.front.pre_tokenizer

    @property
    def pre_tokenizer(self) -> Any:
        """`Metaspace` with its usual settings, perhaps after `WhitespaceSplit`."""
        return self._pre_tokenizer

    @pre_tokenizer.setter
    def pre_tokenizer(self, steps: Any) -> None:
        self._pre_tokenizer, self.front.pre_tokenizer = steps, None
        self._tabulate()

    @property
    def normalizer(self) -> Any:
        return self.front.normalizer

    @property
    def post_processor(self) -> Any:
        return self.front.post_processor

    def _tabulate(self) -> None:
        """For each of the front's ids: its kind, its character, and its real id if it is an added token."""
        theirs, following = self.front.get_added_tokens_decoder(), self.model.size
        more = max(0, max(theirs, default=0) + 1 - len(self._alphabet))
        self._codes = np.pad(self._alphabet, (0, more), constant_values=NO_CHARACTER)
        self._kinds = np.full(len(self._codes), _LETTER, np.int8)
        if self._pre_tokenizer and b'"WhitespaceSplit"' in self._pre_tokenizer.__getstate__():
            self._kinds[np.isin(self._codes, _SPACES)] = _DROPPED
        else:
            self._codes[self._codes == ord(" ")] = _WORD_START
        self._kinds[self._codes == _WORD_START] = _MARK
        self._added_ids, self._added = np.full(len(self._codes), -1, np.int32), dict[int, Any]()
        for front_id, token in sorted(theirs.items()):
            # As `tokenizers` numbers them: by the vocabulary where they are in it, and else in turn after it.
            if (number := self.model.token_to_id(token.content)) is None:
                number, following = following, following + 1
            self._added[number], self._added_ids[front_id], self._kinds[front_id] = token, number, _ADDED

    def add_tokens(self, tokens: list[Any]) -> None:
        self.front.add_tokens(tokens)
        self._tabulate()

    def get_added_tokens_decoder(self) -> dict[int, Any]:
        return dict(self._added)

    def get_vocab_size(self, with_added_tokens: bool) -> int:
        return max(self.model.size, max(self._added, default=0) + 1 if with_added_tokens else 0)

    def token_to_id(self, content: str) -> int | None:
        added = (number for number, token in self._added.items() if token.content == content)
        return next(added, self.model.token_to_id(content))

    def id_to_token(self, number: int) -> str | None:
        return self._added[number].content if number in self._added else self.model.id_to_token(number)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        assert not skip_special_tokens
        tokens = list(filter(None, map(self.id_to_token, ids)))
        return self.front.decoder.decode(tokens) if self.front.decoder else " ".join(tokens)

    def encode(self, text: str | list[str], **options: bool) -> CompactEncoding:
        return self._join([self.front.encode(text, **options)], **options)[0]

    def encode_batch(self, texts: list[Any], **options: bool) -> list[CompactEncoding]:
        return self._join(self.front.encode_batch(texts, **options), **options)

    def encode_batch_fast(self, texts: list[str], **options: bool) -> list[CompactEncoding]:
        return self._join(self.front.encode_batch_fast(texts, **options), **options)

    def _join(
        self, encodings: list[Any], *, add_special_tokens: bool, is_pretokenized: bool = False
    ) -> list[CompactEncoding]:
        assert not add_special_tokens, "a `Template` adds them"
        bounds = bounds_of(np.fromiter(map(len, encodings), np.intp, len(encodings)))
        symbols = np.fromiter(chain.from_iterable(each.ids for each in encodings), np.int32, bounds[-1])
        kinds, follows_break = self._kinds.take(symbols), np.zeros(len(symbols) + 1, bool)
        follows_break[1:] = kinds >= _DROPPED
        follows_break[bounds] = True
        if is_pretokenized:
            words = np.fromiter(chain.from_iterable(each.word_ids for each in encodings), np.int32)
            follows_break[1:-1] |= words[1:] != words[:-1]
        # A word that lacks its mark is given one, which has the offsets of the character after it.
        lacks_mark = follows_break[:-1] & (kinds == _LETTER)
        origins = np.arange(len(symbols), dtype=np.int32).repeat(
            lacks_mark + (kinds != _DROPPED).view(np.int8)
        )
        symbols = symbols.take(origins)
        codes, added = self._codes.take(symbols), self._added_ids.take(symbols)
        codes[:-1][origins[:-1] == origins[1:]] = _WORD_START
        is_first = (codes == _WORD_START) | (added >= 0)

        starts, ids = self.model.split(codes, is_first)
        ids = np.where(added[starts] < 0, ids, added[starts])
        firsts, lasts = origins[starts], np.concatenate((origins[starts[1:] - 1], origins[-1:]))
        shares = pairwise(firsts.searchsorted(bounds).tolist())
        return [
            CompactEncoding(
                ids[first:end].tolist(),
                encoding,
                firsts[first:end] - begin,
                lasts[first:end] - begin,
                None if is_pretokenized else is_first[starts[first:end]],
            )
            for encoding, begin, (first, end) in zip(encodings, bounds.tolist(), shares, strict=False)
        ]


def is_unigram(tokenizer: Any) -> bool:
    return isinstance(tokenizer.model, Unigram | models.Unigram)


def front_of(tokenizer: Any) -> Any:
    """The `tokenizers.Tokenizer` that normalizes, frames and decodes for a tokenizer."""
    return tokenizer.front if isinstance(tokenizer, CompactTokenizer) else tokenizer
