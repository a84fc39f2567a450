"""`--backtest`: each cutoff's forecast is that of a table that ends there, and the scores are the rows'."""

from statistics import NormalDist

import numpy as np
import pandas as pd
import pytest

import memfit
from memfit.forecast.rows import RowWriter
from support.forecasters import shared, shops, wave

LONG = {"id_column": "shop", "value_column": "sold"}
VALUES = ["forecast", "q0.1", "q0.5", "q0.9"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return shared("chronos2", tmp_path_factory)[0]


def forecast(model, table, **flags):
    return memfit.forecast(model, table, quiet=True, **flags).to_pandas()


@pytest.mark.parametrize("flags", [{}, {"covariates": "price,ad,heat"}, {"covariates": "ad", "joint": True}])
def test_a_cutoff_sees_only_its_past_and_what_is_known_ahead(model, flags):
    table, flags = shops((40, 40), 4), flags | {"horizon": 4, "context": 24, **LONG}
    found = forecast(model, table, backtest=3, **flags)
    assert list(found) == ["series", "cutoff", "step", "time", "actual", *VALUES]
    assert list(found["cutoff"].unique()) == list(table["day"][[27, 31, 35]])
    joined = found.merge(table, left_on=["series", "time"], right_on=["shop", "day"])
    assert len(joined) == 24 and list(joined["actual"]) == list(joined["sold"])
    for cutoff, own in found.groupby("cutoff"):
        ended = table.copy()
        ended.loc[table["day"] > cutoff, ["sold", "heat"]] = np.nan
        np.testing.assert_allclose(own[VALUES], forecast(model, ended, **flags)[VALUES], atol=2e-4)


@pytest.mark.parametrize("joint", [False, True])
def test_what_comes_after_a_cutoff_changes_nothing_at_it(model, joint):
    table = shops((40,), 0).drop(columns="shop").assign(other=wave(40, 5))
    changed, flags = (
        table.copy(),
        {"horizon": 5, "backtest": 2, "covariates": "price,ad,heat,open", "joint": joint},
    )
    changed.loc[30:, ["sold", "other", "price", "heat", "ad", "open"]] = 1e6, -5, 0, np.nan, "aaa", False
    before, after = (forecast(model, one, **flags) for one in (table, changed))
    first = before["cutoff"] == table["day"][29]
    assert first.sum() == 10 and before[first][VALUES].equals(after[first][VALUES])
    assert (before[~first]["forecast"] != after[~first]["forecast"]).all()
    told = forecast(model, changed, known_ahead="price", **flags)
    assert (before[first]["forecast"] != told[first]["forecast"]).all()


def test_a_covariate_that_runs_one_step_ahead_is_known_for_one_step(model):
    table = shops((30,), 1)
    changed, flags = table.copy(), {"horizon": 5, "backtest": 1, "covariates": "price", **LONG}
    wanted = forecast(model, table, **flags)[VALUES]
    changed.loc[26:, "price"] = 99
    assert forecast(model, changed, **flags)[VALUES].equals(wanted)
    changed.loc[25, "price"] = 99
    assert not forecast(model, changed, **flags)[VALUES].equals(wanted)


def test_the_calendar_at_a_cutoff_is_that_of_its_past(model):
    days = pd.bdate_range("2024-01-01", "2024-02-02").union(pd.date_range("2024-02-03", periods=7))
    found = forecast(model, pd.DataFrame({"day": days, "v": wave(len(days))}), horizon=7, backtest=1)
    assert list(found["time"]) == list(pd.bdate_range("2024-02-05", periods=7))
    np.testing.assert_array_equal(found["actual"], [*wave(len(days))[-5:], np.nan, np.nan])


def test_a_cutoff_in_a_weekend_hides_no_row(model):
    days = pd.bdate_range("2024-01-01", "2024-02-02").union(pd.date_range("2024-02-05", periods=7))
    found = forecast(model, pd.DataFrame({"day": days, "v": wave(len(days))}), horizon=7, backtest=1)
    assert (found["cutoff"][0], found["time"][0]) == (pd.Timestamp("2024-02-02"), pd.Timestamp("2024-02-05"))


def test_cutoffs_stay_a_horizon_apart_where_rows_are_missing(model, tmp_path_factory):
    values = wave(30)
    found = forecast(
        model, pd.DataFrame({"step": range(30), "v": values}).drop([22, 23, 25]), horizon=3, backtest=2
    )
    assert list(found["cutoff"]) == [23] * 3 + [26] * 3 and list(found["time"]) == list(range(24, 30))
    values[[22, 23, 25]] = np.nan
    np.testing.assert_array_equal(found["actual"], values[24:])
    theirs = shared("chronos2", tmp_path_factory)[1](values[:24], 3, (0.1, 0.5, 0.9))
    np.testing.assert_allclose(found[VALUES][:3].T, theirs, atol=1e-3)


@pytest.mark.parametrize(
    ("step", "season"),
    [("h", 24), ("bh", 8), ("D", 7), ("B", 5), ("W", 52), ("MS", 12), ("QS", 4), (None, 1)],
)
def test_the_scores_are_those_of_the_rows(model, tmp_path, capsys, step, season):
    table = pd.DataFrame({"a": wave(130, 1), "b": 10 * wave(130, 2)})
    given = table.assign(time=pd.date_range("1990-01-01 09:00", periods=130, freq=step)) if step else table
    scores = memfit.forecast(model, given, tmp_path / "out.csv", horizon=9, backtest=2, context=16).scores
    found, scales, naive, spreads = pd.read_csv(tmp_path / "out.csv"), [], [], []
    for past in (table[name].to_numpy()[:end] for name in table for end in (112, 121)):
        changes = past[season:] - past[:-season]
        scales += [np.abs(changes).mean()] * 9
        naive += list(np.resize(past[-season:], 9))
        spreads += list(np.sqrt((changes**2).mean() * (np.arange(9) // season + 1)))
    theirs = {
        f"q{level}": naive + NormalDist().inv_cdf(level) * np.array(spreads) for level in (0.1, 0.5, 0.9)
    }
    for own, rows in ((scores, found), (scores["seasonal_naive"], theirs | {"forecast": naive})):
        errors = np.abs(found["actual"] - rows["forecast"])
        wanted = [errors.mean(), (errors**2).mean(), (errors / scales).mean()]
        assert [own["mae"], own["mse"], own["mase"]] == pytest.approx(wanted)
        assert own["coverage"] == {level[1:]: (found["actual"] <= rows[level]).mean() for level in theirs}
    assert (scores["points"], scores["seasonal_naive"]["seasons"]) == (36, [season])
    said = capsys.readouterr().err
    assert f"seasonal naive ({season})" in said and "2 series, 9 steps ahead of 2 cutoffs" in said
    assert "rows/s" not in said and "tokens" not in said


def test_a_constant_series_has_no_mase(model, tmp_path):
    table = pd.DataFrame({"t": range(9), "v": 3.0})
    scores = memfit.forecast(model, table, tmp_path / "out.csv", horizon=2, backtest=2, season=3).scores
    assert (scores["mae"], scores["mase"], scores["seasonal_naive"]["seasons"]) == (0, None, [3])


@pytest.mark.parametrize(
    ("lengths", "flags", "message"),
    [
        ((20, 9), {}, "'s1' has 9 steps, .* needs 2 rows before its last 8"),
        ((20, 21), {"joint": True}, "'s1' and the series 's0' have different cutoffs"),
    ],
)
def test_a_series_that_cannot_be_tested(model, tmp_path, lengths, flags, message):
    flags, table = flags | {"horizon": 4, "backtest": 2, **LONG}, shops(lengths, 0)
    with pytest.raises(memfit.InputError, match=message):
        forecast(model, table, **flags)
    receipt = memfit.forecast(model, table, tmp_path / "out.csv", skip_bad_rows=True, **flags)
    assert (receipt.rows, receipt.counts["rejected"], receipt.plan["series"]) == (8, 1, 1)


@pytest.mark.parametrize("joint", [False, True])
def test_a_stopped_backtest_resumes_with_its_scores(model, tmp_path, monkeypatch, joint):
    shops((30, 30, 30), 2).to_csv(source := tmp_path / "in.csv", index=False)
    flags, write, written = (
        {"horizon": 2, "backtest": 3, "joint": joint, "covariates": "ad", **LONG},
        RowWriter.write,
        [],
    )

    def write_four(self, *rest):
        if len(written) == 4:
            raise KeyboardInterrupt
        written.append(write(self, *rest))

    whole = memfit.forecast(model, source, tmp_path / "whole.csv", **flags)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("memfit.job.life_cycle.CHECKPOINT_SECONDS", 0)
        patch.setattr(RowWriter, "write", write_four)
        memfit.forecast(model, source, tmp_path / "out.csv", **flags)
    for resumed, plot in ((8, None), (18, tmp_path / "out.svg" if joint else None)):
        receipt = memfit.forecast(model, source, tmp_path / "out.csv", plot=plot, **flags)
        assert (receipt.plan["resumed_rows"], receipt.plan["series"], receipt.tokens) == (
            resumed,
            3,
            whole.tokens,
        )
        assert receipt.scores["mase"] == pytest.approx(whole.scores["mase"], rel=1e-4)
        assert receipt.scores["seasonal_naive"] == whole.scores["seasonal_naive"]
    pd.testing.assert_frame_equal(
        *(pd.read_csv(tmp_path / name) for name in ("out.csv", "whole.csv")), atol=1e-3
    )
    if plot:
        assert all(text in plot.read_text() for text in ("actual", "seasonal naive", "cutoff", "MASE", "s2"))
