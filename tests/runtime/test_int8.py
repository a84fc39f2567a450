"""`--dtype int8` is near float32, and gives the same bits whatever the budget and the batch-mates."""

import numpy as np
import pytest
import safetensors.numpy

import memfit
from memfit.models.families.spec import Tensor
from memfit.models.weights import Weights
from memfit.runtime.kernels import int8
from memfit.runtime.kernels.onnx_runtime import Graph
from memfit.runtime.runner import Layout
from support import texts
from support.answers import assert_same
from support.command import read_jsonl, write_jsonl
from support.layouts import RESIDENT, STREAMED, results

TEXTS = [*texts.mixed(16), texts.prose(1, 150), texts.prose(2, 400)]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", {"hidden": 42, "heads": 6, "hidden_act": "relu"}),
        pytest.param("mpnet", {}, marks=pytest.mark.slow),
        ("modernbert", {"layers": 3}),
        ("nomic_bert", {"layers": 3}),
        ("bert", {}),
        ("qwen3", {"layers": 3}),
    ],
    ids=str,
)
def test_near_float32_and_the_same_bits_in_every_layout(zoo, family, settings):
    model, flags = zoo(family, **settings), {"max_length": 1100 if "layers" in settings else 512}
    exact = np.stack(results(model, TEXTS, RESIDENT, **flags))
    got = np.stack(results(model, TEXTS, RESIDENT, dtype="int8", **flags))
    cosines = (got * exact).sum(axis=1) / np.linalg.norm(got, axis=1) / np.linalg.norm(exact, axis=1)
    assert cosines.min() > 0.995 and not np.allclose(got, exact, atol=1e-4)
    for layout in (STREAMED, Layout(True, 1, 1)):  # in the last, each text is alone
        assert np.array_equal(results(model, TEXTS, layout, dtype="int8", **flags), got)


def test_a_first_token_alone_is_scored_as_among_others(zoo):
    model, flags = zoo("bert", "classify"), {"dtype": "int8", "top_k": 3}
    together, alone = (results(model, TEXTS, layout, **flags) for layout in (STREAMED, Layout(True, 1, 1)))
    assert_same(alone, together)


def product(tmp_path, weight, rows, spreader=None, kind="signed"):
    """`rows @ weight.T` in int8: from the runtime, and from its bytes in exact arithmetic."""
    safetensors.numpy.save_file({"w": weight}, tmp_path / "w.safetensors")
    weights = Weights([tmp_path / "w.safetensors"])
    matrix, scales = np.empty(weight.shape[::-1], np.int8), np.empty(len(weight), np.float32)
    int8.convert(weights, Tensor("w", weight.shape, weight.shape), matrix, scales, spreader)
    weights.close()
    out, quantized = np.empty((len(rows), len(weight)), np.float32), np.empty(rows.shape, np.uint8)
    steps = np.empty(len(rows), np.float32)
    graph = Graph(int8.quantize("rows", kind) + int8.linear("w", "rows", "out", False, kind), int8.CONSTANTS)
    places = int8.places({"out": out}, {"rows": quantized}, steps)
    graph.run({"rows": rows, "out": out, "w.weight": matrix, "w.scales": scales, **places})
    sums = (quantized.astype(np.int64) - int8.CONSTANTS[f"{kind}.zero"]) @ matrix
    return out, sums * scales * steps[:, None], matrix


@pytest.mark.parametrize("inputs", [1, 7, 64, 1001])
def test_no_sum_saturates(tmp_path, inputs):
    rng = np.random.default_rng(inputs)
    # Weights of one sign and size, on rows at the top of their range, are the worst case.
    weight = (
        rng.uniform(0.9, 1, (150, inputs)) * rng.choice([-1, 1], (150, 1)) * rng.uniform(0.01, 9, (150, 1))
    )
    weight[50:100] *= rng.random((50, inputs)) < 0.5
    weight[-1] = 0
    rows = np.vstack([np.ones((3, inputs)), rng.normal(size=(20, inputs)), np.zeros((1, inputs))])
    got, exact, _ = product(tmp_path, weight.astype(np.float32), rows.astype(np.float32))
    np.testing.assert_allclose(got, exact, rtol=1e-5)
    assert (np.abs(got - rows @ weight.T) <= 0.03 * np.abs(rows) @ np.abs(weight).T + 1e-9)[:3].all()


@pytest.mark.parametrize("saturates", [True, False])
def test_weights_use_the_range_that_the_cpu_allows(tmp_path, monkeypatch, saturates):
    monkeypatch.setattr(int8, "saturates", lambda: saturates)
    weight = np.random.default_rng(0).normal(size=(40, 300)).astype(np.float32)
    sizes = np.abs(product(tmp_path, weight, weight)[2].astype(int))
    if saturates:
        assert set((sizes[::2] + sizes[1::2]).max(axis=0)) <= {126, 127, 128}
    else:
        assert set(sizes.max(axis=0)) == {127}


def test_a_loud_token_does_not_drown_a_quiet_one(tmp_path):
    rng = np.random.default_rng(0)
    weight, rows = rng.normal(size=(2, 30, 200)).astype(np.float32)
    rows *= np.logspace(-6, 6, 30, dtype=np.float32)[:, None]
    got, wanted = product(tmp_path, weight, rows)[0], rows @ weight.T
    assert (np.linalg.norm(got - wanted, axis=1) < 0.03 * np.linalg.norm(wanted, axis=1)).all()


def test_one_huge_channel_does_not_drown_the_others(tmp_path):
    rng = np.random.default_rng(0)
    weight, rows = rng.normal(size=(2, 30, 256)).astype(np.float32)
    rows[:, 7] = 100
    wanted, spread = rows @ weight.T, np.empty_like(rows)
    spreader = Graph(int8.spread("rows"), int8.CONSTANTS)
    spreader.run(int8.spread_places("rows", rows, spread))
    plain, turned = product(tmp_path, weight, rows)[0], product(tmp_path, weight, spread, spreader)[0]
    assert np.linalg.norm(turned - wanted) < 0.5 * np.linalg.norm(plain - wanted)


def test_another_dtype_is_another_job(zoo, tmp_path):
    source, output = write_jsonl(tmp_path / "in.jsonl", [{"text": "Marta left"}]), tmp_path / "out.jsonl"
    assert memfit.predict(zoo(), source, output, dtype="int8", quiet=True).plan["dtype"] == "int8"
    with pytest.raises(memfit.InputError, match="--overwrite"):
        memfit.predict(zoo(), source, output, quiet=True)
    assert len(read_jsonl(output)) == 1


def test_where_there_is_no_int8_it_is_refused(zoo):
    with pytest.raises(memfit.InputError, match="own encoder"):
        memfit.load(zoo("qwen3", "classify"), dtype="int8")
    with pytest.raises(memfit.InputError, match="not available on cpu"):
        memfit.load(zoo(), dtype="bfloat16")
