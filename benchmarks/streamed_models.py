"""`transformers` models with streamed weights, against an ample budget: zero-shot, and fine-tuning.

Fine-tuning takes its sentences from wnut17/wnut17train.conll in the folder of --data.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Iterable
from pathlib import Path

from harness import Bench, mib, row, table, working_seconds

BART, LABELS = "facebook/bart-large-mnli", ["card", "transfer", "cash", "other"]
BERT = "google-bert/bert-base-cased"
BUDGETS = {BERT: "640MiB", "FacebookAI/xlm-roberta-base": "768MiB", "large": "896MiB"}
AMPLE = "16GiB"

# The command, which adds each step's loss and seconds to the file named first.
_TIMED = """
import json, sys, time
from memfit.memory.allocator import settle_process
settle_process()
from memfit.cli import main
from memfit.train.loop import Loop
log, step = sys.argv.pop(1), Loop._step
def timed(loop, *given):
    progress, started = loop.progress, time.perf_counter()
    loss, words = progress.loss, progress.words
    step(loop, *given)
    record = (progress.loss - loss) / (progress.words - words), time.perf_counter() - started
    with open(log, "a") as file:
        print(json.dumps(record), file=file)
Loop._step = timed
main()
"""


def zero_shot(bench: Bench) -> None:
    from transformers import pipeline

    reference = pipeline("zero-shot-classification", BART)
    table("Texts", "Budget", "Weights", "Planned", "Peak", "Texts/s", "Largest difference from the pipeline")
    inputs = {"queries": bench.queries()[::40][:32], "paragraphs": bench.paragraphs()[::40][:3]}
    for name, texts in inputs.items():
        source = bench.write("in.jsonl", [{"text": text} for text in texts])
        results = reference(texts[:2], LABELS)
        wanted = [dict(zip(result["labels"], result["scores"], strict=True)) for result in results]
        for budget in ("768MiB", AMPLE):
            flags = "--labels", ",".join(LABELS), "--top-k", len(LABELS), "--budget", budget
            run, receipt = bench.predict(BART, source, *flags)
            found = map(json.loads, (bench.folder / "out.jsonl").read_text().splitlines())
            difference = max(
                abs(one["score"] - scores[one["label"]])
                for scores, result in zip(wanted, found, strict=False)
                for one in result["classification"]
            )
            memory = mib(receipt["planned_peak_bytes"]), mib(run.peak_bytes)
            speed = f"{len(texts) / working_seconds(receipt):.2f}"
            row(name, budget, receipt["plan"]["weights"], *memory, speed, f"{difference:.1e}")


def _sentences(bench: Bench) -> list[str]:
    text = (bench.options.data / "wnut17/wnut17train.conll").read_text().replace("\n\t\n", "\n\n")
    whole = text.split("\n\n")[: 32 * bench.options.steps]
    return ["\n".join(sentence.split("\n")[: bench.options.words]) for sentence in whole]


def finetune(bench: Bench) -> None:
    options, data = bench.options, bench.folder / "train.conll"
    data.write_text("\n\n".join(_sentences(bench)) + "\n")
    table(
        "Model",
        "Budget",
        "Plan",
        "Planned",
        "Peak",
        "Seconds a step",
        "Largest difference in a loss",
        "Losses",
    )
    for name in options.models:
        model, first = _model(bench, name), None
        for budget in [{"ample": AMPLE, "tight": BUDGETS[name]}[one] for one in options.budgets]:
            log, receipt = bench.folder / "steps.jsonl", bench.folder / "receipt.json"
            log.write_text("")
            job = model, data, "-o", bench.folder / "out", "--overwrite", "--receipt", receipt
            flags = "--method", "finetune", "--epochs", 1, "--dropout", 0, "--budget", budget
            run = bench.run(sys.executable, "-c", _TIMED, log, "train", *job, *flags)
            losses, seconds = zip(*map(json.loads, log.read_text().splitlines()), strict=True)
            first, done = first or losses, json.loads(receipt.read_text())
            difference = max(abs(one - other) for one, other in zip(losses, first, strict=True))
            memory = mib(done["planned_peak_bytes"]), mib(run.peak_bytes)
            step = f"{statistics.mean(seconds[1:]):.2f}"
            row(name, budget, done["plan"]["summary"], *memory, step, f"{difference:.1e}", _spelled(losses))


def plain(bench: Bench) -> None:
    """The losses of an ordinary loop, with the head, the batches and the rates that `train` has."""
    for name in bench.options.models:
        print(name, _spelled(_plain_losses(bench, _model(bench, name))))


def _plain_losses(bench: Bench, source: str | Path) -> list[float]:
    import torch
    import transformers

    from memfit.tokenize.tags import iob2_names
    from memfit.train.order import BatchOrder

    made = [
        list(zip(*(line.split("\t") for line in one.split("\n")), strict=True)) for one in _sentences(bench)
    ]
    names = iob2_names(dict.fromkeys(tag[2:] for _, tags in made for tag in tags if tag != "O"))
    tokenizer, steps = transformers.AutoTokenizer.from_pretrained(source), bench.options.steps
    model = transformers.AutoModelForTokenClassification.from_pretrained(source, num_labels=len(names)).eval()
    model.classifier.weight.data.normal_(0, 0.02, generator=torch.Generator().manual_seed(0))
    groups = [
        {
            "params": [one for one in model.parameters() if (one.ndim > 1) == decays],
            "weight_decay": 0.01 * decays,
        }
        for decays in (True, False)
    ]
    optimizer, warming, losses = torch.optim.AdamW(groups, 5e-5, fused=True), max(1, round(steps / 10)), []
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warming, (steps - step) / (steps - warming))
    )
    for batch in BatchOrder(len(made), 0, 32, 0).batches(0):
        words = [list(made[at][0]) for at in batch]
        given = tokenizer(words, is_split_into_words=True, padding=True, return_tensors="pt")
        labels = torch.full_like(given["input_ids"], -100)
        for place, at in enumerate(batch):
            for word, tag in enumerate(made[at][1]):
                labels[place, given.word_to_tokens(place, word).start] = names.index(tag)
        loss = model(**given, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def _spelled(losses: Iterable[float]) -> str:
    return " ".join(f"{loss:.7f}" for loss in losses)


def _model(bench: Bench, name: str) -> str | Path:
    return _large(bench.folder / "large") if name == "large" else name


def _large(folder: Path) -> Path:
    """BERT-large's shape, with random weights."""
    import transformers

    sizes = {
        "hidden_size": 1024,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "intermediate_size": 4096,
    }
    transformers.set_seed(0)
    transformers.AutoModel.from_config(
        transformers.AutoConfig.from_pretrained(BERT, **sizes)
    ).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(BERT).save_pretrained(folder)
    return folder


if __name__ == "__main__":
    parts = {"zero-shot": zero_shot, "finetune": finetune, "plain": plain}
    parser = argparse.ArgumentParser()
    parser.add_argument("part", nargs="?", choices=parts, help="by default, all")
    parser.add_argument("--models", nargs="+", choices=BUDGETS, default=list(BUDGETS))
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--words", type=int, help="cut each sentence to so many, for a quicker run")
    parser.add_argument("--budgets", nargs="+", choices=("ample", "tight"), default=["ample", "tight"])
    bench = Bench(__doc__, parser)
    for name in [bench.options.part] if bench.options.part else parts:
        parts[name](bench)
