"""Architectures without an adapter run in `transformers`: the same results, inside the budget."""

import shutil
import sys

import pytest
import safetensors.torch
import torch
import transformers

import memfit
from memfit.runtime.torch import backend
from support import texts
from support.answers import Reference, assert_same
from support.command import predict, read_jsonl, smallest_budget, write_jsonl
from support.models import TASKS, read_model


@pytest.mark.parametrize(
    ("family", "task"),
    [("albert", task) for task in TASKS] + [("gpt2", "embed"), ("gpt2", "classify"), ("gpt2", "ner")],
)
@pytest.mark.slow_but("albert-embed", "albert-ner", "albert-qa", "gpt2-classify")
def test_matches_transformers(zoo, family, task):
    model = zoo(family, task)
    rows = texts.rows_for(task, [*texts.mixed(24)[:-1], texts.prose(1, 300)])
    reference = Reference(model, task, 128)
    assert_same(list(memfit.load(model, max_length=128).predict(rows)), [reference(row) for row in rows])


def test_bart_classifies_by_its_end_token_however_many_a_text_has(zoo, tmp_path):
    model = shutil.copytree(zoo("roberta"), tmp_path / "model")
    config = transformers.BartConfig(d_model=32, encoder_layers=1, decoder_layers=1, init_std=0.3)
    transformers.BartForSequenceClassification(config).save_pretrained(model)
    rows = [{"text": text} for text in ("a b c", "a</s> c", "d e f", texts.prose(0, 20))]
    assert_same(list(memfit.load(model).predict(rows)), list(map(Reference(model, "classify"), rows)))


def test_a_text_with_no_token_gives_a_null(zoo):
    assert [vector is None for vector in memfit.load(zoo("gpt2")).predict(["", "a"])] == [True, False]


def test_a_model_with_a_decoder_embeds_by_its_encoder(zoo):
    model, text = zoo("t5"), texts.prose(0, 20)
    tokens = transformers.AutoTokenizer.from_pretrained(model)(text, return_tensors="pt")
    wanted = transformers.T5EncoderModel.from_pretrained(model)(**tokens).last_hidden_state[0].mean(0)
    assert_same(next(memfit.load(model).predict([text])), wanted.detach().numpy())


@pytest.mark.parametrize(("family", "dtype"), [("albert", None), ("gpt2", "bfloat16")])
@pytest.mark.slow
def test_the_budget_holds_and_does_not_change_results(zoo, tmp_path, family, dtype):
    model = zoo(family, "ner", hidden=384, heads=12, dtype=dtype)
    rows = texts.rows_for("ner", [texts.prose(seed, 2 + 9 * seed) for seed in range(60)] + ["a b"] * 500)
    job = [model, write_jsonl(tmp_path / "in.jsonl", rows), "-o", tmp_path / "out.jsonl", "--overwrite"]
    found = []
    for budget in (smallest_budget(*job), "4GiB"):
        run = predict(*job, "--budget", budget)
        assert run.status == 0, run.stderr
        assert run.peak_bytes <= run.receipt["planned_peak_bytes"] <= run.receipt["budget_bytes"]
        found.append(read_jsonl(tmp_path / "out.jsonl"))
    assert_same(*found)


def test_a_missing_head_is_not_filled_with_random_numbers(zoo, tmp_path):
    folder = shutil.copytree(zoo("albert", "ner"), tmp_path / "model")
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    del tensors["classifier.weight"]
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(memfit.InputError, match=r"classifier\.weight"):
        memfit.load(folder)


def test_without_torch_the_error_names_the_extra(zoo, monkeypatch):
    model = zoo("albert")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(memfit.InputError, match=r"'albert' needs torch.*memfit\[torch\]"):
        memfit.load(model)


def test_batches_are_sized_to_the_device_budget(zoo, monkeypatch):
    monkeypatch.setattr(backend, "check_device", lambda device: 80 << 30)
    model = read_model(zoo("albert", "ner", hidden=384, heads=12, dtype=None))

    def batch_tokens(budget):
        planned = backend.TransformersBackend(model, "ner", 512, "cuda", "bfloat16", budget)
        assert planned.device_plan.fits
        return planned.describe(planned.layouts(1)[0])["batch_tokens"]

    with pytest.raises(memfit.DoesNotFit, match="raise --device-budget") as refusal:
        batch_tokens("100MiB")
    assert (
        512 == batch_tokens(refusal.value.smallest_budget_bytes) < batch_tokens("900MiB") < batch_tokens(None)
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("task", TASKS)
def test_on_a_gpu(zoo, task):
    model, rows = zoo("bert", task), texts.rows_for(task, texts.mixed(24))
    assert_same(
        list(memfit.load(model, device="cuda").predict(rows)), list(map(Reference(model, task), rows))
    )
