"""CSV and TSV. Every cell stays a string."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Final

from memfit.errors import InputError
from memfit.tables.blocks import RowBlock
from memfit.tables.cost import VALUE_BYTES
from memfit.tables.formats.csv_header import Header, find_header
from memfit.tables.formats.csv_rows import CsvRows, pieces_of
from memfit.tables.formats.text_input import TextInput, TextTable
from memfit.tables.kinds import STRING
from memfit.tables.rows import BadRow, ReadOptions, Row
from memfit.tables.table import Selection

# Its name, its places in a pass's tables and its cell; tests/tables/test_read_memory.py measures it.
_COLUMN_BYTES: Final = 4 * VALUE_BYTES
_SCANNED_ROW_BYTES: Final = 256 << 10


class CsvTable(TextTable):
    usual_delimiter = ","

    def __init__(self, text: TextInput, options: ReadOptions) -> None:
        super().__init__(text, options)
        sample = text.sample
        self.header: Header | None = None
        self.columns = {}
        text.line_ends = b"\r\n"
        if sample.complete and not sample.data.strip():
            return
        header = find_header(sample, self.usual_delimiter, options, self.name)
        if header.has_title:
            text.note(f"{self.name}: the header is on line {header.lines}; the lines above it were skipped")
        if len(header.names) > len(header.cells) and not options.column_names:
            header = self._without_empty_columns(header)
        renamed = [name for at, name in enumerate(header.names) if [name] != header.cells[at : at + 1]]
        if renamed and not options.column_names:
            text.note(
                f"{self.name}: columns with no name, or a repeated one, became {', '.join(renamed[:8])}"
            )
        self.header, self.delimiter = header, header.delimiter
        self.columns = dict.fromkeys(header.names, STRING)
        self.buffer_bytes += _COLUMN_BYTES * len(header.names)

    def rows(self, limit_bytes: int, start: int = 0) -> Iterator[Row | BadRow]:
        if self.header:
            yield from CsvRows(self, self.header, self.text.pieces(), limit_bytes).rows()

    def blocks(self, limit_bytes: int) -> Iterator[Row | BadRow | RowBlock]:
        """The same rows, with runs of plain lines as blocks."""
        if self.header:
            yield from CsvRows(self, self.header, self.text.pieces(), limit_bytes).blocks()

    def _without_empty_columns(self, header: Header) -> Header:
        """A header may end in delimiters for no reason, or because some row, however late, is that wide."""
        sample, is_file = self.text.sample, bool(self.paths)
        if not is_file and not sample.complete and self.options.wanted:
            return header  # unseen rows may fill them; but a job that reads every column has no use for them
        width, names = len(header.cells), header.names
        scanned = TextTable(self.text, self.options)
        scanned.select(Selection({}, names[width:]))
        pieces = self.text.pieces() if is_file else pieces_of(sample.data + b"\n")
        with suppress(InputError):  # reading will report it
            for item in islice(
                CsvRows(scanned, header, pieces, _SCANNED_ROW_BYTES).blocks(), self.options.limit
            ):
                if isinstance(item, BadRow):
                    if item.size_bytes > _SCANNED_ROW_BYTES:
                        return header  # it cannot be read before the plan has made room for it
                    continue
                for at in range(width, len(names)):
                    cells = item.column(names[at]) if isinstance(item, RowBlock) else [item.cells[names[at]]]
                    width = at + 1 if "".join(cells).strip() else width
                if width == len(names):
                    break
        return replace(
            header,
            names=names[:width],
            has_unread_columns=width < len(names) and not is_file and not sample.complete,
        )


class TsvTable(CsvTable):
    usual_delimiter = "\t"
