"""One vector for each text, made as the model's sentence-transformers files say."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from memfit.errors import InputError, spelled
from memfit.models.families.spec import DenseSpec, EncoderSpec
from memfit.models.model import Model
from memfit.models.sentence_modules import (
    POOLER,
    DenseModule,
    NormalizeModule,
    read_recipe,
    transformer_settings,
)
from memfit.models.weights import Floats, Weights
from memfit.predict.options import TaskOptions
from memfit.predict.tasks.prompted import PromptedTask
from memfit.predict.traits import ResultTraits
from memfit.runtime.kernels import Dense
from memfit.runtime.tiles import Tile
from memfit.tables.rows import ResultColumn

_MODES = {"mean": "mean", "cls": "cls", "last": "lasttoken", "max": "max"}  # by their names in --pooling


class Embed(PromptedTask):
    name = "embed"
    flags = ("text_column", "pooling")
    parameters = ("prompt", "prompt_name", "dimensions")

    def __init__(self, model: Model, options: TaskOptions) -> None:
        model.folder.require_known("modules.json")
        super().__init__(model, options, transformer_settings(model.folder, model.modules))
        if options.pooling is not None and options.pooling not in _MODES:
            raise InputError(
                f"{spelled('pooling')} {options.pooling!r} is not available: choose from {', '.join(_MODES)}"
            )
        mode = _MODES.get(options.pooling or "")
        self._recipe = recipe = read_recipe(
            model.folder, model.modules, model.config, model.spec.hidden, mode
        )
        self.pooling = recipe.pooling
        self.takes_pooler = self.pooling == (POOLER,)
        if self.takes_pooler or (not model.modules[1:] and not mode and self.pooling != ("mean",)):
            model.rules.add("pooling is not the mean")
        self.last_token_only = self.pooling == ("lasttoken",)
        # A runner takes this once, so it must hold for any prompt that a later call brings.
        self.first_token_only = self.takes_pooler or (self.pooling == ("cls",) and recipe.pools_prompt)
        modules = [step for step in recipe.steps if isinstance(step, DenseModule)]
        self._pooler = self._find_pooler()
        self.dense_specs = [*self._pooler, *(module.spec for module in modules)]
        self.weight_files += [name for module in modules for name in module.weight_files]
        self._widths = [model.spec.hidden * len(recipe.pooling), *(spec.outputs for spec in self.dense_specs)]
        self.width = self._widths[-1]
        self._take_options()

    def _find_pooler(self) -> list[DenseSpec]:
        """The layer that makes `pooler_output`, unless the backend runs it."""
        spec = self.model.spec
        if not (self.takes_pooler and isinstance(spec, EncoderSpec)):
            return []
        if spec.text_pooler is None:
            raise InputError(
                f"{self._settings.path}: modality_config takes {POOLER}, which this kind of model does not "
                f"give: `memfit predict --pooling` can choose another vector"
            )
        return [spec.text_pooler]

    def _take_options(self) -> None:
        super()._take_options()
        usual = min(self.width, self.own_settings.count("truncate_dim", self.width))
        self._dimensions = usual if self.options.dimensions is None else self.options.dimensions
        if not 1 <= self._dimensions <= self.width:
            raise InputError(
                f"{spelled('dimensions')} {self._dimensions} is out of range: the model gives {self.width} "
                "dimensions"
            )
        self.column = ResultColumn("embedding", "vector", dimensions=self._dimensions)
        self.sequence_bytes = 4 * self._dimensions + 160

    def result_traits(self) -> ResultTraits:
        return ResultTraits(width=self.width, pooling="+".join(self.pooling))

    def reducing_bytes(self, tile_tokens: int) -> int:
        return -(-tile_tokens // self.model.spec.fewest_tokens) * 4 * 3 * max(self._widths)

    def _measure_prompt(self) -> None:
        super()._measure_prompt()
        skips = bool(self.prompt) and not self._recipe.pools_prompt
        self._unpooled = self.tokenizer.template.before_single + self.prompt_tokens if skips else 0

    def load_head(self, weights: Weights) -> None:
        self._steps: list[Callable[[Floats], Floats]] = [Dense(spec, weights) for spec in self._pooler]
        for step in self._recipe.steps:
            if isinstance(step, NormalizeModule):
                self._steps.append(normalize)
                continue
            own = Weights(self.model.folder.fetch_weights(step.weight_files))
            try:
                self._steps.append(Dense(step.spec, own))
            finally:
                own.close()

    def reduce(self, tile: Tile, states: Floats) -> Sequence[Any]:
        vectors = np.concatenate(
            [
                np.hstack([_pool(mode, group, self._unpooled) for mode in self.pooling])
                for group in tile.views(states)
            ]
        )
        is_unit = self._steps[-1:] == [normalize]
        for step in self._steps[: -1 if is_unit and self.raw else None]:
            vectors = step(vectors)
        if self._dimensions < vectors.shape[1]:
            vectors = vectors[:, : self._dimensions]
            if is_unit and not self.raw:  # a model that promises unit length still gives it
                vectors = normalize(vectors)
        return [vector.copy() for vector in vectors]


def _pool(mode: str, states: Floats, skipped: int) -> Any:
    """From [position, text, width] to [text, width], leaving out the first `skipped` positions."""
    skipped = min(skipped, len(states) - 1)
    states = states[skipped:]
    match mode:
        case "cls" | "pooler_output":
            return states[0]
        case "lasttoken":
            return states[-1]
        case "max":
            return states.max(axis=0)
        case "weightedmean":
            weights = np.arange(skipped + 1, skipped + 1 + len(states), dtype=np.float32)
            return np.einsum("p,ptw->tw", weights / weights.sum(), states)
        case "mean_sqrt_len_tokens":
            return states.sum(axis=0) / len(states) ** 0.5
        case _:
            return states.sum(axis=0) / len(states)


def normalize(vectors: Floats) -> Floats:
    unit: Floats = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return unit
