"""NomicBERT: BERT with rotary positions and a gated feed-forward block.

Its makers' code and transformers' port of it have different names for settings and tensors. Both are read.
The makers' code has many more switches, which `keys.py` refuses.
"""

from memfit.models.families.positions import checked_rotary, read_rotary
from memfit.models.families.spec import (
    ATTENTION_ROLES,
    NORM_ROLES,
    AttentionSpec,
    DenseSpec,
    EncoderSpec,
    Names,
    read_activation,
    read_biased,
    split_evenly,
)
from memfit.models.settings import Settings

_MAKERS_NAMES = Names(
    stem="encoder.layers.{}.",
    query="attn.Wqkv",
    key="attn.Wqkv",
    value="attn.Wqkv",
    mix="attn.out_proj",
    attention_norm="norm1",
    gate="mlp.fc12",
    expand="mlp.fc11",
    shrink="mlp.fc2",
    feed_norm="norm2",
    positions=None,
    first_norm="emb_ln",
)
_PORTED_NAMES = Names(
    stem="layers.{}.",
    query="self_attn.q_proj",
    key="self_attn.k_proj",
    value="self_attn.v_proj",
    mix="self_attn.o_proj",
    attention_norm="post_attention_layernorm",
    gate="mlp.gate_proj",
    expand="mlp.up_proj",
    shrink="mlp.down_proj",
    feed_norm="post_mlp_layernorm",
    positions=None,
)


def describe(config: Settings) -> EncoderSpec | None:
    def count(ported: str, makers: str, default: int) -> int:
        return config.count(ported, config.count(makers, default))

    hidden, heads = count("hidden_size", "n_embd", 768), count("num_attention_heads", "n_head", 12)
    trained = count("max_position_embeddings", "max_trained_positions", 2048)
    rotary = read_rotary(config, config.get("rope_theta", config.get("rotary_emb_base", 1000.0)), trained)
    if rotary is None:
        return None
    if not config.values.get("rope_parameters") and (factor := config.get("rotary_scaling_factor", 0.0)):
        rotary = checked_rotary(config, rotary.base, factor, trained)
    biased = read_biased(
        config, qkv_proj_bias=ATTENTION_ROLES, mlp_fc1_bias={"gate", "expand"}, mlp_fc2_bias={"shrink"}
    )
    return EncoderSpec(
        prefix="nomic_bert.",
        other_prefix="bert.",
        tokenizer_class="BertTokenizer",
        layers=count("num_hidden_layers", "n_layer", 12),
        hidden=hidden,
        heads=heads,
        key_heads=heads,
        head_width=config.count("head_dim", split_evenly(config, hidden, heads)),
        inner=count("intermediate_size", "n_inner", 3072),
        vocabulary=config.count("vocab_size", 30528),
        positions=config.count("n_positions", trained),  # the published models go past what they trained on
        token_types=config.count("type_vocab_size", 2),
        activation=read_activation(config, "hidden_act", "silu"),
        norm_epsilon=config.get("layer_norm_eps", config.get("layer_norm_epsilon", 1e-12)),
        names=_MAKERS_NAMES,
        other_names=_PORTED_NAMES,
        attention=(AttentionSpec(rotary=rotary),),
        biased=biased | NORM_ROLES,
        pooler=DenseSpec("pooler.dense", hidden, hidden, "tanh"),
        classifier="classifier",
    )
