"""Each family's masked-LM head: a dense layer, a norm, and then a score for every token of the vocabulary."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from memfit.errors import InputError
from memfit.models.architectures.spec import DenseSpec, read_activation
from memfit.models.settings import Settings


@dataclass(frozen=True)
class MaskedLmSpec:
    dense: DenseSpec
    norm: str
    norm_epsilon: float
    # For each of these two, the names that its tensor may be stored under, the preferred one first.
    vectors: tuple[str, ...]
    bias: tuple[str, ...]  # none where there is no bias
    norm_bias: bool = True


def describe_masked_lm(config: Settings, hidden: int) -> MaskedLmSpec:
    model_type = config.get("model_type", "")
    if model_type not in _HEADS:
        raise InputError(
            f"{config.path}: a {model_type} model has no masked-LM head, so it cannot fill masks"
        )
    return _HEADS[model_type](config, hidden)


def _vectors(config: Settings, decoder: str, table: str = "word_embeddings") -> tuple[str, ...]:
    """A tied decoder is the table of embeddings, and a checkpoint may hold either one of the two."""
    own = f"{decoder}.weight"
    return (own, f"embeddings.{table}.weight") if config.get("tie_word_embeddings", True) else (own,)


def _bert(config: Settings, hidden: int) -> MaskedLmSpec:
    stem = "cls.predictions"
    return MaskedLmSpec(
        dense=DenseSpec(f"{stem}.transform.dense", hidden, hidden, read_activation(config, "hidden_act")),
        norm=f"{stem}.transform.LayerNorm",
        norm_epsilon=config.get("layer_norm_eps", 1e-12),
        vectors=_vectors(config, f"{stem}.decoder"),
        bias=(f"{stem}.decoder.bias", f"{stem}.bias"),
    )


def _distilbert(config: Settings, hidden: int) -> MaskedLmSpec:
    return MaskedLmSpec(
        dense=DenseSpec("vocab_transform", hidden, hidden, read_activation(config, "activation")),
        norm="vocab_layer_norm",
        norm_epsilon=1e-12,
        vectors=_vectors(config, "vocab_projector"),
        bias=("vocab_projector.bias",),
    )


def _roberta(config: Settings, hidden: int) -> MaskedLmSpec:
    return MaskedLmSpec(
        dense=DenseSpec("lm_head.dense", hidden, hidden, "gelu"),
        norm="lm_head.layer_norm",
        norm_epsilon=config.get("layer_norm_eps", 1e-12),
        vectors=_vectors(config, "lm_head.decoder"),
        bias=("lm_head.decoder.bias", "lm_head.bias"),
    )


def _modernbert(config: Settings, hidden: int) -> MaskedLmSpec:
    activation = read_activation(config, "classifier_activation")
    return MaskedLmSpec(
        dense=DenseSpec("head.dense", hidden, hidden, activation, config.get("classifier_bias", False)),
        norm="head.norm",
        norm_epsilon=config.get("norm_eps", 1e-5),
        vectors=_vectors(config, "decoder", "tok_embeddings"),
        bias=("decoder.bias",) if config.get("decoder_bias", True) else (),
        norm_bias=config.get("norm_bias", False),
    )


def _nomic_bert(config: Settings, hidden: int) -> MaskedLmSpec:
    spec = _bert(config, hidden)
    activation = read_activation(config, "hidden_act") if "hidden_act" in config.values else "silu"
    dense = replace(spec.dense, activation=activation)
    return replace(spec, dense=dense, norm="cls.predictions.transform.layer_norm")


_HEADS: dict[str, Callable[[Settings, int], MaskedLmSpec]] = {
    "bert": _bert,
    "distilbert": _distilbert,
    **dict.fromkeys(("mpnet", "roberta", "xlm-roberta"), _roberta),
    "modernbert": _modernbert,
    "nomic_bert": _nomic_bert,
}
