"""A table's first lines, cut into cells under each delimiter that it may have."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Final

from memfit.tables.formats.text_input import Sample
from memfit.tables.rows import ReadOptions

_DELIMITERS: Final = ",;\t|"
_SAMPLE_LINES: Final = 200
_SEP_LINE: Final = re.compile(r'"?sep=([^\w\r\n"\x80-\U0010ffff])"?[,;\t]*\s*\Z', re.IGNORECASE)
_NUMERIC: Final = re.compile(r"[-+−(]?[$€£]?[.,]?[0-9][0-9.,:/ '%)TZeE+-]*\Z")


@dataclass(frozen=True)
class Record:
    cells: list[str]
    first_line: int  # from 0
    last_line: int

    @cached_property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())

    @cached_property
    def reach(self) -> int:
        """The number of cells up to the last that is filled."""
        return next((at for at in range(len(self.cells), 0, -1) if self.cells[at - 1].strip()), 0)

    @cached_property
    def numeric(self) -> list[bool]:
        """Which cells are numbers or times."""
        return [bool(_NUMERIC.match(cell.strip())) for cell in self.cells]

    def fits(self, header: "Record") -> bool:
        return self.reach <= len(header.cells) and len(self.cells) >= header.reach


class Readings:
    def __init__(self, sample: Sample, usual: str, options: ReadOptions) -> None:
        self.lines = [line.decode(errors="surrogateescape") for line in islice(sample.lines(), _SAMPLE_LINES)]
        self.declared = options.delimiter
        if self.lines and (sep_line := _SEP_LINE.match(self.lines[0])):
            self.declared, self.lines[0] = self.declared or sep_line[1], "\n"
        self._escape = options.escape_char or None
        delimiters = self.declared or usual + _DELIMITERS.replace(usual, "")
        self.tables = {delimiter: list(self.records(delimiter)) for delimiter in delimiters}

    def records(self, delimiter: str, start: int = 0, padded: bool = False) -> Iterator[Record]:
        """The rows that are not blank."""
        lines = self.lines[start:]
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, escapechar=self._escape)
        line = start
        try:
            for cells in reader:
                record = Record(cells, line, start + reader.line_num - 1)
                line = record.last_line + 1
                if record.filled:
                    yield record
        except csv.Error:  # a cell past the csv module's limit; the real reader has none
            return


def share_fitting(rows: list[Record], at: int) -> float:
    """Of the rows under the one at `at`, were it the header."""
    body = rows[at + 1 :]
    return sum(row.fits(rows[at]) for row in body) / len(body) if body else 1.0
