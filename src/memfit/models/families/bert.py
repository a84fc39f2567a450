"""BERT, and what is stored as BERT: MiniLM, E5, BGE and others."""

from memfit.models.families.spec import DenseSpec, EncoderSpec, Names, read_activation, split_evenly
from memfit.models.settings import Settings

_NAMES = Names(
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


def describe(config: Settings) -> EncoderSpec:
    hidden, heads = config.count("hidden_size", 768), config.count("num_attention_heads", 12)
    return EncoderSpec(
        prefix="bert.",
        tokenizer_class="BertTokenizer",
        layers=config.count("num_hidden_layers", 12),
        hidden=hidden,
        heads=heads,
        key_heads=heads,
        head_width=split_evenly(config, hidden, heads),
        inner=config.count("intermediate_size", 3072),
        vocabulary=config.count("vocab_size"),
        positions=config.count("max_position_embeddings", 512),
        token_types=config.count("type_vocab_size", 2),
        activation=read_activation(config, "hidden_act"),
        norm_epsilon=config.get("layer_norm_eps", 1e-12),
        names=_NAMES,
        pooler=DenseSpec("pooler.dense", hidden, hidden, "tanh"),
        classifier="classifier",
        text_pooler=DenseSpec("pooler.dense", hidden, hidden, "tanh"),
    )
