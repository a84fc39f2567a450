"""What fine-tuning costs, from traces of the model's training step at its longest input."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from memfit.memory.footprint import Parts
from memfit.runtime.torch.backend import margin
from memfit.runtime.torch.streaming.footprint import StreamedTrace, trace_streamed
from memfit.runtime.torch.tracing.configs import build_empty
from memfit.runtime.torch.tracing.job import TorchJob
from memfit.runtime.torch.tracing.loading import Headers, worst_checkpoint
from memfit.runtime.torch.tracing.trace import Trace
from memfit.runtime.torch.tracing.tracer import trace_job
from memfit.train.finetune.checkpointing import enable_checkpointing
from memfit.train.finetune.gradients import sparse_table
from memfit.train.finetune.lora import Adapter
from memfit.train.finetune.lora_layers import LoraLayers
from memfit.train.finetune.streamed import updating_bytes
from memfit.train.finetune.windows import PADDING_TOKENS

_SHORT_TOKENS = 8
_CLASS_BYTES = 32  # a logit, its flag, their gradients and what the loss makes on the way
# Products gain nothing from more tokens than these at once.
_MOST_TOKENS = {False: 1024, True: 32768}
_FEWEST_TOKENS = 32
# In traced sizes: the freed blocks that may be kept, and a micro-batch in such a heap, with its holes.
_KEPT, _WITH_HOLES = 1.25, 2.5
_REUSING_TOKENS = 512  # the plan has room for a micro-batch several times over, and more would gain little
_STREAMED_PADDING_TOKENS = 128  # each micro-batch reads the weights twice, and rewrites their gradients
_STREAMED_SHARE = 0.75
_STREAMED_KEPT = (3, 2, 1.5, 1, 0)  # in rooms
_SENTENCE_TOKENS = 64
_STREAMED_TOKENS = (1024, 768, 512, 384, 256, 128)
_STREAMED_GPU_TOKENS = (16384, 8192, 4096, 2048, *_STREAMED_TOKENS)


class FinetuneWay(NamedTuple):
    room_bytes: int  # for a micro-batch's activations
    kept_bytes: int = 0  # see `Heap`
    holes_bytes: int = 0
    threads: int = 1
    streamed: bool = False

    @property
    def padding_tokens(self) -> int:
        """A micro-batch of its own costs about as much as this much padding."""
        return _STREAMED_PADDING_TOKENS if self.streamed else PADDING_TOKENS

    @property
    def share_of_products(self) -> float:
        """A step's rate, padding and all, against that of one large product."""
        return (0.8 if self.kept_bytes else 0.6) * (_STREAMED_SHARE if self.streamed else 1)


@dataclass(frozen=True)
class StreamedCosts:
    """Only a few operators' activations are in memory at once, and attention's scores may be most of them.

    So a token of a long input costs more than one of a sentence, and both lengths are traced.
    """

    lengths: tuple[int, int]
    traces: tuple[StreamedTrace, StreamedTrace]
    activation_bytes: tuple[int, int]
    pads_inside: bool

    def _at(self, length: int, short: int, longest: int) -> int:
        if self.pads_inside:
            return min(short + longest * length // self.lengths[1], max(short, longest))
        return int(np.interp(length, (0, *self.lengths), (0, short, longest)))

    def row_bytes(self, length: int) -> int:
        return max(1, self._at(length, *self.activation_bytes))

    def spilled_bytes(self, length: int) -> int:
        return self._at(length, *(trace.spilled_bytes for trace in self.traces))

    def tokens_at_once(self, room_bytes: int) -> int:
        return self.lengths[0] * room_bytes // self.activation_bytes[0]

    def ways(self, on_cuda: bool) -> list[FinetuneWay]:
        """Every one has room for the longest input."""
        floor = max(self.activation_bytes)
        counts, shares = (_STREAMED_GPU_TOKENS, (0,)) if on_cuda else (_STREAMED_TOKENS, _STREAMED_KEPT)
        sizes = (self.activation_bytes[0] * tokens // self.lengths[0] for tokens in counts)
        rooms = sorted({max(floor, size) for size in sizes} | {floor}, reverse=True)
        return [FinetuneWay(room, int(kept * room), streamed=True) for room in rooms for kept in shares]


@dataclass(frozen=True)
class AdapterCosts:
    """The weights are only read, so streaming them changes no activation and writes nothing."""

    trained_bytes: int
    read: StreamedTrace | None  # None if the weights cannot be streamed
    goes_on: bool  # from an adapter, whose first factors are then held too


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
    streamed: StreamedCosts | None = None
    adapter: AdapterCosts | None = None
    sentence_token_bytes: int | None = None  # in an input of a sentence's length, if that is less
    scores_bytes: int = 0  # a classifier's, for a text however short

    @property
    def trained_bytes(self) -> int:
        return self.adapter.trained_bytes if self.adapter else self.weights_bytes

    def tensors(self, way: FinetuneWay) -> Parts:
        """Where the model runs: on the GPU, if it has one."""
        weights, passing = self.weights_bytes, way.room_bytes
        if way.streamed:
            read = self._read()
            weights = read.held_bytes + (read.device_pieces_bytes if self.job.on_cuda else read.piece_bytes)
        if way.streamed and not self.adapter:
            # An update has the room of the activations, unless those are on a GPU.
            passing = passing if self.job.on_cuda else max(passing, updating_bytes(way.threads))
            trained = {"gradients": 2 * read.held_bytes, "optimizer": 2 * read.held_bytes}
        else:
            size = self.trained_bytes
            trained = {"gradients": size + self.passing_bytes, "optimizer": 2 * size}
        if self.adapter:
            trained["adapter"] = self.trained_bytes * (1 + self.adapter.goes_on)
            # A matrix that is read whole is read again for the backward pass, which may copy it.
            weights += 2 * read.whole_bytes if way.streamed else 0
        return {"weights": weights, **trained, "activations": passing + way.kept_bytes + way.holes_bytes}

    def host_tensors(self, way: FinetuneWay) -> Parts:
        """A GPU's weights pass through the host as they are loaded, and as an adapter is merged."""
        parts = {} if self.job.on_cuda else dict(self.tensors(way))
        if not way.streamed:
            parts["weights"] = self.weights_bytes + self.mapped_bytes
        elif self.job.on_cuda:
            parts["weights"] = self._read().held_bytes + self._read().host_pieces_bytes
            parts |= (
                {"adapter": self.trained_bytes}
                if self.adapter
                else {"optimizer": updating_bytes(way.threads)}
            )
        return parts

    def _read(self) -> StreamedTrace:
        """For a way that streams."""
        read = self.adapter.read if self.adapter else self.streamed and self.streamed.traces[1]
        assert read
        return read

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
        if self.adapter and self.adapter.read:
            ways += [way._replace(streamed=True) for way in ways]
        return ways + (self.streamed.ways(self.job.on_cuda) if self.streamed else [])

    def on_threads(self, ways: list[FinetuneWay], most: int) -> list[FinetuneWay]:
        """Each way on each number of threads, the fastest first."""

        def speed(way: FinetuneWay) -> float:
            tokens = max(1, self.tokens_at_once(way))
            return way.threads * way.share_of_products * tokens / (tokens + way.padding_tokens)

        every = (way._replace(threads=threads) for threads in range(most, 0, -1) for way in ways)
        # Streaming what is trained wears the disk, and a GPU would wait for every piece of the weights.
        is_last_resort = bool(self.streamed or self.job.on_cuda)
        return sorted(
            every, key=lambda way: (not (way.streamed and is_last_resort), speed(way)), reverse=True
        )

    def tokens_at_once(self, way: FinetuneWay) -> int:
        if self.streamed and way.streamed:
            return self.streamed.tokens_at_once(way.room_bytes)
        return (way.room_bytes - self.sequence_bytes) // self._token_bytes(_SENTENCE_TOKENS)

    def rows_at_once(self, way: FinetuneWay, length: int) -> int:
        """0 if even one sequence of this length needs checkpointing."""
        if self.streamed and way.streamed:
            row_bytes = self.streamed.row_bytes(length)
        else:
            row_bytes = self.sequence_bytes + length * self._token_bytes(length)
        return max(int(row_bytes <= way.room_bytes), way.room_bytes // (row_bytes + self.scores_bytes))

    def _token_bytes(self, length: int) -> int:
        """Attention's scores make a token's cost rise with the length, in a straight line."""
        if self.sentence_token_bytes is None:
            return self.token_bytes
        ends = self.sentence_token_bytes, self.token_bytes
        return math.ceil(np.interp(length, (_SENTENCE_TOKENS, self.job.length), ends))


def trace_costs(
    config: Any,
    job: TorchJob,
    headers: Headers | None,
    lora: LoraLayers | None,
    pads_inside: bool,
) -> FinetuneCosts:
    """`job` takes one of the longest inputs.

    `pads_inside`: the model may pad every input to a block, so a short one has a cost of its own.
    """
    stored, max_length = worst_checkpoint(config, job, headers), job.length

    def adapt(model: Any, fakes: Any) -> Any:
        if model.is_gradient_checkpointing:
            enable_checkpointing(model, job.on_cuda)
        if lora:
            with fakes:
                Adapter(model, lora, ())
        return nullcontext()

    traced_step = partial(trace_job, config, untied=stored.untied, adapt=adapt)
    empty, trace = build_empty(config, job.task, "float32", stored.untied), traced_step(job)

    def activations(traced: Trace) -> int:
        changes = (
            block.size_bytes * (2 * taken - 1)
            for block, taken in traced.events
            if block.part == "activations"
        )
        return int(margin(job) * max(accumulate(changes)))

    checkpointed = None
    if empty.supports_gradient_checkpointing:
        checkpointed = activations(traced_step(replace(job, checkpointing=True)))
    short = activations(traced_step(replace(job, length=_SHORT_TOKENS))) if pads_inside else 0
    table = sparse_table(empty)
    dense = [values.numel() for values in empty.parameters() if table is None or values is not table.weight]
    token_bytes = -(-activations(trace) // max_length)
    streamed, lengths = None, (min(_SENTENCE_TOKENS, max_length), max_length)
    adapter = sentence_token_bytes = None
    if lora and not pads_inside and max_length > _SENTENCE_TOKENS:  # LoRA has little else to cut
        sentence_bytes = activations(traced_step(replace(job, length=_SENTENCE_TOKENS)))
        sentence_token_bytes = -(-sentence_bytes // _SENTENCE_TOKENS)
    if lora:
        poolers = [name for name, _ in empty.named_parameters() if ".pooler" in name]  # which may be missing
        with torch.device("meta"):
            dense = [values.numel() for values in Adapter(empty, lora, poolers).parameters()]
        read = trace_streamed(config, replace(job, mode="inference"), headers, stored.untied)
        adapter = AdapterCosts(4 * sum(dense), read, bool(lora.stored))
    elif longest := trace_streamed(config, job, headers, stored.untied):
        shorter = replace(job, length=lengths[0])
        if usual := longest if shorter == job else trace_streamed(config, shorter, headers, stored.untied):
            sizes = activations(usual.trace), activations(longest.trace)
            streamed = StreamedCosts(lengths, (usual, longest), sizes, pads_inside)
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
        streamed=streamed,
        adapter=adapter,
        sentence_token_bytes=sentence_token_bytes,
        scores_bytes=_CLASS_BYTES * config.num_labels * (job.task == "classify"),
    )
