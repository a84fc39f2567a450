"""Writes docs/flags.md from the commands' own parsers. `make docs` runs it."""

import re
from argparse import SUPPRESS, Action
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from memfit.cli import COMMANDS, command_parser

PAGE = Path(__file__).parents[1] / "docs" / "flags.md"
_INTRODUCTION = """\
<!-- `make docs` writes this page from the help strings in the source. Edit those instead. -->
# Flags

This page lists what `memfit COMMAND --help` prints. A flag with no default is off or unset until you give it.
A description that starts with task names, such as "qa:", applies only to those tasks. In Python, the flags
are keyword arguments: `--max-length 128` is `max_length=128`.
"""
_CODE = re.compile(r"`[^`]*`|(?<!\w)'[^']*'|--[a-z-]+|\[models\.NAME\]|[*\\]|~/[\w./]+")


def _row(action: Action) -> tuple[str, str]:
    value = action.metavar or (action.choices and "\\|".join(action.choices))
    name = " ".join(filter(None, [", ".join(action.option_strings), str(value or "")]))
    text = _CODE.sub(lambda code: f"`{code[0].strip('`')}`", str(action.help).replace("%%", "%"))
    return f"`{name}`", text.replace("|", "\\|") + " (required)" * (action.required and name[0] == "-")


def _takers(commands: list[str]) -> str:
    others = [name for name in COMMANDS if name not in commands]
    if len(others) > 2:
        return ", ".join(commands)
    return f"every command but {' and '.join(others)}" if others else "every command"


def _table(rows: list[tuple[str, str]]) -> Iterator[str]:
    rows = sorted(rows, key=lambda row: row[0].startswith("`-"))  # arguments come first
    yield from ("| Flag | Meaning |", "|---|---|", *(f"| {name} | {text} |" for name, text in rows), "")


def page() -> str:
    commands_by_row = defaultdict(list)
    for name in COMMANDS:
        for action in command_parser(name)._actions:
            if action.dest != "help" and action.help != SUPPRESS:
                commands_by_row[_row(action)].append(name)
    groups = defaultdict(list)
    for row, commands in commands_by_row.items():
        groups[tuple(commands)].append(row)
    lines = [_INTRODUCTION, "## Shared flags", ""]
    for shared in sorted((commands for commands in groups if len(commands) > 1), key=len, reverse=True):
        lines += [f"### For {_takers(list(shared))}", "", *_table(groups[shared])]
    for name, command in COMMANDS.items():
        lines += [f"## {name}", "", f"`memfit {name} {command.usage}`", "", *_table(groups[name,])]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
