"""How the lines of a file with a word a line are cut into cells, and which line names the columns."""

import codecs
import csv
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Final

from memfit.tables.columns import has_columns, loosely, takes_words
from memfit.tables.formats.conll_columns import MOSTLY, TAG, ConllColumns, chosen_columns, heading_role
from memfit.tables.formats.text_input import Sample
from memfit.tables.rows import ReadOptions

DOCUMENT_START: Final = b"-DOCSTART-"

_SAMPLE_LINES: Final = 2000
_MAX_TITLE_LINES: Final = 30
_MAX_WIDTH: Final = 32
_QUOTED_BYTES: Final = 32 << 10
_SEPARATORS: Final = (b"\t", b",", b";", b"|", None)
_DECLARED: Final = re.compile(rb"#\s*global\.columns\s*=")  # CoNLL-U Plus


@dataclass(frozen=True)
class ConllDialect:
    separator: bytes | None  # None for any run of spaces
    quoted: bool  # as in CSV
    escape_char: str | None
    width: int = _MAX_WIDTH
    heading_line: int = 0  # it names the columns; 0 if none does
    heading: bytes | None = None

    def cells(self, line: bytes | bytearray) -> list[Any]:
        """At most `width` + 1, without the empty ones past the last column."""
        width = self.width
        cells: list[Any] = []
        if self.quoted and 34 in line and len(line) < _QUOTED_BYTES:
            cells = self._unquoted(line) or []
        if not cells or len(cells) < width < _MAX_WIDTH:  # a word may be a lone quote
            cells = [*line.split(self.separator, width)]
        if len(cells) > width and not any(self.has_text(cell) for cell in cells[width:]):
            del cells[width:]
        elif len(cells) == width - 1 and self.separator is None and line[:1].isspace():
            cells.insert(0, b" ")  # the word is itself a space
        return cells

    def has_text(self, line: bytes | bytearray) -> bool:
        """A spreadsheet saves an empty row as its separators. One alone may be a word."""
        if not line or line.isspace():
            return False
        return self.separator is None or line[:1] != self.separator or bool(line.strip(self.separator + b" "))

    def is_misquoted(self, line: bytes | bytearray) -> bool:
        return self._unquoted(line) is None

    def _unquoted(self, line: bytes | bytearray) -> list[bytes] | None:
        text, delimiter = line.decode(errors="surrogateescape"), (self.separator or b" ").decode()
        with suppress(csv.Error):
            rows = csv.reader(
                [text], delimiter=delimiter, escapechar=self.escape_char, skipinitialspace=True, strict=True
            )
            return [cell.encode(errors="surrogateescape") for cell in next(rows)]
        return None


def find_layout(sample: Sample, options: ReadOptions) -> tuple[ConllDialect, ConllColumns]:
    """The separator is the one that gives a heading or a column of tags; failing that, tabs or spaces."""
    lines = [line.rstrip(b"\r\n") for line in islice(sample.lines(), _SAMPLE_LINES)]
    separators = [options.delimiter.encode().strip(b" ") or None] if options.delimiter else [*_SEPARATORS]
    found = []
    for separator in separators:
        layout = ConllDialect(separator, separator not in (b"\t", None), options.escape_char)
        layout, columns = _under(layout, lines, options)
        if separator and layout.width == 1 and not options.delimiter:
            continue
        if columns.headings or columns.tag_columns:
            return layout, columns
        if separator in (b"\t", None) or options.delimiter:
            found.append((layout, columns))
    return found[0]


def is_conll(sample: Sample, options: ReadOptions) -> bool:
    """For a file whose name does not say so. A table of short texts and their labels looks much the same."""
    layout, columns = find_layout(sample, options)
    texts = [ask for ask in options.wanted if not takes_words([ask])]
    first = [cell.decode(errors="replace") for cell in layout.cells(next(sample.lines(), b""))]
    if layout.separator and layout.width > 1 and has_columns(texts, (*columns.headings, *first)):
        return False
    return columns.are_unmistakable or (
        columns.is_numbered and (layout.width, layout.separator) == (10, b"\t")
    )


def _under(
    layout: ConllDialect, lines: list[bytes], options: ReadOptions
) -> tuple[ConllDialect, ConllColumns]:
    headings = tuple(map(loosely, options.column_names or ()))
    if not headings:
        layout, headings = _find_heading(layout, lines, options)
    body = lines[layout.heading_line :]
    # A line that starts with # may be a comment or a word, so it is no evidence.
    evidence = [
        line for line in body if layout.has_text(line) and not line.startswith((b"#", DOCUMENT_START))
    ]
    evidence = evidence or [line for line in body if line.startswith(b"#") and not line.startswith(b"# ")]
    if layout.heading and layout.separator == b"\t":  # spreadsheets and pandas quote, and others do not
        layout = replace(layout, quoted=not any(b'"' in line.split(b"\t") for line in evidence))
    widths = Counter(len(_filled(layout.cells(line))) for line in evidence)
    width = max(1, widths.most_common(1)[0][0] if widths else len(headings))
    if layout.separator and 1 < width < len(headings):  # the last columns may be empty in most rows
        width = len(headings)
    layout = replace(layout, width=min(width, _MAX_WIDTH - 1))
    counted, starts, after_blank = set(evidence) - {layout.heading}, set(), True
    rows: list[list[bytes]] = []
    for line in body:
        if line not in counted:
            after_blank = after_blank or not layout.has_text(line) or line.startswith(DOCUMENT_START)
        elif len(cells := layout.cells(line)) == layout.width:
            if after_blank:
                starts.add(len(rows))
            rows.append([cell.strip() for cell in cells])
            after_blank = False
    values = [list(column) for column in zip(*rows, strict=True)] or [[] for _ in range(layout.width)]
    is_regular = len(rows) + 1 >= MOSTLY * len(evidence) - (len(evidence) > 3)
    if len(headings) == layout.width - 1 and layout.heading:  # R gives its row names no heading
        headings = ("", *headings) if all(map(bytes.isdigit, values[0])) else headings
    chosen = chosen_columns(options.wanted)
    return layout, ConllColumns(
        values, headings if len(headings) == layout.width else (), starts, is_regular, chosen
    )


def _find_heading(
    layout: ConllDialect, lines: list[bytes], options: ReadOptions
) -> tuple[ConllDialect, tuple[str, ...]]:
    """The line that names the words or the tags. A title may stand above it, but no tagged word."""
    chosen, is_first = chosen_columns(options.wanted), True
    for number, line in enumerate(lines[:_MAX_TITLE_LINES], 1):
        if declared := _DECLARED.match(line):
            return layout, tuple(map(loosely, line[declared.end() :].decode(errors="replace").split()))
        if not layout.has_text(line) or line.startswith(DOCUMENT_START):
            continue
        cells = [cell.strip(b' "') for cell in _filled(layout.cells(line))]
        names = tuple(loosely(cell.decode(errors="replace")) for cell in cells)
        if line.startswith(b"#") and not (layout.separator and names[:1] == ("#",)):
            continue
        if not cells:
            continue
        if len(cells) > 1 and (TAG.match(cells[-1]) or TAG.match(cells[0]) or b"O" in cells):
            break
        roles = {heading_role(name, chosen) for name in names}
        below = [len(_filled(layout.cells(other))) for other in lines[number:][:_MAX_TITLE_LINES]]
        # Under spaces, a title is cut into words that may be headings too.
        fits = layout.separator or len(names) in below or not any(below)
        is_clear = "tokens" in roles and roles & {"tags", "sentence"}
        has_words = "tokens" in roles and layout.separator and roles & {"pos", "document"}
        # The German for day, with a bare label, is `Tag DATE`.
        is_word = heading_role(names[-1], chosen) is None and cells[-1].isupper() and not cells[0].isupper()
        is_likely = is_first and (has_words or ("tags" in roles and not is_word))
        if len(names) > 1 and fits and (is_clear or is_likely):
            return replace(layout, heading_line=number, heading=line.removeprefix(codecs.BOM_UTF8)), names
        is_first = is_first and len(names) == 1
    return layout, ()


def _filled(cells: list[bytes]) -> list[bytes]:
    while cells and not cells[-1].strip():
        cells.pop()
    return cells
