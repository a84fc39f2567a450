"""CamemBERT: RoBERTa with a SentencePiece vocabulary."""

from dataclasses import replace

from memfit.models.families import bert, roberta
from memfit.models.families.spec import EncoderSpec
from memfit.models.settings import Settings


def describe(config: Settings) -> EncoderSpec | None:
    if not bert.is_plain_encoder(config):
        return None
    return replace(roberta.describe(config), tokenizer_class="CamembertTokenizer")
