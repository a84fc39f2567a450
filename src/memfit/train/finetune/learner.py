"""Trains a whole `transformers` model. A logical batch is summed over micro-batches of any size."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from memfit.memory.allocator import trim
from memfit.models.families.spec import EncoderSpec
from memfit.predict.tasks.words import Embedding
from memfit.runtime.torch.runner import cpu_kernels, quiet_transformers
from memfit.runtime.torch.tracing.job import TorchJob
from memfit.train.corpus import Corpus, Sentence
from memfit.train.distributed.process_group import ProcessGroup
from memfit.train.finetune.footprint import FinetuneWay
from memfit.train.finetune.heap import Heap
from memfit.train.finetune.loading import load_model
from memfit.train.finetune.state import TrainingState
from memfit.train.finetune.streamed import StreamedParameters
from memfit.train.finetune.windows import SORTED_TOKENS, Example, evened, take
from memfit.train.learner import Tagged

_WARM_UP = 0.1


class FinetuneLearner:
    """`rows_at_once` says how many sequences of a length fit; if none, one runs with checkpointing.

    A streamed way keeps its files in `scratch`.
    """

    def __init__(
        self,
        task: Embedding,
        config: Any,
        job: TorchJob,
        corpus: Corpus,
        seed: int,
        steps: int,
        way: FinetuneWay,
        rows_at_once: Callable[[int], int],
        scratch: Path | None,
        group: ProcessGroup,
    ) -> None:
        self._group = group
        self._task, self._corpus, self._device = task, corpus, job.device
        self._seed, self._steps, self._rows_at_once = seed, steps, rows_at_once
        self._pads = isinstance(task.model.spec, EncoderSpec)  # in others, padding may reach the results
        self._padding_tokens = way.padding_tokens * self._pads
        with ExitStack() as self._undo:
            self._undo.enter_context(torch.random.fork_rng([torch.device(job.device)] if job.on_cuda else []))
            self._undo.enter_context(quiet_transformers())
            self._undo.enter_context(torch.enable_grad())
            self._undo.enter_context(cpu_kernels(way.threads))
            torch.manual_seed(seed)
            streamed = None
            if scratch:
                streamed = self._undo.enter_context(closing(StreamedParameters(scratch, way.threads)))
            model = load_model(task.model, config, job, streamed)
            self._model = model = model.to(job.device) if job.on_cuda else model
            trim()
            if model.supports_gradient_checkpointing and not streamed:
                model.gradient_checkpointing_enable({"use_reentrant": False})
            self._switches = [one for one in model.modules() if getattr(one, "gradient_checkpointing", False)]
            self._state = self._undo.enter_context(closing(TrainingState(model, streamed)))
            self._heap = self._undo.enter_context(closing(Heap(way.kept_bytes)))
            self._saving = streamed.spill(self._heap.tidy) if streamed else nullcontext()
            self._undo = self._undo.pop_all()

    def gradient(self, batch: Sequence[int], step: int) -> tuple[float, int]:
        self._model.train()
        torch.manual_seed(int(self._group.own_seed(self._seed, step).generate_state(1)[0]))
        self._state.clear_gradients()
        loss, words = 0.0, 0
        sentences = map(self._corpus.__getitem__, self._corpus.own(batch))
        own = (window for one in sentences for window in self._windows(one, one.tags))
        for windows in self._micro_batches(
            evened(own, self._group, self._pads) if self._group.size > 1 else own
        ):
            for part in self._switches:
                part.gradient_checkpointing = not self._rows_at_once(len(windows[0].ids))
            tags = torch.from_numpy(np.concatenate([window.tags for window in windows]).astype(np.int64))
            with self._saving:
                total = torch.nn.functional.cross_entropy(
                    self._logits(windows), tags.to(self._device), reduction="sum"
                )
            total.backward()  # type: ignore[no-untyped-call]
            loss, words = loss + total.item(), words + len(tags)
        return self._sum_over_ranks(loss, words) if self._group.size > 1 else (loss, words)

    def _sum_over_ranks(self, loss: float, words: int) -> tuple[float, int]:
        counts = np.array([loss, words])
        self._group.all_reduce(counts)
        self._state.sum_over(self._group)
        return float(counts[0]), int(counts[1])

    def update(self, step: int, rate: float, sentences: int, words: int) -> None:
        warming = max(1, round(_WARM_UP * self._steps))
        share = min((step + 1) / warming, (self._steps - step) / max(1, self._steps - warming))
        self._state.update(step, rate * share, words)

    def tag(self, corpus: Corpus, numbers: Iterable[int], tagged: Tagged) -> None:
        self._model.eval()
        waiting: list[tuple[Sentence, NDArray[np.uint16]]] = []

        def flush() -> None:
            for windows in self._micro_batches(window for pair in waiting for window in self._windows(*pair)):
                with torch.no_grad():
                    best = self._logits(windows).argmax(dim=1).cpu().numpy()
                for window in windows:
                    window.tags[:], best = best[: len(window.tags)], best[len(window.tags) :]
            for sentence, found in waiting:
                tagged(sentence, found.tolist())
            waiting.clear()

        held_bytes = 0
        for number in numbers:
            waiting.append((corpus[number], np.zeros(corpus.length(number), np.uint16)))
            held_bytes += corpus.row_bytes_of(number)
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

    def _windows(self, sentence: Sentence, tags: NDArray[Any]) -> Iterator[Example]:
        """Each word belongs to the window in which its first token is most central. A window may get none."""
        for sequence, note in self._task.word_sequences([sentence.words]):
            if count := len(note.firsts):
                yield Example(sequence.ids, note.kept.start + note.firsts, tags[:count])
                tags = tags[count:]

    def _micro_batches(self, windows: Iterator[Example]) -> Iterator[list[Example]]:
        while waiting := take(windows, SORTED_TOKENS):
            waiting.sort(key=lambda window: -len(window.ids))
            while waiting:
                longest = len(waiting[0].ids)
                padding = np.cumsum(
                    [longest - len(window.ids) for window in waiting[: self._rows_at_once(longest)]]
                )
                count = max(1, int((padding <= self._padding_tokens).sum()))
                yield waiting[:count]
                del waiting[:count]
                self._heap.tidy()

    def _logits(self, windows: list[Example]) -> torch.Tensor:
        """A row for each word."""
        ids = np.full(
            (len(windows), len(windows[0].ids)), getattr(self._model.config, "pad_token_id", None) or 0
        )
        mask = np.zeros_like(ids)
        for row, window in enumerate(windows):
            ids[row, : len(window.ids)], mask[row, : len(window.ids)] = window.ids, 1
        places = np.concatenate([row * ids.shape[1] + window.places for row, window in enumerate(windows)])
        tokens, attended, words = (
            torch.from_numpy(values).to(self._device) for values in (ids, mask, places)
        )
        logits: torch.Tensor = self._model(input_ids=tokens, attention_mask=attended).logits
        return logits.flatten(0, 1).index_select(0, words)
