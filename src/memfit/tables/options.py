"""The options of every job that reads or writes tables."""

import re
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, replace
from typing import Any, Final

from memfit.errors import InputError
from memfit.job.options import (
    NAMES,
    PATH,
    SWITCH,
    TEXT,
    Options,
    ValueType,
    WritingOptions,
    argument,
    key_only,
    option,
    whole_number,
)
from memfit.memory.sizes import KIB, MIB, parse_size

DEFAULT_MAX_ROW_BYTES: Final = 4 * MIB

# Giving the flag again adds to the names.
KEPT_COLUMNS: Final = replace(NAMES, form="joined")
# A CoNLL column's number may be an int.
COLUMN_OR_NUMBER: Final = ValueType(
    lambda given, flag: TEXT.check(str(given) if type(given) is int else given, flag)
)


def _character(spelled: Mapping[str, str]) -> ValueType:
    def check(given: object, flag: str) -> object:
        if isinstance(given, str) and given.lower() in spelled:
            return spelled[given.lower()]
        if given in spelled.values() or (
            isinstance(given, str) and re.fullmatch(r'[^0-9A-Za-z\r\n\0"\x80-\U0010ffff]', given)
        ):
            return given
        raise InputError(
            f"{flag} takes one ASCII symbol other than a quote, or {next(iter(spelled))}; not {given!r}"
        )

    return ValueType(check, "CHAR")


def _column_names(given: Any, flag: str) -> object:
    names = NAMES.check(given, flag)
    # A name that was dropped would give its column's cells to the next.
    if not 0 < len(names) == len(given.split(",") if isinstance(given, str) else given):
        raise InputError(f"{flag} takes a different name for each column, not {given!r}")
    return names


def _shard(shard: object, flag: str) -> tuple[int, int]:
    spelled = "/".join(map(str, shard)) if isinstance(shard, tuple | list) else str(shard)
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", spelled)
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"{flag} {spelled} should be I/N with I from 0 to N-1, such as 0/4")
    return int(match[1]), int(match[2])


def _row_limit(given: object, flag: str) -> int:
    is_bare = (
        isinstance(given, str) and given.isascii() and given.isdecimal()
    )  # the flag's name gives the unit
    size_bytes = parse_size(f"{given}B" if is_bare else given, flag)
    if size_bytes < KIB // 4:
        raise InputError(f"{flag} {given} is too small for a row: give 256 or more")
    return size_bytes


@dataclass(frozen=True, kw_only=True)
class FormatOptions(Options):
    """input"""

    input_format: str | None = option(
        None,
        TEXT,
        "the input's format, such as csv, jsonl, txt, conll, parquet or documents (default: detected)",
        "FORMAT",
    )
    encoding: str | None = option(
        None, TEXT, "the input's encoding, such as windows-1252 (default: UTF-8, UTF-16 or UTF-32, detected)"
    )
    delimiter: str | None = option(
        None,
        _character({"tab": "\t", "\\t": "\t", "space": " "}),
        "the character between cells, or tab or space (default: detected)",
    )
    escape_char: str | None = option(  # "" says that there is none
        None,
        _character({"none": "", "\\\\": "\\"}),
        "the character that escapes a quote inside a cell (Spark writes \\), or none",
    )
    column_names: tuple[str, ...] | None = option(
        None, ValueType(_column_names, "A,B"), "the column names of a table that has no header"
    )
    limit: int | None = option(None, whole_number(), "read only the first N rows")
    shard: tuple[int, int] = option(
        (0, 1),
        ValueType(_shard, "I/N"),
        "process only shard I of N, counting from 0; forecast divides series, and the others divide rows",
    )
    max_row_bytes: int = option(
        DEFAULT_MAX_ROW_BYTES,
        ValueType(_row_limit, "SIZE"),
        "the size limit for one row (default: 4MiB, or 32MiB for `memfit prepare --task qa`)",
    )
    skip_bad_rows: bool = option(
        False, SWITCH, "skip and list bad rows instead of stopping; the job still fails if most rows are bad"
    )

    def check(self) -> None:
        super().check()
        if self.escape_char and self.escape_char in (self.delimiter or ",;\t|"):
            raise InputError(f"--escape-char {self.escape_char!r} could separate cells too: give another")


@dataclass(frozen=True, kw_only=True)
class InputOptions(FormatOptions):
    """input"""

    inputs: object = argument(
        "INPUT",
        "files, glob patterns or URLs: .txt, .csv, .tsv, .jsonl, .json or CoNLL (also as .gz or .zst), "
        ".parquet, .arrow, a datasets folder, or documents (.md, .rst, or a folder of text files); - reads "
        "stdin",
        "some",
    )


@dataclass(frozen=True, kw_only=True)
class TaggedOptions(Options):
    """input"""

    word_column: str | None = option(
        None,
        COLUMN_OR_NUMBER,
        "ner: the column of words (default: tokens). In CoNLL, its heading or its number from 1 (default: "
        "detected)",
    )
    tag_column: str | None = option(
        None,
        COLUMN_OR_NUMBER,
        "ner: the column of tags (default: tags, ner_tags or labels). In CoNLL, its heading or its number "
        "from 1 (default: detected)",
    )


@dataclass(frozen=True, kw_only=True)
class TableOutputOptions(WritingOptions):
    """output"""

    output: str = option(
        MISSING,
        PATH,
        "a .jsonl, .parquet or .csv file, .npy for embeddings, FOLDER/ for Parquet parts, or - for stdout",
        "OUTPUT",
    )
    raw_csv: bool = option(
        False, SWITCH, "do not put an apostrophe before CSV cells that a spreadsheet would run as formulas"
    )
    returns_table: bool = key_only(False, SWITCH)  # `output` is then a scratch file

    @property
    def output_name(self) -> str:
        return "the table" if self.returns_table else self.output


def input_list(inputs: object) -> list[object]:
    return list(inputs) if isinstance(inputs, list | tuple) else [inputs]
