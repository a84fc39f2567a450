"""What the reader tests share: options, and reading an input to a list."""

from pathlib import Path

from memfit.tables.open import open_source
from memfit.tables.rows import BadRow, LargeRowAhead, ReadOptions, Row, Wanted

TEXT = ((Wanted("text", "text", "--text-column"),),)
NER = (*TEXT, (Wanted("tokens", "tokens", "--text-column", words=True),))
QA = (
    (Wanted("question", "question", "--question-column"), Wanted("context", "context", "--context-column")),
)


def write(folder: Path, name: str, content: str | bytes) -> Path:
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(*inputs, wanted=TEXT, large_row_bytes=64 << 10, skip=0, **options) -> list[Row | BadRow]:
    source = open_source(inputs, ReadOptions(wanted, **options))
    try:
        return [item for item in source.read(large_row_bytes, skip) if not isinstance(item, LargeRowAhead)]
    finally:
        source.close()


def texts(*inputs, **options) -> list:
    """Each row's text, and for a bad row its line."""
    return [row.fields["text"] if isinstance(row, Row) else row.line for row in read(*inputs, **options)]


def cells(*inputs, **options) -> list[dict]:
    return [dict(row.cells) for row in read(*inputs, **options)]
