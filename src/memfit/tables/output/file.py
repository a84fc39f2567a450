"""A file, or a folder of parts, with a row for each row of the input."""

from typing import Any

from memfit.job.output.durable import DurableOutput
from memfit.tables.output.contract import Format
from memfit.tables.rows import Row


class RowOutput(DurableOutput):
    _format: Format

    @property
    def escaped(self) -> int:
        return self._format.escaped

    def expect(self, columns: int) -> None:
        self._format.expect(columns)

    def disk_bytes(self, rows: int, cell_bytes: int, result_bytes: int) -> int:
        return self._format.disk_bytes(rows, cell_bytes, result_bytes)

    def write(self, row: Row, result: Any) -> None:
        # `_writing`, spelled out: a context manager would double the time that a row takes.
        torn, self._torn = self._torn, True
        try:
            self._format.write(row, result, self._spool.append)
        except OSError as error:
            raise self._explain(error) from error
        self._rows += 1
        self._torn = torn
