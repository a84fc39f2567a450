"""The best of the user's own labels for each text, by a model that judges entailment."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from memfit.errors import InputError, spelled
from memfit.models.model import Model
from memfit.models.weights import Floats
from memfit.predict.options import TaskOptions
from memfit.predict.tasks.classify import SequenceTask
from memfit.predict.tasks.task import Reading, sigmoid, softmax
from memfit.predict.traits import HubDialect, ResultTraits
from memfit.runtime.tiles import Tile
from memfit.tokenize.tokenizer import TokenSequence

USUAL_TEMPLATE = "This example is {}."
MOST_VARIED_LABELS = 256  # every plan has room for this many, whatever it was made for
_MOST_HYPOTHESIS_TOKENS = 512
_LABEL_BYTES = 512  # its logit and its record in two rows' results, and the array of its hypothesis


class ZeroShot(SequenceTask):
    """A text is paired with a hypothesis for each label: the template, with the label in it."""

    name = "zero-shot"
    parameters = ("labels", "template", "top_k")
    stand_ins: ClassVar = {"labels": ("A", "B")}
    hub = HubDialect(
        parameters={"candidate_labels": "labels", "hypothesis_template": "template"},
        choices={"multi_label": (False,)},
        all_records=True,
    )
    sequence_bytes = 448

    def __init__(self, model: Model, options: TaskOptions) -> None:
        super().__init__(model, options)
        self._entailment = entailment_label(model)
        self.wanted = ((self._wanted("text"),),)
        self.most_labels = max(len(options.labels or ()), MOST_VARIED_LABELS)
        self._take_options()

    def _take_options(self) -> None:
        options = self.options
        self.candidates = tuple(dict.fromkeys(options.labels or ()))
        self._template = USUAL_TEMPLATE if options.template is None else options.template
        if not self.candidates or not all(label.strip() for label in self.candidates):
            raise InputError(
                f"zero-shot needs labels to choose among, none of them blank: give {spelled('labels')} A,B"
            )
        if len(self.candidates) > self.most_labels:
            raise InputError(
                f"{spelled('labels')} has more labels than the memory plan allows: give at most "
                f"{self.most_labels}"
            )
        if "{}" not in self._template:
            raise InputError(
                f"{spelled('template')} has no {{}} for the label: give one like {USUAL_TEMPLATE!r}"
            )
        self.top_k = self._count(1, "label")

    def vary(self, options: TaskOptions, raw: bool) -> None:
        super().vary(options, raw)
        self._tokenize_labels()

    def result_traits(self) -> ResultTraits:
        return ResultTraits(self.candidates, records=self.top_k)

    def reducing_bytes(self, tile_tokens: int) -> int:
        labels_bytes = self.most_labels * (_LABEL_BYTES + 4 * _MOST_HYPOTHESIS_TOKENS)
        return super().reducing_bytes(tile_tokens) + labels_bytes

    def load_tokenizer(self) -> None:
        super().load_tokenizer()
        self._tokenize_labels()

    def _tokenize_labels(self) -> None:
        self._room = self.max_length - self.tokenizer.template.pair_specials
        self._hypotheses, room = [], min(self._room, _MOST_HYPOTHESIS_TOKENS)
        for label in self.candidates:
            ids = self.tokenizer.leading_ids(self._template.replace("{}", label, 1), room)
            if len(ids) == room:
                raise InputError(
                    f"the label {label[:60]!r} and the template take over {room - 1} tokens, which leaves "
                    "too few for the texts: shorten them"
                )
            self._hypotheses.append(np.array(ids, np.int32))

    def begin(self, fields: Mapping[str, Any], max_items: int) -> Reading:
        longest = self._room - min(map(len, self._hypotheses))
        premise = self.tokenizer.leading_ids(fields["text"], longest + 1)
        return _Judging(self, premise)

    def pairs(self, premise: list[int]) -> Iterator[tuple[TokenSequence, bool]]:
        """Only the text is ever cut."""
        for hypothesis in self._hypotheses:
            kept = self.tokenizer.cut(premise, self._room - len(hypothesis))
            yield self.tokenizer.template.pair(kept, hypothesis), len(kept) < len(premise)

    def reduce(self, tile: Tile, states: Floats) -> Sequence[Any]:
        logits = self._logits(states)
        entailed = logits[:, self._entailment]
        if len(self.candidates) == 1:  # with no other label to be weighed against, it has its contradiction
            entailed = entailed - logits[:, 0 if self._entailment else -1]
        found: list[float] = entailed.tolist()
        return found

    def ranking(self, logits: Floats) -> list[dict[str, Any]]:
        best = np.argsort(-logits, kind="stable")[: self.top_k].tolist()
        scores = logits if self.raw else sigmoid(logits) if len(logits) == 1 else softmax(logits)
        return [{"label": self.candidates[label], "score": float(scores[label])} for label in best]


class _Judging:
    __slots__ = ("_logits", "_premise", "_task", "truncated")

    def __init__(self, task: ZeroShot, premise: list[int]) -> None:
        self._task, self._premise, self.truncated = task, premise, False
        self._logits = np.empty(len(task.candidates), np.float32)

    def sequences(self) -> Iterator[tuple[TokenSequence, Any]]:
        premise, self._premise = self._premise, []  # a list takes ten times what its sequences are counted at
        for label, (sequence, truncated) in enumerate(self._task.pairs(premise)):
            self.truncated |= truncated
            yield sequence, label

    def absorb(self, note: int, output: float) -> None:
        self._logits[note] = output

    def result(self) -> list[dict[str, Any]]:
        return self._task.ranking(self._logits)


def entailment_label(model: Model) -> int:
    labels = model.labels()
    numbered = {name: number for number, name in enumerate(labels)}
    for name, number in (numbered | (model.config.optional("label2id", dict) or {})).items():
        if name.lower().startswith("entail") and number in range(len(labels)) and len(labels) > 1:
            return int(number)
    raise InputError(
        f"{model.name} has no label named entailment, so it cannot do zero-shot: use a model trained on "
        "NLI, such as facebook/bart-large-mnli, or name that label in its config.json"
    )
