"""The headline jobs from fresh installs outside the checkout, with no torch and no model downloaded yet."""

import os
import sys
from pathlib import Path

from harness import HEADLINE_JOBS, Bench, mib, row, table

_CHECKOUT = Path(__file__).resolve().parents[1]


def main(bench: Bench) -> None:
    bench.run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", bench.folder, _CHECKOUT)
    source = bench.write("rows.jsonl", [{"text": text} for text in bench.paragraphs()[:40]])
    sources = {"wheel": next(bench.folder.glob("*.whl")), "git URL": f"git+{_CHECKOUT.as_uri()}"}
    table("Installed from", "Model, downloaded by the job", "Rows", "Budget MiB", "Planned", "Measured")
    for number, (name, package) in enumerate(sources.items()):
        programs = bench.folder / f"venv{number}/bin"
        bench.run(sys.executable, "-m", "venv", programs.parent)
        bench.run(programs / "pip", "install", package)
        bench.run(programs / "python", "-c", "import torch", statuses=(1,))
        os.environ["HF_HOME"] = str(bench.folder / f"cache{number}")
        for model, task, budget in HEADLINE_JOBS:
            command = [str(programs / "memfit"), "predict"]
            run, receipt = bench.predict(model, source, "--task", task, "--budget", budget, command=command)
            sizes = receipt["budget_bytes"], receipt["planned_peak_bytes"], run.peak_bytes
            row(name, model, receipt["rows"], *map(mib, sizes))


if __name__ == "__main__":
    main(Bench(__doc__))
