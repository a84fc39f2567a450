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
        "ner: the column of tags (default: tags, ner_tags or labels) or of spans (default: entities, ents, "
        "spans, label or labels). In CoNLL, its heading or its number from 1 (default: detected)",
    )
    text_column: str | None = _as_in_predict("text_column")
    offsets: str | None = option(
        None,
        one_of("characters", "utf-16"),
        "ner: the unit of span offsets, characters or utf-16 (default: detected)",
    )
    query_column: str | None = option(None, TEXT, "classify: the column with the first text of each pair")
    label_column: str | None = option(
        None,
        TEXT,
        "classify: the column of class names, class numbers or lists of them (default: label or labels)",
    )
    label_separator: str | None = option(
        None,
        TEXT,
        "classify: the separator between labels in one cell, such as | in billing|late, or none",
        "SIGN",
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
        None,
        one_of(*TASK_OPTIONS),
        "ner, classify or qa (default: ner, or the task of a folder that train wrote)",
    )
    method: str | None = option(
        None,
        one_of(*_DEFAULTS),
        "frozen trains a small network on MODEL's vectors, finetune the whole model, and lora an adapter "
        "(default: frozen, finetune for qa, or the method of a folder that train wrote)",
    )
    lora_rank: int | None = option(
        None, whole_number(1, 1024), f"the rank of the LoRA adapter (default: {LORA_RANK})", "R"
    )
    labels: Sequence[str] | None = option(
        None, NAMES, "classify: all the classes, in the order of their numbers (default: those in the input)"
    )
    validation: object = option(
        None,
        _INPUTS,
        "score this file after each epoch, and keep the epoch with the best F1 instead of the last; may be "
        "repeated",
    )
    validation_split: float | None = option(
        None,
        real_number(0, 1 - 1e-9, "from 0 to below 1, such as 0.2", "SHARE"),
        "hold out this share of INPUT for validation, such as 0.2",
    )
    test: object = option(None, _INPUTS, "score the final model on this file; may be repeated")
    epochs: int | None = option(
        None,
        whole_number(1, 1_000_000),
        "the passes over the data (default: 3; 10 for a frozen tagger, 20 for a frozen classifier)",
    )
    patience: int | None = option(None, whole_number(1), "stop after N epochs with no better validation F1")
    batch_size: int | None = option(
        None, whole_number(1, 65536), "the rows per optimizer step (default: 32; 16 for a frozen tagger)"
    )
    learning_rate: float | None = option(
        None,
        real_number(1e-300, 10, "above 0 and up to 10, such as 0.001", "RATE"),
        "the learning rate (default: 0.001; 0.00005 for finetune, 0.002 for a frozen tagger)",
    )
    decay: float | None = option(
        None,
        real_number(0, 1e6, "of 0 or more", "D"),
        "divide the learning rate by 1 + D times the epochs done (default: 0; 0.05 for frozen)",
    )
    dropout: float | None = option(
        None,
        real_number(0, 0.95, "from 0 to 0.95", "SHARE"),
        "the dropout rate (default: the model's own; 0.5 for a frozen tagger, 0.3 for a frozen classifier)",
    )
    seed: int = option(0, whole_number(0, 2**63 - 1), "the random seed (default: 0)")
    max_length: int | None = option(
        None,
        whole_number(),
        "the most tokens per window; classify truncates longer texts (default: the model's limit)",
    )
    stride: int | None = option(
        None, whole_number(), "qa: the overlap in tokens between windows (default: a quarter of --max-length)"
    )
    cache_dir: str | None = option(
        None,
        PATH,
        "where the frozen method caches vectors for later runs (default: ~/.cache/memfit)",
        "FOLDER",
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
            raise InputError(f"{spelled('lora_rank')} is for {spelled('method')} lora: add that flag too")
        if method == "frozen" and (task == "qa" or self.query_column is not None):
            raise InputError(
                f"the frozen method cannot train on {'answers' if task == 'qa' else 'pairs of texts'}: "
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
        None, one_of("ner", "classify", "qa"), "ner, classify or qa (default: the model's own task)"
    )
    labels: Sequence[str] | None = option(
        None, NAMES, "classify: the input's names for the model's classes, in the model's order"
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
