"""TyDi QA, which counts in bytes, and Natural Questions, which counts in tokens."""

from collections.abc import Mapping
from typing import Any, ClassVar, Final, Literal, NamedTuple

from memfit.tables.answers import NO_ANSWER
from memfit.tables.cost import Unusable
from memfit.tables.formats.qa_formats import Members, QaFormat, columns_of, member
from memfit.tables.rows import Answer

_CONTINUATIONS: Final = bytes(range(0x80, 0xC0))
_BLOCK_CHARS: Final = 1024


class _Label(NamedTuple):
    """One annotator's answer, in the format's own units."""

    spans: list[tuple[int, int]]
    passage: tuple[int, int] | None
    yes_no: str

    @property
    def vagueness(self) -> int:
        return 0 if self.spans else 1 if self.yes_no != "NONE" else 2 if self.passage else 3


class _Annotated(QaFormat):
    """A whole article for each question, and an answer from each of several annotators."""

    def answer(self, record: Members, entry: Members, context: str) -> Answer | None:
        labels = self._labels(record)
        if not labels:
            return None
        best = min(labels, key=lambda label: label.vagueness)
        if best.spans:
            return self._place("span", context, *best.spans[0])
        if best.yes_no == "NONE":
            return self._place("passage", context, *best.passage) if best.passage else NO_ANSWER
        kind: Literal["yes", "no"] = "yes" if best.yes_no == "YES" else "no"
        return self._place(kind, context, *best.passage) if best.passage else Answer(kind)

    def spans(self, record: Members, entry: Members, context: str) -> list[tuple[str, int | None]] | None:
        labels = self._labels(record)
        spans: list[tuple[str, int | None]] = []
        room = 2 * len(context) + (16 << 10)  # offsets are short, and the texts that they name are not
        for span in dict.fromkeys(span for label in labels for span in label.spans):
            found = self._place("span", context, *span)
            if (room := room - (found.end - found.start)) < 0:
                raise Unusable(
                    "its answers are longer than its context: repair their offsets, or leave them out"
                )
            if found.start >= 0:
                spans.append((context[found.start : found.end], found.start))
        return spans if labels else None

    def accepted(self, record: Members, entry: Members, context: str) -> list[str] | None:
        spans = self.spans(record, entry, context)
        if not spans and any(label.spans for label in self._labels(record)):
            raise Unusable("the offsets of its answers lie outside its context: repair them")
        return None if spans is None else [text for text, _ in spans]

    def cell(self, name: str, record: Members, entry: Members, context: str) -> Any:
        if name == "answer_kind":
            answer = self.answer(record, entry, context)
            return answer and answer.kind
        return super().cell(name, record, entry, context)

    def _labels(self, record: Members) -> list[_Label]:
        if record.get("annotations") is None:
            return []
        labels = []
        for annotation in member(record, "annotations", list):
            spans, passage = self._offsets(record, annotation)
            yes_no = str(annotation.get("yes_no_answer") or "NONE").upper()
            if yes_no not in ("YES", "NO", "NONE"):
                raise Unusable("its 'yes_no_answer' is not YES, NO or NONE: repair it")
            given = [span for span in spans if span != (-1, -1)]
            labels.append(_Label(given, None if passage == (-1, -1) else passage, yes_no))
        return labels

    def _offsets(self, record: Members, annotation: Any) -> tuple[list[tuple[int, int]], tuple[int, int]]:
        """The short answers and the passage; (-1, -1) stands for none."""
        raise NotImplementedError

    def _place(self, kind: Any, context: str, start: int, end: int) -> Answer:
        raise NotImplementedError


class Tydi(_Annotated):
    columns = columns_of("id", "title", "context", "question", "answers", "answer_kind", "language", "url")
    marks = frozenset({"document_plaintext", "passage_answer_candidates"})
    names: ClassVar[Mapping[str, str]] = {
        "id": "example_id",
        "title": "document_title",
        "context": "document_plaintext",
        "question": "question_text",
        "language": "language",
        "url": "document_url",
    }
    keys = frozenset({*names.values(), "annotations", "passage_answer_candidates"})

    def _offsets(self, record: Members, annotation: Any) -> tuple[list[tuple[int, int]], tuple[int, int]]:
        index = member(member(annotation, "passage_answer", dict), "candidate_index", int)
        spans = [self._bytes(annotation["minimal_answer"])] if annotation.get("minimal_answer") else []
        if index < 0:
            return spans, (-1, -1)
        passages = member(record, "passage_answer_candidates", list)
        if index >= len(passages):
            raise Unusable(
                f"its 'candidate_index' is {index}, and it has {len(passages)} passages: repair it"
            )
        return spans, self._bytes(passages[index])

    def _bytes(self, span: Any) -> tuple[int, int]:
        return member(span, "plaintext_start_byte", int), member(span, "plaintext_end_byte", int)

    def _place(self, kind: Any, context: str, start: int, end: int) -> Answer:
        data = context[: max(end, 0)].encode()  # no fewer characters than the answer's end needs
        if not 0 <= start < end <= len(data):
            return Answer(kind, mismatched=True)
        # An offset inside a character is widened to take it in.
        cuts_first, cuts_last = (at < len(data) and data[at] in _CONTINUATIONS for at in (start, end))
        first = len(data[:start].translate(None, _CONTINUATIONS))
        last = first + len(data[start:end].translate(None, _CONTINUATIONS))
        return Answer(kind, first - cuts_first, last, cuts_first or cuts_last)


class NaturalQuestions(_Annotated):
    columns = columns_of("id", "title", "context", "question", "answers", "answer_kind", "url")
    marks = frozenset({"document_text", "document_html", "document_tokens", "long_answer_candidates"})
    names: ClassVar[Mapping[str, str]] = {
        "id": "example_id",
        "title": "document_title",
        "context": "document_text",
        "question": "question_text",
        "url": "document_url",
    }
    keys = frozenset({*names.values(), "annotations", "document_tokens"})

    def context(self, record: Members) -> str:
        if "document_text" in record or "document_tokens" not in record:
            return super().context(record)
        return joined_tokens(member(record, "document_tokens", list))

    def _offsets(self, record: Members, annotation: Any) -> tuple[list[tuple[int, int]], tuple[int, int]]:
        spans = [self._tokens(span) for span in member(annotation, "short_answers", list)]
        return spans, self._tokens(member(annotation, "long_answer", dict))

    def _tokens(self, span: Any) -> tuple[int, int]:
        return member(span, "start_token", int), member(span, "end_token", int)

    def _place(self, kind: Any, context: str, start: int, end: int) -> Answer:
        first = _after_tokens(context, 0, start) if 0 <= start < end else None
        if first is not None and first > len(context):
            first = None
        after = None if first is None else _after_tokens(context, first, end - start)
        if first is None or after is None:
            return Answer(kind, mismatched=True)
        return Answer(kind, first, after - 1)


def joined_tokens(tokens: list[Any]) -> str:
    """Natural Questions' original tokens as the text of its simplified files."""
    try:
        return " ".join([token["token"].replace(" ", "_") for token in tokens])
    except (KeyError, TypeError, AttributeError):
        raise Unusable("one of its 'document_tokens' has no string under 'token': repair it") from None


def _after_tokens(text: str, at: int, count: int) -> int | None:
    """Where the token starts that comes `count` after the one at `at`, as if a space ended the text."""
    while at <= len(text):
        spaces = text.count(" ", at, at + _BLOCK_CHARS)
        if spaces >= count:
            block = text[at : at + _BLOCK_CHARS]
            return at + len(block) - len(block.split(" ", count)[-1])
        count -= spaces
        at += _BLOCK_CHARS
    return len(text) + 1 if count == 1 else None
