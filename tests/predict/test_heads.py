"""A model runs the head that its files give it, and what the files leave open is asked."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import memfit
from support import texts
from support.answers import Reference, assert_same
from support.command import read_jsonl, write_jsonl

PAIRS = [{"query": "Who left?", "text": text} for text in ("Marta left Lisbon.", "", "Nobody knows")]
TWO_LABELS = {"id2label": {0: "LABEL_0", 1: "LABEL_1"}}


def results(model, rows, **flags):
    with memfit.load(model, threads=1, **flags) as predictor:
        return list(predictor.predict(rows))


@pytest.fixture
def changed(tmp_path_factory):
    """A copy of a model with other keys in its config, and with its tensors passed through a function."""

    def change(model, tensors=None, **keys):
        folder = shutil.copytree(model, tmp_path_factory.mktemp("changed") / "model")
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | keys))
        if tensors:
            path = folder / "model.safetensors"
            save_file(tensors(load_file(path)), path, {"format": "pt"})
        return folder

    return change


def pair_logits(model):
    reference = Reference(model, "classify")
    with torch.inference_mode():
        return torch.cat([reference._run(*pair.values())[0][0].logits for pair in PAIRS])


def test_a_regression_model_gives_its_value(zoo, changed):
    model = zoo("bert", "rerank")
    logits = pair_logits(model)[:, 0]
    assert_same(results(changed(model, problem_type="regression"), PAIRS), logits.tolist())
    assert_same(results(model, PAIRS, raw_scores=True), logits.tolist())
    named = changed(model, sbert_ce_default_activation_function="torch.nn.modules.linear.Identity")
    assert_same(results(named, PAIRS), logits.sigmoid().tolist())


def test_a_cross_encoder_with_two_labels(zoo, changed):
    model = zoo("bert", "classify", **TWO_LABELS)
    logits = pair_logits(model)
    relevance = logits.softmax(1)[:, 1]
    assert_same(results(model, PAIRS, task="rerank"), relevance.tolist())
    assert_same(results(model, PAIRS, task="rerank", raw_scores=True), relevance.logit().tolist())
    independent = changed(model, problem_type="multi_label_classification")
    assert_same(results(independent, PAIRS, task="rerank"), logits[:, 1].sigmoid().tolist())
    saved = changed(model, sentence_transformers={"activation_fn": "torch.nn.modules.linear.Identity"})
    assert_same(results(saved, PAIRS), relevance.tolist())
    for raw, scores in ((False, logits.softmax(1)), (True, logits)):
        wanted = [[{"label": f"LABEL_{int(row.argmax())}", "score": float(row.max())}] for row in scores]
        assert_same(results(model, PAIRS, query_column="query", raw_scores=raw), wanted)
    with pytest.raises(memfit.InputError, match="3 labels"):
        memfit.load(zoo("bert", "classify"), task="rerank")


@pytest.mark.parametrize("name", ["pairs.jsonl", "pairs.csv"])
def test_a_classifier_asks_about_a_query_column(zoo, tmp_path, name):
    model, source, output = zoo("bert", "classify", **TWO_LABELS), tmp_path / name, tmp_path / "out.jsonl"
    if name.endswith("csv"):
        source.write_text("Query,text\nWho left?,Marta left Lisbon.\n")
    else:
        write_jsonl(source, PAIRS[:1])
    with pytest.raises(memfit.InputError, match=r"--query-column .* --text-column"):
        memfit.predict(model, source, output, quiet=True, skip_bad_rows=True)
    assert not output.exists()
    memfit.predict(model, source, output, quiet=True, text_column="text")
    alone = Reference(model, "classify")({"text": PAIRS[0]["text"]})
    assert_same(read_jsonl(output)[0]["classification"], alone)


@pytest.mark.parametrize("task", ["embed", "classify", "rerank", "ner", "qa"])
@pytest.mark.parametrize(
    "family",
    ["bert", *(pytest.param(name, marks=pytest.mark.slow) for name in ("distilbert", "roberta", "albert"))],
)
def test_a_class_of_the_users_own_runs_its_weights_head(zoo, changed, family, task):
    model, rows = zoo(family, task), texts.rows_for(task, [texts.prose(0, 12)])
    wanted = [Reference(model, task)(rows[0])]
    own = changed(model, architectures=["TicketModel"])
    assert_same(results(own, rows), wanted)
    assert_same(results(own, rows, task=task), wanted)
    assert_same(results(changed(model, architectures=None), rows), wanted)


def test_what_pretraining_and_a_loss_leave_is_no_head(zoo, changed):
    (vector,) = results(changed(zoo("bert", "fill-mask"), architectures=None), ["Marta left"])
    assert vector.shape == (32,)
    model, rows = zoo("bert", "classify"), ["Marta left"]
    weighted = changed(model, lambda old: old | {"loss_fct.weight": np.ones(3, "f")}, architectures=["Own"])
    assert results(weighted, rows) == results(model, rows)
    assert results(changed(model, architectures=["BertModel"]), rows, task="classify") == results(model, rows)


@pytest.mark.parametrize(
    ("task", "saved_from", "added"),
    [
        ("ner", "BertCrfForTokenClassification", "crf.transitions"),
        ("classify", "TwoLayers", "hidden.weight"),
        ("embed", "HF_ColBERT", "linear.weight"),
    ],
)
def test_another_head_is_refused(zoo, changed, task, saved_from, added):
    model = changed(
        zoo("bert", task), lambda old: old | {added: np.eye(5, dtype="f")}, architectures=[saved_from]
    )
    for flags in ({}, {"task": "ner"}, {"task": "classify"}):
        with pytest.raises(memfit.InputError, match=f"{saved_from}.*{added}.*does not compute"):
            memfit.load(model, **flags)
    assert results(model, ["a"], task="embed")[0].shape == (32,)


def test_a_lone_linear_layer_is_a_tagger_only_if_its_labels_or_the_user_say_so(zoo, changed):
    model = zoo("bert", "ner")
    unsure = changed(model, architectures=["Own"], id2label=dict(enumerate("abcde")), label2id=None)
    for flags in ({}, {"task": "classify"}):
        with pytest.raises(memfit.InputError, match="give --task ner"):
            memfit.load(unsure, **flags)
    assert results(unsure, ["Marta left"], task="ner")[0]
    with pytest.raises(memfit.InputError, match="use --task classify"):
        memfit.load(zoo("bert", "classify"), task="ner")


@pytest.mark.slow
def test_families_whose_heads_have_the_same_tensors(zoo, changed):
    for family, task in (("modernbert", "classify"), ("modernbert", "ner"), ("qwen3", "ner")):
        model, rows = zoo(family, task), ["Marta left Lisbon"]
        assert results(changed(model, architectures=["Own"]), rows) == results(model, rows)
    with pytest.raises(memfit.InputError, match="--task qa"):
        memfit.load(changed(zoo("modernbert", "qa"), architectures=["Own"]))


@pytest.fixture(scope="module")
def reader(zoo, tmp_path_factory):
    """A model that often prefers the empty answer, some rows, and their answers with it and without."""
    model = shutil.copytree(zoo("bert", "qa"), tmp_path_factory.mktemp("reader") / "model")
    rows = texts.rows_for("qa", [texts.prose(seed, 2 + 4 * seed) for seed in range(12)])
    reference = Reference(model, "qa", 48)
    with torch.no_grad():
        encoded = reference.tokenizer(*rows[5].values(), return_tensors="pt")
        states = reference.model.bert(**encoded)[0][0]
        for _ in range(10):
            reference.model.qa_outputs.weight += 0.04 * (states[0] - states[1:].mean(0))
            abstaining = [reference(row | {"allow_no_answer": True}) for row in rows]
            if abstaining.count(None) >= 3:
                break
    reference.model.save_pretrained(model)
    assert 0 < abstaining.count(None) < len(rows)
    return model, rows, abstaining, [reference(row) for row in rows]


def test_qa_can_abstain(reader, tmp_path):
    model, rows, abstaining, answering = reader
    assert_same(results(model, rows, max_length=48), answering)
    source, output = write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    memfit.predict(model, source, output, max_length=48, allow_no_answer=True, quiet=True)
    assert_same([row["answer"] for row in read_jsonl(output)], abstaining)


@pytest.mark.parametrize(
    ("keys", "card", "abstains"),
    [
        ({"finetuning_task": "squad2"}, None, True),
        ({"version_2_with_negative": True}, None, True),
        ({"task_specific_params": {"question-answering": {"handle_impossible_answer": True}}}, None, True),
        ({}, "---\r\nlanguage: en\r\ndatasets:\r\n- mrqa\r\n- rajpurkar/squad_v2\r\n---\r\n", True),
        ({}, "---\ndatasets: [squad2]\n---\n", True),
        ({}, "---\ndatasets:\n- squad\nmetrics:\n- squad_v2\n---\ndatasets: squad_v2\n", False),
        ({"allow_no_answer": False}, "---\ndatasets: squad_v2\n---\n", False),
    ],
)
def test_qa_abstains_unasked_if_its_files_say_so(reader, changed, keys, card, abstains):
    model, rows, abstaining, answering = reader
    model = changed(model, **keys)
    if card:
        (model / "README.md").write_bytes(card.encode())
    assert_same(results(model, rows, max_length=48), abstaining if abstains else answering)
    assert_same(results(model, rows, max_length=48, allow_no_answer=False), answering)
