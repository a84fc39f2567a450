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
        (lambda: model.encode("a"), "this one forecasts"),
        (lambda: memfit.load(bolt[0]).predict([[1]]), "give horizon"),
        (lambda: memfit.load(bolt[0], dtype="int8"), "dtype does not apply"),
        (lambda: memfit.load(bolt[0], task="embed"), "reads no text"),
    ]:
        with pytest.raises(memfit.InputError, match=message):
            list(call())
