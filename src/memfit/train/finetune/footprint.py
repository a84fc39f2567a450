"""What fine-tuning costs, from traces of the model's training step at its longest input."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

from memfit.runtime.torch.backend import margin
from memfit.runtime.torch.tracing.configs import build_empty
from memfit.runtime.torch.tracing.job import TorchJob
from memfit.runtime.torch.tracing.loading import Headers, worst_checkpoint
from memfit.runtime.torch.tracing.trace import Trace
from memfit.runtime.torch.tracing.tracer import trace_job
from memfit.train.finetune.gradients import sparse_table
from memfit.train.finetune.windows import PADDING_TOKENS

_SHORT_TOKENS = 8
# Products gain nothing from more tokens than these at once.
_MOST_TOKENS = {False: 1024, True: 32768}
_FEWEST_TOKENS = 32
# In traced sizes: the freed blocks that may be kept, and a micro-batch in such a heap, with its holes.
_KEPT, _WITH_HOLES = 1.25, 2.5
_REUSING_TOKENS = 512  # the plan has room for a micro-batch several times over, and more would gain little


class FinetuneWay(NamedTuple):
    room_bytes: int  # for a micro-batch's activations
    kept_bytes: int = 0  # see `Heap`
    holes_bytes: int = 0
    threads: int = 1

    @property
    def share_of_products(self) -> float:
        """A step's rate, padding and all, against that of one large product."""
        return 0.8 if self.kept_bytes else 0.6


@dataclass(frozen=True)
class FinetuneCosts:
    weights_bytes: int
    passing_bytes: int  # a gradient, on its way to being added to the sum
    token_bytes: int  # of activations, at the most
    sequence_bytes: int
    checkpointed_bytes: int | None  # for one of the longest inputs; None if the model cannot do that
    token_flops: int
    job: TorchJob
    mapped_bytes: int = 0  # of the checkpoint's files, which may stay beside the weights
    loading_bytes: int = 0

    def ways(self) -> list[FinetuneWay]:
        """The fastest first. Reusing freed memory gains more than a larger micro-batch does."""
        most, least = max(_MOST_TOKENS[self.job.on_cuda], self.job.length), self.job.length
        longest = self.sequence_bytes + least * self.token_bytes
        sizes = [most * 3**cuts // 4**cuts for cuts in range(32)]
        rooms = {
            self.sequence_bytes + tokens * self.token_bytes for tokens in sizes if tokens >= _FEWEST_TOKENS
        }
        floor = longest if self.checkpointed_bytes is None else min(longest, self.checkpointed_bytes)
        ways = sorted(map(FinetuneWay, {floor, *(room for room in rooms if room > floor)}), reverse=True)
        if not self.job.on_cuda:
            room = self.sequence_bytes + max(_REUSING_TOKENS, least) * self.token_bytes
            traced = room / margin(self.job)
            ways.insert(0, FinetuneWay(room, int(_KEPT * traced), max(0, int(_WITH_HOLES * traced) - room)))
        return ways

    def on_threads(self, ways: list[FinetuneWay], most: int) -> list[FinetuneWay]:
        """Each way on each number of threads, the fastest first."""

        def speed(way: FinetuneWay) -> float:
            tokens = max(1, self.tokens_at_once(way))
            return way.threads * way.share_of_products * tokens / (tokens + PADDING_TOKENS)

        every = (way._replace(threads=threads) for threads in range(most, 0, -1) for way in ways)
        return sorted(every, key=speed, reverse=True)

    def tokens_at_once(self, way: FinetuneWay) -> int:
        return (way.room_bytes - self.sequence_bytes) // self.token_bytes

    def rows_at_once(self, room_bytes: int, length: int) -> int:
        """0 if even one sequence of this length needs checkpointing."""
        return room_bytes // (self.sequence_bytes + length * self.token_bytes)


def trace_costs(
    config: Any, headers: Headers | None, max_length: int, device: str, pads_inside: bool
) -> FinetuneCosts:
    """`pads_inside`: the model may pad every input to a block, so a short one has a cost of its own."""
    job = TorchJob("ner", 1, max_length, mode="training", optimizer="sgd", device=device)
    stored = worst_checkpoint(config, job, headers)
    empty, trace = build_empty(config, "ner", "float32", stored.untied), trace_job(config, job, stored.untied)

    def activations(traced: Trace) -> int:
        changes = (
            block.size_bytes * (2 * taken - 1)
            for block, taken in traced.events
            if block.part == "activations"
        )
        return int(margin(job) * max(accumulate(changes)))

    checkpointed = None
    if empty.supports_gradient_checkpointing:
        checkpointed = activations(trace_job(config, replace(job, checkpointing=True)))
    short = activations(trace_job(config, replace(job, length=_SHORT_TOKENS))) if pads_inside else 0
    table = sparse_table(empty)
    dense = [values.numel() for values in empty.parameters() if table is None or values is not table.weight]
    token_bytes = -(-activations(trace) // max_length)
    return FinetuneCosts(
        trace.weights_bytes,
        8 * max(dense),
        token_bytes,
        short,
        checkpointed,
        trace.flops // max_length,
        job,
        mapped_bytes=stored.whole_bytes(trace) - trace.weights_bytes,
        loading_bytes=stored.loading_bytes(trace, at_most=True),
    )
