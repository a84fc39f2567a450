"""Covariates and joint forecasts of tables, against the makers' `predict_df`."""

import warnings

import numpy as np
import pandas as pd
import pytest

import memfit
from support.command import run, smallest_budget
from support.forecasters import shared, shops, wave

LONG = {"id_column": "shop", "value_column": "sold"}
ALL = ["price", "ad", "heat", "open"]
CLOSE = 3e-3  # under a thousandth of the series' spread; the makers scale in float32


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return shared("chronos2", tmp_path_factory)[0]


@pytest.fixture(scope="module")
def makers(tmp_path_factory):
    pipeline = shared("chronos2", tmp_path_factory)[1].args[0]

    def answer(table, horizon, known=(), target="sold", **more):
        is_past = table[target if isinstance(target, str) else target[0]].notna()
        is_past = is_past[::-1].groupby(table["shop"]).cummax()[::-1]
        future = table[~is_past].groupby("shop").head(horizon)[["shop", "day", *known]] if known else None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of horizons beyond one pass
            found = pipeline.predict_df(
                table[is_past], future, "shop", "day", target, horizon, [0.1, 0.5, 0.9], **more
            )
        return found[["predictions", "0.1", "0.5", "0.9"]].to_numpy()

    return answer


@pytest.fixture
def forecast(model, tmp_path):
    def values(table, horizon, **flags):
        if isinstance(table, str):
            (tmp_path / "in.csv").write_text(table)
        source, output = tmp_path / "in.csv" if isinstance(table, str) else table, tmp_path / "out.csv"
        values.receipt = memfit.forecast(model, source, output, horizon=horizon, overwrite=True, **flags)
        return pd.read_csv(output).iloc[:, -4:].to_numpy()

    return values


@pytest.mark.parametrize(("horizon", "joint"), [(5, False), (5, True), (27, False), (14, True)])
def test_a_long_table(forecast, makers, horizon, joint):
    table = shops((70, 9, 41), horizon)
    table.loc[[3, 20], "ad"], table.loc[30:45, "price"], table.loc[50:58, "sold"] = None, np.nan, np.nan
    table.loc[71, "ad"] = "new"
    theirs = makers(table, horizon, ["price", "ad", "open"], cross_learning=joint, context_length=60)
    flags = {"covariates": ALL, "joint": joint, "context": 60, **LONG}
    shuffled = table.sample(frac=1, random_state=0).sort_values("shop", kind="stable")
    for given in (table, shuffled.to_csv(index=False)):
        np.testing.assert_allclose(forecast(given, horizon, **flags), theirs, atol=CLOSE)
    assert "are known ahead: 'price', 'ad', 'open'; past-only: 'heat'" in " ".join(forecast.receipt.notes)
    assert forecast.receipt.plan["group_series"] == (15 if joint else 5)


def test_a_wide_table(forecast, makers):
    table = shops((50,), 6)
    table["returned"] = table["sold"] * 0 + wave(56, 9)
    wide, known = table.drop(columns="shop").to_csv(index=False), ["price", "ad", "open"]
    each = [
        makers(table.drop(columns=other), 6, known, one)
        for one, other in [("sold", "returned"), ("returned", "sold")]
    ]
    np.testing.assert_allclose(forecast(wide, 6, covariates=ALL), np.concatenate(each), atol=CLOSE)
    both = ["sold", "returned"]
    np.testing.assert_allclose(
        forecast(wide, 6, covariates=ALL, joint=True), makers(table, 6, known, both), atol=CLOSE
    )
    theirs = makers(table.drop(columns=ALL), 6, (), both)
    np.testing.assert_allclose(forecast(wide, 6, value_column=both, joint=True), theirs, atol=CLOSE)


def test_numbers_as_categories_and_a_flat_covariate(forecast, makers):
    table = shops((40,), 4)[["shop", "day", "sold"]].assign(store=np.arange(44) % 3 * 5, flat=0.5)
    as_categories = table.astype({"store": "category"})
    theirs, flags = makers(as_categories, 4, ["store", "flat"]), {"covariates": "store,flat", **LONG}
    np.testing.assert_allclose(forecast(as_categories, 4, **flags), theirs, atol=CLOSE)
    np.testing.assert_allclose(forecast(table.to_csv(), 4, categorical="store", **flags), theirs, atol=CLOSE)
    np.testing.assert_allclose(
        forecast(table.assign(flat=0.1), 4, categorical="store", **flags), theirs, atol=CLOSE
    )
    assert np.abs(forecast(table, 4, **flags) - theirs).max() > 0.01


def test_what_is_known_ahead(forecast, makers):
    table, flags = shops((40,), 6), {"covariates": ALL, **LONG}
    np.testing.assert_allclose(
        forecast(table, 6, known_ahead="ad", **flags), makers(table, 6, ["ad"]), atol=CLOSE
    )
    np.testing.assert_allclose(forecast(table, 6, known_ahead="", **flags), makers(table, 6), atol=CLOSE)
    table, flags = table[["shop", "day", "sold", "price"]], {"covariates": "price", **LONG}
    holed = table.drop(index=[10, 41, 45])  # the future is matched by its times, and not row by row
    theirs = makers(table.assign(sold=holed["sold"], price=holed["price"]), 6, ["price"])
    np.testing.assert_allclose(forecast(holed, 6, **flags), theirs, atol=CLOSE)
    assert "known for 5 of the 6 steps ahead: 'price'" in " ".join(forecast.receipt.notes)


@pytest.mark.parametrize("filled", [[5, 18, 30, 41], [5, 18, 30], [*range(7), *range(8, 43)]])
def test_empty_cells_that_end_a_categorys_future_have_two_readings(forecast, makers, filled):
    table, flags = shops((40,), 6)[["shop", "day", "sold", "ad"]], {"covariates": "ad,holiday", **LONG}
    table.loc[filled, "holiday"] = "Feast"
    for more in ({}, {"skip_bad_rows": True}, {"backtest": 1}):
        with pytest.raises(memfit.InputError, match=r"'holiday' .*-ahead ad,holiday for .*-ahead ad for"):
            forecast(table, 6, **flags, **more)
    for known in (["ad", "holiday"], ["ad"]):
        ours = forecast(table, 6, known_ahead=known, **flags)
        np.testing.assert_allclose(ours, makers(table, 6, known), atol=CLOSE)


def test_a_category_that_was_never_empty_is_unknown_where_it_ends(forecast):
    table = shops((40,), 6)
    table.loc[43:, "ad"] = None
    forecast(table, 6, covariates=ALL, **LONG)
    assert "known for 3 of the 6 steps ahead: 'ad'" in " ".join(forecast.receipt.notes)


def test_a_column_of_ones_and_empty_cells(forecast, makers):
    table, flags = shops((40,), 4)[["shop", "day", "sold"]], {"covariates": "sale", **LONG}
    table.loc[[5, 18, 30, 41], "sale"] = 1
    forecast(table, 4, **flags)
    assert "name the column in --categorical" in " ".join(forecast.receipt.notes)
    theirs = makers(table.assign(sale=table["sale"].notna()), 4, ["sale"])
    ours = forecast(table, 4, categorical="sale", known_ahead="sale", **flags)
    np.testing.assert_allclose(ours, theirs, atol=CLOSE)
    assert "--categorical" not in " ".join(forecast.receipt.notes)
    forecast(table[:40], 4, backtest=1, **flags)
    assert "a backtest may read beyond" in " ".join(forecast.receipt.notes)


@pytest.mark.parametrize("lengths", [(30,), (30, 20)])
def test_the_future_in_a_file_of_its_own(forecast, tmp_path, lengths):
    table, flags = shops(lengths, 3), {"covariates": ALL, **(LONG if len(lengths) > 1 else {})}
    table, files = (
        table if len(lengths) > 1 else table.drop(columns="shop"),
        [tmp_path / "1.csv", tmp_path / "2.csv"],
    )
    table.dropna().to_csv(files[0], index=False)
    future = table[table["sold"].isna()].drop(columns=["sold", "heat"])
    future.to_csv(files[1], index=False)
    np.testing.assert_allclose(forecast(files, 3, **flags), forecast(table, 3, **flags), atol=1e-4)
    future.assign(units=5).to_csv(files[1], index=False)  # which may be the values, misnamed
    with pytest.raises(memfit.InputError, match=r"2\.csv has no column"):
        forecast(files, 3, **flags)


def test_covariates_as_people_save_them(forecast):
    table = shops((30, 20), 3)
    table["price"] = (table["price"] * 100).round(1)
    wanted = forecast(table, 3, covariates=ALL, **LONG)
    table["price"] = [f"{price:,.1f} €".translate({44: 46, 46: 44}) for price in table["price"]]
    table["ad"] = [f" {ad.upper()}\xa0" if at % 2 else ad for at, ad in enumerate(table["ad"])]
    saved = table.rename(columns=str.upper).to_csv(index=False, sep=";", decimal=",", na_rep="NA")
    found = forecast(saved + "a;Total;1;many;;;\n", 3, covariates=ALL, skip_bad_rows=True, **LONG)
    np.testing.assert_allclose(found, wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("table", "flags", "message"),
    [
        ("t,v,a\n1,1,5\n2,2,x\n", {}, r"'a' has numbers, and also 'x' \(.*line 3\).*--categorical"),
        ("t,v,a\n1,1,\n2,2,NA\n", {}, "'a' has no values"),
        ("t,v,b\n1,1,5\n2,2,6\n", {}, "no column 'a', which --covariates names"),
        ("t,v,a\n1,1,5\n2,2,6\n", {"value_column": "v,a"}, "also as an id or a value"),
        ("t,v,a\n1,1,5\n2,2,6\n", {"known_ahead": "a"}, "line 3: .*no rows at the times of its forecast"),
        ("t,v,a\n1,1,5\n2,2,6\n", {"categorical": "v"}, "--categorical names 'v', and --covariates does not"),
        ("t,v,w,a\n1,1,1,5\n2,2,3,6\n3,1,,6\n", {"joint": True}, "cannot share --covariates"),
        ("t,v,a\n1,1,5\n2,2,6\n", {"joint": True, "shard": "0/2"}, "leave out --shard"),
    ],
)
def test_what_is_refused(forecast, table, flags, message):
    with pytest.raises(memfit.InputError, match=message):
        forecast(table, 2, covariates="a", **flags)


@pytest.mark.parametrize("flags", [{"covariates": "price"}, {"joint": True}])
def test_a_model_that_takes_none_says_so(tmp_path_factory, flags):
    with pytest.raises(memfit.InputError, match=f"Chronos-Bolt .* leave out --{next(iter(flags))}"):
        memfit.forecast(shared("bolt", tmp_path_factory)[0], shops((9,), 0), horizon=1, **LONG, **flags)


def test_an_output_is_up_to_date_only_for_its_own_flags(model, tmp_path):
    shops((20, 20), 2).assign(open=1).to_csv(source := tmp_path / "in.csv", index=False)
    flags = {"horizon": 2, "covariates": "price,open", "backtest": 2, **LONG}
    memfit.forecast(model, source, tmp_path / "out.csv", **flags)
    assert memfit.forecast(model, source, tmp_path / "out.csv", **flags).plan["resumed_rows"] == 8
    changes = {"covariates": "price", "categorical": "open", "known_ahead": "", "joint": True}
    for name, value in (changes | {"backtest": 3, "season": 2}).items():
        with pytest.raises(memfit.InputError, match=f"--{name.replace('_', '-')} .was"):
            memfit.forecast(model, source, tmp_path / "out.csv", **flags | {name: value})


@pytest.mark.parametrize("joint", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_budget_that_a_refusal_names_holds_a_large_group(model, tmp_path, joint):
    names = [f"c{at}" for at in range(1500 if joint else 300)]
    table = pd.DataFrame(np.random.default_rng(0).integers(9, size=(600, len(names))), columns=names)
    table.to_csv(tmp_path / "in.csv", index_label="step")
    arguments = [model, tmp_path / "in.csv", "-o", tmp_path / "out.csv", "--horizon", 2]
    arguments += ["--joint"] if joint else ["--covariates", ",".join(names[1:])]
    done = run("forecast", *arguments, "--budget", smallest_budget(*arguments, verb="forecast"))
    assert done.status == 0 and done.receipt["plan"]["group_series"] == len(names)
    assert done.peak_bytes < done.receipt["planned_peak_bytes"] <= done.receipt["budget_bytes"]


def test_a_budget_too_small_to_sort_in_is_told_the_same_smallest_one(model):
    table, smallest = shops((12,) * 200, 2), []
    table.loc[table["shop"] > "s2", "sold"] = np.nan  # these are set aside, and take no room
    flags = {"horizon": 2, "covariates": ALL, "joint": True, "skip_bad_rows": True, "dry_run": True, **LONG}
    for budget in ("1MiB", "30MiB"):
        with pytest.raises(memfit.DoesNotFit) as refusal:
            memfit.forecast(model, table, budget=budget, **flags)
        smallest.append(refusal.value.smallest_budget_bytes)
    assert smallest == [memfit.forecast(model, table, budget="1GiB", **flags).smallest_budget_bytes] * 2


@pytest.mark.slow
def test_the_published_model(tmp_path):
    from chronos import BaseChronosPipeline

    table, pipeline = shops((100, 60), 20), BaseChronosPipeline.from_pretrained("amazon/chronos-2")
    past, future = table[table["sold"].notna()], table[table["sold"].isna()].drop(columns=["sold", "heat"])
    theirs = pipeline.predict_df(past, future, "shop", "day", "sold", 20, [0.1, 0.9], cross_learning=True)
    ours = memfit.forecast("amazon/chronos-2", table, horizon=20, covariates=ALL, joint=True, **LONG)
    np.testing.assert_allclose(ours.to_pandas()[["q0.1", "q0.9"]], theirs[["0.1", "0.9"]], atol=CLOSE)
