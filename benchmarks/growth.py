"""Ten times the rows, in each format: what happens to the peak and to the time."""

import itertools

from harness import Bench, mib, row, table, working_seconds

from support.models import make_model
from support.tables import write_table

_FORMATS = [("csv", "csv"), ("jsonl", "jsonl"), ("json", "jsonl"), ("parquet", "parquet")]
_ROWS = 1000


def main(bench: Bench) -> None:
    # One layer of MiniLM's width fills the same buffers as six, in a sixth of the time.
    model = make_model(bench.folder / "model", "bert", "embed", hidden=384, heads=12, layers=1)
    paragraphs = bench.paragraphs()[:_ROWS]
    table("In, out", "Budget", f"MiB, {_ROWS:,} rows", f"MiB, {10 * _ROWS:,} rows", "Growth", "Time")
    for (source, output), tight in itertools.product(_FORMATS, (True, False)):
        jobs = []
        for count in (_ROWS, 10 * _ROWS):
            rows = [{"id": f"{at:07}", "text": f"{at} {paragraphs[at % _ROWS]}"} for at in range(count)]
            jobs.append([model, write_table(bench.folder / f"{count}.{source}", rows), "--budget"])
        refusals = (bench.predict(*job, "1MiB", output=f"out.{output}")[1] for job in jobs)
        budget = max(refusal["smallest_budget_bytes"] for refusal in refusals) if tight else 2 << 30
        (one, first), (ten, second) = (
            bench.predict(*job, f"{budget}B", output=f"out.{output}") for job in jobs
        )
        growth, time = ten.peak_bytes / one.peak_bytes - 1, working_seconds(second) / working_seconds(first)
        peaks = mib(one.peak_bytes), mib(ten.peak_bytes)
        row(f"{source}, {output}", "smallest" if tight else "2GiB", *peaks, f"{growth:+.1%}", f"{time:.1f}x")


if __name__ == "__main__":
    main(Bench(__doc__))
