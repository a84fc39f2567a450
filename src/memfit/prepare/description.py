"""What a prepared folder says of itself in `memfit.json`."""

import json
from dataclasses import asdict
from typing import Any

from memfit.prepare.recipe import Recipe
from memfit.tables.identity import describe
from memfit.tables.rows import ReadOptions


def stored_options(recipe: Recipe, reading: ReadOptions) -> dict[str, Any]:
    options = asdict(reading) | asdict(recipe.options) | {"max_length": recipe.max_length}
    # Turning --skip-bad-rows on lets a job that a bad row has stopped go on from where it was.
    del options["wanted"], options["skip_bad_rows"]
    del options["all_answers"], options["only_input"], options["expects_documents"]  # no flag sets these
    as_stored: dict[str, Any] = json.loads(json.dumps(options))
    return as_stored


def manifest(recipe: Recipe, reading: ReadOptions) -> dict[str, Any]:
    hub = recipe.folder.folder.hub
    return {
        "task": recipe.name,
        **{name: recipe.tally[name] for name in ("rows", "tokens", "input_rows")},
        "tokenizer": {
            "name": recipe.folder.name,
            "commit": hub and hub.snapshot.name,
            "crc32": [describe(path, whole=True)["crc32"] for path in recipe.files.paths],
            "pad_token_id": recipe.special_id("pad_token"),
            "padding_side": recipe.files.config.get("padding_side", "right"),
        },
        "options": stored_options(recipe, reading) | {"stride": recipe.stride},
        "labels": recipe.labels,
    }
