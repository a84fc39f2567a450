"""A forecaster from `memfit.load`."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch

import memfit
from support.forecasters import FAMILIES, shared, wave


@pytest.fixture(scope="module")
def bolt(tmp_path_factory):
    return shared("bolt", tmp_path_factory)


def test_each_call_gives_the_makers_forecast(bolt):
    folder, answer = bolt
    series = [wave(30 + 4 * at, at) for at in range(5)]
    model = memfit.load(folder, context=42, quantiles=[0.2])
    for horizon, levels in ((15, None), (3, (0.1, 0.9))):
        found = model.predict(iter(series), horizon=horizon, quantiles=levels)
        for history, result in zip(series, found, strict=True):
            assert list(result) == ["forecast", *(f"q{level}" for level in levels or [0.2])]
            wanted = answer(history[-42:], horizon, levels or (0.2,))
            np.testing.assert_allclose(list(result.values()), wanted, atol=1e-3)
    assert (model.max_length, model.dimension, model.counts["truncated"]) == (42, None, 2)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_smallest_budget_and_a_pickle_give_the_commands_rows(family, tmp_path_factory):
    folder, options = shared(family, tmp_path_factory)[0], {"horizon": 5, "seed": 3}
    table = pd.DataFrame({"time": range(40), "a": wave(40, 1), "b": wave(40, 2)})
    wanted = memfit.forecast(folder, table, quiet=True, **options).to_pandas().iloc[:, 3:]
    with pytest.raises(memfit.DoesNotFit) as refusal:
        memfit.load(folder, budget="1MiB", **options)
    model = memfit.load(folder, budget=refusal.value.smallest_budget_bytes, **options)
    for one in (model, pickle.loads(pickle.dumps(model))):
        found = pd.concat(map(pd.DataFrame, one.predict([table["a"], table["b"]])), ignore_index=True)
        pd.testing.assert_frame_equal(found, wanted)


def test_series_come_in_any_container_and_keep_their_order(bolt):
    model, points = memfit.load(bolt[0], horizon=2, threads=1), [1.0, np.nan, 4.0, 2.0]
    same = [points, [1, None, 4, 2], torch.tensor(points), pd.Series([1, None, 4, 2], dtype="Int64")]
    same.append(np.ma.array([1, 99, 4, 2], mask=[0, 1, 0, 0]))
    first, *others = model.predict(same)
    np.testing.assert_allclose([list(one.values()) for one in others], [list(first.values())] * 4, atol=1e-5)
    assert model.counts["gaps"] == 5
    found = model.predict(None if at % 7 == 0 else [at, at] for at in range(2500))
    assert [one and one["forecast"][0] for one in found] == [at if at % 7 else None for at in range(2500)]


def test_room_for_covariates_is_only_what_the_budget_has(tmp_path_factory):
    folder = shared("chronos2", tmp_path_factory)[0]

    def smallest(**more):
        with pytest.raises(memfit.DoesNotFit) as refusal:
            memfit.load(folder, budget="1MiB", **more)
        return refusal.value.smallest_budget_bytes

    assert smallest() == smallest(max_covariates=0) < smallest(max_covariates=8)
    tight, roomy = (memfit.load(folder, budget=budget) for budget in (smallest(), smallest(max_covariates=8)))
    row = {"target": wave(30), "past_covariates": {at: wave(30, at) for at in range(8)}}
    with pytest.raises(memfit.InputError, match="max_covariates = 8, which may take a larger budget"):
        next(tight.predict([row], horizon=2))
    assert len(next(roomy.predict([row], horizon=2))["forecast"]) == 2
    plain = (next(one.predict([wave(30)], horizon=2))["forecast"] for one in (tight, roomy))
    np.testing.assert_allclose(*plain, atol=1e-4)


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    folder, answer = shared("chronos2", tmp_path_factory)
    return memfit.load(folder, horizon=14, context=40, max_covariates=4), answer.args[0]


@pytest.mark.filterwarnings("ignore:We recommend")
@pytest.mark.parametrize(("targets", "horizon"), [(0, 5), (0, 14), (2, 5)])
def test_covariates_as_the_makers_take_them(second, targets, horizon):
    model, pipeline = second
    kinds = np.random.default_rng(0).choice(["tv", "radio", "none"], 50 + horizon)
    kinds[-1] = "new"
    columns = {"price": wave(50 + horizon, 1), "ad": kinds, "open": np.arange(50 + horizon) % 7 > 0}
    row = {
        "target": np.stack([wave(50, 2), wave(50, 3)]) if targets else wave(50, 2),
        "past_covariates": {name: cells[:50] for name, cells in columns.items()},
        "future_covariates": {name: columns[name][50:] for name in ("price", "ad")},
    }
    theirs = pipeline.predict_quantiles([row], horizon, [0.5, 0.1, 0.5, 0.9], context_length=40)[0][0].numpy()
    as_lists = {key: {name: cells.tolist() for name, cells in row[key].items()} for key in list(row)[1:]}
    as_frames = {key: pd.DataFrame(row[key]).convert_dtypes() for key in list(row)[1:]}
    rows = [row, wave(9), row | as_lists, None, row | as_frames, {"target": wave(9)}]
    first, plain, listed, nothing, framed, bare = model.predict(rows, horizon=horizon)
    for ours in (first, listed, framed):
        found = np.stack(list(ours.values()), -1)
        np.testing.assert_allclose(found, theirs if targets else theirs[0], atol=2e-3)
    assert nothing is None
    np.testing.assert_allclose(plain["forecast"], bare["forecast"], atol=1e-4)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"covariates": {}}, "takes 'target', 'past_covariates'"),
        ({"past_covariates": [1, 2]}, "takes names and their values"),
        (
            {"past_covariates": {"a": [1]}},
            "'a' needs a past value for each of the target's 2 steps, and has 1",
        ),
        ({"past_covariates": {"a": "xy"}}, "as a list"),
        (
            {"past_covariates": {"a": [1, 2]}, "future_covariates": {"a": [3]}},
            "horizon's 14 steps, and has 1",
        ),
        ({"future_covariates": {"a": [3]}}, "has 'a', and past_covariates does not"),
        ({"past_covariates": {"a": [1, "x"]}}, "both numbers and categories"),
        ({"past_covariates": {"a": [[1], [2]]}}, "takes numbers, or else texts"),
        ({"past_covariates": {"a": [1, np.inf]}}, "not finite"),
        ({"past_covariates": dict.fromkeys("abcde", (1, 2))}, "room for 4: .* max_covariates = 5"),
    ],
)
def test_mistakes_in_covariates_are_named(second, row, message):
    with pytest.raises(memfit.InputError, match=message):
        list(second[0].predict([{"target": [1, 2]} | row]))


def test_mistakes_are_named(bolt):
    model = memfit.load(bolt[0], horizon=4)
    for call, message in [
        (lambda: model.predict([1.0, 2.0]), r"pass \[series\]"),
        (lambda: model.predict(["1,2"]), "not a series"),
        (lambda: model.predict([pd.date_range("2024-01-01", periods=3)]), "not a series"),
        (lambda: model.predict([[1], [None]]), "row 2 has no numbers"),
        (lambda: model.predict([[1, np.inf]]), "not finite"),
        (lambda: model.predict(pd.DataFrame({"a": [1]})), "pass columns"),
        (lambda: model.predict([[1]], horizon=5), "from 1 to 4 steps"),
        (lambda: model.predict([[1]], prompt="a"), "prompt does not apply"),
        (lambda: model.predict([{"target": [1], "past_covariates": {"a": [1]}}]), "its own past alone"),
        (lambda: memfit.load(bolt[0], max_covariates=2), "leave out max_covariates"),
        (lambda: model.encode("a"), "this one forecasts"),
        (lambda: memfit.load(bolt[0]).predict([[1]]), "give horizon"),
        (lambda: memfit.load(bolt[0], dtype="int8"), "dtype does not apply"),
        (lambda: memfit.load(bolt[0], task="embed"), "reads no text"),
    ]:
        with pytest.raises(memfit.InputError, match=message):
            list(call())
