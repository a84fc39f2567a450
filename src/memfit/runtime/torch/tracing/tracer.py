"""Traces one step of a job on a model that has no weights."""

import copy
import traceback
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import Cache

from memfit.errors import InputError
from memfit.runtime.torch.tracing import program
from memfit.runtime.torch.tracing.configs import build_empty, first_line
from memfit.runtime.torch.tracing.job import TorchJob
from memfit.runtime.torch.tracing.recorder import Recorder, storage_key
from memfit.runtime.torch.tracing.trace import Trace, Weight

# Generation is traced at a few lengths of its cache, the last one included, and not at every token.
_DECODING_STEPS = 3

# Under inference_mode, autocast keeps no converted copy of the weights.
_UNCACHED = {"cache_enabled": False}


def trace_job(
    config: Any,
    job: TorchJob,
    untied: Iterable[str] = (),
    adapt: Callable[[Any, FakeTensorMode], AbstractContextManager[Any]] = lambda *_: nullcontext(),
) -> Trace:
    """`adapt` may change the model once it has its fake weights. It gives a context for the step."""
    fakes = FakeTensorMode(allow_non_fake_inputs=True)
    model = build_empty(copy.deepcopy(config), job.task, job.dtype, untied)
    names = {id(tensor): name for name, tensor in model.state_dict(keep_vars=True).items()}
    loaded = [*model.parameters(), *model.buffers()]  # kept, so that their ids stay theirs
    recorder = None
    try:
        model = program.prepare(model, job)
        weights = _give_fake_weights(model, fakes, names)
        real_elements = 2 * max(job.batch_size, 2) * (job.length + (job.new_tokens or 0))
        recorder = Recorder(fakes, weights, real_elements, job.on_cuda)
        step = _train if job.trains else _generate if job.new_tokens else _infer
        device = _AsOnCuda() if job.on_cuda else nullcontext()
        with adapt(model, fakes), torch.random.fork_rng(devices=[]), device, recorder:
            torch.manual_seed(0)
            held = step(model, job, recorder)
        trace = recorder.finish()
    except Exception as error:  # whatever the model's own code raises
        raise InputError(f"this {config.model_type} model {_failure(error, recorder)}") from None
    del loaded, held
    return trace


def _failure(error: Exception, recorder: Recorder | None) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    if recorder is None and "target_modules" in str(error):
        return "has no default LoRA in PEFT: leave --lora-rank out"
    if recorder and type(error).__module__.startswith(("torch._subclasses", "torch.fx")):
        places = [(Path(frame.filename).name, frame.lineno) for frame in frames]
        own = [f" ({name}, line {line})" for name, line in places if name.startswith("modeling_")]
        return (
            f"cannot be traced at {recorder.operator}{''.join(own[-1:])}: what it does there depends on "
            "real values, so only a real run can show its memory"
        )
    return f"cannot run this job: {first_line(error)}"


def _give_fake_weights(model: Any, fakes: FakeTensorMode, names: dict[int, str]) -> dict[int, Weight]:
    """Fakes that claim to be on the CPU: the meta device would choose other kernels."""
    made: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    weights: dict[int, Weight] = {}
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            for name, old in table.items():
                if old is None:
                    continue
                if id(old) not in made:  # tied tensors stay tied
                    with fakes:
                        new = torch.empty(old.shape, dtype=old.dtype)
                        if table is module._parameters:
                            new = torch.nn.Parameter(new, old.requires_grad)
                    made[id(old)] = old, new
                    dtype = str(old.dtype).removeprefix("torch.")
                    size_bytes = old.numel() * old.element_size()
                    weights[storage_key(new)] = Weight(size_bytes, old.numel(), dtype, names.get(id(old), ""))
                table[name] = made[id(old)][1]
    return weights


def _infer(model: Any, job: TorchJob, recorder: Recorder) -> None:
    # Not inference_mode, under which operators such as `matmul` would hide the copies that they make.
    with torch.no_grad(), program.precision(job, "cpu", **_UNCACHED):
        model(**program.make_batch(model, job, "cpu"))


def _train(model: Any, job: TorchJob, recorder: Recorder) -> object:
    optimizer = program.make_optimizer(model, job, foreach=job.on_cuda)
    for _ in range(min(job.accumulation, 2)):
        program.backward(model, job, "cpu")
        recorder.relabel((parameter.grad for parameter in model.parameters()), "gradients")
    recorder.part = "optimizer"
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def _generate(model: Any, job: TorchJob, recorder: Recorder) -> None:
    """What `generate` does, which cannot itself be traced: it reads the tokens that it picks."""
    assert job.new_tokens
    with torch.no_grad(), program.precision(job, "cpu", **_UNCACHED):
        batch = program.make_batch(model, job, "cpu")
        given: dict[str, Any] = {"use_cache": True}
        if job.task == "seq2seq":
            given |= {
                "encoder_outputs": model.get_encoder()(**batch),
                "attention_mask": batch["attention_mask"],
            }
        elif model._supports_logits_to_keep():
            given["logits_to_keep"] = 1
        name = "decoder_input_ids" if job.task == "seq2seq" else "input_ids"

        def advance(tokens: int) -> object:
            output = model(**{name: torch.full((job.batch_size, tokens), 5)}, **given)
            caches = {key: value for key, value in output.items() if isinstance(value, Cache)}
            if not caches:
                raise ValueError("it keeps no cache that --new-tokens could grow")
            given.update(caches)
            logits = output.logits[:, -1].to(torch.float32, copy=True)
            return logits, logits.clone()  # the scores, after a processor such as min_new_tokens

        scores = advance(1 if job.task == "seq2seq" else job.length)
        left = job.new_tokens - 1
        for steps in range(min(_DECODING_STEPS, left), 0, -1):
            if jump := left // steps - 1:
                with recorder.skipping():
                    if jump > 1:
                        advance(jump - 1)
                    advance(1)  # a sliding window lets go of the rest only now
            scores = advance(1)
            left -= jump + 1
        del scores


class _AsOnCuda(TorchFunctionMode):
    """Fake CUDA tensors need a CUDA build of torch, so the CPU's operators stand in for CUDA's."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            # CUDA's fused kernels do dropout themselves; the CPU would keep every score for it.
            kwargs = kwargs | {"dropout_p": 0.0}
        elif func is functional.dropout and kwargs.get("training") and kwargs.get("p"):
            return torch.native_dropout(args[0], kwargs["p"], True)[0]  # its mask is one byte an element
        return func(*args, **kwargs)
