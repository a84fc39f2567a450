"""Runs the command as a user would, and measures it from outside."""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from memfit.cli import command_parser

MIB = 1 << 20
MEMFIT = [sys.executable, "-m", "memfit"]
_WATCH = [sys.executable, str(Path(__file__).with_name("watch.py")), "--json"]


@dataclass
class Run:
    status: int
    stdout: str
    stderr: str
    peak_bytes: int  # the kernel's count
    receipt: dict | None


@cache
def flags_of(verb):
    return {flag for action in command_parser(verb)._actions for flag in action.option_strings}


def flags_named(message):
    """Another command's flags stand in backticks, with that command."""
    return set(re.findall(r"(?<![\w/.-])--[a-z]+(?:-[a-z]+)*(?![\w{-])", re.sub("`[^`]*`", "", message)))


def predict(*arguments, **options):
    return run("predict", *arguments, **options)


def run(verb, *arguments, **options):
    with tempfile.TemporaryDirectory() as scratch:
        peak, receipt = Path(scratch, "peak"), Path(scratch, "receipt.json")
        command = [*MEMFIT, verb, *map(str, arguments), "--receipt", str(receipt)]
        done = subprocess.run([*_WATCH, str(peak), "--", *command], capture_output=True, text=True, **options)
        assert "Traceback" not in done.stderr, done.stderr
        strays = flags_named(done.stderr) - flags_of(verb) - flags_named(" ".join(command))
        assert not strays, f"{verb} has no {strays}: {done.stderr}"
        fields = json.loads(receipt.read_text()) if receipt.exists() else None
        return Run(
            done.returncode, done.stdout, done.stderr, json.loads(peak.read_text())["peak_bytes"], fields
        )


def smallest_budget(*arguments, verb="predict"):
    """The budget that a refusal names."""
    refused = run(verb, *arguments, "--budget", "1MiB")
    assert refused.status == 3, refused.stderr
    return re.search(r"raise --budget to (\S+)", refused.stderr)[1]


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    return path


def read_jsonl(path):
    with open(path, newline="\n") as file:
        return [json.loads(line) for line in file]
