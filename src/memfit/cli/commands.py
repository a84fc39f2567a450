"""Each command: its options, its help, and how it runs and prints.

Imports count against the budget, so a command's options are imported only when it is named. Its job is
imported once the process is settled, which must come before numpy loads.
"""

import json
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from memfit.errors import DoesNotFit, InputError
from memfit.job.extras import require_extra
from memfit.job.options import Options
from memfit.memory.allocator import settle_process
from memfit.memory.sizes import format_size

if TYPE_CHECKING:
    from memfit.estimate.options import EstimateOptions
    from memfit.forecast.options import ForecastOptions
    from memfit.predict.options import PredictOptions
    from memfit.prepare.options import PrepareOptions
    from memfit.serve.options import ServeOptions
    from memfit.train.options import EvaluateOptions, TrainOptions


@dataclass(frozen=True)
class Command:
    options_name: str
    run: Callable[[Any, str], None]  # takes the options, and --format
    usage: str
    summary: str
    examples: str
    formats: tuple[str, ...] = ()  # of what it prints; the first is the default
    usual_output: str = "output"  # its name in the plan of a dry run that was given none
    more_flags: str = ""  # names a function that adds flags which the command's function does not have

    @property
    def options(self) -> type[Options]:
        found: type[Options] = resolve_name(self.options_name)
        return found


def _predict(options: "PredictOptions", _: str) -> None:
    settle_process()
    from memfit.predict.job import run_predict

    run_predict(options, whole_process=True)


def _forecast(options: "ForecastOptions", _: str) -> None:
    settle_process()
    from memfit.forecast.job import run_forecast

    run_forecast(options, whole_process=True)


def _estimate(options: "EstimateOptions", format: str) -> None:
    from memfit.estimate.job import run_estimate
    from memfit.estimate.own_job import describe_own_job
    from memfit.estimate.result import estimate_fields
    from memfit.estimate.table import format_table

    if format == "elasticsearch" and (options.mode, options.device) != ("inference", "cpu"):
        raise InputError("Elasticsearch runs inference on the CPU: leave --mode and --device out")
    if sys.stderr and sys.stderr.isatty() and (options.budget or options.device_budget or options.plot):
        print("tracing the job at several sizes, which can take a minute or two", file=sys.stderr)
    estimate = run_estimate(options)
    fields = estimate_fields(estimate)
    if format == "elasticsearch":
        fields = {"metadata": {name: size for name, size in fields.items() if name.startswith("per_")}}
    if format == "table":
        print(format_table(options.model, estimate, describe_own_job(options, estimate)))
    else:
        print(json.dumps(fields, indent=2))
    if estimate.fits is False:
        device = (
            f" and {format_size(estimate.device['safe_limit_bytes'])} on the GPU" if estimate.device else ""
        )
        needs = f"it needs {format_size(estimate.safe_limit_bytes)}{device}"
        raise DoesNotFit(f"the job does not fit its budget: {needs}", estimate.safe_limit_bytes)


def _prepare(options: "PrepareOptions", _: str) -> None:
    settle_process(many_arrays=True)
    from memfit.prepare.job import run_prepare

    run_prepare(options, whole_process=True)


def _train(options: "TrainOptions", _: str) -> None:
    settle_process()
    from memfit.job.report import describe_dry_run
    from memfit.train.job import run_train

    receipt = run_train(options, whole_process=True)
    if options.dry_run and not receipt.plan.get("rank"):
        print(describe_dry_run(receipt))


def _evaluate(options: "EvaluateOptions", format: str) -> None:
    settle_process()
    from memfit.train.evaluate import run_evaluate
    from memfit.train.scores import describe_scores

    scores = run_evaluate(options, whole_process=True)
    if options.dry_run:
        return
    if format == "json":
        print(json.dumps(scores, indent=2))
    else:
        table, encoding = "\n".join(describe_scores(scores)), sys.stdout.encoding
        print(table.encode(encoding, "backslashreplace").decode(encoding))  # a label may be in any script


def _serve(options: "ServeOptions", _: str) -> None:
    settle_process()
    require_extra("serve", "serving")
    from memfit.serve.job import run_serve

    run_serve(options, whole_process=True)


COMMANDS: Mapping[str, Command] = {
    "predict": Command(
        "memfit.predict.options:PredictOptions",
        _predict,
        "MODEL INPUT... -o OUTPUT [flags]",
        "run a model over every row of some files, inside a memory budget",
        """
  memfit predict dslim/bert-base-NER news.csv -o entities.jsonl --budget 256MiB
  memfit predict sentence-transformers/all-MiniLM-L6-v2 'docs/*.parquet' -o vectors.npy

If the job is stopped, the same command resumes it. --dry-run needs no -o.""",
        usual_output="output.jsonl",
    ),
    "forecast": Command(
        "memfit.forecast.options:ForecastOptions",
        _forecast,
        "MODEL INPUT... -o OUTPUT --horizon N [flags]",
        "forecast every series of a table, inside a memory budget",
        """
  memfit forecast amazon/chronos-bolt-small load.csv -o next.csv --horizon 48 --plot next.png
  memfit forecast amazon/chronos-2 sales.csv -o next.parquet --horizon 12 --id-column shop --value-column sold

MODEL is a Chronos-Bolt, Chronos-2, Sundial or Timer-XL model.
If the job is stopped, the same command resumes it.""",
        usual_output="output.jsonl",
    ),
    "estimate": Command(
        "memfit.estimate.options:EstimateOptions",
        _estimate,
        "MODEL [flags]",
        "estimate the peak memory of an ordinary transformers job, without running it",
        """
  memfit estimate google-bert/bert-base-uncased --batch-size 32 --length 128
  memfit estimate ./config.json --task causal-lm --mode training --lora-rank 8 --budget 24GiB

To size one of memfit's own jobs, run it as a dry run: `memfit predict MODEL INPUT --dry-run`.""",
        ("table", "json", "elasticsearch"),
    ),
    "prepare": Command(
        "memfit.prepare.options:PrepareOptions",
        _prepare,
        "TOKENIZER INPUT... -o FOLDER [flags]",
        "tokenize some files into training rows that datasets and memfit.Loader read",
        """
  memfit prepare google-bert/bert-base-uncased 'corpus/*.txt' -o blocks --task pack --budget 256MiB
  memfit prepare FacebookAI/roberta-base train-v2.0.json -o squad --task qa --max-length 384 --stride 128

If the job is stopped, the same command resumes it.""",
    ),
    "train": Command(
        "memfit.train.options:TrainOptions",
        _train,
        "MODEL INPUT... -o FOLDER [flags]",
        "train a tagger, a classifier or a question-answering model, inside a memory budget",
        """
  memfit train google-bert/bert-base-cased train.conll -o tagger --validation dev.conll --budget 512MiB
  memfit train glove.6B.100d.txt train.conll -o tagger --validation-split 0.2 --patience 3
  memfit train sentence-transformers/all-MiniLM-L6-v2 tickets.csv -o router --task classify
  memfit train FacebookAI/roberta-base train.jsonl -o tagger --method lora --dry-run
  memfit train google-bert/bert-base-cased train-v2.0.json -o reader --task qa --budget 640MiB
  memfit train google-bert/bert-base-cased train.conll -o tagger --workers 4 --budget 2GiB

MODEL may also be a GloVe or word2vec text file. INPUT is CoNLL, a table with tokens and tags or with
text and entities, or an export of doccano, Label Studio, Prodigy or spaCy; for classify, a table with
text and label; for qa, SQuAD-style JSON, or a table with question, context and answers.
Give FOLDER as the MODEL of predict, evaluate or serve.
If the job is stopped, the same command resumes it.""",
    ),
    "evaluate": Command(
        "memfit.train.options:EvaluateOptions",
        _evaluate,
        "MODEL INPUT... [flags]",
        "score a tagger, a classifier or a question-answering model on labelled data",
        """
  memfit evaluate tagger test.conll --budget 256MiB
  memfit evaluate distilbert/distilbert-base-uncased-finetuned-sst-2-english reviews.csv --format json
  memfit evaluate distilbert/distilbert-base-cased-distilled-squad dev-v1.1.json

MODEL is a folder from `memfit train`, or a Hugging Face model. The table shows percentages, and JSON has
scores from 0 to 1.""",
        ("table", "json"),
    ),
    "serve": Command(
        "memfit.serve.options:ServeOptions",
        _serve,
        "[NAME=]MODEL... [flags]",
        "serve models over HTTP, with pools of workers sized by one memory budget",
        """
  memfit serve sentence-transformers/all-MiniLM-L6-v2 --budget 400MiB
  memfit serve embed=intfloat/e5-small-v2 ner=dslim/bert-base-NER --budget 640MiB --preload
  memfit serve --config models.toml

A flag overrides the same setting in --config. SIGTERM finishes the accepted requests, and then stops.
SIGHUP reads --config again, and adds, replaces or drops models with no restart.""",
        more_flags="memfit.serve.tei_flags:add_tei_flags",
    ),
}
