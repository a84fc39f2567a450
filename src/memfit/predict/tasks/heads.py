"""Which head a model has: by the class that it was saved from, or else by its tensors' names."""

import re
from dataclasses import dataclass

from memfit.errors import InputError, spelled
from memfit.models.families.spec import DenseSpec, EncoderSpec, NormSpec
from memfit.models.model import Model
from memfit.models.vectors import VectorsSpec

# How the names of transformers' classes end.
CLASS_ENDINGS = {
    "classify": "ForSequenceClassification",
    "ner": "ForTokenClassification",
    "qa": "ForQuestionAnswering",
    "fill-mask": "ForMaskedLM",
}
_TRAINED = ("classify", "ner", "qa")
_STOCK_ENDING = re.compile(
    rf"(Encoder|LMHead)?Model|{'|'.join(CLASS_ENDINGS.values())}"
    "|For(CausalLM|ConditionalGeneration|PreTraining|QuestionAnsweringSimple)"
)
# Other classes whose checkpoints hold a masked-LM head.
_WITH_MASKED_LM = ("BertForPreTraining", "AlbertForPreTraining", "BartModel", "BartForConditionalGeneration")
# What pretraining and losses leave in a checkpoint. No trained head is told by these.
_LEFTOVERS = re.compile(
    r"(pooler\.dense|cls\.(predictions|seq_relationship)|lm_head|vocab_\w+|head\.(dense|norm)|decoder"
    r"|(\w+_)?predictions|sop_classifier|generator_\w+)\.|final_logits_bias|loss|criterion|class_weight"
)


@dataclass(frozen=True)
class _Stored:
    beyond_body: set[str]
    fitting: dict[str, set[str]]  # the heads that are all there and leave nothing over, with their tensors


def named_head(model: Model) -> str | None:
    return next((head for head, ending in CLASS_ENDINGS.items() if model.has_head(ending)), None)


def has_head(model: Model, head: str) -> bool:
    """Whether the model can run this one of `CLASS_ENDINGS`, if it is asked to."""
    named, is_stock = named_head(model), _is_stock(model)
    if head == "fill-mask":  # loading checks its tensors
        return named == head or not is_stock or any(map(model.has_head, _WITH_MASKED_LM))
    if is_stock and named in _TRAINED:
        return named == head
    return head in _stored(model).fitting


def own_head(model: Model) -> str | None:
    """The head that the model runs unasked; None if it has none. One that is in doubt is refused."""
    named = named_head(model)
    if _is_stock(model) or len(model.modules) > 1:
        return named
    stored = _stored(model)
    if not stored.beyond_body or named in stored.fitting:
        return named
    fitting, labels = stored.fitting, model.labels()
    if fitting and named not in _TRAINED:
        if list(fitting) == ["qa"]:
            return "qa"
        if "ner" in fitting and any(label == "O" or label[:2] in ("B-", "I-") for label in labels):
            return "ner"
        # In some families a tagger and a classifier have the same tensors, and only the labels differ.
        is_unnamed = len(labels) > 1 and labels[0] == "LABEL_0"
        if "classify" in fitting and not (is_unnamed and fitting.get("ner") == fitting["classify"]):
            return "classify"
    saved_from = ", ".join(map(str, model.config.optional("architectures", list) or ())) or "no class"
    tensors = sorted(stored.beyond_body)
    fix = "memfit does not compute such a head, and never runs a model's own code"
    if fitting:
        choices = " or ".join(
            f"{spelled('task')} {head} if it works as ...{CLASS_ENDINGS[head]} does" for head in fitting
        )
        fix = f"they do not say how the head is applied, so give {choices}"
    raise InputError(
        f"{model.config.path} names {saved_from} in architectures, and the weights have "
        f"{', '.join(tensors[:6])}{' and more' * (len(tensors) > 6)}: {fix}. "
        f"`memfit predict --task embed` gives the encoder's vectors, without the head"
    )


def _is_stock(model: Model) -> bool:
    """Whether `architectures` has only classes of transformers, such as Bert + ForMaskedLM for a bert."""
    family = re.sub(r"[\W_]", "", model.config.get("model_type", "")).lower()
    names = [str(name).replace("_", "") for name in model.config.optional("architectures", list) or ()]
    return bool(names) and all(
        name.lower().startswith(family) and _STOCK_ENDING.fullmatch(name, len(family)) for name in names
    )


def _stored(model: Model) -> _Stored:
    spec = model.spec
    if isinstance(spec, VectorsSpec):
        return _Stored(set(), {})
    prefixes, modules, heads = _in_encoder(spec) if isinstance(spec, EncoderSpec) else _in_transformers(model)
    names, beyond_body = set(), set()
    for name in model.tensor_names():
        prefix = next((prefix for prefix in prefixes if name.startswith(prefix)), "")
        names.add(name.removeprefix(prefix))
        if not prefix and name.partition(".")[0] not in modules and not _LEFTOVERS.match(name):
            beyond_body.add(name)
    return _Stored(beyond_body, {head: own for head, own in heads.items() if beyond_body <= own <= names})


# The prefixes of the body's tensors, its modules where it has no prefix, and each head's tensors.
_Layout = tuple[list[str], set[str], dict[str, set[str]]]


def _in_encoder(spec: EncoderSpec) -> _Layout:
    def parts(layer: DenseSpec) -> list[DenseSpec | NormSpec]:
        return [layer, layer.norm] if layer.norm else [layer]

    projection = spec.projection.name if spec.projection else None
    modules = {
        module.partition(".")[0]
        for names in filter(None, (spec.names, spec.other_names))
        for module in filter(None, (names.stem, names.words, names.first_norm, names.last_norm, projection))
    }
    heads = {
        head: {
            f"{part.name}.{kind}"
            for layer in spec.head_layers(head, 1)
            for part in parts(layer)
            for kind in ("weight", "bias")[: 1 + part.bias]
        }
        for head in (_TRAINED if spec.pooler else ("ner",))  # a decoder's other heads are transformers'
    }
    return list(filter(None, (spec.prefix, spec.other_prefix))), modules, heads


def _in_transformers(model: Model) -> _Layout:
    from memfit.runtime.torch.runner import quiet_transformers
    from memfit.runtime.torch.tracing import configs

    with quiet_transformers():
        config = configs.read_config(model.config)
        body = configs.build_empty(config, "embed", "float32")
        prefix = f"{body.base_model_prefix}."
        heads = {
            head: {
                name.removeprefix(prefix)
                for name in configs.build_empty(config, head, "float32").state_dict()
                if not name.startswith(prefix) or name.startswith(f"{prefix}pooler.")
            }
            for head in configs.tasks_of(config)
            if head in _TRAINED
        }
    return [prefix], {name.partition(".")[0] for name in body.state_dict()}, heads
