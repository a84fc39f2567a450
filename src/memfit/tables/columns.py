"""Matching the columns that a job asks for with the names that an input has."""

from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from typing import Final

from memfit.errors import InputError, spelled
from memfit.tables.rows import InputColumn

Alternatives = Sequence[Sequence[InputColumn]]

_INVISIBLE: Final = " \t\r\n\xa0\u200b\ufeff"
_TAG_COLUMNS: Final = ("tags", "ner_tags", "labels")
_LISTED_NAMES: Final = 20
_LISTED_CHARS: Final = 60


class MissingColumn(InputError):
    """An input lacks a column that the job reads."""


def wanted_columns(
    word_column: str | None, tag_column: str | None, named: bool = False
) -> tuple[tuple[InputColumn, ...], ...]:
    words = InputColumn("tokens", word_column or "tokens", "--word-column", words=True)
    names = _TAG_COLUMNS if tag_column is None else (tag_column,)
    return tuple(
        (words, InputColumn("tags", name, "--tag-column", words=True, named=named)) for name in names
    )


def loosely(name: str) -> str:
    """A name as people see it: `Text ` is `text`."""
    return name.strip(_INVISIBLE).casefold()


def find_column(column: str, names: Collection[str], where: str, flag: str) -> str | None:
    """The exact name, or else the only one that differs in case and padding."""
    if column in names:
        return column
    loose = loosely(column)
    # The length check spares folding a huge JSON key.
    matches = [name for name in names if len(name) < len(column) + 256 and loosely(name) == loose]
    if len(matches) > 1:
        fix = f"name one exactly with {flag}" if flag else "keep one"
        raise InputError(f"{where}: {listed(matches)} could each be {column!r}: {fix}")
    return matches[0] if matches else None


def find_fields(alternatives: Alternatives, names: Collection[str], where: str) -> dict[str, str] | None:
    """Role to column, for the first alternative that `names` has in full."""
    for alternative in alternatives:
        found = {w.role: find_column(w.column, names, where, w.flag) for w in alternative}
        if None not in found.values():
            for w in alternative:
                for other in filter(None, (find_column(one, names, where, "") for one in w.doubted_beside)):
                    first = alternative[0]
                    raise InputError(
                        f"{where} has both {found[w.role]!r} and {other!r}: name the one to read, as in "
                        f"{first.flag} {found[first.role]} {w.flag} {found[w.role]}"
                    )
                if w.rival and (rival := find_column(w.rival, names, where, spelled(f"{w.rival}_column"))):
                    both, alone = spelled(f"{w.rival}_column"), spelled(f"{w.role}_column")
                    raise InputError(
                        f"{where} has {rival!r} beside {found[w.role]!r}, and the model may be meant for "
                        f"pairs: give {both} {rival} to read both, or {alone} {found[w.role]} "
                        "to read that alone"
                    )
            return {role: name for role, name in found.items() if name is not None}
    return None if alternatives else {}


def has_columns(alternatives: Alternatives, names: Iterable[str]) -> bool:
    loose = set(map(loosely, names))
    return any(all(loosely(w.column) in loose for w in alternative) for alternative in alternatives)


def takes_words(alternatives: Alternatives) -> bool:
    return any(w.words for alternative in alternatives for w in alternative)


def find_kept(keep_columns: Sequence[str], names: Collection[str], where: str) -> dict[str, str]:
    """Each name in --keep-columns that this input has, to the input's own spelling of it."""
    found = {column: find_column(column, names, where, "--keep-columns") for column in keep_columns}
    return {column: name for column, name in found.items() if name is not None}


def missing_column(
    alternatives: Alternatives, names: Collection[str], where: str, hint: str = ""
) -> MissingColumn:
    absent = [
        next((w for w in alternative if not has_columns([[w]], names)), alternative[0])
        for alternative in alternatives
    ]
    columns = " or ".join(dict.fromkeys(repr(w.column) for w in absent))
    present = f"its columns are {listed(names)}" if names else "it has no columns"
    if "input_ids" in names:
        hint = (
            "; these rows are already tokenized, so read them with memfit.Loader, or give the original "
            "text files"
        )
    fix = f". Name the right one with {absent[0].flag}{hint}" if absent[0].flag else ""
    return MissingColumn(f"{where} has no column {columns}; {present}{fix}")


def listed(names: Collection[str]) -> str:
    shown = ", ".join(repr(name[:_LISTED_CHARS]) for name in islice(names, _LISTED_NAMES))
    return shown + (" and more" if len(names) > _LISTED_NAMES else "")
