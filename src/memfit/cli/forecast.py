"""`memfit forecast`."""

from argparse import ArgumentParser
from typing import Any

from memfit.cli import flags
from memfit.memory.allocator import settle_process

SUMMARY = "forecast every series of a table, inside a memory budget"
USAGE = "MODEL INPUT... -o OUTPUT --horizon N [flags]"
EXAMPLES = """examples:
  memfit forecast amazon/chronos-bolt-small load.csv -o next.csv --horizon 48 --plot next.png
  memfit forecast amazon/chronos-2 sales.csv -o next.parquet --horizon 12 --id-column shop --value-column sold

MODEL is a Chronos-Bolt, Chronos-2, Sundial or Timer-XL. The same command resumes a stopped job."""


def add_flags(parser: ArgumentParser) -> None:
    flags.add_model_and_inputs(parser)
    flags.add_resources(parser)

    add = parser.add_argument_group("forecast").add_argument
    add("--horizon", metavar="N", type=int, required=True, help="how many steps to forecast")
    add("--context", metavar="N", type=int, help="how many past steps to read (default: the model's most)")
    add("--quantiles", metavar="A,B", help="default: 0.1,0.5,0.9; '': none")
    add("--samples", metavar="N", type=int, help="Sundial: the paths drawn for each series (default: 20)")
    add("--seed", metavar="N", type=int, default=0, help="Sundial: of those paths (default: 0)")

    add = parser.add_argument_group("table").add_argument
    add("--time-column", metavar="NAME", help="default: the column with dates, or with a name such as time")
    add("--time-format", metavar="FORMAT", help="as for strptime, such as %%y%%m%%d; or excel, or number")
    add("--id-column", metavar="NAME", help="of a long table: the name of each row's series")
    add(
        "--value-column", metavar="NAME", help="of a long table; of a wide one, A,B (default: all the others)"
    )
    add("--decimal", metavar="MARK", help="the values' decimal mark, . or , (default: as the numbers show)")
    flags.add_reading(parser, roles=(), shared="series")

    formats = ".jsonl, .parquet or .csv; FOLDER/ for Parquet parts; - for stdout"
    add = flags.add_writing(parser, formats, kept=None).add_argument
    add("--plot", metavar="FILE", help="draw the first six series, as .png, .svg or .pdf")
    add("--raw-csv", action="store_true", help="leave names that a spreadsheet would run as formulas")


def run(given: dict[str, Any]) -> None:
    settle_process()
    from memfit.forecast.job import run_forecast

    run_forecast(given, whole_process=True)
