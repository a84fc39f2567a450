"""The exports of Label Studio and spaCy whose rows are nested. Other tools write tables: see `spans.py`."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, Final

from memfit.errors import InputError
from memfit.tables.columns import Alternatives, find_column, has_columns, listed, wanted_columns
from memfit.tables.cost import Unusable
from memfit.tables.formats.json_cursor import Broken, Cursor
from memfit.tables.formats.json_rows import JsonTable
from memfit.tables.formats.qa_formats import member
from memfit.tables.formats.text_input import TextInput
from memfit.tables.rows import InputColumn, ReadOptions
from memfit.tables.spans import SPANS, asked_spans, marks_of

_FLAT: Final = ((InputColumn("text", "text", ""), InputColumn(SPANS, SPANS, "", words=True)),)
_PAIRS: Final = re.compile(rb'\s*\[\s*(?:\[\s*)?"')  # an array of them, or one on each line
_ANNOTATION: Final = re.compile(rb'"(?:result|completed_by)"\s*:')
_ANNOTATIONS: Final = ("annotations", "completions")  # the second before Label Studio 1.0
_SAMPLE_KEYS: Final = 64


def find_export(text: TextInput, wanted: Alternatives) -> str | None:
    """By the first row. To a job that reads no spans, these files are ordinary JSON."""
    if not asked_spans(wanted):
        return None
    if _PAIRS.match(text.sample.data):
        return "spacy"
    starts = _first_members(text)
    if has_columns(wanted, starts):
        return None
    for key in starts.keys() & _ANNOTATIONS:
        if starts.get("data", b"").startswith(b"{") or _ANNOTATION.search(starts[key]):
            return "label-studio"
    return "spacy" if "paragraphs" in starts else None


def _first_members(text: TextInput) -> dict[str, bytes]:
    """The first object's keys, each with the start of its value."""
    cursor, starts = Cursor([text.sample.data]), {}
    with suppress(Broken):  # the sample may end inside the object
        if cursor.peek() == b"[":
            next(cursor.items(), None)
        for key in islice(cursor.members(), _SAMPLE_KEYS):
            starts[key] = cursor.peek() and cursor.ahead(256)
            cursor.skip()
    return starts


def _text_column(text: TextInput, options: ReadOptions) -> str:
    if not (asked := asked_spans(options.wanted)):
        raise InputError(
            f"{text.name}: only train and evaluate read an annotation tool's export, and only when no "
            "column of words is named: leave out that option, or --input-format"
        )
    return asked[0].column


class LabelStudioTable(JsonTable):
    """A task is a row. What models predicted, and what annotators only drafted, is not read."""

    def __init__(self, text: TextInput, options: ReadOptions) -> None:
        self._text_key = _text_column(text, options)
        super().__init__(text, replace(options, wanted=_FLAT))

    def flattened(self, value: Any) -> dict[str, Any]:
        data = member(value, "data", dict)
        if (key := find_column(self._text_key, data, self.name, "--text-column")) is None:
            raise Unusable(
                f"its data has no {self._text_key!r}: name one of {listed(data)} with --text-column"
            )
        name = next((name for name in _ANNOTATIONS if value.get(name)), None)
        given = member(value, name, list) if name else []
        if not all(type(one) is dict for one in given):
            raise Unusable("its annotations are not objects: export the project as JSON")
        kept = [one for one in given if not (one.get("was_cancelled") or one.get("skipped"))]
        versions = [_labelled(one) for one in [one for one in kept if one.get("ground_truth")] or kept]
        if len({frozenset(mark[:3] for span in spans for mark in marks_of(span)) for spans in versions}) > 1:
            raise Unusable(
                f"the {len(versions)} annotations of task {str(value.get('id'))[:20]} differ: keep one, make "
                "one the ground truth, or export JSON-MIN, which has a row for each"
            )
        return {"text": data[key], SPANS: versions[0] if versions else None}


def _labelled(annotation: dict[str, Any]) -> list[Any]:
    """Its spans. Choices, relations and the like are passed over."""
    spans = []
    for result in member(annotation, "result", list):
        value = result.get("value") if type(result) is dict else None
        kind = next((key for key in value if key.endswith("labels")), None) if type(value) is dict else None
        if kind == "labels":
            spans.append(value)
        elif kind:
            raise Unusable(f"it has {kind[:40]}, which are not spans of a plain text: label a <Text> instead")
    return spans


def open_spacy(text: TextInput, options: ReadOptions) -> JsonTable:
    _text_column(text, options)
    if _PAIRS.match(text.sample.data):
        return _Pairs(text, replace(options, wanted=_FLAT))
    if "paragraphs" in _first_members(text):
        return _Sentences(text, replace(options, wanted=wanted_columns(None, "tags")))
    return JsonTable(text, options)  # from `Doc.to_json`


class _Pairs(JsonTable):
    """As spaCy's examples write training data: ["Nadia left", {"entities": [[0, 5, "PER"]]}]."""

    outer_array = re.compile(rb"\s*\[\s*\[")

    def flattened(self, value: Any) -> dict[str, Any]:
        if not (type(value) is list and len(value) == 2 and type(value[1]) is dict):
            raise Unusable(
                'it is not a pair such as ["Nadia left", {"entities": [[0, 5, "PER"]]}]: repair it'
            )
        spans = value[1].get(SPANS)
        if type(spans) is list:  # in this shape, offsets are taken to be Python's
            keys = "start", "end", "label"
            spans = [dict(zip(keys, one, strict=True)) if _is_triple(one) else one for one in spans]
        return {"text": value[0], SPANS: spans}


def _is_triple(span: Any) -> bool:
    return type(span) is list and len(span) == 3


class _Sentences(JsonTable):
    """spaCy 2's training files, which have tagged words. One document may hold a whole corpus."""

    is_nested = True

    def row_starts(self, cursor: Cursor) -> Iterator[int]:
        found = (None for _ in super().row_starts(cursor) for _ in _within(cursor, "paragraphs", "sentences"))
        return (number for number, _ in enumerate(found, 1))

    def flattened(self, value: Any) -> dict[str, Any]:
        tokens = member(value, "tokens", list)
        return {
            "tokens": [member(token, "orth", str) for token in tokens],
            "tags": [member(token, "ner", str) for token in tokens],
        }


def _within(cursor: Cursor, key: str, *deeper: str) -> Iterator[None]:
    """Stops before each item of the arrays that these keys lead to."""
    has_key = False
    for name in cursor.members():
        if name != key:
            cursor.skip()
            continue
        has_key = True
        for _ in cursor.items():
            yield from _within(cursor, *deeper) if deeper else (None,)
    if not has_key:
        raise Broken(f"an object has no {key!r}, which spaCy's training files have: repair it")
