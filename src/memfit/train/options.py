"""The options of `train` and `evaluate`, and each method's defaults."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from memfit.errors import InputError, spelled
from memfit.job.options import (
    AS_GIVEN,
    NAMES,
    PATH,
    TEXT,
    DeviceOptions,
    JobOptions,
    ModelOptions,
    WritingOptions,
    one_of,
    option,
    real_number,
    whole_number,
)
from memfit.predict.options import RuntimeOptions, TaskOptions, WindowOptions
from memfit.tables.options import COLUMN_OR_NUMBER, InputOptions, TaggedOptions
from memfit.tables.rows import InputColumn, ReadOptions
from memfit.tables.spans import wanted_entities

SUMMARY, ADAPTER = "training.json", "adapter"  # in a trained folder
LORA_RANK = 8

_DEFAULTS: dict[str, dict[str, Any]] = {
    "frozen": {"epochs": 10, "batch_size": 16, "learning_rate": 0.002, "decay": 0.05, "dropout": 0.5},
    "finetune": {"epochs": 3, "batch_size": 32, "learning_rate": 5e-5, "decay": 0.0},
    "lora": {"epochs": 3, "batch_size": 32, "learning_rate": 1e-3, "decay": 0.0},
}
_FROZEN_CLASSIFIER = {"epochs": 20, "batch_size": 32, "learning_rate": 0.001, "decay": 0.05, "dropout": 0.3}
# The options that only some tasks take.
TASK_OPTIONS = {
    "ner": ("word_column", "tag_column", "text_column", "offsets"),
    "classify": ("text_column", "query_column", "label_column", "label_separator", "labels"),
    "qa": ("question_column", "context_column", "stride"),
}
_INPUTS = replace(AS_GIVEN, metavar="FILE", form="repeated")


def _as_in_predict(name: str) -> Any:
    declared = TaskOptions.declarations()[name]
    return option(None, declared.type, declared.help)


@dataclass(frozen=True, kw_only=True)
class GoldOptions(TaggedOptions, InputOptions):
    """input"""

    tag_column: str | None = option(
        None,
        COLUMN_OR_NUMBER,
        "default: tags, ner_tags or labels; in CoNLL a number from 1, or detected; of spans, entities, ents, "
        "spans, label or labels",
    )
    text_column: str | None = _as_in_predict("text_column")
    offsets: str | None = option(
        None, one_of("characters", "utf-16"), "what spans count in: characters or utf-16 (default: detected)"
    )
    query_column: str | None = option(None, TEXT, "classify: the first text of a pair")
    label_column: str | None = option(
        None, TEXT, "classify: a name or a class number, or a list of those (default: label or labels)"
    )
    label_separator: str | None = option(
        None, TEXT, "classify: what stands between a text's labels, as in 'billing|late'; or none", "SIGN"
    )
    question_column: str | None = _as_in_predict("question_column")
    context_column: str | None = _as_in_predict("context_column")

    def column(self, role: str) -> InputColumn:
        named = getattr(self, f"{role}_column")
        return InputColumn(role, role if named is None else named, spelled(f"{role}_column"))

    def check(self) -> None:
        super().check()
        if self.text_column is not None and self.word_column is not None:
            raise InputError("--text-column and --word-column both name what is tagged: give one")

    @property
    def entity_reading(self) -> ReadOptions:
        wanted = wanted_entities(self.word_column, self.tag_column, self.text_column)
        return replace(ReadOptions.of(self, wanted, ()), offsets=self.offsets)


@dataclass(frozen=True)
class Hyperparameters:
    """The options that shape the weights, with the method's defaults filled in."""

    method: str
    epochs: int
    batch_size: int
    learning_rate: float
    decay: float
    dropout: float | None  # None keeps the model's own
    seed: int
    patience: int | None
    validation_split: float | None


@dataclass(frozen=True, kw_only=True)
class TrainOptions(WritingOptions, GoldOptions, DeviceOptions, ModelOptions):
    """training"""

    task: str | None = option(
        None, one_of(*TASK_OPTIONS), "ner (the default), classify or qa; a trained folder keeps its own"
    )
    method: str | None = option(
        None,
        one_of(*_DEFAULTS),
        "frozen (the default): a small network over MODEL's vectors; finetune (the default for qa): the "
        "whole model; lora: an adapter. A trained folder keeps its own",
    )
    lora_rank: int | None = option(None, whole_number(1, 1024), f"for lora (default: {LORA_RANK})", "R")
    labels: Sequence[str] | None = option(
        None, NAMES, "classify: all the classes, in the order of their numbers (default: the data's)"
    )
    validation: object = option(
        None, _INPUTS, "score this after each epoch, and keep the best model (may be repeated)"
    )
    validation_split: float | None = option(
        None,
        real_number(0, 1 - 1e-9, "from 0 to below 1, such as 0.2", "SHARE"),
        "or hold out this share of INPUT, as in 0.2",
    )
    test: object = option(None, _INPUTS, "score the model that is kept on this (may be repeated)")
    epochs: int | None = option(None, whole_number(1, 1_000_000), "default: 3; frozen, 10 or to classify 20")
    patience: int | None = option(None, whole_number(1), "stop after N epochs with no better validation F1")
    batch_size: int | None = option(
        None, whole_number(1, 65536), "rows for each update (default: 32; a frozen tagger, 16)"
    )
    learning_rate: float | None = option(
        None,
        real_number(1e-300, 10, "above 0, such as 0.001", "RATE"),
        "default: 0.001; finetune, 0.00005; a frozen tagger, 0.002",
    )
    decay: float | None = option(
        None,
        real_number(0, 1e6, "of 0 or more", "D"),
        "divide the rate by 1 + D * epochs done (default: 0; frozen, 0.05)",
    )
    dropout: float | None = option(
        None,
        real_number(0, 0.95, "from 0 to 0.95", "SHARE"),
        "default: the model's own; frozen, 0.5 or to classify 0.3",
    )
    seed: int = option(0, whole_number(0, 2**63 - 1), "default: 0")
    max_length: int | None = option(
        None, whole_number(), "tokens in a window; classify cuts a longer text (default: the model's)"
    )
    stride: int | None = option(
        None, whole_number(), "qa: the tokens by which windows overlap (default: a quarter of --max-length)"
    )
    cache_dir: str | None = option(
        None, PATH, "for frozen vectors, which later runs reuse (default: ~/.cache/memfit)", "FOLDER"
    )
    workers: int | None = option(
        None,
        whole_number(1, 256),
        "train in N processes, which share --budget and --threads (for several hosts, use torchrun)",
    )

    def check(self) -> None:
        super().check()
        if self.validation is not None and self.validation_split:
            raise InputError("give --validation or --validation-split, not both")
        if self.patience and self.validation is None and not self.validation_split:
            raise InputError(
                "--patience watches the validation F1: give --validation or --validation-split too"
            )
        if self.output == "-":
            raise InputError("a model cannot be written to stdout: give -o a folder")

    def settled(self) -> Self:
        """With a task and a method, and no option that they do not take."""
        earlier = read_summary(self.model, self.subfolder)
        task = self.task or earlier.get("task", "ner")
        usual = "finetune" if task == "qa" else "frozen"
        method = self.method or (
            earlier.get("method", usual) if earlier.get("task", "ner") == task else usual
        )
        for name in {name for names in TASK_OPTIONS.values() for name in names} - set(TASK_OPTIONS[task]):
            if getattr(self, name) is not None:
                takers = " or ".join(other for other, names in TASK_OPTIONS.items() if name in names)
                raise InputError(
                    f"{spelled(name)} does not apply to the task {task}: leave it out, or give "
                    f"{spelled('task')} {takers}"
                )
        if self.lora_rank is not None and method != "lora":
            raise InputError(f"{spelled('lora_rank')} is for {spelled('method')} lora: give that too")
        if method == "frozen" and (task == "qa" or self.query_column is not None):
            raise InputError(
                f"a frozen model does not learn {'answers' if task == 'qa' else 'pairs of texts'}: "
                f"give {spelled('method')} finetune or lora"
            )
        return replace(self, task=task, method=method)

    @property
    def hyperparameters(self) -> Hyperparameters:
        """Of settled options."""
        given = {field.name: getattr(self, field.name) for field in fields(Hyperparameters)}
        is_linear = (self.task, self.method) == ("classify", "frozen")
        usual: dict[str, Any] = _FROZEN_CLASSIFIER if is_linear else _DEFAULTS[given["method"]]
        return Hyperparameters(
            **given | {name: value for name, value in usual.items() if given[name] is None}
        )

    @property
    def inputs_by_role(self) -> dict[str, object]:
        roles = {"training": self.inputs, "validation": self.validation, "test": self.test}
        return {role: inputs for role, inputs in roles.items() if inputs is not None}


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(JobOptions, GoldOptions, WindowOptions, RuntimeOptions):
    """task"""

    task: str | None = option(
        None, one_of("ner", "classify", "qa"), "ner, classify or qa (default: what the model is)"
    )
    labels: Sequence[str] | None = option(
        None, NAMES, "classify: what the input calls the model's classes, in the model's order"
    )
    allow_no_answer: bool | None = _as_in_predict("allow_no_answer")


def read_summary(model: str, subfolder: str | None) -> dict[str, Any]:
    """What `train` recorded, if this is a folder that it wrote. Others may have a file of that name."""
    folder = Path(model, subfolder or "").expanduser()
    try:
        summary = json.loads(((folder.parent if folder.name == ADAPTER else folder) / SUMMARY).read_bytes())
        is_ours = summary["method"] in _DEFAULTS and summary.get("task", "ner") in TASK_OPTIONS
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    return summary if is_ours else {}
