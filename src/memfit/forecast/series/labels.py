"""A series' name as people see it."""

import unicodedata
from typing import Final

# Zero-width spaces, soft hyphens, marks of direction and NULs. The joiners change how a word looks, and stay.
_UNSEEN: Final = dict.fromkeys(map(ord, "\0\xad\u200b\u200e\u200f\u202a\u202b\u202c\u2060\ufeff"))


def as_seen(name: str) -> str:
    """Names that look alike are equal: any run of spaces is one, and an accent is part of its letter."""
    if name.isascii() and name.isprintable() and " " not in name:
        return name
    return " ".join(unicodedata.normalize("NFC", name.translate(_UNSEEN)).split())
