"""Entities as spans of a text: from what `predict` and annotation tools write in a column, to `TextMark`s."""

import re
from typing import Any, Final

from memfit.tables.answers import whole_number
from memfit.tables.columns import Alternatives, wanted_columns
from memfit.tables.cost import VALUE_BYTES, Unusable
from memfit.tables.offsets import TextMark, in_characters, misquoted
from memfit.tables.printed_lists import parse_nested
from memfit.tables.rows import InputColumn

SPANS: Final = "entities"  # the role, and the column that `predict` adds
LONGEST_LABEL: Final = 126

# Why a row says nothing of its text's entities. Such a reason stands in the field in place of the marks.
_UNMARKED: Final = "null for spans, or no annotation that was kept ([] means that a text has no entity)"
_REFUSED: Final = "the answer reject or ignore"
_BINARY: Final = "a yes or no to one entity, which leaves the others unmarked"

_OTHER_COLUMNS: Final = ("ents", "spans", "label", "labels")  # spaCy's, Prodigy's, and doccano's
VERDICT, VIEW = InputColumn("verdict", "answer", ""), InputColumn("view", "_view_id", "")  # Prodigy's
_ANNOTATION: Final = InputColumn("annotation", "annotation_id", "")  # in Label Studio's flat exports
_SHAPE: Final = (
    'its spans must be [{"start": 0, "end": 5, "label": "PER"}] or [[0, 5, "PER"]], in JSON if they are a '
    "cell of text; --tag-column names another column, and --task classify reads it as classes"
)
_ESCAPED_FORMULA: Final = re.compile(r"'[-=+@\t\r]")  # as `output/csv.py` writes a text
# It matches at least once for each word that a tagger makes.
_WORD_OR_LESS: Final = re.compile(r"[^\W\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]+|\S")
_SHORT_CHARS: Final = 256


def wanted_entities(
    word_column: str | None, tag_column: str | None, text_column: str | None
) -> tuple[tuple[InputColumn, ...], ...]:
    """For `ReadOptions.wanted`: words with their tags, or else a text with spans."""
    tagged = wanted_columns(word_column, tag_column, named=True) if text_column is None else ()
    if word_column is not None:
        return tagged
    text = InputColumn("text", text_column or "text", "--text-column")
    names = (SPANS, *_OTHER_COLUMNS) if tag_column is None else (tag_column,)
    spanned: list[tuple[InputColumn, ...]] = []
    for name in names:
        # Run on an export, `predict` writes its own entities beside those that people marked.
        others = _OTHER_COLUMNS if name == SPANS and tag_column is None else ()
        spans = InputColumn(SPANS, name, "--tag-column", words=True, doubted_beside=others)
        more = (VERDICT, VIEW), (VERDICT,), (_ANNOTATION,), ()
        spanned += [(text, spans, *columns) for columns in more]
        if name == "label" and text_column is None:  # as some versions of doccano call the text
            spanned.append((InputColumn("text", "data", text.flag), spans))
    return (*tagged, *spanned)


def asked_spans(wanted: Alternatives) -> tuple[InputColumn, InputColumn] | None:
    """The columns of the text and of its spans, if the job reads those."""
    return next(((ask[0], ask[1]) for ask in wanted if len(ask) > 1 and ask[1].role == SPANS), None)


def spans_bytes(fields: dict[str, Any]) -> int:
    """The most that a row's marks take, with the words that its text will be split into."""
    text, spans = fields["text"], fields[SPANS]
    text = text if isinstance(text, str) else ""
    words = len(text) if len(text) <= _SHORT_CHARS else sum(1 for _ in _WORD_OR_LESS.finditer(text))
    marks = len(spans) if isinstance(spans, list) else spans.count(",") // 2 if isinstance(spans, str) else 0
    return text.__sizeof__() + VALUE_BYTES * (1 + words + 6 * marks)


def read_spans(fields: dict[str, Any], offsets: str | None) -> list[TextMark] | str:
    """The marks, or why the row is left out. Its text must be clean already. Raises Unusable."""
    verdict, value, text = fields.get(VERDICT.role), fields[SPANS], fields["text"] or ""
    if verdict in ("reject", "ignore"):
        return _REFUSED
    if fields.get(VIEW.role) == "ner":
        return _BINARY
    if isinstance(value, str):
        value = parse_nested(value, _SHAPE)
    if value is None or value != value:
        annotation = fields.get(_ANNOTATION.role)
        # Both tools leave the key out where nothing was marked.
        return (
            [] if verdict == "accept" or (annotation is not None and annotation == annotation) else _UNMARKED
        )
    if not isinstance(value, list):
        raise Unusable(_SHAPE)
    if not (marks := [mark for span in value for mark in marks_of(span)]):
        return marks
    if (
        _ESCAPED_FORMULA.match(text)
        and marks[0].quote
        and misquoted(text, marks)
        and not misquoted(text[1:], marks)
    ):
        fields["text"] = text[1:]
        return marks
    return in_characters(
        text, marks, offsets, any(type(span) is not dict or "start" not in span for span in value)
    )


def marks_of(span: Any) -> list[TextMark]:
    """Label Studio lets a span have several labels, and Prodigy lets one be refused. Raises Unusable."""
    if isinstance(span, list) and len(span) == 3:
        (start, end, labels), quote = span, None
    elif isinstance(span, dict):
        if span.get("answer") in ("reject", "ignore"):
            return []
        start, end = (span.get(key, span.get(f"{key}_offset")) for key in ("start", "end"))
        labels, quote = span.get("label", span.get("labels", span.get("entity_group"))), span.get("text")
    else:
        raise Unusable(_SHAPE)
    start, end = whole_number(start), whole_number(end)
    if start is None or end is None:
        raise Unusable(_SHAPE)
    if not 0 <= start <= end:
        raise Unusable(
            f"it has a span from {start} to {end}: give a start of 0 or more, and an end after the start"
        )
    labels = labels if isinstance(labels, list) and labels else [labels]
    return [
        TextMark(_label(label, start), start, end, quote if type(quote) is str else None) for label in labels
    ]


def _label(label: Any, start: int) -> str:
    name = label.strip() if isinstance(label, str) else ""
    if not (0 < len(name) <= LONGEST_LABEL and name.isprintable()):
        raise Unusable(
            f"its span at {start} has the label {str(label)[:60]!r}: give it a name, such as PER, of at most "
            f"{LONGEST_LABEL} characters"
        )
    return name
