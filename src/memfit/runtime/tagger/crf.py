"""A linear-chain CRF over IOB2 tags, whose cost grows with the number of tags and not with its square.

A tag is a number: 0 is O, 2k + 1 begins an entity of label k, and 2k + 2 goes on with one. Only three
kinds of step have a score of their own: B-k to I-k, I-k to I-k, and any entity straight into another.
A step to I-k from anywhere else does not exist. Every sum is a log-sum-exp shifted by its own largest
term, so no score is too large.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from memfit.memory.buffers import Scratch
from memfit.models.weights import Floats
from memfit.runtime.tagger.packing import Packing, Places

_NEVER = np.float32(-1e30)
# Shares under e^-30 count as that much: smaller ones would end as subnormal floats, which are slow.
_LEAST_LOG, _LEAST_SHARE = np.float32(-30), np.float32(1e-20)
# Within these, no path's share is under e^-400 of the total, so plain products in float64 lose nothing.
_FEW_LABELS, _MILD_SCORES, _MILD_STEPS = 24, 75.0, 25.0


@dataclass(frozen=True)
class Lattice:
    """A number for each word and tag."""

    outside: Floats  # [row]
    entity: Floats  # [row, B or I, label]

    def at(self, tags: Places) -> Floats:
        inside = self.entity[np.arange(len(tags)), (tags - 1) % 2, (tags - 1) // 2]
        return np.where(tags == 0, self.outside, inside)


@dataclass(frozen=True)
class Steps:
    going_on: Floats  # [from B or I, label]
    touching: Floats  # one number


class Posterior:
    """The forward algorithm. It keeps each sum's shares, from which the marginals follow by products."""

    def __init__(self, packing: Packing, scores: Lattice, steps: Steps, scratch: Scratch) -> None:
        self._packing, self._scratch = packing, scratch
        words, _, labels = scores.entity.shape
        # Of the paths that reach a row: each entity tag's share of those in an entity; B-k's share of
        # those that could go on to I-k; and O's share of those that could go on to O, and to a B.
        self._of_entities, self._of_begin = scratch.take(words, 2, labels), scratch.take(words, labels)
        self._to_outside, self._to_begin = scratch.take(2, words)
        self._log_totals = np.zeros(packing.sentences)
        paths, spare = scratch.take(2, packing.sentences, 2, labels)
        to_begin = np.zeros(packing.sentences, np.float32)
        to_inside = scratch.take(packing.sentences, labels)
        to_inside[:] = _NEVER
        for start, end in packing.steps:
            now, count = slice(start, end), end - start
            entity, shares, outside = paths[:count], self._of_entities[now], scores.outside[now]
            np.add(scores.entity[now, 0], to_begin[:count, None], out=entity[:, 0])
            np.add(scores.entity[now, 1], to_inside[:count], out=entity[:, 1])
            top = entity.max(axis=(1, 2), keepdims=True)
            _exp(np.subtract(entity, top, out=shares))
            mass = shares.sum(axis=(1, 2), keepdims=True)
            shares /= mass
            in_entity = (np.log(mass) + top).ravel()
            # Paths are measured from their total so far, which is what a step to O starts from.
            lead = outside - in_entity
            total, touching = np.logaddexp(outside, in_entity), lead - steps.touching
            self._log_totals[:count] += total
            self._to_outside[now], self._to_begin[now] = lead, touching
            to_begin = np.logaddexp(outside, in_entity + steps.touching) - total

            entity += steps.going_on
            high = np.maximum(entity[:, 0], entity[:, 1], out=to_inside[:count])
            both = _exp(np.subtract(entity, high[:, None], out=spare[:count]))
            mass = np.add(both[:, 0], both[:, 1], out=both[:, 1])
            np.divide(both[:, 0], mass, out=self._of_begin[now])
            high -= total[:, None]
            high += np.log(mass, out=mass)
        for leads in (self._to_outside, self._to_begin):
            _exp(np.negative(np.logaddexp(0, -leads), out=leads))

    @property
    def log_total(self) -> float:
        """The logarithm of the sum over all paths, added up over the sentences."""
        return float(self._log_totals.sum())

    def marginals(self) -> tuple[Lattice, Steps]:
        """Each tag's probability at each word, and how often each step is expected. Call it once."""
        entity, of_begin = self._of_entities, self._of_begin
        outside, expected = self._scratch.take(len(entity)), self._scratch.take(*entity.shape[1:])
        expected[:] = touching = 0
        later = slice(0, 0)
        for start, end in reversed(self._packing.steps):
            count = later.stop - later.start
            now, going_on = slice(start, end), slice(start, start + count)
            # The probability that the next word is O (or that there is none), and that it is a B.
            next_outside, next_begin = np.ones(end - start, np.float32), np.zeros(end - start, np.float32)
            next_outside[:count], next_begin[:count] = outside[later], entity[later, 0].sum(axis=1)
            outside[now] = next_outside * self._to_outside[now] + next_begin * self._to_begin[now]
            next_begin *= 1 - self._to_begin[now]
            touching += next_begin.sum()
            entity[now] *= (next_outside * (1 - self._to_outside[now]) + next_begin)[:, None, None]
            if count:
                inside = entity[later, 1]
                share = np.multiply(of_begin[going_on], inside, out=of_begin[going_on])
                entity[going_on, 0] += share
                expected[0] += share.sum(axis=0)
                entity[going_on, 1] += np.subtract(inside, share, out=share)
                expected[1] += share.sum(axis=0)
            np.maximum(entity[now], _LEAST_SHARE, out=entity[now])
            np.maximum(outside[now], _LEAST_SHARE, out=outside[now])
            later = now
        return Lattice(outside, entity), Steps(expected, np.array([touching], np.float32))


def _is_mild(scores: Lattice, steps: Steps) -> bool:
    limits = (
        (scores.outside, _MILD_SCORES),
        (scores.entity, _MILD_SCORES),
        (steps.going_on, _MILD_STEPS),
        (steps.touching, _MILD_STEPS),
    )
    return scores.entity.shape[2] <= _FEW_LABELS and all(abs(part).max() <= most for part, most in limits)


def _by_products(packing: Packing, scores: Lattice, steps: Steps) -> tuple[float, Lattice, Steps]:
    """What `Posterior` gives, for few labels and mild scores, in an eighth of the array calls a step.

    Those calls are what a small batch's time goes into, and more ranks do not make them fewer.
    """
    words, _, labels = scores.entity.shape
    begins, insides = np.arange(1, 1 + labels), np.arange(1 + labels, 1 + 2 * labels)
    moves = np.zeros((1 + 2 * labels,) * 2)  # [from, to]: O, then each B, then each I
    moves[:, 0] = moves[0, begins] = 1
    moves[1:, begins] = np.exp(float(steps.touching[0]))
    moves[begins, insides], moves[insides, insides] = np.exp(steps.going_on, dtype=np.float64)
    weights = np.exp(np.column_stack((scores.outside, scores.entity.reshape(words, -1))), dtype=np.float64)
    ahead, behind, masses = np.empty_like(weights), np.ones_like(weights), np.empty((words, 1))
    ahead[: packing.sentences], before = moves[0], 0
    for start, end in packing.steps:
        now = ahead[start:end]
        if start:
            np.dot(ahead[before : before + end - start], moves, out=now)
        now *= weights[start:end]
        now /= np.add.reduce(now, 1, None, masses[start:end], keepdims=True)
        before = start
    weights /= masses
    for (start, end), (before, _) in pairwise(reversed(packing.steps)):
        now = weights[start:end]
        now *= behind[start:end]
        np.dot(now, moves.T, out=behind[before : before + end - start])
    taken = moves * (ahead[packing.previous].T @ weights[packing.sentences :])
    ahead *= behind
    shares = np.maximum(ahead, _LEAST_SHARE, out=ahead).astype(np.float32)
    going_on = np.array((taken[begins, insides], taken[insides, insides]), np.float32)
    return (
        float(np.log(masses).sum()),
        Lattice(shares[:, 0], shares[:, 1:].reshape(words, 2, labels)),
        Steps(going_on, np.array([taken[1:, begins].sum()], np.float32)),
    )


def loss(
    packing: Packing, scores: Lattice, steps: Steps, tags: Places, scratch: Scratch
) -> tuple[float, Lattice, Steps]:
    """The negative log-likelihood of a legal path, summed over the sentences, and its gradients."""
    if _is_mild(scores, steps):
        log_total, d_scores, d_steps = _by_products(packing, scores, steps)
    else:
        posterior = Posterior(packing, scores, steps, scratch)
        log_total, (d_scores, d_steps) = posterior.log_total, posterior.marginals()
    earlier, later = tags[packing.previous], tags[packing.sentences :]
    continued = earlier[(later > 0) & (later % 2 == 0)] - 1
    going_on, touches = (continued % 2, continued // 2), int(((earlier > 0) & (later % 2 == 1)).sum())
    gold = scores.at(tags).sum(dtype=np.float64) + steps.going_on[going_on].sum(dtype=np.float64)
    inside = np.flatnonzero(tags)
    d_scores.outside[tags == 0] -= 1
    d_scores.entity[inside, (tags[inside] - 1) % 2, (tags[inside] - 1) // 2] -= 1
    np.subtract.at(d_steps.going_on, going_on, 1)
    d_steps.touching[0] -= touches
    return log_total - float(gold) - touches * float(steps.touching[0]), d_scores, d_steps


def best_path(packing: Packing, scores: Lattice, steps: Steps, scratch: Scratch) -> Places:
    """Viterbi's: the tag of each row."""
    words, _, labels = scores.entity.shape
    # The best tag at a row, if the next word is O or there is none; if it is a B; and if it is I-k.
    before_outside, before_begin = np.empty((2, words), np.intp)
    was_inside: NDArray[np.bool_] = scratch.take(words, -(-labels // 4)).view(np.bool_)[:, :labels]
    paths, to_inside = scratch.take(packing.sentences, 2, labels), scratch.take(packing.sentences, labels)
    to_inside[:], to_begin = _NEVER, np.zeros(packing.sentences, np.float32)
    for start, end in packing.steps:
        now, count = slice(start, end), end - start
        entity, outside = paths[:count], scores.outside[now]
        np.add(scores.entity[now, 0], to_begin[:count, None], out=entity[:, 0])
        np.add(scores.entity[now, 1], to_inside[:count], out=entity[:, 1])
        flat = entity.reshape(count, -1)
        place, top = flat.argmax(axis=1), flat.max(axis=1)
        tag, touching, best = (
            1 + 2 * (place % labels) + place // labels,
            top + steps.touching,
            np.maximum(outside, top),
        )
        before_outside[now], before_begin[now] = tag * (top > outside), tag * (touching > outside)
        to_begin = np.maximum(outside, touching) - best
        entity += steps.going_on
        np.greater(entity[:, 1], entity[:, 0], out=was_inside[now])
        np.maximum(entity[:, 0], entity[:, 1], out=to_inside[:count])
        to_inside[:count] -= best[:, None]
    tags, following = before_outside, np.empty(0, np.intp)
    for start, end in reversed(packing.steps):
        rows = np.arange(start, start + len(following))
        continued = following - 1 + was_inside[rows, (following - 1) // 2]
        tags[rows] = np.where(following % 2, before_begin[rows], np.where(following, continued, tags[rows]))
        following = tags[start:end]
    return tags


def _exp(logs: Floats) -> Floats:
    return np.exp(np.maximum(logs, _LEAST_LOG, out=logs), out=logs)
