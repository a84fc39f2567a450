"""A model is what its files say: each key changes results as in the reference library, or is refused."""

import dataclasses
import functools
import inspect
import json
import re
import shutil
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers.models.auto import tokenization_auto

import memfit
from memfit.models import keys
from memfit.tokenize.tokenizer import END, ID, START, TextTokenizer
from memfit.tokenize.tokenizer_files import TokenizerFiles
from memfit.tokenize.tokenizer_folder import TokenizerFolder
from memfit.tokenize.windows import truncate_pair, truncate_text
from support import key_changes as changes
from support.answers import Reference, assert_same
from support.models import byte_level_vocabulary, read_model, shake, tokenizer_folder

TEXTS = ["Ab, the cab é", "the  Zed zed 東京 ab [SEP] </s> [MASK] <mask> ``ﬁ 12 <|endoftext|>", "a b c " * 9]
CLASSES = [
    "Bert",
    "DistilBert",
    "MPNet",
    "Roberta",
    "GPT2",
    "Qwen2",
    "XLMRoberta",
    "Camembert",
    "Albert",
    "T5",
    "DebertaV2",
]
MODULE_KEYS = {
    "sentence_bert_config.json": keys.TRANSFORMER | keys.HANDED_ON | keys.MODALITIES | keys.TEXT_MODALITY,
    "config_sentence_transformers.json": keys.SENTENCE_MODEL,
    "1_Pooling/config.json": keys.POOLING,
    "2_Dense/config.json": keys.DENSE,
    "3_Normalize/config.json": keys.NORMALIZE,
}


def listed(table):
    return {*table.followed.split(), *table.no_effect.split(), *table.refused}


def edit(path, change):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | change))


def keys_in(value):
    return (
        {*value, *(key for inner in value.values() for key in keys_in(inner))}
        if type(value) is dict
        else set()
    )


def parameters(function):
    return set(inspect.signature(function).parameters) - {"self", "args", "kwargs"}


def found(pattern, *sources):
    return {name for source in sources for name in re.findall(pattern, inspect.getsource(source))}


@pytest.mark.parametrize("family", keys.FAMILIES)
def test_the_list_has_every_key_of_a_config(family):
    config = transformers.CONFIG_MAPPING[family]
    read = {field.name for field in dataclasses.fields(config)} | set(config.attribute_map)
    code = inspect.getmodule(transformers.MODEL_MAPPING[config])
    read |= found(r"(?:config\.|attr\((?:self\.)?config, \")(\w+)", code)
    read |= found(r"kwargs\.(?:get|pop)\(\s*\"(\w+)", config)
    assert read - listed(keys.FAMILIES[family]) == set()


def test_the_list_has_every_key_of_a_tokenizer():
    classes = [getattr(transformers, f"{name}Tokenizer") for name in CLASSES]
    read = {name for each in classes for name in parameters(each.__init__)}
    bases = transformers.PreTrainedTokenizerBase.__init__, transformers.TokenizersBackend.__init__
    read |= found(r"kwargs\.(?:get|pop|setdefault)\(\s*\"([a-z]\w+)", *bases)
    # from_pretrained fills these in from the other files.
    read -= {"vocab", "merges", "vocab_file", "tokenizer_file", "tokenizer_object", "gguf_file", "unk_id"}
    read -= {"post_processor", "tokenizer_padding", "tokenizer_truncation", "_spm_precompiled_charsmap"}
    assert read - listed(keys.TOKENIZER) == {"model_specific_special_tokens", "tokenizer"}


def test_the_list_has_every_key_of_a_module():
    assert parameters(modules.Transformer.__init__) - listed(keys.TRANSFORMER) == {"model_name_or_path"}
    for name in ("Pooling", "Dense", "Normalize"):
        assert set(getattr(modules, name).config_keys) <= listed(getattr(keys, name.upper()))
    readers = (each._parse_model_config for each in SentenceTransformer.__mro__[:2])
    assert found(r"model_config\.get\(\"(\w+)", *readers) <= listed(keys.SENTENCE_MODEL)


def test_every_listed_key_is_tried():
    for table in keys.FAMILIES.values():
        assert listed(table) - set(changes.CONFIG) == {"model_type"}
    assert listed(keys.TOKENIZER) <= set().union(*changes.TOKENIZER)
    for name, table in MODULE_KEYS.items():
        assert listed(table) <= set().union(*map(keys_in, changes.MODULES[name]))


@functools.cache
def small_tokenizer(name):
    kind = getattr(transformers, f"{name}Tokenizer")
    if name in CLASSES[3:6]:
        vocabulary, merges = byte_level_vocabulary(500)
        return kind(vocab=vocabulary | {"zed": 500}, merges=merges)
    letters, words = list('abcdefhitzAZé,"12東京'), ["ab", "the", "cab"]
    specials = ["<s>", "<pad>", "</s>", "<unk>", "[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "<mask>"]
    if name in CLASSES[:3]:
        tokens = [*specials, *words, *letters, *(f"##{letter}" for letter in letters)]
        return kind(vocab={token: number for number, token in enumerate(tokens)})
    specials.insert({"Albert": 1, "T5": 2}.get(name, 3), specials.pop(3))
    pieces = [*specials, "▁", "ab", *letters, *(f"▁{word}" for word in words)]
    scored = [(piece, -1 - at / 100) for at, piece in enumerate(pieces)]
    if name == "DebertaV2":  # its class finds the unknown token by this score
        scored[4] = ("[UNK]", 0.0)
    tokenizer = kind(vocab=scored)
    t5 = transformers.AutoTokenizer.from_pretrained(tokenizer_folder("google-t5/t5-small"))
    tokenizer.backend_tokenizer.normalizer = t5.backend_tokenizer.normalizer
    return tokenizer


def save_small(folder, family, task="embed", **settings):
    """Its config.json has only these settings and the sizes, so that no other key overrules one."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
    if family == "distilbert":
        sizes = {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 64}
    sizes |= {"vocab_size": 100, "pad_token_id": 1, "max_position_embeddings": 64}
    sizes |= {"modernbert": {"local_attention": 8}, "qwen3": {"num_key_value_heads": 2, "head_dim": 8}}.get(
        family, {}
    )
    head = {
        "classify": "ForSequenceClassification",
        "ner": "ForTokenClassification",
        "fill-mask": "ForMaskedLM",
    }
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(sizes | settings)))
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModel{head.get(task, '')}").from_config(config, dtype=torch.float32)
    shake(model).save_pretrained(folder)
    small_tokenizer("Bert").save_pretrained(folder)
    stated = {"model_type": family, "architectures": [type(model).__name__]} | sizes | settings
    (folder / "config.json").write_text(json.dumps(stated))
    if family == "distilbert":
        edit(folder / "tokenizer_config.json", {"model_input_names": ["input_ids", "attention_mask"]})
    return folder


def reference_results(folder, task):
    if task == "fill-mask":
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        model = transformers.AutoModelForMaskedLM.from_pretrained(folder)
        logits = model(tokenizer("the [MASK] ab", return_tensors="pt").input_ids).logits[0, 2]
        return [logits.softmax(0).max().item()]
    reference = Reference(folder, task, 40)
    reference.model.config.return_dict = True
    return [reference({"text": text}) for text in TEXTS]


def our_results(folder, task):
    with memfit.load(folder, task=task, max_length=40) as predictor:
        if task == "fill-mask":
            return [next(predictor.predict(["the [MASK] ab"]))[0]["score"]]
        return list(predictor.predict(TEXTS))


@pytest.mark.parametrize(
    ("family", "key"),
    [
        (family, key)
        for family, table in keys.FAMILIES.items()
        for key in sorted(listed(table) - {"model_type"})
    ],
)
@pytest.mark.slow_but(
    "bert-is_causal",
    "roberta-pad_token_id",
    "distilbert-num_attention_heads",
    "modernbert-sliding_window",
    "modernbert-rope_scaling",
    "qwen3-quantization_config",
)
def test_each_key_of_a_config(tmp_path, family, key):
    table, change = keys.FAMILIES[family], changes.BY_FAMILY.get((family, key), {key: changes.CONFIG[key]})
    task = changes.TASKS.get(key, "embed")
    if task == "ner":
        change = change | {"id2label": {"0": "O", "1": "B-PER"}}
    elif family == "qwen3":
        task = "embed"
    if key in table.refused:
        edit(save_small(tmp_path, family) / "config.json", change)
        with pytest.raises(memfit.InputError, match=f"config.json sets {key} "):
            memfit.load(tmp_path)
        return
    ported = changes.PORTED.get(key) if family == "nomic_bert" else None
    if key in table.followed.split():
        save_small(tmp_path, family, task, **({ported: change[key]} if ported else change))
    else:
        before = reference_results(save_small(tmp_path, family, task), task)
        edit(tmp_path / "config.json", change)
        assert_same(reference_results(tmp_path, task), before)
    wanted = reference_results(tmp_path, task)
    if ported:
        edit(tmp_path / "config.json", change | {ported: None})
    assert_same(our_results(tmp_path, task), wanted)


@pytest.mark.parametrize(
    "change",
    [
        {"position_embedding_type": "relative_key"},
        {"pruned_heads": {"0": [1]}},
        {"transformers_weights": "a"},
    ],
    ids=str,
)
def test_keys_that_are_refused_in_any_backend(tmp_path, change):
    edit(save_small(tmp_path, "bert") / "config.json", change | {"model_type": "ernie"})
    with pytest.raises(memfit.InputError, match=f"sets {next(iter(change))} "):
        memfit.load(tmp_path)


@pytest.mark.slow
def test_a_config_that_asks_transformers_for_tuples(tmp_path):
    wanted = reference_results(save_small(tmp_path, "ernie"), "embed")
    edit(tmp_path / "config.json", {"return_dict": False, "output_attentions": True})
    assert_same(our_results(tmp_path, "embed"), wanted)


def save_tokenizer(folder, name, layout):
    tokenizer = small_tokenizer(name)
    tokenizer.save_pretrained(folder)
    settings = {"tokenizer_class": f"{name}Tokenizer"}
    if layout == "listing":  # as transformers 4 saves it
        described = {at: token.__getstate__() for at, token in tokenizer.added_tokens_decoder.items()}
        settings["added_tokens_decoder"] = described
    elif layout == "vocabulary":
        (folder / "tokenizer.json").unlink()
        tokenizer.backend_tokenizer.model.save(str(folder))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def assert_same_tokens(folder, note):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    files = TokenizerFiles(TokenizerFolder(folder, None))
    ours, length = TextTokenizer(files, 1 << 30), min(files.max_length, 24)
    assert length == min(theirs.model_max_length, 24), note
    for text in TEXTS:
        cutting = {"truncation": True, "max_length": length}
        assert truncate_text(ours, text, length)[0].ids.tolist() == theirs(text, **cutting).input_ids, note
        pair, wanted = truncate_pair(ours, "ab a", text, length)[0], theirs("ab a", text, **cutting)
        assert pair.ids.tolist() == wanted.input_ids, note
        assert len(pair.ids) - pair.second_start == sum(wanted.get("token_type_ids", [])), note
        assert files.gives_token_types == ("token_type_ids" in wanted), note
        tokens = np.concatenate(list(ours.pieces(text)))
        whole = theirs(text, add_special_tokens=False, verbose=False).encodings[0]
        assert tokens[:, ID].tolist() == whole.ids, note
        assert list(map(tuple, tokens[:, START : END + 1].tolist())) == whole.offsets, note


@pytest.mark.parametrize("model_type", ["granite", "phi3", "gpt2"])
def test_a_class_that_transformers_disregards_for_a_type_of_model(tmp_path, model_type):
    stored = json.loads((save_tokenizer(tmp_path, "GPT2", "plain") / "tokenizer.json").read_text())
    letters = {"type": "Split", "pattern": {"Regex": "."}, "behavior": "Isolated", "invert": False}
    splitters = {"type": "Sequence", "pretokenizers": [letters, stored["pre_tokenizer"]]}
    edit(tmp_path / "tokenizer.json", {"pre_tokenizer": splitters})
    edit(tmp_path / "config.json", {"model_type": model_type})
    assert_same_tokens(tmp_path, model_type)


def test_every_type_whose_class_transformers_disregards_is_known(tmp_path):
    usual = tokenization_auto.TOKENIZER_MAPPING_NAMES
    kinds = {kind for kind, name in usual.items() if str(name).endswith("Backend")}
    kinds |= tokenization_auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS
    (tmp_path / "tokenizer.json").touch()
    for kind in kinds - {"qwen2", "hyperclovax_vision_v2"}:  # these get a class that memfit builds
        edit(tmp_path / "config.json", {"model_type": kind})
        assert TokenizerFolder(tmp_path, None).file_decides, kind


# transformers cannot load the first two. In the others, memfit keeps the Unigram file's own unknown token.
_UNCOMPARED = [
    *((name, {"add_prefix_space": None}) for name in ("Roberta", "GPT2")),
    *((name, {"unk_token": "ab"}) for name in ("Camembert", "DebertaV2")),
]
_LAYOUTS = [
    (name, layout)
    for name in CLASSES
    for layout in ("plain", "listing", "vocabulary")
    if layout != "vocabulary" or name in CLASSES[:6]
]


@pytest.mark.parametrize(("name", "layout"), _LAYOUTS)
@pytest.mark.slow_but("Bert-plain")
def test_each_key_of_a_tokenizer(tmp_path, name, layout):
    for number, change in enumerate(changes.TOKENIZER):
        folder, key = save_tokenizer(tmp_path / str(number), name, layout), next(iter(change))
        edit(folder / "tokenizer_config.json", change)
        is_generic = key == "tokenizer_class" and layout == "vocabulary"
        if key in keys.TOKENIZER.refused or change[key] == "PhobertTokenizer" or is_generic:
            with pytest.raises(memfit.InputError, match=f"sets {key} |has no tokenizer.json"):
                TokenizerFiles(TokenizerFolder(folder, None))
        elif (name, change) not in _UNCOMPARED:
            assert_same_tokens(folder, change)


@pytest.mark.parametrize(("name", "layout"), [pair for pair in _LAYOUTS if pair[1] != "vocabulary"])
@pytest.mark.parametrize("generic", [False, True])
@pytest.mark.slow_but("False-Bert-listing", "False-Roberta-plain")
def test_where_a_tokenizers_files_disagree(tmp_path, name, layout, generic):
    for key, value in (changes.TOKENIZER_JSON | changes.OLDER_FILES).items():
        folder = save_tokenizer(tmp_path / key, name, layout)
        stored = json.loads((folder / "tokenizer.json").read_text())
        if generic:
            edit(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
        if key in changes.OLDER_FILES:
            edit(folder / key, value)
        elif key == "model":
            edit(
                folder / "tokenizer.json",
                {key: stored[key] | {k: value[k] for k in value if k in stored[key]}},
            )
        else:
            edit(folder / "tokenizer.json", {key: stored[key] + value if key == "added_tokens" else value})
        assert_same_tokens(folder, key)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bert", {"model_input_names": ["input_ids", "attention_mask"]}),
        ("bert", {"tokenizer_class": "DistilBertTokenizer"}),
        ("modernbert", {"do_lower_case": False}),
        pytest.param("ernie", {"model_input_names": ["input_ids"]}, marks=pytest.mark.slow),
        pytest.param("bert", {"tokenizer_class": "OwnTokenizer"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_pair_gets_the_inputs_that_its_tokenizer_gives(tmp_path, family, settings):
    edit(save_small(tmp_path, family, "classify", num_labels=1) / "tokenizer_config.json", settings)
    rows, reference = (
        [{"query": "the Cab", "text": text} for text in TEXTS],
        Reference(tmp_path, "rerank", 40),
    )
    with memfit.load(tmp_path, max_length=40) as predictor:
        assert_same(list(predictor.predict(rows)), list(map(reference, rows)))


def test_prepare_writes_no_token_types_where_the_tokenizer_gives_none(tmp_path):
    folder = save_tokenizer(tmp_path / "tokenizer", "Bert", "plain")
    (tmp_path / "in.txt").write_text("the cab\n")
    for names in (["input_ids", "token_type_ids"], ["input_ids"]):
        edit(folder / "tokenizer_config.json", {"model_input_names": names})
        output = tmp_path / str(len(names))
        memfit.prepare(folder, tmp_path / "in.txt", output, max_length=16, quiet=True)
        (part,) = output.rglob("*.arrow")
        assert ("token_type_ids" in pa.ipc.open_stream(part).schema.names) == ("token_type_ids" in names)


def test_a_class_that_memfit_does_not_build_is_left_to_transformers(tmp_path, monkeypatch):
    edit(save_small(tmp_path, "bert") / "tokenizer_config.json", {"tokenizer_class": "HerbertTokenizer"})
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(memfit.MemfitError, match="tokenizer_class is HerbertTokenizer"):
        read_model(tmp_path)


def test_token_types_that_a_sequence_cannot_hold_are_refused(tmp_path):
    stored = json.loads((save_small(tmp_path, "bert") / "tokenizer.json").read_text())["post_processor"]
    stored["single"][0]["SpecialToken"]["type_id"] = 1
    edit(tmp_path / "tokenizer.json", {"post_processor": stored})
    generic = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["token_type_ids"]}
    edit(tmp_path / "tokenizer_config.json", generic)
    with pytest.raises(memfit.InputError, match="post_processor"):
        memfit.load(tmp_path)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    edit(save_small(folder / "encoder", "bert") / "tokenizer_config.json", {"do_lower_case": False})
    steps = [modules.Pooling(32), modules.Dense(32, 8), modules.Normalize()]
    saved = SentenceTransformer(modules=[modules.Transformer(str(folder / "encoder")), *steps], device="cpu")
    saved.save(str(folder / "model"), create_model_card=False)
    (folder / "model/1_Pooling/config.json").write_text('{"word_embedding_dimension": 32}')
    return folder / "model"


_REFUSED = """hidden_states get_text_features message sentence_embedding max_length variant hidden_act
    tokenizer_args fill-mask tokenizer_name_or_path query_expansion from_a_later_version SparseEncoder
    torch.nn.Softsign in_features use_residual token_embeddings other"""


@pytest.mark.parametrize("name", changes.MODULES)
@pytest.mark.slow_but("3_Normalize/config.json")
def test_each_key_of_a_module(embedder, tmp_path, name):
    for number, change in enumerate(changes.MODULES[name]):
        folder = shutil.copytree(embedder, tmp_path / str(number))
        edit(folder / name, change)
        words = set(re.findall(r"[\w.-]+", str(change))) - (
            {"max_length"} if "padding" in str(change) else set()
        )
        if words & set(_REFUSED.split()):
            named = f"{name}.*({'|'.join(keys_in(change))})"
            if "SparseEncoder" in words:  # that key is followed, and these modules make dense vectors
                named = r"modules\.json.*SpladePooling"
            with pytest.raises(memfit.InputError, match=named):
                memfit.load(folder)
            continue
        prompt = {"prompt": "ab the "} if "include_prompt" in change else {}
        # memfit keeps the unit length of a vector that truncate_dim has cut.
        wanted = SentenceTransformer(str(folder)).encode(TEXTS, normalize_embeddings=True, **prompt)
        with memfit.load(folder, **prompt) as predictor:
            assert_same(list(predictor.predict(TEXTS)), list(wanted), str(change))
