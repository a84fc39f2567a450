"""Which columns a loader yields, and where an Arrow record batch keeps their buffers."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Final, NamedTuple

import numpy as np
import pyarrow as pa

from memfit.errors import InputError
from memfit.runtime.kernels import widened_dtype
from memfit.tables.formats.arrow import types

MODEL_COLUMNS: Final = (
    "input_ids",
    "attention_mask",
    "token_type_ids",
    "position_ids",
    "global_attention_mask",
    "decoder_input_ids",
    "decoder_attention_mask",
    "bbox",
    "pixel_values",
    "input_values",
    "input_features",
    "labels",
    "next_sentence_label",
    "sentence_order_label",
    "start_positions",
    "end_positions",
)
_LABEL_NAMES: Final = ("labels", "label", "label_ids")
_OFFSET_DTYPES: Final[dict[bool, np.dtype[Any]]] = {False: np.dtype("<i4"), True: np.dtype("<i8")}


class ArrayLevel(NamedTuple):
    """One Arrow array of a column: a list around the next level, or the values themselves."""

    node: int  # its place among a record batch's nodes
    validity: int  # its place among the buffers; its offsets or values are the next
    offsets: np.dtype[Any] | None = None  # of a list or a string
    size: int = 1  # of a fixed-size list


@dataclass(frozen=True, eq=False)
class LoaderColumn:
    name: str
    lists: tuple[ArrayLevel, ...]  # outermost first; a string is a list of bytes
    leaf: ArrayLevel
    dtype: np.dtype[Any]
    is_text: bool

    @property
    def is_sequence(self) -> bool:
        """Whether its rows are lists of numbers."""
        return bool(self.lists) and not self.is_text

    @property
    def nullable(self) -> ArrayLevel | None:
        """The one level at which a null has a meaning: no text, or a token outside every word."""
        return self.lists[-1] if self.is_text else self.leaf if self.name == "word_ids" else None

    @cached_property
    def yielded_dtype(self) -> np.dtype[Any]:
        return widened_dtype(self.dtype)


class Schema:
    """The columns that can be loaded, and the shape of the list of buffers that each record batch has."""

    def __init__(self, schema: Any) -> None:
        self.types = dict(zip(schema.names, schema.types, strict=True))
        self.nodes = self.buffers = 0
        self.views: list[int] = []  # where a view type's buffers, whose number varies, come in
        self.columns: dict[str, LoaderColumn] = {}
        for field in schema:
            if column := _describe(field.name, field.type, self.nodes, self.buffers):
                self.columns[field.name] = column
            self._count(field.type)

    def _count(self, type: Any) -> None:
        type = types.stored(type)
        self.nodes += 1
        no_validity = pa.types.is_null(type) or pa.types.is_union(type) or pa.types.is_run_end_encoded(type)
        self.buffers += 2 if types.is_view(type) else type.num_buffers - no_validity
        if types.is_view(type):
            self.views.append(self.buffers)
        for child in types.children(type):
            self._count(child)

    def choose(self, folder: object, asked: Sequence[str] | None) -> dict[str, LoaderColumn]:
        """By the name that each is yielded under."""
        stored = {name: name for name in self.types}
        if label := next((name for name in _LABEL_NAMES if name in stored), None):
            stored["labels"] = label
        has = f"it has {', '.join(self.types)}"
        if asked is None:
            asked = [name for name in MODEL_COLUMNS if name in stored]
            if label and not (label in self.columns and not self.columns[label].is_text):
                asked.remove("labels")
                warnings.warn(
                    f"{folder}: the column {label!r} holds {self.types[label]}, which no model takes, and is "
                    "left out: turn it into numbers, or ask for it with columns=[...]",
                    stacklevel=5,
                )
            if not asked:
                raise InputError(
                    f"{folder} has no input_ids or other column that a model takes ({has}): tokenize it with "
                    "`memfit prepare`, or name the columns with columns=[...]"
                )
        for name in asked:
            if name not in stored:
                raise InputError(f"{folder} has no column {name!r} ({has}): take it out of columns")
            if stored[name] not in self.columns:
                raise InputError(
                    f"{folder}: the column {name!r} holds {self.types[stored[name]]}, and the loader reads "
                    "numbers, strings and lists of them: cast or flatten it, or leave it out of columns"
                )
        return {name: self.columns[stored[name]] for name in asked}


def lead_column(columns: Mapping[str, LoaderColumn]) -> LoaderColumn | None:
    """The column whose values count as tokens."""
    sequences = [column for column in columns.values() if column.is_sequence]
    return min(sequences, key=lambda column: (column.name != "input_ids", column.name), default=None)


def holds_token_ids(name: str) -> bool:
    return name.endswith("input_ids")


def padding_value(name: str, pad_token_id: int | None) -> int:
    if holds_token_ids(name):
        return pad_token_id or 0
    if name in _LABEL_NAMES or name.endswith("_labels"):
        return -100
    return {"word_ids": -1, "special_tokens_mask": 1}.get(name, 0)


def _describe(name: str, type: Any, node: int, buffer: int) -> LoaderColumn | None:
    lists: list[ArrayLevel] = []
    while types.is_list(type := types.stored(type)) and not types.is_list_view(type):
        if pa.types.is_fixed_size_list(type):
            lists.append(ArrayLevel(node, buffer, size=type.list_size))
        else:
            lists.append(ArrayLevel(node, buffer, _OFFSET_DTYPES[types.is_large(type)]))
        node, buffer, type = node + 1, buffer + type.num_buffers, type.value_type
    if types.is_text(type) and not types.is_view(type):
        lists.append(ArrayLevel(node, buffer, _OFFSET_DTYPES[types.is_large(type)]))
        return LoaderColumn(
            name, tuple(lists), ArrayLevel(node, buffer + 1), np.dtype(np.uint8), is_text=True
        )
    dtype = np.dtype(np.bool_) if pa.types.is_boolean(type) else types.number_dtype(type)
    return (
        None
        if dtype is None
        else LoaderColumn(name, tuple(lists), ArrayLevel(node, buffer), dtype, is_text=False)
    )
