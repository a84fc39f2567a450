"""A vector for each word: the mean over its tokens, and over all the encoder's layers."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from memfit.models.model import Model
from memfit.models.vectors import LEXICON_BYTES, Lexicon, VectorsSpec
from memfit.models.weights import Floats
from memfit.predict.options import TaskOptions
from memfit.predict.tasks.task import Reading, Task
from memfit.runtime.tiles import Tile
from memfit.tokenize.tokenizer import FIRST, ID, TokenSequence
from memfit.tokenize.tokenizer_cost import TokenizerCost
from memfit.tokenize.windows import windows

LONGEST_WORD = 1024  # in characters; tokenizers are given no more of one


@dataclass(frozen=True, slots=True)
class _Note:
    kept: slice  # of the sequence
    firsts: Any  # where words start, among the kept tokens
    last: bool


class WordTask(Task):
    """What embedding for training and tagging share, so that both see the same vectors."""

    name = "ner"
    mean_of_layers = True
    sequence_bytes = 1024

    def __init__(self, model: Model, options: TaskOptions) -> None:
        self._looks_up = isinstance(model.spec, VectorsSpec)
        super().__init__(model, options)
        self.overlap = self._overlap()
        self.vector_bytes = self.token_bytes = 4 * model.spec.hidden + 32
        self._lexicon: Lexicon | None = None

    def _default_length(self) -> int:
        if self.model.tagger:
            return self.model.tagger.max_length
        return self.model.spec.max_tokens if self._looks_up else super()._default_length()

    def tokenizer_cost(self) -> TokenizerCost:
        return TokenizerCost(LEXICON_BYTES, 0) if self._looks_up else super().tokenizer_cost()

    def load_tokenizer(self) -> None:
        if self._looks_up:
            self._lexicon = Lexicon(self.model.open_weights(), self.model.spec)
        else:
            super().load_tokenizer()

    def unload(self) -> None:
        self.__dict__.pop("tokenizer", None)
        if self._lexicon:
            self._lexicon.close()

    def reducing_bytes(self, tile_tokens: int) -> int:
        return 2 * tile_tokens * self.vector_bytes  # a window's words, as they are pooled

    def reduce(self, tile: Tile, states: Floats) -> Sequence[Any]:
        return [sequence for group in tile.views(states.copy()) for sequence in group.swapaxes(0, 1)]

    def word_sequences(self, runs: Iterable[Sequence[str]]) -> Iterator[tuple[TokenSequence, _Note]]:
        """For one text's words, which may come a run at a time."""
        ahead = None
        for found in self._windows(runs):
            if ahead:
                yield ahead[0], _Note(ahead[1], ahead[2], last=False)
            ahead = found
        if ahead:
            yield ahead[0], _Note(ahead[1], ahead[2], last=True)

    def _windows(self, runs: Iterable[Sequence[str]]) -> Iterator[tuple[TokenSequence, slice, Any]]:
        if self._lexicon:
            for run in runs:
                for start in range(0, len(run), self.max_length):
                    rows = self._lexicon.rows(run[start : start + self.max_length])
                    yield TokenSequence(rows, len(rows)), slice(0, len(rows)), np.arange(len(rows))
            return
        template = self.tokenizer.template
        pieces = (piece for run in runs for piece in self.tokenizer.word_pieces(run))
        for window in windows(pieces, self.max_length - template.single_specials, self.overlap):
            central, skipped = window.central, template.before_single
            kept = slice(central.start + skipped, central.stop + skipped)
            yield template.single(window.tokens[:, ID]), kept, np.flatnonzero(window.tokens[central, FIRST])


class Pooling:
    """Joins one text's tokens into words. A word may begin in one window and end in the next."""

    __slots__ = ("_open",)

    def __init__(self) -> None:
        self._open: tuple[Floats, Floats] | None = None  # the sum and the count of the latest word so far

    def whole_words(self, note: _Note, output: Floats) -> Floats:
        tokens, firsts = output[note.kept], note.firsts
        goes_on = not len(firsts) or firsts[0] > 0
        starts = np.concatenate(([0], firsts)) if goes_on else firsts
        counts = np.diff(starts, append=len(tokens)).astype(np.float32)[:, None]
        sums = tokens[starts]
        for word in np.flatnonzero(counts > 1).tolist():
            sums[word] = tokens[starts[word] : starts[word] + int(counts[word, 0])].sum(axis=0)
        if self._open and goes_on:
            sums[:1] += self._open[0]
            counts[:1] += self._open[1]
        elif self._open:
            sums, counts = np.concatenate((self._open[0], sums)), np.concatenate((self._open[1], counts))
        self._open = None if note.last else (sums[-1:].copy(), counts[-1:])
        sums /= counts
        return sums if note.last else sums[:-1]


class Embedding(WordTask):
    """Hands every word's vector to `sink`, in order. A long sentence's are never all held at once."""

    flags = ()
    sink: Callable[[Floats], None]

    def begin(self, fields: Mapping[str, Any], max_items: int) -> Reading:
        return _Embedded(self, fields["tokens"])


class _Embedded:
    truncated = False

    def __init__(self, task: Embedding, words: list[str]) -> None:
        self._task, self._words, self._pooling = task, words, Pooling()

    def sequences(self) -> Iterator[tuple[TokenSequence, Any]]:
        return self._task.word_sequences([self._words])

    def absorb(self, note: Any, output: Any) -> None:
        self._task.sink(self._pooling.whole_words(note, output))

    def result(self) -> None:
        return None
