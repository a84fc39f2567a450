"""One file for each task, and the choice among them."""

from dataclasses import asdict

from memfit.errors import InputError, spelled
from memfit.models.classifier import read_classifier
from memfit.models.model import Model
from memfit.models.sparse_modules import is_sparse
from memfit.models.tagger import ENCODER
from memfit.predict.options import TaskOptions
from memfit.predict.tasks.classify import Classify
from memfit.predict.tasks.embed import Embed
from memfit.predict.tasks.fill_mask import FillMask
from memfit.predict.tasks.heads import CLASS_ENDINGS, has_head, named_head, own_head
from memfit.predict.tasks.ner import Ner
from memfit.predict.tasks.qa import Qa
from memfit.predict.tasks.rerank import Rerank, is_cross_encoder
from memfit.predict.tasks.sparse import Sparse
from memfit.predict.tasks.tagger import Tagger
from memfit.predict.tasks.task import Task
from memfit.predict.tasks.vector_classify import VectorClassify
from memfit.predict.tasks.zero_shot import ZeroShot

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Embed, Sparse, Classify, Ner, Qa, Rerank, FillMask, ZeroShot)
}


def make_task(name: str | None, model: Model, options: TaskOptions, *, vectors: bool = False) -> Task:
    """The task called `name`, or else the one that the model was trained for.

    `vectors` says that the output can hold nothing else.
    """
    is_named = name is not None
    if name is None:
        name = _own_task(model, options, vectors)
    if name not in TASKS:
        raise InputError(f"{spelled('task')} {name!r} is not available: choose from {', '.join(TASKS)}")
    task = TASKS[name]
    if model.tagger:
        if name != "ner":
            raise InputError(
                f"{model.name} is a tagger, and does not do {spelled('task')} {name}: leave it out"
            )
        task = Tagger
    if read_classifier(model):
        if name != "classify":
            raise InputError(
                f"{model.name} is a classifier, and does not do {spelled('task')} {name}: leave it out, or "
                f"name its embedder, {model.name}/{ENCODER}"
            )
        task = VectorClassify
    if task.head == "fill-mask":
        model.require_ties()
    # A sparse model's own modules say what it does.
    if task.head and not (task is Sparse and model.modules) and not has_head(model, task.head):
        raise InputError(
            f"{model.name} was not trained for {spelled('task')} {name}: "
            f"use {spelled('task')} {_own_task(model, TaskOptions())}, "
            f"or a ...{CLASS_ENDINGS[task.head]} model"
        )
    own = ("max_length", *task.flags, *task.parameters)
    for option, value in asdict(options).items():
        if value is not None and value is not False and option not in own:
            raise InputError(f"{spelled(option)} does not apply to the task {name}: leave it out")
    made = task(model, options)
    if not is_named and type(made) is Classify:
        made.doubt_columns()
    return made


def _own_task(model: Model, options: TaskOptions, vectors: bool = False) -> str:
    if model.tagger:
        return "ner"
    if read_classifier(model):
        return "classify"
    if is_sparse(model.folder, model.modules):
        return "sparse"
    for_vectors = (options.prompt, options.prompt_name, options.dimensions, options.pooling)
    if (vectors or set(for_vectors) != {None}) and named_head(model) in (None, "fill-mask"):
        return "embed"
    head = own_head(model)
    # Many embedders' configs still name the class that they began as.
    if head is None or (head == "fill-mask" and model.modules):
        return "embed"
    if head == "fill-mask":
        model.folder.require_known("modules.json")
    if head != "classify":
        return head
    if (count := len(model.labels())) == 1:
        return "rerank"
    if options.labels is not None:
        return "zero-shot"
    return "rerank" if count == 2 and options.top_k is None and is_cross_encoder(model) else "classify"
