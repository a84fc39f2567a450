"""A covariate of categories as numbers, in the two ways that Chronos-2 was made for.

Each category has a code, and NaN stands for an empty cell, which is a category too.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from memfit.forecast.models.forecaster import Doubles


class Encoding(NamedTuple):
    codes: Doubles  # rising, with NaN last
    numbers: Doubles
    unseen: float

    def __call__(self, codes: Doubles) -> Doubles:
        at = self.codes.searchsorted(codes)
        is_seen = (self.codes[at] == codes) | np.isnan(codes)
        return np.where(is_seen, self.numbers[at], self.unseen)


def by_target(codes: Doubles, target: Doubles) -> Encoding:
    """Beside one target, a category stands for its mean there, with the overall mean as one more row."""
    is_known = ~np.isnan(target)
    mean = float(target[is_known].mean())
    seen, which = np.unique(np.append(codes[is_known], np.nan), return_inverse=True)
    counts = np.bincount(which[:-1], minlength=len(seen))
    above = np.bincount(which[:-1], target[is_known] - mean, len(seen))
    if (counts > 0).sum() == 1:  # it says nothing, and rounding must not make it seem to
        above[:] = 0
    return Encoding(seen, mean + above / (1 + counts), mean)


def by_rank(codes: Doubles, labels: Sequence[str]) -> Encoding:
    """Beside several targets, it stands for its place in the sorted `labels`, whose `codes` rise."""
    try:
        order = np.argsort(np.array(labels, np.float64), kind="stable").tolist()
    except ValueError:
        order = sorted(range(len(labels)), key=labels.__getitem__)
    ranks = np.append(np.argsort(order), len(labels)).astype(np.float64)
    return Encoding(np.append(codes, np.nan), ranks, np.nan)
