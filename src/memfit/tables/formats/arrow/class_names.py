"""The names that `datasets` gives to numbered classes. It keeps them in the schema's metadata."""

import json
from contextlib import suppress
from functools import lru_cache
from typing import Any


@lru_cache(1)  # a folder's parts all say the same
def class_names(metadata: bytes) -> dict[str, dict[int, str]]:
    """For each column that is a list of `ClassLabel`s."""
    found = {}
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        for column, feature in json.loads(metadata)["info"]["features"].items():
            item = feature[0] if isinstance(feature, list) else feature.get("feature", {})
            if isinstance(item, dict) and item.get("_type") == "ClassLabel":
                found[column] = dict(enumerate(map(str, item["names"])))
    return found


def named(numbers: Any, names: dict[int, str]) -> Any:
    """A number with no name, such as the -1 of an unlabelled row, stays a number."""
    return (
        [names.get(item, item) if type(item) is int else item for item in numbers]
        if type(numbers) is list
        else numbers
    )
