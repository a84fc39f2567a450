"""ELECTRA: BERT with another classifier, and embeddings that may be narrower or wider than its states."""

from dataclasses import replace

from memfit.models.families import bert
from memfit.models.families.spec import DenseSpec, EncoderSpec
from memfit.models.settings import Settings


def describe(config: Settings) -> EncoderSpec | None:
    if not bert.is_plain_encoder(config):
        return None
    spec, embedding = bert.describe(config, usual_sizes=(256, 4, 1024)), config.count("embedding_size", 128)
    return replace(
        spec,
        prefix="electra.",
        projection=DenseSpec("embeddings_project", embedding, spec.hidden)
        if embedding != spec.hidden
        else None,
        projects_after_norm=True,
        pooler=DenseSpec("classifier.dense", spec.hidden, spec.hidden, "gelu"),
        classifier="classifier.out_proj",
        text_pooler=None,
    )
