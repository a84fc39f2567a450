"""One server of forecasters, a masked language model and a zero-shot classifier."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from huggingface_hub import InferenceClient

import memfit
from memfit.predict.traits import ResultTraits
from memfit.serve.server.profile import Profile
from support.forecasters import shared, wave
from support.server import Server, hold_to_schema

NLI = {"id2label": dict(enumerate(("contradiction", "neutral", "entailment")))}
TEXTS = ["Marta left Lisbon on Monday.", None, "The match ended in a draw."]


@pytest.fixture(scope="module")
def folders(zoo, tmp_path_factory):
    found = {
        family: shared(family, tmp_path_factory)[0] for family in ("bolt", "chronos2", "sundial", "timer")
    }
    return found | {"fill": zoo("bert", "fill-mask"), "nli": zoo("bert", "classify", **NLI)}


@pytest.fixture(scope="module")
def server(folders, tmp_path_factory):
    keys = {
        "bolt": "context = 64\nmax_horizon = 40",
        "chronos2": "max_covariates = 2\nmax_horizon = 40",
        "sundial": "horizon = 30\nquantiles = [0.25]\nsamples = 6\nseed = 4",
        "nli": 'task = "zero-shot"',
        "first": 'pooling = "cls"',
        "pairs": 'query_column = "query"\nraw_scores = true',
        "topics": 'labels = ["sport", "travel"]\ntemplate = "About {}."\ntop_k = 2',
    }
    path = tmp_path_factory.mktemp("served") / "models.toml"
    models = (
        folders | dict.fromkeys(("topics", "pairs"), folders["nli"]) | {"first": folders["fill"]}
    ).items()
    path.write_text(
        "".join(f'[models.{name}]\nmodel = "{at}"\n{keys.get(name, "")}\n' for name, at in models)
    )
    with Server("--config", path, "--budget", "700MiB", "--max-workers", 1) as running:
        yield running


@pytest.fixture(scope="module")
def predict(server):
    """Holds the request and its answer to the OpenAPI document."""
    document = server.ok("/openapi.json")

    def predict(name, rows, **parameters):
        body = {"inputs": rows, "parameters": parameters}
        answer = server.ok(f"/models/{name}/predict", body)
        hold_to_schema(document, "/models/{name}/predict", body, answer)
        return answer["results"]

    return predict


def as_rows(result):
    return [result["forecast"], *result["quantiles"].values()]


def test_forecasts(server, predict, tmp_path_factory):
    answer, gappy = shared("bolt", tmp_path_factory)[1], [1, None, 2.5, 4]
    long, nothing, short = predict("bolt", [wave(90).tolist(), None, gappy], horizon=20)
    assert nothing is None and list(long["quantiles"]) == ["0.1", "0.5", "0.9"]
    for ours, history in ((long, wave(90)[-64:]), (short, np.array(gappy, float))):
        np.testing.assert_allclose(as_rows(ours), answer(history, 20, (0.1, 0.5, 0.9)), atol=1e-3)
    assert server.count("truncated", "bolt") == 1
    tiny = [1e-07, 2.5e-07] * 15_000  # a long body, of numbers that Python writes with exponents
    assert predict("bolt", [tiny], horizon=2) == predict("bolt", [tiny[-64:]], horizon=2)
    (only,) = server.predict("timer", [wave(30).tolist()], horizon=2880)
    assert len(only["forecast"]) == 2880 and only["quantiles"] == {}


def test_covariates(server, predict, tmp_path_factory):
    past = {"price": wave(30, 1).tolist(), "ad": ["tv", "none", "none"] * 10}
    row = {"target": wave(30).tolist(), "past_covariates": past, "future_covariates": {"ad": ["tv", "x"]}}
    answer = shared("chronos2", tmp_path_factory)[1]
    theirs = answer.args[0].predict_quantiles([row], 2, [0.5, 0.1, 0.5, 0.9])[0][0][0].T
    ours, plain = predict("chronos2", [row, row["target"]], horizon=2)
    np.testing.assert_allclose(as_rows(ours), theirs, atol=3e-3)
    np.testing.assert_allclose(as_rows(plain), answer(wave(30), 2, (0.1, 0.5, 0.9)), atol=1e-3)
    for name, change, message in [
        ("bolt", {}, "its own past alone"),
        ("chronos2", {"target": [1, 2]}, "input 2: the covariate 'price' needs a past value"),
        ("chronos2", {"past_covariates": past | {"more": past["price"]}}, "max_covariates = 3"),
        ("chronos2", {"covariates": {}}, "unknown field"),
    ]:
        body = {"inputs": [[1, 2], row | change], "parameters": {"horizon": 2}}
        reply = server.ask(f"/models/{name}/predict", body)
        assert reply.status == 422 and message in reply.json["error"]


def test_requests_with_other_parameters_share_a_pool(server, tmp_path_factory):
    answer = shared("sundial", tmp_path_factory)[1]
    asks = [{}, {"seed": 0}, {"horizon": 3, "quantiles": [0.02, 0.9]}] * 3

    def ask(at):
        return server.predict("sundial", [wave(20 + at, at).tolist()], **asks[at])[0]

    with ThreadPoolExecutor(len(asks)) as clients:
        for at, ours in enumerate(clients.map(ask, range(len(asks)))):
            own = {"horizon": 30, "quantiles": [0.25], "seed": 4} | asks[at]
            theirs = answer(wave(20 + at, at), own["horizon"], own["quantiles"], 6, own["seed"])
            np.testing.assert_allclose(as_rows(ours), theirs, atol=1e-3)


def same_records(found, folder, rows, **options):
    with memfit.load(folder, threads=1, **options) as model:
        expected = list(model.predict(rows))
    assert found == [one and [pytest.approx(record, abs=1e-5) for record in one] for one in expected]


def test_fill_mask(server, predict, folders):
    rows = ["Marta left [MASK] on Monday.", None, "[MASK]"]
    same_records(predict("fill", rows), folders["fill"], rows)
    same_records(predict("fill", rows, top_k=40, max_length=8), folders["fill"], rows, top_k=40, max_length=8)
    best = InferenceClient(f"{server.url}/models/fill").fill_mask(rows[0], top_k=1)
    assert [one.token_str for one in best] == [predict("fill", rows)[0][0]["text"]]


def test_zero_shot(server, predict, folders):
    configured = {"labels": ["sport", "travel"], "template": "About {}.", "top_k": 2}
    own = {"labels": ["a, b", "news", "sport"], "top_k": 3}
    same_records(predict("topics", TEXTS), folders["nli"], TEXTS, **configured)
    same_records(predict("topics", TEXTS, **own), folders["nli"], TEXTS, **configured | own)
    same_records(predict("nli", TEXTS, **own), folders["nli"], TEXTS, **own)
    ranked = InferenceClient(f"{server.url}/models/nli").zero_shot_classification(TEXTS[0], own["labels"])
    assert [one.label for one in ranked] == [one["label"] for one in predict("nli", TEXTS, **own)[0]]


def test_a_table_may_ask_for_pooling_pairs_and_logits(predict, folders):
    with memfit.load(folders["fill"], threads=1, pooling="cls") as model:
        np.testing.assert_allclose(predict("first", TEXTS[:1]), list(model.predict(TEXTS[:1])), atol=2e-5)
    rows = [["Who left?", TEXTS[0]]]
    same_records(predict("pairs", rows), folders["nli"], rows, query_column="query", raw_scores=True)
    same_records(predict("pairs", rows, raw_scores=False), folders["nli"], rows, query_column="query")


def test_each_label_counts_as_a_sequence():
    profile = Profile("zero-shot", "cpu", 512, 10**8, (), ("labels", "top_k"), results=ResultTraits(("a",)))
    one, many = profile.sizing({}), profile.sizing({"labels": ["a long label"] * 7, "top_k": 9})
    assert profile.tokens(400, many) == 7 * profile.tokens(400, one)
    assert profile.result_bytes(400, many) > 7 * len('{"label":"a long label","score":0.12345678901234567},')


@pytest.mark.parametrize(
    ("name", "rows", "parameters", "message"),
    [
        ("bolt", [[1, 2]], {}, "horizon is missing"),
        ("bolt", [[1, 2]], {"horizon": 41}, "from 1 to 40"),
        ("timer", [[1, 2]], {"horizon": 2881}, "from 1 to 2,880"),
        ("timer", [[1, 2]], {"horizon": 1, "quantiles": [0.5]}, "no quantiles"),
        ("bolt", [[1, 2]], {"horizon": 1, "quantiles": [0.01]}, "from 0.1 to 0.9"),
        ("bolt", [[1, 2]], {"horizon": 1, "quantiles": ["a"]}, "`$.quantiles[0]`"),
        ("bolt", [[1, 2]], {"horizon": 1, "quantiles": [2]}, "between 0 and 1"),
        ("bolt", [[1, 2]], {"horizon": 1, "top_k": 1}, "unknown field `top_k`"),
        ("bolt", [1, 2], {"horizon": 1}, "`$.inputs[0]`"),
        ("bolt", [[1], [True, "2"]], {"horizon": 1}, "`$.inputs[1][0]`"),
        ("bolt", [[]], {"horizon": 1}, "input 1 has no numbers"),
        ("bolt", [[1] + [None] * 64], {"horizon": 1}, "among its last 64"),
        ("bolt", [[1e300]], {"horizon": 1}, "too large"),
        ("fill", ["[MASK]", "no mask"], {}, "input 2: the text has no [MASK]"),
        ("fill", ["[MASK]"], {"top_k": 101}, "at most 100"),
        ("nli", ["a"], {}, "labels is missing"),
        ("nli", ["a"], {"labels": [1]}, "`$.labels[0]`"),
        ("nli", ["a"], {"labels": ["a" * 20_000]}, "shorter ones"),
        ("nli", ["a"], {"labels": ["a"], "template": "none"}, "template has no {}"),
    ],
)
def test_refusals(server, name, rows, parameters, message):
    answer = server.ask(f"/models/{name}/predict", {"inputs": rows, "parameters": parameters})
    assert answer.status == 422 and message in answer.json["error"]


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("bolt", "top_k = 3", "top_k does not apply to the task forecast"),
        ("bolt", "quantiles = ['a']", "^quantiles takes up to"),
        pytest.param("bolt", "horizon = 3000", "above max_horizon", marks=pytest.mark.slow),
        pytest.param("fill", "horizon = 3", "horizon does not apply", marks=pytest.mark.slow),
    ],
)
def test_keys_that_do_not_apply(folders, tmp_path, name, keys, message):
    (tmp_path / "models.toml").write_text(f'[models.m]\nmodel = "{folders[name]}"\n{keys}\n')
    with pytest.raises(memfit.InputError, match=message):
        memfit.serve(config=tmp_path / "models.toml", dry_run=True)
