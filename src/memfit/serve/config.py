"""A server's settings: the flags, over the TOML file, over the defaults."""

import difflib
import math
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Final

from memfit.errors import InputError
from memfit.forecast.request import MOST_STEPS
from memfit.memory.sizes import GIB, KIB, MIB, parse_size

_NAME: Final = re.compile(r"\w[^\x00-\x1f\x7f/\\?#%=]{0,199}(/\w[\w.-]{0,199})?")
_SIZE: Final = "size"
_COLUMNS: Final = ("text_column", "question_column", "context_column", "query_column")
FORECAST_KEYS: Final = ("horizon", "context", "quantiles", "samples", "seed")

# A kind is a type, a list of one type, a size, or a range of whole or real numbers.
_SERVER_KEYS: Final[dict[str, Any]] = {
    **dict.fromkeys(("host", "api_key", "device", "revision", "receipt"), str),
    **dict.fromkeys(("preload", "quiet", "dry_run"), bool),
    **dict.fromkeys(("budget", "device_budget", "max_body_bytes", "max_row_bytes"), _SIZE),
    **dict.fromkeys(("threads", "max_workers"), (1, 1024)),
    **dict.fromkeys(("max_queue_seconds", "ready_timeout_seconds", "stall_seconds"), (0.1, 1e6)),
    **dict.fromkeys(("batch_timeout_seconds", "client_timeout_seconds"), (0.1, 1e6)),
    "port": (0, 65535),
    "batch_wait_ms": (0.0, 60000.0),
    "max_inputs": (1, 1 << 20),
    "max_horizon": (1, MOST_STEPS),
    "max_nesting": (3, 64),
    "max_connections": (8, 1 << 20),
}
_MODEL_KEYS: Final[dict[str, Any]] = {
    **dict.fromkeys(
        ("model", "task", "revision", "device", "dtype", "prompt", "prompt_name", "template", *_COLUMNS), str
    ),
    "pooling": str,
    **dict.fromkeys(("raw_scores", "allow_no_answer"), bool),
    **dict.fromkeys(("max_length", "top_k", "dimensions", "horizon", "context", "samples"), (1, 1 << 30)),
    **dict.fromkeys(("stride", "seed"), (0, 1 << 30)),
    "labels": [str],
    "quantiles": [float],
    "max_horizon": (1, MOST_STEPS),
    "max_workers": (1, 1024),
    "preload": bool,
}


@dataclass(frozen=True)
class ServedModelOptions:
    name: str
    options: Mapping[str, Any]  # `model`, and the flags of `predict` or `forecast`
    max_workers: int | None
    preload: bool


@dataclass(frozen=True)
class ServeOptions:
    models: tuple[ServedModelOptions, ...]
    host: str = "127.0.0.1"
    port: int = 8080
    api_key: str | None = None
    budget: str | int | None = None
    device_budget: str | int | None = None
    threads: int | None = None
    dry_run: bool = False
    receipt: str | None = None
    quiet: bool = False
    batch_wait_ms: float = 0
    max_body_bytes: int = 2 * MIB
    max_row_bytes: int = 256 * KIB
    max_inputs: int = 2048
    max_nesting: int = 8
    max_connections: int = 1024
    max_queue_seconds: float = 60
    client_timeout_seconds: float = 30
    ready_timeout_seconds: float = 120
    stall_seconds: float = 10
    batch_timeout_seconds: float = 300


def read_settings(flags: Mapping[str, Any]) -> ServeOptions:
    """A flag that is None, or a switch that is off, was not given."""
    given = {key: flags[key] for key in flags.keys() & _SERVER_KEYS if flags[key] is not None}
    given = {key: _checked(key, value, _SERVER_KEYS, _flag(key)) for key, value in given.items()}
    filed, tables = _read_file(Path(flags["config"])) if flags["config"] is not None else ({}, {})
    chosen = filed | {key: value for key, value in given.items() if value is not False}
    # API_KEY is text-embeddings-inference's: a deployment that moves here must not be left open.
    filed_key = filed.get("api_key", os.environ.get("API_KEY"))
    chosen["api_key"] = given.get("api_key", os.environ.get("MEMFIT_API_KEY", filed_key))
    if chosen["api_key"] is not None and not re.fullmatch(r"[!-~]+", chosen["api_key"]):
        raise InputError(
            "the API key is empty, or has spaces or characters that are not ASCII: "
            "mend --api-key, MEMFIT_API_KEY, api_key or API_KEY, or leave them all out"
        )
    for key in chosen.keys() & {"max_body_bytes", "max_row_bytes"}:
        chosen[key] = parse_size(chosen[key], key)
        if not KIB <= chosen[key] <= GIB:
            raise InputError(f"{flags['config']}: {key} must be from 1KiB to 1GiB")
    for name, table in _named(flags["models"]):
        if name in tables:
            raise InputError(f"two models are named {name!r}: give each its own name, as in NAME=MODEL")
        tables[name] = table
    if not tables:
        raise InputError("there is nothing to serve: name a MODEL, or a --config with a [models.NAME] table")
    shared = {key: chosen[key] for key in chosen.keys() & _MODEL_KEYS}
    models = tuple(_model(name, shared | table) for name, table in tables.items())
    if "device_budget" in chosen and all(model.options["device"] == "cpu" for model in models):
        raise InputError("--device-budget is for a GPU's memory, and every model is on the CPU: use --budget")
    own = {field.name for field in fields(ServeOptions)}
    return ServeOptions(models, **{key: value for key, value in chosen.items() if key in own})


def _model(name: str, table: dict[str, Any]) -> ServedModelOptions:
    options: dict[str, Any] = {**dict.fromkeys(_MODEL_KEYS), "device": "cpu", "dtype": "float32", **table}
    max_workers, preload = options.pop("max_workers"), options.pop("preload")
    return ServedModelOptions(name, options, max_workers, bool(preload))


def _named(models: object) -> Iterable[tuple[str, dict[str, Any]]]:
    if isinstance(models, Mapping):
        models = [f"{name}={model}" for name, model in models.items()]
    for entry in models if isinstance(models, list | tuple) else [] if models is None else [models]:
        if not isinstance(entry, str | os.PathLike):
            raise InputError(f"a model is a name or a folder, not {entry!r}")
        model = os.fspath(entry)
        if not isinstance(entry, str):
            name, model = Path(os.path.abspath(model)).name, os.path.abspath(model)
        elif os.path.isdir(os.path.expanduser(model)):
            name = Path(os.path.abspath(model)).name
        elif "=" in model:
            name, _, model = model.partition("=")
        else:  # a hub's name; or neither that nor a folder, which finding it will say
            name = model if _NAME.fullmatch(model) else Path(model).name
        yield _check_name(name, f"{entry}: write NAME=MODEL, where"), {"model": model}


def _check_name(name: str, where: str) -> str:
    if not _NAME.fullmatch(name) or not name.isprintable():
        raise InputError(f"{where} a name starts with a letter or a digit, and has none of \\ ? # % =")
    return name


def _read_file(path: Path) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        document = tomllib.loads(text)
    except OSError as error:
        raise InputError(f"--config {path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8; save the file as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f'{path} is not valid TOML: {error}. Sizes and names go in quotes: "1GiB"') from None
    tables = document.pop("models", {})
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise InputError(f'{path}: write each model as a table, [models.NAME], with model = "..." under it')
    filed = _table(document, _SERVER_KEYS, path, text, 0)
    for name, table in tables.items():
        heading = re.search(rf"models\s*\.\s*[\"']?{re.escape(name)}[\"']?\s*]", text)
        _check_name(name, f"{path}: in [models.{name}],")
        if inner := next((key for key, value in table.items() if isinstance(value, dict)), None):
            raise InputError(f'{path}: a name with a dot goes in quotes, as in [models."{name}.{inner}"]')
        tables[name] = table = _table(table, _MODEL_KEYS, path, text, heading.start() if heading else 0)
        if "model" not in table:
            raise InputError(f'{path}: [models.{name}] needs a line such as model = "owner/name"')
        if (beside := path.parent / table["model"]).is_dir():
            table["model"] = str(beside)
    return filed, tables


def _table(table: dict[str, Any], keys: dict[str, Any], path: Path, text: str, start: int) -> dict[str, Any]:
    checked = {}
    for spelled, value in table.items():
        found = re.compile(rf"(?m)^[ \t\[]*[\"']?{re.escape(spelled)}[\"']?[ \t]*[=.\]]").search(text, start)
        where = f"{path}, line {text.count(chr(10), 0, found.start()) + 1}" if found else str(path)
        key = spelled.replace("-", "_")
        if key not in keys:
            raise InputError(f"{where}: {spelled!r} is not a setting here: {_advice(key, keys)}")
        if key in checked:
            raise InputError(f"{where}: {key} is set twice: keep one")
        if keys[key] is _SIZE and type(value) is int:  # as on the command line, a size names its unit
            value = f"{value}B" if key.endswith("_bytes") else str(value)
        checked[key] = _checked(key, value, keys, f"{where}: {spelled}")
    return checked


def _advice(key: str, keys: dict[str, Any]) -> str:
    if key in _SERVER_KEYS:
        return "move it above the first [models.NAME] table"
    if key in _MODEL_KEYS:
        return "it belongs in a [models.NAME] table"
    if near := difflib.get_close_matches(key, [*keys, *["models"] * (keys is _SERVER_KEYS)], 1):
        return f"did you mean {near[0]}?"
    return f"choose from {', '.join(sorted(keys))}"


def _checked(key: str, value: Any, keys: dict[str, Any], where: str) -> Any:
    kind = keys[key]
    if kind is _SIZE:
        parse_size(value, where, percent_of=GIB if key.endswith("budget") else None)
        return value if isinstance(value, str) else int(value)
    if isinstance(kind, list):
        if not isinstance(value, list) or not all(isinstance(item, kind[0]) for item in value):
            example = '["sport", "politics"]' if kind[0] is str else "[0.1, 0.5, 0.9]"
            raise InputError(f"{where} takes a list, such as {example}")
        return value
    if isinstance(kind, tuple):
        low, high = kind
        whole = isinstance(low, int)
        is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
        if not is_number or math.isnan(value) or not low <= value <= high:
            raise InputError(
                f"{where} takes a {'whole ' * whole}number from {low:,} to {high:,}, not {value!r}"
            )
        return type(low)(value)
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, kind):
        raise InputError(f"{where} takes {'true or false' if kind is bool else 'text, in quotes'}")
    return value


def _flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def as_keys(message: str) -> str:
    """A message about `predict`'s flags, for someone who set keys of a table or of a request."""
    return re.sub(r"(?<![\w-])--([a-z][a-z-]+)", lambda flag: flag[1].replace("-", "_"), message)
