"""Plain text: a row for each line that is not blank, in the column `text`."""

from collections.abc import Iterator
from sys import getsizeof

from memfit.tables.cost import ROW_BYTES, Limits, excerpt, release
from memfit.tables.encoding import NOT_UTF8
from memfit.tables.formats.lines import TooLong, whole_lines
from memfit.tables.formats.text_input import Sample, TextInput, TextTable
from memfit.tables.kinds import STRING
from memfit.tables.rows import BadRow, LargeRowAhead, ReadOptions, Row
from memfit.tables.table import Item


class PlainTable(TextTable):
    is_running_text = True

    def __init__(self, text: TextInput, sample: Sample, options: ReadOptions) -> None:
        super().__init__(text, sample, options)
        self.columns = {"text": STRING}

    def rows(self, large_row_bytes: int, start: int = 0) -> Iterator[Item]:
        limits = Limits(self.options.max_row_bytes, large_row_bytes)
        roles, kept = tuple(self.selection.fields), self.selection.cells
        fixed_bytes = ROW_BYTES + getsizeof({"text": ""}) + 32
        lines = whole_lines(
            self.text.chunks(), self.line_ends, limits.ordinary_bytes(1), limits.max_row_bytes
        )
        name = self.name
        role = roles[0] if len(roles) == 1 else None
        number = blanks = counted = 0
        for line in lines:
            if type(line) is not bytes:
                if isinstance(line, LargeRowAhead):
                    yield line
                    continue
                if isinstance(line, TooLong):
                    number += 1
                    counted = self.count_blanks(blanks)
                    yield BadRow(name, number, "line", limits.too_long, line.start)
                    continue
            number += 1
            try:
                text: str | None = line.decode()
            except UnicodeDecodeError:  # yield outside this block, whose exception holds a copy of the line
                text = None
            if text is not None and (not text or text.isspace()):
                blanks += 1
                del text
                continue
            if blanks > counted:
                counted = self.count_blanks(blanks)
            if text is None:
                yield BadRow(name, number, "line", NOT_UTF8, excerpt(line))
            else:
                if type(line) is not bytes:
                    release(line)
                yield Row(
                    name,
                    number,
                    "line",
                    {role: text} if role else dict.fromkeys(roles, text),
                    dict.fromkeys(kept, text) if kept else {},
                    fixed_bytes + text.__sizeof__(),
                )
            del text
        self.trailing_blank_lines = blanks - counted
