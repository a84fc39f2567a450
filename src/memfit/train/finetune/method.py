"""`--method finetune` and `lora`: the largest micro-batches that fit, with the weights held or in files."""

import math
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from memfit.errors import InputError
from memfit.job.options import advise_shorter
from memfit.memory.allocator import trim
from memfit.memory.budget import Budget
from memfit.memory.footprint import Footprint
from memfit.memory.plan import Plan, make_plan
from memfit.memory.sizes import MIB, parse_size
from memfit.memory.tmpfs import scratch_folder
from memfit.models.families.spec import EncoderSpec
from memfit.models.hub import DOWNLOAD_BYTES
from memfit.models.vectors import VectorsSpec
from memfit.runtime.torch.runner import check_device, cpu_kernels, quiet_transformers
from memfit.runtime.torch.tracing import configs, cuda_cache
from memfit.runtime.torch.tracing.job import TorchJob
from memfit.tokenize.tokenizer import TOKENIZING_BYTES
from memfit.train.data import Data
from memfit.train.distributed.process_group import ProcessGroup
from memfit.train.distributed.rank import Rank
from memfit.train.dry_run import writing_seconds_a_byte
from memfit.train.finetune.export import export_adapter, export_settings
from memfit.train.finetune.footprint import FinetuneWay, StreamedCosts, trace_costs
from memfit.train.finetune.gradients import PIECE_BYTES
from memfit.train.finetune.learner import FinetuneLearner
from memfit.train.finetune.lora_layers import choose_layers
from memfit.train.finetune.objectives import OBJECTIVES
from memfit.train.learner import Learner
from memfit.train.method import (
    TRAINING_PHASE,
    Disk,
    Method,
    link_file,
)
from memfit.train.options import Hyperparameters
from memfit.train.order import BatchOrder

# The kernels' code and the autograd engine, and the matrix library's buffers for each thread.
# `benchmarks/train.py finetune` shows how far plans are from measured peaks.
_RUNTIME_BYTES, _THREAD_BYTES = 48 * MIB, 12 * MIB
_WEIGHT_BYTES_A_SECOND = 1e9  # through the optimizer, and the sums of gradients
_WRITTEN_BYTES_A_SECOND = 2e9  # into the page cache, and read back


class Finetuning(Method):
    _scratch: Path | None = None  # where a streamed way keeps its files

    def __init__(self, job: Rank, hyper: Hyperparameters, group: ProcessGroup) -> None:
        super().__init__(job, hyper, group)
        self._free_bytes = check_device(job.options.device)
        model = self._open_model("cpu")
        if isinstance(model.spec, VectorsSpec):
            raise InputError(
                f"{model.name} holds word vectors, which have no encoder to fine-tune: leave --method out"
            )
        self._objective = objective = OBJECTIVES[str(job.options.task)](model, job.options, job.report.note)
        self._task, self.name, self.folder = objective.task, model.name, model.folder
        self._identity, self.rules = model.folder.identity(with_files=True), model.rules
        if not self.known_labels:
            self.known_labels, self.is_multi_label = objective.known_labels, objective.is_multi_label
            if (count := len(self.known_labels)) and job.options.labels is None:
                job.report.note(f"continuing from {model.name}, whose {count:,} labels are kept")
        with quiet_transformers():
            self._config = config = configs.read_config(model.config)
            config.get_text_config().use_cache = False
            for name, value in config.to_dict().items():
                if (
                    hyper.dropout is not None
                    and ("dropout" in name or "pdrop" in name)
                    and type(value) in (int, float)
                ):
                    setattr(config, name, hyper.dropout)
            empty = configs.build_empty(config, objective.name, "float32")
            config.architectures = [type(empty).__name__]
            self._lora = None
            if hyper.method == "lora":
                self._lora = choose_layers(model, empty, job.options.lora_rank, job.report.note)

    def identity(self) -> object:
        return self._identity

    def plan(self, data: Data, around: Footprint, output_folder: Path) -> tuple[Plan[Any], dict[str, Any]]:
        job, task, config, device = self.job, self._task, self._config, self.job.options.device
        self._data, self._output_folder = data, output_folder
        self._objective.configure(config, data.goal, data.labels)
        step = TorchJob(
            self._objective.name, 1, task.max_length, mode="training", optimizer="sgd", device=device
        )
        before = job.meter.used_bytes()
        with quiet_transformers():
            self._costs = costs = trace_costs(
                config,
                step,
                task.model.tensor_shapes(),
                self._lora,
                pads_inside=not isinstance(task.model.spec, EncoderSpec),
            )
        trim()
        tokenizer, ways = task.tokenizer_cost(), costs.ways()
        held = {
            **around.held,
            **self._files_in_memory(output_folder, task.weight_files),
            "tokenizer": tokenizer.held_bytes + TOKENIZING_BYTES,
            # Tracing has imported more of torch.
            "runtime": max(0, job.meter.used_bytes() - before) + _RUNTIME_BYTES,
        }
        if self.group.size > 1:
            held["talking to other ranks"] += 2 * PIECE_BYTES
        phases = {**around.phases, "loading the tokenizer": {"tokenizer": tokenizer.loading_bytes}}
        phases["downloading"] = {"download": DOWNLOAD_BYTES}
        on_device = None
        if self._free_bytes is not None:
            on_device = self._plan_device(ways, self._free_bytes)
            # The host's budget may ask for a leaner way yet.
            ways = [way for way in ways if self._on_device(way).peak_bytes <= on_device.footprint.peak_bytes]
            held["CUDA's libraries"] = cuda_cache.HOST_LIBRARY_BYTES

        def footprint(way: FinetuneWay) -> Footprint:
            tensors = costs.host_tensors(way)
            loading = {"weights": 3 * tensors["weights"] if way.streamed else costs.loading_bytes}
            return Footprint(
                held | {"runtime": held["runtime"] + way.threads * _THREAD_BYTES},
                phases
                | {"loading the model": loading, TRAINING_PHASE: {**phases[TRAINING_PHASE], **tensors}},
            )

        ways = costs.on_threads(ways, job.options.thread_count)
        plan = replace(
            make_plan(ways, footprint, job.budget), advice=advise_shorter(task.max_length), device=on_device
        )
        self._way, threads, tokens = plan.way, plan.way.threads, costs.tokens_at_once(plan.way)
        self._scratch = scratch_folder(output_folder) if plan.way.streamed and costs.streamed else None
        details: dict[str, Any] = {
            "weights": "streamed" if plan.way.streamed else "resident",
            "threads": threads,
            "batch_tokens": tokens,
            "checkpointing": not costs.rows_at_once(plan.way, task.max_length) and not self._scratch,
        }
        details["summary"] = (
            f"{'LoRA' if self._lora else 'fine-tuning'} on {device}: "
            f"{'weights streamed, ' * plan.way.streamed}"
            f"micro-batches of {tokens:,} tokens"
            f"{', and checkpointing for a longer input' * details['checkpointing']}"
            f"{', freed memory kept for reuse' * bool(plan.way.kept_bytes)}, "
            f"{threads} thread{'s' * (threads > 1)}"
        )
        return plan, details

    def _plan_device(self, ways: list[FinetuneWay], free_bytes: int) -> Plan[FinetuneWay]:
        limit = parse_size(self.job.options.device_budget or "80%", "--device-budget", percent_of=free_bytes)
        plan = make_plan(ways, self._on_device, Budget(limit, free_bytes))
        plan.require_fit(self.name, "--device-budget")
        return plan

    def _on_device(self, way: FinetuneWay) -> Footprint:
        return Footprint({"CUDA's context": cuda_cache.CONTEXT_BYTES, **self._costs.tensors(way)})

    def disk(self) -> Disk:
        # While a checkpoint of the weights and two moments replaces the last, two best models may be there.
        size, streamed = self._costs.trained_bytes, self._costs.streamed
        disk = Disk(self._costs.weights_bytes + size * bool(self._lora), 7 * size)
        if not (streamed and self._scratch):
            return disk
        spilled = max(
            streamed.spilled_bytes(length) * self._way.room_bytes // streamed.row_bytes(length)
            for length in streamed.lengths
        )
        scratch_bytes = 4 * streamed.traces[1].streamed_bytes + spilled
        return replace(disk, scratch_bytes=scratch_bytes, scratch=self._scratch)

    def download_bytes(self) -> int | None:
        return self._task.model.folder.download_bytes(self._task.weight_files)

    def estimate(self, order: BatchOrder) -> dict[str, float]:
        corpus, costs = self._data.training, self._costs
        self._task.load_tokenizer()
        lengths, units = self._objective.sample_lengths(corpus)
        rate = self._way.share_of_products * self._flops_a_second()
        unit_seconds = sum(lengths) / units * costs.token_flops / rate
        updates = 0 if costs.job.on_cuda else order.steps * costs.trained_bytes / _WEIGHT_BYTES_A_SECOND
        if self.group.size > 1:
            updates += order.steps * costs.trained_bytes * self._exchange_seconds_a_byte()
        trained_units, written = corpus.units * order.trained / order.rows, {}
        if costs.streamed and self._way.streamed:
            share = trained_units / order.steps / units
            written["step_bytes"] = self._step_bytes(costs.streamed, lengths, share)
            updates += order.steps * written["step_bytes"] / _WRITTEN_BYTES_A_SECOND
        elif self._lora:
            written["step_bytes"] = 0
        training = unit_seconds * trained_units + updates
        return {"training": training, "scoring": unit_seconds / 3, **written, **self._file_seconds()}

    def _file_seconds(self) -> dict[str, float]:
        trained, whole = self._costs.trained_bytes, self._costs.weights_bytes
        pace = writing_seconds_a_byte(self._output_folder) if self.group.is_leader else 0
        merging = whole * (pace + 1 / _WEIGHT_BYTES_A_SECOND) if self._lora else 0
        return {
            "preparing": whole / _WEIGHT_BYTES_A_SECOND,
            "best": trained * pace,
            "checkpoint": 3 * trained * pace,  # with two moments
            "finishing": trained / _WEIGHT_BYTES_A_SECOND + merging,  # the best model is read back
        }

    def _step_bytes(self, streamed: StreamedCosts, lengths: list[int], share: float) -> float:
        """What a step writes once every word has been seen, if its inputs are `share` of these."""
        traced, way = streamed.traces[1], self._way
        micro_batches = math.ceil(share * sum(map(streamed.row_bytes, lengths)) / way.room_bytes)
        inputs = max(1, round(share * len(lengths)))
        if isinstance(self._task.model.spec, EncoderSpec):  # two or three groups of like lengths
            micro_batches = max(micro_batches, min(inputs, 3))
        else:
            micro_batches = max(micro_batches, len(set(lengths[:inputs])))
        micro_batches += self.group.size > 1  # the sum over the ranks rewrites the gradients too
        spilled = share * sum(map(streamed.spilled_bytes, lengths))
        return 3 * traced.streamed_bytes + micro_batches * traced.multiplied_bytes + spilled

    def _exchange_seconds_a_byte(self) -> float:
        piece, timings = torch.zeros(PIECE_BYTES // 4).numpy(), []
        for _ in range(5):
            started = time.perf_counter()
            self.group.all_reduce(piece)
            timings.append(time.perf_counter() - started)
        return sorted(timings)[2] / PIECE_BYTES

    def _flops_a_second(self) -> float:
        side, timings = 4096 if self._costs.job.on_cuda else 768, []
        square = torch.ones(side, side, device=self._costs.job.device)
        with cpu_kernels(self._way.threads):
            for _ in range(7):
                started = time.perf_counter()
                (square @ square)[0, 0].item()
                timings.append(time.perf_counter() - started)
        return 2 * side**3 / sorted(timings)[3]

    def open(self, order: BatchOrder, stack: ExitStack) -> Learner:
        job, task, costs = self.job, self._task, self._costs
        job.stopwatch.switch("load")
        task.model.folder.fetch_weights(task.weight_files, show_progress=job.report.on_terminal)
        task.load_tokenizer()
        trim()
        steps, rows = self.hyper.epochs * order.steps, partial(costs.rows_at_once, self._way)
        corpus, seed = self._data.training, self.hyper.seed
        way = self._way, rows, self._scratch
        return FinetuneLearner(
            self._objective, self._config, costs.job, corpus, seed, steps, *way, self.group, self._lora
        )

    def export(self, weights: Path, folder: Path) -> None:
        export_settings(self._task, self._config, folder)
        if self._lora:
            adapter = self._costs.job, self._lora, self._way.streamed, weights
            export_adapter(self._task, self._config, *adapter, folder, self.group.ranks.original)
        else:
            link_file(weights, folder / "model.safetensors")
        self._task.model.folder.check_unchanged()
