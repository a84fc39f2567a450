"""From the flags of `predict` and `load` to a task and its backend."""

from dataclasses import fields
from functools import partial

from memfit.errors import InputError
from memfit.job.flags import Flags, check_device_flags, check_kinds, name_list
from memfit.models.model import Model
from memfit.predict.tasks import make_task
from memfit.predict.tasks.heads import has_head
from memfit.predict.tasks.task import Task, TaskOptions
from memfit.runtime.backend import Backend
from memfit.runtime.choice import describe_model, make_backend
from memfit.runtime.torch.tracing.job import DTYPES

_CPU_DTYPES = ("float32", "int8")
_WHOLE_NUMBERS = ("threads", "limit", "max_length", "stride", "top_k", "dimensions")
_TEXTS = ("task", "revision", "prompt", "prompt_name", "input_format", "encoding", "device", "dtype")


def check_flags(flags: Flags) -> Flags:
    """What can be refused before the model is looked for."""
    flags = check_kinds(flags, _WHOLE_NUMBERS, (*_TEXTS, "template", "pooling"))
    for switch in ("raw_scores", "allow_no_answer"):
        if flags.get(switch) not in (None, True, False):
            raise InputError(f"--{switch.replace('_', '-')} takes True or False, not {flags[switch]!r}")
        flags[switch] = None if flags.get(switch) is None else bool(flags[switch])
    flags["raw_scores"] = flags["raw_scores"] or None
    flags |= {"labels": name_list(flags.get("labels"), "--labels"), "template": flags.get("template")}
    for label in flags["labels"] or ():
        check_kinds({"labels": label}, (), ("labels",))
    check_device_flags(flags)
    if flags["dtype"] not in (_CPU_DTYPES if flags["device"] == "cpu" else DTYPES):
        raise InputError(
            f"--dtype {flags['dtype']} is not available on {flags['device']}: "
            f"the CPU has {', '.join(_CPU_DTYPES)}, and CUDA {', '.join(DTYPES)}"
        )
    return flags


def find_task(flags: Flags, must_tag: bool = False) -> tuple[Task, Backend]:
    options = TaskOptions(**{option.name: flags.get(option.name) for option in fields(TaskOptions)})
    model = Model(flags["model"], flags["revision"], partial(describe_model, device=flags["device"]))
    if must_tag and not (model.tagger or has_head(model, "ner")):
        raise InputError(
            f"{model.name} is not a tagger: name a ...ForTokenClassification model, or a folder that "
            "`memfit train` wrote"
        )
    vectors = str(flags.get("output")).lower().endswith(".npy")
    task = make_task(flags["task"], model, options, vectors=vectors)
    device = flags["device"], flags["dtype"], flags["device_budget"]
    return task, make_backend(model, task.backend_task, task.max_length, *device)
