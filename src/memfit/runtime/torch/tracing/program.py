"""The ordinary `transformers` program. The same code is traced, probed and run for real."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers

from memfit.models.checkpoints import is_plain_folder
from memfit.runtime.torch.tracing.job import MODEL_CLASSES, OPTIMIZERS, STEPS, TorchJob

_FIRST_ORDINARY_ID = 5
# Tasks of memfit's own: the encoder alone, of a model that also has a decoder; and a masked LM that scores
# the vocabulary at one position of each text.
_OWN_CLASSES = {"encode": "AutoModelForTextEncoding", "one-mask": MODEL_CLASSES["fill-mask"]}
_PEFT_TASKS = {"causal-lm": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM", "classify": "SEQ_CLS"}
_PEFT_TASKS |= {"ner": "TOKEN_CLS", "qa": "QUESTION_ANS"}


def model_class(task: str) -> Any:
    return getattr(transformers, (MODEL_CLASSES | _OWN_CLASSES)[task])


def load(folder: str | Path, job: TorchJob, *, as_usual: bool = False, **options: Any) -> Any:
    """`transformers` is given the folder only if it has a whole model in safetensors."""
    options["use_kernels"] = False  # or, once on a GPU, `train()` and `eval()` would fetch code from the hub
    if not is_plain_folder(Path(folder)):
        from memfit.runtime.torch.tracing.state import load_folder  # which imports this module

        return load_folder(Path(folder), job, as_usual=as_usual, **options)
    safely = {"use_safetensors": True, "trust_remote_code": False, "local_files_only": True}
    return model_class(job.task).from_pretrained(folder, dtype=getattr(torch, job.dtype), **safely, **options)


def prepare(model: Any, job: TorchJob) -> Any:
    """All that is done to a model between loading it and its first step."""
    if job.task == "one-mask":
        narrow_output(model, lambda: (torch.zeros(job.batch_size, dtype=torch.long), job.length))
    if job.checkpointing:
        model.gradient_checkpointing_enable()
    if job.lora_rank:
        import peft

        model = peft.get_peft_model(
            model, peft.LoraConfig(r=job.lora_rank, task_type=_PEFT_TASKS.get(job.task))
        )
    return model.train(job.trains)


def narrow_output(model: Any, batch: Callable[[], tuple[torch.Tensor, int]]) -> None:
    """Give the layer that scores the vocabulary one position of each text, in a model that calls it.

    `batch` tells those positions, and the length of the texts.
    """

    def pick(_: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        positions, length = batch()
        if not inputs or inputs[0].shape[:-1] != (len(positions), length):
            return inputs
        return (at_positions(inputs[0], positions)[:, None], *inputs[1:])

    if isinstance(layer := model.get_output_embeddings(), torch.nn.Linear):
        layer.register_forward_pre_hook(pick)


def at_positions(values: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    return values[torch.arange(len(positions), device=values.device), positions.to(values.device)]


def make_optimizer(model: Any, job: TorchJob, **options: bool) -> Any:
    return getattr(torch.optim, OPTIMIZERS[job.optimizer])(model.parameters(), lr=1e-5, **options)


def closing_token(config: Any, job: TorchJob) -> int | None:
    """BART and T5 classify a text by its end token, and want as many in each text of a batch."""
    end = config.eos_token_id if job.task == "classify" and config.is_encoder_decoder else None
    return end if isinstance(end, int) else None


def make_batch(model: Any, job: TorchJob, device: str) -> dict[str, torch.Tensor]:
    vocabulary = model.config.get_text_config().vocab_size
    ids = torch.randint(_FIRST_ORDINARY_ID, vocabulary, (job.batch_size, job.length), device=device)
    if (end := closing_token(model.config, job)) is not None:
        ids.masked_fill_(ids == end, end - 1)[:, -1] = end
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if job.task == "seq2seq" and not job.new_tokens:
        batch["decoder_input_ids"] = ids
    if job.trains:
        zeros = torch.zeros_like(ids if job.task == "ner" else ids[:, 0])
        if job.task == "qa":
            batch |= {"start_positions": zeros, "end_positions": zeros}
        elif job.task == "classify" and model.config.num_labels == 1:
            batch["labels"] = zeros.to(model.dtype)
        elif job.task == "classify" and model.config.problem_type == "multi_label_classification":
            batch["labels"] = torch.zeros(job.batch_size, model.config.num_labels, device=device)
        else:
            batch["labels"] = zeros if job.task in ("classify", "ner") else ids
    return batch


def precision(job: TorchJob, device: str, **options: Any) -> AbstractContextManager[Any]:
    if job.autocast is None:
        return nullcontext()
    return torch.autocast(torch.device(device).type, getattr(torch, job.autocast), **options)


def backward(model: Any, job: TorchJob, device: str) -> None:
    with precision(job, device):
        loss = model(**make_batch(model, job, device)).loss
    loss.backward()


def run(model: Any, job: TorchJob) -> None:
    """Run the job for real, on a loaded model."""
    model = prepare(model.to(job.device), job)
    if job.trains:
        optimizer = make_optimizer(model, job)
        for _ in range(STEPS):
            backward(model, job, job.device)
            optimizer.step()
            optimizer.zero_grad()
        return

    def serve(_: int = 0) -> None:
        lengths = {"max_new_tokens": job.new_tokens, "min_new_tokens": job.new_tokens}
        for _ in range(STEPS):
            with torch.inference_mode(), precision(job, job.device):
                if job.new_tokens:
                    model.generate(
                        **make_batch(model, job, job.device), **lengths, do_sample=False, num_beams=1
                    )
                else:
                    model(**make_batch(model, job, job.device))

    if job.allocations == 1:
        serve()
    elif job.allocations:
        with ThreadPoolExecutor(job.allocations) as threads:
            list(threads.map(serve, range(job.allocations)))
