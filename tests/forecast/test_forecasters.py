"""The forecasters' arithmetic against independent answers, and their buffers against their plans."""

import json
import random
import shutil
import tracemalloc
from contextlib import closing

import numpy as np
import pytest

import memfit
from memfit.forecast.models import groups as grouping
from memfit.forecast.models.choice import read_forecaster
from memfit.forecast.models.footprint import Costs
from memfit.forecast.models.groups import JointSeries
from memfit.forecast.models.runner import ForecastRunner
from memfit.forecast.request import ForecastRequest
from memfit.models.folder import ModelFolder
from memfit.models.weights import Weights
from memfit.runtime.runner import Layout
from support.forecasters import FAMILIES, PUBLISHED, chronos_answer, make_forecaster, shared, wave


def runner(model, request, context=None, resident=True, threads=1, rows=512, members=1):
    folder = ModelFolder(model, None)
    forecaster = read_forecaster(folder)
    costs = Costs(forecaster, context or forecaster.traits.context, request, members, members)
    layout = Layout(resident, threads, max(rows, costs.longest))
    return closing(ForecastRunner(costs, layout, Weights(folder.fetch_weights(folder.weight_files()))))


def forecasts(model, histories, request, **how):
    with runner(model, request, **how) as running:
        return [result for _, result in running.run(enumerate(histories), request, len(histories))]


def levels_of(family):
    """For a level between its own, Bolt's pipeline sorts them all, and random weights give no order."""
    return () if family == "timer" else (0.1, 0.3 if family == "bolt" else 0.33, 0.9)


def with_gaps(history):
    history = history.copy()
    history[9:30] = history[-2:] = np.nan
    return history


@pytest.mark.parametrize("family", FAMILIES)
def test_matches_the_independent_answer(family, tmp_path_factory):
    model, answer = shared(family, tmp_path_factory)
    histories = [wave(points, points) for points in (597, 3, 40, 38, 96)] + [with_gaps(wave(70))]
    for horizon in (5, 53):
        request = ForecastRequest(horizon, levels_of(family), samples=6, seed=3)
        for history, ours in zip(histories, forecasts(model, histories, request), strict=True):
            if family in ("sundial", "timer"):
                known = ~np.isnan(history)
                history = np.interp(np.arange(len(history)), np.flatnonzero(known), history[known])
            theirs = answer(history, horizon, request.levels, samples=6, seed=3)
            np.testing.assert_allclose(ours, theirs, atol=2e-3, rtol=2e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_neither_batch_mates_nor_the_plan_matter(family, tmp_path_factory):
    model, request = shared(family, tmp_path_factory)[0], ForecastRequest(30, levels_of(family), samples=5)
    histories = [with_gaps(wave(50)), *(wave(points, points) for points in (50, 2, 200, 49, 17))]
    together = forecasts(model, histories, request, context=200)
    for how in ({"resident": False, "rows": 1}, {"threads": 3}):
        backwards = forecasts(model, histories[::-1], request, context=200, **how)[::-1]
        np.testing.assert_allclose(backwards, together, atol=5e-4, rtol=5e-5)
    led_by_gaps = np.concatenate([np.full(21, np.nan), histories[1]])
    np.testing.assert_allclose(forecasts(model, [led_by_gaps], request)[0], together[1], atol=5e-4, rtol=5e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_flat_series_and_extreme_scales(family, tmp_path_factory):
    model, request, history = (
        shared(family, tmp_path_factory)[0],
        ForecastRequest(26, levels_of(family)),
        wave(48),
    )
    flat_at_the_end = np.concatenate([history[:5], np.full(24, 0.1)])
    given = [np.full(30, 0.1), np.array([7.0]), np.array([-3, np.nan, -3]), flat_at_the_end, history * 1e90]
    *flats, almost, huge, plain, lifted = forecasts(model, [*given, history, history + 1e11], request)
    assert [set(one.ravel()) for one in flats] == [{0.1}, {7}, {-3}]
    assert np.isfinite(almost).all() and np.isfinite(huge).all()
    if family != "sundial":  # whose noise follows the points
        np.testing.assert_allclose(lifted - 1e11, plain, atol=0.02)
        np.testing.assert_allclose(huge / 1e90, plain, atol=0.02)


def test_the_seed_chooses_the_samples(tmp_path_factory):
    model = shared("sundial", tmp_path_factory)[0]
    first, again, other = (
        forecasts(model, [wave(40)], ForecastRequest(9, seed=seed))[0] for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again) and np.abs(first - other).max() > 0.1


@pytest.mark.parametrize("family", FAMILIES)
def test_any_tile_stays_inside_its_plan(family, tmp_path_factory):
    """The workspace raises if it is outgrown, and tracemalloc sees every other array."""
    model, rng = shared(family, tmp_path_factory)[0], random.Random(0)
    for _ in range(4):
        context, rows = rng.choice([2, 30, 600]), rng.choice([1, 64, 1024])
        most = ForecastRequest(rng.choice([1, 12, 13, 30]), levels_of(family), rng.choice([1, 20, 70]))
        request = ForecastRequest(rng.choice([1, most.horizon]), most.levels, most.samples)  # as in a server
        lengths = rng.choice([[2] * 70, [context] * 8, [rng.randint(2, context) for _ in range(12)]])
        histories = [wave(length) for length in lengths]
        with runner(model, most, context, rows=rows) as running:
            costs, layout = running.costs, Layout(True, 1, max(rows, running.costs.longest))
            tracemalloc.start()
            done = sum(1 for _ in running.run(enumerate(histories), request, len(histories)))
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert done == len(histories)
        assert peak < sum(costs.running(layout).values()) - 4 * costs.scratch_floats(layout)


def random_group(rng, members, context, horizon):
    histories = [wave(rng.choice([context, rng.randint(2, context)]), at) for at in range(members)]
    targets = rng.randint(1, members)
    futures = [wave(rng.choice([0, horizon, horizon // 2]) * (at >= targets)) for at in range(members)]
    return JointSeries([with_gaps(one) if len(one) > 40 else one for one in histories], futures, targets)


def test_a_group_depends_on_neither_its_batch_mates_nor_the_plan(tmp_path_factory):
    model, rng, request = (
        shared("chronos2", tmp_path_factory)[0],
        random.Random(0),
        ForecastRequest(14, (0.2,)),
    )
    given = [random_group(rng, members, 90, 14) for members in (2, 7, 3)]
    given.insert(1, wave(30))
    alone = [forecasts(model, [one], request, members=7, rows=1024)[0] for one in given]
    for how in ({"rows": 1024}, {"resident": False, "rows": 1}, {"threads": 3, "rows": 64}):
        together = forecasts(model, given, request, context=90, members=7, **how)
        for ours, wanted in zip(together, alone, strict=True):
            np.testing.assert_allclose(ours, wanted, atol=5e-4)


def test_any_wave_of_groups_stays_inside_its_plan(tmp_path_factory, monkeypatch):
    """Its mapped buffers become arrays, so that tracemalloc sees them too."""
    monkeypatch.setattr(grouping, "allocate", lambda count: np.zeros(count, np.float32))
    model, rng = shared("chronos2", tmp_path_factory)[0], random.Random(0)
    for members, context, horizon, rows in [
        (60, 600, 12, 64),
        (300, 2, 1, 1),
        (30, 30, 25, 1),
        (2, 9, 5, 1024),
    ]:
        request, count = ForecastRequest(horizon, (0.1, 0.9)), 5 if members == 60 else max(1, 200 // members)
        with runner(model, request, context, rows=rows, members=members) as running:
            groups = (random_group(rng, members, context, horizon) for _ in range(count))
            tracemalloc.start()
            done = sum(1 for _ in running.run(enumerate(groups), request, count))
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            planned = running.costs.running(running.layout)[f"a group of {members} series"]
        assert done == count and peak < planned


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("bolt", {"dense_act_fn": "gelu"}, "only where the activation is a plain relu"),
        ("bolt", {"architectures": ["T5ForConditionalGeneration"]}, "not a forecaster that memfit runs"),
        ("bolt", {"chronos_config": {"input_patch_size": 4, "quantiles": [{}]}}, "the quantiles rise"),
        ("chronos2", {"d_ff": 64}, "are from different models"),
        ("timer", {"output_token_lens": [12, 24]}, "has one length"),
        ("sundial", {"flow_loss_depth": 3}, "has no tensor flow_loss.net.res_blocks.2"),
    ],
)
def test_a_model_that_is_not_what_it_says(family, change, message, tmp_path, tmp_path_factory):
    model = shutil.copytree(shared(family, tmp_path_factory)[0], tmp_path / "model")
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | change))
    with pytest.raises(memfit.InputError, match=message):
        forecasts(model, [wave(9)], ForecastRequest(1))


@pytest.mark.parametrize(
    ("name", "horizon"),
    [
        ("amazon/chronos-bolt-tiny", 70),
        pytest.param("amazon/chronos-bolt-small", 70, marks=pytest.mark.slow),
        pytest.param("amazon/chronos-2", 1030, marks=pytest.mark.slow),
    ],
)
def test_published_chronos(name, horizon):
    from chronos import BaseChronosPipeline

    histories, request = [with_gaps(wave(100)), wave(5)], ForecastRequest(horizon, (0.1, 0.33, 0.9))
    ours, pipeline = forecasts(name, histories, request), BaseChronosPipeline.from_pretrained(name)
    theirs = [chronos_answer(pipeline, history, horizon, request.levels) for history in histories]
    np.testing.assert_allclose(ours, theirs, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["sundial", "timer"])
def test_at_the_published_size(family, tmp_path):
    answer, request = make_forecaster(tmp_path, family, PUBLISHED), ForecastRequest(800, levels_of(family))
    np.testing.assert_allclose(
        forecasts(tmp_path, [wave(500)], request)[0], answer(wave(500), 800, request.levels), atol=2e-3
    )
