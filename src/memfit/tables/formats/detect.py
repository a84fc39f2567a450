"""Chooses an input's reader: by --input-format, its first bytes, its name, or else its content."""

import os
import re
import stat
import sys
from contextlib import ExitStack, suppress
from typing import Final

from memfit.errors import InputError
from memfit.tables.columns import has_columns
from memfit.tables.documents import DOCUMENTS, MARKUP_ENDINGS, DocumentRule
from memfit.tables.formats import TEXT_FORMATS, open_text
from memfit.tables.formats.document import DocumentTable, starts_as_text
from memfit.tables.formats.text_input import TextInput
from memfit.tables.rows import ReadOptions
from memfit.tables.storage.find import FileFinder, FoundFile
from memfit.tables.storage.remote import locate
from memfit.tables.streams import ByteInput, InputFile, InputStream, is_descriptor, unreadable
from memfit.tables.table import Opening, Table, arrow_format

_FORMATS: Final = (*TEXT_FORMATS, DOCUMENTS, "parquet", "arrow")
_OTHER_NAMES: Final = {
    "text": "txt",
    "tab": "tsv",
    "ndjson": "jsonl",
    "jsonlines": "jsonl",
    "conllu": "conll",
    "iob": "conll",
    "iob2": "conll",
    "bio": "conll",
    "squad2": "squad",
    "tydiqa": "tydi",
    "natural-questions": "nq",
    "doccano": "jsonl",
    "prodigy": "jsonl",
    "pq": "parquet",
    "feather": "arrow",
    "ipc": "arrow",
    **dict.fromkeys(("document", *MARKUP_ENDINGS), DOCUMENTS),
}
_FROM_DOC_BIN: Final = (
    'save its documents as JSON Lines, with srsly.write_jsonl("docs.jsonl", '
    '(doc.to_json() for doc in DocBin().from_disk(PATH).get_docs(spacy.blank("xx").vocab)))'
)
_COMPRESSED: Final = re.compile(r"\.(?:gz|gzip|zst|zstd)\Z")


def open_table(
    given: object, options: ReadOptions, opening: Opening, finder: FileFinder, streams: ExitStack
) -> Table:
    """`given` is a file that `finder` found, or a caller's own table. `streams` closes what stays open."""
    format = _named_format(options.input_format)
    if not isinstance(given, FoundFile):
        return _open_arrow(given, "object", options, opening)
    if given.folder:
        from memfit.tables.formats.arrow.folder import FolderPart

        table = _open_arrow(locate(given.path), given.format, options, opening)
        return FolderPart(table, given.folder, given.partition, opening)
    data, name = open_bytes(given.path), given.path.lower()
    if name.endswith(".spacy") and data.start(1, patient=False)[0].startswith(b"x"):  # zlib's
        raise InputError(
            f"{data.name} is a binary file of spaCy's, which only spaCy can read: {_FROM_DOC_BIN}"
        )
    if given.format and given.format != DOCUMENTS:  # from an earlier opening
        with suppress(InputError):  # which may have needed a longer sample
            return TEXT_FORMATS[given.format](TextInput(data, options.encoding, patient=False), options)
    if isinstance(data, InputStream):
        streams.callback(data.close)
    format = (
        (DOCUMENTS if given.format == DOCUMENTS else format)
        or arrow_format(data.start(8, patient=False)[0])
        or _known(os.path.splitext(_COMPRESSED.sub("", name))[1])
    )
    if format == DOCUMENTS:
        return DocumentTable(data, options, isinstance(data, InputStream) or bool(_COMPRESSED.search(name)))
    if format not in ("parquet", "arrow"):
        return open_text(data, format, options)
    if isinstance(data, InputStream):  # these formats are read out of order
        return _open_arrow(data.as_file(opening.scratch), format, options, opening)
    finder.check_named_table(os.path.dirname(given.path))
    return _open_arrow(data.path, format, options, opening)


def document_rule(options: ReadOptions) -> DocumentRule | None:
    """How a folder is read as documents, if this job may read it so."""
    if (format := _named_format(options.input_format)) == DOCUMENTS:
        return DocumentRule(lambda path: starts_as_text(open_bytes(path).start(4 << 10, patient=True)[0]))
    if format is None and has_columns(options.wanted, ["path", "text"]):
        return DocumentRule(is_expected=options.expects_documents)
    return None


def _open_arrow(source: object, format: str, options: ReadOptions, opening: Opening) -> Table:
    from memfit.tables.formats.arrow import open_arrow  # pyarrow is large, and text formats do without it

    return open_arrow(source, format, options, opening)


def _known(name: str) -> str | None:
    name = name.lower().lstrip(".")
    return name if name in _FORMATS else _OTHER_NAMES.get(name)


def _named_format(name: str | None) -> str | None:
    if name is None:
        return None
    format = _known(_COMPRESSED.sub("", name))
    if format is None:
        raise InputError(f"--input-format {name} is not known: use one of {', '.join(_FORMATS)}")
    return format


def open_bytes(path: str) -> ByteInput:
    if path == "-":
        if getattr(sys.stdin, "buffer", None) is None:
            raise InputError("there is no standard input to read: name a file in place of -")
        return InputStream("standard input", sys.stdin.buffer, owned=False)
    name = os.fsencode(path).decode(errors="replace")  # a name that is not UTF-8 must still be printable
    try:
        if stat.S_ISREG(locate(path).stat().st_mode) and not is_descriptor(path):
            return InputFile(name, locate(path).absolute())
        return InputStream(name, open(path, "rb", buffering=0), owned=True)
    except OSError as error:
        raise unreadable(name, error) from None
