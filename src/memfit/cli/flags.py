"""A command's flags, from the fields of its options."""

from argparse import Action, ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import MISSING, fields
from typing import Any

from memfit.errors import spelled
from memfit.job.options import Options

_COUNTS = {"one": None, "some": "+", "any": "*"}


class _Joined(Action):
    """Names with commas between them; giving the flag again adds to them."""

    def __call__(self, parser: ArgumentParser, into: Namespace, names: Any, flag: str | None = None) -> None:
        setattr(into, self.dest, f"{getattr(into, self.dest) or ''},{names}")


_ACTIONS: dict[str, Any] = {
    "value": "store",
    "switch": "store_true",
    "on or off": BooleanOptionalAction,
    "repeated": "append",
    "joined": _Joined,
}


def add_flags(parser: ArgumentParser, options: type[Options]) -> None:
    """A flag that is not given is None, which `Options.parse` takes for its default."""
    groups: dict[str, Any] = {}
    required = {field.name for field in fields(options) if field.default is MISSING}
    required.discard("output")  # a dry run needs none
    for name, declared in options.declarations().items():
        help, form = declared.help.replace("%", "%%"), declared.type.form
        if declared.count != "flag":
            parser.add_argument(name, metavar=declared.metavar, nargs=_COUNTS[declared.count], help=help)
            continue
        home = next(kind for kind in options.__mro__ if name in vars(kind).get("__annotations__", ()))
        title = (home.__doc__ or "").partition("\n")[0]
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        takes_value = form not in ("switch", "on or off")
        value = {"metavar": declared.metavar, "type": declared.type.from_text} if takes_value else {}
        names = ["-o", "--output"] if name == "output" else [spelled(name)]
        groups[title].add_argument(
            *names, action=_ACTIONS[form], default=None, required=name in required, help=help, **value
        )
