"""From words' tags to entities, in any of IOB1, IOB2, BIOES and BILOU, or with bare labels."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Tag:
    label: str | None  # None outside an entity
    opens: bool = False  # never continues the word before
    closes: bool = False  # is never continued


def parse_tags(names: Iterable[str]) -> list[Tag]:
    return [_parse(name) for name in names]


def _parse(name: str) -> Tag:
    if name == "O":
        return Tag(None)
    # A lone B or I marks entities of one unnamed kind.
    if name[:1] in tuple("BIESLU") and name[1:2] in ("-", "_", ""):
        return Tag(name[2:] or "_", opens=name[0] in "BSU", closes=name[0] in "ELSU")
    return Tag(name)


def continues(previous: Tag, tag: Tag) -> bool:
    """Whether a word joins the entity of the word before. A stray I- starts one, as in conlleval."""
    return tag.label is not None and tag.label == previous.label and not tag.opens and not previous.closes
