"""What the reader tests share: options, and reading an input to a list."""

from pathlib import Path

from memfit.tables.open import open_source
from memfit.tables.rows import BadRow, InputColumn, ReadOptions, Row

TEXT = ((InputColumn("text", "text", "--text-column"),),)
NER = (*TEXT, (InputColumn("tokens", "tokens", "--text-column", words=True),))
QA = (
    (
        InputColumn("question", "question", "--question-column"),
        InputColumn("context", "context", "--context-column"),
    ),
)


def write(folder: Path, name: str, content: str | bytes) -> Path:
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(*inputs, wanted=TEXT, large_row_bytes=64 << 10, skip=0, **options) -> list[Row | BadRow]:
    source = open_source(inputs, ReadOptions(wanted, **options))
    try:
        return list(source.read(skip))
    finally:
        source.close()


def texts(*inputs, **options) -> list:
    """Each row's text, and for a bad row its line."""
    return [row.fields["text"] if isinstance(row, Row) else row.line for row in read(*inputs, **options)]


def cells(*inputs, **options) -> list[dict]:
    return [dict(row.cells) for row in read(*inputs, **options)]
