"""`train` with a trained folder as MODEL."""

import json
import shutil
from importlib import import_module
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import memfit
from memfit import InputError
from support.command import write_jsonl
from support.tagged import NAMES, labelled, sentences, write_conll, write_vectors

SMALL = {"threads": 1, "max_row_bytes": "64KiB"}
OLD = {label: NAMES[label] for label in ("PER", "LOC")}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    monkeypatch.setattr(import_module("memfit.train.job"), "find_spec", lambda name: None)  # it draws nothing
    write_vectors("glove.txt")
    write_conll("old.conll", sentences(200, names=OLD))
    write_conll("dev.conll", sentences(40, seed=1, names=OLD))
    return tmp_path


def labels(folder):
    with open(f"{folder}/tagger.json") as file:
        return json.load(file)["names"]


@pytest.mark.parametrize("over", ["vectors", "encoder"])
def test_a_negligible_rate_keeps_every_score_whatever_the_new_data_is(zoo, over):
    model, options = ("glove.txt", {}) if over == "vectors" else (zoo(), {"max_length": 16})
    memfit.train(model, "old.conll", "first", epochs=3, **options, **SMALL)
    before = memfit.evaluate("first", "dev.conll", **SMALL)
    new = write_conll("new.conll", sentences(30, seed=2, names={"ORG": NAMES["ORG"], "per": ["Chen"]}))
    receipt = memfit.train("first", new, "second", epochs=1, learning_rate=1e-12, test="dev.conll", **SMALL)
    assert labels("second") == [*labels("first"), "ORG"]
    shutil.rmtree("first")
    assert memfit.evaluate("second", "dev.conll", **SMALL) == before and before["f1"] > 0.5
    assert receipt.plan["test_f1"] == pytest.approx(before["f1"])


def test_a_new_label_is_learnt_and_other_first_weights_are_another_job():
    memfit.train("glove.txt", "old.conll", "first", epochs=3, **SMALL)
    new = write_conll("new.conll", sentences(200, seed=2))
    memfit.train("first", new, "second", epochs=3, **SMALL)
    scores = memfit.evaluate("second", write_conll("test.conll", sentences(40, seed=3)), **SMALL)
    assert min(scores["per_label"][label]["f1"] for label in NAMES) > 0.8
    memfit.train("glove.txt", "old.conll", "other", epochs=1, **SMALL)
    shutil.copyfile("other/tagger.safetensors", "first/tagger.safetensors")
    with pytest.raises(InputError, match="--overwrite"):
        memfit.train("first", new, "second", epochs=3, **SMALL)


@pytest.mark.parametrize("task", ["ner", "classify"])
@pytest.mark.parametrize(
    "methods", [("frozen", "finetune"), ("finetune", "frozen"), ("frozen", "lora")], ids="-".join
)
@pytest.mark.slow_but("frozen-finetune-ner")
def test_another_method_keeps_the_encoder_and_the_labels(fit, zoo, task, methods):
    def data(name, labels):
        made = sentences(20, names={label: NAMES[label] for label in labels})
        return write_conll(name, made) if task == "ner" else write_jsonl(name, labelled(made, several=True))

    def summary(folder):
        return json.loads(Path(folder, "training.json").read_text())

    def words(folder):
        tensors = load_file(next(Path(folder).glob("encoder/model.*"), f"{folder}/model.safetensors"))
        return next(values for name, values in tensors.items() if "word_embeddings" in name)

    suffix, short = "conll" if task == "ner" else "jsonl", {"epochs": 1, "max_length": 32}
    fit(zoo(), data(f"old.{suffix}", ["PER", "ORG"]), "first", task=task, method=methods[0], **short)
    new = data(f"new.{suffix}", ["LOC", "ORG"])
    receipt = fit("first", new, "second", method=methods[1], learning_rate=1e-30, test=new, **short)
    assert summary("second")["labels"] == [*summary("first")["labels"], "LOC"]
    assert (words("second") == words("first")).all()
    said = "\n".join(receipt.notes)
    assert "labels of first are kept, but not its" in said and "the training data lacks 'PER'" in said
    shutil.rmtree("first")
    assert memfit.evaluate("second", new, **SMALL)["f1"] == pytest.approx(receipt.plan["test_f1"])
