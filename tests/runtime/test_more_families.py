"""DeBERTa, CamemBERT and ELECTRA give what `transformers` gives, in every task and at any budget."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
import transformers
from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

import memfit
from memfit.models.families import describe_encoder
from memfit.models.families.spec import EncoderSpec, RelativeSpec
from memfit.models.settings import Settings
from memfit.predict.options import TaskOptions
from memfit.predict.tasks.words import Embedding
from memfit.runtime.choice import make_backend
from memfit.runtime.encoder.distances import bucket_rows
from memfit.runtime.runner import Layout
from support import texts
from support.answers import Reference, assert_same
from support.command import MIB, predict, read_jsonl, write_jsonl
from support.layouts import RESIDENT, STREAMED, results
from support.models import MORE_FAMILIES, TASKS, read_model, sentencepiece_model

TEXTS = [*texts.mixed(10), texts.prose(1, 90), texts.prose(2, 330), "Marta left", "Marta went"]
NARROW = Layout(False, 2, 512)  # a text of over 512 tokens passes each layer in blocks
V2 = {"conv_kernel_size": 3, "conv_act": "gelu", "pos_att_type": "p2c|c2p"}
VARIANTS = {
    "v2": V2,
    "separate": {"share_att_key": False, "norm_rel_ebd": "none"},
    "exact": {"position_buckets": -1, "max_relative_positions": 20, "pos_att_type": ["c2p"]},
    "sparse": {"position_buckets": 64, "max_relative_positions": 40, "pos_att_type": ["p2c"]},
    "narrow": {"embedding_size": 20, "type_vocab_size": 2, "position_biased_input": True, "dtype": "float16"},
    "absolute": {"relative_attention": False, "position_biased_input": True, "conv_kernel_size": 5},
}


def assert_matches(model, task, max_length=512, layouts=(RESIDENT, STREAMED)):
    assert isinstance(read_model(model).spec, EncoderSpec)
    rows, reference = texts.rows_for(task, TEXTS), Reference(model, task, max_length)
    wanted = [reference(row) for row in rows]
    for layout in layouts:
        assert_same(results(model, rows, layout, task=task, max_length=max_length), wanted)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("family", MORE_FAMILIES)
@pytest.mark.slow_but("deberta-v2-rerank", "deberta-v2-ner", "camembert-classify", "electra-rerank")
def test_matches_transformers(zoo, family, task):
    assert_matches(zoo(family, task), task)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.slow_but("v2", "separate", "narrow")
def test_debertas_variants(zoo, name):
    longest = 512 if VARIANTS[name].get("position_biased_input") else 1100
    assert_matches(zoo("deberta-v2", **VARIANTS[name]), "embed", longest, (RESIDENT, NARROW))


def test_a_convolution_where_only_the_first_token_is_finished(zoo):
    model = zoo("deberta-v2", "classify", layers=1, pooler_hidden_act="tanh", **V2)
    assert_matches(model, "classify", 700, (RESIDENT, NARROW))


@pytest.mark.parametrize("width", [32, 80])
@pytest.mark.slow
def test_electras_embeddings_of_other_widths(zoo, width):
    assert_matches(zoo("electra", embedding_size=width), "embed")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("deberta-v2", {"embedding_size": 20}),
        ("deberta-v2", {"legacy": False}),
        ("electra", {}),
        pytest.param("camembert", {}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_masks_are_filled(zoo, family, settings):
    folder = zoo(family, "fill-mask", **settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = f"Marta left the {tokenizer.mask_token} at noon."
    ids = tokenizer(text, return_tensors="pt").input_ids
    logits = transformers.AutoModelForMaskedLM.from_pretrained(folder)(ids).logits
    best = logits[ids == tokenizer.mask_token_id][0].softmax(0).topk(5)
    wanted = [
        {"text": tokenizer.decode([token]), "score": score.item()} for score, token in zip(*best, strict=True)
    ]
    for layout in (RESIDENT, STREAMED):
        assert_same(results(folder, [text], layout), [wanted])


def test_buckets_are_those_of_transformers():
    rng = random.Random(0)
    published = [(256, 512), (256, 1024), (256, 1680), (256, 2048), (512, 512), (128, 512)]
    drawn = [(buckets := rng.randrange(2, 600), rng.randrange(buckets // 2 + 2, 3000)) for _ in range(60)]
    for buckets, farthest in published + drawn:
        distances = np.arange(-4000, 4001, dtype=np.int32)
        theirs = make_log_bucket_position(torch.tensor(distances).long(), buckets, farthest).long()
        ours = bucket_rows(RelativeSpec("", None, buckets, farthest, None, None), distances)
        assert ours.tolist() == (theirs + buckets).clamp(0, 2 * buckets - 1).tolist(), (buckets, farthest)


@pytest.mark.parametrize(("family", "settings"), [("deberta-v2", V2), ("electra", {})], ids=str)
def test_the_mean_of_layers_that_a_frozen_tagger_reads(zoo, family, settings):
    model = read_model(folder := zoo(family, **settings))
    task = Embedding(model, TaskOptions())
    task.load_tokenizer()
    task.reduce = lambda tile, states: [
        rows.copy() for view in tile.views(states) for rows in view.swapaxes(0, 1)
    ]
    sequences = [task.tokenizer.template.single(random.Random(k).choices(range(999), k=k)) for k in (300, 30)]
    runner = make_backend(model, "embed", 512, "cpu", "float32", None).open(task, RESIDENT)
    got = runner.submit(sequences).result()
    runner.release(STREAMED)  # as a job does that sheds memory
    assert all(map(np.array_equal, runner.submit(sequences).result(), got))
    runner.close()
    reference = transformers.AutoModel.from_pretrained(folder)
    for sequence, states in zip(sequences, got, strict=True):
        layers = reference(torch.tensor(sequence.ids)[None].long(), output_hidden_states=True).hidden_states
        assert_same(states.ravel(), torch.cat(layers).mean(0).detach().numpy().ravel())


def test_only_a_model_with_no_table_of_positions_goes_past_its_usual_length(zoo):
    model, text = zoo("deberta-v2", **V2), TEXTS[11]
    assert len(transformers.AutoTokenizer.from_pretrained(model)(text).input_ids) > 512
    assert_same(results(model, [text], RESIDENT), [Reference(model, "embed", 512)({"text": text})])
    with pytest.raises(memfit.InputError, match="to 512 tokens"):
        memfit.load(zoo("deberta-v2", **VARIANTS["narrow"]), max_length=513)


@pytest.mark.parametrize(
    "change",
    [
        {"conv_kernel_size": 3, "conv_groups": 2},
        {"pooler_hidden_act": "mish"},
        {"position_buckets": 256, "max_relative_positions": 100},
        {"model_type": "electra", "is_decoder": True},
        {"model_type": "camembert", "hidden_act": "mish"},
    ],
    ids=str,
)
def test_what_an_adapter_cannot_describe_is_left_to_transformers(change):
    config = Settings(None)
    config.values = {"model_type": "deberta-v2", "vocab_size": 9} | MORE_FAMILIES["deberta-v2"] | change
    assert describe_encoder(config) is None


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("family", MORE_FAMILIES)
@pytest.mark.slow_but("deberta-v2-qa")
def test_the_smallest_budget_holds_and_changes_no_result(zoo, tmp_path, family, task):
    own = V2 | {"position_buckets": 256} if family == "deberta-v2" else {}
    model, rows = zoo(family, task, hidden=256, **own), texts.rows_for(task, TEXTS)
    job = [model, write_jsonl(tmp_path / "in.jsonl", rows), "--task", task, "-o"]
    smallest = predict(*job, tmp_path / "a.jsonl", "--budget", "1MiB").receipt["smallest_budget_bytes"]
    for name, budget in (("a.jsonl", f"{smallest}B"), ("b.jsonl", "2GiB")):
        run = predict(*job, tmp_path / name, "--budget", budget)
        assert run.peak_bytes <= run.receipt["planned_peak_bytes"] - 2 * MIB
    assert (tmp_path / "a.jsonl").read_bytes() == (tmp_path / "b.jsonl").read_bytes()
    reference = Reference(model, task)
    for row, written in zip(rows, read_jsonl(tmp_path / "a.jsonl"), strict=True):
        assert_same([*written.values()][-1], reference(row), json.dumps(row)[:60])


def trained(model, tmp_path, method):
    sentences = [["Marta", "left", "the", "city"], ["the", "people", "saw", "Marta", "."], ["we", "left"]]
    rows = [
        {"tokens": words, "tags": ["B-PER" if w == "Marta" else "O" for w in words]} for words in sentences
    ]
    source, flags = (
        write_jsonl(tmp_path / "in.jsonl", rows * 16),
        {"method": method, "threads": 1, "quiet": True},
    )
    memfit.train(model, source, tmp_path / "tagger", epochs=12, learning_rate=5e-3, max_length=32, **flags)
    return tmp_path / "tagger", source


@pytest.mark.parametrize("method", ["frozen", "finetune"])
@pytest.mark.parametrize("family", ["camembert", "electra"])
@pytest.mark.slow
def test_a_tagger_learns(zoo, tmp_path, family, method):
    assert memfit.evaluate(*trained(zoo(family), tmp_path, method), quiet=True)["f1"] == 1


@pytest.mark.parametrize("method", ["frozen", "finetune"])
@pytest.mark.slow_but("frozen")
def test_a_tagger_on_deberta_learns_and_keeps_its_sentencepiece_model(zoo, tmp_path, method):
    model = shutil.copytree(zoo("deberta-v2", **V2), tmp_path / "m", ignore=shutil.ignore_patterns("*token*"))
    (model / "spm.model").write_bytes(sentencepiece_model("[PAD] [CLS] [SEP] [UNK]"))
    tagger, source = trained(model, tmp_path, method)
    shutil.rmtree(model)
    assert memfit.evaluate(tagger, source, quiet=True)["f1"] == 1
