"""CSV and TSV. Every cell stays a string."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Final

from memfit.errors import InputError
from memfit.tables.blocks import RowBlock
from memfit.tables.cost import VALUE_BYTES, Limits
from memfit.tables.formats.csv_header import Header, find_header
from memfit.tables.formats.csv_pass import CsvPass
from memfit.tables.formats.text_input import Sample, TextInput, TextTable
from memfit.tables.kinds import STRING
from memfit.tables.rows import LARGE_ROW_AHEAD, ReadOptions, Row
from memfit.tables.streams import CHUNK_BYTES, InputFile
from memfit.tables.table import Item, Selection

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
            header = self._without_empty_columns(header, sample)
        renamed = [name for at, name in enumerate(header.names) if [name] != header.cells[at : at + 1]]
        if renamed and not options.column_names:
            text.note(
                f"{self.name}: columns with no name, or a repeated one, became {', '.join(renamed[:8])}"
            )
        self.header, self.delimiter = header, header.delimiter
        self.columns = dict.fromkeys(header.names, STRING)

    @property
    def buffer_bytes(self) -> int:
        return self.text.buffer_bytes + _COLUMN_BYTES * len(self.columns or ())

    def rows(self, large_row_bytes: int, start: int = 0) -> Iterator[Item]:
        if self.header is None:
            return iter(())
        limits = Limits(self.options.max_row_bytes, large_row_bytes)
        return CsvPass(self, self.header, self.text.chunks(), limits).rows()

    def blocks(self, limit_bytes: int) -> Iterator[Item | RowBlock]:
        """The same rows, with runs of plain lines as blocks."""
        if self.header is None:
            return iter(())
        limits = Limits(self.options.max_row_bytes, self.options.max_row_bytes)
        return CsvPass(self, self.header, self.text.chunks(), limits).blocks()

    def _without_empty_columns(self, header: Header, sample: Sample) -> Header:
        """A header may end in delimiters for no reason, or because some row, however late, is that wide."""
        is_file = isinstance(self.text.source, InputFile)
        if not is_file and not sample.complete and self.options.wanted:
            return header  # unseen rows may fill them; but a job that reads every column has no use for them
        data = sample.data
        start = (data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES))
        width, names = len(header.cells), header.names
        scanned = TextTable(self.text, self.options)
        scanned.select(Selection({}, names[width:]))
        limits = Limits(self.options.max_row_bytes, _SCANNED_ROW_BYTES + _COLUMN_BYTES * len(names))
        items = CsvPass(scanned, header, self.text.chunks() if is_file else start, limits).blocks()
        with suppress(InputError):  # reading will report it
            for item in islice(items, self.options.limit):
                if item is LARGE_ROW_AHEAD:
                    return header  # it cannot be read before the plan has made room for it
                for at in range(width, len(names)):
                    if isinstance(item, RowBlock):
                        width = at + 1 if "".join(item.column(names[at])).strip() else width
                    elif isinstance(item, Row) and item.cells[names[at]].strip():
                        width = at + 1
                if width == len(names):
                    break
        return replace(
            header,
            names=names[:width],
            has_unread_columns=width < len(names) and not is_file and not sample.complete,
        )


class TsvTable(CsvTable):
    usual_delimiter = "\t"
