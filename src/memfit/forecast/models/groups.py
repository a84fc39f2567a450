"""Chronos-2 over groups: series that see each other, such as a target and its covariates.

A layer attends along each series, and then across a group at each position. Only the tokens' states are held
for the whole group. The rest is done in tiles, which the threads share: first of whole series, then of whole
positions. A patch with no known point is never seen by another, so it gets no token, and nothing is masked.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from memfit.forecast.models.attention import Rotation, attend_in_runs
from memfit.forecast.models.chronos import scale_of
from memfit.forecast.models.chronos2 import Chronos2
from memfit.forecast.models.forecaster import Doubles
from memfit.forecast.models.workspace import Workspace
from memfit.forecast.request import ForecastRequest
from memfit.memory.buffers import allocate
from memfit.models.weights import Floats

Indexes = NDArray[np.intp]
Tile = Callable[[Workspace], None]

UNKNOWN: Final[Doubles] = np.empty(0)  # the future of a target, or of a covariate that is past-only
_INDEX_BYTES, _MEMBER_BYTES = 128, 1024  # what is kept track of for a token, and for a series


@dataclass(frozen=True)
class JointSeries:
    """Its series all end at the same step, and have NaN where a value is not known."""

    histories: Sequence[Doubles]  # the targets' first
    futures: Sequence[Doubles]  # each has at most a horizon of steps
    targets: int = 1


class Crew(NamedTuple):
    """The threads. `share` returns once they have done all the tiles."""

    share: Callable[[list[Tile]], None]
    threads: int
    tile_rows: int


def group_bytes(
    model: Chronos2, rows: int, series: int, members: int, points: int, request: ForecastRequest
) -> int:
    """What `forecast_groups` holds for a wave of so many rows and series, and groups of up to `members`.

    The workspaces, the histories and the results are apart.
    """
    traits, levels = model.traits, len(model.levels)
    steps = model.future_tokens(min(request.horizon, traits.pass_steps)) * model.patch
    held = rows * (4 * model.width + _INDEX_BYTES) + series * (4 * levels * steps + _MEMBER_BYTES)
    if request.horizon > traits.pass_steps:  # one group at a time is unrolled
        longest = min(traits.context, points + request.horizon)
        paths = len(model.paths) * (8 * longest + 4 * levels * steps + _MEMBER_BYTES)
        held += members * (paths + 2 * 8 * levels * steps)
    return held + model.spare_bytes(request)


def forecast_groups(
    model: Chronos2, crew: Crew, groups: Sequence[JointSeries], request: ForecastRequest
) -> list[Doubles]:
    """For each group, the median and then `request.levels`, as [target, 1 + levels, horizon]."""
    first = _Pass(model, crew, groups, min(request.horizon, model.traits.pass_steps))
    results, start = [], 0
    for group in groups:
        result = np.empty((group.targets, 1 + len(request.levels), request.horizon))
        quantiles = map(first.quantiles, range(start, start + len(group.histories)))
        for done, found in _unroll(model, crew, group, quantiles, request.horizon):
            for own, known in zip(result, found, strict=False):
                own[:, done : done + known.shape[1]] = model.between((0.5, *request.levels), known)
        results.append(result)
        start += len(group.histories)
    return results


def _unroll(
    model: Chronos2, crew: Crew, group: JointSeries, first: Iterator[Doubles], horizon: int
) -> Iterator[tuple[int, Iterator[Doubles]]]:
    """Each pass's first step, and its quantiles for each series.

    A path goes on with one quantile of every series, or with a covariate's own values where those are known.
    """
    step, members = model.traits.pass_steps, range(len(group.histories))
    if horizon <= step:
        yield 0, first
        return
    last, paths = list(first), [list(group.histories) for _ in model.paths]
    yield 0, iter(last)
    for done in range(step, horizon, step):
        for at in members:
            more, known = model.between(model.paths, last[at]), group.futures[at][done - step : done]
            np.copyto(more[:, : len(known)], known, where=~np.isnan(known))
            for path, own in zip(paths, more, strict=True):
                path[at] = np.concatenate([path[at], own])[-model.traits.context :].copy()
        futures = [future[done:] for future in group.futures]
        passes = [
            _Pass(model, crew, [JointSeries(path, futures)], min(step, horizon - done)) for path in paths
        ]
        wanted = members if done + step < horizon else islice(members, group.targets)
        last = [model.pool(np.stack([one.quantiles(at) for one in passes])) for at in wanted]
        del passes
        yield done, iter(last)


class _Pass:
    """Making one runs the model."""

    def __init__(self, model: Chronos2, crew: Crew, groups: Sequence[JointSeries], steps: int) -> None:
        self._model, self._steps, self._future = model, steps, model.future_tokens(steps)
        series = [pair for group in groups for pair in zip(group.histories, group.futures, strict=True)]
        self._scales = [scale_of(history) for history, _ in series]
        floats = len(series) * self._future * len(model.levels) * model.patch
        self._outputs = allocate(floats).reshape(len(series) * self._future, -1)
        _Tokens(model, groups, steps, self._scales).run(crew, self._outputs)

    def quantiles(self, series: int) -> Doubles:
        """As [level, step]."""
        model, (middle, spread) = self._model, self._scales[series]
        by_patch = self._outputs[series * self._future :][: self._future].astype(np.float64)
        by_level = by_patch.reshape(self._future, -1, model.patch).transpose(1, 0, 2)
        wide = by_level.reshape(len(model.levels), -1)[:, : self._steps]
        return (np.sinh(wide) if model.squashes else wide) * spread + middle


class _Tokens:
    """A row for each: series after series, and in each its past, its register and its future."""

    def __init__(
        self, model: Chronos2, groups: Sequence[JointSeries], steps: int, scales: list[tuple[float, float]]
    ) -> None:
        self._model, self._steps, self._scales = model, steps, scales
        self._future = model.future_tokens(steps)
        self._series = [pair for one in groups for pair in zip(one.histories, one.futures, strict=True)]
        ahead, positions, places, start = model.has_register + self._future, [], [], 0
        for group in groups:
            longest = -(-max(map(len, group.histories)) // model.patch)
            for history in group.histories:
                is_seen = np.append(~np.isnan(self._patches(history)).all(axis=1), np.ones(ahead, bool))
                positions.append(np.flatnonzero(is_seen) + longest + ahead - len(is_seen))
                places.append(positions[-1] + start)
            start += longest + ahead
        self._lengths: Indexes = np.array(list(map(len, positions)))
        self._starts: Indexes = np.append(0, np.cumsum(self._lengths))
        self._positions = np.concatenate(positions).astype(np.float32)
        self._places: Indexes = np.concatenate(places)  # equal for the tokens that see each other
        self._states = allocate(len(self._places) * model.width).reshape(-1, model.width)

    def run(self, crew: Crew, outputs: Floats) -> None:
        """`outputs` gets a row for each future token."""
        along, last = list(_tiles(self._lengths, crew)), self._model.layers - 1
        across = self._by_place(np.arange(len(self._places)), crew)
        futures: Indexes = (self._starts[1:, None] - np.arange(self._future, 0, -1)).ravel()
        for number in range(self._model.layers):
            block = f"encoder.block.{number}.layer"
            crew.share([partial(self._along, block, not number, some) for some in along])
            if number == last:  # no other token is looked at again
                across = self._by_place(futures, crew)
            ending = partial(self._finish, futures, outputs) if number == last else self._put_back
            crew.share([partial(self._across, block, rows, lengths, ending) for rows, lengths in across])

    def _by_place(self, rows: Indexes, crew: Crew) -> list[tuple[Indexes, Indexes]]:
        """Each tile's rows, and how many of them are at each of its places."""
        rows = rows[np.argsort(self._places[rows], kind="stable")]
        lengths = np.unique(self._places[rows], return_counts=True)[1]
        starts = np.append(0, np.cumsum(lengths))
        return [
            (rows[starts[some.start] : starts[some.stop]], lengths[some]) for some in _tiles(lengths, crew)
        ]

    def _along(self, block: str, is_first: bool, series: slice, work: Workspace) -> None:
        model, rows = self._model, slice(self._starts[series.start], self._starts[series.stop])
        if is_first:
            with work.frame():
                self._embed(work, series, self._states[rows])
        rotation = Rotation(work, self._positions[rows], model.head_width, model.rotary_base)
        self._attend(work, f"{block}.0", self._states[rows], self._lengths[series], rotation)

    def _across(
        self,
        block: str,
        rows: Indexes,
        lengths: Indexes,
        ending: Callable[[Workspace, Indexes, Floats], None],
        work: Workspace,
    ) -> None:
        states = work.gather(self._states, rows)
        self._attend(work, f"{block}.1", states, lengths, None)
        self._model.feed_forward(work, f"{block}.2", "mlp", states)
        ending(work, rows, states)

    def _put_back(self, work: Workspace, rows: Indexes, states: Floats) -> None:
        self._states[rows] = states

    def _finish(
        self, futures: Indexes, outputs: Floats, work: Workspace, rows: Indexes, states: Floats
    ) -> None:
        work.rms_norm("encoder.final_layer_norm", states, self._model.epsilon, out=states)
        outputs[futures.searchsorted(rows)] = work.residual_block("output_patch_embedding", states)

    def _attend(
        self, work: Workspace, layer: str, states: Floats, lengths: Indexes, rotation: Rotation | None
    ) -> None:
        with work.frame():
            normed = work.rms_norm(f"{layer}.layer_norm", states, self._model.epsilon)
            query, key, value = (work.linear(f"{layer}.self_attention.{role}", normed) for role in "qkv")
            if rotation:
                rotation.apply(query, key)
            attend_in_runs(query, key, value, self._model.head_width, lengths.tolist())
            work.add_linear(f"{layer}.self_attention.o", query, states)

    def _embed(self, work: Workspace, series: slice, states: Floats) -> None:
        model, future = self._model, self._future
        patches = work.take(len(states), model.channels, model.patch)
        patches[:] = 0
        ends = np.cumsum(self._lengths[series])
        for (history, known), (middle, spread), end, length in zip(
            self._series[series], self._scales[series], ends, self._lengths[series], strict=True
        ):
            ahead, known = np.full(future * model.patch, np.nan), known[: self._steps]
            ahead[: len(known)] = known
            points = np.concatenate([self._patches(history), ahead.reshape(future, -1)])
            times = np.arange(ahead.size - points.size, ahead.size).reshape(points.shape) / model.time_scale
            points = (points - middle) / spread
            points, is_known = np.arcsinh(points) if model.squashes else points, ~np.isnan(points)
            channels = np.stack([times, np.where(is_known, points, 0), is_known], axis=1)
            past = channels[:-future][is_known[:-future].any(axis=1)]
            patches[end - length :][: len(past)], patches[end - future : end] = past, channels[-future:]
        states[:] = work.residual_block("input_patch_embedding", patches.reshape(len(patches), -1))
        if model.has_register:
            states[ends - future - 1] = work.tensor("shared.weight")[1]

    def _patches(self, history: Doubles) -> Doubles:
        padding = np.full(-len(history) % self._model.patch, np.nan)
        return np.concatenate([padding, history]).reshape(-1, self._model.patch)


def _tiles(lengths: Indexes, crew: Crew) -> Iterator[slice]:
    """Neighbouring runs of rows, in tiles of about one size, and as many for each thread."""
    total = int(lengths.sum())
    size = total / (-(-total // (crew.tile_rows * crew.threads)) * crew.threads)
    first = used = 0
    for at, length in enumerate(lengths.tolist()):
        if used >= size or used + length > crew.tile_rows:
            yield slice(first, at)
            first, used = at, 0
        used += length
    yield slice(first, len(lengths))
