"""Random jobs that try to break the promises. A seed gives the job, its input, budgets and threads."""

import json
import os
import random
import re
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from support import forecasters, pickles, spans, tagged, texts
from support.answers import assert_same
from support.command import MEMFIT, MIB, read_jsonl, run, smallest_budget, write_jsonl
from support.models import FAMILIES, MORE_FAMILIES, ROTARY_FAMILIES, TASKS
from support.server import Server, wait_for
from support.shapes import SHAPES
from support.tables import write_table

_FAMILIES = [*FAMILIES, *ROTARY_FAMILIES, *MORE_FAMILIES]
_SIZES = [{}, {"hidden": 192, "heads": 4, "layers": 1}]
_DOCUMENTS = ["md", "rst", "txt"]
_TASKS = [*TASKS, "fill-mask", "zero-shot"]
_NLI = {"id2label": dict(enumerate(("contradiction", "neutral", "entailment")))}


@dataclass
class Trial:
    verb: str
    arguments: list  # all but the output
    suffix: str
    same_bits: bool = True  # of a trained model, at any budget; if not, its losses agree
    is_tight: bool = False  # it is stopped at its smallest budget, where its weights are streamed

    def at(self, output):
        return [*self.arguments, "-o", f"{output}{self.suffix}"]

    def read(self, output):
        path = Path(f"{output}{self.suffix}")
        if not self.suffix:
            names = ("*.arrow", "*.safetensors", "head/*.safetensors")
            return [file.read_bytes() for name in names for file in sorted(path.glob(name))]
        if self.suffix == ".npy":
            return np.nan_to_num(np.load(path)).tolist()
        return read_jsonl(path) if self.suffix == ".jsonl" else pq.read_table(path).to_pylist()

    def read_at_any_budget(self, output):
        return self.read(output) if self.same_bits else [epoch["loss"] for epoch in tagged.read_log(output)]


@dataclass
class LargeTrial(Trial):
    rows: int = 0

    def read(self, output):
        """Only a few of a table's columns: Python would take minutes over them all."""
        if self.suffix not in (".parquet", "/"):
            return super().read(output)
        table = pq.read_table(f"{output}{self.suffix}")
        assert table.num_rows == self.rows, self
        names = table.column_names
        return [names, table.select(list(dict.fromkeys(names[:3] + names[-3:]))).to_pylist()]


def _texts(chance):
    shape = chance.choice(["mixed", "mixed", "tiny", "long", "one huge", "distinct"])
    seed = chance.randrange(1 << 20)
    if shape == "tiny":
        return [chance.choice(texts.WORDS) for _ in range(chance.randint(1, 3000))]
    if shape == "long":
        return [texts.hostile(seed + at, chance.randint(300, 900)) for at in range(chance.randint(1, 25))]
    if shape == "distinct":
        return [" ".join(chance.randbytes(chance.randint(1, 40)).hex() for _ in range(9)) for _ in range(99)]
    made = texts.mixed(chance.randint(2, 150), seed=seed)
    if shape == "one huge":
        made.insert(chance.randrange(len(made)), chance.choice(["Marta left ", "字", "x", "🙂 "]) * 6000)
    return made


def _table(chance, folder, rows, suffixes=("jsonl", "json", "csv", "parquet")):
    rows = [{"id": f"row {at}", **row} for at, row in enumerate(rows)]
    return write_table(folder / f"in.{chance.choice(suffixes)}", rows)


def _masked(chance, text, family):
    text, mask = (
        re.sub(r"\[MASK]|<mask>", "", text),
        "<mask>" if re.search("roberta|mpnet|camembert", family) else "[MASK]",
    )
    at = chance.randint(0, len(text))
    return f"{text[:at]} {mask} {text[at:]}"


def _text_job(chance, zoo):
    """A model, its rows, and `predict`'s options."""
    task = chance.choice(_TASKS)
    family = chance.choice([name for name in _FAMILIES if name != "qwen3" or task == "embed"])
    if family == "nomic_bert" and task == "qa":  # transformers has no such class
        family = "bert"
    sizes, made, options = chance.choice(_SIZES), _texts(chance), {"task": task}
    options |= chance.choice([{}, {}, {"max_length": chance.randint(64, 512)}])
    options |= chance.choice([{}, {}, {"dtype": "int16"}, {"dtype": "int8"}])
    if task == "fill-mask":
        made = [_masked(chance, text, family) for text in made]
        options["top_k"] = chance.choice([1, 5, 20])
    if task == "zero-shot":
        options["labels"] = chance.sample(
            sorted(set(filter(str.isalpha, texts.WORDS))), chance.choice([1, 2, 7])
        )
    model = zoo(family, "classify", **sizes, **_NLI) if task == "zero-shot" else zoo(family, task, **sizes)
    return model, texts.rows_for(task, made), options


def _as_flags(options):
    return [
        f"--{key.replace('_', '-')}={','.join(value) if key == 'labels' else value}"
        for key, value in options.items()
    ]


def _predicting(chance, zoo, folder):
    model, rows, options = _text_job(chance, zoo)
    suffix = chance.choice([".jsonl", ".parquet", "/", *[".npy"] * (options["task"] == "embed")])
    return Trial("predict", [model, _table(chance, folder, rows), *_as_flags(options)], suffix)


def _other_weights(chance, zoo, folder):
    """A pickled checkpoint, a LoRA adapter, or an adapter of a pickled base."""
    task = chance.choice(["embed", "classify", "ner"])
    model = zoo(chance.choice([*FAMILIES, "modernbert", "deberta-v2"]), task, **chance.choice(_SIZES))
    steps = chance.choice([["pickle"], ["adapter"], ["pickle", "adapter"]])
    if "pickle" in steps:
        model = pickles.pickled(model, folder / "pickled", chance.choice(pickles.FORMS))
    if "adapter" in steps:
        model = _adapter(chance, model, folder, task)
    source = _table(chance, folder, texts.rows_for(task, _texts(chance)))
    return Trial("predict", [model, source, "--task", task], chance.choice([".jsonl", ".parquet"]))


def _adapter(chance, base, folder, task):
    targets = {"target_modules": "all-linear", "exclude_modules": r".*(classifier|qa_outputs|score).*"}
    pickles.adapted(base, folder / "adapter", task, r=chance.choice([2, 16]), **targets)
    return folder / "adapter"


def _sparse(chance, zoo, folder):
    model = zoo(chance.choice([*FAMILIES, "modernbert", "deberta-v2"]), "fill-mask", **chance.choice(_SIZES))
    # Most tokens have an entry under a random model, so whole vectors are kept only of a few texts.
    top_k, made = chance.choice([None, 1, 64, 256]), _texts(chance)
    flags = ["--task", "sparse", *["--top-k", top_k] * bool(top_k)]
    source = _table(chance, folder, texts.rows_for("embed", made if top_k else made[:5]))
    return Trial("predict", [model, source, *flags], chance.choice([".jsonl", ".parquet", "/"]))


def _documents(chance, zoo, folder, reuses=False):
    """A folder of documents, in chunks. With `reuses`, it has changed since an earlier output."""
    task, made = chance.choice(["embed", "embed", "classify"]), _texts(chance)[:600]
    (source := folder / "documents").mkdir()

    def write(number):
        path = (
            source / chance.choice(["", "guide", "guide/ünïcode"]) / f"{number}.{chance.choice(_DOCUMENTS)}"
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        parts = chance.sample(made, min(len(made), chance.choice([1, 1, 3])))
        path.write_text(
            "".join(chance.choice(["\n", "\n\n", "\n\n# "]) + part for part in parts).replace("\0", "")
        )
        return path

    paths, length = [write(number) for number in range(len(made))], chance.choice([32, 100, 256])
    job = [zoo(chance.choice([*FAMILIES, "deberta-v2"]), task), source, "--task", task, "--chunk", length]
    job += chance.choice([[], ["--stride", length // 4]]) + chance.choice([[], ["--source-columns"]])
    if reuses:
        earlier = folder / f"earlier.{chance.choice(['jsonl', 'parquet'])}"
        assert (done := run("predict", *job, "-o", earlier)).status == 0, (job, done.stderr)
        for number in chance.sample(range(len(paths)), len(paths) // 3):
            paths[number].unlink()
            made.append(texts.prose(number, 80))
            write(number)
        job += ["--reuse", earlier]
    return Trial("predict", job, chance.choice([".jsonl", ".parquet", "/"]))


def _forecasting(chance, zoo, folder):
    model = folder / "model"
    forecasters.make_forecaster(model, chance.choice(forecasters.FAMILIES))
    rows = [
        {"shop": f"shop {shop}", "step": step, "sold": None if step % 50 == 7 else float(value)}
        for shop in range(chance.choice([1, 7, 150]))
        for step, value in enumerate(forecasters.wave(chance.choice([2, 9, chance.randint(10, 400)]), shop))
    ]
    chance.shuffle(rows)
    source = write_table(folder / f"in.{chance.choice(['csv', 'jsonl', 'parquet'])}", rows)
    flags = ["--id-column", "shop", "--time-column", "step", "--horizon", chance.choice([1, 12, 70])]
    return Trial("forecast", [model, source, *flags], chance.choice([".jsonl", ".parquet"]))


def _preparing(chance, zoo, folder):
    task, made = chance.choice(["text", "pack", "pretrain", "qa", "ner"]), _texts(chance)
    if task == "ner":
        source = tagged.write_conll(folder / "in.conll", tagged.sentences(len(made), chance.random()))
    else:
        source = _table(chance, folder, texts.rows_for(task, [*made, *[texts.prose(0, 300)] * 3]))
    model = zoo("bert" if task == "pretrain" else chance.choice(_FAMILIES))
    return Trial("prepare", [model, source, "--task", task, "--max-length", chance.randint(64, 512)], "")


def _training(chance, zoo, folder, method="frozen", task="ner", sizes=_SIZES):
    made = tagged.sentences(chance.randint(20, 80), chance.random(), parts=(1, chance.choice([5, 20, 90])))
    tagged.write_vectors(folder / "vectors.txt")
    encoder = zoo(chance.choice(_FAMILIES))
    model = chance.choice([folder / "vectors.txt", encoder]) if task == "ner" else encoder
    flags = ["--epochs", 2, "--batch-size", chance.choice([4, 8, 32]), "--validation-split", 0.2]
    flags += ["--task", task, "--method", method]
    if method != "frozen":  # with dropout, another budget would draw other masks
        model = zoo(chance.choice([*FAMILIES, "modernbert", "deberta-v2"]), **chance.choice(sizes))
        if method == "lora" and chance.random() < 0.3:
            model = _adapter(chance, model, folder, "embed")
        flags += ["--dropout", 0, "--learning-rate", 0.001]
    if task == "ner" and chance.random() < 0.3:
        source = spans.write_export(folder / chance.choice(spans.EXPORTS), made)
    elif task == "ner":
        source = tagged.write_conll(folder / "in.conll", made)
    else:
        rows = (
            tagged.questions(made) if task == "qa" else tagged.labelled(made, several=chance.random() < 0.5)
        )
        source = write_table(folder / f"in.{chance.choice(['jsonl', 'parquet'])}", rows)
    return Trial("train", [model, source, *flags], "", same_bits=method == "frozen")


def _any_task(chance, zoo, folder, method):
    return _training(
        chance, zoo, folder, method, chance.choice(["ner", "classify", "qa"][: 3 - (method == "frozen")])
    )


def _streamed(chance, zoo, folder):
    """The model is large enough for its smallest budget to stream it."""
    method, task = chance.choice(["finetune", "finetune", "lora"]), chance.choice(["ner", "classify", "qa"])
    hidden = 512 if method == "lora" else 256  # LoRA holds no gradients or moments for the weights
    trial = _training(chance, zoo, folder, method, task, [{"hidden": hidden, "heads": 4, "layers": 2}])
    return replace(trial, is_tight=True)


def _ranks(chance, zoo, folder):
    trial = _any_task(chance, zoo, folder, chance.choice(["frozen", "finetune", "lora"]))
    trial.arguments += ["--workers", chance.choice([2, 2, 3])]
    return trial


def _large(shape, chance, zoo, folder):
    outputs = [".parquet", "/"] * 2 + [".npy", ""] * (shape != "columns")
    suffix, (source, rows) = chance.choice(outputs), SHAPES[shape](chance, folder)
    task = {"": "text", ".npy": "embed"}.get(suffix, "classify")
    model = zoo("bert", task if suffix else "embed")
    # A short limit keeps the plan for activations small, where it would hide the rest.
    flags = ["--task", task, "--max-length", 16]
    return LargeTrial("predict" if suffix else "prepare", [model, source, *flags], suffix, rows=rows)


_DRAWS = {
    "predict": _predicting,
    "weights": _other_weights,
    "sparse": _sparse,
    "documents": _documents,
    "reuse": partial(_documents, reuses=True),
    "forecast": _forecasting,
    "prepare": _preparing,
    "train": _training,
    "classifier": partial(_training, task="classify"),
    "finetune": partial(_any_task, method="finetune"),
    "lora": partial(_any_task, method="lora"),
    "streamed": _streamed,
    "ranks": _ranks,
}
JOBS, LARGE_JOBS = list(_DRAWS), list(SHAPES)
_DRAWS |= {shape: partial(_large, shape) for shape in SHAPES}


def _draw(job, seed, zoo, folder):
    chance = random.Random(f"{job} {seed}")
    trial = _DRAWS[job](chance, zoo, folder)
    # The room for one large row would hide a mistake in the rest of the plan.
    trial.arguments += chance.choice([[], ["--max-row-bytes", "1MiB"]])
    return chance, trial


def _own_cache(output):
    """So that no run takes another's vectors."""
    return os.environ | {"XDG_CACHE_HOME": f"{output}.cache"}


def try_budgets(job, seed, zoo, folder, runner=run):
    """Runs a job at its smallest budget and at two more; gives each run's peak as a share of its budget."""
    chance, trial = _draw(job, seed, zoo, folder)
    threads = chance.choices([1, 2, 3, 8], k=3)
    smallest = smallest_budget(*trial.at(folder / "refused"), "--threads", threads[0], verb=trial.verb)
    assert not Path(f"{folder}/refused{trial.suffix}").exists()
    budgets = [int(smallest.removesuffix("MiB")) + more for more in (0, chance.randint(1, 40), 1000)]
    shares = []
    for budget, count in zip(budgets, threads, strict=True):
        output, flags = folder / str(budget), ["--budget", f"{budget}MiB", "--threads", count]
        done = runner(trial.verb, *trial.at(output), *flags, env=_own_cache(output))
        assert done.status == 0, (trial, flags, done.stderr)
        assert done.peak_bytes <= budget * MIB, (trial, flags, done.peak_bytes / MIB)
        assert done.receipt["measured_peak_bytes"] <= budget * MIB, (trial, flags, done.receipt)
        if trial.is_tight and budget == budgets[0]:
            assert done.receipt["plan"]["weights"] == "streamed", (trial, flags, done.receipt)
        assert_same(*map(trial.read_at_any_budget, (output, folder / str(budgets[0]))), f"{trial} {flags}")
        shares.append(done.peak_bytes / MIB / budget)
    return shares


def _served(server, name, rows):
    """As a client should: it waits after a 429, and sends less after a 413."""
    answer = wait_for(
        lambda: (one := server.ask(f"/models/{name}/predict", {"inputs": rows})).status != 429 and one
    )
    if answer.status == 413 and (half := len(rows) // 2):
        return _served(server, name, rows[:half]) + _served(server, name, rows[half:])
    assert answer.status == 200, (name, answer.text)
    return answer.json["results"]


def try_serving(seed, zoo, folder, judge=None):
    """Serves one or two models at the smallest budget and at two more; gives each peak's share of its own."""
    chance, requests = random.Random(f"serve {seed}"), []
    # The room for large requests would hide a mistake in the rest of the plan.
    lines = chance.choice([[], ["max_body_bytes = '512KiB'", "max_row_bytes = '96KiB'", "max_inputs = 300"]])
    for name in "ab"[: chance.choice([1, 1, 2])]:
        model, rows, options = _text_job(chance, zoo)
        source, output = write_jsonl(folder / f"{name}.jsonl", rows), folder / f"{name}.out.jsonl"
        done = run("predict", model, source, "-o", output, "--output-column", "result", *_as_flags(options))
        assert done.status == 0, (options, done.stderr)
        results, table = [row["result"] for row in read_jsonl(output)], {"model": str(model), **options}
        lines += [f"[models.{name}]", *(f"{key} = {json.dumps(value)}" for key, value in table.items())]
        while rows:
            count = chance.choice([1, 1, 2, 8, 40, 300])
            requests.append((name, rows[:count], results[:count]))
            del rows[:count], results[:count]
    (config := folder / "serve.toml").write_text("\n".join(lines))
    threads, figures = chance.choices([1, 2, 3, 8], k=3), folder / "figures.json"
    smallest = smallest_budget("--config", config, "--port", 0, "--threads", threads[0], verb="serve")
    command = [
        *[sys.executable, judge, "--json", figures, "--"] * bool(judge),
        *MEMFIT,
        "serve",
        "--port",
        "0",
    ]
    shares = []
    for more, count in zip((0, chance.randint(1, 120), 1000), threads, strict=True):
        budget = int(smallest.removesuffix("MiB")) + more
        flags = ["--config", config, "--budget", f"{budget}MiB", "--threads", count]
        chance.shuffle(requests)
        with (
            Server(*flags, command=command, watch=not judge) as server,
            ThreadPoolExecutor(chance.choice([1, 4, 16])) as clients,
        ):
            answers = [clients.submit(_served, server, name, rows) for name, rows, _ in requests]
        peak_bytes = json.loads(figures.read_text())["peak_bytes"] if judge else server.peak_bytes
        assert peak_bytes <= budget * MIB, (lines, flags, peak_bytes / MIB)
        assert not re.search("has grown|died|hangs", server.log), (lines, flags, server.log)
        for answer, (name, _, results) in zip(answers, requests, strict=True):
            assert_same(answer.result(), results, f"{lines} {flags} {name}")
        shares.append(peak_bytes / MIB / budget)
    return shares


def _is_writing(pid):
    try:
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        links = (link for one in (pid, *children) for link in Path(f"/proc/{one}/fd").iterdir())
        return any(link.readlink().match(".*.memfit/*") for link in links)
    except OSError:  # a file was closed meanwhile
        return False


def try_stops(job, seed, zoo, folder, stops=3):
    """Stops a job at random moments, or by a file that cannot grow, and then lets it finish.

    Gives the ways in which it was stopped. A run that ended before its stop came is not among them.
    """
    chance, trial = _draw(job, seed, zoo, folder)
    whole = run(trial.verb, *trial.at(folder / "whole"), env=_own_cache(folder / "whole"))
    assert whole.status == 0, (trial, whole.stderr)
    # Under another plan, fine-tuning agrees with the unbroken run only to rounding.
    read, tight = trial.read_at_any_budget if trial.is_tight else trial.read, []
    if trial.is_tight:
        tight = ["--budget", smallest_budget(*trial.at(folder / "refused"), verb=trial.verb)]
    wanted, output = read(folder / "whole"), folder / "out"
    seconds = whole.receipt["seconds"] - whole.receipt["stages"]["plan"]
    command, stopped = [*MEMFIT, trial.verb, *map(str, trial.at(output)), *tight, "--quiet"], []
    for _ in range(stops):
        way = chance.choice(["SIGKILL", "SIGKILL", "SIGKILL", "SIGTERM", "full disk"])
        limit = int(2 ** chance.uniform(6, 18)) if way == "full disk" else resource.RLIM_INFINITY
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=_own_cache(output)) as child:
            resource.prlimit(child.pid, resource.RLIMIT_FSIZE, (limit, limit))
            if way != "full disk":
                while child.poll() is None and not _is_writing(child.pid):
                    time.sleep(0.002)
                time.sleep(chance.uniform(0, 0.8 * seconds))
                child.send_signal(getattr(signal, way))
            said = child.communicate()[1]
        assert child.returncode in (0, 1, -signal.SIGKILL, -signal.SIGTERM), (trial, way, said)
        assert "Traceback" not in said, (trial, way, said)
        stopped += [way] * bool(child.returncode)
        if Path(f"{output}{trial.suffix}").exists():
            assert_same(read(output), wanted, f"{trial} after {stopped}")
            break
    last = run(trial.verb, *trial.at(output), *chance.choice([tight, []]), env=_own_cache(output))
    assert last.status == 0, (trial, stopped, last.stderr)
    assert_same(read(output), wanted, f"{trial} after {stopped}")
    assert last.receipt["rows"] == whole.receipt["rows"], (trial, stopped)
    return stopped
