"""The groups of checks. `check.py` runs this once for each, in a folder beside the models and the data."""

import json
import re
import subprocess
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import torch
import transformers
from inputs import OTHERS
from recording import CONTEXT, Check, checking, context_bytes

import memfit
from memfit.memory.sizes import MIB
from memfit.runtime.torch.tracing.cuda_cache import CONTEXT_BYTES

DEVICE = sys.argv[2]
ON_GPU = DEVICE == "cuda"
MEMFIT = [sys.executable, "-m", "memfit"]
WAYS = {"resident": False, "streamed": True}
USUAL = {"overwrite": True, "quiet": True, "threads": 2}
TRAINING = {"epochs": 2, "batch_size": 8, "dropout": 0}
# cuBLAS takes a workspace from the allocator for each thread, which an estimate counts with the context.
_WORKSPACE_BYTES = 96 * MIB


def model(name: str) -> Path:
    return Path("../models", name).resolve()


def data(task: str) -> Path:
    return own if (own := Path(f"../{task}.jsonl")).exists() else Path("../texts.jsonl")


def read(path: str) -> list[Any]:
    return list(map(json.loads, Path(path).read_text().splitlines()))


def losses(folder: str) -> list[float]:
    return [epoch["loss"] for epoch in read(f"{folder}/log.jsonl")]


def whole_gpu_bytes() -> int:
    """What every process has taken of it."""
    free, total = torch.cuda.mem_get_info() if ON_GPU else (0, 0)
    return total - free


def context() -> None:
    with checking("CUDA's context, if nothing else uses the GPU", DEVICE) as check:
        net = transformers.AutoModelForMaskedLM.from_pretrained(model("fill-mask")).to(DEVICE).train()
        ids = torch.arange(128, device=DEVICE).view(2, -1)
        net(input_ids=ids, labels=ids).loss.backward()
        torch.optim.AdamW(net.parameters(), fused=True).step()
        found = whole_gpu_bytes() - (torch.cuda.memory_reserved() if ON_GPU else 0)
        CONTEXT.write_text(json.dumps(found))
        check.at_most("context_bytes", found, "planned_bytes", CONTEXT_BYTES)


def _predict(name: str, task: str, dtype: str = "float32", tolerance: float = 2e-4, **options: Any) -> None:
    source = data("texts" if task in ("classify", "ner") else task)
    job = partial(memfit.predict, model(name), source, "out.jsonl", task=task, **USUAL, **options)
    on_cpu = cache(lambda: job() and read("out.jsonl"))
    for way, streams in WAYS.items():
        with checking(f"predict {task} with {name}, {dtype}, {way}", DEVICE) as check:
            wanted = on_cpu()
            check.within_budget(partial(job, device=DEVICE, dtype=dtype), streams)
            check.same(read("out.jsonl"), wanted, tolerance)


def predict() -> None:
    for task in ("embed", "classify", "ner", "qa", "rerank", "fill-mask"):
        _predict(task, task)
    _predict("classify", "zero-shot", labels=["w1", "w2"])
    with checking("evaluate", DEVICE) as check:
        job = partial(memfit.evaluate, model("ner"), data("ner"), quiet=True)
        check.same([job(device=DEVICE)["f1"]], [job()["f1"]], 1e-3)


def predict_others() -> None:
    for kind in OTHERS:
        _predict(kind, "embed")
    for dtype in ("bfloat16", "float16") if ON_GPU else ("int16",):
        _predict("embed", "embed", dtype, tolerance=0.2 if dtype == "bfloat16" else 0.03)


def train(task: str) -> None:
    for method in ("finetune", "lora") if task == "qa" else ("finetune", "lora", "frozen"):
        job = partial(memfit.train, model("embed"), data(task), "out", task=task, method=method)
        _train(f"train {task}, {method}", partial(job, **USUAL, **TRAINING), method)


def _train(name: str, job: Callable[..., Any], method: str) -> None:
    on_cpu = cache(lambda: job() and losses("out"))
    for way, streams in {"resident": None}.items() if method == "frozen" else WAYS.items():
        with checking(f"{name}, {way}", DEVICE) as check:
            wanted = on_cpu()
            own = {"cache_dir": "cache"} if method == "frozen" else {}  # or it would find the CPU's vectors
            check.within_budget(partial(job, device=DEVICE, **own), streams)
            check.same(losses("out"), wanted, 1e-3)


def command() -> None:
    """A process of its own shows what CUDA takes of the host's memory."""
    flags = ["--method", "finetune", "--epochs", "2", "--batch-size", "8", "--dropout", "0"]
    tuning = ["train", model("embed"), data("ner"), "-o", "out", *flags]
    # The two ranks share one GPU, which `cuda` would not let them do.
    jobs = {
        "predict": ["predict", model("embed"), data("embed"), "-o", "out.jsonl", "--device", DEVICE],
        "train": [*tuning, "--device", DEVICE],
        "train --workers 2": [*tuning, "--workers", "2", "--device", "cuda:0" if ON_GPU else DEVICE],
    }
    trained = partial(
        memfit.train, model("embed"), data("ner"), "cpu", method="finetune", **USUAL, **TRAINING
    )
    on_cpu = cache(lambda: trained() and losses("cpu"))
    for name, words in jobs.items():
        with checking(f"the host's memory in the command {name}", DEVICE) as check:
            _succeed(*words, "--threads", "2", "--overwrite", "--receipt", "receipt.json")
            receipt = json.loads(Path("receipt.json").read_text())
            check.at_most(
                "host_bytes", receipt["measured_peak_bytes"], "planned_bytes", receipt["planned_peak_bytes"]
            )
            if words[0] == "train":
                check.same(losses("out"), on_cpu(), 1e-3)


def _succeed(*words: object) -> None:
    done = subprocess.run([*MEMFIT, *map(str, words)], capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"status {done.returncode}: {done.stderr[-2000:]}")


def serve() -> None:
    words = [*MEMFIT, "serve", f"m={model('embed')}", "--device", DEVICE, "--port", "0", "--max-workers", "1"]
    flag = "--device-budget" if ON_GPU else "--budget"
    for way, streams in WAYS.items():
        with checking(f"serve, {way}", DEVICE) as check:
            budget = []
            if streams:
                tight = [*words, flag, "1MiB", "--dry-run"]
                said = subprocess.run(tight, capture_output=True, text=True, check=False).stderr
                if not (named := re.search(rf"raise {flag} to (\d+MiB)", said)):
                    raise RuntimeError(f"no budget was named: {said}")
                budget = [flag, named[1]]
            _serve(check, [*words, *budget], streams)


def _serve(check: Check, words: list[str], streams: bool) -> None:
    texts, said, before = [row["text"] for row in read(str(data("embed")))], "", whole_gpu_bytes()
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as server:
        try:
            while not (address := re.search(r"serving on (http://\S+)", said)):
                if not (line := server.stderr.readline()):
                    raise RuntimeError(f"the server stopped: {said}")
                said += line
            found = _ask(f"{address[1]}/models/m/predict", {"inputs": texts})["results"]
            pools, used = _ask(f"{address[1]}/pools"), whole_gpu_bytes() - before
        finally:
            server.terminate()
            server.communicate()
    memfit.predict(model("embed"), data("embed"), "out.jsonl", **USUAL)
    check.same(found, [row["embedding"] for row in read("out.jsonl")], 2e-4)
    check.at_most("host_bytes", pools["used_bytes"], "host_budget_bytes", pools["budget_bytes"])
    if ON_GPU:  # a rehearsal's model is too small for a server to gain by streaming it
        check.require(("weights streamed" in said) == streams, f"the plan was another: {said}")
        check.at_most("used_bytes", used, "planned_bytes", pools["device_used_bytes"])
        check.at_most(
            "planned_bytes", pools["device_used_bytes"], "budget_bytes", pools["device_budget_bytes"]
        )


def _ask(url: str, body: object = None) -> Any:
    request = Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    with build_opener(ProxyHandler({})).open(request, timeout=60) as answer:
        return json.load(answer)


def estimate() -> None:
    cases = {
        "training": {"mode": "training", "batch_size": 16 if ON_GPU else 2},
        "inference": {"batch_size": 64},
        "training with checkpointing": {"mode": "training", "batch_size": 32, "checkpointing": True},
        "LoRA in bfloat16": {"mode": "training", "batch_size": 32, "lora_rank": 8, "dtype": "bfloat16"},
    }
    for name, options in list(cases.items())[: None if ON_GPU else 1]:
        with checking(f"estimate {name}", DEVICE) as check:
            found = memfit.estimate(model("classify"), length=256, device=DEVICE, verify=True, **options)
            check.at_most("host_bytes", found.measured_peak_bytes, "host_limit_bytes", found.safe_limit_bytes)
            if device := found.device:
                reserved, guess = device["measured_reserved_bytes"], device["peak_bytes"] - CONTEXT_BYTES
                check.figures |= {"reserved_bytes": reserved, "estimated_reserved_bytes": guess}
                check.at_most(
                    "used_bytes", reserved + context_bytes(), "limit_bytes", device["safe_limit_bytes"]
                )
                check.at_most(
                    "error_bytes", abs(guess - reserved), "allowed_bytes", reserved // 5 + _WORKSPACE_BYTES
                )


def loader() -> None:
    with checking("loader", DEVICE) as check:
        memfit.prepare(model("embed"), data("ner"), "prepared", task="ner", **USUAL)
        batches = {device: list(memfit.Loader("prepared", 4, device=device)) for device in ("cpu", DEVICE)}
        places = {tensor.device.type for batch in batches[DEVICE] for tensor in batch.values()}
        check.require(places == {DEVICE}, f"the batches are on {places}")
        found, wanted = (
            [{name: tensor.tolist() for name, tensor in batch.items()} for batch in batches[device]]
            for device in (DEVICE, "cpu")
        )
        check.same(found, wanted, 0)


def forecast() -> None:
    """Forecasters have no path for CUDA. They must say so, and still run beside a CUDA build of torch."""
    with checking("forecast", DEVICE) as check:
        from support.forecasters import make_forecaster, wave

        answer, history = make_forecaster(Path("timer"), "timer"), wave(96)
        Path("in.csv").write_text("time,value\n" + "".join(f"{at},{one}\n" for at, one in enumerate(history)))
        job = partial(memfit.forecast, "timer", "in.csv", "out.jsonl", horizon=12, **USUAL)
        try:
            job(device="cuda")
            check.failures.append("it was not refused on CUDA, so it needs a check there")
        except memfit.InputError as refusal:
            check.require("CPU only" in str(refusal), f"the refusal was another: {refusal}")
        job()
        check.same([row["forecast"] for row in read("out.jsonl")], answer(history, 12)[0].tolist(), 1e-3)


if __name__ == "__main__":
    groups = {f"train-{task}": partial(train, task) for task in ("ner", "classify", "qa")}
    for group in (context, serve, predict, predict_others, command, estimate, loader, forecast):
        groups[group.__name__.replace("_", "-")] = group
    groups[sys.argv[1]]()
