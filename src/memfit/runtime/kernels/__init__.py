"""The arithmetic of the encoder, the forecasters, the tagger and the loader. Others use only the names below.

The kernels are the C code in `native/`. They work in arrays that the caller owns, on the caller's threads and
without the GIL. A row's result is the same to the last bit whatever the other rows and the threads.
"""

from memfit.runtime.kernels.columns import FlatColumn, read_spans, take_rows, widened_dtype
from memfit.runtime.kernels.dense import Dense, dense_bytes, inner_row_bytes
from memfit.runtime.kernels.learning import AdamRates, LearningProgram, recurrence_floats
from memfit.runtime.kernels.library import DTYPES, native
from memfit.runtime.kernels.operands import (
    Attending,
    Count,
    Matrix,
    Pieces,
    RelativePositions,
    attention_room_bytes,
    input_floats,
    packed_floats,
    product_room_bytes,
)
from memfit.runtime.kernels.operations import flops_a_second, linear, pack_into, resident
from memfit.runtime.kernels.program import Indices, Program

__all__ = [  # noqa: RUF022 - grouped by use
    "DTYPES",
    "native",
    # Steps, and what they work on.
    "Program",
    "Attending",
    "Count",
    "Indices",
    "Matrix",
    "Pieces",
    "RelativePositions",
    # What they cost.
    "attention_room_bytes",
    "input_floats",
    "packed_floats",
    "product_room_bytes",
    "flops_a_second",
    # Single operations.
    "linear",
    "pack_into",
    "resident",
    # A task's head.
    "Dense",
    "dense_bytes",
    "inner_row_bytes",
    # The frozen tagger.
    "AdamRates",
    "LearningProgram",
    "recurrence_floats",
    # A loader's batches.
    "FlatColumn",
    "read_spans",
    "take_rows",
    "widened_dtype",
]
