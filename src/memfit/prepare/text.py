"""`--task text`: a row for each text, truncated."""

from collections.abc import Iterable, Iterator

import numpy as np

from memfit.prepare.chunks import Chunk, Part, size_of
from memfit.prepare.recipe import Made, Recipe
from memfit.prepare.tokenizing import SEGMENT_CHARACTERS, BulkTokenizer
from memfit.tables.rows import Row
from memfit.tokenize.runs import Runs
from memfit.tokenize.tokenizer import CHARACTERS_A_TOKEN

# A text up to this long is kept until its chunk is made, in case its head has too few tokens.
_KEPT_CHARACTERS = 4 * SEGMENT_CHARACTERS


class TextRecipe(Recipe):
    name = "text"

    def load(self, tokenizer: BulkTokenizer) -> None:
        super().load(tokenizer)
        self._enough = CHARACTERS_A_TOKEN * (self._room + 1) + 32
        self.short_characters = min(self._enough, SEGMENT_CHARACTERS)

    def _most_rows(self, tokens: int) -> tuple[int, int]:
        return 1, min(tokens, self.max_length)

    def parts(self, row: Row) -> Iterable[Part]:
        """The note is the whole text, where only its head is tokenized."""
        text = row.fields["text"] or ""
        if len(text) <= self.short_characters:
            return (((text,), size_of(text), None),)
        rule, end = self.tokenizer.rule, 0
        if rule and self._enough == self.short_characters and not self.tokenizer.plain.keeps_end:
            end = rule.cut_before(text, self._enough) if rule.allows(text) else 0
        if end and len(text) <= _KEPT_CHARACTERS:
            return (((text[:end],), size_of(text[:end]) + len(text) // 4, text),)
        if len(text) <= min(2 * self.short_characters, SEGMENT_CHARACTERS):
            return (((text,), size_of(text), None),)
        tokens = self.tokenizer.leading(text, self._room + 1)
        return (((tokens,), size_of(tokens), None),)

    def make(self, chunk: Chunk, tokens: Runs) -> Iterator[Made]:
        room = self._room
        if any(chunk.notes):
            short = [at for at in np.flatnonzero(tokens.lengths <= room).tolist() if chunk.notes[at]]
            if short:
                order = np.arange(len(tokens))
                order[short] = len(tokens) + np.arange(len(short))
                longer = (self.tokenizer.leading(chunk.notes[at], room + 1) for at in short)
                tokens = Runs.join([tokens, *longer]).select(order)
        lengths = tokens.lengths
        self.tally.update(truncated=int((lengths > room).sum()), empty=int((lengths == 0).sum()))
        kept = np.minimum(lengths, room)
        starts = tokens.bounds[1:] - kept if self.tokenizer.plain.keeps_end else tokens.bounds[:-1]
        yield self._frame(tokens, (starts, kept)).columns(), np.array(chunk.numbers)
