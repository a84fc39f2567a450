"""Random jobs that try to break the promises. A seed gives the job, its input, budgets and threads."""

import os
import random
import resource
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from support import forecasters, tagged, texts
from support.answers import assert_same
from support.command import MEMFIT, MIB, read_jsonl, run, smallest_budget
from support.models import FAMILIES, ROTARY_FAMILIES, TASKS
from support.tables import write_table

_FAMILIES = [*FAMILIES, *ROTARY_FAMILIES]
_SIZES = [{}, {"hidden": 192, "heads": 4, "layers": 1}]


@dataclass
class Trial:
    verb: str
    arguments: list  # all but the output
    suffix: str

    def at(self, output):
        return [*self.arguments, "-o", f"{output}{self.suffix}"]

    def read(self, output):
        path = Path(f"{output}{self.suffix}")
        if not self.suffix:
            names = ("*.arrow", "tagger.safetensors")
            return [file.read_bytes() for name in names for file in sorted(path.glob(name))]
        if self.suffix == ".npy":
            return np.nan_to_num(np.load(path)).tolist()
        return read_jsonl(path) if self.suffix == ".jsonl" else pq.read_table(path).to_pylist()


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


def _predicting(chance, zoo, folder):
    task = chance.choice(list(TASKS))
    family = chance.choice([name for name in _FAMILIES if name != "qwen3" or task == "embed"])
    if family == "nomic_bert" and task == "qa":  # transformers has no such class
        family = "bert"
    model = zoo(family, task, **chance.choice(_SIZES))
    source = _table(chance, folder, texts.rows_for(task, _texts(chance)))
    flags = chance.choice([[], [], ["--max-length", chance.randint(64, 512)]])
    flags += chance.choice([[], [], ["--dtype", "int8"]])
    suffix = chance.choice([".jsonl", ".parquet", "/", *[".npy"] * (task == "embed")])
    return Trial("predict", [model, source, *flags], suffix)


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


def _training(chance, zoo, folder):
    made = tagged.sentences(chance.randint(20, 80), chance.random(), parts=(1, chance.choice([5, 20, 90])))
    tagged.write_vectors(folder / "vectors.txt")
    model = chance.choice([folder / "vectors.txt", zoo(chance.choice(_FAMILIES))])
    flags = ["--epochs", 2, "--batch-size", chance.choice([4, 8, 32]), "--validation-split", 0.2]
    return Trial("train", [model, tagged.write_conll(folder / "in.conll", made), *flags], "")


_DRAWS = {"predict": _predicting, "forecast": _forecasting, "prepare": _preparing, "train": _training}
VERBS = list(_DRAWS)


def _draw(verb, seed, zoo, folder):
    chance = random.Random(f"{verb} {seed}")
    trial = _DRAWS[verb](chance, zoo, folder)
    # The room for one large row would hide a mistake in the rest of the plan.
    trial.arguments += chance.choice([[], ["--max-row-bytes", "1MiB"]])
    return chance, trial


def _own_cache(output):
    """So that no run takes another's vectors."""
    return os.environ | {"XDG_CACHE_HOME": f"{output}.cache"}


def try_budgets(verb, seed, zoo, folder, runner=run):
    """Runs a job at its smallest budget and at two more; gives each run's peak as a share of its budget."""
    chance, trial = _draw(verb, seed, zoo, folder)
    threads = chance.choices([1, 2, 3, 8], k=3)
    smallest = smallest_budget(*trial.at(folder / "refused"), "--threads", threads[0], verb=verb)
    assert not Path(f"{folder}/refused{trial.suffix}").exists()
    budgets = [int(smallest.removesuffix("MiB")) + more for more in (0, chance.randint(1, 40), 1000)]
    shares = []
    for budget, count in zip(budgets, threads, strict=True):
        output, flags = folder / str(budget), ["--budget", f"{budget}MiB", "--threads", count]
        done = runner(verb, *trial.at(output), *flags, env=_own_cache(output))
        assert done.status == 0, (trial, flags, done.stderr)
        assert done.peak_bytes <= budget * MIB, (trial, flags, done.peak_bytes / MIB)
        assert_same(trial.read(output), trial.read(folder / str(budgets[0])), f"{trial} {flags}")
        shares.append(done.peak_bytes / MIB / budget)
    return shares


def _is_writing(pid):
    try:
        return any(link.readlink().match(".*.memfit/*") for link in Path(f"/proc/{pid}/fd").iterdir())
    except OSError:  # a file was closed meanwhile
        return False


def try_stops(verb, seed, zoo, folder, stops=3):
    """Stops a job at random moments, or by a file that cannot grow, and then lets it finish.

    Gives the ways in which it was stopped. A run that ended before its stop came is not among them.
    """
    chance, trial = _draw(verb, seed, zoo, folder)
    whole = run(verb, *trial.at(folder / "whole"), env=_own_cache(folder / "whole"))
    assert whole.status == 0, (trial, whole.stderr)
    wanted, output = trial.read(folder / "whole"), folder / "out"
    seconds = whole.receipt["seconds"] - whole.receipt["stages"]["plan"]
    command, stopped = [*MEMFIT, verb, *map(str, trial.at(output)), "--quiet"], []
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
            assert_same(trial.read(output), wanted, f"{trial} after {stopped}")
            break
    last = run(verb, *trial.at(output), env=_own_cache(output))
    assert last.status == 0, (trial, stopped, last.stderr)
    assert_same(trial.read(output), wanted, f"{trial} after {stopped}")
    assert last.receipt["rows"] == whole.receipt["rows"], (trial, stopped)
    return stopped
