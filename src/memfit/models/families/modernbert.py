"""ModernBERT: norms first, rotary positions, a gated feed-forward block, and mostly local attention."""

from memfit.errors import InputError
from memfit.models.families.positions import GLOBAL, LOCAL, read_layer_types, read_rotary
from memfit.models.families.spec import (
    ATTENTION_ROLES,
    FEED_ROLES,
    NORM_ROLES,
    AttentionSpec,
    DenseSpec,
    EncoderSpec,
    Names,
    NormSpec,
    bad_sizes,
    read_activation,
    read_biased,
    split_evenly,
)
from memfit.models.settings import Settings

_NAMES = Names(
    stem="layers.{}.",
    query="attn.Wqkv",
    key="attn.Wqkv",
    value="attn.Wqkv",
    mix="attn.Wo",
    attention_norm="attn_norm",
    gate="mlp.Wi",
    expand="mlp.Wi",
    shrink="mlp.Wo",
    feed_norm="mlp_norm",
    words="embeddings.tok_embeddings",
    positions=None,
    first_norm="embeddings.norm",
    last_norm="final_norm",
)


def describe(config: Settings) -> EncoderSpec | None:
    hidden, heads = config.count("hidden_size", 768), config.count("num_attention_heads", 12)
    layers, positions = config.count("num_hidden_layers", 22), config.count("max_position_embeddings", 8192)
    far_base = config.get("global_rope_theta", 160_000.0)
    # transformers 4 took a null there to mean the global layers' base.
    near_base = config.get("local_rope_theta", far_base if "local_rope_theta" in config.values else 10_000.0)
    far, near = read_rotary(config, far_base, positions), read_rotary(config, near_base, positions, LOCAL)
    head_width = split_evenly(config, hidden, heads)
    if far is None or near is None or config.count("head_dim", head_width) != head_width:
        return None
    reach = config.get("sliding_window", config.count("local_attention", 128) // 2)
    if reach < 0:
        raise bad_sizes(config)
    kinds = {GLOBAL: AttentionSpec(rotary=far), LOCAL: AttentionSpec(reach, reach, near)}
    period = min(config.count("global_attn_every_n_layers", 3), layers)
    pattern = read_layer_types(config, layers) or [GLOBAL] + [LOCAL] * (period - 1)
    pooling, epsilon = config.get("classifier_pooling", "cls"), config.get("norm_eps", 1e-5)
    if pooling not in ("cls", "mean"):
        raise InputError(f"{config.path}: classifier_pooling should be cls or mean, not {pooling!r}")
    return EncoderSpec(
        prefix="model.",
        tokenizer_class="PreTrainedTokenizerFast",
        layers=layers,
        hidden=hidden,
        heads=heads,
        key_heads=heads,
        head_width=head_width,
        inner=config.count("intermediate_size", 1152),
        vocabulary=config.count("vocab_size", 50368),
        positions=positions,
        token_types=0,
        activation=read_activation(config, "hidden_activation"),
        norm_epsilon=epsilon,
        names=_NAMES,
        attention=tuple(kinds[kind] for kind in pattern),
        biased=read_biased(config, attention_bias=ATTENTION_ROLES, mlp_bias=FEED_ROLES, norm_bias=NORM_ROLES),
        pre_norm=True,
        pooler=DenseSpec(
            "head.dense",
            hidden,
            hidden,
            read_activation(config, "classifier_activation"),
            config.get("classifier_bias", False),
            NormSpec("head.norm", epsilon, config.get("norm_bias", False)),
        ),
        classifier="classifier",
        span_classifier="classifier",
        pools_mean=pooling == "mean",
        pools_tokens=True,
    )
