"""The public surface is `contract.txt`. A line may be added to it; none may ever go.

`python tests/test_contract.py` prints the surface as it is now.
"""

import dataclasses
import importlib
import inspect
from pathlib import Path

import pytest
from pyspark.ml.param import Param, Params

import memfit
from memfit import cli
from memfit.forecast.options import HorizonOptions
from memfit.predict.options import LoadOptions
from memfit.predict.tasks import TASKS
from memfit.serve.http import openapi
from memfit.serve.http.catalog import Catalog
from memfit.serve.options import MODEL_KEYS, SERVER_KEYS, ServeOptions
from memfit.serve.worker import forecasts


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
            inherited = value.__mro__ if short == "Predictor" else [value]
            for member, what in (pair for base in inherited for pair in vars(base).items()):
                if not member.startswith("_"):
                    yield f"{name}.{member}"
                    yield from _parameters(f"{name}.{member}", what) if inspect.isfunction(what) else ()


def surface():
    yield from _python("memfit")
    yield from _python("memfit.spark")
    for name in cli.COMMANDS:
        actions = [action for action in cli.command_parser(name)._actions if action.dest != "help"]
        yield from (f"memfit {name} {flag}" for action in actions for flag in action.option_strings)
    for path, methods in openapi.document(Catalog({}, ServeOptions()), "0")["paths"].items():
        yield from (f"route {method.upper()} {path}" for method in methods)
    for task in TASKS.values():
        yield from (f"route parameter {task.name}.{name}" for name in ("max_length", *task.parameters))
    yield from (f"route parameter forecast.{name}" for name in forecasts.PARAMETERS)
    yield from (f"config {key}" for key in SERVER_KEYS)
    yield from (f"config models.NAME.{key}" for key in MODEL_KEYS)


def test_the_public_surface_is_the_pinned_one():
    pinned, now = set(Path(__file__).with_name("contract.txt").read_text().splitlines()), set(surface())
    now |= pinned & {line.replace("=None)", ")") for line in now}  # an argument may become optional
    assert not pinned - now, "programs that use these would break"
    assert not now - pinned, "if these are meant to be public for good, add them to contract.txt"


@pytest.mark.parametrize("name", [*cli.COMMANDS, "load"])
def test_a_function_takes_its_options_fields_with_their_defaults(name):
    kind = LoadOptions if name == "load" else cli.COMMANDS[name].options
    parameters = dict(inspect.signature(getattr(memfit, name)).parameters)
    for key in ("prompts", "max_covariates", *HorizonOptions.declarations()) if name == "load" else ():
        assert parameters.pop(key).default is None
    assert parameters.keys() == kind.declarations().keys()
    needed = {
        key: 1 if key == "horizon" else "x" for key, one in parameters.items() if one.default is one.empty
    }
    needed |= {key: "x" for key in ("models", "output") if key in parameters}
    assert kind.parse({key: one.default for key, one in parameters.items()} | needed) == kind.parse(needed)


if __name__ == "__main__":
    print(*sorted(set(surface())), sep="\n")
