"""The best labels for each text, from a folder that `train --task classify --method frozen` wrote."""

from collections.abc import Iterable, Mapping
from typing import Any

from memfit.models.classifier import read_classifier
from memfit.models.model import Model
from memfit.models.weights import Floats, Weights
from memfit.predict.options import TaskOptions
from memfit.predict.tasks.classify import MULTI_LABEL, Classify
from memfit.predict.tasks.embed import Embed
from memfit.predict.tasks.task import Reading, Task
from memfit.runtime.tiles import Tile


class VectorClassify(Classify):
    """The folder is an embedder whose vectors are the logits."""

    head = None
    flags = ("text_column",)

    def __init__(self, model: Model, options: TaskOptions) -> None:
        spec = read_classifier(model)
        assert spec
        self._embed = embed = Embed(model, TaskOptions(max_length=options.max_length))
        Task.__init__(self, model, options)
        self._labels, self._problem = spec.labels, MULTI_LABEL if spec.multi_label else None
        self.wanted, self.weight_files = ((self._wanted("text"),),), embed.weight_files
        self.dense_specs, self.tokenizer_files = embed.dense_specs, embed.tokenizer_files
        # What the backends ask of an embedder.
        self.first_token_only, self.last_token_only = embed.first_token_only, embed.last_token_only
        self.pools, self.pooling, self.takes_pooler = embed.pools, embed.pooling, embed.takes_pooler
        self._take_options()

    def _default_length(self) -> int:
        return self._embed.max_length

    def reducing_bytes(self, tile_tokens: int) -> int:
        return self._embed.reducing_bytes(tile_tokens)

    def load_tokenizer(self) -> None:
        self._embed.load_tokenizer()
        self.tokenizer = self._embed.tokenizer

    def load_head(self, weights: Weights) -> None:
        self._embed.load_head(weights)

    def begin(self, fields: Mapping[str, Any], max_items: int) -> Reading:
        self._embed.max_length = self.max_length
        return self._embed.begin(fields, max_items)

    def _tile_logits(self, tile: Tile, states: Floats) -> Iterable[Floats]:
        return self._embed.reduce(tile, states)
