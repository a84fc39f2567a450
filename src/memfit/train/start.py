"""The model that a job starts from, and what it keeps of a folder that `train` wrote."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from posixpath import join

from memfit.models.classifier import read_classifier
from memfit.models.model import Model
from memfit.models.tagger import ENCODER
from memfit.predict.tasks.classify import MULTI_LABEL
from memfit.runtime.choice import describe_model
from memfit.tables.columns import listed
from memfit.train.options import TrainOptions, read_summary

_KINDS = {"ner": "tagger", "classify": "classifier"}


@dataclass(frozen=True)
class Start:
    """`labels` are those of a trained folder whose head the method cannot take over."""

    model: Model
    note: str = ""
    labels: Sequence[str] = ()
    is_multi_label: bool = False

    def notes_on(self, met: Collection[str]) -> list[str]:
        """`met` are the labels that the training data has."""
        if lacking := [label for label in self.labels if label not in met]:
            return [
                f"the training data lacks {listed(lacking)}, and the new head learns only from that data: "
                "train on the old and the new rows together"
            ]
        return []


def open_start(options: TrainOptions, device: str) -> Start:
    opened = partial(Model, options.model, options.revision, partial(describe_model, device=device))
    model = opened(options.subfolder)
    name, is_frozen = model.name, options.method == "frozen"
    if frozen := model.tagger or read_classifier(model):
        task, labels = "ner" if model.tagger else "classify", frozen.labels
        if is_frozen and task == options.task:
            return Start(model)
        multi_label = getattr(frozen, "multi_label", False)
        model = opened(join(options.subfolder or "", ENCODER))
        if task != options.task:
            return Start(model, f"{name} is a frozen {_KINDS[task]}, so only its encoder is used")
        other = "frozen"
    else:
        summary = read_summary(options.model, options.subfolder)
        task, labels, other = summary.get("task", "ner"), summary.get("labels", ()), "finetune"
        if not (is_frozen and labels and task == options.task):
            return Start(model)
        multi_label = model.config.optional("problem_type", str) == MULTI_LABEL
    model.rules.add("labels are kept from another method")
    note = (
        f"the encoder and the {len(labels):,} labels of {name} are kept, but not its {_KINDS[task]}, which "
        f"is learnt anew from this data; --method {other} continues from all its weights"
    )
    return Start(model, note, labels, multi_label)
