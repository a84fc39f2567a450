"""BERT, and what is stored as BERT: MiniLM, E5, BGE and others."""

from memfit.models.families.spec import (
    DenseSpec,
    EncoderSpec,
    Names,
    knows_activations,
    read_activation,
    split_evenly,
)
from memfit.models.settings import Settings

NAMES = Names(
    stem="encoder.layer.{}.",
    query="attention.self.query",
    key="attention.self.key",
    value="attention.self.value",
    mix="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    gate=None,
    expand="intermediate.dense",
    shrink="output.dense",
    feed_norm="output.LayerNorm",
)


def is_plain_encoder(config: Settings) -> bool:
    """Whether BERT's arithmetic is all that the config asks for."""
    is_decoder = config.get("is_decoder", False) or config.get("is_causal", False)
    return not is_decoder and knows_activations(config, "hidden_act")


def describe(config: Settings, usual_sizes: tuple[int, int, int] = (768, 12, 3072)) -> EncoderSpec:
    keys = "hidden_size", "num_attention_heads", "intermediate_size"
    hidden, heads, inner = map(config.count, keys, usual_sizes)
    return EncoderSpec(
        prefix="bert.",
        tokenizer_class="BertTokenizer",
        layers=config.count("num_hidden_layers", 12),
        hidden=hidden,
        heads=heads,
        key_heads=heads,
        head_width=split_evenly(config, hidden, heads),
        inner=inner,
        vocabulary=config.count("vocab_size"),
        positions=config.count("max_position_embeddings", 512),
        token_types=config.count("type_vocab_size", 2),
        activation=read_activation(config, "hidden_act"),
        norm_epsilon=config.get("layer_norm_eps", 1e-12),
        names=NAMES,
        pooler=DenseSpec("pooler.dense", hidden, hidden, "tanh"),
        classifier="classifier",
        text_pooler=DenseSpec("pooler.dense", hidden, hidden, "tanh"),
    )
