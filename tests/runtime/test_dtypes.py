"""int16 and int8 are near float32, and each type has the same bits whatever the budget and batch-mates."""

import numpy as np
import pytest

import memfit
from memfit.runtime.runner import Layout
from support import texts
from support.command import read_jsonl, write_jsonl
from support.layouts import RESIDENT, STREAMED, results

TEXTS = [*texts.mixed(16), texts.prose(1, 150), texts.prose(2, 400)]
ALONE = Layout(True, 1, 1)  # a wave has one text
LEAST_COSINE = {"int16": 0.99999, "int8": 0.995}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", {"hidden": 42, "heads": 6, "hidden_act": "relu"}),
        pytest.param("mpnet", {}, marks=pytest.mark.slow),
        ("modernbert", {"layers": 3}),
        ("nomic_bert", {"layers": 3}),
        ("bert", {}),
        ("qwen3", {"layers": 3}),
        ("deberta-v2", {"layers": 3, "conv_kernel_size": 3, "embedding_size": 20}),
        pytest.param("electra", {}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_near_float32_and_the_same_bits_in_every_layout(zoo, family, settings):
    model, flags = zoo(family, **settings), {"max_length": 1100 if "layers" in settings else 512}
    vectors = {}
    for dtype in ("float32", *LEAST_COSINE):
        vectors[dtype] = np.stack(results(model, TEXTS, RESIDENT, dtype=dtype, **flags))
        for layout in (STREAMED, ALONE):
            assert np.array_equal(results(model, TEXTS, layout, dtype=dtype, **flags), vectors[dtype]), dtype
    exact = vectors["float32"].astype(float)
    for dtype, least in LEAST_COSINE.items():
        got = vectors[dtype].astype(float)
        cosines = (got * exact).sum(axis=1) / np.linalg.norm(got, axis=1) / np.linalg.norm(exact, axis=1)
        assert cosines.min() > least and not np.array_equal(got, exact), dtype


@pytest.mark.parametrize("dtype", ["float32", *LEAST_COSINE])
def test_a_first_token_alone_is_scored_as_among_others(zoo, dtype):
    model, flags = zoo("bert", "classify"), {"dtype": dtype, "top_k": 3}
    assert results(model, TEXTS, ALONE, **flags) == results(model, TEXTS, STREAMED, **flags)


@pytest.mark.parametrize("dtype", LEAST_COSINE)
def test_another_dtype_is_another_job(zoo, tmp_path, dtype):
    source, output = write_jsonl(tmp_path / "in.jsonl", [{"text": "Marta left"}]), tmp_path / "out.jsonl"
    assert memfit.predict(zoo(), source, output, dtype=dtype, quiet=True).plan["dtype"] == dtype
    with pytest.raises(memfit.InputError, match="--overwrite"):
        memfit.predict(zoo(), source, output, quiet=True)
    assert len(read_jsonl(output)) == 1


def test_where_there_is_no_such_type_it_is_refused(zoo):
    for dtype in LEAST_COSINE:
        with pytest.raises(memfit.InputError, match="own encoder"):
            memfit.load(zoo("qwen3", "classify"), dtype=dtype)
    with pytest.raises(memfit.InputError, match="not available on cpu"):
        memfit.load(zoo(), dtype="bfloat16")
