"""`--workers`: ranks on this host, forked from a parent that has done the imports and then only watches.

Called from Python, that parent is a child process: the caller may have threads, and cannot fork safely.
"""

import gc
import importlib
import json
import os
import selectors
import signal
import socket
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import NoReturn

from memfit.errors import InputError, MemfitError
from memfit.job.children import (
    Json,
    answer_parent,
    ask_child,
    die_with,
    error_as_json,
    plain_option,
    raise_first_cause,
)
from memfit.memory.budget import resolve_budget
from memfit.memory.meter import process_bytes
from memfit.memory.receipt import Receipt
from memfit.memory.sizes import MIB, round_up
from memfit.tables.options import input_list
from memfit.tables.streams import is_descriptor
from memfit.train.distributed.exchange import SwapBoxes
from memfit.train.distributed.process_group import Ranks
from memfit.train.distributed.rank import Tree
from memfit.train.options import TrainOptions

RunRank = Callable[[TrainOptions, bool, Ranks, Tree], Receipt]

# What the ranks would each import, and how much of the parent's memory a rank then copies by writing to it.
_IMPORTS = {
    "frozen": ("memfit.train.distributed.gloo",),
    "finetune": (
        "memfit.train.distributed.gloo",
        "memfit.train.finetune.method",
        "transformers.modeling_utils",
    ),
}
_COPIED_BYTES = {"frozen": 24 * MIB, "finetune": 72 * MIB}
# No rank's plan is smaller, and no rank has taken more by the time that it has a plan.
_STARTING_BYTES = {"frozen": 96 * MIB, "finetune": 160 * MIB}
_GRACE_SECONDS = 5.0  # for the other ranks to end, once one has failed


def run_workers(options: TrainOptions, whole_process: bool, run_rank: RunRank) -> Receipt:
    if not hasattr(os, "memfd_create"):
        raise InputError("--workers needs Linux: start the ranks with torchrun")
    for inputs in options.inputs_by_role.values():
        for one in input_list(inputs):
            if not isinstance(one, str | os.PathLike) or _is_stream(os.fsdecode(one)):
                raise InputError(
                    "with --workers, each process reads the data itself, so they cannot share a stream or "
                    "a Python object: save it (as Parquet, say), and name the file"
                )
    if whole_process:
        return _supervise(options, run_rank)
    with tempfile.TemporaryDirectory(prefix="memfit-") as folder:
        Path(folder, "options").write_text(json.dumps(vars(options), default=plain_option))
        request = {"folder": folder, "parent": os.getpid()}
        receipt = Receipt(**ask_child("memfit.train.distributed.launch", request, {}))
    return replace(receipt, safe_limit_bytes=round_up((receipt.safe_limit_bytes or 0) + process_bytes()))


def serve_caller(run_rank: RunRank) -> None:
    def work(folder: str, parent: int) -> Json:
        die_with(parent)
        return asdict(
            _supervise(TrainOptions.parse(json.loads(Path(folder, "options").read_text())), run_rank)
        )

    answer_parent(work)


def _is_stream(name: str) -> bool:
    path = Path(name)
    return name == "-" or is_descriptor(path) or (path.exists() and not (path.is_file() or path.is_dir()))


def _rendezvous_file(size: int) -> str:
    """In memory, and known to have room: torch never stops reading a record that a full disk cut short."""
    descriptor = os.memfd_create("memfit-ranks")
    try:
        os.ftruncate(descriptor, 1024 * size**2)
        os.ftruncate(descriptor, 0)
    except OSError as error:
        raise MemfitError(
            f"the ranks cannot connect to each other ({error.strerror}): raise ulimit -f"
        ) from None
    return f"/proc/self/fd/{descriptor}"


def _supervise(options: TrainOptions, run_rank: RunRank) -> Receipt:
    size, parent = options.workers or 1, os.getpid()
    for module in _IMPORTS[_kind(options)]:
        importlib.import_module(module)
    gc.freeze()  # a collection writes to every object, which would make each rank copy its page
    budget = resolve_budget(options.budget, process_bytes("RssAnon"))
    tree = Tree(budget, size, process_bytes(), _COPIED_BYTES[_kind(options)])
    if tree.part.limit_bytes < _STARTING_BYTES[_kind(options)]:
        size = 2
    file, exchange = _rendezvous_file(size), SwapBoxes()
    ranks = Ranks(0, size, "127.0.0.1", file=file, local_size=tree.workers, exchange=exchange)
    children: dict[int, tuple[int, socket.socket]] = {}  # by rank, until they have been waited for
    try:
        for rank in range(size):
            ours, theirs = socket.socketpair()
            if (pid := os.fork()) == 0:
                own = replace(ranks, rank=rank, local_rank=rank)
                _live(parent, theirs, run_rank, options, own, replace(tree, inherited_bytes=process_bytes()))
            theirs.close()
            children[rank] = pid, ours
        return _watch(children)
    finally:
        _end(children)
        exchange.close()


def _live(
    parent: int, line: socket.socket, run_rank: RunRank, options: TrainOptions, ranks: Ranks, tree: Tree
) -> NoReturn:
    try:
        die_with(parent)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports Ctrl-C, and ends the ranks
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        try:
            answer = asdict(run_rank(options, True, ranks, tree))
        except OSError as error:
            answer = error_as_json(
                MemfitError(f"{error.filename}: {error.strerror}" if error.filename else error)
            )
        except MemfitError as error:
            answer = error_as_json(error)
        line.sendall(json.dumps(answer).encode())
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    finally:
        os._exit(0)


def _watch(children: dict[int, tuple[int, socket.socket]]) -> Receipt:
    """The leader's receipt; or the first cause of failure, rather than what the others made of it."""
    answers: dict[int, Json] = {}
    size, deadline = len(children), None
    with selectors.DefaultSelector() as selector:
        for rank, (_, line) in children.items():
            selector.register(line, selectors.EVENT_READ, rank)
        while children and (ready := selector.select(deadline and deadline - time.monotonic())):
            for key, _ in ready:
                selector.unregister(key.fileobj)
                pid, line = children[key.data]
                with line, line.makefile("rb") as stream:
                    said = stream.read()
                status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                del children[key.data]
                if status:
                    raise MemfitError(_describe_death(key.data, size, status))
                answers[key.data] = json.loads(said)
                if "raised" in answers[key.data]:
                    deadline = deadline or time.monotonic() + _GRACE_SECONDS
    raise_first_cause(answer for _, answer in sorted(answers.items()))
    return Receipt(**answers[0])


def _describe_death(rank: int, size: int, status: int) -> str:
    how = f"ended with status {status}" if status > 0 else f"was killed ({signal.strsignal(-status)})"
    memory = " If memory ran out, give a lower --budget." * (status == -signal.SIGKILL)
    return f"rank {rank} of {size} {how}: run the job again, and it goes on from its last checkpoint.{memory}"


def _end(children: dict[int, tuple[int, socket.socket]]) -> None:
    """A job's state is sound at every moment, so its ranks need no warning."""
    for pid, line in children.values():
        line.close()
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    for pid, _ in children.values():
        with suppress(ChildProcessError):
            os.waitpid(pid, 0)


def _kind(options: TrainOptions) -> str:
    return "frozen" if options.method == "frozen" else "finetune"
