"""CSV: UTF-8, commas, a header, and no cell that a spreadsheet would run."""

import re
from collections.abc import Mapping
from typing import Any, Final

import numpy as np

from memfit.job.output.packaging import Emit
from memfit.tables.output.contract import Format, Style
from memfit.tables.output.spelling import as_json, is_small, settle, text_pieces, utf8
from memfit.tables.rows import Row

_FORMULA_STARTS: Final = ("=", "+", "-", "@", "\t", "\r")
# With either decimal mark, since much of the world saves -1,5. A sign alone is a usual "no value".
_NUMBER: Final = re.compile(r"[+-](?:(?:[0-9]++(?:[.,][0-9]*+)?|\.[0-9]++)(?:[eE][+-]?[0-9]++)?%?)?")
# Semicolons and tabs too: a spreadsheet that splits on them would find a new cell, perhaps a formula.
_NEEDS_QUOTES: Final = re.compile(rb'[",\r\n;\t]')
_WHOLE_CELL_CHARS: Final = 4096


class Csv(Format):
    needs_columns = True
    input_format = "csv"

    def __init__(self, style: Style) -> None:
        super().__init__(style)
        self._raw = style.raw_csv
        self._names: tuple[str, ...] = ()

    def begin(self, columns: Mapping[str, Any]) -> None:
        super().begin(columns)
        self._names = tuple(columns)

    def header(self) -> bytes:
        return b",".join(map(self._cell, (*self._names, self.result.name))) + b"\n"

    def write(self, row: Row, result: Any, emit: Emit) -> None:
        values = [*map(row.cells.get, self._names), settle(result, self.result)]
        if is_small(row, result, self.result):
            # Readers skip a blank line, so a lone empty cell is quoted.
            emit((b",".join(map(self._cell, values)) or b'""') + b"\n")
            return
        for index, value in enumerate(values):
            if index:
                emit(b",")
            if _is_short(value):
                emit(self._cell(value) or (b"" if self._names else b'""'))
                continue
            emit(b"\"'" if self._escapes(value) else b'"')
            for piece in text_pieces(value):
                emit(piece.replace(b'"', b'""'))
            emit(b'"')
        emit(b"\n")

    def _cell(self, value: Any) -> bytes:
        if value is None:
            return b""
        if isinstance(value, str):
            text = utf8("'" + value if self._escapes(value) else value)
        elif type(value) is int or type(value) is float:
            return repr(value).encode()
        elif isinstance(value, list | dict | np.ndarray):
            text = as_json(value)
        else:
            text = b"".join(text_pieces(value))
            # A negative duration, or base64 that starts with a plus; but -inf is a number.
            if not isinstance(value, np.floating) and self._escapes(text.decode()):
                text = b"'" + text
        return b'"%s"' % text.replace(b'"', b'""') if _NEEDS_QUOTES.search(text) else text

    def _escapes(self, value: Any) -> bool:
        """Whether the cell gets an apostrophe. If so, it is counted."""
        if isinstance(value, bytes):
            value = next(text_pieces(value[:96]), b"").decode()
        is_formula = (
            isinstance(value, str)
            and value.startswith(_FORMULA_STARTS)
            and not self._raw
            and not _NUMBER.fullmatch(value)
        )
        self.escaped += is_formula
        return is_formula


def escaped_note(count: int, target: str) -> str:
    return (
        f"cells of {target} that a spreadsheet would run as formulas got a leading apostrophe ({count:,} of "
        "them); --raw-csv, or any other format, leaves them as they were"
    )


def _is_short(value: Any) -> bool:
    if isinstance(value, str | bytes):
        return len(value) <= _WHOLE_CELL_CHARS
    return not hasattr(value, "__len__")
