"""One adapter for each family of models. Every quirk of a config or a tensor's name lives in one."""

from memfit.errors import InputError
from memfit.models.architectures import bert, distilbert, mpnet, roberta
from memfit.models.architectures.spec import EncoderSpec
from memfit.models.settings import Settings

_ADAPTERS = {
    "bert": bert.describe,
    "distilbert": distilbert.describe,
    "mpnet": mpnet.describe,
    "roberta": roberta.describe,
    "xlm-roberta": roberta.describe_multilingual,
}


def describe_encoder(config: Settings) -> EncoderSpec:
    model_type = config.optional("model_type", str)
    if model_type not in _ADAPTERS:
        raise InputError(
            f"{config.path}: model_type {model_type!r} is not supported; "
            f"use a model of one of these types: {', '.join(_ADAPTERS)}"
        )
    if any(name.startswith("AutoModel") for name in config.optional("auto_map", dict) or ()):
        # Its own code may compute anything, whatever family the config names.
        raise InputError(f"{config.path}: the model needs its own code (auto_map), which memfit never runs")
    spec = _ADAPTERS[model_type](config)
    if spec.hidden % spec.heads or not 0 < spec.max_tokens <= spec.positions:
        raise InputError(f"{config.path}: the sizes in it do not describe a model; fetch it again")
    return spec
