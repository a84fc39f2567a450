"""What differs between two jobs' identities: their inputs, models and options."""

import codecs
import json
import zlib
from collections.abc import Iterable
from itertools import islice, zip_longest
from typing import Any, TypeGuard

from memfit.job.output.packaging import Json

READING = "way that memfit reads the input"  # the key of its rules, in an identity
_NAMED_FILES = 100


def condense(files: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """The first files' descriptions, and one for all the others: an identity is saved every second."""
    files = iter(files)
    named = list(islice(files, _NAMED_FILES))
    count = size_bytes = checksum = 0
    for facts in files:
        count, size_bytes = count + 1, size_bytes + facts["bytes"]
        checksum = zlib.crc32(json.dumps(facts).encode(), checksum)
    return named + [{"files": count, "bytes": size_bytes, "crc32": checksum}] * bool(count)


def _first_change(old: list[dict[str, Any]], new: list[dict[str, Any]]) -> str:
    """Which file differs between two condensed lists that are not equal."""
    before, after = next(pair for pair in zip_longest(old, new) if pair[0] != pair[1])
    facts = before if after is None or (after in old and before) else after  # a file is gone
    return str(facts.get("name", f"a file after the first {_NAMED_FILES}"))


def what_changed(old: Json, new: Json) -> str:
    """In the user's words; empty if nothing did. An option that is absent was not given."""
    changes = []
    for key in {**old, **new}:
        before, after = old.get(key) or None, new.get(key) or None
        if key == "options" and isinstance(before, dict) and isinstance(after, dict):
            changes += [
                f"--{option.lstrip('-').replace('_', '-')} "
                f"(was {_brief(before.get(option))}, now {_brief(after.get(option))})"
                for option in {**before, **after}
                if before.get(option) != after.get(option)
            ]
        elif before != after and _is_files(before) and _is_files(after):
            changes.append(f"the {key} ({_first_change(before, after)})")
        elif before != after:
            changes.append("the way that memfit runs this model" if key == "rules" else f"the {key}")
    return " and ".join(changes)


def from_version_1(old: Json, new: Json) -> Json:
    """An identity that version 1 of the state saved, with what it did not record taken from today's."""
    old = {key: condense(value) if _is_files(value) else value for key, value in old.items()}  # it listed all
    for key in ("model", "tokenizer"):  # it did not list the files used
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict) and "files" in after:
            old[key] = before | {"files": after["files"]}
    # Its jobs read Windows-1252 unasked, and now need the flag to go on.
    encoding, options = new.get("options", {}).get("encoding"), old.get("options", {})
    if encoding and not options.get("encoding") and codecs.lookup(encoding).name == "cp1252":
        old["options"] = options | {"encoding": encoding}
    return old


def _is_files(value: Any) -> TypeGuard[list[Json]]:
    return isinstance(value, list) and all(isinstance(one, dict) and "crc32" in one for one in value)


def _brief(value: Any) -> str:
    text = "not given" if value is None else repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
