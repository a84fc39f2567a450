"""The options of `serve`, and of each model that it serves."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Final, Self

from memfit.errors import InputError, options_as_keys
from memfit.forecast.options import HorizonOptions
from memfit.forecast.request import MOST_COVARIATES, MOST_STEPS
from memfit.job.options import (
    NAMES,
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
from memfit.predict.options import LoadOptions, TaskOptions
from memfit.serve.tei_flags import read_tei_command


def _api_key(value: object, flag: str) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[!-~]+", value):
        raise InputError(
            "the API key is empty, or has spaces or characters that are not ASCII: "
            "correct --api-key, MEMFIT_API_KEY, api_key or API_KEY, or leave them all out"
        )
    return value


def _limit(value: object, key: str) -> int:
    if not KIB <= (size_bytes := parse_size(value, key)) <= GIB:
        raise InputError(f"{key} must be from 1KiB to 1GiB")
    return size_bytes


def _origins(value: object, flag: str) -> tuple[str, ...]:
    """As a browser writes them, since they are compared as text."""
    origins = tuple(origin.lower().removesuffix("/") for origin in NAMES.check(value, flag))
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+", origin):
            raise InputError(f"{flag} takes origins such as https://app.example.com, or *, not {origin!r}")
    return origins


_SECONDS: Final = real_number(0.1, 1e6, "from 0.1 to 1,000,000", "S")


@dataclass(frozen=True, kw_only=True)
class PoolOptions(Options):
    """server"""

    max_workers: int | None = option(
        None,
        whole_number(1, 1024),
        "the most workers per model (default: as many as the budget and the cores allow)",
    )
    preload: bool = option(False, SWITCH, "load each model at startup, instead of on its first request")
    max_horizon: int = key_only(2880, whole_number(1, MOST_STEPS))
    max_covariates: int | None = key_only(None, whole_number(0, MOST_COVARIATES))


@dataclass(frozen=True, kw_only=True)
class ServedModelOptions(PoolOptions, HorizonOptions, LoadOptions):
    """A [models.NAME] table."""

    horizon: int | None = key_only(None, whole_number(1))  # type: ignore[assignment]  # requests may bring it
    # The server sets these two. The first names the options that the model leaves out if it has no use for
    # them. With the second, the model has text-embeddings-inference's defaults.
    offered: tuple[str, ...] = key_only((), NAMES)
    tei_batch_tokens: int | None = key_only(None, whole_number(1))

    def refuse(self, kind: type[Options], task: str) -> None:
        """If any option of `kind` was given."""
        for one in fields(kind):
            if getattr(self, one.name) not in (None, one.default):
                raise InputError(f"{one.name} does not apply to the task {task}: leave it out")


@dataclass(frozen=True, kw_only=True)
class EveryModelOptions(TaskOptions):
    """task"""

    task: str | None = option(
        None,
        TEXT,
        "the task, as in predict; this flag and the other task flags apply to every model that accepts them",
    )
    dtype: str = option("float32", TEXT, LoadOptions.declarations()["dtype"].help)


@dataclass(frozen=True, kw_only=True)
class RateOptions(Options):
    """reports"""

    rate: float | None = option(
        None,
        real_number(0.001, 1e6, "from 0.001 to 1,000,000", "R"),
        "with --dry-run: measure this CPU, and report the cores and the budget needed for R requests per "
        "second",
    )
    length: int | None = option(None, whole_number(1, 1 << 20, "L"), "with --rate: the tokens per request")


@dataclass(frozen=True, kw_only=True)
class ServeOptions(RateOptions, PoolOptions, EveryModelOptions, DeviceOptions, RevisionOptions, JobOptions):
    """server"""

    models: Mapping[str, ServedModelOptions] = argument(
        "MODEL", "a Hugging Face name or a folder; NAME=MODEL sets its name in requests", "any"
    )
    config: str | None = option(
        None, PATH, "a TOML file with flags, request limits and one [models.NAME] table per model"
    )
    host: str = option(
        "127.0.0.1",
        TEXT,
        "the address to listen on (default: 127.0.0.1, which only this machine can reach)",
        "ADDRESS",
    )
    port: int = option(
        8080, whole_number(0, 65535), "the port to listen on, or 0 for any free port (default: 8080)"
    )
    api_key: str | None = option(
        None,
        ValueType(_api_key, "KEY"),
        "require this key on every route except the health checks (default: MEMFIT_API_KEY, or else API_KEY)",
    )
    cors_allow_origin: tuple[str, ...] | None = option(
        None,
        ValueType(_origins, "ORIGIN", form="joined"),
        "let web pages from this origin call the server; repeat the flag, or give * for all",
    )
    batch_wait_ms: float = option(
        0,
        real_number(0, 60000, "from 0 to 60,000", "MS"),
        "how long an idle worker waits for more requests to batch (default: 0)",
    )
    auto_truncate: bool = key_only(True, SWITCH)
    max_body_bytes: int = key_only(2 * MIB, ValueType(_limit))
    max_row_bytes: int = key_only(256 * KIB, ValueType(_limit))
    max_inputs: int = key_only(2048, whole_number(1, 1 << 20))
    max_nesting: int = key_only(8, whole_number(3, 64))
    max_connections: int = key_only(1024, whole_number(8, 1 << 20))
    max_requests: int | None = key_only(None, whole_number(1, 1 << 20))
    max_queue_seconds: float = key_only(60, _SECONDS)
    client_timeout_seconds: float = key_only(30, _SECONDS)
    ready_timeout_seconds: float = key_only(120, _SECONDS)
    stall_seconds: float = key_only(10, _SECONDS)
    batch_timeout_seconds: float = key_only(300, _SECONDS)
    # Not options, but what `parse` makes of them:
    given: Mapping[str, object] | None = field(default=None, compare=False, repr=False)
    hub_variables: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    notes: tuple[str, ...] = ()

    @property
    def replaces_tei(self) -> bool:
        return any(model.tei_batch_tokens for model in self.models.values())

    @classmethod
    def parse(cls, given: Mapping[str, object]) -> Self:
        """The flags, over the file that `config` names. A switch that is off was not given."""
        from memfit.serve.config import ConfigFile, add_named  # no other command pays for TOML

        flags = {name: value for name, value in given.items() if value is not None and value is not False}
        if given.get("allow_no_answer") is False:  # which has a flag of its own for off
            flags["allow_no_answer"] = False
        # Only the command has text-embeddings-inference's flags, and so only it reads its variables.
        tei = read_tei_command(flags, os.environ if "model_id" in given else {})
        flags, filed, tables = tei.flags, dict[str, Any](), dict[str, dict[str, Any]]()
        if tei.model_id is not None:
            add_named(tei.model_id if tei.name is None else {tei.name: tei.model_id}, tables)
            next(iter(tables.values())).update(tei.table)
        if "config" in flags:
            filed, more = ConfigFile(PATH.check(flags["config"], "--config"), SERVER_KEYS, MODEL_KEYS).read()
            if twice := tables.keys() & more:
                raise InputError(f"two models are named {twice.pop()!r}: give --served-model-name")
            tables |= more
        add_named(flags.pop("models", ()), tables)
        # API_KEY is text-embeddings-inference's: a deployment that moves here must not be left open.
        api_key = os.environ.get("MEMFIT_API_KEY", filed.get("api_key", os.environ.get("API_KEY")))
        server = super().parse(tei.defaults | filed | {"api_key": api_key} | flags)
        models = {name: server._model(name, table, len(tables) > 1) for name, table in tables.items()}
        if server.device_budget is not None and all(model.device == "cpu" for model in models.values()):
            raise InputError(
                "--device-budget is for a GPU's memory, and every model is on the CPU: use --budget"
            )
        if server.rate is not None and [model.device for model in models.values()] != ["cpu"]:
            raise InputError(
                "--rate sizes one model on the CPU: run it once per model, and add up the results"
            )
        variables = tuple(tei.variables.items())
        return replace(server, models=models, given=dict(given), hub_variables=variables, notes=(*tei.notes,))

    def check(self) -> None:
        """`device_budget` is checked against the models' devices, which may not be `device`."""
        given = self.rate is not None, self.length is not None
        if any(given) and not (all(given) and self.dry_run):
            raise InputError("to size a server for a load, give all of --dry-run, --rate and --length")

    def _model(self, name: str, table: dict[str, Any], is_one_of_several: bool) -> ServedModelOptions:
        if table.keys() & {"prompt", "prompt_name"}:  # either replaces the server's prompt
            table = {"prompt": None, "prompt_name": None} | table
        given = [one.name for one in fields(EveryModelOptions) if getattr(self, one.name) != one.default]
        offered = [key for key in given if key not in table and is_one_of_several]
        table = {key: getattr(self, key) for key in SERVER_KEYS.keys() & MODEL_KEYS} | table
        table["offered"] = offered
        table["device_budget"] = None if table["device"] == "cpu" else self.device_budget
        try:
            with options_as_keys():
                return ServedModelOptions.parse(table)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None


def _keys(kind: type[Options], *but: str) -> dict[str, ValueType]:
    return {name: declared.type for name, declared in kind.all_declarations().items() if name not in but}


SERVER_KEYS: Final = _keys(ServeOptions, "models", "config", "rate", "length")
# The models share the first three.
MODEL_KEYS: Final = _keys(
    ServedModelOptions, "budget", "threads", "device_budget", "offered", "tei_batch_tokens"
)
