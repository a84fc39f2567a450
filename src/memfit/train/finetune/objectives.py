"""What each task feeds a `transformers` model, what its loss is, and how its results are read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from memfit.models.model import Model
from memfit.predict.options import TaskOptions
from memfit.predict.tasks.classify import MULTI_LABEL, Classify
from memfit.predict.tasks.heads import has_head
from memfit.predict.tasks.qa import Qa
from memfit.predict.tasks.task import Task
from memfit.predict.tasks.words import Embedding
from memfit.tokenize.tags import UNNAMED, iob2_names, iob2_sources
from memfit.tokenize.tokenizer import END, START
from memfit.tokenize.windows import truncate_pair, truncate_text
from memfit.train.corpus import Corpus, MarkedTexts, Sentence
from memfit.train.finetune.windows import Example
from memfit.train.goals.answers import AnswerGoal
from memfit.train.goals.goal import Goal
from memfit.train.method import SAMPLE_ROWS, sample_lengths
from memfit.train.options import TrainOptions

_NONE = np.zeros(0, np.int32)


class Passage(NamedTuple):
    """A row on its way to being scored. Its examples have a `receive`."""

    examples: Iterator[Example]
    result: Callable[[], Any]


class Objective(ABC):
    """Rows are tokenized by `predict`'s own task, so the trained model meets the same windows there."""

    name: ClassVar[str]
    task: Task
    # If the model has this task's head already: its labels, and by output the old rows that stand for it.
    known_labels: Sequence[str] = ()
    is_multi_label = False
    old_rows: dict[str, list[int]]

    @abstractmethod
    def __init__(self, model: Model, options: TrainOptions, note: Callable[[str], None]) -> None: ...

    @abstractmethod
    def configure(self, config: Any, goal: Goal, labels: list[str]) -> None:
        """Once the data has been read."""

    @abstractmethod
    def examples(self, record: Any) -> Iterator[Example]: ...

    @abstractmethod
    def loss(self, output: Any, examples: list[Example]) -> tuple[torch.Tensor, int]:
        """The sum of some losses, and how many. Padding does not change it."""

    @abstractmethod
    def passage(self, record: Any) -> Passage: ...

    @abstractmethod
    def outputs(self, output: Any, examples: list[Example]) -> Sequence[Any]:
        """What each example receives."""

    def sample_lengths(self, corpus: Corpus[Any]) -> tuple[list[int], int]:
        """The model's inputs for some of the rows, in tokens; and how many units those have."""
        numbers = corpus.sample(SAMPLE_ROWS)
        return [len(one.ids) for number in numbers for one in self.examples(corpus[number])], max(
            len(numbers), 1
        )


def _name_outputs(config: Any, names: list[str]) -> None:
    config.id2label, config.label2id = dict(enumerate(names)), {name: at for at, name in enumerate(names)}


def _joined(arrays: list[NDArray[Any]], like: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.concatenate(arrays).astype(np.int64)).to(like.device)


class Tagging(Objective):
    name = "ner"
    task: Embedding

    def __init__(self, model: Model, options: TrainOptions, note: Callable[[str], None]) -> None:
        self.task, rows = (
            Embedding(model, TaskOptions(max_length=options.max_length)),
            iob2_sources(model.labels()),
        )
        self.old_rows = rows if rows and has_head(model, "ner") else {}
        self.known_labels = list(dict.fromkeys(tag[2:] for tag in self.old_rows if tag != "O"))
        if self.known_labels:
            model.rules.add("a tagger keeps its labels")

    def configure(self, config: Any, goal: Goal, labels: list[str]) -> None:
        _name_outputs(config, iob2_names(labels))
        config.split_into_words = True

    def examples(self, record: Sentence) -> Iterator[Example]:
        """Each word belongs to the window in which its first token is most central. A window may get none."""
        tags = record.tags
        for sequence, note in self.task.word_sequences([record.words]):
            if count := len(note.firsts):
                yield Example(sequence.ids, note.kept.start + note.firsts, tags[:count], len(sequence.ids))
                tags = tags[count:]

    def _of_words(self, logits: torch.Tensor, examples: list[Example]) -> torch.Tensor:
        places = [row * logits.shape[1] + one.places for row, one in enumerate(examples)]
        return logits.flatten(0, 1).index_select(0, _joined(places, logits))

    def loss(self, output: Any, examples: list[Example]) -> tuple[torch.Tensor, int]:
        logits = self._of_words(output.logits, examples)
        tags = _joined([one.targets for one in examples], logits)
        return functional.cross_entropy(logits, tags, reduction="sum"), len(tags)

    def passage(self, record: Sentence) -> Passage:
        found = list[int]()
        return Passage((one._replace(receive=found.extend) for one in self.examples(record)), lambda: found)

    def outputs(self, output: Any, examples: list[Example]) -> Sequence[Any]:
        best = self._of_words(output.logits, examples).argmax(dim=1)
        return [tags.tolist() for tags in torch.split(best, [len(one.places) for one in examples])]

    def sample_lengths(self, corpus: Corpus[Any]) -> tuple[list[int], int]:
        return sample_lengths(self.task, corpus)


class Classifying(Objective):
    name = "classify"

    def __init__(self, model: Model, options: TrainOptions, note: Callable[[str], None]) -> None:
        self.task, self._note = Classify(model, TaskOptions(max_length=options.max_length)), note
        labels, problem = model.labels(), model.config.optional("problem_type", str)
        self.old_rows = {}
        if has_head(model, "classify") and len(labels) > 1 and problem != "regression":
            if all(map(UNNAMED.fullmatch, labels)):  # its rows serve data whose classes are numbers
                labels = [str(number) for number in range(len(labels))]
            else:
                self.known_labels, self.is_multi_label = labels, problem == MULTI_LABEL
            self.old_rows = {label: [row] for row, label in enumerate(labels)}

    def configure(self, config: Any, goal: Goal, labels: list[str]) -> None:
        _name_outputs(config, labels)
        self._multi_label = goal.multi_label
        config.problem_type = MULTI_LABEL if goal.multi_label else "single_label_classification"

    def examples(self, record: MarkedTexts) -> Iterator[Example]:
        (first, *second), tokenizer, length = record.texts, self.task.tokenizer, self.task.max_length
        sequence, is_cut = (
            truncate_pair(tokenizer, first, second[0], length)
            if second
            else truncate_text(tokenizer, first, length)
        )
        if is_cut:
            self._note(f"texts of over {length:,} tokens are truncated, as in predict")
        if len(sequence.ids):
            yield Example(sequence.ids, _NONE, record.marks[:, 0], sequence.second_start)

    def loss(self, output: Any, examples: list[Example]) -> tuple[torch.Tensor, int]:
        logits, count = output.logits, len(examples)
        classes = _joined([one.targets for one in examples], logits)
        if not self._multi_label:
            return functional.cross_entropy(logits, classes, reduction="sum"), count
        flags = torch.zeros_like(logits)
        flags[
            _joined([np.full(len(one.targets), row) for row, one in enumerate(examples)], logits), classes
        ] = 1
        return functional.binary_cross_entropy_with_logits(logits, flags) * count, count

    def passage(self, record: MarkedTexts) -> Passage:
        found = list[int]()
        return Passage((one._replace(receive=found.extend) for one in self.examples(record)), lambda: found)

    def outputs(self, output: Any, examples: list[Example]) -> Sequence[Any]:
        logits = output.logits.cpu().numpy()
        return [
            np.flatnonzero(row > 0).tolist() if self._multi_label else [int(row.argmax())] for row in logits
        ]


class Answering(Objective):
    name = "qa"
    task: Qa

    def __init__(self, model: Model, options: TrainOptions, note: Callable[[str], None]) -> None:
        answers = has_head(model, "qa")
        abstains = None if answers else False  # only a model that answers already has files that tell
        self.task = Qa(
            model, TaskOptions(max_length=options.max_length, stride=options.stride, allow_no_answer=abstains)
        )
        self.old_rows = {"start": [0], "end": [1]} if answers else {}

    def configure(self, config: Any, goal: Goal, labels: list[str]) -> None:
        assert isinstance(goal, AnswerGoal)
        _name_outputs(config, ["start", "end"])
        config.allow_no_answer = goal.has_unanswerable or self.task.may_abstain
        self.task.vary(replace(self.task.options, allow_no_answer=config.allow_no_answer), raw=False)

    def _reading(self, record: MarkedTexts) -> Any:
        return self.task.begin({"question": record.texts[0], "context": record.texts[1]}, 0)

    def examples(self, record: MarkedTexts) -> Iterator[Example]:
        """A window that lacks the whole answer is taught to point at its first token."""
        for sequence, (tokens, context_at) in self._reading(record).sequences():
            ends = [0, 0]
            for _, start, end in record.marks.tolist():
                if tokens[0, START] <= start and end <= tokens[-1, END]:
                    first = np.searchsorted(tokens[:, START], start, "right") - 1
                    last = np.searchsorted(tokens[:, END], end)
                    ends = [context_at + min(first, last), context_at + max(first, last)]
            yield Example(sequence.ids, _NONE, np.array(ends), sequence.second_start)

    def loss(self, output: Any, examples: list[Example]) -> tuple[torch.Tensor, int]:
        logits = torch.stack((output.start_logits, output.end_logits), dim=2)
        lengths = torch.tensor([len(one.ids) for one in examples], device=logits.device)
        padding = torch.arange(logits.shape[1], device=logits.device) >= lengths[:, None]
        logits = logits.masked_fill(padding[:, :, None], -torch.inf)
        ends = _joined([one.targets[None] for one in examples], logits)
        return functional.cross_entropy(logits, ends, reduction="sum") / 2, len(examples)

    def passage(self, record: MarkedTexts) -> Passage:
        reading = self._reading(record)
        examples = (
            Example(sequence.ids, _NONE, _NONE, sequence.second_start, partial(reading.absorb, note))
            for sequence, note in reading.sequences()
        )
        return Passage(examples, lambda: (reading.result() or {"text": ""})["text"])

    def outputs(self, output: Any, examples: list[Example]) -> Sequence[Any]:
        return list(torch.stack((output.start_logits, output.end_logits), dim=2).cpu().numpy())


OBJECTIVES: dict[str, type[Objective]] = {kind.name: kind for kind in (Tagging, Classifying, Answering)}
