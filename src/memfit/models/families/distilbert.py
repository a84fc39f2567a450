"""DistilBERT: BERT under other names, with no token types."""

from memfit.models.families.spec import DenseSpec, EncoderSpec, Names, read_activation, split_evenly
from memfit.models.settings import Settings

_NAMES = Names(
    stem="transformer.layer.{}.",
    query="attention.q_lin",
    key="attention.k_lin",
    value="attention.v_lin",
    mix="attention.out_lin",
    attention_norm="sa_layer_norm",
    gate=None,
    expand="ffn.lin1",
    shrink="ffn.lin2",
    feed_norm="output_layer_norm",
)


def describe(config: Settings) -> EncoderSpec:
    def count(common: str, own: str, default: int) -> int:
        """transformers takes BERT's names for these sizes too, and prefers them."""
        return config.count(common, config.count(own, default))

    hidden, heads = count("hidden_size", "dim", 768), count("num_attention_heads", "n_heads", 12)
    return EncoderSpec(
        prefix="distilbert.",
        tokenizer_class="DistilBertTokenizer",
        layers=count("num_hidden_layers", "n_layers", 6),
        hidden=hidden,
        heads=heads,
        key_heads=heads,
        head_width=split_evenly(config, hidden, heads),
        inner=config.count("hidden_dim", 3072),
        vocabulary=config.count("vocab_size"),
        positions=config.count("max_position_embeddings", 512),
        token_types=0,
        activation=read_activation(config, "activation"),
        norm_epsilon=1e-12,
        names=_NAMES,
        pooler=DenseSpec("pre_classifier", hidden, hidden, "relu"),
        classifier="classifier",
    )
