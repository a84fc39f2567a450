"""`--method finetune`: the largest micro-batches that fit beside the weights, or with those in files."""

import json
import math
import re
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
from memfit.memory.footprint import Footprint, Parts
from memfit.memory.plan import Plan, make_plan
from memfit.memory.sizes import MIB, parse_size
from memfit.memory.tmpfs import scratch_folder
from memfit.models.families.spec import EncoderSpec
from memfit.models.folder import TOKENIZER_FILES
from memfit.models.hub import DOWNLOAD_BYTES
from memfit.models.vectors import VectorsSpec
from memfit.runtime.torch.runner import check_device, cpu_kernels, quiet_transformers
from memfit.runtime.torch.tracing import configs, cuda_cache
from memfit.tokenize.tags import iob2_names
from memfit.tokenize.tokenizer import TOKENIZING_BYTES
from memfit.train.data import Data
from memfit.train.distributed.process_group import ProcessGroup
from memfit.train.distributed.rank import Rank
from memfit.train.finetune.footprint import FinetuneWay, StreamedCosts, trace_costs
from memfit.train.finetune.gradients import PIECE_BYTES
from memfit.train.finetune.learner import FinetuneLearner
from memfit.train.finetune.loading import head_rows
from memfit.train.finetune.streamed import updating_bytes
from memfit.train.learner import Learner
from memfit.train.method import (
    TRAINING_PHASE,
    Disk,
    Method,
    copy_files,
    embedding_task,
    link_file,
    sample_lengths,
)
from memfit.train.options import Hyperparameters
from memfit.train.order import BatchOrder

# The kernels' code and the autograd engine, and the matrix library's buffers for each thread.
# `benchmarks/train.py finetune` shows how far plans are from measured peaks.
_RUNTIME_BYTES, _THREAD_BYTES = 48 * MIB, 12 * MIB
_WEIGHT_BYTES_A_SECOND = 1e9  # through the optimizer, and the sums of gradients
_WRITTEN_BYTES_A_SECOND = 2e9  # into the page cache, and read back
_NO_PREFIX_SPACE = re.compile(rb'("pre_tokenizer"\s*:\s*\{[^{}]*"add_prefix_space"\s*:\s*)false')


class Finetuning(Method):
    _scratch: Path | None = None  # where a streamed way keeps its files

    def __init__(self, job: Rank, hyper: Hyperparameters, group: ProcessGroup) -> None:
        super().__init__(job, hyper, group)
        self._free_bytes = check_device(job.options.device)
        self._task = embedding_task(job, "cpu")
        model = self._task.model
        if isinstance(model.spec, VectorsSpec):
            raise InputError(
                f"{model.name} holds word vectors, which have no encoder to fine-tune: leave --method out"
            )
        self.name, self.folder = model.name, model.folder
        self._identity, self.rules = model.folder.identity(with_files=True), model.rules
        self.known_labels = list(dict.fromkeys(tag[2:] for tag in head_rows(model) if tag != "O"))
        if self.known_labels:
            model.rules.add("a tagger keeps its labels")
        with quiet_transformers():
            self._config = config = configs.read_config(model.config_path)
            config.get_text_config().use_cache = False
            for name, value in config.to_dict().items():
                if (
                    hyper.dropout is not None
                    and ("dropout" in name or "pdrop" in name)
                    and type(value) in (int, float)
                ):
                    setattr(config, name, hyper.dropout)
            config.architectures = [type(configs.build_empty(config, "ner", "float32")).__name__]

    def identity(self) -> object:
        return self._identity

    def plan(self, data: Data, around: Footprint, output_folder: Path) -> tuple[Plan[Any], dict[str, Any]]:
        job, task, config, device = self.job, self._task, self._config, self.job.options.device
        self._data, names = data, iob2_names(data.labels)
        config.id2label, config.label2id = dict(enumerate(names)), {name: at for at, name in enumerate(names)}
        before = job.meter.used_bytes()
        with quiet_transformers():
            self._costs = costs = trace_costs(
                config,
                task.model.tensor_shapes(),
                task.max_length,
                device,
                pads_inside=not isinstance(task.model.spec, EncoderSpec),
                may_stream=self.group.size == 1,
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
            limit = parse_size(
                job.options.device_budget or "80%", "--device-budget", percent_of=self._free_bytes
            )
            context = {"CUDA's context": cuda_cache.CONTEXT_BYTES}
            on_device = make_plan(
                ways,
                lambda way: Footprint({**context, **self._tensors(way)}),
                Budget(limit, self._free_bytes),
            )
            on_device.require_fit(self.name, "--device-budget")
            ways, held["CUDA's libraries"] = [on_device.way], cuda_cache.HOST_LIBRARY_BYTES

        def footprint(way: FinetuneWay) -> Footprint:
            # For a GPU the weights only pass through the host.
            tensors = {} if costs.job.on_cuda else dict(self._tensors(way))
            if not way.streamed:
                tensors["weights"] = costs.weights_bytes + costs.mapped_bytes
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
        self._scratch = scratch_folder(output_folder) if plan.way.streamed else None
        details: dict[str, Any] = {
            "weights": "streamed" if plan.way.streamed else "resident",
            "threads": threads,
            "batch_tokens": tokens,
            "checkpointing": tokens < task.max_length and not plan.way.streamed,
        }
        details["summary"] = (
            f"fine-tuning on {device}: {'weights streamed, ' * plan.way.streamed}"
            f"micro-batches of {tokens:,} tokens"
            f"{', and checkpointing for a longer input' * details['checkpointing']}"
            f"{', freed memory kept for reuse' * bool(plan.way.kept_bytes)}, "
            f"{threads} thread{'s' * (threads > 1)}"
        )
        return plan, details

    def _tensors(self, way: FinetuneWay) -> Parts:
        if way.streamed and self._costs.streamed:
            traced = self._costs.streamed.traces[1]
            # An update has the room of the activations.
            passing = way.kept_bytes + max(way.room_bytes, updating_bytes(way.threads))
            return {
                "weights": traced.held_bytes + traced.piece_bytes,
                "gradients": 2 * traced.held_bytes,
                "optimizer": 2 * traced.held_bytes,
                "activations": passing,
            }
        size = self._costs.weights_bytes
        return {
            "weights": size,
            "gradients": size + self._costs.passing_bytes,
            "optimizer": 2 * size,
            "activations": way.room_bytes + way.kept_bytes + way.holes_bytes,
        }

    def disk(self) -> Disk:
        # While a checkpoint of the weights and two moments replaces the last, two best models may be there.
        disk, streamed = Disk(self._costs.weights_bytes, 7 * self._costs.weights_bytes), self._costs.streamed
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
        lengths, words = sample_lengths(self._task, corpus)
        rate = self._way.share_of_products * self._flops_a_second()
        word_seconds = sum(lengths) / words * costs.token_flops / rate
        updates = 0 if costs.job.on_cuda else order.steps * costs.weights_bytes / _WEIGHT_BYTES_A_SECOND
        if self.group.size > 1:
            updates += order.steps * costs.weights_bytes * self._exchange_seconds_a_byte()
        trained_words, written = corpus.words * order.trained / order.sentences, {}
        if costs.streamed and self._way.streamed:
            share = trained_words / order.steps / words
            written["step_bytes"] = self._step_bytes(costs.streamed, lengths, share)
            updates += order.steps * written["step_bytes"] / _WRITTEN_BYTES_A_SECOND
        training = word_seconds * trained_words + updates
        return {"preparing": 0, "training": training, "tagging": word_seconds / 3, **written}

    def _step_bytes(self, streamed: StreamedCosts, lengths: list[int], share: float) -> float:
        """What a step writes once every word has been seen, if its inputs are `share` of these."""
        traced, way = streamed.traces[1], self._way
        micro_batches = math.ceil(share * sum(map(streamed.row_bytes, lengths)) / way.room_bytes)
        inputs = max(1, round(share * len(lengths)))
        if isinstance(self._task.model.spec, EncoderSpec):  # two or three groups of like lengths
            micro_batches = max(micro_batches, min(inputs, 3))
        else:
            micro_batches = max(micro_batches, len(set(lengths[:inputs])))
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
        return FinetuneLearner(
            task, self._config, costs.job, corpus, seed, steps, self._way, rows, self._scratch, self.group
        )

    def export(self, weights: Path, folder: Path) -> None:
        link_file(weights, folder / "model.safetensors")
        copy_files(map(self._task.model.find, TOKENIZER_FILES), folder)
        self._task.model.folder.check_unchanged()
        self._config.dtype, self._config.split_into_words = "float32", True
        self._config.save_pretrained(folder)  # over the encoder's config.json, which came with the tokenizer
        settings = self._task.tokenizer_files.config.values | {"model_max_length": self._task.max_length}
        if self._task.tokenizer.takes_prefix_space:  # a text's first word must get its space too
            settings["add_prefix_space"] = True
            # A tokenizer with no class of its own, such as ModernBERT's, follows only its file.
            if (whole := folder / "tokenizer.json").exists():
                whole.write_bytes(_NO_PREFIX_SPACE.sub(rb"\1true", whole.read_bytes(), count=1))
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")
