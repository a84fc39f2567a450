"""What a task tells a server about itself. The server's own process uses this, without numpy."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ResultTraits:
    """What bounds a row's result, so that a server can keep room for it."""

    labels: tuple[str, ...] = ()  # that a record can name
    text_bytes: int = 0  # of a record's text, if that is neither a label nor a span of the row
    records: int = 1  # unless a request asks for more; 0 if their number follows the text
    most_records: int = 0  # that a request can ask for; 0 means one for each label
    width: int = 0  # of a vector
    pooling: str = ""


@dataclass(frozen=True)
class HubDialect:
    """How huggingface_hub's InferenceClient speaks of a task."""

    parameters: Mapping[str, str] = field(default_factory=dict)  # its names, to ours
    keys: Mapping[str, str] = field(default_factory=dict)  # a record's, to its names
    # The parameters that only it has, with the values that are followed; and the value that asks for `raw`.
    choices: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    raw_choice: str = ""
    all_records: bool = False  # it expects as many as there can be, unless it says otherwise
    reads_null: bool = True  # if not, results are always `raw`
