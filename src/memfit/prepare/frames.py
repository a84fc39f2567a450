"""Putting special tokens around runs of tokens, and cutting long runs into windows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from memfit.prepare.output import Column, Lists
from memfit.tokenize.runs import Ints, Runs, bounds_of
from memfit.tokenize.tokenizer import Template

GROUP_TOKENS = 128 << 10

Stretches = tuple[Ints, Ints]  # for each row: where its tokens start in the flat array, and how many


@dataclass(frozen=True)
class Framed:
    runs: Runs
    types: Ints | None
    text_starts: list[Ints]  # for each text, where it begins in each row

    def columns(self) -> dict[str, Column]:
        ids, bounds = self.runs.ids, self.runs.bounds
        columns: dict[str, Column] = {"input_ids": Lists(ids, bounds)}
        if self.types is not None:
            columns["token_type_ids"] = Lists(self.types, bounds)
        return columns | {"attention_mask": Lists(np.ones(len(ids), np.int8), bounds)}


def frame(
    template: Template,
    tokens: Runs,
    texts: Sequence[Stretches],
    with_types: bool,
    blank: tuple[int, int] = (0, 0),
) -> Framed:
    """Rows of one text or of two. A special token's span is `blank`."""
    ids, types = template.layouts[len(texts) - 1]
    count, places = len(texts[0][0]), np.flatnonzero(ids < 0)
    spans = tokens.spans
    if spans is not None:
        spans = np.concatenate((spans, np.full((len(ids), 2), blank, np.int32)))
    source = Runs(np.concatenate((tokens.ids, ids), dtype=np.int32), tokens.bounds, spans)
    starts = np.tile(len(tokens.ids) + np.arange(len(ids)), (count, 1))
    lengths = np.ones_like(starts)
    for place, (text_starts, text_lengths) in zip(places, texts, strict=True):
        starts[:, place], lengths[:, place] = text_starts, text_lengths
    parts = source.take(starts.ravel(), lengths.ravel())
    rows = Runs(parts.ids, parts.bounds[:: len(ids)], parts.spans)
    token_types = None
    if with_types and types.any():
        token_types = np.repeat(np.tile(types, count), lengths.ravel())
    elif with_types:
        token_types = np.zeros(len(rows.ids), np.int8)
    return Framed(
        rows, token_types, [parts.bounds[place : -1 : len(ids)] - rows.bounds[:-1] for place in places]
    )


class Windows:
    """Cuts runs into windows that overlap as `transformers`' do. A run may go on in the next chunk."""

    def __init__(self, overlap: int) -> None:
        self._overlap = overlap
        self._carried: Runs | None = None

    def continued(self, runs: Runs) -> Runs:
        """With what the last chunk left over put before the first run."""
        carried, self._carried = self._carried, None
        if carried is None:
            return runs
        return Runs.join([carried, runs]).merged(np.delete(np.arange(len(runs) + 2), 1))

    def cut(self, runs: Runs, sizes: Ints, is_open: bool, costs: Ints) -> Iterator[tuple[Ints, Stretches]]:
        """Groups of windows: the run that each is from, and its tokens. `costs` adds to each one's size."""
        lengths, steps = runs.lengths, sizes - self._overlap
        counts = 1 - (-np.maximum(lengths - sizes, 0) // np.maximum(steps, 1))
        if is_open:
            counts[-1] -= 1
            done = counts[-1:] * steps[-1:]
            self._carried = runs.take(runs.bounds[-2:-1] + done, lengths[-1:] - done)
        owners = np.repeat(np.arange(len(runs)), counts)
        skipped = (np.arange(len(owners)) - bounds_of(counts)[owners]) * steps[owners]
        kept = np.minimum(sizes[owners], lengths[owners] - skipped)
        for group in groups(kept + costs[owners]):
            yield owners[group], (runs.bounds[owners[group]] + skipped[group], kept[group])


def groups(sizes: Ints) -> Iterator[slice]:
    """Neighbours that together are about GROUP_TOKENS, so that what is made of them stays small."""
    edges = np.flatnonzero(np.diff(bounds_of(sizes)[:-1] // GROUP_TOKENS, prepend=-1))
    return (slice(*pair) for pair in pairwise([*edges.tolist(), len(sizes)]))


def row_edges(numbers: Ints) -> Ints:
    """Where each row's parts begin among a chunk's, and where the last one's end."""
    return np.flatnonzero(np.diff(numbers, prepend=-1, append=-1))
