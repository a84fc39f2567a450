"""The options of `serve`, and of each model that it serves."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Final, Self

from memfit.errors import InputError, options_as_keys
from memfit.forecast.options import HorizonOptions
from memfit.forecast.request import MOST_STEPS
from memfit.job.options import (
    PATH,
    SWITCH,
    TEXT,
    DeviceOptions,
    JobOptions,
    Options,
    RevisionOptions,
    ValueType,
    argument,
    key_only,
    option,
    real_number,
    whole_number,
)
from memfit.memory.sizes import GIB, KIB, MIB, parse_size
from memfit.predict.options import LoadOptions


def _api_key(value: object, flag: str) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[!-~]+", value):
        raise InputError(
            "the API key is empty, or has spaces or characters that are not ASCII: "
            "mend --api-key, MEMFIT_API_KEY, api_key or API_KEY, or leave them all out"
        )
    return value


def _limit(value: object, key: str) -> int:
    if not KIB <= (size_bytes := parse_size(value, key)) <= GIB:
        raise InputError(f"{key} must be from 1KiB to 1GiB")
    return size_bytes


_SECONDS: Final = real_number(0.1, 1e6, "from 0.1 to 1,000,000", "S")


@dataclass(frozen=True, kw_only=True)
class PoolOptions(Options):
    """server"""

    max_workers: int | None = option(
        None, whole_number(1, 1024), "for each model (default: what memory and cores allow)"
    )
    preload: bool = option(False, SWITCH, "start each model now, not on its first request")
    max_horizon: int = key_only(2880, whole_number(1, MOST_STEPS))


@dataclass(frozen=True, kw_only=True)
class ServedModelOptions(PoolOptions, HorizonOptions, LoadOptions):
    """A [models.NAME] table."""

    horizon: int | None = key_only(None, whole_number(1))  # type: ignore[assignment]  # requests may bring it

    def refuse(self, kind: type[Options], task: str) -> None:
        """If any option of `kind` was given."""
        for one in fields(kind):
            if getattr(self, one.name) not in (None, one.default):
                raise InputError(f"{one.name} does not apply to the task {task}: leave it out")


@dataclass(frozen=True, kw_only=True)
class ServeOptions(PoolOptions, DeviceOptions, RevisionOptions, JobOptions):
    """server"""

    models: Mapping[str, ServedModelOptions] = argument(
        "MODEL", "a Hugging Face name or a local folder; NAME= renames it", "any"
    )
    config: str | None = option(
        None, PATH, "TOML: any flag, the limits, and a [models.NAME] table for each model"
    )
    host: str = option("127.0.0.1", TEXT, "default: 127.0.0.1, which only this machine can reach", "ADDRESS")
    port: int = option(8080, whole_number(0, 65535), "default: 8080; 0 takes a free one")
    api_key: str | None = option(
        None, ValueType(_api_key, "KEY"), "guards every route but /health (default: MEMFIT_API_KEY, API_KEY)"
    )
    batch_wait_ms: float = option(
        0,
        real_number(0, 60000, "from 0 to 60,000", "MS"),
        "how long a free worker waits for more (default: 0)",
    )
    max_body_bytes: int = key_only(2 * MIB, ValueType(_limit))
    max_row_bytes: int = key_only(256 * KIB, ValueType(_limit))
    max_inputs: int = key_only(2048, whole_number(1, 1 << 20))
    max_nesting: int = key_only(8, whole_number(3, 64))
    max_connections: int = key_only(1024, whole_number(8, 1 << 20))
    max_queue_seconds: float = key_only(60, _SECONDS)
    client_timeout_seconds: float = key_only(30, _SECONDS)
    ready_timeout_seconds: float = key_only(120, _SECONDS)
    stall_seconds: float = key_only(10, _SECONDS)
    batch_timeout_seconds: float = key_only(300, _SECONDS)

    @classmethod
    def parse(cls, given: Mapping[str, object]) -> Self:
        """The flags, over the file that `config` names. A switch that is off was not given."""
        from memfit.serve.config import ConfigFile, add_named  # no other command pays for TOML

        flags = {name: value for name, value in given.items() if value is not None and value is not False}
        filed, tables = dict[str, Any](), dict[str, dict[str, Any]]()
        if "config" in flags:
            filed, tables = ConfigFile(
                PATH.check(flags["config"], "--config"), SERVER_KEYS, MODEL_KEYS
            ).read()
        add_named(flags.pop("models", ()), tables)
        # API_KEY is text-embeddings-inference's: a deployment that moves here must not be left open.
        api_key = os.environ.get("MEMFIT_API_KEY", filed.get("api_key", os.environ.get("API_KEY")))
        server = super().parse(filed | {"api_key": api_key} | flags)
        models = {name: server._model(name, table) for name, table in tables.items()}
        if server.device_budget is not None and all(model.device == "cpu" for model in models.values()):
            raise InputError(
                "--device-budget is for a GPU's memory, and every model is on the CPU: use --budget"
            )
        return replace(server, models=models)

    def check(self) -> None:
        """`device_budget` is checked against the models' devices, which may not be `device`."""

    def _model(self, name: str, table: dict[str, Any]) -> ServedModelOptions:
        table = {key: getattr(self, key) for key in SERVER_KEYS.keys() & MODEL_KEYS} | table
        table["device_budget"] = None if table["device"] == "cpu" else self.device_budget
        try:
            with options_as_keys():
                return ServedModelOptions.parse(table)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None


def _keys(kind: type[Options], *but: str) -> dict[str, ValueType]:
    return {name: declared.type for name, declared in kind.all_declarations().items() if name not in but}


SERVER_KEYS: Final = _keys(ServeOptions, "models", "config")
MODEL_KEYS: Final = _keys(ServedModelOptions, "budget", "threads", "device_budget")  # the models share these
