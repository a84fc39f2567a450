"""The families with rotary positions give what `transformers` gives: short texts and long, at any budget."""

import json
import random
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import memfit
from memfit.models.families import describe_encoder
from memfit.models.settings import Settings
from memfit.predict.options import TaskOptions
from memfit.predict.tasks.words import Embedding
from memfit.runtime.choice import make_backend
from memfit.runtime.runner import Layout
from support import texts
from support.answers import Reference, assert_same
from support.command import MIB, predict, write_jsonl
from support.layouts import RESIDENT, STREAMED, results
from support.models import read_model

SLOW = pytest.mark.slow
LONGEST = 1100  # three blocks
TEXTS = [*texts.mixed(10), texts.prose(1, 220), texts.prose(2, 900), "Marta left"]


def assert_matches(model, task="embed", reference=None):
    rows, reference = texts.rows_for(task, TEXTS), Reference(reference or model, task, LONGEST)
    wanted = [reference(row) for row in rows]
    for layout in (RESIDENT, STREAMED):
        assert_same(results(model, rows, layout, task=task, max_length=LONGEST), wanted)


def edited(model, folder, drop=(), **changes):
    shutil.copytree(model, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if k not in drop} | changes)
    )
    return folder


@pytest.mark.parametrize(
    ("family", "task"),
    [("modernbert", task) for task in ("embed", "classify", "ner", "qa")]
    + [("nomic_bert", "rerank"), ("qwen3", "embed")]
    + [pytest.param(*pair, marks=SLOW) for pair in (("modernbert", "rerank"), ("qwen3", "ner"))],
)
def test_matches_transformers(zoo, family, task):
    assert_matches(zoo(family, task, layers=3), task)


@pytest.mark.parametrize(
    ("family", "task", "settings"),
    [
        ("modernbert", "classify", {"classifier_pooling": "cls", "layers": 2}),
        (
            "modernbert",
            "classify",
            dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), True),
        ),
        ("modernbert", "embed", {"local_attention": 700, "dtype": "float16"}),
        ("nomic_bert", "embed", {"head_dim": 12, "intermediate_size": 1024}),
        ("qwen3", "embed", {"dtype": "bfloat16", "attention_bias": True, "num_key_value_heads": 1}),
        ("qwen3", "embed", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}),
        ("qwen3", "embed", {"is_causal": False, "num_key_value_heads": 4}),
    ],
    ids=str,
)
def test_variants(zoo, family, task, settings):
    assert_matches(zoo(family, task, **settings), task)


@pytest.mark.parametrize(
    ("family", "settings"),
    [pytest.param("bert", {}, marks=SLOW), ("qwen3", {"head_dim": 256, "dtype": "bfloat16"})],
    ids=str,
)
def test_widths_whose_rows_are_padded(zoo, family, settings):
    sizes = {"hidden": 1024, "layers": 1, "intermediate_size": 1024, "max_position_embeddings": 512}
    model, rows = zoo(family, **sizes, **settings), texts.rows_for("embed", TEXTS[:5])
    reference = Reference(model, "embed")
    for layout in (RESIDENT, STREAMED):
        assert_same(results(model, rows, layout), [reference(row) for row in rows])


def test_modernberts_published_keys(zoo, tmp_path):
    older = {"global_attn_every_n_layers": 2, "global_rope_theta": 500.0, "local_rope_theta": 20.0}
    assert_matches(
        edited(zoo("modernbert", layers=3), tmp_path / "m", ("layer_types", "rope_parameters"), **older)
    )


def test_qwen3_as_published(zoo, tmp_path):
    """A causal LM's name and older keys in its config, last-token pooling, and a prompt."""
    first = modules.Transformer(str(zoo("qwen3", layers=3)), max_seq_length=LONGEST)
    steps = [first, modules.Pooling(32, "lasttoken"), modules.Normalize()]
    SentenceTransformer(modules=steps, prompts={"query": "Instruct: find it\nQuery:"}).save(
        str(tmp_path / "a")
    )
    older = {"architectures": ["Qwen3ForCausalLM"], "rope_theta": 300, "rope_scaling": None}
    model = edited(tmp_path / "a", tmp_path / "b", ("layer_types", "rope_parameters"), **older)
    wanted = SentenceTransformer(str(model), device="cpu").encode(TEXTS, prompt_name="query", batch_size=1)
    for layout in (RESIDENT, STREAMED):
        assert_same(results(model, TEXTS, layout, prompt_name="query"), list(wanted))


_PORTED_KEYS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "head_dim")
_PORTED_KEYS += ("max_position_embeddings", "rope_parameters", "hidden_act", "layer_norm_eps")
_MAKERS_CONFIG = {
    "auto_map": {
        "AutoConfig": "nomic-ai/nomic-bert-2048--configuration_hf_nomic_bert.NomicBertConfig",
        "AutoModel": "nomic-ai/nomic-bert-2048--modeling_hf_nomic_bert.NomicBertModel",
    },
    "n_embd": 32,
    "n_layer": 3,
    "n_head": 4,
    "n_inner": 128,
    "n_positions": 8192,
    "activation_function": "swiglu",
    "rotary_emb_base": 1000,
    "rotary_emb_fraction": 1.0,
    **dict.fromkeys(("prenorm", "causal", "qkv_proj_bias", "mlp_fc1_bias", "rotary_emb_interleaved"), False),
    **dict.fromkeys(("rotary_emb_scale_base", "rotary_scaling_factor")),
}


def test_nomic_bert_as_published_runs_without_its_code(zoo, tmp_path):
    ported = zoo("nomic_bert", layers=3)
    model = edited(ported, tmp_path / "m", _PORTED_KEYS, **_MAKERS_CONFIG)
    (model / "modeling_hf_nomic_bert.py").write_text("raise SystemExit")
    assert "encoder.layers.0.attn.Wqkv.weight" in safetensors.torch.load_file(model / "model.safetensors")
    assert read_model(model).spec.max_tokens == 8192
    assert_matches(model, reference=ported)


def test_nomic_bert_under_the_names_that_fine_tuning_writes(zoo, tmp_path):
    model = shutil.copytree(zoo("nomic_bert", "ner", layers=3), tmp_path / "m")
    tensors = transformers.AutoModelForTokenClassification.from_pretrained(model).state_dict()
    assert "nomic_bert.layers.0.self_attn.q_proj.weight" in tensors
    safetensors.torch.save_file({name: values.clone() for name, values in tensors.items()}, tmp_path / "w")
    (tmp_path / "w").replace(model / "model.safetensors")
    assert_matches(model, "ner")


def test_nomic_bert_with_a_head_as_its_makers_code_saves_it(zoo, tmp_path):
    ported = zoo("nomic_bert", "rerank", layers=3)
    model = edited(ported, tmp_path / "m", _PORTED_KEYS, **_MAKERS_CONFIG)
    tensors = safetensors.torch.load_file(ported / "model.safetensors")
    renamed = {name.replace("nomic_bert.", "bert."): values for name, values in tensors.items()}
    assert "bert.emb_ln.weight" in renamed
    safetensors.torch.save_file(renamed, model / "model.safetensors")
    rows = texts.rows_for("rerank", TEXTS[:4])
    assert_same(results(model, rows, RESIDENT), [Reference(ported, "rerank")(row) for row in rows])


@pytest.mark.parametrize("family", ["modernbert", "qwen3"])
def test_a_fine_tuned_tagger_reads_a_text_as_it_learned_its_words(zoo, tmp_path, family):
    words, folder = ["the", "people", "of", "the", "state"], tmp_path / "tagger"
    source = write_jsonl(tmp_path / "in.jsonl", [{"tokens": words, "tags": ["O", "B-PER", "O", "O", "O"]}])
    flags = {"method": "finetune", "epochs": 1, "max_length": 32, "threads": 1, "quiet": True}
    memfit.train(zoo(family, layers=3), source, folder, **flags)
    task = Embedding(read_model(folder), TaskOptions())
    task.load_tokenizer()
    ((learned, _),) = task.word_sequences([words])
    text = " " * (family == "qwen3") + " ".join(words)  # its tokenizer cannot give a first word a space
    assert (
        task.tokenizer.template.single(task.tokenizer.leading_ids(text, 30)).ids.tolist()
        == learned.ids.tolist()
    )
    assert transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids == learned.ids.tolist()


def test_a_refusal_names_the_longest_max_length_that_fits(zoo):
    model = zoo("qwen3", layers=3)

    def refusal(budget, **flags):
        with pytest.raises(memfit.DoesNotFit) as caught:
            memfit.load(model, budget=budget, **flags)
        return caught.value

    budget = refusal(1, max_length=4096).smallest_budget_bytes
    assert f"--max-length 4096, which needs {budget // MIB}MiB" in str(refusal(budget))
    assert "or give --max-length 512," in str(refusal(1))
    assert "or give" not in str(refusal(1, max_length=512))


def test_positions_stretch_with_each_texts_own_length(zoo, tmp_path):
    plain, rope = zoo("nomic_bert", layers=3), {"rope_type": "dynamic", "rope_theta": 1000.0, "factor": 2.0}
    ported = edited(plain, tmp_path / "a", rope_parameters=rope, max_position_embeddings=64, n_positions=2048)
    stretched = _MAKERS_CONFIG | {"rotary_scaling_factor": 2, "max_trained_positions": 64}
    makers = edited(plain, tmp_path / "b", _PORTED_KEYS, **stretched)
    # transformers keeps the base of the longest text so far, so it gets the texts shortest first.
    reference = Reference(ported, "embed", LONGEST)
    rows = sorted(TEXTS, key=lambda text: len(reference.tokenizer(text).input_ids))
    wanted = [reference({"text": text}) for text in rows]
    for model in (ported, makers):
        assert_same(results(model, rows, RESIDENT, max_length=LONGEST), wanted)


@pytest.mark.parametrize("layout", [RESIDENT, STREAMED], ids=str)
def test_the_mean_of_layers_that_a_frozen_tagger_reads(zoo, layout):
    folder = zoo("modernbert", layers=3)
    model = read_model(folder)
    task = Embedding(model, TaskOptions(max_length=LONGEST))
    task.load_tokenizer()
    task.reduce = lambda tile, states: [
        rows.copy() for view in tile.views(states) for rows in view.swapaxes(0, 1)
    ]
    runner = make_backend(model, "embed", LONGEST, "cpu", "float32", None).open(task, layout)
    sequences = [task.tokenizer.template.single(random.Random(0).choices(range(999), k=k)) for k in (700, 30)]
    got = runner.submit(sequences).result()
    runner.close()
    reference = transformers.AutoModel.from_pretrained(folder)
    for sequence, states in zip(sequences, got, strict=True):
        layers = reference(torch.tensor(sequence.ids)[None].long(), output_hidden_states=True).hidden_states
        assert_same(states.ravel(), torch.cat(layers).mean(0).detach().numpy().ravel())


def test_more_long_texts_than_are_remembered_at_once(zoo):
    model, rows = zoo("qwen3", layers=3), [texts.prose(seed, 215 + 15 * seed) for seed in range(8)]
    reference = Reference(model, "embed", LONGEST)
    wanted = [reference({"text": text}) for text in rows]
    for resident in (True, False):
        assert_same(results(model, rows, Layout(resident, 1, 8192), max_length=LONGEST), wanted)


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("nomic_bert", {"auto_map": {"AutoModel": "modeling_own.NomicBertModel"}}, "never runs"),
        ("qwen3", {"auto_map": {"AutoModel": "modeling_hf_nomic_bert.NomicBertModel"}}, "never runs"),
        ("nomic_bert", {"moe_every_n_layers": 2}, "moe_every_n_layers"),
        ("nomic_bert", {"rotary_emb_interleaved": True}, "rotary_emb_interleaved"),
        ("modernbert", {"layer_types": ["full_attention"]}, "layer_types"),
        ("modernbert", {"classifier_pooling": "max"}, "classifier_pooling"),
        ("modernbert", {"intermediate_size": 64}, "shape"),
        ("modernbert", {"num_hidden_layers": 10**12}, "sizes"),
        ("qwen3", {"num_key_value_heads": 3}, "sizes"),
        ("qwen3", {"head_dim": 15}, "sizes"),
        ("qwen3", {"rope_parameters": {"rope_theta": -1}}, "rotary"),
        ("qwen3", {"rope_parameters": {"rope_theta": "1e6"}}, "rope_theta"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_run(zoo, tmp_path, family, change, named):
    with pytest.raises(memfit.InputError, match=named):
        memfit.load(edited(zoo(family, layers=3), tmp_path / "m", **change), max_length=64)


@pytest.mark.parametrize(
    "change",
    [
        {"rope_scaling": {"type": "yarn", "factor": 4.0}},
        {"architectures": ["Qwen3ForSequenceClassification"]},
    ],
    ids=str,
)
def test_what_an_adapter_cannot_describe_is_left_to_transformers(zoo, change):
    config = Settings(zoo("qwen3", layers=3) / "config.json")
    config.values |= change
    assert describe_encoder(config) is None


@pytest.mark.parametrize(
    ("family", "task", "flags"),
    [
        ("modernbert", "ner", ["--max-length", 4096]),
        pytest.param("qwen3", "embed", ["--max-length", 2048, "--dtype", "int8"], marks=SLOW),
        pytest.param("nomic_bert", "embed", ["--max-length", 2048], marks=SLOW),
    ],
    ids=str,
)
def test_long_texts_stay_inside_the_smallest_budget(zoo, tmp_path, family, task, flags):
    stored = {"dtype": "bfloat16", "head_dim": 128} if family == "qwen3" else {}
    model = zoo(family, task, hidden=256, **stored)
    rows = texts.rows_for(task, [*TEXTS, texts.prose(0, 1600), *[""] * 1100])
    job = [model, write_jsonl(tmp_path / "in.jsonl", rows), "-o", tmp_path / "out.jsonl", *flags]
    run = predict(*job, "--budget", f"{predict(*job, '--budget', '1MiB').receipt['smallest_budget_bytes']}B")
    assert run.peak_bytes <= run.receipt["planned_peak_bytes"] - 2 * MIB
    assert run.peak_bytes >= 0.65 * run.receipt["budget_bytes"]
