"""DeBERTa-v2, and v3, which is stored as v2: BERT's layers, with vectors for distances in attention."""

from dataclasses import replace

from memfit.models.families import bert
from memfit.models.families.spec import (
    ConvolutionSpec,
    DenseSpec,
    EncoderSpec,
    RelativeSpec,
    bad_sizes,
    knows_activations,
    read_activation,
    split_evenly,
)
from memfit.models.settings import Settings

_SELF = "attention.self."


def describe(config: Settings) -> EncoderSpec | None:
    taps, token_types = config.get("conv_kernel_size", 0), config.get("type_vocab_size", 0)
    terms, positions = _read_terms(config), config.count("max_position_embeddings", 512)
    relative = _read_relative(config, terms, positions)
    if (
        not knows_activations(config, "hidden_act", "pooler_hidden_act", "conv_act")
        or (taps > 0 and (taps % 2 == 0 or config.count("conv_groups", 1) > 1))
        or (relative and relative.farthest and not 0 < relative.buckets // 2 < relative.farthest - 1)
    ):
        return None
    if token_types < 0:
        raise bad_sizes(config)
    hidden, heads = config.count("hidden_size", 1536), config.count("num_attention_heads", 24)
    embedding, convolution = config.count("embedding_size", hidden), None
    if taps > 0:
        activation = read_activation(config, "conv_act", "tanh")
        convolution = ConvolutionSpec("encoder.conv.conv", taps, activation, "encoder.conv.LayerNorm")
    projection = DenseSpec("embeddings.embed_proj", embedding, hidden, bias=False)
    return EncoderSpec(
        prefix="deberta.",
        tokenizer_class="DebertaV2Tokenizer",
        layers=config.count("num_hidden_layers", 24),
        hidden=hidden,
        heads=heads,
        key_heads=heads,
        head_width=config.count("attention_head_size", split_evenly(config, hidden, heads)),
        inner=config.count("intermediate_size", 6144),
        vocabulary=config.count("vocab_size", 128100),
        positions=positions,
        token_types=token_types,
        activation=read_activation(config, "hidden_act"),
        norm_epsilon=config.get("layer_norm_eps", 1e-7),
        names=replace(
            bert.NAMES,
            query=f"{_SELF}query_proj",
            key=f"{_SELF}key_proj",
            value=f"{_SELF}value_proj",
            positions=bert.NAMES.positions if config.get("position_biased_input", True) else None,
        ),
        pooler=DenseSpec("pooler.dense", hidden, hidden, read_activation(config, "pooler_hidden_act")),
        classifier="classifier",
        projection=projection if embedding != hidden else None,
        relative=relative,
        score_terms=1 + len(terms),  # even where relative_attention leaves them out
        convolution=convolution,
    )


def _read_terms(config: Settings) -> set[str]:
    """Content to position, and position to content. Older configs give them in one string."""
    if isinstance(stated := config.values.get("pos_att_type"), str):
        return {"c2p", "p2c"} & _parts(stated)
    return {"c2p", "p2c"}.intersection(map(str, config.optional("pos_att_type", list) or ()))


def _read_relative(config: Settings, terms: set[str], positions: int) -> RelativeSpec | None:
    if not config.get("relative_attention", False) or not terms:
        return None
    reach, buckets = config.get("max_relative_positions", -1), config.get("position_buckets", -1)
    reach, is_shared = reach if reach > 0 else positions, config.get("share_att_key", False)
    stem = _SELF if is_shared else f"{_SELF}pos_"
    return RelativeSpec(
        table="encoder.rel_embeddings",
        norm="encoder.LayerNorm" if "layer_norm" in _parts(config.get("norm_rel_ebd", "none")) else None,
        buckets=buckets if buckets > 0 else reach,
        farthest=reach if buckets > 0 else None,
        key=f"{stem}key_proj" if "c2p" in terms else None,
        query=f"{stem}query_proj" if "p2c" in terms else None,
    )


def _parts(text: str) -> set[str]:
    return {part.strip() for part in text.lower().split("|")}
