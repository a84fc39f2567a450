"""RoBERTa and XLM-R: BERT with other positions and another classifier."""

from dataclasses import replace

from memfit.models.families import bert
from memfit.models.families.spec import DenseSpec, EncoderSpec
from memfit.models.settings import Settings


def describe(config: Settings) -> EncoderSpec:
    spec = bert.describe(config)
    return replace(
        spec,
        prefix="roberta.",
        tokenizer_class="RobertaTokenizer",
        padding_id=config.get("pad_token_id", 1),
        pooler=DenseSpec("classifier.dense", spec.hidden, spec.hidden, "tanh"),
        classifier="classifier.out_proj",
    )


def describe_multilingual(config: Settings) -> EncoderSpec:
    return replace(describe(config), tokenizer_class="XLMRobertaTokenizer")
