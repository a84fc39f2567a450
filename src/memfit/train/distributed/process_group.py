"""The ranks that train one model together, and what they can tell each other."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memfit.errors import InputError
from memfit.train.distributed.exchange import SwapBoxes

_TORCHRUN = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class Ranks:
    """A process's place among the ranks, and how they find each other: by `meet`, `file`, or torchrun."""

    rank: int
    size: int
    address: str | None = None  # this rank listens on no other
    meet: Callable[[str], Sequence[str]] | None = None  # gives what each rank called it with, in order
    file: str | None = None  # a new one, which every rank can write
    own_inputs: bool = False  # each rank is given its own part of the data, and not the whole
    local_rank: int = 0  # among the ranks on this host, which share its memory, cores and disks
    local_size: int = 1
    original: str | None = None  # where the model is, if this rank was given a copy that does not last
    exchange: SwapBoxes | None = None  # if one parent forked them


def torchrun_ranks() -> Ranks | None:
    """None unless this process is one of several that a launcher has started."""
    if not all(os.environ.get(name) for name in _TORCHRUN):
        return None
    usual = {"RANK": "", "WORLD_SIZE": "", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "MASTER_PORT": ""}
    given = {name: os.environ.get(name) or value for name, value in usual.items()}
    for name, value in given.items():
        if not (value.isascii() and value.isdecimal() and len(value) < 6):
            raise InputError(f"the environment has {name}={value}: make it a whole number, or unset it")
    rank, size, local_rank, local_size, _ = map(int, given.values())
    if rank >= size:
        raise InputError(f"the environment has RANK={rank} and WORLD_SIZE={size}: ranks count from 0")
    return Ranks(rank, size, local_rank=local_rank, local_size=max(1, local_size)) if size > 1 else None


class ProcessGroup:
    """This class is a rank that is alone. Where there are more, all make the same calls in the same order."""

    buffer_bytes = 0

    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.rank, self.size = ranks, ranks.rank, ranks.size
        self.is_leader = ranks.rank == 0  # it alone writes, and reads checkpoints

    def all_reduce(self, values: NDArray[Any]) -> None:
        """In place. Every rank gets the same bits."""

    def expect(self, values: NDArray[Any]) -> None:
        """Say that the next call will sum `values`: a rank that is ahead may then send its part early."""

    def broadcast(self, values: NDArray[Any], source: int = 0) -> None:
        """Overwrite `values` with those of one rank."""

    def check(self) -> None:
        """Raise if another rank has failed. For long work; unlike the other calls, it does not wait."""

    def broadcast_object(self, value: Any, source: int = 0) -> Any:
        """One rank's value, as JSON carries it."""
        text = np.frombuffer(bytearray(json.dumps(value if source == self.rank else 0).encode()), np.uint8)
        length = np.array([len(text)], np.int64)
        self.broadcast(length, source)
        if source != self.rank:
            text = np.empty(length[0], np.uint8)
        self.broadcast(text, source)
        return json.loads(text.tobytes())

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, which should be small."""
        return [self.broadcast_object(value, source) for source in range(self.size)]

    def own_seed(self, *seed: int) -> np.random.SeedSequence:
        """A stream of random numbers that no other rank draws."""
        return np.random.SeedSequence(seed, spawn_key=(self.rank,) if self.rank else ())

    def totals(self, *counts: int) -> list[int]:
        values = np.array(counts, np.int64)
        self.all_reduce(values)
        sums: list[int] = values.tolist()
        return sums


ALONE = ProcessGroup(Ranks(0, 1))
