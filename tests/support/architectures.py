"""Small random models of any kind that `transformers` has, with no tokenizer."""

import torch
import transformers

from memfit.models.folder import ModelFolder
from memfit.models.weights import Weights
from memfit.runtime.torch.streaming import loading, sources
from memfit.runtime.torch.tracing import configs, program

# Each config takes those of these names that it knows.
_SIZES = {
    32: "hidden_size d_model n_embd emb_dim embedding_size pooler_hidden_size intra_bottleneck_size",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers eos_token_id",
    4: "num_attention_heads num_key_value_heads num_heads n_head n_heads encoder_attention_heads "
    "decoder_attention_heads",
    8: "head_dim d_kv d_head attention_window",
    64: "intermediate_size d_ff d_inner encoder_ffn_dim decoder_ffn_dim max_position_embeddings",
    300: "vocab_size",
    1: "pad_token_id",
    0: "bos_token_id decoder_start_token_id",
}
_OWN = {
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "mobilebert": {"embedding_size": 16},
}


def save_small(folder, kind, task):
    known = transformers.AutoConfig.for_model(kind).to_dict()
    sizes = {name: size for size, names in _SIZES.items() for name in names.split() if name in known}
    config = transformers.AutoConfig.for_model(kind, **sizes | _OWN.get(kind, {}), use_cache=False)
    torch.manual_seed(0)
    model = program.model_class(task).from_config(config)
    for values in model.parameters():
        values.data += 0.1 * torch.randn_like(values)
    model.save_pretrained(folder)
    return folder


def open_checkpoint(folder):
    config, headers = configs.read_config(folder / "config.json"), ModelFolder(folder, None).tensor_shapes()
    return config, headers, Weights(sorted(folder.glob("*.safetensors")))


def stream_everything(monkeypatch, piece_bytes=1500):
    """Even the smallest matrix, and in several pieces."""
    monkeypatch.setattr(loading, "_HELD_BYTES", 0)
    monkeypatch.setattr(sources, "PIECE_BYTES", piece_bytes)
