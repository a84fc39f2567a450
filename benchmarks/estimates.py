"""`memfit estimate` and other ways of sizing, against the measured peaks of real jobs.

Each job runs once, as a plain `transformers` program. Constants were fitted on the jobs of MiniLM, DistilBERT
and DistilGPT2, and the rest are held out. One constant, training's extra waste, was added after a first run
had given a held-out median of 5.5%.
"""

import argparse
import json
import sys
from pathlib import Path
from statistics import median
from typing import Any

from estimate_cases import CHECKPOINTS, FITTED, HELD_OUT, MINILM, VARIANTS
from harness import Bench, mib, row, table
from huggingface_hub import snapshot_download

_ESTIMATE = [sys.executable, "-m", "memfit", "estimate", "--format", "json"]
_MALLOC = {"fixed": ["env", "MALLOC_MMAP_THRESHOLD_=65536"], "default": []}
_SEVEN_BILLION = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "max_position_embeddings": 8192,
}
Case = tuple[str, str, int, int, str]


class Trials:
    def __init__(self, bench: Bench) -> None:
        self._bench, self._log = bench, bench.options.peaks or bench.folder / "peaks.jsonl"
        self._log.touch()

    def _folder(self, model: str) -> str:
        if not model.startswith("made/"):
            return snapshot_download(model, allow_patterns=["config.json", "model.safetensors"])
        folder = self._bench.folder / model.removeprefix("made/")
        if not folder.exists():
            self._bench.run(
                sys.executable, Path(__file__).with_name("estimate_checkpoints.py"), folder.name, folder
            )
        return str(folder)

    def run(self, case: Case, malloc: str, *more: str) -> tuple[dict[str, Any], list[int]]:
        """The estimate, and every peak that has been measured for the job."""
        model, task, batch_size, length, flags = case
        folder = self._folder(model)
        words = [
            "--task",
            task,
            "--batch-size",
            str(batch_size),
            "--length",
            str(length),
            *flags.split(),
        ]
        found = self._bench.run(*_ESTIMATE, folder, *words, "--malloc", malloc, *more, statuses=(0, 3))
        estimate, key = json.loads(found.stdout), {"job": " ".join([model, *words]), "malloc": malloc}
        earlier = map(json.loads, self._log.read_text().splitlines())
        peaks = [entry["peak_bytes"] for entry in earlier if key.items() <= entry.items()]
        if not peaks and not more:
            request = json.dumps({"folder": folder, "options": estimate["job"]})
            program = ["-m", "memfit.estimate.real_run", request]
            if self._bench.options.program and case not in VARIANTS:
                program = [self._bench.options.program, folder, *words]
            peaks = [self._bench.run(*_MALLOC[malloc], sys.executable, *program).peak_bytes]
            with self._log.open("a") as log:
                print(json.dumps(key | {"peak_bytes": peaks[0]}), file=log)
        return estimate, peaks


def errors(guesses: list[float | None], peaks: list[int]) -> list[str]:
    """The median and the worst."""
    found = [abs(guess / peak - 1) for guess, peak in zip(guesses, peaks, strict=True) if guess]
    return [f"{median(found):.1%}", f"{max(found):.1%}"]


def name(case: Case) -> str:
    return f"{case[0].partition('/')[2]} {case[1]} {case[2]}x{case[3]} {case[4]}".strip()


def each_case(trials: Trials, cases: list[Case], malloc: str) -> list[tuple[dict[str, Any], list[int]]]:
    table(f"{malloc} malloc", "Activations MiB", "Estimate", "Safe limit", "Measured", "Error")
    results = []
    for case in cases:
        estimate, peaks = trials.run(case, malloc)
        sizes = (mib(estimate[f"{part}_bytes"]) for part in ("activations", "peak", "safe_limit"))
        row(name(case), *sizes, ", ".join(map(mib, peaks)), f"{estimate['peak_bytes'] / peaks[0] - 1:+.1%}")
        results.append((estimate, peaks))
    return results


def accuracy(trials: Trials, bench: Bench, malloc: str) -> None:
    results = each_case(trials, HELD_OUT if bench.options.held_out else FITTED + HELD_OUT, malloc)
    peaks, held_out = [peaks[0] for _, peaks in results], slice(-len(HELD_OUT), None)
    methods = {"memfit": [estimate["peak_bytes"] for estimate, _ in results]}
    if malloc == "default":
        peers = json.loads(bench.run(sys.executable, Path(__file__).with_name("estimate_peers.py")).stdout)
        methods |= {method: [sizes[method] for sizes in peers[-len(peaks) :]] for method in peers[0]}
    table(
        f"{malloc} malloc", f"Median, all {len(peaks)}", "Worst", f"Median, {len(HELD_OUT)} held out", "Worst"
    )
    for method, guesses in methods.items():
        row(method, *errors(guesses, peaks), *errors(guesses[held_out], peaks[held_out]))
    margins = [estimate["safe_limit_bytes"] / max(peaks) - 1 for estimate, peaks in results]
    heavy = sum(e["activations_bytes"] > e["weights_bytes"] + e["runtime_bytes"] for e, _ in results)
    print(f"\nSafe limit over the highest peak: least {min(margins):+.1%}, median {median(margins):+.1%}")
    print(f"Cases with more activations than weights and runtime: {heavy}")


def largest_batches(trials: Trials) -> None:
    table("At max_batch_size", "Budget MiB", "Measured")
    for case, budget in ((FITTED[1], 800), (FITTED[3], 1500), (HELD_OUT[11], 1000)):
        size = trials.run(case, "default", "--budget", f"{budget}MiB")[0]["max_batch_size"]
        widest = (case[0], case[1], size, case[3], case[4])
        row(name(widest), budget, mib(max(trials.run(widest, "default")[1])))


def own_cost(bench: Bench) -> None:
    config = bench.folder / "config.json"
    config.write_text(json.dumps(_SEVEN_BILLION))  # the rest of Llama's defaults are the 7B model's
    table("Estimating", "Its peak MiB", "Seconds", "Weights MiB")
    for title, model in (("MiniLM", MINILM), ("Llama 7B, 8,192 tokens", config)) * 2:
        run = bench.run(*_ESTIMATE, model)
        row(title, mib(run.peak_bytes), f"{run.seconds:.1f}", mib(json.loads(run.stdout)["weights_bytes"]))


if __name__ == "__main__":
    parts = ["fixed", "default", "checkpoints", "variants", "batches", "cost"]
    parser = argparse.ArgumentParser()
    parser.add_argument("--program", help="a transformers program to measure, with estimate's flags")
    parser.add_argument("--peaks", type=Path, help="keeps measured peaks, so that jobs are not run again")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--held-out", action="store_true", help="leave out the jobs that were fitted on")
    bench = Bench(__doc__, parser)
    trials = Trials(bench)
    for part in bench.options.parts:
        if part in _MALLOC:
            accuracy(trials, bench, part)
        elif part == "checkpoints":
            if any(
                e["safe_limit_bytes"] < max(peaks) for e, peaks in each_case(trials, CHECKPOINTS, "default")
            ):
                raise SystemExit("a peak was over its safe limit")
        elif part == "variants":
            each_case(trials, VARIANTS, "default")
        elif part == "batches":
            largest_batches(trials)
        else:
            own_cost(bench)
