"""From words' tags to entities, in any of IOB1, IOB2, BIOES and BILOU, or with bare labels."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Final, Literal, get_args

Form = Literal["prefix", "bare", "suffix", "lone"]  # B-PER, PER, PER-B, and B for entities of one kind
OUTSIDE: Final = frozenset({"O", "o", "-", "_"})  # spaCy writes - for a word that it could not align
UNNAMED: Final = re.compile(r"LABEL_[0-9]+")  # what transformers calls a tag that was given no name

_FORMS: Final[tuple[Form, ...]] = get_args(Form)  # a tie goes to the first
# b-per is a tag, and e_mail a label.
_PREFIX: Final = re.compile(
    r"(?=[BIESLUM]_|[BI][:. ].|.-)(?P<place>(?ai:[BIESLUM])).(?P<label>.*)", re.DOTALL
)
_SUFFIX: Final = re.compile(r"(?P<label>.+)(?:-|_(?=[A-Z]))(?P<place>(?ai:[BIESLUM]))")
_LONE: Final = re.compile(r"(?P<place>(?ai:[BIESLUM]))(?P<label>)")


@dataclass(frozen=True, slots=True)
class Tag:
    label: str | None  # None outside an entity
    opens: bool = False  # never continues the word before
    closes: bool = False  # is never continued


def parse_tags(names: Iterable[str]) -> list[Tag]:
    """All the tags of one model or file. Only together do they say whether TYPE_I is a label or a suffix."""
    names = list(names)
    form = usual_form(names)
    return [parse_tag(name, form) for name in names]


def parse_tag(name: str, form: Form | None) -> Tag:
    if name in OUTSIDE:
        return Tag(None)
    match = (form == "suffix" and _SUFFIX.fullmatch(name)) or _PREFIX.fullmatch(name) or _LONE.fullmatch(name)
    if not match:
        return Tag(name)
    place = match["place"].upper()
    return Tag(match["label"] or "_", opens=place in "BSU", closes=place in "ELSU")


def forms_of(name: str) -> list[Form]:
    """How a tag other than O can be read. E-MAIL-B has two forms."""
    marked: dict[Form, re.Pattern[str]] = {"prefix": _PREFIX, "suffix": _SUFFIX, "lone": _LONE}
    return [form for form, pattern in marked.items() if pattern.fullmatch(name)] or ["bare"]


def usual_form(names: Iterable[str]) -> Form | None:
    """The form that most of these tags have; None if they are all O."""
    counts = Counter(form for name in names if name not in OUTSIDE for form in forms_of(name))
    return max(_FORMS, key=counts.__getitem__) if counts else None


def has_newer_spelling(names: Sequence[str]) -> bool:
    """Whether the first release took some of these tags for bare labels."""
    return usual_form(names) == "suffix" or any(re.fullmatch(r"[-_]|[BI][:. ].+", name) for name in names)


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


def iob2_sources(names: Sequence[str]) -> dict[str, list[int]]:
    """For each IOB2 tag, the numbers of a model's own tags that stand for it: B-X and S-X both open an X.

    A label that is no entity's is left out: [PAD] among B- and I-, or a bare one in a model with no O.
    """
    form, sources = usual_form(names), dict[str, list[int]]()
    if form == "bare" and OUTSIDE.isdisjoint(names):
        return {}
    tags = parse_tags(names)
    own = [at for at, name in enumerate(names) if tags[at].label and form in forms_of(name)]
    for at in own:
        sources.setdefault(f"{'B' if tags[at].opens else 'I'}-{tags[at].label}", []).append(at)
    for tag, numbers in list(sources.items()):  # a scheme may have only one of the two
        sources.setdefault(f"{'I' if tag[0] == 'B' else 'B'}{tag[1:]}", numbers)
    outside = [at for at, tag in enumerate(tags) if tag.label is None]
    return ({"O": [names.index("O")] if "O" in names else outside} if outside else {}) | sources
