"""Many runs of tokens in one flat array, so that there is no Python object for each."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[Any]


def bounds_of(lengths: Ints) -> Ints:
    """Where runs of these lengths begin when laid end to end, and where the last one ends."""
    bounds = np.zeros(len(lengths) + 1, np.intp)
    np.cumsum(lengths, out=bounds[1:])
    return bounds


def ranges(starts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
    """All of `range(start, start + length)`, one after the other; and the bounds of each among them."""
    bounds = bounds_of(lengths)
    places = np.repeat(starts - bounds[:-1], lengths)
    places += np.arange(len(places))
    return places, bounds


@dataclass(frozen=True, slots=True, eq=False)
class Runs:
    ids: NDArray[np.int32]
    bounds: Ints  # run n is ids[bounds[n] : bounds[n + 1]]
    # Two numbers for each token, where they were asked for: its start and end in characters of its text.
    spans: NDArray[np.int32] | None = None

    @classmethod
    def one(cls, ids: Any, spans: Any = None) -> "Runs":
        kept = None if spans is None else np.ascontiguousarray(spans, np.int32)
        return cls(np.ascontiguousarray(ids, np.int32), np.array([0, len(ids)]), kept)

    @classmethod
    def of_encodings(cls, encodings: Sequence[Any], with_spans: bool) -> "Runs":
        bounds = bounds_of(np.fromiter(map(len, encodings), np.intp, len(encodings)))
        ids = np.fromiter(chain.from_iterable(each.ids for each in encodings), np.int32, bounds[-1])
        if not with_spans:
            return cls(ids, bounds)
        pairs = chain.from_iterable(each.offsets for each in encodings)
        return cls(
            ids, bounds, np.fromiter(chain.from_iterable(pairs), np.int32, 2 * len(ids)).reshape(-1, 2)
        )

    @classmethod
    def join(cls, parts: Sequence["Runs"]) -> "Runs":
        if len(parts) == 1:
            return parts[0]
        spans = [part.spans for part in parts if part.spans is not None]
        return cls(
            np.concatenate([part.ids for part in parts]),
            bounds_of(np.concatenate([part.lengths for part in parts])),
            np.concatenate(spans) if spans else None,
        )

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def lengths(self) -> Ints:
        return self.bounds[1:] - self.bounds[:-1]

    def take(self, starts: Ints, lengths: Ints) -> "Runs":
        """New runs, from these stretches of the flat array."""
        places, bounds = ranges(starts, lengths)
        return Runs(self.ids.take(places), bounds, None if self.spans is None else self.spans.take(places, 0))

    def select(self, runs: Ints) -> "Runs":
        return self.take(self.bounds[runs], self.lengths[runs])

    def merged(self, bounds: Ints) -> "Runs":
        """With the runs from each of `bounds` up to the next made one."""
        return Runs(self.ids, self.bounds[bounds], self.spans)

    def shift(self, by: Ints) -> None:
        """Move the spans of each run by its own number of characters."""
        if self.spans is not None:
            # Both halves at once: no sum overflows into the other half.
            self.spans.view(np.int64)[:, 0] += np.repeat(by.astype(np.int64) * ((1 << 32) + 1), self.lengths)
