"""Work done in a child process, so that its imports and its memory are not the caller's."""

import ctypes
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from memfit.errors import DoesNotFit, InputError, MemfitError
from memfit.memory.page_cache import dropping_spent_pages

Json = dict[str, Any]

_WATCH_SECONDS, _CLEANING_SECONDS = 0.01, 2.0
_PR_SET_PDEATHSIG = 1


class ChildDied(MemfitError):
    """It ended with no answer, and so with no error of its own."""


def plain_option(value: Any) -> Any:
    """A path or one of numpy's numbers as JSON holds it: the `default` of `json.dumps`."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if hasattr(value, "item"):
        return value.item()
    raise InputError(f"{value!r} cannot be handed to the workers: give text, a number or a path")


def child_command(module: str, argument: str) -> tuple[list[str], dict[str, str]]:
    """The command and the environment that run a module of this same install."""
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    return [sys.executable, "-P", "-m", module, argument], variables


def ask_child(
    module: str, request: Json, environment: Mapping[str, str], watch: Callable[[], None] | None = None
) -> Json:
    """Run a module that calls `answer_parent`. `watch` is called often, and may raise to end it."""
    command, variables = child_command(module, json.dumps(request))
    variables |= environment
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=variables) as child:
        try:
            while True:
                try:
                    printed, _ = child.communicate(timeout=_WATCH_SECONDS if watch else None)
                    break
                except subprocess.TimeoutExpired:
                    if watch:
                        watch()
        finally:
            child.terminate()  # a download removes its partial file
            try:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_CLEANING_SECONDS)
            finally:
                child.kill()
    if child.returncode:
        raise ChildDied(f"the child process {module} ended with status {child.returncode}")
    answer: Json = json.loads(printed)
    if "raised" in answer:
        raise error_from_json(answer)
    return answer


def die_with(parent: int, by: signal.Signals = signal.SIGKILL) -> None:
    """So that this process does not outlive its parent, however that ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, *map(ctypes.c_ulong, (by, 0, 0, 0)))
    if os.getppid() != parent:
        os._exit(1)


def error_as_json(error: MemfitError) -> Json:
    told = {"raised": str(error), "bad_input": isinstance(error, InputError), "remoteness": error._remoteness}
    if isinstance(error, DoesNotFit):
        told["smallest_budget_bytes"] = error.smallest_budget_bytes
    return told


def error_from_json(told: Json, rank: int | None = None) -> MemfitError:
    """`rank` is the one that raised it, if that is another."""
    message = told["raised"] if rank is None else f"rank {rank}: {told['raised']}"
    error = (InputError if told["bad_input"] else MemfitError)(message)
    if "smallest_budget_bytes" in told:
        error = DoesNotFit(message, told["smallest_budget_bytes"])
    error._remoteness = max(told["remoteness"], int(rank is not None))
    return error


def raise_first_cause(answers: Iterable[Json]) -> None:
    """If any rank raised. Those that only heard of another's failure, or lost it, come last."""
    if errors := [answer for answer in answers if "raised" in answer]:
        raise error_from_json(min(errors, key=lambda told: told["remoteness"]))


def answer_parent(work: Callable[..., Json]) -> None:
    """Call `work` with the request's keys, send back what it returns or raises, and end the process."""
    for number in (signal.SIGINT, signal.SIGTERM):  # the parent reports them, and may itself ignore them
        signal.signal(number, signal.SIG_DFL)
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as parent:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever a library prints is not the answer
        try:
            with dropping_spent_pages():
                answer = work(**json.loads(sys.argv[1]))
        except MemfitError as error:
            answer = error_as_json(error)
        json.dump(answer, parent)
    os._exit(0)  # unloading torch takes a second
