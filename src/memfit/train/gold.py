"""From an input's rows to sentences and the entities that people marked in them."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace

from memfit.errors import InputError
from memfit.job.report import counted
from memfit.tables.fields import bad_row
from memfit.tables.open import Source
from memfit.tables.rows import BadRow, ReadOptions, Row
from memfit.tables.spans import SPANS
from memfit.tokenize.tag_check import TagCheck
from memfit.tokenize.tags import Form, Tag, parse_tag, spans
from memfit.train.alignment import Alignment, Span

MOST_LABELS, _LONGEST_TAG = 20_000, 128


class Gold:
    """Checks one input's tags as its rows go by, and notices their scheme; or turns its spans into words'.

    A label that is one of the model's, `known`, in another letter case is that label.
    """

    def __init__(self, known: Collection[str] = ()) -> None:
        self.labels: dict[str, str] = {}  # each with the input's first spelling of it
        self._known = {label.casefold(): label for label in known} | {label: label for label in known}
        self._check, self.alignment = TagCheck(known), Alignment()
        self._has_spans = False
        self._tags: dict[str, Tag] = {}
        self._places: dict[str, str] = {}  # by tag: its B, I and so on, if it has one
        self._openings: Counter[str] = Counter()  # the places of entities' first tags

    def rows(self, source: Source, reading: ReadOptions) -> Iterator[Row | BadRow]:
        """Each `Row` has the field `tokens`, and is one that `spans` takes."""
        for row in source.read():
            if isinstance(row, Row) and SPANS in row.fields:
                if isinstance(row.fields[SPANS], str):
                    self.alignment.leave_out(row.fields[SPANS], row.place)
                    del row
                    continue
                self._align(row)
            elif isinstance(row, Row) and (reason := self._fault(row)):
                row = bad_row(row, reason)
                if not reading.skip_bad_rows:
                    raise row.error()
            yield row
            del row
        self._check.finish()
        if reading.offsets is None:
            self.alignment.refuse_if_most_are_cut()

    def spans(self, row: Row) -> Iterator[Span]:
        if SPANS in row.fields:
            yield from row.fields[SPANS]
            return
        names = row.fields["tags"]
        for span in spans(map(self._tags.__getitem__, names)):
            self._openings[self._places[names[span[1]]]] += 1
            yield span

    @property
    def scheme(self) -> str:
        places = set(self._places.values()) - {""}
        if places & {"L", "U"}:
            return "BILOU"
        if places & {"E", "S"}:
            return "BIOES" if "B" in places or "S" in places else "IOE"
        if not places:
            return "character spans" if self._has_spans else "bare labels"
        return "IOB1" if self._openings["I"] > self._openings["B"] else "IOB2"

    def _align(self, row: Row) -> None:
        words, found = self.alignment.align(row.fields["text"] or "", row.fields[SPANS], row.place)
        row.fields = {"tokens": words, SPANS: [(self._label(name), start, end) for name, start, end in found]}
        self._has_spans = True
        if len(self.labels) > MOST_LABELS:
            raise too_many_labels(row.place)

    def _label(self, spelled: str) -> str:
        label = self._known.get(spelled) or self._known.get(spelled.casefold(), spelled)
        self.labels.setdefault(label, spelled)
        return label

    def _fault(self, row: Row) -> str | None:
        words, tags = row.fields["tokens"], row.fields["tags"]
        if words is None or tags is None:
            return f"its {'tags' if words else 'tokens'} are null: give every sentence its words and tags"
        if len(words) != len(tags):
            return (
                f"it has {counted(len(words), 'words')} and {counted(len(tags), 'tags')}: "
                "give one tag for each word"
            )
        new = set(tags).difference(self._tags)
        for name in sorted(new):
            if name.strip().lstrip("-").replace(".", "", 1).isdecimal():
                return (
                    f"its tag {name[:20]!r} is a number ({_word_of(name, row)}), which does not say where an "
                    "entity starts: write tags as names such as O and B-PER, or name their column with "
                    "--tag-column"
                )
            if not name.strip() or len(name) > _LONGEST_TAG:
                return (
                    f"it has a tag that is blank or over {_LONGEST_TAG} characters long "
                    f"({_word_of(name, row)}): repair it"
                )
        if fault := self._check.fault(row, tags):
            return fault
        for name in sorted(new):
            self._learn(name, self._check.form)
            if len(self.labels) > MOST_LABELS or len(self._tags) > 4 * MOST_LABELS + 1:
                raise too_many_labels(row.place)
        return None

    def _learn(self, name: str, form: Form | None) -> None:
        tag, place = parse_tag(name.strip(), form), ""
        if tag.label:
            tag = replace(tag, label=self._label(tag.label))
            place = "" if form == "bare" else name.strip()[-1 if form == "suffix" else 0].upper()
        self._tags[name], self._places[name] = tag, place


def _word_of(tag: str, row: Row) -> str:
    at = row.fields["tags"].index(tag)
    return f"word {at + 1}, {row.fields['tokens'][at][:20]!r}"


def too_many_labels(place: str, flag: str = "--tag-column") -> InputError:
    return InputError(
        f"{place}: there are more than {MOST_LABELS:,} labels, so this may be the wrong column: "
        f"name the right one with {flag}"
    )
