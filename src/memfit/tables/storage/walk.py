"""Walks folders and patterns one entry at a time. `glob` and `os.walk` hold all of a folder's names."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final, TypeAlias

from memfit.job.cloud.urls import is_object_url
from memfit.tables.storage.listing import Listing
from memfit.tables.storage.remote import ObjectPath, is_folder, is_there
from memfit.tables.streams import unreadable

WILDCARD: Final = re.compile(r"[*?[]")
_Entry: TypeAlias = os.DirEntry[str] | ObjectPath


def descendants(
    folder: str, enters: Callable[[str], bool] = lambda folder: True
) -> Iterator[tuple[str, _Entry]]:
    """Files and folders, through links and in no order, apart from names that start with a dot."""
    for path, entry in _entries(folder, shows_hidden=False):
        yield path, entry
        if (_leads_down(path) if entry.is_symlink() else entry.is_dir()) and enters(path):
            yield from descendants(path, enters)


def matches(pattern: str, scratch: Path | None) -> Iterator[str]:
    """By the rules of `glob`, sorted, each once. What is in a matched folder is left to that folder."""
    found = Listing(scratch)
    for name in filter(None, _expand(os.path.expanduser(pattern))):
        found[name] = name
    home, is_covered = None, False
    for name in found:
        if "**" in pattern and home != (folder := os.path.dirname(name.rstrip(os.sep))):
            home = folder
            is_covered = any(above in found or os.path.join(above, "") in found for above in _upwards(home))
        if not is_covered:
            yield name


def _expand(pattern: str) -> Iterator[str]:
    head, tail = os.path.split(pattern)
    for folder in _expand(head) if head != pattern and WILDCARD.search(head) else [head]:
        if tail == "**":
            if is_folder(folder or os.curdir):
                yield os.path.join(folder, "")
                yield from (path for path, _ in descendants(folder))
        elif WILDCARD.search(tail):
            is_match, shows_hidden = re.compile(fnmatch.translate(tail)).match, tail.startswith(".")
            entries = _entries(folder, shows_hidden, WILDCARD.split(tail)[0])
            yield from (path for path, entry in entries if is_match(entry.name))
        elif is_there(path := os.path.join(folder, tail)):
            yield path


def _leads_down(link: str) -> bool:
    """A link back to a folder on the way here would give the same files again and again."""
    if not os.path.isdir(link):
        return False
    target, way = os.path.realpath(link), _upwards(os.path.dirname(os.path.abspath(link)))
    return not any(Path(os.path.realpath(folder)).is_relative_to(target) for folder in way)


def _entries(folder: str, shows_hidden: bool, start: str = "") -> Iterator[tuple[str, _Entry]]:
    """Only names with that `start` are wanted, and in a bucket no others need have been listed."""
    prefix = os.path.join(folder, "")
    if is_object_url(folder):
        shown = (one for one in ObjectPath(folder).iterdir(start) if shows_hidden or one.name[0] != ".")
        yield from ((prefix + one.name, one) for one in shown)
        return
    try:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder or os.curdir) as entries:
            for entry in entries:
                if shows_hidden or not entry.name.startswith("."):
                    yield prefix + entry.name, entry
    except OSError as error:  # `glob` passes over such a folder, and its rows would be missing
        if os.path.basename(folder) != "lost+found":
            raise unreadable(folder, error) from None


def _upwards(folder: str) -> Iterator[str]:
    while folder:
        yield folder
        folder = "" if folder == (parent := os.path.dirname(folder)) else parent
