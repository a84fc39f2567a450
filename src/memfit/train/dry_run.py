"""The disk and the time that a training job needs, over all its ranks."""

import os
import shutil
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from memfit.errors import MemfitError
from memfit.job.report import counted, format_seconds
from memfit.memory.sizes import MIB, format_size
from memfit.train.data import Data
from memfit.train.distributed.rank import Rank
from memfit.train.frozen.cache import existing_above
from memfit.train.goals.goal import TRAINING
from memfit.train.loop import checkpoint_spacing
from memfit.train.method import Method
from memfit.train.order import BatchOrder

_TIMED_MIB = 32


def check_disk(job: Rank, method: Method, data: Data, output_folder: Path) -> dict[str, Any]:
    """Refuses a job that a disk cannot hold. Gives the sizes, for the receipt."""
    disk, cache = method.disk(), method.cache
    own_bytes = disk.model_bytes + disk.checkpoint_bytes
    spooled_bytes = sum(corpus.disk_bytes for corpus in data.corpora.values())
    spooled_bytes, cache_bytes = job.group.totals(spooled_bytes + disk.scratch_bytes, disk.cache_bytes)
    host_bytes, host_scratch_bytes = map(job.on_this_host, (disk.cache_bytes, disk.scratch_bytes))
    if disk.cache_is_common:
        cache_bytes = host_bytes = disk.cache_bytes
    details: dict[str, Any] = {
        "disk_bytes": own_bytes + cache_bytes + spooled_bytes,
        "model_bytes": disk.model_bytes,
        "disk_summary": f"at most; the finished model takes {format_size(disk.model_bytes)}",
    }
    needs = [(output_folder, own_bytes, "name an output on another disk")] * job.group.is_leader
    if disk.scratch:
        details["scratch_bytes"] = disk.scratch_bytes
        details["disk_summary"] += (
            f", and streaming takes {format_size(disk.scratch_bytes)} in {disk.scratch}"
        )
        needs.append((disk.scratch, host_scratch_bytes, "raise --budget until the weights are resident"))
    if cache:
        details |= {"cache": str(cache), "cache_bytes": cache_bytes}
        if cache_bytes:
            details["disk_summary"] += f", and the cache in {cache} {format_size(cache_bytes)}"
        needs.append((existing_above(cache), host_bytes, "give --cache-dir on another disk"))
    by_disk: Counter[int] = Counter()
    for folder, size_bytes, fix in needs:
        by_disk[folder.stat().st_dev] += size_bytes
        needed, free = by_disk[folder.stat().st_dev], shutil.disk_usage(folder).free
        if size_bytes and needed > free:
            shortage = (
                f"the job needs {format_size(needed)} on the disk of {folder}, which has "
                f"{format_size(free)} free: free some, or {fix}"
            )
            if not job.options.dry_run:
                raise MemfitError(shortage)
            job.report.note(shortage)
    return details


def writing_seconds_a_byte(folder: Path) -> float:
    """As a checkpoint is written: through to the disk."""
    piece, started = os.urandom(MIB), time.perf_counter()
    with suppress(OSError), TemporaryFile(dir=folder, buffering=0) as file:  # a full disk has its own note
        for _ in range(_TIMED_MIB):
            file.write(piece)
        os.fsync(file.fileno())
    return (time.perf_counter() - started) / (_TIMED_MIB * MIB)


def estimate_time(job: Rank, method: Method, data: Data, order: BatchOrder) -> dict[str, Any]:
    """Every epoch is taken to give the best model so far."""
    planning = sum(job.stopwatch.stages().values())  # with reading; a real run does it all again
    seconds, epochs = method.estimate(order), method.hyper.epochs
    units = Counter({role: corpus.units for role, corpus in data.corpora.items()})
    validated = units["validation"] + units[TRAINING] * order.held_out / order.rows
    checkpoint = seconds.get("checkpoint", 0)
    # Some come during an epoch, and one after each but the last.
    checkpoints = seconds["training"] // checkpoint_spacing(checkpoint) + (epochs - 1) / epochs
    saving = checkpoints * checkpoint + seconds.get("best", 0)
    own = (
        planning + seconds["preparing"],
        seconds["training"] + validated * seconds["scoring"] + saving,
        units["test"] * seconds["scoring"] + seconds.get("finishing", 0),
    )
    first, epoch, last = map(max, zip(*job.group.gather(own), strict=True))
    written = {"step_bytes": int(seconds["step_bytes"])} if "step_bytes" in seconds else {}
    return {
        **written,
        "estimated_rows": order.trained,
        "epochs": epochs,
        "estimated_preparing_seconds": round(first, 1),
        "estimated_epoch_seconds": round(epoch, 1),
        "estimated_seconds": round(first + epochs * epoch + last, 1),
        "time_summary": f": {format_seconds(first)} to prepare, then {epochs:,} x {format_seconds(epoch)} "
        f"for an epoch of {counted(order.trained, data.goal.rows)}",
    } | ({} if (download := method.download_bytes()) is None else {"download_bytes": download})
