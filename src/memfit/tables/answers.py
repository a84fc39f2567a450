"""Gold answers: from what a table's `answers` column holds to an `Answer` in the row's context."""

import re
from collections.abc import Collection
from typing import Any, Final

from memfit.errors import InputError
from memfit.tables.columns import find_column, listed
from memfit.tables.cost import Unusable
from memfit.tables.kinds import SpelledNumber
from memfit.tables.printed_lists import parse_nested
from memfit.tables.rows import Answer, InputColumn, Row

ANSWER: Final = InputColumn("answer", "answers", "the name 'answers'")
NO_ANSWER: Final = Answer("none")

LIKE_ANSWERS: Final = re.compile(
    r"(?i).{0,40}answer.{0,40}|\s*(?:ans|gold|label|output|response|span|target|ground.?truth)s?\s*"
)
_LIKE_OFFSETS: Final = re.compile("(?i)start|offset|span|index")  # they would go unread
_SHAPE: Final = (
    'its answers must be {"text": ["..."], "answer_start": [0]} or [{"text": "...", "answer_start": 0}], '
    "in JSON if they are a cell of text"
)


def wanted_with_answers(question: InputColumn, context: InputColumn) -> tuple[tuple[InputColumn, ...], ...]:
    """For `ReadOptions.wanted`. Where an input has no answers, the field `answer` is absent or None."""
    return (question, context, ANSWER), (question, context)


def answers_column(names: Collection[str], where: str) -> str | None:
    """None if the questions are unlabelled. Answers under another name would be lost, so they are refused."""
    if found := find_column(ANSWER.column, names, where, ANSWER.flag):
        return found
    alike = list(filter(LIKE_ANSWERS.fullmatch, names))
    if not any(map(_LIKE_OFFSETS.search, alike)) and (
        found := find_column("answer", alike, where, ANSWER.flag)
    ):
        return found
    if alike:
        raise InputError(
            f"{where} has {listed(alike)} but no column 'answers', so every question would be unanswerable: "
            'put the answers there, as {"text": ["..."], "answer_start": [0]}, or drop those columns'
        )
    return None


def first_answer(value: Any, context: str) -> Answer | None:
    """The first of a row's answers, which is the one that models are trained on. Raises Unusable."""
    if type(value) is list and value and type(usual := value[0]) is dict:
        text, start = usual.get("text"), usual.get("answer_start")
        if text and type(text) is str and type(start) is int:
            return located(context, text, start)
    answers = listed_answers(value)
    if answers is None:
        return None
    return located(context, *answers[0]) if answers else NO_ANSWER


def answer_texts(value: Any) -> list[str] | None:
    """All of a row's answers, wherever they are in its context. Raises Unusable."""
    answers = listed_answers(value)
    return None if answers is None else [text.replace("\0", "\ufffd") for text, _ in answers]


def listed_answers(value: Any) -> list[tuple[str, int | None]] | None:
    """Each answer's text and offset, without the empty ones by which some files mean no answer."""
    if isinstance(value, str):
        value = parse_nested(value, _SHAPE)
    if value is None or (isinstance(value, float) and value != value):
        return None
    if isinstance(value, dict):
        if "text" not in value:
            raise Unusable(_SHAPE)
        texts, starts = _as_list(value["text"]), _as_list(value.get("answer_start"))
        if starts and len(starts) != len(texts):
            raise Unusable(
                f"its answers have {len(texts)} of 'text' and {len(starts)} of 'answer_start': "
                "give each text one offset"
            )
        pairs = list(zip(texts, starts or [None] * len(texts), strict=True))
    elif isinstance(value, list):
        try:
            pairs = [(a, None) if isinstance(a, str) else (a["text"], a.get("answer_start")) for a in value]
        except (KeyError, TypeError, IndexError):
            raise Unusable(_SHAPE) from None
    else:
        raise Unusable(_SHAPE)
    return [
        (text if type(text) is str else _text(text), start if type(start) is int else _offset(start))
        for text, start in pairs
        if text is not None and text != ""
    ]


def located(context: str, text: str, start: int | None) -> Answer:
    """Where `text` is: at `start`, or else at the nearest place that has it."""
    if start is not None and start >= 0 and context.startswith(text, start):
        return Answer("span", start, start + len(text))
    if "\0" in text and "\0" not in context:  # the context has been cleaned already
        return located(context, text.replace("\0", "\ufffd"), start)
    near = min(max(start or 0, 0), len(context))
    places = [at for at in (context.rfind(text, 0, near + len(text)), context.find(text, near)) if at >= 0]
    if not places:
        return Answer("span", mismatched=True)
    found = min(places, key=lambda at: abs(at - near))
    return Answer("span", found, found + len(text), mismatched=True)


def whole_number(value: Any) -> int | None:
    """Some files quote their offsets, and pandas makes floats of a column that has a null."""
    if isinstance(value, int):
        return None if isinstance(value, bool) else value
    try:
        number = float(value)
    except (TypeError, ValueError):
        return None
    return int(number) if number.is_integer() else None


def mismatch_note(row: Row) -> str:
    question = row.fields.get("question")
    which = f"the answer to {question[:80]!r}" if isinstance(question, str) else "its answer"
    outcome = (
        "was not found in the context"
        if row.fields["answer"].start < 0
        else "was moved to where its text occurs"
    )
    return f"{row.place}: {which} is the first whose offset is wrong or missing; it {outcome}"


def _as_list(value: Any) -> list[Any]:
    if hasattr(value, "tolist"):  # Arrow's lists of numbers are arrays
        value = value.tolist()
    if isinstance(value, list):
        return value
    return [] if value is None else [value]


def _text(value: Any) -> str:
    if isinstance(value, str | int | float | SpelledNumber) and not isinstance(value, bool):
        return str(value)
    raise Unusable(f"an answer's text is not a string: {_SHAPE}")


def _offset(value: Any) -> int | None:
    number = whole_number(value)
    if number is None and value is not None and not (isinstance(value, float) and value != value):
        raise Unusable("an answer's 'answer_start' is not a whole number: give its offset in characters")
    return number
