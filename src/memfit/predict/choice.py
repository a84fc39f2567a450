"""From options to a task, and to the backend that runs its model."""

from functools import partial

from memfit.models.model import Model
from memfit.predict.options import LoadOptions, TaskOptions
from memfit.predict.tasks import make_task
from memfit.predict.tasks.task import Task
from memfit.runtime.backend import Backend
from memfit.runtime.choice import describe_model, make_backend


def find_task(options: LoadOptions, *, vectors: bool = False) -> tuple[Task, Backend]:
    """`vectors` says that the output can hold nothing else."""
    model = Model(
        options.model, options.revision, partial(describe_model, device=options.device), options.subfolder
    )
    task = make_task(options.task, model, options.part(TaskOptions), vectors=vectors)
    device = options.device, options.dtype, options.device_budget
    return task, make_backend(model, task.backend_task, task.max_length, *device)
