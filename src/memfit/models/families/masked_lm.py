"""Each family's masked-LM head: a dense layer, a norm, and then a score for every token of the vocabulary."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from memfit.errors import InputError
from memfit.models.families.spec import DenseSpec, NormSpec, read_activation
from memfit.models.settings import Settings


@dataclass(frozen=True)
class MaskedLmSpec:
    dense: DenseSpec
    # For each of these two, the names that its tensor may be stored under, the preferred one first.
    vectors: tuple[str, ...]
    bias: tuple[str, ...]  # none where there is no bias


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


def _bert(config: Settings, hidden: int, norm_name: str = "LayerNorm", usual: str = "gelu") -> MaskedLmSpec:
    stem, activation = "cls.predictions", read_activation(config, "hidden_act", usual)
    norm = NormSpec(f"{stem}.transform.{norm_name}", config.get("layer_norm_eps", 1e-12))
    return MaskedLmSpec(
        dense=DenseSpec(f"{stem}.transform.dense", hidden, hidden, activation, norm=norm),
        vectors=_vectors(config, f"{stem}.decoder"),
        bias=(f"{stem}.decoder.bias", f"{stem}.bias"),
    )


def _deberta(config: Settings, hidden: int) -> MaskedLmSpec:
    activation, epsilon = read_activation(config, "hidden_act"), config.get("layer_norm_eps", 1e-7)
    if config.get("legacy", True):
        stem, width = "cls.predictions", config.count("embedding_size", hidden)
        norm = NormSpec(f"{stem}.transform.LayerNorm", epsilon)
        dense = DenseSpec(f"{stem}.transform.dense", hidden, width, activation, norm=norm)
        return MaskedLmSpec(
            dense, _vectors(config, f"{stem}.decoder"), (f"{stem}.decoder.bias", f"{stem}.bias")
        )
    stem = "lm_predictions.lm_head"
    dense = DenseSpec(
        f"{stem}.dense", hidden, hidden, activation, norm=NormSpec(f"{stem}.LayerNorm", epsilon)
    )
    return MaskedLmSpec(dense, ("embeddings.word_embeddings.weight",), (f"{stem}.bias",))


def _electra(config: Settings, hidden: int) -> MaskedLmSpec:
    """Only a generator has one."""
    stem, width = "generator_predictions", config.count("embedding_size", 128)
    norm = NormSpec(f"{stem}.LayerNorm", config.get("layer_norm_eps", 1e-12))
    return MaskedLmSpec(
        dense=DenseSpec(f"{stem}.dense", hidden, width, "gelu", norm=norm),
        vectors=_vectors(config, "generator_lm_head"),
        bias=("generator_lm_head.bias",),
    )


def _distilbert(config: Settings, hidden: int) -> MaskedLmSpec:
    activation, norm = read_activation(config, "activation"), NormSpec("vocab_layer_norm", 1e-12)
    return MaskedLmSpec(
        dense=DenseSpec("vocab_transform", hidden, hidden, activation, norm=norm),
        vectors=_vectors(config, "vocab_projector"),
        bias=("vocab_projector.bias",),
    )


def _roberta(config: Settings, hidden: int) -> MaskedLmSpec:
    norm = NormSpec("lm_head.layer_norm", config.get("layer_norm_eps", 1e-12))
    return MaskedLmSpec(
        dense=DenseSpec("lm_head.dense", hidden, hidden, "gelu", norm=norm),
        vectors=_vectors(config, "lm_head.decoder"),
        bias=("lm_head.decoder.bias", "lm_head.bias"),
    )


def _modernbert(config: Settings, hidden: int) -> MaskedLmSpec:
    activation = read_activation(config, "classifier_activation")
    norm = NormSpec("head.norm", config.get("norm_eps", 1e-5), config.get("norm_bias", False))
    return MaskedLmSpec(
        dense=DenseSpec("head.dense", hidden, hidden, activation, config.get("classifier_bias", False), norm),
        vectors=_vectors(config, "decoder", "tok_embeddings"),
        bias=("decoder.bias",) if config.get("decoder_bias", True) else (),
    )


_HEADS: dict[str, Callable[[Settings, int], MaskedLmSpec]] = {
    "bert": _bert,
    "deberta-v2": _deberta,
    "distilbert": _distilbert,
    "electra": _electra,
    **dict.fromkeys(("camembert", "mpnet", "roberta", "xlm-roberta"), _roberta),
    "modernbert": _modernbert,
    "nomic_bert": partial(_bert, norm_name="layer_norm", usual="silu"),
}
