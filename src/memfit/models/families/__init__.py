"""One adapter for each family of models. Every quirk of a config or a tensor's name lives in one."""

from collections.abc import Callable

from memfit.models.families import (
    bert,
    camembert,
    deberta,
    distilbert,
    electra,
    modernbert,
    mpnet,
    nomic_bert,
    qwen3,
    roberta,
)
from memfit.models.families.spec import EncoderSpec, bad_sizes
from memfit.models.settings import Settings

# An adapter gives None for a variant of its family that it leaves to transformers.
_ADAPTERS: dict[str, Callable[[Settings], EncoderSpec | None]] = {
    "bert": bert.describe,
    "camembert": camembert.describe,
    "deberta-v2": deberta.describe,
    "distilbert": distilbert.describe,
    "electra": electra.describe,
    "modernbert": modernbert.describe,
    "mpnet": mpnet.describe,
    "nomic_bert": nomic_bert.describe,
    "qwen3": qwen3.describe,
    "roberta": roberta.describe,
    "xlm-roberta": roberta.describe_multilingual,
}
_MOST_LAYERS = 4096  # no header that we read could list the tensors of more


def describe_encoder(config: Settings) -> EncoderSpec | None:
    """None for a model that no adapter describes."""
    adapter = _ADAPTERS.get(config.get("model_type", ""))
    if adapter and config.count("num_hidden_layers", 1) > _MOST_LAYERS:
        raise bad_sizes(config)
    spec = adapter(config) if adapter else None
    if spec and (
        spec.heads % spec.key_heads
        or not 0 < spec.max_tokens <= spec.positions
        or (spec.attention[0].rotary and (spec.head_width % 2 or spec.head_width < 4))
    ):
        raise bad_sizes(config)
    return spec
