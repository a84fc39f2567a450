"""NumPy's .npy: a float32 matrix with a row for each input row, so that row numbers line up."""

import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from memfit.errors import InputError
from memfit.job.output.packaging import Emit
from memfit.tables.output.contract import Format, Style
from memfit.tables.output.spelling import settle
from memfit.tables.rows import Row


class Npy(Format):
    writes_columns = False
    reserved_bytes = 128  # the header, which holds the number of rows

    def __init__(self, style: Style) -> None:
        super().__init__(style)
        if self.result.shape != "vector":
            raise InputError(".npy holds only embeddings: write this task to .jsonl, .parquet or .csv")
        self._missing = np.full(self.result.dimensions, np.nan, "<f4").tobytes()

    def disk_bytes(self, rows: int, cell_bytes: int, result_bytes: int) -> int:
        return self.reserved_bytes + rows * len(self._missing)

    def begin(self, columns: Mapping[str, Any]) -> None:
        """No column is written, so none can clash."""

    def write(self, row: Row, result: Any, emit: Emit) -> None:
        emit(self._missing if result is None else settle(result, self.result).tobytes())

    def skip(self, emit: Emit) -> None:
        emit(self._missing)

    def stage(self, spool: Path, staged: Path, rows: int) -> Path:
        layout = f"{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {self.result.dimensions}), }}"
        start = b"\x93NUMPY\x01\x00" + struct.pack("<H", self.reserved_bytes - 10)
        with open(spool, "r+b") as file:
            file.write((start + layout.encode()).ljust(self.reserved_bytes - 1) + b"\n")
            file.flush()
            os.fsync(file.fileno())
        return spool
