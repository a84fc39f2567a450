"""From words' tags to entities, in any of IOB1, IOB2, BIOES and BILOU, or with bare labels."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Tag:
    label: str | None  # None outside an entity
    opens: bool = False  # never continues the word before
    closes: bool = False  # is never continued


def parse_tags(names: Iterable[str]) -> list[Tag]:
    return [_parse(name) for name in names]


def _parse(name: str) -> Tag:
    if name in ("O", "o"):
        return Tag(None)
    # A lone B or I marks entities of one unnamed kind.
    place = name[:1] if name[1:2] == "_" else name[:1].upper()  # b-per is a tag, and e_mail a label
    if place in tuple("BIESLUM") and name[1:2] in ("-", "_", ""):
        return Tag(name[2:] or "_", opens=place in "BSU", closes=place in "ELSU")
    return Tag(name)


def continues(previous: Tag, tag: Tag) -> bool:
    """Whether a word joins the entity of the word before. A stray I- starts one, as in conlleval."""
    return tag.label is not None and tag.label == previous.label and not tag.opens and not previous.closes


def spans(tags: Iterable[Tag]) -> Iterator[tuple[str, int, int]]:
    """Each entity's label, first word and end."""
    previous, start, end = Tag(None), 0, 0
    for tag in tags:
        if not continues(previous, tag):
            if previous.label is not None:
                yield previous.label, start, end
            start = end
        previous, end = tag, end + 1
    if previous.label is not None:
        yield previous.label, start, end


def iob2_names(labels: Iterable[str]) -> list[str]:
    """The tags that memfit trains, by their numbers: O, then B and I of each label."""
    return ["O", *(f"{place}-{label}" for label in labels for place in "BI")]
