"""Each model's name and table, and the server's own keys: from a TOML file and from the arguments."""

import difflib
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final

from memfit.errors import InputError
from memfit.job.atomic import refuse_url
from memfit.job.options import SIZE, ValueType
from memfit.memory.sizes import GIB, parse_size

_NAME: Final = re.compile(r"\w[^\x00-\x1f\x7f/\\?#%=]{0,199}(/\w[\w.-]{0,199})?")
_Table = dict[str, Any]
_Keys = Mapping[str, ValueType]


def add_named(models: object, tables: dict[str, _Table]) -> None:
    """Add a table for each MODEL or NAME=MODEL."""
    if isinstance(models, Mapping):
        models = [f"{name}={model}" for name, model in models.items()]
    for entry in models if isinstance(models, list | tuple) else [models]:
        if not isinstance(entry, str | os.PathLike):
            raise InputError(f"a model is a name or a folder, not {entry!r}")
        model: str = entry if isinstance(entry, str) else os.path.abspath(entry)
        if isinstance(entry, os.PathLike) or os.path.isdir(os.path.expanduser(model)):
            name = Path(os.path.abspath(model)).name
        elif "=" in model:
            name, _, model = model.partition("=")
        else:  # a hub's name; or neither that nor a folder, which finding it will say
            name = model if _NAME.fullmatch(model) else Path(model).name
        _check_name(name, f"{entry}: write NAME=MODEL, where")
        if name in tables:
            raise InputError(f"two models are named {name!r}: give each its own name, as in NAME=MODEL")
        tables[name] = {"model": model}
    if not tables:
        raise InputError("there is nothing to serve: name a MODEL, or a --config with a [models.NAME] table")


def _check_name(name: str, where: str) -> None:
    if not _NAME.fullmatch(name) or not name.isprintable():
        raise InputError(f"{where} a name starts with a letter or a digit, and has none of \\ ? # % =")


class ConfigFile:
    def __init__(self, path: str, server_keys: _Keys, model_keys: _Keys) -> None:
        refuse_url(path, "--config")
        self._path, self._server_keys, self._model_keys = Path(path), server_keys, model_keys

    def read(self) -> tuple[_Table, dict[str, _Table]]:
        """The keys at its top, and each model's table."""
        path = self._path
        try:
            raw = path.read_bytes()
            self._text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
            document = tomllib.loads(self._text)
        except OSError as error:
            raise InputError(f"--config {path} cannot be read: {error.strerror}") from None
        except UnicodeDecodeError as error:
            line = raw.count(b"\n", 0, error.start) + 1
            raise InputError(f"{path}, line {line}: this is not UTF-8; save the file as UTF-8") from None
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InputError(
                f'{path} is not valid TOML: {error}. Sizes and names go in quotes: "1GiB"'
            ) from None
        tables = document.pop("models", {})
        if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
            raise InputError(
                f'{path}: write each model as a table, [models.NAME], with model = "..." under it'
            )
        top = self._checked(document, self._server_keys, 0)
        return top, {name: self._model(name, table) for name, table in tables.items()}

    def _model(self, name: str, table: _Table) -> _Table:
        path, heading = self._path, re.search(rf"models\s*\.\s*[\"']?{re.escape(name)}[\"']?\s*]", self._text)
        _check_name(name, f"{path}: in [models.{name}],")
        if inner := next((key for key, value in table.items() if isinstance(value, dict)), None):
            raise InputError(f'{path}: a name with a dot goes in quotes, as in [models."{name}.{inner}"]')
        table = self._checked(table, self._model_keys, heading.start() if heading else 0)
        if "model" not in table:
            raise InputError(f'{path}: [models.{name}] needs a line such as model = "owner/name"')
        beside = path.parent / table["model"]
        return table | {"model": str(beside)} if beside.is_dir() else table

    def _checked(self, table: _Table, keys: _Keys, start: int) -> _Table:
        """tomllib gives no positions, so a key's line is looked for from `start`."""
        checked, text = {}, self._text
        for written, value in table.items():
            found = re.compile(rf"(?m)^[ \t\[]*[\"']?{re.escape(written)}[\"']?[ \t]*[=.\]]").search(
                text, start
            )
            where = f"{self._path}, line {text.count(chr(10), 0, found.start()) + 1}" if found else self._path
            key = written.replace("-", "_")
            if key not in keys:
                raise InputError(f"{where}: {written!r} is not a setting here: {self._advice(key, keys)}")
            if key in checked:
                raise InputError(f"{where}: {key} is set twice: keep one")
            if isinstance(value, int) and value >= 1 << 63:  # TOML has none such, but tomllib reads them
                raise InputError(f"{where}: {written} is far too large")
            if keys[key] is SIZE:  # as on the command line, a budget names its unit
                parse_size(str(value), f"{where}: {written}", percent_of=GIB)
            checked[key] = keys[key].check(value, f"{where}: {written}")
        return checked

    def _advice(self, key: str, keys: _Keys) -> str:
        if key in self._server_keys:
            return "move it above the first [models.NAME] table"
        if key in self._model_keys:
            return "it belongs in a [models.NAME] table"
        near = difflib.get_close_matches(key, [*keys, *["models"] * (keys is self._server_keys)], 1)
        return f"did you mean {near[0]}?" if near else f"choose from {', '.join(sorted(keys))}"
