"""Models with random weights and a real tokenizer, for every family and head."""

import base64
import functools
import json
import random
import shutil
from pathlib import Path

# Each family's published model. Only its small files are downloaded.
FAMILIES = {
    "bert": "google-bert/bert-base-cased",
    "distilbert": "distilbert/distilbert-base-uncased",
    "roberta": "FacebookAI/roberta-base",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
}
# These have rotary positions. Their models here have small tokenizers of the published kinds.
ROTARY_FAMILIES = {
    "modernbert": {"local_attention": 16, "global_attn_every_n_layers": 2, "classifier_pooling": "mean"},
    "nomic_bert": {},
    "qwen3": {"num_key_value_heads": 2, "head_dim": 16, "rope_theta": 1e6},
}
# The models of these have small tokenizers too. DeBERTa's settings are v3's, with fewer buckets.
DEBERTA = "cross-encoder/nli-deberta-v3-small"
MORE_FAMILIES = {
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_biased_input": False}
    | {"position_buckets": 32, "share_att_key": True, "norm_rel_ebd": "layer_norm"},
    "camembert": {"max_position_embeddings": 514, "type_vocab_size": 1},
    "electra": {"embedding_size": 24},
}
# These have no adapter.
_OTHER_FAMILIES = {
    "albert": "albert/albert-base-v2",
    "gpt2": "distilbert/distilgpt2",
    "t5": "google-t5/t5-small",
}
TASKS = {
    "embed": ("AutoModel", None),
    "classify": ("AutoModelForSequenceClassification", ["billing", "delivery", "other"]),
    "ner": ("AutoModelForTokenClassification", ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]),
    "qa": ("AutoModelForQuestionAnswering", None),
    "rerank": ("AutoModelForSequenceClassification", ["relevance"]),
}
_TOKENIZER_FILES = ["tokenizer*.json", "special_tokens_map.json", "vocab.*", "merges.txt"]


def read_model(folder):
    from memfit.models.model import Model
    from memfit.runtime.choice import describe_model

    return Model(folder, None, lambda model: describe_model(model, "cpu"))


@functools.cache
def tokenizer_folder(name):
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["config.json", *_TOKENIZER_FILES]))


def byte_level_vocabulary(size):
    """GPT-2's first tokens and their merges; past its last, pairs of its tokens."""
    model = json.loads((tokenizer_folder(_OTHER_FAMILIES["gpt2"]) / "tokenizer.json").read_bytes())["model"]
    merges = [tuple(pair.split(" ") if isinstance(pair, str) else pair) for pair in model["merges"]]
    tokens, merges = sorted(model["vocab"], key=model["vocab"].get)[:-1][:size], merges[: size - 256]
    vocabulary, rng = {token: at for at, token in enumerate(tokens)}, random.Random(0)
    while len(vocabulary) < size:
        pair = rng.choice(tokens[:5000]), rng.choice(tokens[:5000])
        if "".join(pair) not in vocabulary:
            vocabulary["".join(pair)] = len(vocabulary)
            merges.append(pair)
    return vocabulary, merges


@functools.cache
def sentence_pieces(size):
    """DeBERTa-v3's commonest pieces without its special ones, and its table of characters."""
    stored = json.loads((tokenizer_folder(DEBERTA) / "tokenizer.json").read_bytes())
    pieces = [tuple(entry) for entry in stored["model"]["vocab"][260:]]
    letters = [entry for entry in pieces[size:] if len(entry[0]) == 1 and entry[0] < "\u0250"]
    (table,) = (step for step in stored["normalizer"]["normalizers"] if step["type"] == "Precompiled")
    return pieces[:size] + letters, base64.b64decode(table["precompiled_charsmap"])


def sentencepiece_model(first, size=600, table=True):
    """The bytes of a small one, whose `first` pieces are special."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    kinds = ModelProto.SentencePiece
    model, (pieces, characters) = ModelProto(), sentence_pieces(size)
    for number, name in enumerate([*first.split(), "<ctl>"]):
        model.pieces.add(piece=name, score=0, type=kinds.UNKNOWN if "unk" in name.lower() else kinds.CONTROL)
        if "unk" in name.lower():
            model.trainer_spec.unk_id = number
    model.pieces.add(piece="<own>", score=0, type=kinds.USER_DEFINED)
    for piece, score in pieces:
        model.pieces.add(piece=piece, score=score)
    model.trainer_spec.pad_id, model.trainer_spec.character_coverage = -1, 0.9995
    model.normalizer_spec.precompiled_charsmap = characters if table else b""
    return model.SerializeToString()


def save_tokenizer(folder, family, size=2000):
    """For one of ROTARY_FAMILIES or MORE_FAMILIES. Returns the config's keys that follow from it."""
    import transformers
    from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

    if family in ("deberta-v2", "camembert"):
        kind, specials = transformers.DebertaV2Tokenizer, "[PAD] [CLS] [SEP] [UNK]"
        if family == "camembert":
            kind, specials = transformers.CamembertTokenizer, "<s>NOTUSED <pad> </s>NOTUSED <unk> <s> </s>"
        pieces, table = sentence_pieces(size)
        vocabulary = [*((name, 0.0) for name in specials.split()), *pieces]
        tokenizer = kind(vocab=vocabulary, _spm_precompiled_charsmap=table)
    elif family == "electra":
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder(FAMILIES["bert"]))
    elif family == "nomic_bert":
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder(FAMILIES["bert"]))
        tokenizer.model_max_length = 8192
    elif family == "qwen3":
        vocabulary, merges = byte_level_vocabulary(size - 1)
        tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=merges)
        ending = processors.TemplateProcessing(
            "$A <|endoftext|>", "$A $B <|endoftext|>", [("<|endoftext|>", tokenizer.eos_token_id)]
        )
        steps = [processors.ByteLevel(False, False, False), ending]
        tokenizer.backend_tokenizer.post_processor = processors.Sequence(steps)
    else:
        library = Tokenizer(models.BPE(*byte_level_vocabulary(size - 8)))
        library.normalizer, library.pre_tokenizer = normalizers.NFC(), pre_tokenizers.ByteLevel(False)
        library.add_tokens([AddedToken(" " * count) for count in (4, 3, 2)])
        roles = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "cls", "sep", "pad", "mask")}
        library.add_special_tokens([AddedToken(name, lstrip=name == "[MASK]") for name in roles.values()])
        ends = [(name, library.token_to_id(name)) for name in ("[CLS]", "[SEP]")]
        library.post_processor = processors.TemplateProcessing(
            "[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", ends
        )
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=library, **roles)
    tokenizer.save_pretrained(folder)
    unused = ("bos", "eos", "cls", "sep") if family == "modernbert" else ()
    return {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id} | {
        f"{role}_token_id": None for role in unused
    }


def shake(model):
    import torch

    with torch.no_grad():
        # The usual start has zero biases and near-uniform attention, which would hide most mistakes.
        for name, values in model.named_parameters():
            spread = 0.1 if values.ndim == 1 else 1.0 if "embeddings" in name or "relative" in name else None
            values.add_(torch.randn_like(values) * (spread or values.shape[1] ** -0.5))
    return model


def make_model(folder, family, task, *, hidden=32, layers=2, heads=4, dtype=None, shard=None, **settings):
    import torch
    import transformers

    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "num_attention_heads": heads}
    sizes["hidden_dim" if family == "distilbert" else "intermediate_size"] = 4 * hidden
    if family in (configured := ROTARY_FAMILIES | MORE_FAMILIES):
        source, own = None, save_tokenizer(folder, family) | configured[family]
        config = transformers.AutoConfig.for_model(family, **own | sizes | settings)
    else:
        source = tokenizer_folder((FAMILIES | _OTHER_FAMILIES)[family])
        config = transformers.AutoConfig.from_pretrained(source)
        config.update(sizes | settings)
    auto_class, labels = (TASKS | {"fill-mask": ("AutoModelForMaskedLM", None)})[task]
    if labels and "id2label" not in settings:
        config.id2label = dict(enumerate(labels))
    torch.manual_seed(0)
    model = getattr(transformers, auto_class).from_config(config)
    shake(model)
    if dtype:
        model.to(getattr(torch, dtype))
    model.save_pretrained(folder, **({"max_shard_size": shard} if shard else {}))
    for pattern in _TOKENIZER_FILES if source else ():
        for path in source.glob(pattern):
            shutil.copyfile(path, Path(folder) / path.name)
    return Path(folder)


class Zoo:
    """Makes each model once."""

    def __init__(self, root):
        self._root, self._made = Path(root), {}

    def __call__(self, family="bert", task="embed", **options):
        key = (family, task, repr(sorted(options.items())))
        if key not in self._made:
            folder = self._root / f"{family}-{task}-{len(self._made)}"
            self._made[key] = make_model(folder, family, task, **options)
        return self._made[key]
