"""Readers of text formats, and the choice among them. None of this imports pyarrow."""

from collections.abc import Callable
from functools import partial
from typing import Final

from memfit.errors import InputError
from memfit.tables.columns import has_columns, takes_words
from memfit.tables.formats.annotations import LabelStudioTable, find_export, open_spacy
from memfit.tables.formats.conll import ConllTable
from memfit.tables.formats.conll_layout import is_conll
from memfit.tables.formats.csv import CsvTable, TsvTable
from memfit.tables.formats.csv_header import looks_like_table
from memfit.tables.formats.json_rows import JsonTable, looks_like_json
from memfit.tables.formats.plain import PlainTable
from memfit.tables.formats.qa import QA_FORMATS, QaTable, find_qa_format
from memfit.tables.formats.text_input import Sample, TextInput, TextTable
from memfit.tables.rows import ReadOptions
from memfit.tables.streams import ByteInput, InputStream

TEXT_FORMATS: Final[dict[str, Callable[[TextInput, ReadOptions], TextTable]]] = {
    "txt": PlainTable,
    "csv": CsvTable,
    "tsv": TsvTable,
    "jsonl": JsonTable,
    "json": JsonTable,
    "conll": ConllTable,
    "label-studio": LabelStudioTable,
    "spacy": open_spacy,
    **{name: partial(QaTable, format=format) for name, format in QA_FORMATS.items()},
}


def open_text(source: ByteInput, format: str | None, options: ReadOptions) -> TextTable:
    """`format` is what --input-format or the input's name says, if either does."""
    try:
        return _open(TextInput(source, options.encoding, patient=False), format, options)
    except InputError:
        # The header may lie past the first sample, or a slow stream may not have sent it yet.
        return _open(TextInput(source, options.encoding, patient=True), format, options)


def _open(text: TextInput, format: str | None, options: ReadOptions) -> TextTable:
    found = format if options.input_format else _by_content(text, text.sample, format, options)
    if found != format and text.sample.data:
        text.note(f"{text.name} was read as {found}; --input-format names another format")
    table = TEXT_FORMATS[found or "txt"](text, options)
    if format == "txt" and found in ("csv", "tsv") and options.wanted:
        table.rules = ("txt-as-table",)
    return table


def _by_content(text: TextInput, sample: Sample, named: str | None, options: ReadOptions) -> str:
    if named in ("json", "jsonl") or (named is None and looks_like_json(sample)):
        return find_qa_format(text, options.wanted) or find_export(text, options.wanted) or named or "json"
    may_be_conll = (named is None and bool(options.wanted)) or (
        named in ("txt", "csv", "tsv") and takes_words(options.wanted)
    )
    if may_be_conll and is_conll(sample, options):
        return "conll"
    if named is not None and named != "txt":
        return named
    # Excel gives the name .txt to a table with tabs.
    is_lines = named == "txt" and bool(options.wanted)
    if delimiter := looks_like_table(sample, options, surely=is_lines):
        return "tsv" if delimiter == "\t" else "csv"
    if options.column_names or options.escape_char:
        return "csv"
    if is_lines:
        return "txt"
    if not options.wanted and sample.data.strip():  # every column is read, and there may be only one
        return "csv"
    if not sample.data.strip():
        return "jsonl" if sample.complete else "txt"
    if isinstance(text.source, InputStream) and has_columns(options.wanted, ["text"]):
        return "txt"
    raise InputError(
        f"cannot tell the format of {text.name}: name it with --input-format "
        f"({', '.join(TEXT_FORMATS)}, documents, parquet or arrow)"
    )
