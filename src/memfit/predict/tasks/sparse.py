"""A SPLADE vector for each text: a weight for each token of the vocabulary that the text calls to mind."""

from collections.abc import Mapping, Sequence
from typing import Any

from memfit.errors import InputError, spelled
from memfit.memory.sizes import KIB
from memfit.models.families.masked_lm import describe_masked_lm
from memfit.models.families.spec import EncoderSpec
from memfit.models.model import Model
from memfit.models.sentence_modules import transformer_settings
from memfit.models.sparse_modules import read_splade
from memfit.models.weights import Floats, Weights
from memfit.predict.options import TaskOptions
from memfit.predict.tasks import vocabulary_head
from memfit.predict.tasks.prompted import PromptedTask
from memfit.predict.tasks.splade_head import SpladeHead, pooling_bytes
from memfit.predict.tasks.static_weights import StaticWeights
from memfit.predict.tasks.task import Reading
from memfit.predict.traits import ResultTraits
from memfit.runtime.tiles import Tile
from memfit.tables.rows import ResultColumn
from memfit.tokenize.tokenizer_cost import TokenizerCost

_ENTRY_BYTES, _VECTOR_BYTES = 8, 512
_WRITING_ENTRY_BYTES = 64  # one result on its way out: as JSON, with its copies
# A vector may have an entry for every token of the vocabulary, so a wave ends when it has as many texts as it
# has room for such vectors. That is one for every so many of its tokens, or fewer if the vocabulary is large.
_TOKENS_A_VECTOR, _MOST_BYTES_A_TOKEN = 32, 8 * KIB
_USUAL_ENTRIES = 400  # on the high side for a trained model; only estimates of the output's size use it


class Sparse(PromptedTask):
    name = "sparse"
    head = "fill-mask"
    parameters = ("prompt", "prompt_name", "top_k")
    usual_similarity = "dot"

    def __init__(self, model: Model, options: TaskOptions) -> None:
        if not isinstance(model.spec, EncoderSpec):
            raise InputError(
                f"{spelled('task')} sparse is for the families that memfit's own encoder runs, on the CPU, "
                f"and {model.name} would run in transformers, which would keep every token's scores for the "
                "whole vocabulary in memory"
            )
        model.folder.require_known("modules.json")
        self._recipe = read_splade(model.folder, model.modules)
        super().__init__(model, options, transformer_settings(model.folder, model.modules, masked_lm=True))
        self._spec, self.width = describe_masked_lm(model.config, model.spec.hidden), model.spec.vocabulary
        self._static = {name: StaticWeights(model, place) for name, place in self._recipe.routes if place}
        self.weight_files += [name for static in self._static.values() for name in static.weight_files]
        self._take_options()
        self.vector_bytes = min(self.sequence_bytes // _TOKENS_A_VECTOR, _MOST_BYTES_A_TOKEN)
        self.resident_head_bytes = vocabulary_head.resident_bytes(self._spec, self.width)

    def _take_options(self) -> None:
        super()._take_options()
        saved = self.own_settings.count("max_active_dims", self.width)
        self.top_k = min(self._count(saved, "entry"), self.width)
        self.sequence_bytes = _VECTOR_BYTES + _ENTRY_BYTES * self.top_k
        fields = (("indices", list[int]), ("values", list[float]))
        self.column = ResultColumn("sparse_embedding", "record", 2 * min(self.top_k, _USUAL_ENTRIES), fields)

    def saved_prompts(self) -> dict[str, str]:
        """A route is chosen by the name of its prompt, so each has one."""
        return {name: "" for name, _ in self._recipe.routes} | super().saved_prompts()

    def result_traits(self) -> ResultTraits:
        return ResultTraits(width=self.width, records=self.top_k, most_records=self.width, pooling="splade")

    def tokenizer_cost(self) -> TokenizerCost:
        own, others = super().tokenizer_cost(), [one.tokenizer_files.cost() for one in self._static.values()]
        return TokenizerCost(
            own.held_bytes + sum(cost.held_bytes + cost.piece_bytes for cost in others),
            max(cost.loading_bytes for cost in (own, *others)),
        )

    @property
    def head_bytes(self) -> int:
        return vocabulary_head.held_bytes(self._spec, self.width) + 4 * self.width * len(self._static)

    def head_flops(self, length: int) -> int:
        dense = self._spec.dense
        return 2 * length * dense.outputs * (dense.inputs + self.width)

    def reducing_bytes(self, tile_tokens: int) -> int:
        """With the room for writing, which is also needed only while rows run."""
        hidden = max(self._spec.dense.inputs, self._spec.dense.outputs)
        return pooling_bytes(hidden, self.width) + _WRITING_ENTRY_BYTES * self.width

    def load_tokenizer(self) -> None:
        super().load_tokenizer()
        for static in self._static.values():
            static.load_tokenizer()

    def load_head(self, weights: Weights) -> None:
        self._head = SpladeHead(self._spec, weights, self.width, self._recipe)
        for static in self._static.values():
            static.load_weights()

    def keep_head(self, resident: bool) -> None:
        self._head.keep(resident)

    def begin(self, fields: Mapping[str, Any], max_items: int) -> Reading:
        route = self.route if self.route in dict(self._recipe.routes) else self._recipe.default_route
        if static := self._static.get(route or ""):
            return static.read(fields["text"], self.prompt, self.options.max_length, self.top_k)
        return super().begin(fields, max_items)

    def reduce(self, tile: Tile, states: Floats) -> Sequence[Any]:
        texts = (text for group in tile.views(states) for text in group.swapaxes(0, 1))
        return list(self._head.vectors(texts, self.top_k))
