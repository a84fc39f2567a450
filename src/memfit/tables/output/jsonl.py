"""JSON lines: the row's own keys in its own order, then the result."""

from typing import Any

from memfit.job.output.packaging import Emit
from memfit.tables.output.contract import Format, refuse_clash
from memfit.tables.output.spelling import (
    WHOLE_ROW_BYTES,
    as_json,
    is_long,
    json_pieces,
    member_pieces,
    settle,
)
from memfit.tables.rows import Row


class JsonLines(Format):
    def write(self, row: Row, result: Any, emit: Emit) -> None:
        column = self.result
        refuse_clash(column, row.cells, row)
        result = settle(result, column)
        if row.held_bytes <= WHOLE_ROW_BYTES and not is_long(result, column):
            emit(as_json({**row.cells, column.name: result}) + b"\n")
            return
        emit(b"{")
        for piece in member_pieces(row.cells):
            emit(piece)
        emit((b"," if row.cells else b"") + as_json(column.name) + b":")
        for piece in json_pieces(result):
            emit(piece)
        emit(b"}\n")
