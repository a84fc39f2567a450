"""The options of `prepare`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from memfit.errors import InputError
from memfit.job.options import NAMES, TEXT, Options, WritingOptions, argument, option, whole_number
from memfit.memory.sizes import MIB
from memfit.tables.options import KEPT_COLUMNS, InputOptions, TaggedOptions

_QA_MAX_ROW_BYTES = 32 * MIB  # a record of Natural Questions holds a whole web page
_NAMES_OR_NONE = replace(NAMES, check=lambda names, flag: NAMES.check(names, flag) or None)


@dataclass(frozen=True, kw_only=True)
class TokenizerOptions(Options):
    """tokenizer"""

    tokenizer: str = argument("TOKENIZER", "a Hugging Face name or a local folder")
    revision: str | None = option(None, TEXT, "the branch, tag or commit of a hub model (default: main)")
    subfolder: str | None = option(None, TEXT, "the folder inside TOKENIZER that holds its files")


@dataclass(frozen=True, kw_only=True)
class RecipeOptions(TaggedOptions):
    """task

    These shape prepared data. None means that one was not given.
    """

    max_length: int | None = option(
        None, whole_number(), "the most tokens per row (default: the model's limit)"
    )
    stride: int | None = option(
        None,
        whole_number(),
        "the overlap in tokens between windows (default: a quarter of a window for qa, 0 for ner)",
    )
    seed: int | None = option(
        None, whole_number(), "pretrain: the random seed for pairs and masks (default: 0)"
    )
    labels: tuple[str, ...] | None = option(
        None, _NAMES_OR_NONE, "ner: the tags, in the order of their ids (default: those in the input)"
    )
    text_column: str | None = option(None, TEXT, "the column of texts (default: text)")
    question_column: str | None = option(None, TEXT, "qa: the column of questions (default: question)")
    context_column: str | None = option(None, TEXT, "qa: the column of contexts (default: context)")


@dataclass(frozen=True, kw_only=True)
class PrepareOptions(WritingOptions, RecipeOptions, InputOptions, TokenizerOptions):
    """task"""

    task: str = option("text", TEXT, "text, pack, pretrain, qa or ner (default: text)")
    keep_columns: tuple[str, ...] = option(
        (), KEPT_COLUMNS, "the input columns to copy to the output (default: none)"
    )

    @classmethod
    def parse(cls, given: Mapping[str, object]) -> Self:
        is_usual = given.get("task") == "qa" and given.get("max_row_bytes") is None
        return super().parse({**given, "max_row_bytes": _QA_MAX_ROW_BYTES} if is_usual else given)

    def check(self) -> None:
        super().check()
        if self.output in ("", "-"):
            raise InputError("prepare writes a folder: name one with -o")
