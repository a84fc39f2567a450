"""The `memfit` command. Errors become exit statuses here, and nowhere else.

It is built on argparse because imports count against the budget: typer's take 15 MiB and 0.2 s.
"""

import os
import signal
import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from itertools import takewhile
from pkgutil import resolve_name
from types import FrameType
from typing import Any, NoReturn

import memfit
from memfit.cli.commands import COMMANDS, Command
from memfit.cli.flags import add_flags
from memfit.errors import DoesNotFit, InputError, MemfitError
from memfit.memory.page_cache import dropping_spent_pages
from memfit.memory.ulimits import require_room_for_imports, tightest_ulimit

_RESUMING = (["predict"], ["forecast"], ["prepare"], ["train"])
_AGAIN_SECONDS = 0.01
_POSITIONAL = ("model", "models", "tokenizer", "inputs")
_STATUSES = ((InputError, 2), (DoesNotFit, 3))
_STATUS_HELP = (
    "Exit status: 0 success, 2 bad usage or input, 3 the job does not fit its budget, 1 any other failure."
)


class _Stopped(BaseException):
    """Raised on Ctrl-C and SIGTERM, so that a job unwinds and keeps what it has saved."""


def _parser(name: str, usage: str, description: str | None, examples: str) -> ArgumentParser:
    return ArgumentParser(
        name,
        f"{name} {usage}",
        description,
        f"examples:{examples}\n{_STATUS_HELP}",
        formatter_class=RawDescriptionHelpFormatter,
        allow_abbrev=False,  # or a new flag could break a script that shortened an old one
    )


def command_parser(name: str) -> ArgumentParser:
    command = COMMANDS[name]
    parser = _parser(f"memfit {name}", command.usage, command.summary, command.examples)
    add_flags(parser, command.options)
    if command.more_flags:
        resolve_name(command.more_flags)(parser)
    if command.formats:
        parser.add_argument(
            "--format",
            choices=command.formats,
            default="table",
            help=f"{', '.join(command.formats)} (default: table)",
            metavar="NAME",
        )
    return parser


def _unknown_word(word: str, names: Collection[str]) -> str:
    from difflib import get_close_matches

    if not word.startswith("-"):
        return f"{word} is one argument too many"
    flag = word.partition("=")[0]
    flags = [f"--{name.replace('_', '-')}" for name in names if name not in _POSITIONAL]
    if flag.replace("_", "-") == "--batch-size" and "--batch-size" not in flags:
        return f"there is no {flag} here: --budget decides the size of batches"
    near = get_close_matches(flag.replace("_", "-"), flags, 1, 0.75)
    return f"there is no {flag} here: " + (f"did you mean {near[0]}?" if near else "--help lists the flags")


def _stray_file(arguments: list[str], inputs: list[str]) -> str | None:
    """The shell makes `--test dev*` into `--test dev1 dev2`, and dev2 would be trained on."""
    for at, word in enumerate(arguments):
        flag, joined, _ = word.partition("=")
        if flag in ("--validation", "--test"):
            after = list(takewhile(inputs.__contains__, arguments[at + (1 if joined else 2) :]))
            if 0 < len(after) < len(inputs):
                return (
                    f"{flag} takes one file, so {after[0]} would be trained on: repeat {flag} for each file "
                    "or put their pattern in quotes; to train on it, name it beside the other inputs"
                )
    return None


def _run_without_output(command: Command, parser: ArgumentParser, given: dict[str, Any]) -> None:
    if not given["dry_run"]:
        parser.error("the following arguments are required: -o/--output")
    from memfit.api.outputs import with_output

    if command.usual_output.endswith(".jsonl") and not given["quiet"]:
        print("note: with no -o, this is the plan for a .jsonl file; Parquet needs more", file=sys.stderr)
    with with_output(given, command.usual_output) as completed:
        command.run(command.options.parse(completed), "")


def _run(arguments: list[str]) -> None:
    if arguments and (command := COMMANDS.get(arguments[0])):
        parser = command_parser(arguments[0])
        given, unknown = parser.parse_known_intermixed_args(arguments[1:])
        if unknown:
            parser.error(_unknown_word(unknown[0], vars(given)))
        if stray := _stray_file(arguments, getattr(given, "inputs", [])):
            parser.error(stray)
        require_room_for_imports()
        with dropping_spent_pages() if hasattr(given, "inputs") else nullcontext():
            if getattr(given, "output", "") is None:
                _run_without_output(command, parser, vars(given))
            else:
                command.run(command.options.parse(vars(given)), getattr(given, "format", ""))
        return
    listing = "".join(f"  {name:<10}{command.summary}\n" for name, command in COMMANDS.items())
    parser = _parser(
        "memfit", "COMMAND ...", f"{memfit.__doc__}\n\ncommands:\n{listing}", COMMANDS["predict"].examples
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    if not parser.parse_known_args(arguments)[0].version:
        parser.error(f"name a command first: {', '.join(COMMANDS)} (or see --help)")
    from importlib.metadata import version

    print(f"memfit {version('memfit')}")


def _stop(number: int, frame: FrameType | None) -> NoReturn:
    signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once
    raise _Stopped(signal.Signals(number).name)


def _fail(message: str, status: int) -> NoReturn:
    print(f"memfit: {message}", file=sys.stderr)
    sys.exit(status)


@contextmanager
def _stoppable() -> Iterator[None]:
    """Afterwards nothing would catch `_Stopped`, so a signal simply ends the process."""
    numbers = [one for one in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(one) != signal.SIG_IGN]
    report = sys.unraisablehook

    def stop_again(lost: "sys.UnraisableHookArgs") -> None:
        """Python discards what is raised while it runs a finalizer, and the job would go on."""
        if not isinstance(lost.exc_value, _Stopped):
            report(lost)
            return
        number = signal.Signals[str(lost.exc_value)]
        signal.signal(signal.SIGALRM, lambda _, frame: _stop(number, frame))
        signal.setitimer(signal.ITIMER_REAL, _AGAIN_SECONDS)

    try:
        sys.unraisablehook = stop_again
        for number in numbers:
            signal.signal(number, _stop)
        yield
    finally:
        sys.unraisablehook = report
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def _blaming_ulimits() -> Iterator[None]:
    """Each library has its own error for a mapping that failed, and none of them names the limit."""
    try:
        yield
    except (DoesNotFit, BrokenPipeError):
        raise
    except Exception as error:
        # A bad model and a failed import look alike to the code that loads one.
        cause = error.__context__ if isinstance(error, InputError) else error
        is_mapping = isinstance(cause, MemoryError | ImportError) or (cause is error)
        if not (
            is_mapping and (ulimit := tightest_ulimit()) and (ulimit.is_near or type(cause) is MemoryError)
        ):
            raise
        said = str(error).strip().rpartition("\n")[2] or type(error).__name__
        advice = f"The process may have reached {ulimit}: raise or remove it, and limit memory with --budget"
        print(f"memfit: {said}\n  {advice}", file=sys.stderr, flush=True)
        os._exit(1)  # a library that loaded in part may crash as Python ends


def main() -> None:
    try:
        with _stoppable(), _blaming_ulimits():
            _run(sys.argv[1:])
    except MemfitError as error:
        _fail(str(error), next((status for kind, status in _STATUSES if isinstance(error, kind)), 1))
    except _Stopped as stop:
        resumes = "; run the same command again to resume, unless it read or wrote a stream"
        _fail(f"stopped by {stop}{resumes * (sys.argv[1:2] in _RESUMING)}", 1)
    except BrokenPipeError:
        # Whoever read stdout has had enough. Python would complain again as it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
