"""What a sentence-transformers model does after its encoder, as its own files say."""

import posixpath
from dataclasses import dataclass

from memfit.errors import InputError
from memfit.models import keys
from memfit.models.families.spec import DenseSpec
from memfit.models.folder import ModelFolder
from memfit.models.settings import Settings, read_json

# Pooling modes, in the order in which older files' flags are joined.
_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_CAUSAL_CLASSES = ("ForCausalLM", "GPT2LMHeadModel", "GPTLMHeadModel", "CTRLLMHeadModel")
POOLER = "pooler_output"  # in place of a mode: the model's own vector for a text
_ACTIVATIONS = {
    "Identity": None,
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
}
# The outputs of the model that a Transformer module may take, and the name that it must give each.
_OUTPUTS = {"last_hidden_state": "token_embeddings", POOLER: "sentence_embedding", "logits": "scores"}

SPLADE_POOLING = "SpladePooling"
_RENAMED = {"MLMTransformer": "Transformer"}
_MASKED_LM = keys.TRANSFORMER | keys.Keys(
    refused={
        "transformer_task": keys.Refused(
            "sparse vectors come from a fill-mask module", lambda task: task == "fill-mask"
        )
    }
)
_ROUTER = keys.Keys(
    "default_route",
    "allow_empty_key",
    {"route_mappings": keys.Refused("memfit chooses a route only by its name")},
    closed=True,
)

# Before 0.4, each family's module had a settings file of its own.
_OLD_SETTINGS = [
    f"sentence_{family}_config.json"
    for family in ("roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
# What the Transformer module hands on, under the old keys and the new.
_HANDED_ON = "model_args model_kwargs config_args config_kwargs tokenizer_args processor_kwargs"


@dataclass(frozen=True)
class Module:
    kind: str  # the class's name; for a class from another package, its whole path
    subfolder: str
    is_old: bool = False  # saved by a version whose Normalize had no settings


@dataclass(frozen=True)
class DenseModule:
    spec: DenseSpec
    weight_files: list[str]


class NormalizeModule:
    """Scales a vector to unit length."""


@dataclass(frozen=True)
class SentenceRecipe:
    pooling: tuple[str, ...]
    pools_prompt: bool
    steps: tuple[DenseModule | NormalizeModule, ...]


def read_modules(folder: ModelFolder) -> list[Module]:
    """Of a sparse model with a Router, those of the route that runs the model."""
    modules = _listed_modules(folder)
    for steps in read_routes(folder)[0].values():
        if [step.kind for step in steps] == ["Transformer", SPLADE_POOLING]:
            return steps
    if modules and modules[0].kind != "Transformer":
        raise _unknown(folder, modules[0])
    return modules


def read_routes(folder: ModelFolder) -> tuple[dict[str, list[Module]], str | None]:
    """The routes of a model that is one Router, and the name of the default one; else none."""
    modules = _listed_modules(folder)
    if [module.kind for module in modules] != ["Router"]:
        return {}, None
    home = modules[0].subfolder
    router = folder.settings("router_config.json", home, required=True)
    types, structure = router.section("types"), router.section("structure")
    routes = {
        route: [
            _module(types.get(str(name), "of no type"), posixpath.join(home, str(name)))
            for name in structure.optional(route, list) or ()
        ]
        for route in structure.values
    }
    default = _ROUTER.check(router.section("parameters")).get("default_route", next(iter(routes), ""))
    if default not in routes:
        raise InputError(f"{router.path}: default_route {default!r} is not among its routes")
    return routes, default


def _listed_modules(folder: ModelFolder) -> list[Module]:
    path = folder.find("modules.json")
    entries = read_json(path) if path else []
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f"{path} should hold a list of modules")
    return [_module(str(entry.get("type")), str(entry.get("path") or "")) for entry in entries]


def _module(whole: str, subfolder: str) -> Module:
    kind = whole.rpartition(".")[2] if whole.startswith("sentence_transformers.") else whole
    is_old = whole.startswith("sentence_transformers.models.")
    return Module(_RENAMED.get(kind, kind), subfolder, is_old)


def transformer_settings(folder: ModelFolder, modules: list[Module], *, masked_lm: bool = False) -> Settings:
    """The first module's. Those that change results, and that memfit does not follow, are refused."""
    subfolder = modules[0].subfolder if modules else ""
    settings = folder.settings("sentence_bert_config.json", subfolder)
    if modules and not settings.values:
        folder.fetch_settings(subfolder, names=_OLD_SETTINGS)
        older = (folder.settings(name, subfolder) for name in _OLD_SETTINGS)
        settings = next((each for each in older if each.values), settings)
    (_MASKED_LM if masked_lm else keys.TRANSFORMER).check(settings)
    if masked_lm:
        _output(settings, {"logits": "token_embeddings"})
    keys.TEXT_MODALITY.check(keys.MODALITIES.check(settings.section("modality_config")).section("text"))
    calling = settings.section("processing_kwargs")
    for section in (*map(settings.section, _HANDED_ON.split()), *map(calling.section, ("text", "common"))):
        keys.HANDED_ON.check(section)
    return settings


def scorer_settings(folder: ModelFolder, modules: list[Module]) -> Settings:
    """A cross-encoder's `transformer_settings`. Its score must be the logit of its own classifier."""
    settings, own = transformer_settings(folder, modules), own_settings(folder)
    if modules[1:] and own.get("model_type", "") == "CrossEncoder":
        raise _unknown(folder, modules[1])
    if prompt := saved_prompt(own):
        raise InputError(
            f"{own.path} gives queries a default prompt, which rerank does not add: "
            f"start each query with {prompt!r}, and remove default_prompt_name"
        )
    return settings


def read_recipe(
    folder: ModelFolder, modules: list[Module], config: Settings, hidden: int, mode: str | None
) -> SentenceRecipe:
    """`mode` takes the place of the pooling that the files name."""
    after = [module for module in modules[1:] if module.kind != "Dropout"]  # which does nothing here
    own = own_settings(folder)
    if after and (kind := own.get("model_type", "SentenceTransformer")) != "SentenceTransformer":
        raise InputError(f"{own.path} sets model_type to {kind!r}: memfit runs only a SentenceTransformer's")
    takes_pooler = _output(transformer_settings(folder, modules), _OUTPUTS) == POOLER
    for place, module in enumerate(after):
        if module.kind not in (("Dense", "Normalize") if place or takes_pooler else ("Pooling",)):
            raise _unknown(folder, module)
    with_settings = (m.subfolder for m in after if m.kind != "Normalize" or not m.is_old)
    folder.fetch_settings(*with_settings, names=["config.json"])
    if after and not takes_pooler:
        pooling = folder.settings("config.json", after.pop(0).subfolder, required=True)
    else:
        pooling = Settings(None) if modules else _lone_pooling(folder)
    if mode or takes_pooler:
        modes: tuple[str, ...] = (mode or POOLER,)
    else:
        modes = _pooling_modes(pooling) if pooling.path else (_usual_mode(config),)
    steps: list[DenseModule | NormalizeModule] = []
    width = hidden * len(modes)
    for module in after:
        if module.kind == "Normalize":
            if not module.is_old:
                keys.NORMALIZE.check(folder.settings("config.json", module.subfolder))
            steps.append(NormalizeModule())
        else:
            spec = _dense(folder.settings("config.json", module.subfolder, required=True), width)
            steps.append(DenseModule(spec, folder.weight_files(module.subfolder)))
            width = spec.outputs
    return SentenceRecipe(modes, pooling.get("include_prompt", True), tuple(steps))


def own_settings(folder: ModelFolder) -> Settings:
    return keys.SENTENCE_MODEL.check(folder.settings("config_sentence_transformers.json"))


def saved_prompt(settings: Settings, name: str | None = None) -> str:
    """The prompt of that name in `own_settings`, or the default one; empty if there is none."""
    return settings.section("prompts").get(name or settings.get("default_prompt_name", ""), "")


def _output(settings: Settings, known: dict[str, str]) -> str:
    """The output of the model that the Transformer module hands on."""
    if "modality_config" not in settings.values:
        return "last_hidden_state"
    taken = settings.section("modality_config").section("text").values.get("method_output_name")
    name = settings.values.get("module_output_name")
    if (taken, name) not in list(known.items()):
        raise InputError(
            f"{settings.path}: modality_config takes {taken!r} as module_output_name {name!r}, and memfit "
            f"runs only {', '.join(f'{output} as {its}' for output, its in known.items())}"
        )
    return str(taken)


def _lone_pooling(folder: ModelFolder) -> Settings:
    """Some models are published with their Pooling module's folder, and no list of modules."""
    pooling = folder.settings("config.json", "1_Pooling")
    if pooling.path and folder.find("config.json", "2_Dense"):
        raise InputError(f"{folder.name} has a 2_Dense module, and no modules.json to say what runs: copy it")
    return pooling


def _usual_mode(config: Settings) -> str:
    """In a causal language model, only the last token has seen the text."""
    saved_from = str(next(iter(config.optional("architectures", list) or ()), ""))
    return "lasttoken" if saved_from.endswith(_CAUSAL_CLASSES) and config.get("is_causal", True) else "mean"


def _unknown(folder: ModelFolder, module: Module) -> InputError:
    return InputError(
        f"{folder.name}: modules.json has a module {module.kind} that memfit cannot run there; "
        "it runs a Transformer, and for an embedder then Pooling, then Dense and Normalize modules; "
        f"or for sparse vectors then {SPLADE_POOLING}"
    )


def _pooling_modes(pooling: Settings) -> tuple[str, ...]:
    named = keys.POOLING.check(pooling).values.get("pooling_mode")
    if named is None:
        return tuple(mode for mode, flag in _POOLING_FLAGS.items() if pooling.get(flag, False)) or ("mean",)
    modes = tuple(map(str, named if isinstance(named, list) else [named]))
    if not modes or not _POOLING_FLAGS.keys() >= set(modes):
        raise InputError(f"{pooling.path}: pooling_mode {named!r} is not among {', '.join(_POOLING_FLAGS)}")
    return modes


def _dense(dense: Settings, width: int) -> DenseSpec:
    activation = keys.DENSE.check(dense).get("activation_function", "torch.nn.Tanh")
    name = activation.rpartition(".")[2]
    if not activation.startswith("torch.") or name not in _ACTIVATIONS:
        raise InputError(
            f"{dense.path}: activation_function {activation} is not among {', '.join(_ACTIVATIONS)}"
        )
    if dense.count("in_features") != width:
        raise InputError(f"{dense.path}: in_features should be {width}, the size of the vector before it")
    return DenseSpec(
        "linear", width, dense.count("out_features"), _ACTIVATIONS[name], dense.get("bias", True)
    )
