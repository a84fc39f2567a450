"""A text's labels: from what a table's column holds to one label, or to a list of them."""

import numbers
from typing import Any, Final

from memfit.errors import spelled
from memfit.tables.cost import Unusable
from memfit.tables.kinds import SpelledNumber
from memfit.tables.printed_lists import parse_list
from memfit.tables.rows import InputColumn
from memfit.tables.spans import VERDICT, VIEW

LABEL: Final = "label"  # the role


def wanted_with_labels(
    texts: tuple[InputColumn, ...], label_column: str | None, named: bool = True
) -> tuple[tuple[InputColumn, ...], ...]:
    """For `ReadOptions.wanted`. The field `label` is a string, a list of strings, or None."""
    names = (LABEL, "labels") if label_column is None else (label_column,)
    plain = [(*texts, InputColumn(LABEL, name, spelled("label_column"), named=named)) for name in names]
    if label_column and label_column.lower() == VERDICT.column:
        return tuple(plain)
    return tuple(ask for columns in plain for ask in ((*columns, VERDICT, VIEW), columns))


def read_labels(value: Any, verdict: Any = None) -> str | list[str] | None:
    """Numbers keep their spelling: only the job knows whether they are names. Raises Unusable."""
    if verdict in ("reject", "ignore"):
        raise Unusable(f"its answer in Prodigy is {verdict}, so its class is unknown: leave such rows out")
    if isinstance(value, str) and value.lstrip().startswith("["):
        parsed = parse_list(value, "labels")
        value = value if parsed is None else parsed
    if not isinstance(value, list):
        return _label(value)
    labels = [label for label in map(_label, value) if label]
    if len(labels) < len(value):
        raise Unusable("one of its labels is blank or null: take it out of the list")
    return labels


def _label(value: Any) -> str | None:
    if isinstance(value, str):
        return value.strip().replace("\0", "\ufffd") or None
    if isinstance(value, bool):
        return "true" if value else "false"
    if value is None or value != value:  # pandas marks a missing one with NaN
        return None
    if isinstance(value, numbers.Number | SpelledNumber):
        return str(value)
    raise Unusable(
        "its label is not a name, a number or a list of those: "
        f"name the column of labels with {spelled('label_column')}"
    )
