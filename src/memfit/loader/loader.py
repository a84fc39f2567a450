"""`memfit.Loader`."""

import contextlib
import os
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np

from memfit.errors import InputError, MemfitError
from memfit.job.cloud.urls import is_url, parse_url
from memfit.job.extras import require_extra
from memfit.loader import options
from memfit.loader.epoch import run_epoch
from memfit.loader.footprint import plan_loader
from memfit.loader.gather import Gathered
from memfit.loader.prefetch import Prefetcher
from memfit.loader.schedule import Schedule
from memfit.loader.source import LoaderData
from memfit.loader.state import make_state, read_state
from memfit.loader.store import is_data
from memfit.memory.budget import resolve_budget
from memfit.memory.meter import process_bytes
from memfit.memory.receipt import Receipt


@dataclass(frozen=True)
class LoaderReceipt(Receipt):
    """`stages` has the caller's `work`, and the overhead: `open` and `wait`."""

    wait_share: float = 0.0  # wait / (wait + work)
    background_seconds: float = 0.0  # spent making batches, beside the loop


class Loader:
    """Batches of torch tensors from a folder that `memfit prepare` or `datasets`' save_to_disk wrote.

    A batch has `batch_size` rows (32), or as many as fit in `max_tokens` once padded. Their order depends
    on the data, `seed` and the epoch, and never on `budget`. docs/loader.md has the rest.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        batch_size: int | None = None,
        *,
        max_tokens: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        budget: str | int | None = None,
        columns: Sequence[str] | None = None,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        device: Any = None,
        pad_token_id: int | None = None,
    ) -> None:
        if find_spec("torch") is None:
            require_extra("torch", "memfit.Loader")
        self._device = options.check_device(device)
        started = time.perf_counter()
        chosen = options.check_settings(batch_size, max_tokens, shuffle, seed, drop_last, rank, world_size)
        if pad_token_id is not None:
            pad_token_id = options.whole_number("pad_token_id", pad_token_id, -(2**31))
        path, self._budget = options.check_folder(folder), resolve_budget(budget, name="budget")
        name, copying_bytes = str(path), 0
        if is_url(folder):
            from memfit.tables.storage.folder_copy import COPYING_BYTES, FolderCopy

            name, copying_bytes = str(url := parse_url(folder)), COPYING_BYTES
            self._copy = FolderCopy(url, is_data, "a folder of prepared data")
            path = self._copy.path
        self._source = LoaderData(path, options.check_columns(columns), chosen, pad_token_id)
        self._plan = plan_loader(self._source, self._budget, self._device.type == "cuda", copying_bytes)
        self._plan.require_fit(f"a loader of {name}", "budget")
        self._epoch = self._step = 0
        self._resuming = False
        self._schedule: Schedule = self._source.schedule(0)
        self._running: Prefetcher[Gathered] | None = None
        self._counts = dict.fromkeys(("rows", "tokens", "batches", "padding"), 0)
        self._seconds = {"open": time.perf_counter() - started, "work": 0.0, "wait": 0.0}
        self._background_seconds = 0.0

    @property
    def epoch(self) -> int:
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. A state just loaded for the same epoch keeps its place."""
        epoch = options.whole_number("epoch", epoch, 0)
        if not (self._resuming and epoch == self._epoch):
            self._move_to(epoch, 0)

    def __len__(self) -> int:
        """The batches in this epoch, the same on every rank."""
        return self._schedule.steps

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """From the start of the epoch; or, once after `load_state_dict`, from where that state was taken."""
        self._stop()
        if not self._resuming:
            self._step = 0
        return self._batches()

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was handed out, as plain JSON."""
        return make_state(self._source, self._epoch, self._step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._move_to(*read_state(self._source, state))

    def receipt(self) -> LoaderReceipt:
        """Of every pass so far."""
        plan, seconds, blocks = self._plan, self._seconds, self._source.blocks
        looping = seconds["work"] + seconds["wait"]
        return LoaderReceipt(
            plan.budget_bytes,
            plan.smallest_budget_bytes,
            plan.footprint.peak_bytes,
            {
                "batches_ahead": plan.way.ahead,
                "windows": blocks.windows,
                "window_rows": blocks.rows // max(1, blocks.windows),
                "parts_bytes": plan.footprint.peak_parts,
            },
            safe_limit_bytes=self._budget.safe_limit(
                plan.footprint.peak_bytes, plan.smallest_budget_bytes, process_bytes()
            ),
            rows=self._counts["rows"],
            tokens=self._counts["tokens"],
            seconds=round(sum(seconds.values()), 4),
            stages={name: round(spent, 4) for name, spent in seconds.items()},
            counts={name: self._counts[name] for name in ("batches", "padding")},
            wait_share=seconds["wait"] / looping if looping else 0.0,
            background_seconds=round(
                self._background_seconds + (self._running.busy_seconds if self._running else 0), 4
            ),
        )

    def _move_to(self, epoch: int, step: int) -> None:
        self._stop()
        started = time.perf_counter()
        schedule = self._schedule if epoch == self._epoch else self._source.schedule(epoch)
        self._seconds["wait"] += time.perf_counter() - started
        if step > schedule.steps:
            raise InputError(f"the loader state is at step {step} of an epoch that has {schedule.steps}")
        self._schedule, self._epoch, self._step, self._resuming = schedule, epoch, step, step > 0

    def _stop(self) -> None:
        """There is memory for one pass at a time."""
        running, self._running = self._running, None
        if running:
            running.close()
            self._background_seconds += running.busy_seconds

    def _batches(self) -> Iterator[dict[str, Any]]:
        asked = time.perf_counter()
        self._stop()
        self._step, self._resuming = self._step if self._resuming else 0, False
        way, counts, seconds = self._plan.way, self._counts, self._seconds
        arrays = run_epoch(self._source, self._schedule, self._step, way)
        running = self._running = Prefetcher(_as_tensors(arrays, self._device), way.bundle, way.bundles)
        moving = self._device.type != "cpu"
        try:
            while batch := running.take():
                cells = _moved(batch.cells, self._device) if moving else batch.cells.copy()
                self._step += 1
                counts["batches"] += 1
                counts["rows"] += batch.rows
                counts["tokens"] += batch.tokens
                counts["padding"] += batch.padding
                handed = time.perf_counter()
                seconds["wait"] += handed - asked
                yield cells
                asked = time.perf_counter()
                seconds["work"] += asked - handed
                if running.closed:
                    raise MemfitError(
                        "this pass over the loader was ended by a newer one, set_epoch or load_state_dict: "
                        "to read the data twice at once, make two loaders"
                    )
            seconds["wait"] += time.perf_counter() - asked
        finally:
            if self._running is running:
                self._stop()


def _as_tensors(batches: Generator[Gathered, None, None], device: Any) -> Generator[Gathered, None, None]:
    import torch

    # Asked here, in the caller's thread: a new thread's current GPU is the first, whatever its rank.
    gpu = None
    if device.type == "cuda":
        gpu = torch.cuda.current_device() if device.index is None else device.index

    def convert() -> Generator[Gathered, None, None]:
        if gpu is not None:
            torch.cuda.set_device(gpu)
        with contextlib.closing(batches):
            for batch in batches:
                for name, cell in batch.cells.items():
                    if isinstance(cell, np.ndarray):
                        tensor = torch.from_numpy(cell)
                        batch.cells[name] = tensor if gpu is None else tensor.pin_memory()
                yield batch

    return convert()


def _moved(cells: dict[str, Any], device: Any) -> dict[str, Any]:
    """On the caller's stream, so that the copy needs no waiting and only this batch is on the device."""
    pinned = device.type == "cuda"
    return {
        name: cell if isinstance(cell, list) else cell.to(device, non_blocking=pinned)
        for name, cell in cells.items()
    }
