"""The options of `predict` and `load`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from memfit.errors import InputError, spelled
from memfit.job.options import (
    NAMES,
    ON_OR_OFF,
    PATH,
    SWITCH,
    TEXT,
    BudgetOptions,
    DeviceOptions,
    ModelOptions,
    Options,
    option,
    whole_number,
)
from memfit.runtime.torch.tracing.job import DTYPES
from memfit.tables.options import (
    COLUMN_OR_NUMBER,
    KEPT_COLUMNS,
    InputOptions,
    TableOutputOptions,
    TaggedOptions,
)

_CPU_DTYPES = ("float32", "int16", "int8")
_SHORTEST_CHUNK, _FEWEST_NEW_TOKENS = 8, 6
_ON_OR_NOT_GIVEN = replace(SWITCH, check=lambda value, flag: SWITCH.check(value, flag) or None)


@dataclass(frozen=True, kw_only=True)
class WindowOptions(Options):
    """task"""

    max_length: int | None = option(
        None, whole_number(), "the most tokens that the model reads at once (default: the model's limit)"
    )
    stride: int | None = option(
        None,
        whole_number(),
        "the overlap in tokens between windows for ner and qa (default: a quarter of a window), or between "
        "chunks (default: 0)",
    )


@dataclass(frozen=True, kw_only=True)
class TaskOptions(WindowOptions):
    """task

    These shape results. None means that one was not given, and a task refuses those that are not its own.
    """

    top_k: int | None = option(
        None,
        whole_number(),
        "how many labels (classify, zero-shot; default: 1), words (fill-mask; default: 5) or entries "
        "(sparse; default: the model's max_active_dims, or all) to keep",
    )
    prompt: str | None = option(None, TEXT, "embed, sparse: text to put before each text", "TEXT")
    prompt_name: str | None = option(
        None, TEXT, "embed, sparse: the name of a prompt that is saved with the model"
    )
    dimensions: int | None = option(None, whole_number(), "embed: keep only the first N dimensions")
    pooling: str | None = option(None, TEXT, "embed: mean, cls, last or max (default: the model's own)")
    raw_scores: bool | None = option(
        None, _ON_OR_NOT_GIVEN, "classify, rerank: return logits instead of probabilities"
    )
    allow_no_answer: bool | None = option(
        None,
        ON_OR_OFF,
        "qa: return null when the context has no answer (default: on if the model's files say that it was "
        "trained for that)",
    )
    labels: Sequence[str] | None = option(None, NAMES, "zero-shot: the labels to choose among")
    template: str | None = option(
        None,
        TEXT,
        "zero-shot: the hypothesis, with {} for the label (default: 'This example is {}.')",
        "TEXT",
    )
    text_column: str | None = option(None, TEXT, "the column of texts (default: text)")
    question_column: str | None = option(None, TEXT, "qa: the column of questions (default: question)")
    context_column: str | None = option(None, TEXT, "qa: the column of contexts (default: context)")
    query_column: str | None = option(
        None, TEXT, "rerank, classify: the column with the first text of each pair (default: query)"
    )
    word_column: str | None = option(None, COLUMN_OR_NUMBER, TaggedOptions.declarations()["word_column"].help)


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions(DeviceOptions, BudgetOptions, ModelOptions):
    """memory and speed"""

    dtype: str = option(
        "float32",
        TEXT,
        "the precision: float32, int16 or int8 on the CPU; float32, bfloat16 or float16 on CUDA (default: "
        "float32)",
    )

    def check(self) -> None:
        super().check()
        if self.dtype not in (_CPU_DTYPES if self.device == "cpu" else DTYPES):
            raise InputError(
                f"{spelled('dtype')} {self.dtype} is not available on {self.device}: "
                f"the CPU has {', '.join(_CPU_DTYPES)}, and CUDA {', '.join(DTYPES)}"
            )


@dataclass(frozen=True, kw_only=True)
class LoadOptions(TaskOptions, RuntimeOptions):
    """task"""

    task: str | None = option(
        None,
        TEXT,
        "embed, sparse, classify, ner, qa, rerank, fill-mask or zero-shot (default: the model's own task)",
    )


@dataclass(frozen=True, kw_only=True)
class ChunkOptions(Options):
    """task"""

    chunk: int | None = option(
        None,
        whole_number(_SHORTEST_CHUNK),
        "embed, sparse, classify: split each text into chunks of at most N tokens, and write one row per "
        "chunk",
    )


@dataclass(frozen=True, kw_only=True)
class PredictOptions(TableOutputOptions, InputOptions, ChunkOptions, LoadOptions):
    """output"""

    keep_columns: tuple[str, ...] | None = option(
        None, KEPT_COLUMNS, "the input columns to copy to the output, or '' for none (default: all)"
    )
    output_column: str | None = option(
        None, TEXT, "the name of the result's column (default: the task's own, such as embedding)"
    )
    source_columns: bool = option(False, SWITCH, "add columns with each row's file and line number")
    reuse: str | None = option(
        None,
        PATH,
        "copy results from an earlier output, which may be the one being replaced, and compute only new "
        "texts",
        "OUTPUT",
    )

    def check(self) -> None:
        super().check()
        if self.chunk is None:
            return
        if (self.stride or 0) > (most := self.chunk - _FEWEST_NEW_TOKENS):
            raise InputError(
                f"{spelled('stride')} {self.stride} is the overlap of chunks of {self.chunk} tokens: "
                f"give from 0 to {most}"
            )
        if self.query_column is not None:
            raise InputError(
                f"{spelled('chunk')} cuts single texts, and {spelled('query_column')} reads pairs: give one"
            )
