"""`memfit estimate`."""

import json
import sys
from argparse import ArgumentParser
from typing import Any

from memfit.errors import DoesNotFit, InputError
from memfit.memory.sizes import format_size
from memfit.runtime.torch.tracing.job import DTYPES, MODEL_CLASSES, OPTIMIZERS

SUMMARY = "give the peak memory of an ordinary transformers job, from its config"
USAGE = "MODEL [flags]"
EXAMPLES = """examples:
  memfit estimate google-bert/bert-base-uncased --batch-size 32 --length 128
  memfit estimate ./config.json --task causal-lm --mode training --lora-rank 8 --budget 24GiB

For memfit's own jobs, use their --dry-run."""


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name, a folder or a config.json")
    parser.add_argument("--revision", metavar="NAME", help="a hub model's branch, tag or commit")

    add = parser.add_argument_group("the job").add_argument
    add("--task", metavar="NAME", help=f"{', '.join(MODEL_CLASSES)} (default: what the model is)")
    add("--mode", metavar="NAME", default="inference", help="inference (the default) or training")
    add("--batch-size", metavar="N", type=int, default=1, help="default: 1")
    add("--length", metavar="N", type=int, help="tokens in each input (default: the model's maximum)")
    add("--dtype", metavar="NAME", default="float32", help=f"{', '.join(DTYPES)} (default: float32)")
    add("--optimizer", metavar="NAME", default="adamw", help=f"{', '.join(OPTIMIZERS)} (default: adamw)")
    add("--checkpointing", action="store_true", help="gradient checkpointing")
    add("--autocast", metavar="DTYPE", help="mixed precision: bfloat16 or float16")
    add("--lora-rank", metavar="R", type=int, help="PEFT's default LoRA, of this rank")
    add("--new-tokens", metavar="N", type=int, help="generate this many tokens after each input")
    add(
        "--allocations", metavar="N", type=int, default=1, help="requests at once, on one copy of the weights"
    )
    add("--malloc", metavar="NAME", default="default", help="fixed: with MALLOC_MMAP_THRESHOLD_=65536")
    add("--device", metavar="NAME", default="cpu", help="cpu (the default) or cuda; no GPU is needed to ask")

    add = parser.add_argument_group("the answer").add_argument
    add("--budget", metavar="SIZE", help="the job's memory: says what fits, and exits with 3 if it does not")
    add("--device-budget", metavar="SIZE", help="the same for the GPU's memory")
    add("--verify", action="store_true", help="also run the job for real, and measure it")
    add("--plot", metavar="FILE", help="draw the peak by batch size and length (.png, .svg, .pdf)")
    add("--format", choices=("table", "json", "elasticsearch"), default="table", help="default: table")


def run(given: dict[str, Any]) -> None:
    from memfit.estimate.job import run_estimate
    from memfit.estimate.result import estimate_fields
    from memfit.estimate.table import format_table

    if given["format"] == "elasticsearch" and (given["mode"], given["device"]) != ("inference", "cpu"):
        raise InputError("Elasticsearch runs inference on the CPU: leave --mode and --device out")
    if sys.stderr and sys.stderr.isatty() and (given["budget"] or given["device_budget"] or given["plot"]):
        print("tracing the job at several sizes, which can take a minute or two", file=sys.stderr)
    estimate = run_estimate(given)
    fields = estimate_fields(estimate)
    if given["format"] == "elasticsearch":
        fields = {"metadata": {name: size for name, size in fields.items() if name.startswith("per_")}}
    print(
        format_table(given["model"], estimate) if given["format"] == "table" else json.dumps(fields, indent=2)
    )
    if estimate.fits is False:
        device = (
            f" and {format_size(estimate.device['safe_limit_bytes'])} on the GPU" if estimate.device else ""
        )
        needs = f"it needs {format_size(estimate.safe_limit_bytes)}{device}"
        raise DoesNotFit(f"the job does not fit its budget: {needs}", estimate.safe_limit_bytes)
