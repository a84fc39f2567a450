"""Damaged, foreign and unsafe models get a clear error."""

import json
import random
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

import memfit
from memfit.models.weights import Weights
from support.answers import assert_same


@pytest.fixture
def folder(zoo, tmp_path):
    return shutil.copytree(zoo("bert", "classify"), tmp_path / "model")


def refusal(folder):
    with pytest.raises(memfit.InputError) as error:
        memfit.load(folder)
    return str(error.value)


def test_a_folder_with_no_weights(folder):
    (folder / "model.safetensors").rename(folder / "tf_model.h5")
    assert "no model.safetensors and no pytorch_model.bin" in refusal(folder)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "nonesuch"}, "nonesuch"),
        ({"hidden_size": 64}, "shape"),
        ({"hidden_size": "32"}, "hidden_size"),
        ({"num_hidden_layers": 3}, "encoder.layer.2"),
        ({"num_attention_heads": 5}, "config.json"),
        ({"hidden_act": "mish"}, "mish"),
        ({"position_embedding_type": "relative_key"}, "absolute"),
        ({"auto_map": {"AutoModel": "modeling.Own"}}, "never runs"),
        ({"id2label": {"1": "a", "2": "b"}}, "id2label"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_run(folder, change, named):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    assert named in refusal(folder)


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
)
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_file_that_is_cut_short(folder, name, share):
    data = (folder / name).read_bytes()
    (folder / name).write_bytes(data[: int(share * len(data))])
    assert name in refusal(folder)


def test_a_git_lfs_pointer(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal(folder)


def test_an_index_cannot_name_files_elsewhere(folder):
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    index = {"weight_map": {"classifier.bias": "../outside.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "outside its own folder" in refusal(folder)


def test_layer_norms_under_tensorflows_names(folder):
    wanted = list(memfit.load(folder).predict(["Marta left"]))
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    renamed = {
        n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t
        for n, t in tensors.items()
    }
    safetensors.torch.save_file(renamed, folder / "model.safetensors")
    assert_same(list(memfit.load(folder).predict(["Marta left"])), wanted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_tensors_are_read_as_torch_reads_them(tmp_path, dtype):
    matrix = torch.randn(700, 301, generator=torch.Generator().manual_seed(0)).to(dtype)
    safetensors.torch.save_file({"matrix": matrix}, tmp_path / "w.safetensors")
    weights, rows = Weights([tmp_path / "w.safetensors"]), np.zeros((4, 301), np.float32)
    assert np.array_equal(weights.read("matrix", (700, 301)), matrix.float())
    weights.read_rows("matrix", [699, 0, 5], rows)
    assert np.array_equal(rows[:3], matrix.float()[[699, 0, 5]])
    weights.close()


def test_a_huge_header_is_told_from_a_damaged_one(tmp_path):
    path, whole = tmp_path / "w.safetensors", safetensors.torch.save({"a": torch.ones(2)}, {"a": "x" * 3**14})
    for data, message in (
        (whole, "has a header of .* less metadata"),
        (whole[:-100], "is not a whole"),
        (whole[:8] + b"?" + whole[9:], "is not a whole"),
    ):
        path.write_bytes(data)
        with pytest.raises(memfit.InputError, match=message):
            Weights([path])


def test_a_damaged_header_is_an_error_or_still_readable(tmp_path):
    whole, rng, refused = (
        safetensors.torch.save({"a": torch.ones(3, 2), "b": torch.ones(4)}),
        random.Random(0),
        0,
    )
    for _ in range(600):
        data = bytearray(whole)
        data[rng.randrange(len(data) - 40)] = rng.choice(b'0123456789-.,:"[]{}e\x00\xff')
        (tmp_path / "w.safetensors").write_bytes(data)
        try:
            weights = Weights([tmp_path / "w.safetensors"])
            assert weights.read("a", (3, 2)).tolist() == [[1, 1]] * 3
        except memfit.InputError as error:
            refused += "w.safetensors" in str(error)
    assert refused > 400
