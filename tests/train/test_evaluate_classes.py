"""`evaluate` on classifiers, against scikit-learn's scores of what `transformers` gives."""

import json
import random

import datasets
import pandas as pd
import pytest
import torch
import transformers
from sklearn import metrics

import memfit
from memfit import InputError
from support.command import run, smallest_budget, write_jsonl
from support.tables import write_table
from support.tagged import sentences

NAMES = ["billing", "delivery", "other"]
TEXTS = [" ".join(words) for words, _ in sentences(60)]
MULTI = {"problem_type": "multi_label_classification"}
_RNG = random.Random(0)
CLASSES = [_RNG.randrange(3) for _ in TEXTS]
FLAGS = [[_RNG.randrange(2) for _ in NAMES] for _ in TEXTS]
ROWS = [{"text": text, "label": NAMES[number]} for text, number in zip(TEXTS, CLASSES, strict=True)]


def evaluate(*arguments, **options):
    return memfit.evaluate(*arguments, threads=1, **options)


def logits(folder, *columns):
    given = transformers.AutoTokenizer.from_pretrained(folder)(*columns, padding=True, return_tensors="pt")
    with torch.no_grad():
        return transformers.AutoModelForSequenceClassification.from_pretrained(folder)(**given).logits.numpy()


@pytest.fixture(scope="module")
def classifier(zoo, tmp_path_factory):
    """Makes a model whose classes are all about as likely on these texts: random ones favour one."""

    def make(**settings):
        source, folder = zoo(task="classify"), tmp_path_factory.mktemp("classifier")
        model = transformers.AutoModelForSequenceClassification.from_pretrained(source, **settings)
        model.classifier.bias.data -= torch.tensor(logits(source, TEXTS).mean(axis=0))
        model.save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
        return folder

    return make


@pytest.fixture(scope="module")
def single(classifier):
    return classifier()


def assert_equals_sklearn(scores, gold, found, names=NAMES):
    report = metrics.classification_report(gold, found, target_names=names, output_dict=True, zero_division=0)
    assert 0 < scores["accuracy"] == pytest.approx(metrics.accuracy_score(gold, found))
    assert scores["support"] == len(gold) and set(scores["per_label"]) == set(names)
    for label, figures in (scores["per_label"] | {"macro avg": scores}).items():
        expected = [report[label][name] for name in ("precision", "recall", "f1-score")]
        assert [figures[name] for name in ("precision", "recall", "f1")] == pytest.approx(expected)
        assert label == "macro avg" or figures["support"] == report[label]["support"]


def test_one_label_scores_as_in_scikit_learn_however_it_is_written(single, tmp_path, capsys):
    found = logits(single, TEXTS).argmax(axis=1)
    assert len(set(found)) == 3
    spellings = {
        "names.csv": NAMES.__getitem__,
        "shouted.jsonl": lambda number: f" {NAMES[number].upper()}",
        "lists.jsonl": lambda number: [NAMES[number]],
        "flags.jsonl": lambda number: [int(at == number) for at in range(3)],
        "numbers.jsonl": int,
        "numbers.parquet": int,
        "floats.csv": float,
    }
    for name, spell in spellings.items():
        rows = [{"text": text, "label": spell(number)} for text, number in zip(TEXTS, CLASSES, strict=True)]
        assert_equals_sklearn(evaluate(single, write_table(tmp_path / name, rows)), CLASSES, found)
        has_note = "0 is 'billing', 1 is 'delivery'" in capsys.readouterr().err
        assert has_note == name.startswith(("flags", "numbers", "floats"))
    # A class that is found and never marked is in the mean too.
    table = pd.DataFrame({"body": TEXTS, "topic": [number % 2 for number in CLASSES]})
    scores = evaluate(single, table, text_column="body", label_column="topic")
    assert_equals_sklearn(scores, table.topic, found)


def test_a_class_label_is_matched_by_name_unless_the_model_has_no_names(single, classifier, tmp_path):
    found = logits(single, TEXTS).argmax(axis=1)
    table = datasets.Dataset.from_list(ROWS).cast_column("label", datasets.ClassLabel(names=NAMES[::-1]))
    table.to_parquet(tmp_path / "test.parquet")
    for given in table, tmp_path / "test.parquet":
        assert_equals_sklearn(evaluate(single, given), CLASSES, found)
    unnamed = [f"LABEL_{number}" for number in range(3)]
    model = classifier(id2label=dict(enumerate(unnamed)))
    assert_equals_sklearn(evaluate(model, table), list(table["label"]), found, unnamed)
    assert_equals_sklearn(evaluate(model, table, labels=NAMES), CLASSES, found)


def test_several_labels_score_as_in_scikit_learn(classifier, tmp_path):
    model = classifier(**MULTI)
    found = logits(model, TEXTS) > 0
    numbers = [[at for at, flag in enumerate(flags) if flag] for flags in FLAGS]
    names = [[NAMES[at] for at in some] for some in numbers]
    assert [] in names
    floats = [[*map(float, flags)] for flags in FLAGS]
    for name, column in {"a.jsonl": names, "b.csv": names, "c.parquet": numbers, "d.csv": floats}.items():
        rows = [{"text": text, "labels": labels} for text, labels in zip(TEXTS, column, strict=True)]
        assert_equals_sklearn(evaluate(model, write_table(tmp_path / name, rows)), FLAGS, found)
    table = datasets.Dataset.from_dict(
        {"text": TEXTS, "label": [[2 - at for at in some] for some in numbers]}
    )
    table = table.cast_column("label", datasets.Sequence(datasets.ClassLabel(names=NAMES[::-1])))
    assert_equals_sklearn(evaluate(model, table), FLAGS, found)


def test_pairs_and_classes_that_are_numbered_from_one(single):
    found = logits(single, TEXTS[::-1], TEXTS).argmax(axis=1)
    table = pd.DataFrame({"query": TEXTS[::-1], "text": TEXTS, "label": [number + 1 for number in CLASSES]})
    with pytest.raises(InputError, match="--query-column query"):
        evaluate(single, table)
    with pytest.raises(InputError, match=r"its label is 3, .* from 0 to 2.*--labels"):
        evaluate(single, table, query_column="query")
    scores = evaluate(single, table, query_column="query", labels="1,2,3")
    assert_equals_sklearn(scores, CLASSES, found, ["1", "2", "3"])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"label": "refund"}, "'refund' is not among 'billing', 'delivery', 'other'"),
        ({"label": -1}, "gives -1 to a row with no label"),
        ({"label": 0.5}, "'0.5' is not among"),
        ({"label": None}, "it has no label"),
        ({"label": NAMES[:2]}, "it has 2 labels.*problem_type"),
        ({"label": {"billing": 1}}, "--label-column"),
        ({"text": None}, "its text is null"),
    ],
)
def test_a_row_that_cannot_be_scored_stops_the_job_or_is_counted(single, tmp_path, row, message):
    data = write_jsonl(tmp_path / "test.jsonl", [*ROWS[:5], ROWS[0] | row])
    with pytest.raises(InputError, match=f"line 6: .*{message}"):
        evaluate(single, data)
    assert evaluate(single, data, skip_bad_rows=True, receipt=tmp_path / "receipt")["support"] == 5
    assert json.loads((tmp_path / "receipt").read_text())["counts"]["rejected"] == 1


def test_what_has_no_single_reading_is_refused(zoo, single, tmp_path):
    data = write_jsonl(tmp_path / "test.jsonl", [{"text": "Paris", "label": [0, 1]}])
    for model, options, message in [
        (zoo(task="classify", id2label={0: "a", 1: "b"}, **MULTI), {}, "numbers of both classes"),
        (zoo(task="rerank"), {}, "its task is rerank"),
        (zoo(task="rerank"), {"task": "classify"}, "gives a number for each text"),
        (single, {"labels": "a,b"}, "has 3 classes"),
        (single, {"tag_column": "label"}, "--tag-column does not apply"),
        (single, {"task": "qa"}, "was not trained for --task qa"),
        (zoo(task="ner"), {"label_column": "label"}, "--label-column does not apply"),
    ]:
        with pytest.raises(InputError, match=message):
            evaluate(model, data, **options)


def test_the_command_holds_its_smallest_budget_with_many_labels(zoo, tmp_path):
    model = zoo(task="classify", id2label={at: f"class {at}" for at in range(1500)}, **MULTI)
    rows = [{"text": text, "label": [at]} for at, text in enumerate(TEXTS * 3)]
    data = write_jsonl(
        tmp_path / "test.jsonl", [*rows, {"text": "a " * 100_000, "label": [*range(1500)] * 9}]
    )
    done = run("evaluate", model, data, "--budget", smallest_budget(model, data, verb="evaluate"))
    assert done.status == 0 and done.peak_bytes <= done.receipt["budget_bytes"], done.stderr
    assert done.receipt["counts"]["truncated"] == 1
    assert done.stdout.splitlines()[-1] == "accuracy 0.00" and "(mean)" in done.stdout
