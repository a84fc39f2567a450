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
from memfit.tables.options import COLUMN_OR_NUMBER, KEPT_COLUMNS, InputOptions, TableOutputOptions

_CPU_DTYPES = ("float32", "int16", "int8")
_SHORTEST_CHUNK, _FEWEST_NEW_TOKENS = 8, 6
_ON_OR_NOT_GIVEN = replace(SWITCH, check=lambda value, flag: SWITCH.check(value, flag) or None)


@dataclass(frozen=True, kw_only=True)
class WindowOptions(Options):
    """task"""

    max_length: int | None = option(
        None, whole_number(), "tokens in a text or a window (default: the model's)"
    )
    stride: int | None = option(
        None,
        whole_number(),
        "the overlap in tokens of ner's and qa's windows (default: a quarter), or of predict's chunks (0)",
    )


@dataclass(frozen=True, kw_only=True)
class TaskOptions(WindowOptions):
    """task

    These shape results. None means that one was not given, and a task refuses those that are not its own.
    """

    top_k: int | None = option(
        None,
        whole_number(),
        "classify, zero-shot: labels to give (1); fill-mask: fills (5); sparse: the most entries (all)",
    )
    prompt: str | None = option(None, TEXT, "embed, sparse: text to put before each text", "TEXT")
    prompt_name: str | None = option(None, TEXT, "embed, sparse: one of the model's own prompts")
    dimensions: int | None = option(None, whole_number(), "embed: keep the first N dimensions")
    pooling: str | None = option(None, TEXT, "embed: mean, cls, last or max (default: the model's own)")
    raw_scores: bool | None = option(None, _ON_OR_NOT_GIVEN, "classify, rerank: give logits")
    allow_no_answer: bool | None = option(
        None,
        ON_OR_OFF,
        "qa: give null if no span beats the empty one (the default if the model's files say so)",
    )
    labels: Sequence[str] | None = option(None, NAMES, "zero-shot: the labels to choose among")
    template: str | None = option(
        None, TEXT, "zero-shot: the hypothesis (default: 'This example is {}.')", "TEXT"
    )
    text_column: str | None = option(None, TEXT, "default: text")
    question_column: str | None = option(None, TEXT, "default: question")
    context_column: str | None = option(None, TEXT, "default: context")
    query_column: str | None = option(None, TEXT, "default: query")
    word_column: str | None = option(
        None, COLUMN_OR_NUMBER, "ner: the column of words; in CoNLL a number from 1, or a heading"
    )


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions(DeviceOptions, BudgetOptions, ModelOptions):
    """memory and speed"""

    dtype: str = option(
        "float32", TEXT, "float32 (the default), int16 or int8; on CUDA float32, bfloat16 or float16"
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
        "embed, sparse, classify, ner, qa, rerank, fill-mask or zero-shot (default: what the model is)",
    )


@dataclass(frozen=True, kw_only=True)
class ChunkOptions(Options):
    """task"""

    chunk: int | None = option(
        None,
        whole_number(_SHORTEST_CHUNK),
        "embed, sparse, classify: a row for each chunk of at most N tokens, so that no text is cut",
    )


@dataclass(frozen=True, kw_only=True)
class PredictOptions(TableOutputOptions, InputOptions, ChunkOptions, LoadOptions):
    """output"""

    keep_columns: tuple[str, ...] | None = option(
        None, KEPT_COLUMNS, "input columns to copy (default: all; '': none)"
    )
    output_column: str | None = option(None, TEXT, "the name of the added column")
    source_columns: bool = option(False, SWITCH, "add each row's file and line")
    reuse: str | None = option(
        None, PATH, "an earlier output, or the one being replaced: run only the texts that it lacks", "OUTPUT"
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
