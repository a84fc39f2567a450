"""Runs a `transformers` model on batches of sequences of one length.

Nothing is padded, because in some architectures padding reaches the other tokens' results.
"""

import gc
import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.utils import logging

from memfit.errors import InputError, MemfitError
from memfit.job.thread_pool import Pending, ThreadPool
from memfit.memory.allocator import is_settled, trim
from memfit.models.weights import Weights
from memfit.runtime.backend import Head, TextWave
from memfit.runtime.runner import Layout, Runner
from memfit.runtime.tiles import Group, Tile
from memfit.runtime.torch.streaming.loading import load_streamed
from memfit.runtime.torch.streaming.moving import move_model
from memfit.runtime.torch.tracing.configs import build_empty, first_line
from memfit.runtime.torch.tracing.cuda_cache import CONTEXT_BYTES
from memfit.runtime.torch.tracing.job import TorchJob
from memfit.runtime.torch.tracing.loading import Headers
from memfit.runtime.torch.tracing.program import at_positions, closing_token, load, narrow_output
from memfit.runtime.torch.unmap import unmap_weights
from memfit.tokenize.tokenizer import TokenSequence


@contextmanager
def quiet_transformers() -> Iterator[None]:
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.ERROR)
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


@contextmanager
def cpu_kernels(threads: int) -> Iterator[None]:
    """Without oneDNN, which would keep code and buffers for every shape that it meets."""
    before, mkldnn = torch.get_num_threads(), torch._C._get_mkldnn_enabled()
    torch.set_num_threads(threads)
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch.set_num_threads(before)
        torch._C._set_mkldnn_enabled(mkldnn)


def check_device(device: str, needed_by: str = "--device") -> int | None:
    """The memory that a GPU has for this job, its context included; None for the CPU."""
    if device == "cpu":
        return None
    number, count = torch.device(device).index or 0, torch.cuda.device_count()
    if number >= count:
        raise InputError(
            f"--device {device}: torch {torch.__version__} sees {count or 'no'} GPU{'s' * (count != 1)}; "
            f"check the driver and that torch is a CUDA build, or leave {needed_by} out"
        )
    free, total = torch.cuda.mem_get_info(number)
    return min(free + CONTEXT_BYTES, total)


class ModelFiles(NamedTuple):
    folder: Path
    config: Any
    headers: Headers
    weights: Weights  # the runner closes them
    untied: frozenset[str]


class TorchRunner(Runner[TokenSequence]):
    def __init__(
        self, files: ModelFiles, job: TorchJob, head: Head, layout: Layout, rows: Callable[[Layout, int], int]
    ) -> None:
        super().__init__(layout)
        self._job, self._head, self._rows_at_once, self._thread_pool = job, head, rows, ThreadPool(1)
        self._files, self._takes_pooler = files, getattr(head, "takes_pooler", False)
        # The positions wanted of the running batch, and its length.
        self._focus = [(torch.empty(0), 0)]
        self._model = self._load(layout.resident)
        self._closing_token = closing_token(files.config, job)
        self._takes_types = "token_type_ids" in inspect.signature(self._model.forward).parameters

    def _load(self, resident: bool) -> Any:
        (folder, config, headers, weights, untied), job = self._files, self._job
        try:
            with quiet_transformers():
                if resident:
                    model, report = load(folder, job, config=config, output_loading_info=True)
                    fresh = report["missing_keys"]
                else:
                    model, fresh = load_streamed(config, job.task, headers, weights, untied)
        except MemfitError:
            raise
        except Exception as error:
            raise InputError(f"transformers cannot load {folder}: {first_line(error)}") from None
        # transformers would fill these with random numbers. Most embedders do not use their pooler.
        unused = "pooler" if job.task == "embed" and not self._takes_pooler else None
        if missing := sorted(name for name in fresh if name.split(".")[0] != unused):
            raise InputError(
                f"{folder} has no tensor {missing[0]} of the size that its config.json gives: the model was "
                "not trained for this task"
            )
        if job.on_cuda and resident:
            model = model.to(job.device)
        elif job.on_cuda:
            with quiet_transformers():
                move_model(model, job.device, build_empty(deepcopy(config), job.task, job.dtype, untied))
        elif resident:
            unmap_weights(model, folder)
        if job.task == "one-mask":
            focus = self._focus  # the hook must not keep the runner alive
            narrow_output(model, lambda: focus[0])
        return model.eval()

    def _start(self, wave: TextWave) -> Pending:
        return self._thread_pool.submit([partial(self._run, wave, self.layout)])

    def _rest(self, layout: Layout) -> None:
        self._thread_pool.dismiss()
        if self.layout.resident and not layout.resident:
            self._model = None
            gc.collect()
            self._model = self._load(resident=False)

    def _unload(self) -> None:
        self._model = None
        self._files.weights.close()

    def _run(self, wave: TextWave, layout: Layout) -> None:
        with cpu_kernels(layout.threads):
            kind = partial(self._kind, wave)
            order = sorted(range(len(wave.sequences)), key=kind, reverse=True)
            for (length, _), same in groupby(order, kind):
                members, rows = tuple(same), self._rows_at_once(layout, length)
                for start in range(0, len(members), rows):
                    wave.check()
                    self._run_batch(wave, Group(0, length, members[start : start + rows]), layout.resident)
                    if not is_settled():
                        trim()

    def _kind(self, wave: TextWave, member: int) -> tuple[int, int]:
        """What the sequences of a batch must share."""
        ids, end = wave.sequences[member].ids, self._closing_token
        return len(ids), 0 if end is None else int((ids == end).sum())

    def _run_batch(self, wave: TextWave, group: Group, resident: bool) -> None:
        sequences = [wave.sequences[member] for member in group.members]
        ids = torch.from_numpy(np.stack([sequence.ids for sequence in sequences])).long()
        batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        second_starts = torch.tensor([sequence.second_start for sequence in sequences])
        if self._takes_types and (types := torch.arange(group.length) >= second_starts[:, None]).any():
            batch["token_type_ids"] = types.long()
        positions = torch.tensor([sequence.focus for sequence in sequences])
        self._focus[0] = positions, group.length
        try:
            # In inference mode, torch refuses a view of a stored weight.
            with torch.inference_mode() if resident else torch.no_grad():
                given = {name: values.to(self._job.device) for name, values in batch.items()}
                output = self._model(**given, output_hidden_states=self._head.mean_of_layers)
        except MemfitError:  # a streamed file has changed
            raise
        except Exception as error:  # whatever the model's own code raises
            raise MemfitError(f"the model failed on {group.length} tokens: {first_line(error)}") from error
        if self._head.mean_of_layers:
            # Models that pool or pad inside give some layers another length.
            shape = output.last_hidden_state.shape
            layers = [layer for layer in output.hidden_states if layer.shape == shape]
            rows: Any = sum(layers or [output.last_hidden_state]) / max(len(layers), 1)
        elif self._takes_pooler:
            if (rows := getattr(output, "pooler_output", None)) is None:
                raise InputError(
                    "the model's modality_config takes pooler_output, which this kind of model does not "
                    "give: `memfit predict --pooling` can choose another vector"
                )
        elif self._job.task == "one-mask":
            rows = (
                output.logits[:, 0] if output.logits.shape[1] == 1 else at_positions(output.logits, positions)
            )
        elif self._job.task == "qa":
            rows = torch.stack((output.start_logits, output.end_logits), dim=-1)
        else:
            rows = output.logits if self._job.task in ("classify", "ner") else output.last_hidden_state
        tile = Tile((group,))
        if self._head.first_token_only:
            tile, rows = tile.first_tokens(), rows if rows.ndim == 2 else rows[:, 0]
        else:
            rows = rows.transpose(0, 1).flatten(0, 1)
        head = wave.head or self._head
        wave.finish(tile.members, head.reduce(tile, rows.float().cpu().contiguous().numpy()))
