"""The options of `train` and `evaluate`, and each method's defaults."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from memfit.errors import InputError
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
from memfit.tables.rows import ReadOptions
from memfit.tables.spans import wanted_entities

_DEFAULTS: dict[str, dict[str, Any]] = {
    "frozen": {"epochs": 10, "batch_size": 16, "learning_rate": 0.002, "decay": 0.05, "dropout": 0.5},
    "finetune": {"epochs": 3, "batch_size": 32, "learning_rate": 5e-5, "decay": 0.0},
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
    """training (two defaults are for frozen and for finetune)"""

    method: str = option(
        "frozen",
        one_of(*_DEFAULTS),
        "frozen (the default): a BiLSTM and a CRF over MODEL's vectors; finetune: the whole encoder",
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
    epochs: int | None = option(None, whole_number(1, 1_000_000), "default: 10 and 3")
    patience: int | None = option(None, whole_number(1), "stop after N epochs with no better validation F1")
    batch_size: int | None = option(
        None, whole_number(1, 65536), "sentences for each update (default: 16 and 32)"
    )
    learning_rate: float | None = option(
        None, real_number(1e-300, 10, "above 0, such as 0.001", "RATE"), "default: 0.002 and 0.00005"
    )
    decay: float | None = option(
        None,
        real_number(0, 1e6, "of 0 or more", "D"),
        "divide the rate by 1 + D * epochs done (default: 0.05 and 0)",
    )
    dropout: float | None = option(
        None, real_number(0, 0.95, "from 0 to 0.95", "SHARE"), "default: 0.5, and the model's own"
    )
    seed: int = option(0, whole_number(0, 2**63 - 1), "default: 0")
    max_length: int | None = option(
        None, whole_number(), "tokens in a window; longer sentences take several (default: the model's)"
    )
    cache_dir: str | None = option(
        None, PATH, "for word vectors, which later runs reuse (default: ~/.cache/memfit)", "FOLDER"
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

    @property
    def hyperparameters(self) -> Hyperparameters:
        given = {field.name: getattr(self, field.name) for field in fields(Hyperparameters)}
        defaults = {name: value for name, value in _DEFAULTS[self.method].items() if given[name] is None}
        return Hyperparameters(**given | defaults)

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
    query_column: str | None = option(None, TEXT, "classify: the first text of a pair")
    label_column: str | None = option(
        None, TEXT, "classify: a name or a class number, or a list of those (default: label or labels)"
    )
    labels: Sequence[str] | None = option(
        None, NAMES, "classify: what the input calls the model's classes, in the model's order"
    )
    question_column: str | None = _as_in_predict("question_column")
    context_column: str | None = _as_in_predict("context_column")
    allow_no_answer: bool | None = _as_in_predict("allow_no_answer")
