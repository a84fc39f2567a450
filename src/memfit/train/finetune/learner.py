"""Trains a whole `transformers` model. A logical batch is summed over micro-batches of any size."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from memfit.errors import InputError
from memfit.memory.allocator import trim
from memfit.models.families.spec import EncoderSpec
from memfit.models.model import Model
from memfit.models.saving import save_floats
from memfit.models.weights import Weights
from memfit.predict.tasks.heads import has_head
from memfit.predict.tasks.words import Embedding
from memfit.runtime.torch.runner import cpu_kernels, quiet_transformers
from memfit.runtime.torch.tracing.configs import first_line
from memfit.runtime.torch.tracing.job import TorchJob
from memfit.runtime.torch.tracing.program import load
from memfit.runtime.torch.unmap import unmap_weights
from memfit.tokenize.tags import iob2_sources
from memfit.train.corpus import Corpus, Sentence
from memfit.train.distributed.process_group import ProcessGroup
from memfit.train.finetune.gradients import Gradients, exchange
from memfit.train.finetune.heap import Heap
from memfit.train.finetune.windows import PADDING_TOKENS, SORTED_TOKENS, Example, evened, take
from memfit.train.learner import Tagged

_WARM_UP, _WEIGHT_DECAY, _LARGEST_NORM = 0.1, 0.01, 1.0


class FinetuneLearner:
    """`rows_at_once` says how many sequences of a length fit; if none, one runs with checkpointing."""

    def __init__(
        self,
        task: Embedding,
        config: Any,
        job: TorchJob,
        corpus: Corpus,
        seed: int,
        steps: int,
        threads: int,
        rows_at_once: Callable[[int], int],
        kept_bytes: int,
        group: ProcessGroup,
    ) -> None:
        self._group = group
        self._task, self._corpus, self._device = task, corpus, job.device
        self._seed, self._steps, self._rows_at_once = seed, steps, rows_at_once
        self._pads = isinstance(task.model.spec, EncoderSpec)  # in others, padding may reach the results
        with ExitStack() as self._undo:
            self._undo.enter_context(torch.random.fork_rng([torch.device(job.device)] if job.on_cuda else []))
            self._undo.enter_context(quiet_transformers())
            self._undo.enter_context(torch.enable_grad())
            self._undo.enter_context(cpu_kernels(threads))
            torch.manual_seed(seed)
            self._model = _load(task.model, config, job).to(job.device)
            trim()
            self._prepare()
            self._heap = self._undo.enter_context(closing(Heap(kept_bytes)))
            self._undo = self._undo.pop_all()

    def _prepare(self) -> None:
        model = self._model
        if model.supports_gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        self._switches = [part for part in model.modules() if getattr(part, "gradient_checkpointing", False)]
        self.parameters = [values for values in model.parameters() if values.requires_grad]
        groups = [
            {
                "params": [values for values in self.parameters if (values.ndim > 1) == decays],
                "weight_decay": _WEIGHT_DECAY * decays,
            }
            for decays in (True, False)
        ]
        self._optimizer = torch.optim.AdamW(groups, fused=True)  # the other kinds copy the largest tensor
        self._gradients = Gradients(model, self.parameters)
        for values in self.parameters:
            moments = {name: torch.zeros_like(values) for name in ("exp_avg", "exp_avg_sq")}
            self._optimizer.state[values] = {"step": values.new_zeros(()), **moments}

    def gradient(self, batch: Sequence[int], step: int) -> tuple[float, int]:
        self._model.train()
        torch.manual_seed(int(self._group.own_seed(self._seed, step).generate_state(1)[0]))
        self._gradients.clear()
        loss, words = 0.0, 0
        sentences = map(self._corpus.__getitem__, self._corpus.own(batch))
        own = (window for one in sentences for window in self._windows(one, one.tags))
        for windows in self._micro_batches(
            evened(own, self._group, self._pads) if self._group.size > 1 else own
        ):
            for part in self._switches:
                part.gradient_checkpointing = not self._rows_at_once(len(windows[0].ids))
            tags = torch.from_numpy(np.concatenate([window.tags for window in windows]).astype(np.int64))
            total = torch.nn.functional.cross_entropy(
                self._logits(windows), tags.to(self._device), reduction="sum"
            )
            total.backward()  # type: ignore[no-untyped-call]
            loss, words = loss + total.item(), words + len(tags)
        return self._sum_over_ranks(loss, words) if self._group.size > 1 else (loss, words)

    def _sum_over_ranks(self, loss: float, words: int) -> tuple[float, int]:
        counts = np.array([loss, words])
        self._group.all_reduce(counts)
        self._gradients.sum_over(self._group)
        return float(counts[0]), int(counts[1])

    def update(self, step: int, rate: float, sentences: int, words: int) -> None:
        norm = self._gradients.norm() / words
        self._gradients.scale(_LARGEST_NORM / max(norm, _LARGEST_NORM) / words)
        for values in self.parameters:
            self._optimizer.state[values]["step"].fill_(step)
        warming = max(1, round(_WARM_UP * self._steps))
        for group in self._optimizer.param_groups:
            group["lr"] = rate * min(
                (step + 1) / warming, (self._steps - step) / max(1, self._steps - warming)
            )
        self._optimizer.step()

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
        save_floats(path, self._tensors(whole_state), lambda tensor: tensor.detach().float().cpu().numpy())

    def restore(self, path: Path, whole_state: bool) -> None:
        with closing(Weights([path])) as saved:
            for name, tensor in self._tensors(whole_state).items():
                saved.require(name, tuple(tensor.shape))
                if tensor.is_cpu and tensor.is_contiguous() and tensor.dtype == torch.float32:
                    saved.read_into(name, tensor.numpy())
                else:
                    tensor.copy_(torch.from_numpy(saved.read(name, tuple(tensor.shape))))

    def follow_leader(self, whole_state: bool) -> None:
        for tensor in self._tensors(whole_state).values() if self._group.size > 1 else ():
            exchange(tensor, self._group.broadcast)

    def close(self) -> None:
        del self._gradients
        self._model, self.parameters, self._switches = None, [], []
        self._optimizer.state.clear()
        self._optimizer.param_groups.clear()
        self._undo.close()

    def _tensors(self, whole_state: bool) -> dict[str, torch.Tensor]:
        tensors = {
            name: values for name, values in self._model.state_dict().items() if values.is_floating_point()
        }
        for number, values in enumerate(self.parameters if whole_state else ()):
            tensors |= {
                f"{name}.{number}": self._optimizer.state[values][name] for name in ("exp_avg", "exp_avg_sq")
            }
        return tensors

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
                count = max(1, int((padding <= PADDING_TOKENS * self._pads).sum()))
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


def _load(source: Model, config: Any, job: TorchJob) -> Any:
    folder = source.config_path.parent
    with closing(source.open_weights()) as weights:  # which checks the files, with clear errors
        try:
            model, report = load(
                folder, job, config=config, ignore_mismatched_sizes=True, output_loading_info=True
            )
        except Exception as error:
            raise InputError(f"transformers cannot load {folder}: {first_line(error)}") from None
        fresh = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
        if lacking := sorted(name for name in fresh if name.startswith(f"{model.base_model_prefix}.")):
            raise InputError(f"{folder} has no tensor {lacking[0]} of the size that its config.json gives")
        if isinstance(head := getattr(model, "classifier", None), torch.nn.Linear):
            _start_head(head, list(config.id2label.values()), source, weights)
    unmap_weights(model, folder)
    source.folder.check_unchanged()
    return model


def _start_head(head: Any, tags: list[str], source: Model, weights: Weights) -> None:
    """A model that was a tagger already keeps what it knew of each tag, wherever that tag stands now."""
    weight, bias = head.weight.detach(), head.bias.detach()
    weight.normal_(0, 0.02)
    bias.zero_()
    if not (rows := head_rows(source)):
        return
    for new, name in ((weight, "classifier.weight"), (bias, "classifier.bias")):
        if weights.stored(name):
            old = torch.from_numpy(weights.read(name, (len(source.labels()), *new.shape[1:])))
            for row, tag in enumerate(tags):
                if tag in rows:
                    new[row] = old[rows[tag]].mean(dim=0)


def head_rows(model: Model) -> dict[str, list[int]]:
    """If the model is a tagger of entities: by IOB2 tag, the rows of its head that stand for that tag."""
    rows = iob2_sources(model.labels())
    return rows if rows and has_head(model, "ner") else {}
