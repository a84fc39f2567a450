"""`zero-shot` against the `transformers` pipeline."""

import shutil

import pytest
import torch
import transformers

import memfit
from memfit.predict.options import TaskOptions
from support import texts
from support.answers import assert_same
from support.command import predict, read_jsonl, write_jsonl

LABELS = ["travel", "the law", "plants and gardens", "été"]


def labelled(*names):
    return {"id2label": dict(enumerate(names)), "label2id": {name: at for at, name in enumerate(names)}}


NLI = labelled("contradiction", "neutral", "entailment")


def answers(model, rows, labels, template="This example is {}."):
    theirs = transformers.pipeline("zero-shot-classification", str(model))
    found = [theirs(row, labels, hypothesis_template=template) for row in rows]
    return [
        [{"label": label, "score": score} for label, score in zip(one["labels"], one["scores"], strict=True)]
        for one in found
    ]


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("bert", NLI),
        ("distilbert", labelled("ENTAILMENT", "not_entailment")),
        *(
            pytest.param(family, NLI, marks=pytest.mark.slow)
            for family in ("roberta", "modernbert", "albert")
        ),
    ],
)
def test_matches_the_pipeline(zoo, family, names):
    model, rows = zoo(family, "classify", **names), [*texts.mixed(6)[:-1], texts.prose(0, 600)]
    for labels in (LABELS, LABELS[:1]):
        ours = memfit.load(model, task="zero-shot", labels=labels, top_k=9)
        assert_same(list(ours.predict(rows)), answers(model, rows, labels))


def test_bart_matches_the_pipeline(zoo, tmp_path):
    model, rows = shutil.copytree(zoo("roberta"), tmp_path / "model"), texts.mixed(4)[:-1]
    torch.manual_seed(0)
    sizes = {"layers": 1, "ffn_dim": 32, "attention_heads": 2}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.BartConfig(d_model=32, init_std=0.3, **sizes, **NLI)
    transformers.BartForSequenceClassification(config).save_pretrained(model)
    ours = memfit.load(model, labels=LABELS, template="On {}", top_k=4)
    assert_same(list(ours.predict(rows)), answers(model, rows, LABELS, "On {}"))


@pytest.mark.slow
def test_bart_large_mnli_matches_the_pipeline_inside_its_plan(tmp_path):
    model, rows = "facebook/bart-large-mnli", ["One day I will see the world.", "The judge was not amused."]
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in rows])
    run = predict(model, source, "-o", tmp_path / "out.jsonl", "--labels", ",".join(LABELS), "--top-k", 4)
    assert run.status == 0, run.stderr
    assert run.peak_bytes <= run.receipt["planned_peak_bytes"]
    found = [row["classification"] for row in read_jsonl(tmp_path / "out.jsonl")]
    assert_same(found, answers(model, rows, LABELS))


def test_the_command_gives_the_best_label_and_counts_cut_texts(zoo, tmp_path):
    model, rows = zoo("bert", "classify", **NLI), ["a b", texts.prose(0, 600)]
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in rows])
    run = predict(model, source, "-o", tmp_path / "out.jsonl", "--labels", ", ".join(LABELS), "--threads", 1)
    assert run.receipt["counts"]["truncated"] == 1
    found = [row["classification"] for row in read_jsonl(tmp_path / "out.jsonl")]
    assert_same(found, [ranking[:1] for ranking in answers(model, rows, LABELS)])
    with pytest.raises(memfit.InputError, match="--overwrite"):
        memfit.predict(model, source, tmp_path / "out.jsonl", labels=LABELS[1:], quiet=True)


def test_labels_and_template_vary_in_a_loaded_model(zoo):
    model, rows = zoo("bert", "classify", **NLI), texts.mixed(4)
    ours, other = memfit.load(model, labels="a,b"), {"labels": LABELS, "template": "{}!", "top_k": 3}
    task = ours._pipeline.ways.task
    with pytest.raises(memfit.InputError, match="at most 256"):
        task.vary(TaskOptions(labels=list(map(str, range(257)))), raw=False)
    task.vary(TaskOptions(**other), raw=False)
    assert_same(list(ours.predict(rows)), list(memfit.load(model, **other).predict(rows)))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "give --labels"),
        ({"labels": ["a", " "]}, "blank"),
        ({"labels": 3}, "--labels takes names"),
        ({"labels": ["\ud800"]}, "--labels takes text"),
        ({"labels": "a", "template": "no place"}, "--template has no"),
        ({"labels": "a " * 40, "max_length": 32}, "too few for the texts"),
        ({"labels": "a", "task": "classify"}, "--labels does not apply"),
    ],
)
def test_bad_options_are_refused(zoo, flags, message):
    with pytest.raises(memfit.InputError, match=message):
        memfit.load(zoo("bert", "classify", **NLI), **({"task": "zero-shot"} | flags))


def test_a_classifier_of_other_things_is_refused(zoo):
    with pytest.raises(memfit.InputError, match="no label named entailment"):
        memfit.load(zoo("bert", "classify"), labels="a,b")
