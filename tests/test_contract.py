"""The public surface is `contract.txt`. A line may be added to it; none may ever go.

`python tests/test_contract.py` prints the surface as it is now.
"""

import dataclasses
import importlib
import inspect
from argparse import ArgumentParser
from pathlib import Path

from pyspark.ml.param import Param, Params

from memfit import cli
from memfit.serve import options as settings
from memfit.serve.http import native, openapi


def _parameters(name, function):
    for at, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name not in ("self", "cls"):
            place = f" at {at}" * (parameter.kind == parameter.POSITIONAL_OR_KEYWORD)
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            yield f"{name}({parameter.name}{default}){place}"


def _python(module):
    for short in importlib.import_module(module).__all__:
        name, value = f"{module}.{short}", getattr(importlib.import_module(module), short)
        yield name
        if dataclasses.is_dataclass(value):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
        elif not inspect.isclass(value):
            yield from _parameters(name, value)
        elif issubclass(value, Params):
            yield from (f"{name}.{member}" for member, what in vars(value).items() if isinstance(what, Param))
        else:
            if short == "Loader":  # memfit itself makes the other classes' instances
                yield from _parameters(name, value)
            for member, what in vars(value).items():
                if not member.startswith("_"):
                    yield f"{name}.{member}"
                    yield from _parameters(f"{name}.{member}", what) if inspect.isfunction(what) else ()


def surface():
    yield from _python("memfit")
    yield from _python("memfit.spark")
    for name, command in cli._COMMANDS.items():
        parser = ArgumentParser(add_help=False)
        command.add_flags(parser)
        yield from (f"memfit {name} {flag}" for action in parser._actions for flag in action.option_strings)
    for path, methods in openapi.document(settings.Settings(()), "0")["paths"].items():
        yield from (f"route {method.upper()} {path}" for method in methods)
    for task, names in native.PARAMETERS.items():
        yield from (f"route parameter {task}.{name}" for name in names)
    yield from (f"config {key}" for key in settings._SERVER_KEYS)
    yield from (f"config models.NAME.{key}" for key in settings._MODEL_KEYS)


def test_the_public_surface_is_the_pinned_one():
    pinned, now = set(Path(__file__).with_name("contract.txt").read_text().splitlines()), set(surface())
    assert not pinned - now, "programs that use these would break"
    assert not now - pinned, "if these are meant to be public for good, add them to contract.txt"


if __name__ == "__main__":
    print(*sorted(set(surface())), sep="\n")
