"""What a pattern matches, by the rules of `glob`, which itself holds all the names in a folder at once."""

import fnmatch
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final

from memfit.tables.storage.listing import Listing
from memfit.tables.streams import unreadable

WILDCARD: Final = re.compile(r"[*?[]")


def matches(pattern: str, scratch: Path | None) -> Iterator[str]:
    """In sorted order, each once. What is in a matched folder is left to that folder."""
    found = Listing(scratch)
    for name in _expand(os.path.expanduser(pattern)):
        if name:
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
            if os.path.isdir(folder or os.curdir):
                yield os.path.join(folder, "")
                yield from _descendants(folder)
        elif WILDCARD.search(tail):
            is_match, shows_hidden = re.compile(fnmatch.translate(tail)).match, tail.startswith(".")
            yield from (path for path, entry in _entries(folder, shows_hidden) if is_match(entry.name))
        elif os.path.lexists(path := os.path.join(folder, tail)):
            yield path


def _descendants(folder: str) -> Iterator[str]:
    for path, entry in _entries(folder, shows_hidden=False):
        yield path
        if entry.is_dir(follow_symlinks=False) or (entry.is_symlink() and _leads_down(path)):
            yield from _descendants(path)


def _leads_down(link: str) -> bool:
    """A link back to a folder on the way here would match the same files again and again."""
    above = _upwards(os.path.dirname(os.path.abspath(link)))
    return os.path.isdir(link) and not any(os.path.samefile(link, folder) for folder in above)


def _entries(folder: str, shows_hidden: bool) -> Iterator[tuple[str, os.DirEntry[str]]]:
    prefix = os.path.join(folder, "")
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
