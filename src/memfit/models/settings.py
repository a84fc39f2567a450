"""A model's JSON files, read with checks that name the file and the key."""

import json
from pathlib import Path
from typing import Any, TypeVar

from memfit.errors import InputError
from memfit.memory.sizes import MIB

T = TypeVar("T")

# Settings are parsed before there is a plan. The largest real ones list some thousands of labels.
_MAX_BYTES = 4 * MIB


def read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise InputError(f"{path} is too large to be a model's settings: check that it is the right file")
        return json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}: {error.msg}; correct it, or download it again"
        ) from None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None


class Settings:
    """One JSON object. A file that is absent reads as an empty one."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.values: dict[str, Any] = read_json(path) if path else {}
        if not isinstance(self.values, dict):
            raise InputError(f"{path} should hold a JSON object")

    def optional(self, key: str, kind: type[T]) -> T | None:
        value = self.values.get(key)
        if kind is float and type(value) is int:
            value = float(value)
        if value is not None and type(value) is not kind:
            raise InputError(f"{self.path}: {key!r} should be of type {kind.__name__}, not {value!r:.60}")
        return value

    def get(self, key: str, default: T) -> T:
        value = self.optional(key, type(default))
        return default if value is None else value

    def section(self, key: str) -> "Settings":
        """The object under `key`."""
        section = Settings(None)
        section.path, section.values = self.path, self.optional(key, dict) or {}
        return section

    def count(self, key: str, default: int | None = None) -> int:
        """A whole number above zero."""
        value = self.optional(key, int) if default is None else self.get(key, default)
        if value is None or value <= 0:
            raise InputError(f"{self.path}: {key!r} should be a number above zero, not {value!r}")
        return value
