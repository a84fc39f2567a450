"""What a question-answering format provides; and SQuAD and MRQA, which count in characters."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Final, TypeAlias, TypeVar, cast

from memfit.errors import InputError
from memfit.tables.answers import (
    LIKE_ANSWERS,
    NO_ANSWER,
    answer_texts,
    answers_column,
    first_answer,
    listed_answers,
    located,
    whole_number,
)
from memfit.tables.cost import Unusable
from memfit.tables.kinds import STRING, Kind, SpelledNumber, kind_of
from memfit.tables.rows import Answer

Members: TypeAlias = dict[str, Any]
_T = TypeVar("_T")

_ANSWERS: Final = kind_of({"text": [""], "answer_start": [0]})
_TYPE_NAMES: Final = {str: "a string", int: "a whole number", list: "an array", dict: "an object"}
_READ_APART: Final = frozenset({"detected_answers", "plausible_answers"})
_NOT_WORD: Final = re.compile(r"\W+")


def member(holder: Any, key: str, kind: type[_T]) -> _T:
    value = holder.get(key) if type(holder) is dict else None
    if type(value) is kind:
        return value
    if kind is int and (number := whole_number(value)) is not None:
        return cast(_T, number)
    if value is None:
        raise Unusable(f"it has no {key!r}: add it, or name the file's format with --input-format")
    raise Unusable(f"its {key!r} is not {_TYPE_NAMES[kind]}: repair it")


def columns_of(*names: str) -> dict[str, Kind]:
    return {name: _ANSWERS if name == "answers" else STRING for name in names}


class QaFormat:
    """A record is one context with its questions, each of which is an `entry`."""

    columns: ClassVar[Mapping[str, Kind]]
    marks: ClassVar[frozenset[str]]  # keys that tell a file of this format
    keys: ClassVar[frozenset[str]]  # the record's members that are read
    names: ClassVar[Mapping[str, str]]  # the file's keys for the plain columns
    levels: tuple[str, ...] = ()  # the keys of the arrays that records lie in, from the outside

    def reads(self, key: str) -> bool:
        return key in self.keys

    def context(self, record: Members) -> str:
        return member(record, self.names["context"], str)

    def entries(self, record: Members) -> list[Any]:
        return [record]

    def answer(self, record: Members, entry: Members, context: str) -> Answer | None:
        raise NotImplementedError

    def spans(self, record: Members, entry: Members, context: str) -> list[tuple[str, int | None]] | None:
        """The text and offset of all the answers; None if the file has none to give."""
        raise NotImplementedError

    def accepted(self, record: Members, entry: Members, context: str) -> list[str] | None:
        """The texts that count as right; None if the file does not say."""
        raise NotImplementedError

    def cell(self, name: str, record: Members, entry: Members, context: str) -> Any:
        if name == "answers":
            spans = self.spans(record, entry, context)
            if spans is None:
                return None
            starts = [start if start is not None and abs(start) < 1 << 63 else None for _, start in spans]
            return {"text": [text for text, _ in spans], "answer_start": starts}
        key = self.names[name]
        value = entry.get(key, record.get(key) if name == "title" else None)
        if value is None or type(value) is str:
            return value
        if type(value) in (int, SpelledNumber):  # ids are strings, since some overflow int64
            return str(value)
        raise Unusable(f"its {key!r} is not a string: put it in quotes")


class Squad(QaFormat):
    columns = columns_of("id", "title", "context", "question", "answers")
    marks = frozenset({"data", "paragraphs"})
    keys = frozenset({"id", "title", "context", "qas", "question", "is_impossible"})
    names: ClassVar[Mapping[str, str]] = {name: name for name in columns}
    levels: tuple[str, ...] = ("data", "paragraphs")

    def reads(self, key: str) -> bool:
        return key in self.keys or bool(LIKE_ANSWERS.fullmatch(key))  # misnamed answers must be noticed

    def entries(self, record: Members) -> list[Any]:
        if "qas" in record:
            return member(record, "qas", list)
        if "question" in record:  # Hugging Face's examples keep flat rows under "data"
            return [record]
        raise Unusable(
            "it has no array of 'data', 'paragraphs' or 'qas': add one, or name the file's format "
            "with --input-format"
        )

    def answer(self, record: Members, entry: Members, context: str) -> Answer | None:
        return NO_ANSWER if entry.get("is_impossible") is True else first_answer(self._given(entry), context)

    def accepted(self, record: Members, entry: Members, context: str) -> list[str] | None:
        return [] if entry.get("is_impossible") is True else answer_texts(self._given(entry))

    def _given(self, entry: Members) -> Any:
        try:
            key = "answers" if "answers" in entry else answers_column(entry.keys() - _READ_APART, "it")
        except InputError as error:  # the reader knows the question's place
            raise Unusable(str(error)) from None
        return entry.get(key or "answers")

    def spans(self, record: Members, entry: Members, context: str) -> list[tuple[str, int | None]] | None:
        return (
            []
            if entry.get("is_impossible") is True
            else listed_answers(entry.get("answers", entry.get("answer")))
        )


class Mrqa(Squad):
    """Also SQuAD's paragraphs with no articles around them, which have no `detected_answers`."""

    columns = columns_of("id", "context", "question", "answers") | {"accepted_answers": kind_of([""])}
    marks = frozenset({"header", "qas", "context_tokens"})
    keys = frozenset({"header", "context", "qas"})
    levels = ()

    def entries(self, record: Members) -> list[Any]:
        return [] if "header" in record and "qas" not in record else member(record, "qas", list)

    def answer(self, record: Members, entry: Members, context: str) -> Answer | None:
        for text, start, end in self._detected(entry):
            # The text may be in another case than the context's, or be spaced as spaCy cut it.
            found = context[start:end] if 0 <= start < end <= len(context) else ""
            if found and (found == text or (not context.startswith(text, start) and _alike(found, text))):
                return Answer("span", start, end)
            moved = located(context, text, start)
            return Answer("span", moved.start, moved.end, mismatched=True)
        return super().answer(record, entry, context)

    def spans(self, record: Members, entry: Members, context: str) -> list[tuple[str, int | None]] | None:
        spans: list[tuple[str, int | None]] = [(text, start) for text, start, _ in self._detected(entry)]
        return spans or super().spans(record, entry, context)

    def accepted(self, record: Members, entry: Members, context: str) -> list[str] | None:
        listed = super().accepted(record, entry, context)
        return listed or list(dict.fromkeys(text for text, _, _ in self._detected(entry))) or listed

    def cell(self, name: str, record: Members, entry: Members, context: str) -> Any:
        if name == "accepted_answers":
            answers = listed_answers(entry.get("answers"))
            return answers and [text for text, _ in answers]
        if name == "id" and "qid" in entry:
            entry = {"id": entry["qid"]}
        return super().cell(name, record, entry, context)

    def _detected(self, entry: Members) -> Iterator[tuple[str, int, int]]:
        if entry.get("detected_answers") is None or entry.get("is_impossible") is True:
            return
        for answer in member(entry, "detected_answers", list):
            text = member(answer, "text", str)
            for span in member(answer, "char_spans", list):
                first, last = map(whole_number, span if type(span) is list and len(span) == 2 else ("", ""))
                if first is None or last is None:
                    raise Unusable("its 'char_spans' are not pairs of offsets, [[first, last]]: repair them")
                if text:
                    yield text, first, last + 1  # MRQA's ends are inclusive


def _alike(a: str, b: str) -> bool:
    return len(a) + len(b) < 16 << 10 and _NOT_WORD.sub("", a).casefold() == _NOT_WORD.sub("", b).casefold()
