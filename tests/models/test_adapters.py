"""LoRA adapters give the results of PEFT's own model, which has not merged them."""

import json
import os
import pickle
import shutil

import numpy as np
import pytest
import transformers

import memfit
from memfit.models import adapter
from support import texts
from support.answers import Reference, assert_same
from support.architectures import stream_everything
from support.command import write_jsonl
from support.pickles import adapted, pickled, results
from support.server import Server
from support.tagged import read_log, sentences, write_conll

TEXTS = [texts.prose(seed, 3 + 9 * seed) for seed in range(4)]
TAGS = dict(enumerate(["O", "B-PER", "I-PER"]))
EVERY = {"target_modules": "all-linear"}
PATTERNS = {
    "rank_pattern": {"1.attention.self.query": 9},
    "alpha_pattern": {r"layer\.0\..*value": 2.5, "value": 20},
}
# The base's family and head, the adapter's task, and its settings.
CASES = {
    "new head": ("bert", "embed", "classify", {"loading": {"num_labels": 5}}),
    "patterns": ("bert", "classify", "classify", PATTERNS | {"use_rslora": True, "lora_alpha": 5}),
    "no prefix": ("roberta", "classify", "embed", EVERY),
    "embeddings": (
        "bert",
        "embed",
        "embed",
        {"target_modules": ["word_embeddings", "position_embeddings", "key"]},
    ),
    "whole modules": (
        "bert",
        "qa",
        "qa",
        {"bias": "all", "modules_to_save": ["word_embeddings", "LayerNorm"]},
    ),
    "pickled": ("distilbert", "ner", "classify", {**EVERY, "saving": {"safe_serialization": False}}),
    "fused": ("modernbert", "ner", "ner", {"target_modules": ["Wqkv", "Wi", "Wo", "dense"]}),
    "distances": ("deberta-v2", "classify", "classify", {"target_modules": r".*_proj"}),
    "table of distances": (
        "deberta-v2",
        "classify",
        "classify",
        {"target_modules": ["rel_embeddings", "dense"]},
    ),
    "questions": ("albert", "embed", "qa", {"target_modules": ["query"]}),
    "transformers": ("albert", "embed", "classify", {**EVERY, "loading": {"num_labels": 4}}),
    "Conv1D": ("gpt2", "embed", "embed", {"target_modules": ["c_attn", "c_proj", "wte"]}),
}


def pefts(model, base, task, rows):
    reference = Reference(base, "embed", 128)
    reference.task, reference.model = task, model
    return [reference(row) for row in rows]


def change(folder, **values):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.fixture(scope="module")
def tagger(zoo, tmp_path_factory):
    """An adapter with its labels, and PEFT's model."""
    folder = tmp_path_factory.mktemp("adapter")
    model = adapted(zoo(), folder, "ner", {"id2label": TAGS}, target_modules=["query", "dense"])
    model.config.save_pretrained(folder)
    return folder, model


@pytest.fixture
def folder(tagger, tmp_path):
    return shutil.copytree(tagger[0], tmp_path / "adapter")


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow_but("new head", "patterns", "embeddings", "whole modules", "fused")
def test_equals_peft(zoo, tmp_path, monkeypatch, case):
    stream_everything(monkeypatch, 1 << 16)
    family, head, task, settings = CASES[case]
    base, rows = zoo(family, head), texts.rows_for(task, TEXTS)
    if case == "pickled":
        settings = settings | {"loading": {"num_labels": 2, "ignore_mismatched_sizes": True}}
    wanted = pefts(adapted(base, tmp_path, task, **settings), base, task, rows)
    if task == "qa":  # as a Trainer leaves it: with the tokenizer, and no config.json
        transformers.AutoTokenizer.from_pretrained(base).save_pretrained(tmp_path)
    for resident in (True, False):
        assert_same(results(tmp_path, rows, resident), wanted)


def test_labels_come_from_a_config_beside_it_and_integers_follow_the_merged_model(
    zoo, tagger, folder, tmp_path
):
    wanted = pefts(tagger[1], zoo(), "ner", rows := texts.rows_for("ner", TEXTS))
    assert any(wanted)
    change(folder, base_model_name_or_path=str(pickled(zoo(), tmp_path / "base", "transposed")))
    assert_same(results(folder, rows, False), wanted)
    base, merged = (results(model, TEXTS, False, task="embed") for model in (zoo(), folder))
    rounded = results(folder, TEXTS, False, task="embed", dtype="int16")
    assert np.abs(np.subtract(rounded, merged)).max() < 0.01 * np.abs(np.subtract(base, merged)).max()


def test_beside_its_base_whatever_base_it_names(zoo, tagger, folder):
    shutil.copytree(zoo(), folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("config.json"))
    change(folder, base_model_name_or_path="/nowhere")
    assert_same(results(folder, TEXTS, True), results(tagger[0], TEXTS, True))


@pytest.mark.parametrize(("task", "named"), [("embed", True), ("classify", True), ("classify", False)])
def test_a_merged_model_beside_it_is_not_merged_again(zoo, tmp_path, task, named):
    base = zoo("bert", "classify")
    shutil.copytree(base, tmp_path, dirs_exist_ok=True)
    model = adapted(base, tmp_path, task, spread=0.3)
    wanted = pefts(model, base, task, texts.rows_for(task, TEXTS))
    if not named:
        change(tmp_path, base_model_name_or_path="/nowhere")
    assert_same(results(tmp_path, TEXTS, True), wanted)
    model.merge_and_unload().bfloat16().save_pretrained(tmp_path)
    with pytest.raises(memfit.InputError, match="merged in already"):
        memfit.load(tmp_path)


def test_a_head_that_was_never_trained_does_not_make_its_base_look_merged(zoo, tmp_path):
    base = zoo("bert", "classify")
    shutil.copytree(base, tmp_path, dirs_exist_ok=True)
    model = adapted(base, tmp_path, "classify", spread=0, init_lora_weights=False)
    change(tmp_path, base_model_name_or_path=None)
    wanted = pefts(model, base, "classify", texts.rows_for("classify", TEXTS))
    assert_same(results(tmp_path, TEXTS, True), wanted)


def test_a_reranker_keeps_its_head_under_feature_extraction(zoo, tmp_path):
    base, rows = zoo("bert", "rerank"), texts.rows_for("rerank", TEXTS)
    model = adapted(base, tmp_path, "rerank", task_type="FEATURE_EXTRACTION")
    assert_same(results(tmp_path, rows, True), pefts(model, base, "rerank", rows))


def test_a_layer_that_peft_left_random_is_named(zoo, tmp_path):
    adapted(zoo("deberta-v2"), tmp_path, "classify")
    with pytest.raises(memfit.InputError, match="'pooler' among its modules_to_save"):
        memfit.load(tmp_path)


def test_a_folder_of_adapters_lists_them(folder):
    with pytest.raises(memfit.InputError, match=r"choose among adapter with .*subfolder"):
        memfit.load(folder.parent)


@pytest.mark.slow
def test_an_embedders_pooling_is_its_bases(zoo, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense

    embedder = SentenceTransformer(str(zoo()))
    embedder.append(Dense(32, 8))
    embedder.save(base := str(tmp_path / "base"), create_model_card=False)
    adapted(base, tmp_path / "adapter", "embed")
    embedder.load_adapter(str(tmp_path / "adapter"))
    wanted = list(embedder.encode(TEXTS))
    embedder.save(str(tmp_path / "saved"), create_model_card=False)
    change(tmp_path / "saved", base_model_name_or_path=base)
    for name in ("adapter", "saved"):
        assert_same(results(tmp_path / name, TEXTS, True), wanted)


def test_tokens_that_were_added(zoo, tmp_path):
    import peft

    tokenizer, model = (
        kind.from_pretrained(zoo()) for kind in (transformers.AutoTokenizer, transformers.AutoModel)
    )
    tokenizer.add_tokens(["<ticket>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)).eval()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    wanted = model(**tokenizer("a <ticket>", return_tensors="pt")).last_hidden_state[0].mean(0)
    assert_same(results(tmp_path, ["a <ticket>"], False), [wanted.detach().numpy()])


def test_a_masked_model_unless_the_adapter_unties_it(zoo, tmp_path):
    base, text = zoo("bert", "fill-mask"), "Anna lives in [MASK]."
    model = adapted(base, tmp_path / "a", "fill-mask", **EVERY)
    logits = model(**transformers.AutoTokenizer.from_pretrained(base)(text, return_tensors="pt")).logits
    assert_same(results(tmp_path / "a", [text], False)[0][0]["score"], logits[0, 4].softmax(0).max().item())
    adapted(base, tmp_path / "b", "fill-mask", target_modules=["word_embeddings"])
    with pytest.raises(memfit.InputError, match="ties"):
        memfit.load(tmp_path / "b")


@pytest.mark.slow
def test_a_sparse_encoder_unless_the_adapter_unties_it(zoo, tmp_path):
    import peft
    from sentence_transformers import SparseEncoder

    for target in ("dense", "word_embeddings"):
        model = SparseEncoder(str(zoo("bert", "fill-mask")), device="cpu")
        settings = {"task_type": "FEATURE_EXTRACTION", "target_modules": [target]}
        model.add_adapter(peft.LoraConfig(init_lora_weights=False, **settings))
        model.save(str(tmp_path / target), create_model_card=False)
        if target == "dense":
            wanted, (got,) = model.encode(TEXTS[1]).to_dense(), results(tmp_path / target, TEXTS[1:2], False)
            whole = np.bincount(got["indices"], got["values"], len(wanted))
            np.testing.assert_allclose(whole, wanted, atol=1e-4)
    with pytest.raises(memfit.InputError, match="ties"):
        memfit.load(tmp_path / "word_embeddings")


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"peft_type": "PREFIX_TUNING"}, "PREFIX_TUNING"),
        ({"use_dora": True}, "DoRA"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"use_next_years": True}, "use_next_years"),
        ({"r": 4}, "rank is 4"),
        ({"lora_alpha": "8"}, "lora_alpha"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"alpha_pattern": {"(.*)*x": 1}}, "repeats"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path"),
        ({"base_model_name_or_path": "/no/such/base"}, "/no/such/base"),
    ],
    ids=str,
)
def test_what_cannot_be_merged_is_refused_by_name(folder, values, said):
    change(folder, **values)
    with pytest.raises(memfit.InputError, match=rf"adapter_config\.json.*{said}|{said}.*adapter_config"):
        memfit.load(folder)


def test_another_base_is_refused(zoo, folder):
    (folder / "config.json").unlink()
    for base, said in ((zoo(layers=1), "does not have"), (zoo(hidden=64), "shape"), (folder, "adapter too")):
        change(folder, base_model_name_or_path=str(base))
        with pytest.raises(memfit.InputError, match=said):
            memfit.load(folder)


def test_every_key_of_peft_is_known_or_off_by_default(tagger):
    listed = {*adapter.KEYS.followed.split(), *adapter.KEYS.no_effect.split(), *adapter.KEYS.refused}
    saved = json.loads((tagger[0] / "adapter_config.json").read_text())
    assert not {key: value for key, value in saved.items() if value and key not in listed}


@pytest.mark.parametrize("file", ["base/model.safetensors", "adapter/adapter_model.safetensors"])
def test_its_identity_covers_the_adapter_and_the_base(zoo, folder, tmp_path, file):
    change(folder, base_model_name_or_path=str(shutil.copytree(zoo(), tmp_path / "base")))
    job = [folder, write_jsonl(tmp_path / "in.jsonl", [{"text": TEXTS[1]}]), tmp_path / "out.jsonl"]
    memfit.predict(*job, task="embed")
    with memfit.load(folder) as loaded:
        copy, path = pickle.loads(pickle.dumps(loaded)), tmp_path / file
        before = path.stat()
        path.write_bytes(path.read_bytes()[:-8] + bytes(8))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        for predictor in (loaded, copy):
            with pytest.raises(memfit.InputError, match="has changed"):
                list(predictor.predict(TEXTS))
    with pytest.raises(memfit.InputError, match="overwrite"):
        memfit.predict(*job, task="embed")


def test_spark_sends_a_pickled_base_with_its_adapter(zoo, folder, tmp_path):
    shipping = pytest.importorskip("memfit.spark.shipping")
    change(folder, base_model_name_or_path=str(base := pickled(zoo(), tmp_path / "base", "sharded")))
    (folder / "training_args.bin").touch()
    wanted, sent = results(folder, TEXTS, True), tmp_path / "sent"
    for file, name in list(shipping._members(folder, None)):
        (sent / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, sent / name)
    shutil.rmtree(base)
    assert results(sent / "adapter", TEXTS, True) == wanted and not list(sent.rglob("training_args.bin"))


@pytest.mark.parametrize("method", ["frozen", "finetune"])
@pytest.mark.slow
def test_training_starts_from_the_merged_model(zoo, tmp_path, method):
    base = pickled(zoo(), tmp_path / "base", "sharded")
    adapted(zoo(), tmp_path / "adapter", "embed", **EVERY).merge_and_unload().save_pretrained(
        tmp_path / "merged"
    )
    shutil.copytree(
        zoo(), tmp_path / "merged", dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors")
    )
    change(tmp_path / "adapter", base_model_name_or_path=str(base))
    conll = write_conll(tmp_path / "in.conll", sentences(16))
    options = {"method": method, "epochs": 1, "threads": 1} | (
        {"cache_dir": tmp_path} if method == "frozen" else {}
    )
    for name in ("adapter", "merged"):
        memfit.train(tmp_path, conll, tmp_path / f"{name}.out", subfolder=name, **options)
    shutil.rmtree(base)
    ours, theirs = (tmp_path / f"{name}.out" for name in ("adapter", "merged"))
    assert read_log(ours)[0]["loss"] == pytest.approx(read_log(theirs)[0]["loss"], rel=1e-3)
    inner = {"subfolder": "encoder"} if method == "frozen" else {}
    assert_same(*(results(one, TEXTS, True, task="embed", **inner) for one in (ours, theirs)))
    assert len(results(ours, TEXTS, True)) == len(TEXTS)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["ner", "qa"])
def test_a_trained_adapter_gives_the_results_of_the_model_above_it(zoo, tmp_path, task):
    rows = texts.rows_for(task, TEXTS)
    answer = {"answers": {"text": ["Paris"], "answer_start": [3]}}
    if task == "ner":
        data = write_conll(tmp_path / "in.conll", sentences(16))
    else:
        data = write_jsonl(
            tmp_path / "in.jsonl", [{"question": "Where?", "context": "In Paris", **answer}] * 8
        )
    base, out = pickled(zoo(), tmp_path / "base"), tmp_path / "out"
    memfit.train(base, data, out, task=task, method="lora", epochs=2, learning_rate=0.02, threads=1)
    for flags in ({}, {"task": "embed"}):
        given = TEXTS if flags else rows
        assert_same(
            results(out, given, False, subfolder="adapter", **flags), results(out, given, True, **flags)
        )


@pytest.mark.slow
def test_a_server_takes_one_in_a_subfolder(zoo, folder, tmp_path):
    change(folder, base_model_name_or_path=str(pickled(zoo(), tmp_path / "base", "older")))
    with Server(f"tags={tmp_path}", "--subfolder", "adapter", "--budget", "400MiB", "--threads", 1) as server:
        found = server.predict("tags", TEXTS)
    assert_same(found, results(folder, TEXTS, True))


@pytest.mark.slow
def test_an_estimate_is_the_merged_models(zoo, tmp_path):
    adapted(zoo(), tmp_path, "classify", {"num_labels": 5})
    found = memfit.estimate(tmp_path, length=8, verify=True)
    assert found.job["task"] == "classify" and found.measured_peak_bytes <= found.safe_limit_bytes
