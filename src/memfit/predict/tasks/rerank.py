"""How well each text answers its query, by a cross-encoder."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from memfit.errors import InputError, spelled
from memfit.models.model import Model
from memfit.models.sentence_modules import own_settings
from memfit.models.weights import Floats
from memfit.predict.options import TaskOptions
from memfit.predict.tasks.classify import Classify
from memfit.predict.tasks.task import sigmoid
from memfit.runtime.tiles import Tile
from memfit.tables.rows import ResultColumn

_ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "Identity": lambda logits: logits,
    "Sigmoid": sigmoid,
    "Tanh": np.tanh,
}


class Rerank(Classify):
    """The score that `classify` gives a pair's last label: the only one, or "relevant" of two."""

    name = "rerank"
    parameters = ("raw_scores",)
    needs_pairs = True

    def __init__(self, model: Model, options: TaskOptions) -> None:
        super().__init__(model, options)
        if len(self._labels) > (1 if self._is_regression else 2):
            raise InputError(
                f"{model.name} has {len(self._labels)} labels, and a reranker gives one score: "
                f"use {spelled('task')} classify, with {spelled('query_column')} for pairs"
            )
        if self._is_regression:
            model.rules.add("regression is raw")
        self.column = ResultColumn("score", "number")

    @property
    def _is_regression(self) -> bool:
        return self._problem == "regression"

    def _take_options(self) -> None:
        super()._take_options()
        if self.options.top_k is None:
            self.sequence_bytes = 32

    def saved_activation(self) -> Callable[[Floats], Floats]:
        """What a CrossEncoder applies to the logit. It cannot rank by two labels, which get the sigmoid."""
        model, name = self.model, "Identity" if self.options.raw_scores else "Sigmoid"
        if len(self._labels) == 1 and not self.options.raw_scores:
            saved = (
                own_settings(model.folder).get("activation_fn", "") if model.modules else "",
                model.config.section("sentence_transformers").get("activation_fn", ""),
                model.config.get("sbert_ce_default_activation_function", ""),
            )
            name = next((path.rpartition(".")[2] for path in saved if path.startswith("torch.")), name)
        if name not in _ACTIVATIONS:
            raise InputError(f"{model.name} names the activation {name}: pass it to rank as activation_fn")
        return _ACTIVATIONS[name]

    def reduce(self, tile: Tile, states: Floats) -> Sequence[Any]:
        if self.options.top_k is not None:  # a server's client asks for every label's score
            return super().reduce(tile, states)
        every = self._logits(states)
        logits = every[:, -1]
        if len(self._labels) == 2 and self._problem != "multi_label_classification":
            logits = logits - every[:, 0]  # the sigmoid of this is label 1's share of the softmax
        scores: list[float] = (logits if self.raw or self._is_regression else sigmoid(logits)).tolist()
        return scores


def is_cross_encoder(model: Model) -> bool:
    """Whether sentence-transformers' CrossEncoder saved it. Each of its versions leaves one of these."""
    config = model.config
    return (
        "sbert_ce_default_activation_function" in config.values
        or "activation_fn" in config.section("sentence_transformers").values
        or bool(model.modules and own_settings(model.folder).values.get("model_type") == "CrossEncoder")
    )
