"""The best labels for each text, or for each pair of texts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from memfit.models.model import Model
from memfit.models.sentence_modules import scorer_settings
from memfit.models.weights import Floats
from memfit.predict.options import TaskOptions
from memfit.predict.tasks.task import Reading, Task, WholeText, sigmoid, softmax
from memfit.predict.traits import HubDialect, ResultTraits
from memfit.runtime.tiles import Tile
from memfit.tables.rows import ResultColumn
from memfit.tokenize.windows import truncate_pair, truncate_text

MULTI_LABEL = "multi_label_classification"  # a problem_type
_MOST_PAIR_LABELS = 3  # as in entailment


class SequenceTask(Task):
    """A task whose head scores labels from one state for each sequence."""

    head: ClassVar[str | None] = "classify"
    column = ResultColumn("classification", "records", fields=(("label", str), ("score", float)))
    first_token_only = True

    def __init__(self, model: Model, options: TaskOptions) -> None:
        super().__init__(model, options)
        self._labels = model.labels()
        self.dense_specs = model.spec.head_layers(self.name, len(self._labels))

    def reducing_bytes(self, tile_tokens: int) -> int:
        # For each text: a layer's product and its activation, and the mean of its tokens if that is taken.
        spec = self.model.spec
        return -(-tile_tokens // spec.fewest_tokens) * 4 * (3 * spec.hidden + 4 * len(self._labels))


class Classify(SequenceTask):
    name = "classify"
    flags: ClassVar[tuple[str, ...]] = ("query_column", "text_column")
    parameters: ClassVar[tuple[str, ...]] = ("top_k", "raw_scores")
    hub = HubDialect(choices={"function_to_apply": ("none",)}, raw_choice="none", all_records=True)
    needs_pairs = False

    def __init__(self, model: Model, options: TaskOptions) -> None:
        reads_pairs = self.needs_pairs or options.query_column is not None
        if reads_pairs:
            self._settings = scorer_settings(model.folder, model.modules)
        super().__init__(model, options)
        self.lowercase = self._settings.get("do_lower_case", False)
        if self.lowercase or self._default_length() != self.tokenizer_files.max_length:
            model.rules.add("cross-encoder settings")
        self._problem = model.config.optional("problem_type", str)
        text = self._wanted("text")
        self.wanted = ((self._wanted("query"), text),) if reads_pairs else ((text,),)
        self._take_options()

    @property
    def labels(self) -> list[str]:
        return self._labels

    @property
    def problem(self) -> str | None:
        return self._problem

    def forget_problem(self) -> None:
        """Score as if the config had no problem_type: the sigmoid of one logit, or the softmax of several."""
        self._problem = None

    def doubt_columns(self) -> None:
        """Most cross-encoders' files are just like those of a classifier of single texts."""
        columns = self.wanted[0]
        if len(columns) == 1 and self.options.text_column is None and len(self._labels) <= _MOST_PAIR_LABELS:
            self.wanted = ((replace(columns[0], rival="query"),),)

    def _take_options(self) -> None:
        self._top_k = min(self._count(1, "label"), len(self._labels))
        self.sequence_bytes = 96 + 240 * self._top_k

    def result_traits(self) -> ResultTraits:
        return ResultTraits(tuple(self._labels), records=self._top_k)

    def begin(self, fields: Mapping[str, Any], max_items: int) -> Reading:
        if "query" in fields:
            return WholeText(*truncate_pair(self.tokenizer, fields["query"], fields["text"], self.max_length))
        return WholeText(*truncate_text(self.tokenizer, fields["text"], self.max_length))

    def reduce(self, tile: Tile, states: Floats) -> Sequence[Any]:
        results = []
        for logits in self._tile_logits(tile, states):
            # By logit: scores near 0 or 1 can round to the same number.
            best = np.argsort(-logits, kind="stable")[: self._top_k].tolist()
            scores = self._scores(logits)
            results.append([{"label": self._labels[label], "score": float(scores[label])} for label in best])
        return results

    def _tile_logits(self, tile: Tile, states: Floats) -> Iterable[Floats]:
        return self._logits(states)

    def _scores(self, logits: Floats) -> Floats:
        if self.raw or self._problem == "regression":
            return logits
        return sigmoid(logits) if self._problem == MULTI_LABEL or len(self._labels) == 1 else softmax(logits)
