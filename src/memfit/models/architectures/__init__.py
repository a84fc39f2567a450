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


def describe_encoder(config: Settings) -> EncoderSpec | None:
    """None for a family that has no adapter."""
    model_type = config.get("model_type", "")
    if model_type not in _ADAPTERS:
        return None
    spec = _ADAPTERS[model_type](config)
    if spec.hidden % spec.heads or not 0 < spec.max_tokens <= spec.positions:
        raise InputError(f"{config.path}: the sizes in it do not describe a model; fetch it again")
    return spec
