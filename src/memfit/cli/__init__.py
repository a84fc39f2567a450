"""The `memfit` command. Errors become exit statuses here, and nowhere else."""

import os
import signal
import sys
from types import FrameType
from typing import Annotated, NoReturn

import typer

from memfit.cli import predict
from memfit.errors import DoesNotFit, InputError, MemfitError
from memfit.memory.allocator import settle_process

_STATUSES = ((InputError, 2), (DoesNotFit, 3))

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command(epilog=predict.EXAMPLES, no_args_is_help=True)(predict.predict)


class _Stopped(BaseException):
    """Raised on Ctrl-C and SIGTERM, so that a job unwinds and keeps what it has saved."""


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"memfit {version('memfit')}")
        raise typer.Exit


@app.callback()
def _memfit(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Say how much memory you have; memfit says what fits, then runs the transformer job inside it."""


def _stop(number: int, frame: FrameType | None) -> NoReturn:
    signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once
    raise _Stopped(signal.Signals(number).name)


def _fail(message: str, status: int) -> NoReturn:
    print(f"memfit: {message}", file=sys.stderr)
    sys.exit(status)


def main() -> None:
    settle_process()
    # A model thread needs the GIL for a moment between two products, and by default waits 5 ms for it.
    sys.setswitchinterval(0.0005)
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _stop)
    try:
        app(prog_name="memfit")
    except MemfitError as error:
        _fail(str(error), next((status for kind, status in _STATUSES if isinstance(error, kind)), 1))
    except _Stopped as stop:
        _fail(f"stopped by {stop}; from files to a file, the same command resumes the job", 1)
    except BrokenPipeError:
        # Whoever read stdout has had enough. Python would complain again as it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
