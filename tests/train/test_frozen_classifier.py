"""`train --task classify --method frozen`, and how any classifier's labels are read."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import memfit
from memfit import InputError, MemfitError
from memfit.train import loop
from memfit.train.frozen.linear import LinearLearner
from support.command import write_jsonl
from support.tables import write_table
from support.tagged import labelled, read_log, sentences

pytestmark = pytest.mark.filterwarnings("ignore")

MADE = sentences(200, parts=(1, 2))
ONE, SEVERAL = labelled(MADE), labelled(MADE, several=True)
TEXTS = [row["text"] for row in ONE]


@pytest.fixture
def classify(fit, zoo):
    def run(rows, output="out", model=None, **options):
        data = write_jsonl(f"{output}.jsonl", rows)
        return fit(model or zoo(), data, output, **{"task": "classify", "epochs": 3} | options)

    return run


def summary(folder="out"):
    return json.loads(Path(folder, "training.json").read_text())


def logits(folder, texts=TEXTS):
    labels = summary(folder)["labels"]
    found = memfit.load(folder, top_k=len(labels), raw_scores=True).predict(texts)
    return np.array(
        [[{one["label"]: one["score"] for one in row}[label] for label in labels] for row in found]
    )


def test_it_learns_what_a_logistic_regression_does_and_evaluate_agrees(classify, zoo):
    test = write_jsonl("test.jsonl", ONE[150:])
    receipt = classify(ONE[:150], test=test, epochs=60, learning_rate=0.02, dropout=0)
    vectors, labels = np.array(list(memfit.load(zoo()).predict(TEXTS))), [row["label"] for row in ONE]
    theirs = LogisticRegression(C=10, max_iter=500).fit(vectors[:150], labels[:150])
    assert receipt.plan["test_accuracy"] >= theirs.score(vectors[150:], labels[150:]) - 0.06 > 0.4
    assert memfit.evaluate("out", test, quiet=True) == summary()["test"]


@pytest.mark.parametrize("rows", [ONE, SEVERAL], ids=["one", "several"])
def test_the_loss_is_that_of_the_saved_models_scores(classify, rows):
    classify(rows, epochs=1, learning_rate=1e-30, dropout=0, batch_size=150)
    labels, found = summary()["labels"], logits("out").astype(float)
    right = np.array([[label in np.ravel(row["label"]) for label in labels] for row in rows])
    if rows is SEVERAL:
        wanted = log_loss(right.ravel(), 1 / (1 + np.exp(-found.ravel())))
    else:
        wanted = log_loss(right, np.exp(found) / np.exp(found).sum(axis=1, keepdims=True))
    assert read_log("out")[0]["loss"] == pytest.approx(wanted, rel=2e-3)  # the cache holds float16
    totals = [sum(one["score"] for one in row) for row in memfit.load("out", top_k=9).predict(TEXTS[:9])]
    assert np.allclose(totals, 1) == (rows is ONE)


@pytest.mark.parametrize("has_modules", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_folder_stands_alone_and_sentence_transformers_gives_its_logits(classify, zoo, has_modules):
    from sentence_transformers import SentenceTransformer, models

    if has_modules:
        parts = [
            models.Transformer(str(zoo())),
            models.Pooling(32, "cls"),
            models.Dense(32, 16),
            models.Normalize(),
        ]
        prompts = {"prompts": {"query": "query: "}, "default_prompt_name": "query", "truncate_dim": 8}
        SentenceTransformer(modules=parts, **prompts).save("base")
    else:
        shutil.copytree(zoo(), "base")
    vectors = list(memfit.load("base", max_length=9, dimensions=16 if has_modules else 32).predict(TEXTS[:9]))
    classify(ONE, model="base", max_length=9)
    shutil.rmtree("base")
    np.testing.assert_allclose(logits("out"), SentenceTransformer("out").encode(TEXTS), atol=2e-3)
    np.testing.assert_allclose(list(memfit.load("out/encoder").predict(TEXTS[:9])), vectors, atol=1e-6)


def test_going_on_keeps_the_logits_and_adds_classes(classify):
    classify(ONE, "first")
    more = [*ONE[:20], {"text": "Quite another thing", "label": "Extra"}, {"text": "Anna", "label": "per"}]
    classify(more, model="first", task=None, learning_rate=1e-30)
    assert summary()["labels"] == [*summary("first")["labels"], "Extra"]
    np.testing.assert_allclose(logits("out")[:, :-1], logits("first"), atol=1e-3)
    assert (logits("out").argmax(axis=1) == logits("first").argmax(axis=1)).all()


def test_a_stopped_job_resumes_to_the_same_bits_and_reuses_its_vectors(classify, monkeypatch):
    assert classify(SEVERAL, "whole", validation_split=0.2).plan["embedded_tokens"]
    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "_CHECKPOINT_SPACING", 0)
    update = LinearLearner.update

    def stopping(self, step, *rest):
        if step == 7:
            raise MemfitError("stopped")
        update(self, step, *rest)

    with monkeypatch.context() as patch, pytest.raises(MemfitError, match="stopped"):
        patch.setattr(LinearLearner, "update", stopping)
        classify(SEVERAL, validation_split=0.2)
    plan = classify(SEVERAL, validation_split=0.2).plan
    assert (plan["resumed_rows"], plan["embedded_tokens"]) == (224, 0)
    assert (
        Path("out/head/model.safetensors").read_bytes() == Path("whole/head/model.safetensors").read_bytes()
    )
    classify(ONE, overwrite=True)
    assert not json.loads(Path("out/classifier.json").read_text())["multi_label"]


def with_labels(labels):
    return [{"text": text, "label": label} for text, label in zip(TEXTS, labels, strict=False)]


@pytest.mark.parametrize(
    ("given", "options", "labels", "supports"),
    [
        ([10, 2, "2.0", -1], {}, ["-1", "2", "10"], [1, 2, 1]),
        (["Late", "billing", " late "], {}, ["billing", "Late"], [1, 2]),
        (["a", "A", "a"], {"labels": "a,A"}, ["a", "A"], [2, 1]),
        ([1, 0, "pos"], {"labels": "neg,pos"}, ["neg", "pos"], [1, 2]),
        ([[0, 1, 1], [1, 1, 0], [0, 0, 0]], {"labels": "x,y,z"}, ["x", "y", "z"], [1, 2, 1]),
        ([["b", "a"], [], "a"], {}, ["a", "b"], [2, 1]),
    ],
)
def test_labels_as_people_write_them(classify, given, options, labels, supports):
    classify(with_labels(given), test="out.jsonl", **options)
    found = summary()
    assert found["labels"] == labels
    assert [found["test"]["per_label"][label]["support"] for label in labels] == supports


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["a", None], "line 2: it has no label"),
        ([1, 4.5], "line 2: its label 4.5 is a fraction"),
        ([[0, 1, 0]], "line 1: its labels are a 0 or 1 for each class"),
        ([[0, 1], [1, 0]], "the same labels"),
        (["a", "A"], "the same label,"),
    ],
)
def test_labels_that_teach_nothing_right_are_refused(classify, given, message):
    with pytest.raises(InputError, match=message):
        classify(with_labels(given))


def test_a_class_that_only_the_validation_data_has_is_missed(classify):
    validation = write_jsonl("dev.jsonl", with_labels(["new", "a"]))
    receipt = classify(with_labels("abab"), validation=validation)
    assert summary()["labels"] == ["a", "b"] and any("'new'" in note for note in receipt.notes)
    assert read_log("out")[-1]["validation"]["per_label"]["new"]["recall"] == 0


@pytest.mark.parametrize("sign", ["#", pytest.param(", ", marks=pytest.mark.slow)])
def test_labels_that_share_a_cell_are_split_only_when_asked(classify, fit, zoo, sign):
    rows = [row | {"label": sign.join(row["label"])} for row in SEVERAL]
    data, full = write_table(Path("in.csv"), rows), write_jsonl("full.jsonl", [r for r in rows if r["label"]])
    options = {"task": "classify", "epochs": 3}
    with pytest.raises(InputError, match=f"whose parts are also classes.*{sign.strip()!r}"):
        fit(zoo(), full, "out", **options)
    fit(zoo(), data, "out", label_separator=sign.strip(), test=data, **options)
    classify(SEVERAL, "lists")
    assert (logits("out") == logits("lists")).all()
    assert memfit.evaluate("out", data, label_separator=sign.strip(), quiet=True) == summary()["test"]
    whole = fit(zoo(), full, "whole", label_separator="none", **options)
    assert whole.plan["classes"] > 3 and not whole.plan["multi_label"]


def test_a_label_in_another_unicode_form_is_the_same_class(classify):
    labels = ["café", "cafe\u0301", "\uff43afé", "1", "\uff11"]
    classify([{"text": "Paris", "label": label} for label in labels], epochs=1)
    assert summary()["labels"] == ["1", "café"]


@pytest.mark.parametrize(
    ("label", "message"),
    [("NaN", "line 3: .*a missing one"), ("#N/A", "a missing one"), ("NA", "among numbers")],
)
def test_a_missing_label_is_not_learnt_as_a_class(classify, label, message):
    with pytest.raises(InputError, match=message):
        classify([{"text": "Paris", "label": one} for one in (0, 1, label)])


@pytest.mark.parametrize("column", ["label", "category"])
def test_forgetting_the_task_gives_its_flag(classify, column):
    with pytest.raises(InputError, match="--task classify"):
        classify([{"text": "Paris", column: "place"}], task=None)


def test_another_fault_that_mentions_a_column_gives_no_task(classify):
    with pytest.raises(InputError, match="is a number") as refusal:
        classify([{"tokens": ["Paris"], "tags": ["1"]}], task=None)
    assert "column" in str(refusal.value) and "--task" not in str(refusal.value)


def test_a_label_that_was_rejected_in_prodigy_is_not_learnt_or_scored(classify):
    export = [row | {"answer": "accept", "_view_id": "classification"} for row in ONE[:20]]
    export.insert(2, export[0] | {"label": "wrong", "answer": "reject"})
    with pytest.raises(InputError, match=r"line 3: its answer in Prodigy is reject"):
        classify(export, epochs=1)
    assert classify(export, epochs=1, skip_bad_rows=True).rows == 20 and "wrong" not in summary()["labels"]
    scores = memfit.evaluate("out", write_jsonl("export.jsonl", export), skip_bad_rows=True, quiet=True)
    assert scores == memfit.evaluate("out", write_jsonl("plain.jsonl", ONE[:20]), quiet=True)


@pytest.mark.parametrize("column", ["category", "Answer"])
def test_a_named_column_of_labels_is_not_taken_for_prodigys_answer(classify, column):
    rows = [{"text": row["text"], column: ("accept", "reject")[at % 2]} for at, row in enumerate(ONE[:20])]
    assert classify([row | {"_view_id": "x"} for row in rows], epochs=1, label_column=column).rows == 20
    assert sorted(summary()["labels"]) == ["accept", "reject"]
