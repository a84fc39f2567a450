"""The config of the model that an adapter and its base make. PEFT saves none, so it is worked out."""

import re
from copy import copy
from typing import Any

from memfit.errors import InputError
from memfit.models.adapter import MERGE_FIRST, SavedAdapter, Shapes, factor_of, module_name
from memfit.models.settings import Settings

AMENDED_KEYS = ("architectures", "id2label", "problem_type", "vocab_size")

_WORDS = r"word_embeddings|tok_embeddings|embed_tokens|wte|shared"
_WORD_TABLE = re.compile(rf"(.+\.)?({_WORDS})\.weight")
_MAY_BE_TIED = re.compile(rf"(.+\.)?({_WORDS}|(generator_)?lm_head|decoder|vocab_projector)\.weight")
# The last layer of a classifier or a tagger, which has a row for each label.
_SCORES = re.compile(r"(score|classifier|(classifier|classification_head)\.out_proj)\.weight")
_LABELLED = ("ForSequenceClassification", "ForTokenClassification")
_SCORES_WORDS = ("LM", "LMHeadModel", "ForPreTraining", "ForConditionalGeneration")
# A class with a head keeps its body under its family's name, or else under one of these.
_BODIES = ("model", "roberta", "deberta")


def refuse_untying(adapter: SavedAdapter, tensors: Shapes) -> None:
    """PEFT changes one of two tied tensors and leaves the other, which no merged model can do."""
    if tied := _changed_tie(tensors):
        raise InputError(
            f"the adapter of {adapter.settings.path} changes {tied}, which the model ties to another "
            f"tensor, and memfit does not merge such a change: {MERGE_FIRST}"
        )


def _changed_tie(tensors: Shapes) -> str | None:
    changed = (f"{module}.weight" if (module := factor_of(name)) else module_name(name) for name in tensors)
    return next(filter(_MAY_BE_TIED.fullmatch, changed), None)


def adapted_config(config: Settings, adapter: SavedAdapter, tensors: Shapes, *, is_own: bool) -> Settings:
    """`config` is the base's, unless it `is_own`: saved with an adapter whose base is elsewhere."""
    values: dict[str, Any] = dict(config.values)
    saved_from = str(next(iter(config.optional("architectures", list) or ()), ""))
    family = re.sub(r"[\W_]", "", config.get("model_type", "")).title()
    if saved_from.lower().startswith(family.lower()):
        family = saved_from[: len(family)]
    whole = {module_name(name): one.shape for name, one in tensors.items() if not factor_of(name)}
    named = family + adapter.class_ending if adapter.class_ending else adapter.class_name
    # sentence-transformers advises FEATURE_EXTRACTION, and its cross-encoders keep their heads all the same.
    roots = {module_name(name).partition(".")[0] for name in tensors}
    if adapter.class_ending == "Model" and roots & {config.get("model_type", ""), *_BODIES}:
        named = ""
    if named.endswith("ForCausalLM") and saved_from.endswith("LMHeadModel"):
        named = saved_from
    rows = next((shape[0] for name, shape in whole.items() if shape and _SCORES.fullmatch(name)), None)

    if _changed_tie(tensors):
        is_tied = config.get("tie_word_embeddings", True)
        scores_words = is_tied and (named or saved_from).endswith(_SCORES_WORDS)
        if (scores_words and named) or config.get("is_encoder_decoder", False):
            refuse_untying(adapter, tensors)
        if scores_words:
            named = f"{family}Model"
    if named:
        values["architectures"] = [named]
    elif rows and not saved_from.endswith(_LABELLED):
        values.pop("architectures", None)  # nothing names the head, so its tensors must tell what it is

    count = len(config.optional("id2label", dict) or ()) or config.get("num_labels", 2)
    if rows and is_own and "id2label" in values and rows != count:
        raise InputError(
            f"{config.path} has {count} labels, and the adapter's head has {rows}: correct id2label"
        )
    if rows and rows != count:  # the base's labels, which are those of another head
        for key in ("label2id", "num_labels", "_num_labels", *["problem_type"] * (not is_own)):
            values.pop(key, None)
        values["id2label"] = {str(number): f"LABEL_{number}" for number in range(min(rows, 1 << 20))}
    for name, shape in whole.items():
        if shape and _WORD_TABLE.fullmatch(name):  # tokens may have been added
            values["vocab_size"] = shape[0]
    adapted = copy(config)
    adapted.values = values
    return adapted
