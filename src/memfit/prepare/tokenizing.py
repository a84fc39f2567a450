"""Tokenizing many texts at once: known words from the cache, and all else on the pool's threads.

The calling thread does the array work. The thread_pool only calls `tokenizers`, which lets go of the GIL.

Its array calls are short, and another thread would wait for the GIL after each.
"""

import os
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import numpy as np

from memfit.job.thread_pool import Pending, ThreadPool
from memfit.memory.sizes import KIB
from memfit.tokenize.cuts import find_rule
from memfit.tokenize.runs import Ints, Runs
from memfit.tokenize.tokenizer import END, ID, START, TextTokenizer, Tokens
from memfit.tokenize.word_cache import Lookup, WordCache

Piece = str | Runs  # a text, or its tokens

SEGMENT_CHARACTERS = 16 * KIB  # the longest text that `start` takes
_CALL_BYTES = 6 * KIB  # a thread is handed about this much text at a time
_WHOLE_BYTES = 12 * KIB  # a longer text with no cut in it is tokenized in overlapping pieces
MOST_CALL_BYTES = _CALL_BYTES + _WHOLE_BYTES
# `tokenizers` takes up to this much for each byte of a call.
THREAD_BYTES = 320 * MOST_CALL_BYTES

_PROBES = (
    "It's  (not) 3.5km,\te\u0301\xa0 ``so''\n\n 東京。x\u200by ",
    " \u0301ﬁ ΟΔΟΣ \u0600 1\x07 مرحبا 🙂",
    "",
)


@dataclass
class PendingTokens:
    """Texts that are being tokenized."""

    lookup: Lookup | None
    results: list[Runs]  # the answers to the lookup's questions, then the other texts' tokens
    order: Ints | None  # for each text, its run among the lookup's and then the others
    pending: Pending = field(init=False)
    runs: Runs | None = None


class BulkTokenizer:
    def __init__(self, tokenizer: TextTokenizer, offsets: bool, threads: int, cached_words: int) -> None:
        self.plain, self._offsets, self._thread_pool = tokenizer, offsets, ThreadPool(threads)
        library, tokenizer.in_threads = tokenizer.library, True
        self.rule = find_rule(library, offsets=offsets)
        self._cache = WordCache(library, self.rule, cached_words, offsets) if self.rule else None
        self._under_way: deque[PendingTokens] = deque()
        self.tally: Counter[str] = Counter()
        if self._cache and not self._agrees_on(_PROBES):
            self.rule = self._cache = None
        self.tally.clear()

    def close(self) -> None:
        self._thread_pool.dismiss()

    def start(self, pieces: Sequence[Piece], *, repeats: bool = False) -> PendingTokens:
        """With `repeats`, equal texts are looked for, and tokenized once."""
        places = None
        if repeats:
            seen: dict[Piece, int] = {}
            places = np.array([seen.setdefault(piece, len(seen)) for piece in pieces], np.intp)
            pieces = list(seen)
        texts, ready = cast("list[str]", pieces), {}
        if Runs in map(type, pieces):
            texts = [piece if isinstance(piece, str) else "" for piece in pieces]
            ready = {at: piece for at, piece in enumerate(pieces) if isinstance(piece, Runs)}
        lookup, plain = self._look_up(texts)
        plain = [at for at in plain if at not in ready]
        questions, groups = lookup.questions if lookup else [], _grouped([texts[at] for at in plain])
        calls = [partial(self._encode, question.tokenizer, [question.words]) for question in questions]
        calls += [partial(self._whole, group) for group in groups]
        self.tally["tokenized"] += sum(len(each.words) for each in questions) + sum(
            len(texts[at]) for at in plain
        )
        self.tally["characters"] += sum(map(len, texts))

        order = places
        if plain or ready:
            order = np.arange(len(texts))
            order[[*plain, *ready]] = (len(texts) if lookup else 0) + np.arange(len(plain) + len(ready))
            order = order if places is None else order[places]
        results = [*[Runs.one([])] * len(calls), *ready.values()]
        batch = PendingTokens(lookup, results, order)
        batch.pending = self._thread_pool.submit(partial(_store, results, *call) for call in enumerate(calls))
        self._under_way.append(batch)
        return batch

    def finish(self, batch: PendingTokens) -> Runs:
        """A run for each of its texts."""
        while batch.runs is None:
            self._finish_oldest()
        return batch.runs

    def segments(self, text: str) -> Iterator[tuple[Piece, int]]:
        """A text of any length, in pieces that `start` takes, each with where its spans count from."""
        begin = 0
        if len(text) > SEGMENT_CHARACTERS and self.rule and self.rule.allows(text):
            while len(text) - begin > SEGMENT_CHARACTERS:
                if not (end := self.rule.cut_before(text, begin + SEGMENT_CHARACTERS)):
                    break
                yield text[begin:end], begin
                begin = end
        if len(text) - begin <= SEGMENT_CHARACTERS:
            yield text[begin:], begin
            return
        for table in self.plain.pieces(text, begin=begin):
            yield self._run_of(table), 0

    def leading(self, text: str, limit: int) -> Runs:
        """What truncating a text of any length to `limit` tokens keeps. This waits for it."""
        kept = self._run_of(np.empty((0, 4), np.int32))
        for piece, begin in self.segments(text):
            more = piece if isinstance(piece, Runs) else self.finish(self.start([piece]))
            more.shift(np.array([begin]))
            kept = Runs.join([kept, more])
            count = min(limit, len(kept.ids))
            kept = kept.take(
                np.array([len(kept.ids) - count if self.plain.keeps_end else 0]), np.array([count])
            )
            if count == limit and not self.plain.keeps_end:
                break
        return kept

    def _look_up(self, texts: list[str]) -> tuple[Lookup | None, list[int]]:
        """Also gives the texts that must be tokenized whole, which the lookup takes to be empty."""
        cache, rule = self._cache, self.rule
        if cache is None or rule is None or not texts:
            return None, list(range(len(texts)))
        split = cache.split(texts)
        plain = set(split.texts_with_a_word_over(_WHOLE_BYTES).tolist())
        if rule.needs_plain_start or any(token.encode() in split.data for token in rule.fragile):
            plain.update(at for at, text in enumerate(texts) if not rule.allows(text))
        if plain:
            split = cache.split(["" if at in plain else text for at, text in enumerate(texts)])
        if (lookup := cache.look_up(split, _CALL_BYTES)) is None:
            while self._under_way:
                self._finish_oldest()
            cache.clear()
            lookup = cache.look_up(split, _CALL_BYTES)
        return lookup, sorted(plain) if lookup else list(range(len(texts)))

    def _whole(self, texts: list[str]) -> Runs:
        if len(texts) == 1 and len(texts[0].encode()) > _WHOLE_BYTES:
            return self._run_of(np.concatenate(list(self.plain.pieces(texts[0]))))
        return self._encode(self.plain.library, texts)

    def _encode(self, tokenizer: Any, texts: list[str]) -> Runs:
        encode = tokenizer.encode_batch if self._offsets else tokenizer.encode_batch_fast
        return Runs.of_encodings(encode(texts, add_special_tokens=False), self._offsets)

    def _finish_oldest(self) -> None:
        batch = self._under_way.popleft()
        batch.pending.wait()
        parts, batch.results = batch.results, []
        if self._cache and batch.lookup:
            for question, answer in zip(batch.lookup.questions, parts, strict=False):
                self._cache.learn(question, answer)
            parts[: len(batch.lookup.questions)] = [self._cache.gather(batch.lookup)]
        runs = Runs.join(parts) if parts else Runs(np.empty(0, np.int32), np.zeros(1, np.intp))
        batch.runs, batch.lookup = runs if batch.order is None else runs.select(batch.order), None

    def _run_of(self, table: Tokens) -> Runs:
        return Runs.one(table[:, ID], table[:, START : END + 1] if self._offsets else None)

    def _agrees_on(self, texts: Sequence[str]) -> bool:
        """A guard against a step that works differently in this version of `tokenizers`."""
        ours = self.finish(self.start(texts))
        whole = self._encode(self.plain.library, list(texts))
        return all(np.array_equal(getattr(ours, name), getattr(whole, name)) for name in ("ids", "spans"))


def _store(results: list[Runs], at: int, call: Callable[[], Runs]) -> None:
    results[at] = call()


def _grouped(texts: list[str]) -> list[list[str]]:
    groups: list[list[str]] = []
    size_bytes = _CALL_BYTES
    for text in texts:
        more_bytes = len(text.encode()) + 16
        if size_bytes + more_bytes > _CALL_BYTES:
            groups.append([])
            size_bytes = 0
        groups[-1].append(text)
        size_bytes += more_bytes
    return groups


@contextmanager
def own_threads_only() -> Iterator[None]:
    """Keeps `tokenizers` from starting a thread on every core. It reads this setting on each call."""
    name = "TOKENIZERS_PARALLELISM"
    before, os.environ[name] = os.environ.get(name), "false"
    try:
        yield
    finally:
        os.environ.pop(name, None)
        if before is not None:
            os.environ[name] = before
