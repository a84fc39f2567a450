"""What a SPLADE model does after its encoder, as the files of sentence-transformers' SparseEncoder say."""

from dataclasses import dataclass

from memfit.errors import InputError
from memfit.models import keys
from memfit.models.folder import ModelFolder
from memfit.models.sentence_modules import SPLADE_POOLING, Module, own_settings, read_routes
from memfit.models.settings import Settings

_POOLING = keys.Keys(
    "pooling_strategy activation_function",
    "embedding_dimension word_embedding_dimension chunk_size",
    closed=True,
)
_STATIC = keys.Keys(no_effect="frozen", closed=True)
_LOGARITHMS = {"relu": 1, "log1p_relu": 2}


@dataclass(frozen=True)
class SpladeRecipe:
    sums: bool = False  # over a text's positions; otherwise it takes the highest
    logarithms: int = 1  # how often log(1 + x) is taken of each score above zero
    # A Router's routes. One runs the model, and has None. Each other looks up a weight for each token of the
    # text, and has the subfolder of those weights.
    routes: tuple[tuple[str, str | None], ...] = ()
    default_route: str | None = None


def is_sparse(folder: ModelFolder, modules: list[Module]) -> bool:
    return any(module.kind == SPLADE_POOLING for module in modules) or bool(
        modules and own_settings(folder).values.get("model_type") == "SparseEncoder"
    )


def read_splade(folder: ModelFolder, modules: list[Module]) -> SpladeRecipe:
    """A masked language model with no such files is pooled as SparseEncoder pools it."""
    if not modules:
        return SpladeRecipe()
    if (kinds := [module.kind for module in modules[1:]]) != [SPLADE_POOLING]:
        raise InputError(
            f"{folder.name}: modules.json has {', '.join(kinds) or 'nothing'} after the Transformer, and "
            f"memfit makes sparse vectors only with a {SPLADE_POOLING} there"
        )
    pooling = _POOLING.check(folder.settings("config.json", modules[1].subfolder))
    sums = _choice(pooling, "pooling_strategy", ("max", "sum")) == "sum"
    logarithms = _LOGARITHMS[_choice(pooling, "activation_function", tuple(_LOGARITHMS))]
    routes, default = read_routes(folder)
    found = {
        name: None if steps == modules else _static(folder, name, steps) for name, steps in routes.items()
    }
    return SpladeRecipe(sums, logarithms, tuple(found.items()), default)


def _choice(settings: Settings, key: str, choices: tuple[str, ...]) -> str:
    if (value := settings.get(key, choices[0])) not in choices:
        raise InputError(f"{settings.path}: {key} {value!r} is not among {', '.join(choices)}")
    return value


def _static(folder: ModelFolder, route: str, steps: list[Module]) -> str:
    if (kinds := [step.kind for step in steps]) != ["SparseStaticEmbedding"]:
        raise InputError(
            f"{folder.name}: the route {route!r} has {', '.join(kinds) or 'no module'}. "
            "memfit runs one model, and beside it only a SparseStaticEmbedding: save each route as a model"
        )
    folder.fetch_settings(steps[0].subfolder)
    _STATIC.check(folder.settings("config.json", steps[0].subfolder))
    return steps[0].subfolder
