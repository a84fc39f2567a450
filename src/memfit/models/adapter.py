"""A LoRA adapter as PEFT saves it: which tensors of its base it changes, and by how much."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from memfit.errors import InputError
from memfit.models.checkpoints import ADAPTER_CONFIG, PICKLED_INDEX, WEIGHTS_FILES, WEIGHTS_INDEX, modern_name
from memfit.models.keys import Keys, Refused
from memfit.models.safetensors import TensorShape
from memfit.models.settings import Settings

Shapes = Mapping[str, TensorShape]

# A folder in an adapter's own that takes the place of the base that it names. Spark sends the two so.
PACKED_BASE = "memfit-base"
MERGE_FIRST = (
    "load it with peft, call `merge_and_unload()`, save that and the tokenizer, and name that folder"
)
# By PEFT's task_type, how the name of the class that it wraps ends.
_CLASS_ENDINGS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "FEATURE_EXTRACTION": "Model",
    "CAUSAL_LM": "ForCausalLM",
    "SEQ_2_SEQ_LM": "ForConditionalGeneration",
}
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.weight)?")
_WRAPPED = re.compile(r"\.(original_module|modules_to_save(\.default)?)\.")
_FLOATS = ("F32", "F16", "BF16")
_CONV1D = ("c_attn", "q_attn", "c_proj", "c_fc")  # GPT-2's layers, which store a row for each input


def _variant(name: str) -> Refused:
    return Refused(f"memfit merges plain LoRA and not {name}; {MERGE_FIRST}")


# The tensors say which modules were targeted, so the keys that chose them have no more to say. Each release
# of PEFT adds keys, which are off by default: one that is not listed is refused only if it is set.
KEYS = Keys(
    """peft_type task_type auto_mapping base_model_name_or_path revision r lora_alpha use_rslora rank_pattern
    alpha_pattern""",
    """peft_version inference_mode target_modules exclude_modules layers_to_transform layers_pattern
    modules_to_save bias lora_dropout fan_in_fan_out megatron_core qalora_group_size runtime_config eva_config
    corda_config astra_config lora_ga_config loftq_config ensure_weight_tying merge_weights""",
    {
        "use_dora": _variant("DoRA"),
        "use_qalora": _variant("QA-LoRA"),
        "alora_invocation_tokens": Refused("activated LoRA depends on the text, so it cannot be merged"),
        "lora_bias": _variant("LoRA with biases of its own"),
        "trainable_token_indices": _variant("trainable tokens"),
        "layer_replication": _variant("replicated layers"),
        "target_parameters": _variant("LoRA on parameters"),
        "init_lora_weights": Refused(
            f"that initialization also changes the base model's weights; {MERGE_FIRST}",
            (True, False, "gaussian", "eva", "orthogonal").__contains__,
        ),
    },
)


class Pair(NamedTuple):
    """A matrix gains `scale * b @ a`, or its transpose."""

    a: str
    b: str
    scale: float
    is_transposed: bool
    rank: int


@dataclass(frozen=True)
class Merging:
    """By the names of the merged model's tensors."""

    shapes: dict[str, TensorShape]
    replaced: dict[str, str]  # by the adapter's tensor of this name
    pairs: dict[str, Pair]


def module_name(stored: str) -> str:
    """An adapter's name for a tensor, without what PEFT's wrappers add to it."""
    return stored.removeprefix("base_model.model.").replace(".base_layer.", ".")


def factor_of(stored: str) -> str | None:
    """The module, if this tensor is one of its two factors."""
    found = _FACTOR.fullmatch(module_name(stored))
    return found[1] if found else None


def base_elsewhere(folder: Path) -> Path | None:
    """For an adapter whose base is another folder of this machine, that folder."""
    beside = (PACKED_BASE, *WEIGHTS_FILES, WEIGHTS_INDEX, PICKLED_INDEX)
    if not (folder / ADAPTER_CONFIG).is_file() or any((folder / name).exists() for name in beside):
        return None
    name = SavedAdapter(Settings(folder / ADAPTER_CONFIG)).base_name
    return base if name and (base := Path(name).expanduser()).is_dir() else None


class SavedAdapter:
    """Refuses what cannot be merged exactly."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        if (kind := settings.optional("peft_type", str)) != "LORA":
            what = f"a PEFT adapter of the kind {kind:.40}" if kind else "an adapter with no peft_type"
            raise InputError(f"{settings.path} describes {what}, and memfit merges only LoRA: {MERGE_FIRST}")
        KEYS.check(settings)
        listed = {*KEYS.followed.split(), *KEYS.no_effect.split(), *KEYS.refused}
        Keys(refused={key: _variant("this variant") for key in settings.values.keys() - listed}).check(
            settings
        )
        self.base_name = settings.get("base_model_name_or_path", "")
        self.base_revision = settings.optional("revision", str)
        self.class_name = settings.section("auto_mapping").get("base_model_class", "")
        self.class_ending = _CLASS_ENDINGS.get(settings.get("task_type", ""), "")
        # PEFT's class for questions does not hand token types on, so such an adapter has never seen any.
        self.drops_token_types = settings.get("task_type", "") == "QUESTION_ANS"
        self._patterns = {key: self._compiled(key) for key in ("rank_pattern", "alpha_pattern")}

    @property
    def adds_head(self) -> bool:
        return "For" in (self.class_ending or self.class_name).removesuffix("ForMaskedLM")

    def _compiled(self, key: str) -> list[tuple[re.Pattern[str], float]]:
        section, compiled = self.settings.section(key), []
        for pattern in section.values:
            try:
                # A repeated group, or many repeats in a row, can take years to fail.
                if (
                    re.search(r"\)[*+{]", pattern)
                    or sum(map(pattern.count, "*+{")) > 3
                    or pattern.count("?") > 8
                ):
                    raise re.error("it repeats too much")
                compiled.append((re.compile(rf"(.*\.)?({pattern})$"), section.get(pattern, 0.0)))
            except (re.error, OverflowError, RecursionError) as error:
                raise InputError(
                    f"{section.path}: {key} has the pattern {pattern!r:.80}, which memfit cannot match "
                    f"({error}): write the modules' names there"
                ) from None
        return compiled

    def _setting(self, module: str, usual: str, patterns: str) -> float:
        """As in PEFT, the first pattern that matches counts."""
        matching = (value for pattern, value in self._patterns[patterns] if pattern.match(module))
        if not math.isfinite(value := next(matching, self.settings.get(usual, 8.0))):
            raise InputError(f"{self.settings.path}: {usual} should be a finite number, not {value}")
        return value

    def merging(self, base: Shapes, own: Shapes) -> Merging:
        factors: dict[str, dict[str, str]] = {}
        whole = []
        for stored in own:
            if found := _FACTOR.fullmatch(module_name(stored)):
                factors.setdefault(found[1], {})[found[3]] = stored
            elif _WRAPPED.search(stored) and _WRAPPED.sub(".", stored) in own:
                continue  # with bias="all", a whole module's biases are saved again under its wrapper's names
            elif "lora_" in stored or _WRAPPED.search(stored):
                raise self._mismatch(f"has the tensor {stored}, which is not plain LoRA's", MERGE_FIRST)
            else:
                whole.append(stored)
        if not factors:
            raise self._mismatch("has no LoRA tensors", "save it again with PEFT's `save_pretrained`")
        place = _Placing(base, list(factors))
        replaced = {place(module_name(stored)): stored for stored in whole}
        shapes = {**base, **{name: own[stored]._replace(shared="") for name, stored in replaced.items()}}
        has_conv1d = any(
            name.endswith(".c_attn.weight") and one.shape[:1] < one.shape[1:] for name, one in base.items()
        )
        pairs = {}
        for module, two in factors.items():
            name = place(f"{module}.weight")
            if name not in shapes and module.endswith("pooler.dense"):
                continue  # PEFT's base made one up, and whatever needs it will say that there is none
            if module.endswith("encoder.rel_embeddings"):
                continue  # DeBERTa reads this table past PEFT's wrapper, so its factors have no effect
            if name not in shapes or len(two) < 2:
                problem = (
                    "which its base does not have" if name not in shapes else "with one of its two factors"
                )
                raise self._mismatch(f"changes {module}, {problem}")
            is_transposed = "lora_embedding_" in two["A"] or (has_conv1d and module.endswith(_CONV1D))
            a, b, target = own[two["A"]], own[two["B"]], shapes[name]
            rank = self._setting(module, "r", "rank_pattern")
            outputs, inputs = (
                target.shape[:: -1 if is_transposed else 1] if len(target.shape) == 2 else (-1, -1)
            )
            if (a.shape, b.shape) != ((rank, inputs), (outputs, rank)) or not rank:
                raise self._mismatch(
                    f"has factors of the shapes {a.shape} and {b.shape} for {module}, whose rank is "
                    f"{rank:g} and whose weights have the shape {target.shape}"
                )
            if other := next((one.dtype for one in (a, b, target) if one.dtype not in _FLOATS), None):
                raise self._mismatch(f"needs {module} in float32, float16 or bfloat16, and finds {other}")
            alpha = self._setting(module, "lora_alpha", "alpha_pattern")
            scale = alpha / (math.sqrt(rank) if self.settings.get("use_rslora", False) else rank)
            pairs[name] = Pair(two["A"], two["B"], scale, is_transposed, a.shape[0])
            shapes[name] = target._replace(shared="")
        return Merging(shapes, replaced, pairs)

    def _mismatch(self, problem: str, fix: str = "") -> InputError:
        fix = fix or f"check that the base is the one it was trained on. If it is, {MERGE_FIRST}"
        return InputError(f"the adapter of {self.settings.path} {problem}: {fix}")


class _Placing:
    """From an adapter's names to its base's. One may have a prefix such as `bert.` that the other lacks."""

    def __init__(self, base: Shapes, modules: list[str]) -> None:
        self._stored = {modern_name(name): name for name in base}

        def prefixes(names: Mapping[str, object] | list[str]) -> list[str]:
            return ["", *sorted({name.partition(".")[0] + "." for name in names})[:32]]

        def found(change: tuple[str, str]) -> int:
            return sum(self._moved(f"{module}.weight", change) in self._stored for module in modules)

        changes = [(own, "") for own in prefixes(modules)] + [("", other) for other in prefixes(base)]
        self._change = max(changes, key=found)

    @staticmethod
    def _moved(name: str, change: tuple[str, str]) -> str:
        removed, added = change
        return added + name.removeprefix(removed)

    def __call__(self, name: str) -> str:
        moved = self._moved(name, self._change)
        return self._stored.get(moved) or self._stored.get(name) or (name if self._change[1] else moved)
