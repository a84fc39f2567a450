"""Precision, recall and F1 of whole entities and of classes, counted as a stream."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from memfit.train.alignment import Span
from memfit.train.distributed.process_group import ProcessGroup

_FIGURES = ("precision", "recall", "f1")


class Scores:
    def __init__(self) -> None:
        self.marked, self._found, self._right = Counter[str](), Counter[str](), Counter[str]()

    def add(self, marked: Iterable[Span], found: Iterable[Span]) -> None:
        """One sentence's entities, each in the order of their words."""
        found = iter(found)
        candidate = next(found, None)
        for span in marked:
            self.marked[span[0]] += 1
            while candidate and candidate[1] <= span[1]:
                self._found[candidate[0]] += 1
                self._right[span[0]] += candidate == span
                candidate = next(found, None)
        while candidate:
            self._found[candidate[0]] += 1
            candidate = next(found, None)

    def sum_over(self, group: ProcessGroup, labels: Sequence[str]) -> None:
        _sum_over(group, labels, self._right, self._found, self.marked)

    def respell(self, labels: Mapping[str, str]) -> None:
        for counter in self._right, self._found, self.marked:
            for label in labels.keys() & counter.keys():
                count = counter.pop(label)
                counter[labels[label]] += count

    def as_json(self) -> dict[str, Any]:
        counts = self._right, self._found, self.marked
        return _figures(*(count.total() for count in counts)) | {"per_label": _per_label(*counts)}


class ClassScores:
    """The means are over the classes that were marked or found, as scikit-learn's are."""

    def __init__(self) -> None:
        self._marked, self._found, self._right = Counter[str](), Counter[str](), Counter[str]()
        self._texts = self._right_texts = 0

    def add(self, marked: Set[str], found: Set[str]) -> None:
        """One text's classes."""
        self._marked.update(marked)
        self._found.update(found)
        self._right.update(marked & found)
        self._texts, self._right_texts = self._texts + 1, self._right_texts + (marked == found)

    def sum_over(self, group: ProcessGroup, labels: Sequence[str]) -> None:
        _sum_over(group, labels, self._right, self._found, self._marked)
        self._texts, self._right_texts = group.totals(self._texts, self._right_texts)

    def as_json(self) -> dict[str, Any]:
        per_label = _per_label(self._right, self._found, self._marked)
        means = {
            name: sum(one[name] for one in per_label.values()) / max(len(per_label), 1) for name in _FIGURES
        }
        accuracy = self._right_texts / max(self._texts, 1)
        return {"accuracy": accuracy, **means, "support": self._texts, "per_label": per_label}


def _sum_over(group: ProcessGroup, labels: Sequence[str], *counters: Counter[str]) -> None:
    table = np.array([[counter[label] for label in labels] for counter in counters], np.int64)
    group.all_reduce(table)
    for counter, counts in zip(counters, table.tolist(), strict=True):
        counter.clear()
        counter.update({label: count for label, count in zip(labels, counts, strict=True) if count})


def _per_label(right: Counter[str], found: Counter[str], marked: Counter[str]) -> dict[str, Any]:
    return {label: _figures(right[label], found[label], marked[label]) for label in sorted({*marked, *found})}


def _figures(right: int, found: int, marked: int) -> dict[str, Any]:
    shares = right / max(found, 1), right / max(marked, 1), 2 * right / max(found + marked, 1)
    return dict(zip(_FIGURES, shares, strict=True)) | {"support": marked}


def describe_scores(scores: dict[str, Any], most_labels: int | None = None) -> list[str]:
    """A table, in percent. With `most_labels`, of only the most frequent."""
    if "exact_match" in scores:
        return _describe_answers(scores)
    labels, of_texts = scores["per_label"], "accuracy" in scores
    shown = sorted(sorted(labels, key=lambda label: -labels[label]["support"])[:most_labels])
    rows = [(label if label.isprintable() else repr(label), labels[label]) for label in shown]
    rows.append(("(mean)" if of_texts else "(all)", scores))
    width = max(len(name) for name, _ in rows)
    lines = [f"{'label':<{width}}  precision     recall         F1{'texts' if of_texts else 'entities':>11}"]
    for name, row in rows:
        figures = "".join(f"{100 * row[figure]:11.2f}" for figure in _FIGURES)
        lines.append(f"{name:<{width}}{figures}{row['support']:11,}")
    if len(shown) < len(labels):
        lines.insert(-1, f"and {len(labels) - len(shown):,} rarer labels, which are in the log")
    return [*lines, f"accuracy {100 * scores['accuracy']:.2f}"] if of_texts else lines


def _describe_answers(scores: dict[str, Any]) -> list[str]:
    rows = {kind: scores[kind] for kind in ("answerable", "unanswerable") if kind in scores} | {
        "(all)": scores
    }
    return [f"{'':12}  exact match         F1  questions"] + [
        f"{kind:12}{100 * row['exact_match']:13.2f}{100 * row['f1']:11.2f}{row['support']:11,}"
        for kind, row in rows.items()
    ]


def unknown_labels_note(labels: Iterable[str], where: str, why: str) -> list[str]:
    names = sorted(labels)
    listed = ", ".join(map(repr, names[:8])) + (f" and {len(names) - 8:,} more" if len(names) > 8 else "")
    return (
        [f"{where} has the label{'s' * (len(names) > 1)} {listed}, {why}: scored as missed"] if names else []
    )
