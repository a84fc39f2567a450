"""`train --method finetune`, against a plain `transformers` loop."""

import copy
import json
from functools import partial
from importlib import import_module

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import memfit
from memfit import DoesNotFit, MemfitError
from memfit.tokenize.tags import iob2_names
from memfit.train import loop
from memfit.train.finetune import checkpointing
from memfit.train.finetune import learner as finetune
from memfit.train.finetune.gradients import Gradients
from support.plain_loop import plain_losses, tag_loss
from support.tagged import read_log, sentences, tags_of, write_conll

TRAIN = sentences(23) + sentences(1, seed=3, parts=(70, 70))


@pytest.fixture
def train(tmp_path, monkeypatch, zoo):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(import_module("memfit.train.job"), "find_spec", lambda name: None)
    write_conll("train.conll", TRAIN)

    def run(output, model=None, inputs="train.conll", **options):
        usual = {"epochs": 2, "batch_size": 8, "learning_rate": 1e-3, "threads": 1, "max_row_bytes": "64KiB"}
        return memfit.train(model or zoo(), inputs, output, method="finetune", **usual | options)

    return run


def expected_losses(folder):
    model = transformers.AutoModelForTokenClassification.from_pretrained(folder)
    rows = [(words, tags_of(len(words), entities)) for words, entities in TRAIN]
    return plain_losses(
        model, rows, partial(tag_loss, model, transformers.AutoTokenizer.from_pretrained(folder))
    )


def test_the_smallest_and_an_ample_budget_give_the_plain_loops_losses(train, zoo, monkeypatch):
    names = iob2_names(["ORG", "PER", "LOC"])
    model = zoo(task="ner", layers=6, id2label=dict(enumerate(names)))
    checkpointed, logits = [], finetune.FinetuneLearner._forward

    def watched(self, windows):
        checkpointed.append(self._model.is_gradient_checkpointing)
        return logits(self, windows)

    monkeypatch.setattr(finetune.FinetuneLearner, "_forward", watched)
    ample = train("ample", model, dropout=0, max_length=128)
    assert not any(checkpointed)
    with pytest.raises(DoesNotFit):
        train("tight", model, dropout=0, max_length=128, budget="1MiB")
    real = import_module("memfit.train.finetune.method").make_plan

    def train_leanest(output, streamed):
        def plan(ways, *rest):
            return real([way for way in ways if way.streamed == streamed][-1:], *rest)

        monkeypatch.setattr(import_module("memfit.train.finetune.method"), "make_plan", plan)
        return train(output, model, dropout=0, max_length=128)

    assert train_leanest("streamed", True).plan["weights"] == "streamed"
    tight = train_leanest("tight", False)
    assert any(checkpointed) and tight.plan["batch_tokens"] < 128 < ample.plan["batch_tokens"]
    expected = expected_losses(model)
    for folder in ("streamed", "tight", "ample"):
        assert [epoch["loss"] for epoch in read_log(folder)] == pytest.approx(expected, rel=1e-4)
    assert expected[1] < 0.95 * expected[0]


def test_threads_give_way_to_a_tight_budget(train):
    with pytest.raises(DoesNotFit) as refusal:
        train("tight", budget="1MiB")
    budget = refusal.value.smallest_budget_bytes + (30 << 20)
    assert 1 < train("tight", budget=budget, threads=64, dry_run=True).plan["threads"] < 16


def test_gradients_summed_in_place_equal_torchs_where_a_layers_output_is_overwritten():
    nn = torch.nn
    theirs = nn.Sequential(
        nn.Embedding(50, 8), nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 3, False)
    )
    ours = copy.deepcopy(theirs)
    ours.get_input_embeddings = lambda: ours[0]
    gradients = Gradients(ours, list(ours.parameters()))
    for step in torch.randint(50, (2, 3, 2, 4), generator=torch.Generator().manual_seed(0)):
        theirs.zero_grad(), gradients.clear()
        for ids in step:
            theirs(ids).square().sum().backward(), ours(ids).square().sum().backward()
        norm = float(nn.utils.clip_grad_norm_(theirs.parameters(), 1.0))
        assert gradients.norm() == pytest.approx(norm, rel=1e-5) and norm > 1
        gradients.scale(1 / norm)
        for found, wanted in zip(ours.parameters(), theirs.parameters(), strict=True):
            torch.testing.assert_close(found.grad, wanted.grad)


@pytest.mark.parametrize("family", ["roberta", pytest.param("albert", marks=pytest.mark.slow)])
def test_the_folder_loads_in_transformers_and_scores_as_it_did_in_training(train, zoo, family):
    # In windows this short, some hold nothing but the middle of the long word.
    made = [*TRAIN, (["zqxjvk" * 12, "Paris"], [("LOC", 1, 2)])]
    data = write_conll("windows.conll", made)
    train("out", zoo(family), data, test=data, max_length=24, learning_rate=0.003, epochs=30, dropout=0)
    assert all(np.isfinite(epoch["loss"]) for epoch in read_log("out"))
    with open("out/training.json") as summary:
        scores = json.load(summary)["test"]
    assert memfit.evaluate("out", data) == scores and scores["f1"] > 0.3

    model, report = transformers.AutoModelForTokenClassification.from_pretrained(
        "out", output_loading_info=True
    )
    assert not any(report.values())
    words = TRAIN[1][0]
    given = transformers.AutoTokenizer.from_pretrained("out")(
        words, is_split_into_words=True, return_tensors="pt"
    )
    best = model(**given).logits[0].argmax(1)
    tags = [model.config.id2label[best[given.word_to_tokens(at).start].item()] for at in range(len(words))]
    ours = {
        at: entity["label"]
        for entity in next(memfit.load("out").predict([words]))
        for at in range(entity["start"], entity["end"])
    }
    assert ours and ours == {at: tag[2:] for at, tag in enumerate(tags) if tag != "O"}


def test_a_stopped_job_resumes_to_the_same_weights_with_dropout_on(train, zoo, monkeypatch):
    zoo()
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    train("whole")
    assert torch.equal(state, torch.get_rng_state()) and threads == torch.get_num_threads()
    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "_CHECKPOINT_SPACING", 0)
    update = finetune.FinetuneLearner.update

    def stopping(self, step, *rest):
        if step == 4:
            raise MemfitError("stopped")
        update(self, step, *rest)

    with monkeypatch.context() as patch, pytest.raises(MemfitError, match="stopped"):
        patch.setattr(finetune.FinetuneLearner, "update", stopping)
        train("out")
    assert train("out").plan["resumed_rows"] == 32
    resumed, whole = load_file("out/model.safetensors"), load_file("whole/model.safetensors")
    assert all(np.array_equal(resumed[name], whole[name]) for name in whole)


@pytest.mark.parametrize("method", ["frozen", "finetune"])
def test_a_batch_whose_words_yield_no_token_keeps_its_labels_and_a_finite_loss(train, zoo, method):
    write_conll(
        "odd.conll", [(["\u200b", "\u0301"], [("LOC", 0, 1)]), (["\u200b"], [])], line="{word}\t{tag}"
    )
    options = {"method": method, "epochs": 2, "batch_size": 1, "threads": 1, "cache_dir": "cache"}
    memfit.train(zoo(), "odd.conll", "out", validation="odd.conll", **options)
    log = read_log("out")
    assert [(epoch["words"], epoch["validation"]["support"]) for epoch in log] == [(3, 1)] * 2
    assert all(0 < epoch["loss"] < 10 for epoch in log)


def test_attention_by_heads_under_checkpointing_has_the_gradient_of_its_own_dropout(zoo, monkeypatch):
    monkeypatch.setattr(checkpointing, "_SCORES_AT_ONCE", 1)
    model = transformers.AutoModel.from_pretrained(zoo(), attention_probs_dropout_prob=0.5).double().train()
    checkpointing.enable_checkpointing(model, on_cuda=False)
    ids, mask = torch.arange(1000, 1012).view(2, 6), torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    weight = model.encoder.layer[0].attention.self.query.weight

    def loss():
        torch.manual_seed(0)
        return model(ids, mask).last_hidden_state[:, :4, 0].sum()

    (before := loss()).backward()
    weight.data += 1e-7 * (direction := torch.randn_like(weight))
    assert (loss() - before).item() / 1e-7 == pytest.approx((weight.grad * direction).sum().item(), rel=1e-3)
    for part in model.modules():
        if isinstance(part, torch.nn.Dropout):
            part.p = 1e-12
    by_heads = loss().item()
    model.eval()
    assert by_heads == pytest.approx(loss().item(), rel=1e-9)
