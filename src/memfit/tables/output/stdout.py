"""JSON lines on standard output. What has gone down a pipe cannot be resumed or taken back."""

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Final

from memfit.errors import InputError
from memfit.job.output.packaging import Json, explain
from memfit.tables.output.contract import Style
from memfit.tables.output.jsonl import JsonLines
from memfit.tables.rows import BadRow, Row

_BUFFER_BYTES: Final = 64 << 10


class StandardOutput:
    needs_columns = is_parquet = False
    is_stream = writes_columns = True
    peak_bytes = escaped = 0
    folder: Path | None = None

    def __init__(self, style: Style) -> None:
        if sys.stdout is None:
            raise InputError("standard output is closed: give -o a file")
        self._format = JsonLines(style)
        self._buffer = bytearray()
        self.buffer_bytes = self.finish_bytes = self._format.buffer_bytes

    def limit_to(self, limit_bytes: int) -> None:
        """Nothing is kept."""

    def expect(self, columns: int) -> None:
        """Nothing is held for a column."""

    def disk_bytes(self, rows: int, cell_bytes: int, result_bytes: int) -> int:
        return 0

    def check(self, identity: Json | None, overwrite: bool, inputs: Iterable[Path]) -> Json | None:
        return None

    def start(self, identity: Json | None, columns: Mapping[str, Any], overwrite: bool) -> tuple[int, Json]:
        self._format.begin(columns)
        sys.stdout.flush()
        return 0, {}

    def write(self, row: Row, result: Any) -> None:
        self._format.write(row, result, self._emit)

    def reject(self, bad: BadRow) -> None:
        print(f"memfit: skipped {bad.place}: {bad.reason}", file=sys.stderr)

    def checkpoint(self, tally: Json) -> None:
        self._flush()

    def finish(self, tally: Json) -> None:
        self._flush()

    def abandon(self) -> None:
        """Nothing is saved."""

    def close(self) -> None:
        """The rows before a failure are still worth having, if they are whole."""
        del self._buffer[self._buffer.rfind(b"\n") + 1 :]
        try:
            self._flush()
        except Exception:  # the failure that brought us here is the one to report
            self._buffer.clear()

    def _emit(self, data: bytes) -> None:
        self._buffer += data
        if len(self._buffer) >= _BUFFER_BYTES:
            self._flush()

    def _flush(self) -> None:
        if not self._buffer:
            return
        data, self._buffer = memoryview(self._buffer), bytearray()
        try:
            if hasattr(sys.stdout, "buffer"):
                while data:  # under `python -u` a write may be partial
                    data = data[sys.stdout.buffer.write(data) or 0 :]
            else:  # a notebook's stdout takes only text; pieces end between characters
                sys.stdout.write(str(data, "utf-8"))
            sys.stdout.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise explain(error, "standard output", resumable=False) from error
