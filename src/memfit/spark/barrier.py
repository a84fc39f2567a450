"""`train` on a DataFrame: a task of the barrier stage.

It puts its partition on its own disk, and runs one rank in a child process. Spark keeps a Python worker for
later tasks, and it could never give back the memory that torch takes.
"""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import groupby, islice
from pathlib import Path

import pyarrow as pa
from pyspark import BarrierTaskContext

from memfit.errors import InputError, MemfitError, OtherRankError
from memfit.job.atomic import write_atomically
from memfit.job.children import ChildDied, Json, ask_child, error_as_json
from memfit.job.output.packaging import explain
from memfit.memory.allocator import trim
from memfit.memory.meter import process_bytes
from memfit.memory.sizes import MIB, round_up
from memfit.memory.tmpfs import scratch_folder
from memfit.spark.session import Batches, batch_of
from memfit.spark.shares import Executors
from memfit.spark.shipping import Address
from memfit.spark.worker import BATCHES_HELD, task_threads, unload
from memfit.tables.formats.arrow.columns import column_of

ROLES = ("inputs", "validation", "test")
# A task gives its outcome; and the first, if it cannot write the output itself, the pieces of its files.
SCHEMA, OUTCOME, MODEL = "name string, at long, data binary", "", "model"

_RANK = "memfit.spark.rank"
_PIECE_BYTES = 4 * MIB
# The least that is kept for the worker, so that a budget that works on a new one works on a used one too.
_WORKER_BYTES = 160 * MIB


@dataclass(frozen=True)
class Destination:
    path: str
    sign: str  # a file that the driver has made beside it: who sees that sees the same folder
    refusal: str | None  # why it may not be written afresh


@dataclass(frozen=True)
class Stage:
    model: Address
    flags: Json
    roles: tuple[str, ...]
    executors: Executors
    batch_bytes: int
    destination: Destination
    original: str | None  # of a model that was sent


def train_partition(stage: Stage, batches: Batches) -> Batches:
    context = BarrierTaskContext.get()
    rank, disks = (
        context.partitionId(),
        (os.environ.get("SPARK_LOCAL_DIRS") or tempfile.gettempdir()).split(","),
    )
    disk = scratch_folder(Path(disks[rank % len(disks)]))
    unload()
    with tempfile.TemporaryDirectory(prefix="memfit-", dir=disk) as name:
        task = _Task(stage, context, Path(name))
        try:
            outcome = task.run(batches, disk)
        except MemfitError as error:
            outcome = error_as_json(error)
        task.meet("")  # if its rank never came, the others must not wait for it
        for _ in batches:
            pass
        if "raised" in outcome:
            outcome["raised"] = task.quoting_rows(outcome["raised"])
        else:
            yield from task.pieces()
        yield _row(OUTCOME, rank, json.dumps(outcome).encode())


class _Task:
    def __init__(self, stage: Stage, context: BarrierTaskContext, folder: Path) -> None:
        self._stage, self._context, self._folder = stage, context, folder
        self._files = {role: folder / f"{role}.jsonl" for role in stage.roles}
        self._own_output = folder / "output" / MODEL
        self._has_met = False

    def run(self, batches: Batches, disk: Path) -> Json:
        stage, rank = self._stage, self._context.partitionId()
        fault, output = None, self._own_output
        try:
            output = self._output()
            self._spool(batches)
        except MemfitError as error:
            fault = error
        trim()
        own_bytes = process_bytes() + BATCHES_HELD * max(stage.batch_bytes, _PIECE_BYTES)
        ready = self._context.allGather("" if fault else str(own_bytes))
        if "" in ready:
            self._has_met = True
            raise fault or OtherRankError(f"rank {ready.index('')} could not start")
        hosts = hosts_of([info.address for info in self._context.getTaskInfos()])
        flags = stage.flags | {role: str(path) for role, path in self._files.items()}
        flags |= {
            "model": stage.model.resolve(),
            "output": str(output),
            "threads": task_threads(stage.flags["threads"]),
        }
        flags["cache_dir"] = flags["cache_dir"] or str(disk / "memfit-cache")
        request = {
            "flags": flags,
            "place": {
                "rank": rank,
                "size": len(hosts),
                "address": hosts[rank],
                "local_rank": hosts[:rank].count(hosts[rank]),
                "local_size": hosts.count(hosts[rank]),
                "original": stage.original,
            },
            "executors": asdict(stage.executors),
            "folder": str(self._folder),
            "worker": os.getpid(),
            "worker_bytes": round_up(max(_WORKER_BYTES, *map(int, ready))),
        }
        try:
            outcome: Json = ask_child(_RANK, request, {}, self._relay)["outcome"]
        except ChildDied as error:
            raise MemfitError(
                f"on {hosts[rank]}, {error}: the executor's stderr may say why, and status -9 is often its "
                "container's limit on memory"
            ) from None
        return outcome

    def meet(self, message: str) -> list[str]:
        met, self._has_met = self._has_met, True
        return [] if met else self._context.allGather(message)

    def pieces(self) -> Batches:
        top = self._own_output.parent
        for path in sorted([*self._own_output.rglob("*"), *top.glob("*.rejected")]):
            if path.is_file():
                with path.open("rb") as file:
                    for at in range(0, max(1, path.stat().st_size), _PIECE_BYTES):
                        yield _row(str(path.relative_to(top)), at, file.read(_PIECE_BYTES))

    def quoting_rows(self, message: str) -> str:
        """A line of this task's own file means nothing to the user, so it is shown."""

        def quote(match: re.Match[str]) -> str:
            with self._files[match[1]].open("rb") as lines:
                line = next(islice(lines, int(match[2]) - 1, None), b"").decode(errors="replace").strip()
            return f"the row {line[:200]}{'...' * (len(line) > 200)}"

        return re.sub(rf"{re.escape(str(self._folder))}/(\w+)\.jsonl, line (\d+)", quote, message)

    def _output(self) -> Path:
        destination = self._stage.destination
        if self._context.partitionId() == 0:
            if os.path.exists(destination.sign) and os.access(Path(destination.sign).parent, os.W_OK):
                return Path(destination.path)
            if destination.refusal and not self._stage.flags["dry_run"]:
                raise InputError(destination.refusal)
        return self._own_output

    def _spool(self, batches: Batches) -> None:
        try:
            for path in self._files.values():
                path.touch()
            for role, lines in _runs(batches):
                with self._files[role].open("ab") as file:
                    file.writelines(line + b"\n" for line in lines)
        except OSError as error:
            raise explain(
                error, f"a partition under {self._folder.parent} (spark.local.dir)", False
            ) from None

    def _relay(self) -> None:
        """The rank cannot call Spark, so it asks in a file."""
        if not self._has_met and (asked := self._folder / "asked").exists():
            said = self.meet(asked.read_text())
            if "" in said:
                raise OtherRankError(f"rank {said.index('')} could not start")
            write_atomically(self._folder / "answered", json.dumps(said).encode())


def _runs(batches: Batches) -> Iterator[tuple[str, list[bytes]]]:
    for batch in batches:
        lines, start = column_of(batch.column(1)), 0
        for role, run in groupby(column_of(batch.column(0)).cells(0, len(batch))):
            end = start + sum(1 for _ in run)
            yield ROLES[role], lines.cells(start, end)
            start = end


def hosts_of(addresses: list[str]) -> list[str]:
    """Where the ranks listen, from Spark's HOST:PORT of each. Ranks that share one host stay on loopback."""
    hosts = [re.sub(r":\d+\Z", "", address).strip("[]") for address in addresses]
    return hosts if len(set(hosts)) > 1 else ["127.0.0.1"] * len(hosts)


def _row(name: str, at: int, data: bytes) -> object:
    return batch_of(name=(pa.string(), [name]), at=(pa.int64(), [at]), data=(pa.binary(), [data]))
