"""`memfit.json`: what a folder from `prepare` holds, and how it was made."""

import json
from pathlib import Path
from typing import Any, Final

from memfit.errors import InputError

MANIFEST_NAME: Final = "memfit.json"
FORMAT_VERSION: Final = 1

_KINDS: Final = {"task": str, "fingerprint": str, "rows": int, "files": list, "tokenizer": dict}
_AGAIN: Final = "copy the whole folder again, or run `memfit prepare --overwrite`"


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """None if `prepare` did not make the folder. Raises InputError unless its files are all whole."""
    path = folder / MANIFEST_NAME
    if not path.is_file():
        return None
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{folder} has format version {manifest['format_version']}, and this memfit reads up to "
                f"{FORMAT_VERSION}: upgrade memfit"
            )
        if wrong := [key for key, kind in _KINDS.items() if not isinstance(manifest[key], kind)]:
            raise ValueError(f"{wrong[0]} has the wrong type")
        sizes = {folder / entry["name"]: int(entry["bytes"]) for entry in manifest["files"]}
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} does not describe prepared data ({cause}): {_AGAIN}") from None
    for file, size in sizes.items():
        if file.parent != folder or not file.is_file():
            raise InputError(f"{folder} is incomplete, since {file.name} is missing: {_AGAIN}")
        if (found := file.stat().st_size) != size:
            raise InputError(f"{file} has {found:,} bytes, and was written with {size:,}: {_AGAIN}")
    return manifest
