"""Fresh installs outside the checkout: the headline jobs with no model downloaded, and each extra alone."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import HEADLINE_JOBS, MINILM, Bench, mib, row, table

from support.bucket import S3, made_up_settings, serving

_CHECKOUT = Path(__file__).resolve().parents[1]
_EXAMPLES = _CHECKOUT / "examples"
_TORCH = "torch==2.13.0"  # as in the Makefile
_FORECAST = ("forecast", "amazon/chronos-bolt-tiny", _EXAMPLES / "load.csv", "--horizon", 24, "--overwrite")
_LOADER = "import memfit; print(sum(len(batch['labels']) for batch in memfit.Loader('prepared')))"
_ZONES = "import zoneinfo; zoneinfo.reset_tzpath([]); zoneinfo.ZoneInfo('Europe/Oslo')"
_SPARK = """
import sys
from memfit.spark import predict, read_conll
from pyspark.sql import SparkSession, functions

local = {"spark.driver.host": "127.0.0.1", "spark.ui.enabled": "false"}
spark = SparkSession.builder.master("local[1]").config(map=local).getOrCreate()
texts = read_conll(spark, sys.argv[2]).select(functions.array_join("tokens", " ").alias("text"))
print(sum(len(row.embedding) == 384 for row in predict(texts, sys.argv[1], budget="512MiB").collect()))
"""


def _wheel(bench: Bench) -> Path:
    if not any(bench.folder.glob("*.whl")):
        bench.run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", bench.folder, _CHECKOUT)
    return next(bench.folder.glob("*.whl"))


@contextmanager
def _installed(bench: Bench, *packages: object, env: dict[str, str] | None = None) -> Iterator[Path]:
    """The programs of a new environment, into which `packages` went one after another."""
    programs = bench.folder / "venv/bin"
    bench.run(sys.executable, "-m", "venv", "--without-pip", programs.parent)
    for package in packages:
        bench.run(*_pip_install(programs), package, env=env)
    yield programs
    shutil.rmtree(programs.parent)


def _pip_install(programs: Path) -> list[object]:
    return [sys.executable, "-m", "pip", "--python", programs / "python", "install", "--no-compile"]


def _without_compiler(bench: Bench) -> dict[str, str]:
    """An environment whose only program is git."""
    folder = bench.folder / "only-git"
    folder.mkdir()
    (folder / "git").symlink_to(shutil.which("git"))
    return {name: value for name, value in os.environ.items() if name != "CC"} | {"PATH": str(folder)}


def base(bench: Bench) -> None:
    source = bench.write("rows.jsonl", [{"text": text} for text in bench.paragraphs()[:40]])
    wheel, url, bare = _wheel(bench), f"git+{_CHECKOUT.as_uri()}", _without_compiler(bench)
    ways = [
        ("wheel", wheel, os.environ, HEADLINE_JOBS),
        ("wheel, with no C compiler", wheel, bare, HEADLINE_JOBS[:1]),
        ("git URL", url, os.environ, HEADLINE_JOBS[:1]),
        ("git URL, with no C compiler", url, bare, HEADLINE_JOBS[:1]),
    ]
    table("Installed from", "Model, downloaded by the job", "Rows", "Budget MiB", "Planned", "Measured")
    for name, package, env, jobs in ways:
        with _installed(bench, package, env=dict(env)) as programs:
            bench.run(programs / "python", "-m", "compileall", "-qq", programs.parent / "lib")  # as pip does
            bench.run(programs / "python", "-c", "import torch", statuses=(1,))
            settings = f"PATH={env['PATH']}", f"HF_HOME={programs.parent / 'cache'}"
            command = ["env", *settings, str(programs / "memfit"), "predict"]
            for model, task, budget in jobs:
                flags = "--task", task, "--budget", budget
                run, receipt = bench.predict(model, source, *flags, command=command)
                assert run.status == 0, run.stderr
                sizes = receipt["budget_bytes"], receipt["planned_peak_bytes"], run.peak_bytes
                row(name, model, receipt["rows"], *map(mib, sizes))


def _rows(bench: Bench, programs: Path, *arguments: object) -> int:
    bench.run(programs / "memfit", *arguments, "--receipt", "receipt.json")
    return int(json.loads(Path("receipt.json").read_text())["rows"])


def _cloud(bench: Bench, programs: Path) -> str:
    with serving(S3()) as server:
        bucket = server.new_bucket()
        bucket["news.csv"] = (_EXAMPLES / "news.csv").read_bytes()
        job = "predict", MINILM, f"{bucket.url}/news.csv", "-o", f"{bucket.url}/vectors/"
        bench.run(programs / "memfit", *job, env=os.environ | made_up_settings(server.address))
        return f"{len(bucket.table('vectors/')['embedding'])} rows from and to a bucket in moto"


def _forecast(bench: Bench, programs: Path) -> str:
    bench.run(programs / "python", "-c", _ZONES)
    return f"{_rows(bench, programs, *_FORECAST, '-o', 'next.csv')} rows; time zones without the system's"


def _plot(bench: Bench, programs: Path) -> str:
    _rows(bench, programs, *_FORECAST, "-o", "next.csv", "--plot", "next.png")
    assert Path("next.png").read_bytes().startswith(b"\x89PNG")
    return "a forecast's plot"


def _serve(bench: Bench, programs: Path) -> str:
    command = [programs / "memfit", "serve", MINILM, "--port", "0", "--budget", "400MiB"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            addresses = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in server.stderr)
            address = next(filter(None, addresses))[0]
            with urllib.request.urlopen(f"{address}/embed", b'{"inputs": ["Hello"]}', 120) as answer:
                vector = json.load(answer)[0]
        finally:
            server.terminate()
            server.communicate()
    assert server.returncode == 0
    return f"a vector of {len(vector)} over HTTP"


def _spark(bench: Bench, programs: Path) -> str:
    environment = os.environ | {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": str(programs / "python")}
    run = bench.run(programs / "python", "-c", _SPARK, MINILM, _EXAMPLES / "dev.conll", env=environment)
    return f"{int(run.stdout)} sentences read and embedded"


def _torch(bench: Bench, programs: Path) -> str:
    flags = "--task", "classify", "--mode", "training", "--lora-rank", 8, "--length", 32, "--format", "json"
    peak = json.loads(bench.run(programs / "memfit", "estimate", MINILM, *flags).stdout)["peak_bytes"]
    data = MINILM, _EXAMPLES / "dev.conll"
    _rows(bench, programs, "prepare", *data, "-o", "prepared", "--task", "ner")
    loaded = int(bench.run(programs / "python", "-c", _LOADER).stdout)
    tuned = _rows(bench, programs, "train", *data, "-o", "tagger", "--method", "finetune", "--epochs", 1)
    return f"an estimate of {mib(peak)} MiB; {loaded} rows from a Loader; a fine-tuning step on {tuned}"


_JOBS: dict[str, Callable[[Bench, Path], str]] = {
    job.__name__[1:]: job for job in (_cloud, _forecast, _plot, _serve, _spark, _torch)
}
_REFUSED = [
    ("cloud", "-m", "memfit", "predict", MINILM, "s3://absent/news.csv", "-o", "no.jsonl"),
    ("plot", "-m", "memfit", *_FORECAST, "-o", "next.csv", "--plot", "next.png"),
    ("serve", "-m", "memfit", "serve", MINILM, "--dry-run"),
    ("spark", "-c", "from memfit.spark import predict"),
    ("torch", "-m", "memfit", "estimate", MINILM),
    ("torch", "-m", "memfit", "train", MINILM, _EXAMPLES / "dev.conll", "-o", "no", "--method", "finetune"),
    ("torch", "-c", _LOADER),
]


def extras(bench: Bench) -> None:
    declared = tomllib.loads((_CHECKOUT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(declared) == {*_JOBS, "all"}
    wheel = _wheel(bench)
    table("Extra", "Installed, MiB", "Ran")

    def report(extra: str, programs: Path, job: Callable[[Bench, Path], str]) -> None:
        size_bytes = sum(path.lstat().st_size for path in programs.parent.rglob("*"))
        row(extra, mib(size_bytes), job(bench, programs))

    with _installed(bench, wheel) as programs:
        report("none", programs, _refusals)
    for extra in bench.options.extras:
        with _installed(bench, *[_TORCH] * (extra == "torch"), f"{wheel}[{extra}]") as programs:
            report(extra, programs, _JOBS[extra])
            if extra == "torch":  # here, where pip has no build of torch to choose
                plan = bench.run(*_pip_install(programs), "--dry-run", f"{wheel}[all]").stdout
                wanted = "matplotlib", "obstore", "pyspark", "uvicorn"
                assert all(f" {name}-" in plan for name in wanted), plan
                row("all", "", "resolves")


def _refusals(bench: Bench, programs: Path) -> str:
    with serving(S3()) as server:
        environment = os.environ | made_up_settings(server.address)
        for extra, *arguments in _REFUSED:
            status = 1 if "-c" in arguments else 2
            said = bench.run(programs / "python", *arguments, statuses=(status,), env=environment).stderr
            assert f'pip install "memfit[{extra}]"' in said, said
    return f"{len(_REFUSED)} jobs that need an extra name its install command"


if __name__ == "__main__":
    parts = {part.__name__: part for part in (base, extras)}
    parser = argparse.ArgumentParser()
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--extras", nargs="+", choices=_JOBS, default=list(_JOBS), help="spark needs Java 17")
    bench = Bench(__doc__, parser)
    bench.options.data = bench.options.data.resolve()
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):  # modules are compiled as they are first imported
        os.environ.pop(name, None)
    os.chdir(bench.folder)
    for part in bench.options.parts:
        parts[part](bench)
