"""The models and engines that `speed.py` compares, the settings each peer tries, and their processes."""

import json
import signal
import subprocess
import sys
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import MINILM, PEER
from peers import MAX_TOKENS


class Model(NamedTuple):
    name: str
    ample_budget: str
    small_budget: str
    shares: dict[str, int]  # the texts in a turn of each workload: one or two seconds' worth in float32


MODELS = {
    "minilm": Model(MINILM, "512MiB", "96MiB", {"paragraphs": 48, "queries": 384, "latency": 100}),
    "bert": Model(
        "google-bert/bert-base-uncased", "2GiB", "112MiB", {"paragraphs": 12, "queries": 96, "latency": 40}
    ),
}
DTYPES = ["float32", "int16", "int8"]
ENGINES = {
    "memfit": ("memfit", DTYPES),
    "before": ("memfit before", ["float32", "int8"]),
    "onnxruntime": ("ONNX Runtime", ["float32", "int8"]),
    "ctranslate2": ("CTranslate2", ["float32", "int8"]),
    "fastembed": ("fastembed", ["float32"]),
    "sentence-transformers": ("sentence-transformers", ["float32"]),
}
_MINILM_ONLY = ("fastembed", "sentence-transformers")


class Engine(NamedTuple):
    kind: str
    dtype: str

    @property
    def is_peer(self) -> bool:
        return self.kind not in ("memfit", "before")

    def __str__(self) -> str:
        return f"{ENGINES[self.kind][0]}, {self.dtype}"


class Setting(NamedTuple):
    engine: Engine
    command: tuple[str, ...]
    batch_tokens: int | None  # None for one query at a time; memfit makes its own batches

    def __str__(self) -> str:
        graph = ["fused graph"] if self.command[-1].endswith("-fused.onnx") else []
        return ", ".join(graph + ([f"{self.batch_tokens:,} tokens"] if self.batch_tokens else []))


def chosen(model: Model, options: Namespace) -> list[Engine]:
    return [
        Engine(kind, dtype)
        for kind, (_, dtypes) in ENGINES.items()
        for dtype in dtypes
        if kind in options.engines and dtype in options.dtypes
        if (options.before or kind != "before") and (model.name == MINILM or kind not in _MINILM_ONLY)
    ]


def launcher(engine: Engine, options: Namespace) -> list[str]:
    """What goes before an engine's command."""
    return ["env", f"PYTHONPATH={options.before}"] if engine.kind == "before" else []


def memfit_options(engine: Engine, budget: str) -> dict[str, object]:
    embedding = {"task": "embed", "pooling": "mean", "max_length": MAX_TOKENS}
    return embedding | {"dtype": engine.dtype, "budget": budget}


def _converted(model: Model, options: Namespace) -> Path:
    folder = options.models / model.name.replace("/", "--")
    if not folder.is_dir():
        script = Path(__file__).with_name("peer_models.py")
        subprocess.run([sys.executable, script, model.name, folder], stdout=sys.stderr, check=True)
    return folder


def settings(engine: Engine, model: Model, workload: str, options: Namespace) -> list[Setting]:
    """Which of these is fastest depends on the workload and on the CPU, so each is tried."""
    sizes = [128, 384]
    if not engine.is_peer:
        sources, sizes = [json.dumps({"model": model.name} | memfit_options(engine, model.ample_budget))], [0]
    elif engine.kind == "sentence-transformers":
        sources, sizes = [model.name], [384, 1024]  # each call spends long in Python
    else:
        endings = [".ct2"] if engine.kind == "ctranslate2" else [".onnx", "-fused.onnx"]
        sources = [_converted(model, options) / f"{engine.dtype}{ending}" for ending in endings]
    return [
        Setting(engine, tuple(map(str, [*launcher(engine, options), *PEER, engine.kind, source])), size)
        for source in sources
        for size in ([None] if workload == "latency" else sizes)
    ]


class Workers(ExitStack):
    """Engines that stay loaded. Each is stopped between its turns, so that none of its threads can spin."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._output = folder / "vectors.npy"
        self._running: dict[tuple[str, ...], subprocess.Popen[str]] = {}

    def turn(self, setting: Setting, texts: list[str]) -> tuple[list[float], np.ndarray]:
        """The seconds that each call took, and the normalized vectors."""
        if setting.command not in self._running:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self._running[setting.command] = self.enter_context(subprocess.Popen(setting.command, **pipes))
            self.callback(self._running[setting.command].kill)
        process = self._running[setting.command]
        process.send_signal(signal.SIGCONT)
        print(json.dumps([texts, setting.batch_tokens, str(self._output)]), file=process.stdin, flush=True)
        if not (answer := process.stdout.readline()):
            raise SystemExit(f"{setting.engine} failed: --engines and --dtypes can leave it out")
        process.send_signal(signal.SIGSTOP)
        vectors = np.load(self._output).astype(np.float64)
        return json.loads(answer), vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
