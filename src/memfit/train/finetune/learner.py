"""Trains a `transformers` model, or an adapter. A logical batch is summed over micro-batches of any size."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from memfit.memory.allocator import trim
from memfit.models.families.spec import EncoderSpec
from memfit.runtime.torch.runner import cpu_kernels, quiet_transformers
from memfit.runtime.torch.streaming.moving import move_model
from memfit.runtime.torch.tracing.job import TorchJob
from memfit.runtime.torch.tracing.program import closing_token
from memfit.train.corpus import Corpus
from memfit.train.distributed.process_group import ProcessGroup
from memfit.train.finetune.checkpointing import enable_checkpointing
from memfit.train.finetune.footprint import FinetuneWay
from memfit.train.finetune.heap import Heap
from memfit.train.finetune.loading import load_model, read_in_place, start_head
from memfit.train.finetune.lora import Adapter, hold_whole
from memfit.train.finetune.lora_layers import LoraLayers
from memfit.train.finetune.objectives import Objective, Passage
from memfit.train.finetune.state import TrainingState
from memfit.train.finetune.streamed import StreamedParameters
from memfit.train.finetune.windows import SORTED_TOKENS, Example, evened, take
from memfit.train.learner import Found

_WARM_UP = 0.1
_PASSAGE_BYTES = 256


class FinetuneLearner:
    """`rows_at_once` says how many sequences of a length fit; if none, one runs with checkpointing.

    A streamed way keeps its files in `scratch`; with `lora` it reads the checkpoint, and needs none.
    """

    def __init__(
        self,
        objective: Objective,
        config: Any,
        job: TorchJob,
        corpus: Corpus[Any],
        seed: int,
        steps: int,
        way: FinetuneWay,
        rows_at_once: Callable[[int], int],
        scratch: Path | None,
        group: ProcessGroup,
        lora: LoraLayers | None,
    ) -> None:
        self._group = group
        self._objective, self._corpus, self._device = objective, corpus, job.device
        self._seed, self._steps, self._rows_at_once = seed, steps, rows_at_once
        self._pads = isinstance(
            objective.task.model.spec, EncoderSpec
        )  # in others, padding may reach the results
        self._padding_tokens = way.padding_tokens * self._pads
        self._closing_token, self._padding_id = (
            closing_token(config, job),
            getattr(config.get_text_config(), "pad_token_id", None),
        )
        # A decoder's classifier finds the last token by the padding id, and without one takes one text.
        self._is_lone = job.task == "classify" and self._padding_id is None
        with ExitStack() as self._undo:
            self._undo.enter_context(torch.random.fork_rng([torch.device(job.device)] if job.on_cuda else []))
            self._undo.enter_context(quiet_transformers())
            self._undo.enter_context(torch.enable_grad())
            self._undo.enter_context(cpu_kernels(way.threads))
            torch.manual_seed(seed)
            streamed = None
            if scratch:
                streamed = self._undo.enter_context(closing(StreamedParameters(scratch, way.threads)))
            model, trained = self._load(config, job, streamed, way.streamed, lora)
            self._model, self._takes_types = (
                model,
                "token_type_ids" in inspect.signature(model.forward).parameters,
            )
            trim()
            if model.supports_gradient_checkpointing and not streamed:
                enable_checkpointing(model, job.on_cuda)
            self._switches = [one for one in model.modules() if getattr(one, "gradient_checkpointing", False)]
            self._state = self._undo.enter_context(closing(TrainingState(trained, streamed)))
            self._heap = self._undo.enter_context(closing(Heap(way.kept_bytes)))
            self._saving: AbstractContextManager[Any] = (
                streamed.spill(self._heap.tidy) if streamed else nullcontext()
            )
            self._undo = self._undo.pop_all()

    def _load(
        self,
        config: Any,
        job: TorchJob,
        streamed: StreamedParameters | None,
        streams: bool,
        lora: LoraLayers | None,
    ) -> tuple[Any, Any]:
        """The model, and the module that has what is trained."""
        source, chance = self._objective.task.model, torch.Generator().manual_seed(self._seed)
        weights = self._undo.enter_context(closing(source.open_weights()))  # which checks the files
        adopt = streamed.adopt if streamed else read_in_place if streams else None
        model, fresh = load_model(source, weights, config, job, adopt)
        start_head(model, fresh, self._objective.old_rows, weights, chance)
        if lora:
            hold_whole(model, lora.whole)
        if job.on_cuda:
            move_model(model, job.device)
        if not lora:
            return model, model
        with torch.device(job.device):
            adapter = Adapter(model, lora, fresh)
        adapter.start(chance, weights)
        return model, adapter

    def gradient(self, batch: Sequence[int], step: int) -> tuple[float, int]:
        self._model.train()
        torch.manual_seed(int(self._group.own_seed(self._seed, step).generate_state(1)[0]))
        self._state.clear_gradients()
        loss, count = 0.0, 0
        own: Iterator[Example] = chain.from_iterable(
            self._objective.examples(self._corpus[number]) for number in self._corpus.own(batch)
        )
        if self._group.size > 1:
            own = evened(own, self._group, self._pads)
        while waiting := take(own, SORTED_TOKENS):
            for members in self._micro_batches(waiting):
                examples = [waiting[member] for member in members]
                for part in self._switches:
                    part.gradient_checkpointing = not self._rows_at_once(len(examples[0].ids))
                with self._saving:
                    total, losses = self._objective.loss(self._forward(examples), examples)
                total.backward()  # type: ignore[no-untyped-call]
                loss, count = loss + total.item(), count + losses
        return self._sum_over_ranks(loss, count) if self._group.size > 1 else (loss, count)

    def _sum_over_ranks(self, loss: float, count: int) -> tuple[float, int]:
        counts = np.array([loss, count])
        self._group.all_reduce(counts)
        self._state.sum_over(self._group)
        return float(counts[0]), int(counts[1])

    def update(self, step: int, rate: float, rows: int, losses: int) -> None:
        warming = max(1, round(_WARM_UP * self._steps))
        share = min((step + 1) / warming, (self._steps - step) / max(1, self._steps - warming))
        self._state.update(step, rate * share, max(losses, 1))

    def predict(self, corpus: Corpus[Any], numbers: Iterable[int], found: Found) -> None:
        self._model.eval()
        rows: list[tuple[Any, Passage]] = []

        def flush() -> None:
            stream = chain.from_iterable(passage.examples for _, passage in rows)
            while waiting := take(stream, SORTED_TOKENS):
                outputs: dict[int, Any] = {}
                for members in self._micro_batches(waiting):
                    examples = [waiting[member] for member in members]
                    with torch.no_grad():
                        made = self._objective.outputs(self._forward(examples), examples)
                    outputs.update(zip(members, made, strict=True))
                for member, example in enumerate(waiting):
                    assert example.receive
                    example.receive(outputs[member])
            for record, passage in rows:
                found(record, passage.result())
            rows.clear()

        held_bytes = 0
        for number in numbers:
            rows.append((record := corpus[number], self._objective.passage(record)))
            held_bytes += corpus.row_bytes_of(number) + _PASSAGE_BYTES
            if held_bytes > 16 * SORTED_TOKENS:
                flush()
                held_bytes = 0
        flush()

    def save(self, path: Path, whole_state: bool) -> None:
        self._state.save(path, whole_state)

    def restore(self, path: Path, whole_state: bool) -> None:
        self._state.restore(path, whole_state)

    def follow_leader(self, whole_state: bool) -> None:
        if self._group.size > 1:
            self._state.follow_leader(self._group, whole_state)

    def close(self) -> None:
        self._model, self._switches = None, []
        self._undo.close()

    def _micro_batches(self, examples: list[Example]) -> Iterator[list[int]]:
        """Each is some of these examples, by their places, with the longest first."""
        lengths, end = [len(one.ids) for one in examples], self._closing_token
        closings = [0 if end is None else int((one.ids == end).sum()) for one in examples]
        waiting = sorted(range(len(examples)), key=lambda member: (-lengths[member], closings[member]))
        while waiting:
            longest, closing_count = lengths[waiting[0]], closings[waiting[0]]
            most = 1 if self._is_lone else self._rows_at_once(longest)
            alike = takewhile(lambda member, count=closing_count: closings[member] == count, waiting[:most])  # type: ignore[misc]
            padding = np.cumsum([longest - lengths[member] for member in alike])
            count = max(1, int((padding <= self._padding_tokens).sum()))
            yield waiting[:count]
            del waiting[:count]
            self._heap.tidy()

    def _forward(self, examples: list[Example]) -> Any:
        ids = np.full((len(examples), len(examples[0].ids)), self._padding_id or 0)
        mask, types = np.zeros_like(ids), np.zeros_like(ids)
        for row, one in enumerate(examples):
            ids[row, : len(one.ids)], mask[row, : len(one.ids)] = one.ids, 1
            types[row, one.second_start : len(one.ids)] = 1
        given = {"input_ids": ids, "attention_mask": mask}
        if self._takes_types and types.any():
            given["token_type_ids"] = types
        return self._model(
            **{name: torch.from_numpy(values).to(self._device) for name, values in given.items()}
        )
