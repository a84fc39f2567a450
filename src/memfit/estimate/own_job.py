"""What memfit's own commands need for the job that is estimated."""

from collections.abc import Sequence

from memfit.errors import InputError, MemfitError
from memfit.estimate.options import EstimateOptions
from memfit.estimate.result import Estimate
from memfit.job.children import Json, ask_child
from memfit.memory.sizes import MIB
from memfit.models.classifier import HEAD
from memfit.models.folder import ModelFolder
from memfit.models.sentence_modules import Module
from memfit.models.tagger import ENCODER, read_tagger

_TASKS = {"inference": ("embed", "classify", "ner", "qa", "fill-mask"), "training": ("classify", "ner", "qa")}
_CHANGE = "running it in memfit, with the same results"


def refuse_frozen(folder: ModelFolder, modules: Sequence[Module]) -> None:
    """`transformers` would load only the encoder of what `train --method frozen` wrote."""
    is_classifier = [module.subfolder for module in (*modules[:1], *modules[-1:])] == [ENCODER, HEAD]
    if is_classifier or (not modules and read_tagger(folder)):
        raise InputError(
            f"{folder.name} is a {'classifier' if is_classifier else 'tagger'} that memfit trained, and "
            f"estimate is for transformers jobs: `memfit predict {folder.name} INPUT --dry-run` gives its "
            "memory"
        )


def _is_offered(job: Json) -> bool:
    return job["task"] in _TASKS[job["mode"]] and job["device"] == "cpu"


def _own_bytes(options: EstimateOptions, job: Json) -> int | None:
    """The budget that memfit names for the same model and length, if it can run them."""
    module = "memfit.train.smallest" if job["mode"] == "training" else "memfit.predict.smallest"
    request = {"model": options.model, "revision": options.revision, "subfolder": options.subfolder}
    request |= {"task": job["task"], "max_length": job["length"]}
    if job["mode"] == "training":
        request |= {"method": _method(job), "lora_rank": job["lora_rank"], "batch_size": job["batch_size"]}
    try:
        return int(ask_child(module, request, {})["bytes"])
    except MemfitError:
        return None


def _method(job: Json) -> str:
    return "lora" if job["lora_rank"] else "finetune"


def _command(job: Json) -> str:
    verb = f"train --method {_method(job)}" if job["mode"] == "training" else "predict"
    return f"memfit {verb} --task {job['task']} --max-length {job['length']}"


def suggest_own_job(options: EstimateOptions, job: Json, budget_bytes: int) -> list[Json]:
    """For an inference job that does not fit."""
    if job["mode"] == "training" or not _is_offered(job) or not (needed := _own_bytes(options, job)):
        return []
    flags = f"{_command(job)} --budget {max(needed, budget_bytes) // MIB}MiB"
    return [{"change": _CHANGE, "flags": flags, "safe_limit_bytes": needed, "fits": needed <= budget_bytes}]


def describe_own_job(options: EstimateOptions, estimate: Estimate) -> str:
    """A sentence for the top of the table; empty where memfit cannot run the job."""
    if not _is_offered(job := estimate.job):
        return ""
    found = (one["safe_limit_bytes"] for one in estimate.suggestions or () if one["change"] == _CHANGE)
    if (needed := next(found, None) or _own_bytes(options, job)) is None:
        return ""
    return (
        f"Run by memfit instead, it would need a budget of about {needed // MIB}MiB.\n"
        f"`{_command(job)} MODEL INPUT --dry-run` gives the exact figure."
    )
