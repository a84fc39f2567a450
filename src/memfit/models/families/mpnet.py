"""MPNet: RoBERTa with no token types, and a bias on attention by distance."""

from dataclasses import replace

from memfit.models.families import roberta
from memfit.models.families.spec import EncoderSpec
from memfit.models.settings import Settings


def describe(config: Settings) -> EncoderSpec:
    spec = roberta.describe(config)
    return replace(
        spec,
        prefix="mpnet.",
        tokenizer_class="MPNetTokenizer",
        token_types=0,
        padding_id=1,  # transformers' MPNet ignores the config's pad_token_id
        distance_buckets=config.count("relative_attention_num_buckets", 32),
        names=replace(
            spec.names,
            query="attention.attn.q",
            key="attention.attn.k",
            value="attention.attn.v",
            mix="attention.attn.o",
            attention_norm="attention.LayerNorm",
        ),
    )
