"""`--task pack`: texts joined, each with its special tokens, and cut into full blocks."""

from collections.abc import Iterable, Iterator

import numpy as np

from memfit.prepare import tokenizing
from memfit.prepare.chunks import Chunk, Part, size_of
from memfit.prepare.frames import Framed, row_edges
from memfit.prepare.recipe import Made, Recipe
from memfit.prepare.tokenizing import BulkTokenizer
from memfit.tables.rows import Row
from memfit.tokenize.runs import Runs


class PackRecipe(Recipe):
    name = "pack"
    counts = ("empty", "dropped_tokens")
    mixes_rows = True

    def load(self, tokenizer: BulkTokenizer) -> None:
        super().load(tokenizer)
        self.short_characters = tokenizing.SEGMENT_CHARACTERS
        ids, _ = self._template.layouts[0]
        self._before, self._after = np.split(ids[ids >= 0], [self._template.before_single])
        if len(ids) == 1 and (end := self.special_id("eos_token")) is not None:
            self._after = np.array([end])  # or nothing would show where a text ends

    def parts(self, row: Row) -> Iterable[Part]:
        return (
            ((piece,), size_of(piece), None) for piece, _ in self.tokenizer.segments(row.fields["text"] or "")
        )

    def make(self, chunk: Chunk, tokens: Runs) -> Iterator[Made]:
        self.tally["empty"] += chunk.pieces.count("")
        edges = row_edges(np.array(chunk.numbers))
        texts, has_text = tokens.merged(edges), np.array([piece != "" for piece in chunk.pieces])[edges[:-1]]
        source = np.concatenate((tokens.ids, self._before, self._after), dtype=np.int32)
        starts = np.full((len(texts), 3), [len(tokens.ids), 0, len(tokens.ids) + len(self._before)])
        lengths = np.outer(has_text, [len(self._before), 0, len(self._after)])
        starts[:, 1], lengths[:, 1] = texts.bounds[:-1], texts.lengths
        lengths[0, 0] *= not chunk.serial
        lengths[-1, 2] *= not chunk.is_open
        joined = Runs.one(source).take(starts.ravel(), lengths.ravel()).ids
        joined = np.concatenate((np.array(self.carried, np.int32), joined))
        full = len(joined) // self.max_length * self.max_length
        self.carried = joined[full:].tolist()
        self.tally["dropped_tokens"] = len(self.carried)  # unless more text follows
        if full:
            blocks = Runs(joined[:full], np.arange(0, full + 1, self.max_length))
            types = np.zeros(full, np.int8) if self.files.gives_token_types else None
            yield Framed(blocks, types, []).columns(), np.empty(0)
