"""From a model's table to its task: which of the server's options it takes, and with what defaults."""

from dataclasses import dataclass, fields, replace
from typing import Any, Final

from memfit.models.model import Model
from memfit.predict.choice import find_task
from memfit.predict.tasks import TASKS
from memfit.predict.tasks.classify import Classify
from memfit.predict.tasks.task import Task
from memfit.predict.tasks.vector_classify import VectorClassify
from memfit.runtime.backend import Backend
from memfit.serve.options import ServedModelOptions

_DEFAULTS: Final = {one.name: one.default for one in fields(ServedModelOptions)}
_OF_EVERY_TASK: Final = ("task", "dtype", "max_length")


@dataclass(frozen=True)
class SettledTask:
    task: Task
    backend: Backend
    required: dict[str, Any]  # the parameters that requests must bring, with their stand-ins
    declined: tuple[str, ...]  # of the options that were meant for every model that takes them


def without(options: ServedModelOptions, names: tuple[str, ...]) -> ServedModelOptions:
    defaults: dict[str, Any] = {name: _DEFAULTS[name] for name in names}
    return replace(options, **defaults)


def settle_task(options: ServedModelOptions) -> SettledTask:
    declined = tuple(name for name in options.offered if name not in _OF_EVERY_TASK)
    if declined:  # an option that is meant for another model must not choose this one's task
        kind = TASKS.get(options.task or "") or type(find_task(without(options, declined))[0])
        declined = tuple(name for name in declined if name not in (*kind.flags, *kind.parameters))
        options = without(options, declined)
    # text-embeddings-inference passes --pooling over for a classifier.
    if options.tei_batch_tokens and options.pooling and options.task is None:
        unpooled = without(options, ("pooling",))
        options = unpooled if isinstance(find_task(unpooled)[0], Classify) else options
    stand_ins = TASKS[options.task].stand_ins if options.task in TASKS else {}
    required = {name: value for name, value in stand_ins.items() if getattr(options, name) is None}
    options = replace(options, **required)
    task, backend = find_task(options)
    if options.tei_batch_tokens and (changes := _as_tei(options, task, options.tei_batch_tokens)):
        task, backend = find_task(replace(options, **changes))
    if options.tei_batch_tokens and isinstance(task, Classify) and task.head:
        task.forget_problem()  # it never reads problem_type, and its clients have thresholds on its scores
    return SettledTask(task, backend, required, declined)


def _as_tei(options: ServedModelOptions, task: Task, batch_tokens: int) -> dict[str, Any]:
    """Where text-embeddings-inference's defaults are not ours. An index that it filled needs its vectors."""
    changes: dict[str, Any] = {}
    if options.task is None and task.name == "fill-mask":  # it has no such task
        changes["task"] = "embed"
    name, model = changes.get("task", task.name), task.model
    if name == "embed" and options.pooling is None and _is_bare_bert(model):
        changes["pooling"] = "cls"
    if "prompt" in TASKS[name].parameters and options.prompt is None and options.prompt_name is None:
        changes["prompt"] = ""  # it does not read the model's default_prompt_name
    # It does not read the tokenizer's model_max_length.
    is_stated = options.max_length or task.stated_length or model.tagger or isinstance(task, VectorClassify)
    length = min(batch_tokens, task.max_length if is_stated else model.spec.max_tokens)
    if length != task.max_length:
        changes["max_length"] = length
    return changes


def _is_bare_bert(model: Model) -> bool:
    """Whether it is of BERT's kind, and has no file that names its pooling."""
    if any(module.kind == "Pooling" for module in model.modules):
        return False
    is_bert = "bert" in model.config.get("model_type", "").lower()
    return is_bert and not model.folder.find("config.json", "1_Pooling")
