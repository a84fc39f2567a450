"""Classifiers and answers by `finetune`, and every task by `lora`, against plain loops and PEFT."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import memfit
from memfit import InputError, MemfitError
from memfit.train import loop
from memfit.train.finetune.learner import FinetuneLearner
from support.architectures import save_small, stream_everything
from support.command import write_jsonl
from support.models import tokenizer_folder
from support.pickles import adapted as save_adapter
from support.plain_loop import answer_loss, class_loss, plain_losses
from support.tagged import labelled, questions, read_log, sentences, write_conll

pytestmark = pytest.mark.filterwarnings("ignore")

MADE = sentences(23) + sentences(1, seed=3, parts=(30, 30))
USUAL = {"epochs": 2, "batch_size": 8, "learning_rate": 1e-3, "dropout": 0, "max_length": 32}
STILL = USUAL | {"epochs": 1, "learning_rate": 1e-30}  # gives the weights that training starts from
CLASSES = {
    "ner": transformers.AutoModelForTokenClassification,
    "classify": transformers.AutoModelForSequenceClassification,
    "qa": transformers.AutoModelForQuestionAnswering,
}
ROWS = {
    "one": labelled(MADE),
    "several": labelled(MADE, several=True),
    "pairs": [row | {"query": "Who is it?"} for row in labelled(MADE)],
    "answers": questions(MADE),
}


def loss_function(kind, model, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if kind == "answers":
        return partial(answer_loss, model, tokenizer, max_length=32, stride=8)
    return partial(class_loss, model, tokenizer, max_length=32)


def options_of(kind):
    return {
        "task": "qa" if kind == "answers" else "classify",
        "query_column": "query" if kind == "pairs" else None,
    }


def losses(folder):
    return [epoch["loss"] for epoch in read_log(folder)]


@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.slow_but("answers")
def test_streamed_and_resident_fine_tuning_follow_a_plain_loop(fit, zoo, kind):
    data, options = write_jsonl("in.jsonl", ROWS[kind]), options_of(kind) | {"method": "finetune"}
    fit(zoo(), data, "start", **STILL | options)
    assert fit(zoo(), data, "tight", leanest=True, **USUAL | options).plan["weights"] == "streamed"
    fit(zoo(), data, "ample", test=data, **USUAL | options)
    model = CLASSES[options["task"]].from_pretrained("start")
    expected = plain_losses(model, ROWS[kind], loss_function(kind, model, "start"))
    assert losses("ample") == pytest.approx(expected, rel=1e-4) and expected[1] < expected[0]
    assert losses("tight") == pytest.approx(expected, rel=1e-4)
    scores = memfit.evaluate("ample", data, query_column=options["query_column"], quiet=True)
    assert scores == json.loads(Path("ample/training.json").read_text())["test"]


@pytest.mark.parametrize(
    ("family", "head", "kind"),
    [("bert", "ner", "pairs"), ("roberta", "embed", "answers"), ("distilbert", "embed", "several")],
    ids=["no-pooler", "qa", "distilbert"],
)
@pytest.mark.slow_but("no-pooler")
def test_lora_has_pefts_losses_and_its_adapter_gives_the_merged_models_results(fit, zoo, family, head, kind):
    base, data = zoo(family, head), write_jsonl("in.jsonl", ROWS[kind])
    options = options_of(kind) | {"method": "lora", "lora_rank": 4}
    fit(base, data, "start", **STILL | options)
    tight = fit(base, data, "tight", leanest=True, **USUAL | options)
    assert tight.plan["weights"] == "streamed" and "scratch_bytes" not in tight.plan
    fit(base, data, "ample", **USUAL | options)

    def adapted(folder):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = CLASSES[options["task"]].from_pretrained(base, config=config, ignore_mismatched_sizes=True)
        return peft.PeftModel.from_pretrained(model, f"{folder}/adapter", is_trainable=True).eval()

    theirs = adapted("start")
    expected = plain_losses(theirs, ROWS[kind], loss_function(kind, theirs, "start"))
    for folder in ("tight", "ample"):
        assert losses(folder) == pytest.approx(expected, rel=1e-4)
        merged, report = CLASSES[options["task"]].from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        found = [
            loss_function(kind, one, folder)(ROWS[kind])[0].item()
            for one in (merged, adapted(folder), theirs)
        ]
        assert found == pytest.approx([found[2]] * 3, rel=1e-4)
    thin = load_file("ample/adapter/adapter_model.safetensors")
    assert all(np.abs(values).max() > 1e-4 for name, values in thin.items() if "lora_B" in name)


PATTERNS = {
    "rank_pattern": {"1.attention.self.query": 5},
    "alpha_pattern": {"value": 2.5},
    "use_rslora": True,
}


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("bert", PATTERNS | {"target_modules": "all-linear", "modules_to_save": ["pooler"]}),
        ("roberta", {"lora_alpha": 16}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"]}),
    ],
)
@pytest.mark.slow
def test_lora_goes_on_from_an_adapter_as_peft_does(fit, zoo, monkeypatch, family, lora):
    stream_everything(monkeypatch)
    base, rows = zoo(family, "embed", pad_token_id=1 if family == "roberta" else 0), ROWS["one"]
    names = dict(enumerate(sorted({row["label"] for row in rows})))
    loading = {"id2label": names, "label2id": {name: at for at, name in names.items()}}
    theirs = save_adapter(base, "first", "classify", loading, **lora)
    theirs.config.save_pretrained("first")
    data, options = write_jsonl("in.jsonl", rows), USUAL | {"task": "classify", "method": "lora"}
    with pytest.raises(InputError, match="is an adapter of rank"):
        fit("first", data, "out", lora_rank=7, **options)
    assert fit("first", data, "tight", leanest=True, **options).plan["weights"] == "streamed"
    fit("first", data, "ample", **options)
    fit("ample/adapter", data, "again", **STILL)  # which keeps the task and the method
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.pad_token_id = theirs.config.pad_token_id
    expected = plain_losses(theirs, rows, partial(class_loss, theirs, tokenizer, max_length=32))
    assert [losses("tight"), losses("ample")] == [pytest.approx(expected, rel=1e-4)] * 2
    for folder in ("tight", "ample", "again"):
        assert peft.PeftConfig.from_pretrained(f"{folder}/adapter").base_model_name_or_path == str(base)
        ours = peft.PeftModel.from_pretrained(
            CLASSES["classify"].from_pretrained(base, **loading), f"{folder}/adapter"
        )
        models = ours, CLASSES["classify"].from_pretrained(folder), theirs
        found = [class_loss(one, tokenizer, rows, 32)[0].item() for one in models]
        assert found == pytest.approx([found[2]] * 3, rel=1e-4)


def test_lora_does_not_go_on_from_an_adapter_that_changes_more_than_layers(fit, zoo):
    save_adapter(zoo(), "first", "ner", bias="all")
    with pytest.raises(InputError, match=r"also changes bert.*bias.*finetune"):
        fit("first", write_conll("in.conll", MADE), "out", method="lora")


@pytest.mark.parametrize("kind", ["gpt2", "albert", "t5", "bart"])
@pytest.mark.slow_but("gpt2")
def test_lora_merges_into_any_architecture(fit, tmp_path, monkeypatch, kind):
    stream_everything(monkeypatch)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder("FacebookAI/roberta-base"))
    ids = {"eos_token_id": 2, "decoder_start_token_id": 1, "pad_token_id": None if kind == "gpt2" else 1}
    config = transformers.AutoConfig.from_pretrained(save_small(tmp_path / "small", kind, "classify"))
    config.update({"vocab_size": len(tokenizer), **ids})
    CLASSES["classify"].from_config(config).save_pretrained(base := tmp_path / "base")
    tokenizer.save_pretrained(base)
    rows = [*ROWS["one"][:7], {"text": "Paris </s> and Rome", "label": "LOC"}]
    options = USUAL | {"task": "classify", "method": "lora", "max_length": 16, "learning_rate": 0.05}
    fit(base, write_jsonl("in.jsonl", rows), "out", leanest=True, **options)
    merged = CLASSES["classify"].from_pretrained("out")
    model = CLASSES["classify"].from_pretrained(base, config=merged.config, ignore_mismatched_sizes=True)
    given, model = (
        tokenizer("Anna left Rome", return_tensors="pt"),
        peft.PeftModel.from_pretrained(model, "out/adapter"),
    )
    torch.testing.assert_close(merged(**given).logits, model(**given).logits, atol=1e-4, rtol=1e-4)
    assert any(values.abs().max() > 0.01 for name, values in model.named_parameters() if "lora_B" in name)


def test_a_stopped_lora_job_resumes_to_the_same_model(fit, zoo, monkeypatch):
    data, options = write_conll("in.conll", MADE), USUAL | {"method": "lora", "dropout": None}
    fit(zoo(), data, "whole", **options)
    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "_CHECKPOINT_SPACING", 0)
    update = FinetuneLearner.update

    def stopping(self, step, *rest):
        if step == 4:
            raise MemfitError("stopped")
        update(self, step, *rest)

    with monkeypatch.context() as patch, pytest.raises(MemfitError, match="stopped"):
        patch.setattr(FinetuneLearner, "update", stopping)
        fit(zoo(), data, "out", **options)
    with pytest.raises(InputError, match=r"lora.rank"):
        fit(zoo(), data, "out", lora_rank=2, **options)
    assert fit(zoo(), data, "out", **options).plan["resumed_rows"] == 32
    assert Path("out/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()


def test_a_model_learns_to_give_no_answer_only_from_unanswerable_questions(fit, zoo):
    rows = questions(sentences(40, parts=(1, 3)))
    data = write_jsonl("in.jsonl", rows)
    receipt = fit(zoo(), data, "out", task="qa", test=data, **USUAL | {"epochs": 25, "learning_rate": 3e-3})
    assert receipt.plan["method"] == "finetune" and receipt.plan["test_exact_match"] > 0.8
    found = list(memfit.load("out").predict(rows))
    assert (
        np.mean([(one is None) != bool(row["answers"]["text"]) for one, row in zip(found, rows, strict=True)])
        > 0.8
    )
    write_jsonl("answered.jsonl", [row for row in rows if row["answers"]["text"]])
    fit(zoo(), "answered.jsonl", "sure", task="qa", **STILL)
    assert None not in list(memfit.load("sure").predict(rows))
    fit("out", "answered.jsonl", "again", **STILL)  # a trained folder keeps its task and method
    assert memfit.evaluate("again", data, quiet=True) == memfit.evaluate("out", data, quiet=True)


def test_an_answer_that_is_not_in_its_context_is_a_bad_row(fit, zoo):
    rows = [*questions(MADE[:9]), {"question": "Who?", "context": "Nobody.", "answers": ["Anna"]}]
    with pytest.raises(InputError, match=r"in.jsonl, line 10: its answer is nowhere"):
        fit(zoo(), write_jsonl("in.jsonl", rows), "out", task="qa", **STILL)


@pytest.mark.parametrize("method", ["finetune", pytest.param("lora", marks=pytest.mark.slow)])
def test_going_on_from_a_classifier_keeps_its_logits_and_adds_classes(fit, zoo, method):
    base, texts = zoo(task="classify", id2label={0: "PER", 1: "old", 2: "LOC"}), ["Anna left Rome", "Hello"]
    fit(base, write_jsonl("in.jsonl", ROWS["one"]), "out", task="classify", method=method, **STILL)
    labels = json.loads(Path("out/training.json").read_text())["labels"]
    assert labels == ["PER", "old", "LOC", "none", "ORG"]
    old, new = (list(memfit.load(one, top_k=5, raw_scores=True).predict(texts)) for one in (base, "out"))
    for before, after in zip(old, new, strict=True):
        kept = [one["score"] for one in after if one["label"] in labels[:3]]
        assert kept == pytest.approx([one["score"] for one in before], abs=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_column": "kind"}, "does not apply to the task ner.*classify"),
        ({"task": "qa", "method": "frozen"}, "cannot train on answers"),
        ({"task": "classify", "query_column": "query"}, "cannot train on pairs"),
        ({"lora_rank": 4}, "lora: add that flag too"),
    ],
)
def test_options_that_do_not_go_together_are_refused(fit, options, message):
    with pytest.raises(InputError, match=message):
        fit("model", "in.jsonl", "out", **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "method"),
    [("several", "frozen"), ("pairs", "finetune"), ("answers", "lora"), ("answers", "finetune")],
)
def test_workers_train_as_one_process_does(fit, zoo, kind, method):
    data, options = write_jsonl("in.jsonl", ROWS[kind]), USUAL | options_of(kind) | {"method": method}
    for workers in (1, 2):
        fit(zoo(), data, f"by{workers}", workers=workers, validation_split=0.25, **options)
    assert losses("by2") == pytest.approx(losses("by1"), rel=1e-4)
    assert [one["validation"]["f1"] for one in read_log("by2")] == pytest.approx(
        [one["validation"]["f1"] for one in read_log("by1")]
    )
