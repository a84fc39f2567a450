"""From spans of characters to spans of words, with an account of all that did not fit."""

from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable

from memfit.errors import InputError
from memfit.predict.tasks.word_breaks import word_runs
from memfit.tables.offsets import TextMark

Span = tuple[str, int, int]  # a label, the first word and the end

_CUT, _OVERLAPPING, _EMPTY, _LEFT_OUT = "cut_spans", "overlapping_spans", "empty_spans", "left_out_rows"
_OUTCOMES = {
    _CUT: "widened to whole words",
    _OVERLAPPING: "dropped for overlapping a longer or earlier one",
    _EMPTY: "dropped for covering no word",
}
_ENOUGH_SPANS = 10


class Alignment:
    """One input's. The words are those that `predict` will split a text into, whatever the spans are."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()  # for the receipt
        self._spans, self._reasons = 0, Counter[str]()
        self._firsts: dict[str, str] = {}  # an example of each count and reason

    def align(self, text: str, marks: Iterable[TextMark], place: str) -> tuple[list[str], list[Span]]:
        words, starts, ends = list[str](), array("i"), array("i")
        for run, places in word_runs(text):
            words += run
            starts.extend(start for start, _ in places)
            ends.extend(end for _, end in places)

        def count(name: str, mark: TextMark, word: int | None = None) -> None:
            self.counts[name] += 1
            if name not in self._firsts:
                within = "" if word is None else f" in {words[word][:40]!r}"
                self._firsts[name] = f"{text[mark.start : mark.end][:40]!r}{within} ({place})"

        taken, spans = bytearray(len(words)), []
        # The longest first, as spaCy's `filter_spans` chooses. A span that is given twice is one span.
        distinct = {mark[:3]: mark for mark in marks}.values()
        for mark in sorted(distinct, key=lambda mark: (mark.start - mark.end, mark.start)):
            self._spans += 1
            first, end = bisect_right(ends, mark.start), bisect_left(starts, mark.end)
            if first >= end or mark.start == mark.end:
                count(_EMPTY, mark)
            elif taken.find(1, first, end) >= 0:
                count(_OVERLAPPING, mark)
            else:
                if starts[first] < mark.start or mark.end < ends[end - 1]:
                    count(_CUT, mark, first if starts[first] < mark.start else end - 1)
                taken[first:end] = b"\1" * (end - first)
                spans.append((mark.label, first, end))
        return words, sorted(spans, key=lambda span: span[1])

    def leave_out(self, reason: str, place: str) -> None:
        self.counts[_LEFT_OUT] += 1
        self._reasons[reason] += 1
        self._firsts.setdefault(reason, place)

    def refuse_if_most_are_cut(self) -> None:
        """Offsets that count something else would give a model all the same, and a useless one."""
        if self._spans >= _ENOUGH_SPANS and 2 * self.counts[_CUT] > self._spans:
            raise InputError(
                f"{self.counts[_CUT]:,} of {self._spans:,} spans cut a word, first {self._firsts[_CUT]}. "
                "Offsets must count characters from 0, and a span ends before its `end`. If they are right, "
                "give --offsets characters to widen them to whole words, or give your own words and tags"
            )

    def notes(self, where: str) -> list[str]:
        notes = [
            f"{where} has {count:,} of its {self._spans:,} spans {outcome}, first {self._firsts[name]}"
            for name, outcome in _OUTCOMES.items()
            if (count := self.counts[name])
        ]
        return notes + [
            f"{where} has {count:,} row{'s' * (count > 1)} left out for having {reason}, first at "
            f"{self._firsts[reason]}"
            for reason, count in self._reasons.items()
        ]
