"""`embed` follows a model's sentence-transformers files as that library does."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import memfit
from support import texts
from support.answers import assert_same

TEXTS = texts.mixed(16)
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def save(zoo, folder, *after, encoder=(), **settings):
    torch.manual_seed(0)
    first = modules.Transformer(str(zoo("bert")), **dict(encoder))
    SentenceTransformer(modules=[first, *after], device="cpu", **settings).save(str(folder))
    return folder


def assert_matches(folder, **flags):
    wanted = SentenceTransformer(str(folder), device="cpu").encode(TEXTS, **flags)
    with memfit.load(folder, **flags) as predictor:
        assert_same(list(predictor.predict(TEXTS)), list(wanted))


@pytest.mark.parametrize("mode", [*MODES, ("max", "cls")], ids=str)
@pytest.mark.parametrize("include_prompt", [True, False])
def test_pooling(zoo, tmp_path, mode, include_prompt):
    save(zoo, tmp_path, modules.Pooling(32, mode, include_prompt=include_prompt))
    assert_matches(tmp_path, prompt="Find the passage: ")


def test_dense_layers_and_normalising(zoo, tmp_path):
    steps = modules.Dense(32, 24), modules.Dense(24, 10, bias=False, activation_function=torch.nn.Identity())
    assert_matches(save(zoo, tmp_path, modules.Pooling(32), *steps, modules.Normalize()))


@pytest.mark.parametrize("flags", [{}, {"prompt_name": "query"}, {"prompt": ""}], ids=str)
def test_prompts(zoo, tmp_path, flags):
    prompts = {"query": "query: ", "document": "passage: "}
    assert_matches(
        save(zoo, tmp_path, modules.Pooling(32), prompts=prompts, default_prompt_name="document"), **flags
    )


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_files_in_the_older_layout(zoo, tmp_path, family):
    shutil.copytree(zoo("bert"), tmp_path / "0_Transformer")
    (tmp_path / "1_Pooling").mkdir()
    listed = [
        {"idx": at, "name": str(at), "path": f"{at}_{kind}", "type": f"sentence_transformers.models.{kind}"}
        for at, kind in enumerate(["Transformer", "Pooling", "Normalize"])
    ]
    flags = {
        "pooling_mode_mean_tokens": True,
        "pooling_mode_max_tokens": True,
        "pooling_mode_cls_token": False,
    }
    for name, content in {
        "modules.json": listed,
        f"0_Transformer/sentence_{family}_config.json": {"max_seq_length": 20, "do_lower_case": True},
        "1_Pooling/config.json": {"word_embedding_dimension": 32, **flags},
    }.items():
        (tmp_path / name).write_text(json.dumps(content))
    assert_matches(tmp_path)


def take_pooler(encoder, folder, *after):
    taking = {"text": {"method": "forward", "method_output_name": "pooler_output"}}
    first = modules.Transformer(str(encoder), modality_config=taking, module_output_name="sentence_embedding")
    SentenceTransformer(modules=[first, *after], device="cpu").save(str(folder), create_model_card=False)
    return folder


@pytest.mark.parametrize("family", ["bert", "roberta", "mpnet", "albert"])
@pytest.mark.slow_but("bert")
def test_the_models_own_pooler(zoo, tmp_path, family):
    assert_matches(take_pooler(zoo(family), tmp_path / "bare"))
    assert_matches(take_pooler(zoo(family), tmp_path / "more", modules.Dense(32, 8), modules.Normalize()))


@pytest.mark.parametrize("family", ["distilbert", "gpt2"])
@pytest.mark.slow
def test_a_pooler_that_the_model_lacks_is_refused(zoo, tmp_path, family):
    with pytest.raises(memfit.InputError, match="takes pooler_output"):
        list(memfit.load(take_pooler(zoo(family), tmp_path)).predict(["a"]))


def assert_pools(folder, pool, **flags):
    tokenizer, model = (
        kind.from_pretrained(folder) for kind in (transformers.AutoTokenizer, transformers.AutoModel)
    )
    inputs = (tokenizer(text, truncation=True, max_length=64, return_tensors="pt") for text in TEXTS[:4])
    wanted = [pool(model(**each).last_hidden_state[0].detach().numpy()) for each in inputs]
    with memfit.load(folder, max_length=64, **flags) as predictor:
        assert_same(list(predictor.predict(TEXTS[:4])), wanted)


def test_a_pooling_folder_with_no_list_of_modules(zoo, tmp_path):
    folder = shutil.copytree(zoo("bert"), tmp_path / "model")
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    assert_pools(folder, lambda states: states[0])
    shutil.copytree(folder / "1_Pooling", folder / "2_Dense")
    with pytest.raises(memfit.InputError, match=r"no modules\.json"):
        memfit.load(folder)


@pytest.mark.parametrize("causal", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_causal_language_model_gives_its_last_token(zoo, tmp_path, causal):
    folder = shutil.copytree(zoo("qwen3", layers=3), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    saved_from = {"architectures": ["Qwen3ForCausalLM"], "is_causal": causal}
    (folder / "config.json").write_text(json.dumps(config | saved_from))
    assert_pools(folder, lambda states: states[-1] if causal else states.mean(0))
    wanted = SentenceTransformer(str(folder)).encode(TEXTS[1])
    assert_same(next(memfit.load(folder, max_length=512).predict(TEXTS[1:2])), wanted)


def test_gpt2_is_a_causal_language_model_too(zoo, tmp_path):
    folder = shutil.copytree(zoo("qwen3", layers=3), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["GPT2LMHeadModel"]}))
    assert_pools(folder, lambda states: states[-1])


def test_the_pooling_flag_overrides_the_files_and_keeps_the_steps_after_it(zoo, tmp_path):
    pools = {
        "mean": lambda s: s.mean(0),
        "cls": lambda s: s[0],
        "last": lambda s: s[-1],
        "max": lambda s: s.max(0),
    }
    save(zoo, tmp_path / "a", modules.Pooling(32, "weightedmean"), modules.Normalize())
    for name, pool in pools.items():
        assert_pools(tmp_path / "a", lambda s, pool=pool: pool(s) / np.linalg.norm(pool(s)), pooling=name)
    assert_pools(take_pooler(zoo("bert"), tmp_path / "b"), pools["cls"], pooling="cls")
    with pytest.raises(memfit.InputError, match="choose from mean, cls, last, max"):
        memfit.load(zoo("bert"), pooling="first")


@pytest.mark.parametrize("family", ["modernbert", "nomic_bert", "qwen3", "t5"])
@pytest.mark.slow_but("qwen3")
def test_max_seq_length_may_pass_a_limit_that_is_only_a_setting(zoo, tmp_path, family):
    encoder = zoo(family, layers=3) if family != "t5" else zoo(family)
    steps = [modules.Transformer(str(encoder)), modules.Pooling(32)]
    SentenceTransformer(modules=steps, device="cpu").save(str(tmp_path), create_model_card=False)
    lower = {"config.json": {"max_position_embeddings": 16}} if family != "t5" else {}
    changes = {
        "sentence_bert_config.json": {"max_seq_length": 40},
        "tokenizer_config.json": {"model_max_length": 16},
    }
    for name, change in (changes | lower).items():
        (tmp_path / name).write_text(json.dumps(json.loads((tmp_path / name).read_text()) | change))
    assert_matches(tmp_path)


def test_fewer_dimensions_keep_unit_length(zoo, tmp_path):
    model = SentenceTransformer(str(save(zoo, tmp_path, modules.Pooling(32), modules.Normalize())))
    wanted = model.encode(TEXTS, truncate_dim=8, normalize_embeddings=True)
    got = np.stack(list(memfit.load(tmp_path, dimensions=8).predict(TEXTS)))
    np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_the_dimensions_that_a_model_was_saved_with(zoo, tmp_path):
    assert_matches(save(zoo, tmp_path, modules.Pooling(32), truncate_dim=8))


def test_settings_that_would_change_the_tokens_are_refused(zoo, tmp_path):
    calling = {"text": {"pad_to_multiple_of": 8, "add_special_tokens": False}}
    save(zoo, tmp_path / "bare", modules.Pooling(32), encoder={"processing_kwargs": calling})
    with pytest.raises(memfit.InputError, match="sets add_special_tokens"):
        memfit.load(tmp_path / "bare")
    # The library then wraps every text in the template, unasked.
    template = {"chat_template": "{% for m in messages %}user : {{ m.content }}{% endfor %}"}
    save(zoo, tmp_path / "chat", modules.Pooling(32), encoder={"processor_kwargs": template})
    with pytest.raises(memfit.InputError, match="chat template"):
        memfit.load(tmp_path / "chat")


def test_a_rerankers_default_prompt_is_not_dropped_silently(zoo, tmp_path):
    prompts = {"prompts": {"ask": "query: "}}
    CrossEncoder(str(zoo(task="rerank")), **prompts).save(str(tmp_path / "optional"))
    memfit.load(tmp_path / "optional").close()
    CrossEncoder(str(zoo(task="rerank")), **prompts, default_prompt_name="ask").save(str(tmp_path / "always"))
    with pytest.raises(memfit.InputError, match="start each query with 'query: '"):
        memfit.load(tmp_path / "always")


@pytest.mark.parametrize("stated", [False, True])
@pytest.mark.filterwarnings("ignore:a text was cut")
def test_the_length_of_a_model_that_can_read_past_its_positions(zoo, tmp_path, stated):
    text, longer = "the cat sat on a mat " * 200, {"max_seq_length": 600}
    embedder = SentenceTransformer(str(zoo("deberta-v2")), device="cpu")
    reranker = CrossEncoder(str(zoo("deberta-v2", task="rerank")), device="cpu")
    for name, model in ("embed", embedder), ("rerank", reranker):
        model.max_seq_length = 600  # which is saved as the tokenizer's limit
        model.save(str(tmp_path / name), create_model_card=False)
        if stated:
            (tmp_path / name / "sentence_bert_config.json").write_text(
                json.dumps(json.loads((tmp_path / name / "sentence_bert_config.json").read_text()) | longer)
            )
    with memfit.load(tmp_path / "embed") as ours:
        wanted = SentenceTransformer(str(tmp_path / "embed"), device="cpu").encode(text)
        np.testing.assert_allclose(ours.encode(text), wanted, atol=1e-5)
    with memfit.load(tmp_path / "rerank") as ours:
        wanted = CrossEncoder(str(tmp_path / "rerank"), device="cpu").rank("a", [text])[0]["score"]
        assert ours.rank("a", [text])[0]["score"] == pytest.approx(wanted, abs=1e-5)


def test_a_prompt_that_leaves_no_room_is_refused(zoo):
    with pytest.raises(memfit.InputError, match="prompt fills all 16"):
        memfit.load(zoo(), prompt="word " * 14, max_length=16)


def test_an_unknown_module_is_refused(zoo, tmp_path):
    save(zoo, tmp_path, modules.Pooling(32), modules.LayerNorm(32))
    with pytest.raises(memfit.InputError, match="LayerNorm"):
        memfit.load(tmp_path)


def test_a_class_from_another_package_is_refused(zoo, tmp_path):
    listed = json.loads((save(zoo, tmp_path, modules.Pooling(32)) / "modules.json").read_text())
    listed[1]["type"] = "custom.Pooling"
    (tmp_path / "modules.json").write_text(json.dumps(listed))
    with pytest.raises(memfit.InputError, match=r"custom\.Pooling"):
        memfit.load(tmp_path)
