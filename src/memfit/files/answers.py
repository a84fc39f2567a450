"""Gold answers: from what a table's `answers` column holds to an `Answer` in the row's context."""

from typing import Final

from memfit.files.rows import Wanted

ANSWER: Final = Wanted("answer", "answers", "the name 'answers'")


def wanted_with_answers(question: Wanted, context: Wanted) -> tuple[tuple[Wanted, ...], ...]:
    """For `ReadOptions.wanted`. Where an input has no answers, the field `answer` is absent or None."""
    return (question, context, ANSWER), (question, context)
