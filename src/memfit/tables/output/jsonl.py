"""JSON lines: the row's own keys in its own order, then the result."""

from typing import Any

from memfit.job.output.packaging import Emit
from memfit.tables.output.contract import Format, refuse_clash
from memfit.tables.output.spelling import as_json, is_small, json_pieces, settle
from memfit.tables.rows import Row


class JsonLines(Format):
    input_format = "jsonl"

    def write(self, row: Row, result: Any, emit: Emit) -> None:
        refuse_clash(self.result, row.cells, row)
        line = {**row.cells, self.result.name: settle(result, self.result)}
        if is_small(row, result, self.result):
            emit(as_json(line) + b"\n")
            return
        for piece in json_pieces(line):
            emit(piece)
        emit(b"\n")
