"""The numbers of `ner`'s tags. Folders that are prepared side by side, for one model, must share them."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from memfit.errors import InputError
from memfit.job.cloud.bucket import bucket_of
from memfit.tables.manifest import read_manifest
from memfit.tables.storage.remote import ObjectPath, locate
from memfit.tokenize.tags import parse_tags

MOST_LISTED = 100  # in a message


@dataclass(frozen=True)
class Neighbour:
    folder: Path
    labels: list[str]


def neighbours(output: Path, tokenizer: str | None) -> Iterator[Neighbour]:
    """The folders of `--task ner` beside `output`; with `tokenizer`, only those that were made with it."""
    output = locate(output)
    for folder in _folders_in(output.parent):
        with suppress(OSError, InputError):  # a folder that cannot be read cannot be trained on
            manifest = folder.resolve() != output.resolve() and read_manifest(folder)
            labels = manifest and manifest.get("labels")
            if manifest and labels and tokenizer in (None, manifest["tokenizer"].get("name")):
                yield Neighbour(folder, list(map(str, labels)))


def _folders_in(home: Path) -> Iterator[Path]:
    if isinstance(home, ObjectPath):
        yield from (home / key.rpartition("/")[2] for key in bucket_of(home.url).folders(home.url.key))
        return
    with suppress(OSError), os.scandir(home) as entries:
        yield from (Path(entry.path) for entry in entries if os.path.isdir(entry))


def by_name(tags: Collection[str]) -> list[str]:
    """O first, and then by label."""
    labels = dict(zip(tags, (tag.label or "" for tag in parse_tags(tags)), strict=True))
    return sorted(tags, key=lambda tag: (labels[tag], tag))


def require_agreement(labels: list[str], others: Collection[Neighbour]) -> None:
    """One list may go on past the end of another, but no number may stand for two tags."""
    for other in others:
        for number, (own, theirs) in enumerate(zip(labels, other.labels, strict=False)):
            if own != theirs:
                every = list(dict.fromkeys((*other.labels, *labels)))
                example = ",".join(every) if len(every) <= MOST_LISTED else "O,B-PER,I-PER,..."
                raise InputError(
                    f"label {number} would be {own[:60]!r} here, and is {theirs[:60]!r} in {other.folder}, "
                    f"so one model could not use both. --labels {example} keeps that folder's numbers; "
                    "if the two are unrelated, list only this input's tags"
                )
