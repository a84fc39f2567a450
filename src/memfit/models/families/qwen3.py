"""Qwen3, as an embedder or a tagger: a decoder with grouped queries, and a norm on each head."""

from memfit.models.families.positions import GLOBAL, LOCAL, read_layer_types, read_rotary
from memfit.models.families.spec import (
    ATTENTION_ROLES,
    AttentionSpec,
    EncoderSpec,
    Names,
    read_activation,
    read_biased,
)
from memfit.models.settings import Settings

_NAMES = Names(
    stem="layers.{}.",
    query="self_attn.q_proj",
    key="self_attn.k_proj",
    value="self_attn.v_proj",
    mix="self_attn.o_proj",
    attention_norm="input_layernorm",
    gate="mlp.gate_proj",
    expand="mlp.up_proj",
    shrink="mlp.down_proj",
    feed_norm="post_attention_layernorm",
    query_norm="self_attn.q_norm",
    key_norm="self_attn.k_norm",
    words="embed_tokens",
    positions=None,
    first_norm=None,
    last_norm="norm",
)
_OTHER_HEADS = ("ForSequenceClassification", "ForQuestionAnswering")


def describe(config: Settings) -> EncoderSpec | None:
    layers, positions = config.count("num_hidden_layers", 32), config.count("max_position_embeddings", 32768)
    rotary = read_rotary(config, config.get("rope_theta", 10_000.0), positions)
    saved_from = config.optional("architectures", list) or ()
    if (
        rotary is None
        or any(str(name).endswith(_OTHER_HEADS) for name in saved_from)
        or not config.get("token_classification_bias", True)
    ):
        return None
    causal, pattern = config.get("is_causal", True), [GLOBAL]
    kinds = {GLOBAL: AttentionSpec(None, 0 if causal else None, rotary)}
    if config.get("use_sliding_window", False) and config.values.get("sliding_window", True) is not None:
        if not causal:
            return None
        kinds[LOCAL] = AttentionSpec(config.count("sliding_window", 4096) - 1, 0, rotary)
        first_local = config.get("max_window_layers", 28)
        usual = [LOCAL if number >= first_local else GLOBAL for number in range(layers)]
        pattern = read_layer_types(config, layers) or usual
    heads = config.count("num_attention_heads", 32)
    return EncoderSpec(
        prefix="model.",
        tokenizer_class="Qwen2Tokenizer",
        layers=layers,
        hidden=config.count("hidden_size", 4096),
        heads=heads,
        key_heads=config.count("num_key_value_heads", heads),
        head_width=config.count("head_dim", 128),
        inner=config.count("intermediate_size", 22016),
        vocabulary=config.count("vocab_size", 151936),
        positions=positions,
        token_types=0,
        activation=read_activation(config, "hidden_act", "silu"),
        norm_epsilon=config.get("rms_norm_eps", 1e-6),
        names=_NAMES,
        attention=tuple(kinds[kind] for kind in pattern),
        biased=read_biased(config, attention_bias=ATTENTION_ROLES),
        pre_norm=True,
        rms_norm=True,
        pooler=None,
        classifier="score",
        token_classifier="score",
    )
