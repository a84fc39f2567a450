"""Plain text: a row for each line that is not blank, in the column `text`."""

from collections.abc import Iterator
from sys import getsizeof

from memfit.tables.cost import ROW_BYTES, excerpt, release, too_large
from memfit.tables.formats.text_input import NOT_UTF8, TextInput, TextTable, TooLong
from memfit.tables.kinds import STRING
from memfit.tables.rows import BadRow, ReadOptions, Row


class PlainTable(TextTable):
    is_running_text = True

    def __init__(self, text: TextInput, options: ReadOptions) -> None:
        super().__init__(text, options)
        self.columns = {"text": STRING}

    def rows(self, limit_bytes: int, start: int = 0) -> Iterator[Row | BadRow]:
        roles, kept = tuple(self.selection.fields), self.selection.cells
        fixed_bytes = ROW_BYTES + getsizeof({"text": ""}) + 32
        name, blanks = self.name, 0
        role = roles[0] if len(roles) == 1 else None  # a dict display is several times faster
        for number, line in enumerate(self.text.lines(limit_bytes), 1):
            item: Row | BadRow
            if isinstance(line, TooLong):
                item = BadRow(name, number, "line", too_large(limit_bytes), line.start, line.size_bytes)
            elif 0xFF in line:
                item = BadRow(name, number, "line", NOT_UTF8, excerpt(line), len(line))
            elif (text := line.decode()) and not text.isspace():
                fields = {role: text} if role else dict.fromkeys(roles, text)
                held_bytes = fixed_bytes + text.__sizeof__()
                item = Row(
                    name, number, "line", fields, {"text": text} if kept else {}, held_bytes, False, len(line)
                )
                del text, fields
                if type(line) is bytearray:
                    release(line)
            else:
                blanks += 1
                del text
                continue
            if blanks > self.blank_lines:
                self.blank_lines = blanks
            yield item
            del item
        self.trailing_blank_lines = blanks - self.blank_lines
