"""One file for each task, and the choice among them."""

from dataclasses import asdict

from memfit.errors import InputError
from memfit.models.model import Model
from memfit.tasks.classify import Classify
from memfit.tasks.embed import Embed
from memfit.tasks.fill_mask import FillMask
from memfit.tasks.ner import Ner
from memfit.tasks.qa import Qa
from memfit.tasks.rerank import Rerank
from memfit.tasks.tagger import Tagger
from memfit.tasks.task import Task, TaskOptions
from memfit.tasks.zero_shot import ZeroShot

# Each task, with the end of the name of the transformers class whose head it needs.
_TASKS: dict[str, tuple[type[Task], str | None]] = {
    "embed": (Embed, None),
    "classify": (Classify, "ForSequenceClassification"),
    "ner": (Ner, "ForTokenClassification"),
    "qa": (Qa, "ForQuestionAnswering"),
    "rerank": (Rerank, "ForSequenceClassification"),
    "fill-mask": (FillMask, "ForMaskedLM"),
    "zero-shot": (ZeroShot, "ForSequenceClassification"),
}
# Other classes whose checkpoints hold a masked-LM head.
_WITH_MASKED_LM = ("BertForPreTraining", "AlbertForPreTraining", "BartModel", "BartForConditionalGeneration")


def make_task(name: str | None, model: Model, options: TaskOptions, *, vectors: bool = False) -> Task:
    """The task called `name`, or else the one that the model was trained for.

    `vectors` says that the output can hold nothing else.
    """
    own = _own_task(model)
    if name is None:
        asks_vectors = vectors or (options.prompt, options.prompt_name, options.dimensions) != (None,) * 3
        name = own
        if own == "fill-mask" and asks_vectors:
            name = "embed"
        elif own == "classify" and options.labels is not None:
            name = "zero-shot"
    if name not in _TASKS:
        raise InputError(f"--task {name!r} is not available: choose from {', '.join(_TASKS)}")
    task, head = _TASKS[name]
    if model.tagger:
        if name != own:
            raise InputError(f"{model.name} is a tagger, and does not do --task {name}: leave the flag out")
        task, head = Tagger, None
    if name == "fill-mask" and any(map(model.has_head, _WITH_MASKED_LM)):
        head = None
    if head and not model.has_head(head) and model.config.values.get("architectures"):
        raise InputError(
            f"{model.name} was not trained for --task {name}: use --task {own}, or a ...{head} model"
        )
    for option, value in asdict(options).items():
        if value is not None and option not in ("max_length", *task.flags):
            raise InputError(f"--{option.replace('_', '-')} does not apply to the task {name}: leave it out")
    return task(model, options)


def _own_task(model: Model) -> str:
    if model.tagger:
        return "ner"
    name = next((name for name, (_, head) in _TASKS.items() if head and model.has_head(head)), "embed")
    if name == "fill-mask" and model.modules:  # many embedders' configs still name the class they began as
        return "embed"
    return "rerank" if name == "classify" and len(model.labels()) == 1 else name
