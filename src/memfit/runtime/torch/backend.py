"""What a `transformers` model costs to run, from tracing it at its longest and shortest inputs."""

from dataclasses import replace
from typing import Any

from memfit.memory.allocator import is_settled
from memfit.memory.budget import Budget
from memfit.memory.footprint import Footprint, Parts
from memfit.memory.plan import Plan, make_plan
from memfit.memory.sizes import MIB, parse_size
from memfit.models.families.spec import ModelShape
from memfit.models.model import Model
from memfit.runtime.backend import Head
from memfit.runtime.runner import Layout, Runner
from memfit.runtime.torch.runner import ModelFiles, TorchRunner, check_device, quiet_transformers
from memfit.runtime.torch.streaming.footprint import trace_streamed
from memfit.runtime.torch.tracing import configs, cuda_cache
from memfit.runtime.torch.tracing.job import TorchJob
from memfit.runtime.torch.tracing.loading import worst_checkpoint
from memfit.runtime.torch.tracing.tracer import trace_job
from memfit.tokenize.tokenizer import TokenSequence

_SHORT_TOKENS = 8
_MOST_BATCH_TOKENS = {False: 2048, True: 16384}  # by whether the model is on a GPU
# Only sequences of one length share a batch, so a wave holds many batches' worth to choose from.
# Streamed weights are read once for each batch, so there a full batch matters more.
_BATCHES_A_WAVE, _BATCHES_A_STREAMED_WAVE = 8, 32
_READING_TOKENS = 48  # reading a matrix takes as long as multiplying it by this many tokens
_GPU_READING_TOKENS = 1 << 14  # a guess for a GPU, so high that it streams only if nothing else fits
_USUAL_TOKENS, _USUAL_LAYERS = 512, 24  # for a model that does not say

# The kernels' code, paged in at first use, and the matrix library's buffers for each thread.
# `tests/runtime/test_transformers_backend.py` holds plans to measured peaks.
_RUNTIME_BYTES, _THREAD_BYTES = 40 * MIB, 12 * MIB
# Room for what a trace cannot see. Where freed blocks are kept, by glibc's default settings or by CUDA's
# allocator, batches of changing shapes can leave as much again in holes.
_SETTLED_MARGIN, _UNSETTLED_MARGIN = 1.15, 2.5


def margin(job: TorchJob) -> float:
    """How many times its traced size a tensor is planned at."""
    return _SETTLED_MARGIN if is_settled() and not job.on_cuda else _UNSETTLED_MARGIN


class _RelativeShape(ModelShape):
    takes_any_length = True


def describe_shape(model: Model) -> ModelShape:
    with quiet_transformers():
        config = configs.read_config(model.config)
        limit = configs.longest_input(configs.build_empty(config, "embed", "float32"))
    stated = model.settings("tokenizer_config.json").values.get("model_max_length")
    text = config.get_text_config()
    if limit is None:
        limit = stated if isinstance(stated, int) and stated < 1 << 20 else _USUAL_TOKENS
        return _RelativeShape(text.hidden_size, text.vocab_size, limit)
    return ModelShape(text.hidden_size, text.vocab_size, limit)


class TransformersBackend:
    """A tight budget means smaller batches, fewer threads, and streamed weights."""

    def __init__(
        self,
        model: Model,
        task: str,
        max_length: int,
        device: str,
        dtype: str,
        device_budget: str | int | None,
    ) -> None:
        self._model, self.tile_tokens = model, max_length
        free_bytes = check_device(device)
        with quiet_transformers():
            self._config = config = configs.read_config(model.config)
            config.get_text_config().use_cache = False
            config.return_dict, config.output_attentions, config.output_hidden_states = True, False, False
            # T5's encoder, saved alone, says that it has no decoder; AutoModel would still build one.
            embed = "encode" if config.is_encoder_decoder or type(config).is_encoder_decoder else "embed"
            task = {"embed": embed, "fill-mask": "one-mask"}.get(task, task)
            # A decoder's classifier finds the last token by the padding id, and without one takes one text.
            lone = task == "classify" and config.get_text_config().pad_token_id is None
            self._job = job = TorchJob(task, 1 if lone else 2, max_length, dtype=dtype, device=device)
            self._checkpoint = worst_checkpoint(config, job, headers := model.tensor_shapes())
            self._trace = trace_job(config, job, self._checkpoint.untied)
            short = trace_job(config, replace(job, length=min(_SHORT_TOKENS, max_length)))
            self._streamed = trace_streamed(config, job, headers, self._checkpoint.untied)
        # Some models pad every input to a block, so a sequence has a cost of its own beside its tokens'.
        self._sequence_bytes, self._longest_bytes = (
            int(margin(job) * sum(trace.peak_parts().values()) / job.batch_size) + 1
            for trace in (short, self._trace)
        )
        most = 1 if lone else max(1, _MOST_BATCH_TOKENS[job.on_cuda] // max_length)
        sizes = sorted({max(1, most >> halvings) for halvings in range(8)}, reverse=True)
        # Whether the weights are resident, and how many of the longest inputs a batch has. Fastest first.
        self._ways = [(True, size) for size in sizes] + [(False, size) for size in sizes if self._streamed]
        self.device_plan: Plan[tuple[bool, int]] | None = None
        if free_bytes is not None:
            self._plan_device(device_budget, free_bytes)

    def _plan_device(self, budget: str | int | None, free_bytes: int) -> None:
        limit = parse_size(budget or "80%", "--device-budget", percent_of=free_bytes)
        plan = make_plan(self._ways, self._on_device, Budget(limit, free_bytes))
        plan.require_fit(self._model.name, "--device-budget")
        # The host's budget may ask for a leaner way yet.
        room_bytes = plan.footprint.peak_bytes
        self._ways = [way for way in self._ways if self._on_device(way).peak_bytes <= room_bytes]
        self.device_plan = plan

    def _on_device(self, way: tuple[bool, int]) -> Footprint:
        resident, batch_size = way
        parts = {"CUDA's context": cuda_cache.CONTEXT_BYTES, "weights": self._trace.weights_bytes}
        if (streamed := self._streamed) and not resident:
            whole_bytes = int(margin(self._job) * streamed.whole_bytes)
            parts["weights"] = streamed.held_bytes
            parts["weights being read"] = streamed.device_pieces_bytes + whole_bytes
        return Footprint(parts | {"activations": self._batch_bytes(batch_size)})

    def _batch_bytes(self, batch_size: int) -> int:
        return batch_size * (self._sequence_bytes + self._longest_bytes)

    def batch_tokens(self, layout: Layout) -> int:
        batches = _BATCHES_A_WAVE if layout.resident else _BATCHES_A_STREAMED_WAVE
        return max(self.tile_tokens, layout.wave_tokens // batches)

    def rows_at_once(self, layout: Layout, length: int) -> int:
        if self._job.batch_size == 1:
            return 1
        room = self._batch_bytes(self.batch_tokens(layout) // self.tile_tokens)
        each = self._sequence_bytes + -(-self._longest_bytes * length // self.tile_tokens)
        return max(1, min(room // each, self.batch_tokens(layout) // length))

    def layouts(self, threads: int) -> list[Layout]:
        waves = [
            (resident, size * (_BATCHES_A_WAVE if resident else _BATCHES_A_STREAMED_WAVE))
            for resident, size in self._ways
        ]
        if (False, 1) in self._ways:
            waves.append((False, _BATCHES_A_WAVE))
        return [
            Layout(resident, count, tiles * self.tile_tokens)
            for count in range(threads, 0, -1)
            for resident, tiles in waves
        ]

    def speed(self, layout: Layout) -> float:
        tokens = self.batch_tokens(layout)
        speed = 0.8 * layout.threads * tokens / (tokens + 64)
        # One thread reads while the others wait, and few batches of one length have over some hundred tokens.
        usual = min(tokens, 256)
        reading = _GPU_READING_TOKENS if self._job.on_cuda else _READING_TOKENS
        return speed if layout.resident else speed * usual / (usual + reading * layout.threads / 2)

    def held(self, layout: Layout) -> Parts:
        runtime = _RUNTIME_BYTES + layout.threads * _THREAD_BYTES
        if self._job.on_cuda:
            return {"runtime": runtime + cuda_cache.HOST_LIBRARY_BYTES}
        if self._streamed and not layout.resident:
            return {"runtime": runtime, "weights": self._streamed.held_bytes}
        return {"runtime": runtime, "weights": self._checkpoint.whole_bytes(self._trace)}

    def loading_bytes(self, layout: Layout) -> int:
        if self._streamed and not layout.resident:
            # As they are stored, before they are converted; and for a GPU, until they are there.
            return (2 + self._job.on_cuda) * self._streamed.held_bytes
        checkpoint, trace = self._checkpoint, self._trace
        passing = max(checkpoint.loading_bytes(trace, at_most=True), checkpoint.whole_bytes(trace))
        return max(0, passing - self.held(layout).get("weights", 0))

    def running(self, layout: Layout, head: Head) -> Parts:
        tokens = self.batch_tokens(layout)
        # The model's output, its copy laid out for the head, and what the head makes of that.
        output = 2 * tokens * 4 * self._model.spec.hidden + 3 * head.reducing_bytes(tokens)
        if head.mean_of_layers:
            layers = getattr(self._config.get_text_config(), "num_hidden_layers", _USUAL_LAYERS)
            output += (layers + 3) * tokens * 4 * self._model.spec.hidden
        if self._job.on_cuda:
            passing = self._streamed.host_pieces_bytes if self._streamed and not layout.resident else 0
            return {"activations": output, "weights being read": passing}
        parts = {"activations": output + self._batch_bytes(tokens // self.tile_tokens)}
        if self._streamed and not layout.resident:
            whole_bytes = int(margin(self._job) * self._streamed.whole_bytes)
            parts["weights being read"] = self._streamed.piece_bytes + whole_bytes + MIB
        return parts

    def describe(self, layout: Layout) -> dict[str, Any]:
        where = f"{'' if layout.resident else 'streamed '}in transformers on {self._job.device}"
        return {"weights": where, "threads": layout.threads, "batch_tokens": self.batch_tokens(layout)}

    def flops(self, length: int) -> int:
        return self._trace.flops * length // (self._job.batch_size * self.tile_tokens)

    def open(self, head: Head, layout: Layout) -> Runner[TokenSequence]:
        weights = self._model.open_weights()  # which checks the files, with clearer errors than transformers'
        try:
            head.load_head(weights)
            folder, headers = self._model.config_path.parent, self._model.tensor_shapes() or {}
            files = ModelFiles(folder, self._config, headers, weights, self._checkpoint.untied)
            return TorchRunner(files, self._job, head, layout, self.rows_at_once)
        except BaseException:
            weights.close()
            raise
