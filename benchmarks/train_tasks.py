"""Training classifiers and answers, and by LoRA, against scikit-learn, a plain loop and PEFT.

It reads banking77/test.csv, xquad/xquad.en.json and wnut17/wnut17train.conll in the folder of --data.

The plain loops start from the same weights and take the same batches, with dropout off. memfit's CPU time
includes starting and writing the model.
"""

import argparse
import csv
import json
import random
import resource
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from harness import MINILM, Bench, Measured, mib, row, table
from streamed_models import _TIMED, AMPLE, BERT, _sentences

_WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from memfit.cli import main; main()"
# The command with steps that do nothing, which so saves the weights that training starts from.
_UNTRAINED = """
from memfit.cli import main
from memfit.train.loop import Loop
Loop._step = lambda *given: None
main()
"""


def _train(bench: Bench, program: list[object], *job: object, output: str = "out") -> tuple[Measured, Any]:
    receipt = bench.folder / "receipt.json"
    writing = (
        "-o",
        bench.folder / output,
        "--overwrite",
        "--receipt",
        receipt,
        "--cache-dir",
        bench.folder / "cache",
    )
    return bench.run(sys.executable, "-c", *program, "train", *job, *writing), json.loads(receipt.read_text())


def _cpu_seconds(whose: int) -> float:
    return sum(resource.getrusage(whose)[:2])


def classifier(bench: Bench) -> None:
    """A fifth of the rows is the test set, and a fifth of the rest picks the epoch, or scikit-learn's C."""
    import numpy as np
    from sklearn.linear_model import LogisticRegression

    import memfit

    with (bench.options.data / "banking77/test.csv").open(encoding="utf-8", newline="") as file:
        rows = [{"text": one["text"], "label": one["category"]} for one in csv.DictReader(file)]
    rows = [rows[at] for at in np.random.default_rng(0).permutation(len(rows))]
    cuts = int(0.64 * len(rows)), int(0.8 * len(rows))
    sets = rows[: cuts[0]], rows[cuts[0] : cuts[1]], rows[cuts[1] :]
    train, validation, test = (bench.write(f"{at}.jsonl", part) for at, part in enumerate(sets))
    flags = "--task", "classify", "--validation", validation, "--test", test, "--budget", "200MiB"
    run, receipt = _train(bench, [_WITHOUT_TORCH], MINILM, train, *flags)
    with memfit.load(MINILM) as embedder:
        pairs = [(list(embedder.predict(part)), [one["label"] for one in part]) for part in sets]
    fitted = [LogisticRegression(C=10 ** (power / 2), max_iter=1000).fit(*pairs[0]) for power in range(8)]
    best = max(fitted, key=lambda model: model.score(*pairs[1]))
    table("Classifier", "Planned", "Peak", "Test accuracy")
    row(
        "memfit",
        mib(receipt["planned_peak_bytes"]),
        mib(run.peak_bytes),
        f"{receipt['plan']['test_accuracy']:.2%}",
    )
    row(f"scikit-learn, C = {best.C:.0f}", "", "", f"{best.score(*pairs[2]):.2%}")


def classes(bench: Bench) -> None:
    """5,000 made-up classes. Each has three words of its own, and a text has two of them among two others."""
    chance = random.Random(0)
    words = sorted({word for text in bench.paragraphs() for word in text.split() if word.isalpha()})
    owned = [chance.sample(words, 3) for _ in range(5000)]

    def rows(each: int) -> list[dict[str, Any]]:
        return [
            {"text": " ".join(chance.sample(own, 2) + chance.sample(words, 2)), "label": f"class {number}"}
            for number, own in enumerate(owned)
            for _ in range(each)
        ]

    train, test = bench.write("train.jsonl", rows(3)), bench.write("test.jsonl", rows(1))
    flags = "--task", "classify", "--validation", test, "--epochs", 2, "--budget", "384MiB"
    run, receipt = _train(bench, [_WITHOUT_TORCH], MINILM, train, *flags)
    table("Classes", "Planned", "Peak", "Smallest budget", "Validation F1", "Peak, predict")
    used, _ = bench.predict(bench.folder / "out", test, "--limit", 500, "--budget", "128MiB")
    sizes = receipt["planned_peak_bytes"], run.peak_bytes, receipt["smallest_budget_bytes"]
    row(5000, *map(mib, sizes), f"{receipt['plan']['validation_f1']:.2%}", mib(used.peak_bytes))


def _against(
    bench: Bench, job: list[object], budgets: list[str], rate: float, peer: Callable[[Path], tuple[Any, ...]]
) -> None:
    """`peer` takes a folder with the starting weights, and gives a model, its rows and its loss."""
    from support.plain_loop import plain_losses

    size, log = bench.options.batch_size, bench.folder / "steps.jsonl"
    job = [*job, "--epochs", 1, "--dropout", 0, "--batch-size", size]
    table("Way", "Planned", "Peak", "CPU seconds", "Largest difference in a loss", "Losses")
    _train(bench, [_UNTRAINED], *job, output="start")
    started, (model, rows, loss_of), wanted = (
        _cpu_seconds(resource.RUSAGE_SELF),
        peer(bench.folder / "start"),
        [],
    )

    def recorded(batch: list[Any]) -> tuple[Any, int]:
        wanted.append((found := loss_of(batch))[0].item())
        return found

    plain_losses(model, rows, recorded, 1, size, rate)
    seconds = _cpu_seconds(resource.RUSAGE_SELF) - started
    peak = mib(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10)
    row("The plain loop", "", peak, f"{seconds:.0f}", "", " ".join(f"{loss:.6f}" for loss in wanted))
    for budget in budgets:
        log.write_text("")
        started = _cpu_seconds(resource.RUSAGE_CHILDREN)
        run, receipt = _train(bench, [_TIMED, log], *job, "--learning-rate", rate, "--budget", budget)
        seconds = _cpu_seconds(resource.RUSAGE_CHILDREN) - started
        losses = [json.loads(line)[0] for line in log.read_text().splitlines()]
        difference = max(abs(one - other) for one, other in zip(losses, wanted, strict=True))
        memory = mib(receipt["planned_peak_bytes"]), mib(run.peak_bytes)
        row(f"{budget}: {receipt['plan']['summary']}", *memory, f"{seconds:.0f}", f"{difference:.1e}", "")


def lora(bench: Bench) -> None:
    import peft
    import transformers

    from support.plain_loop import tag_loss

    made, data = _sentences(bench), bench.folder / "train.conll"
    data.write_text("\n\n".join(made) + "\n")

    def peer(start: Path) -> tuple[Any, ...]:
        config = transformers.AutoConfig.from_pretrained(start)
        base = transformers.AutoModelForTokenClassification.from_pretrained(BERT, config=config)
        model = peft.PeftModel.from_pretrained(base, start / "adapter", is_trainable=True)
        rows = [list(zip(*(line.split("\t") for line in one.split("\n")), strict=True)) for one in made]
        return model, rows, partial(tag_loss, model, transformers.AutoTokenizer.from_pretrained(BERT))

    _against(bench, [BERT, data, "--method", "lora"], ["576MiB", AMPLE], 1e-3, peer)


def answers(bench: Bench) -> None:
    import transformers

    from support.plain_loop import answer_loss

    articles = json.loads((bench.options.data / "xquad/xquad.en.json").read_bytes())["data"]
    rows = [
        {
            "question": one["question"],
            "context": paragraph["context"],
            "answers": {key: [one["answers"][0][key]] for key in ("text", "answer_start")},
        }
        for article in articles
        for paragraph in article["paragraphs"]
        for one in paragraph["qas"]
    ]
    rows = random.Random(0).sample(rows, bench.options.steps * bench.options.batch_size)

    def peer(start: Path) -> tuple[Any, ...]:
        model = transformers.AutoModelForQuestionAnswering.from_pretrained(start)
        tokenizer = transformers.AutoTokenizer.from_pretrained(BERT)
        return model, rows, partial(answer_loss, model, tokenizer, max_length=512, stride=128)

    _against(bench, [BERT, bench.write("train.jsonl", rows), "--task", "qa"], ["640MiB"], 5e-5, peer)


if __name__ == "__main__":
    parts = {"classifier": classifier, "classes": classes, "lora": lora, "answers": answers}
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)} (default: all)")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--words", type=int, help="of each sentence, at the most")
    bench = Bench(__doc__, parser)
    for name in bench.options.parts or parts:
        parts[name](bench)
