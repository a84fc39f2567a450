"""A list in a cell of text: JSON, or as Python or numpy prints one, which `to_csv` in pandas writes."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any, Final

from memfit.tables.cost import Unusable

_VALUE: Final = r"""'(?:[^'\\\n]++|\\.)*+'|"(?:[^"\\\n]++|\\.)*+"|-?[0-9]++(?:\.[0-9]*+)?"""
_ITEM: Final = rf"(?:np\.\w+\((?:{_VALUE})\)|{_VALUE})"  # numpy 2 prints np.str_('a') in a list
_VALUES: Final = re.compile(rf"(?:np\.\w+\()?({_VALUE})")
# Python's own parser would join numpy's ['a' 'b'] into one word, and take hundreds of bytes a character.
_LIST: Final = re.compile(
    rf"\s*[\[(]\s*{_ITEM}(?:(?:\s*,\s*{_ITEM})++|(?:\n? ++{_ITEM}|\r\n ++{_ITEM})*+)\s*,?\s*[\])]\s*"
)
_PRINTED_CHARS: Final = 2 << 10  # Python's parser takes some hundreds of bytes for each
_SHORTENED: Final = re.compile(r"""['"0-9]\s+\.\.\.\s+['"0-9]""")


def parse_list(cell: str, role: str) -> object:
    """Numbers keep their spelling. None if the cell is none of these."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell, parse_int=str, parse_float=str, parse_constant=str, strict=False)
    if _LIST.fullmatch(cell):
        with suppress(SyntaxError, ValueError):
            return [_unquoted(match[1]) for match in _VALUES.finditer(cell)]
    if _SHORTENED.search(cell):
        raise Unusable(
            f"its {role} were cut short with ... when numpy printed them: save the table as JSON or Parquet"
        )
    return None


def _unquoted(value: str) -> str:
    if "\\" not in value:
        return value[1:-1] if value[0] in "'\"" else value
    with warnings.catch_warnings(action="ignore"):
        return str(ast.literal_eval(value))  # one string, so nothing is run


def parse_nested(text: str, shape: str) -> Any:
    """Lists and objects in any depth; None for a blank cell. Raises Unusable with `shape`."""
    if not text.strip():
        return None
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        if len(text) > _PRINTED_CHARS:
            raise Unusable(shape) from None
    try:
        with warnings.catch_warnings(action="ignore"):
            return _printed(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise Unusable(shape) from None


def _printed(node: ast.expr | None) -> Any:
    """pandas and datasets write a cell as Python prints it: {'text': array(['a'], dtype=object)}.

    The syntax tree is only looked at; nothing is run.
    """
    match node:
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int(value))):
            return -value
        case ast.List(items) | ast.Tuple(items):
            return [_printed(item) for item in items]
        case ast.Dict(keys, values):
            return {_printed(key): _printed(value) for key, value in zip(keys, values, strict=True)}
        case ast.Call(ast.Name("array"), [ast.List() as items]):
            return _printed(items)
    raise ValueError("not a literal")
