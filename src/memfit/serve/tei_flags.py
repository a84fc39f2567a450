"""The command line and the variables of text-embeddings-inference 1.9, as options of `serve`."""

import ipaddress
import os
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Final

from memfit.errors import InputError


def _boolean(text: str) -> bool:
    return ("false", "true").index(text) == 1


@dataclass(frozen=True)
class _Flag:
    help: str
    key: str = ""  # the option of ours that it is another name for
    read: Callable[[str], object] = str
    metavar: str = "NAME"


# Those that memfit does not have itself. Each is also a variable, in capitals.
_FLAGS: Final = {
    "model_id": _Flag(
        "the model to serve, with text-embeddings-inference's environment variables and defaults "
        "(0.0.0.0:3000)"
    ),
    "served_model_name": _Flag("the model's name in requests"),
    "hostname": _Flag("same as --host", "host", metavar="ADDRESS"),
    "default_prompt": _Flag("same as --prompt", "prompt", metavar="TEXT"),
    "default_prompt_name": _Flag("same as --prompt-name", "prompt_name"),
    "auto_truncate": _Flag(
        "false refuses texts that are too long, unless the request asks for truncation (default: true)",
        "auto_truncate",
        _boolean,
    ),
    "max_batch_tokens": _Flag(
        "truncate each text to this many tokens (default: 16384)", read=int, metavar="N"
    ),
    "max_client_batch_size": _Flag("the most inputs per request (default: 2048)", "max_inputs", int, "N"),
    "max_concurrent_requests": _Flag(
        "answer 429 beyond this many concurrent requests", "max_requests", int, "N"
    ),
    "payload_limit": _Flag(
        "the size limit for a request's body (default: 2097152)", "max_body_bytes", int, "BYTES"
    ),
    "hf_token": _Flag("same as the variable HF_TOKEN", metavar="TOKEN"),
    "huggingface_hub_cache": _Flag("same as the variable HF_HUB_CACHE", metavar="FOLDER"),
    "hf_api_token": _Flag(SUPPRESS),
    "dense_path": _Flag(SUPPRESS),
}
# Ours have these names already. Its API_KEY is read in any case.
_SAME_NAMES: Final[dict[str, Callable[[str], object]]] = {
    "revision": str,
    "dtype": str,
    "pooling": str,
    "port": int,
    "cors_allow_origin": str,
}
# They change no answer, so they are taken, and the log says why they do nothing.
_UNHEEDED: Final = {
    "tokenization_workers": "each worker tokenizes for itself",
    "max_batch_requests": "the budget decides the size of batches",
    "uds_path": "the server has no named socket",
    "json_output": "the log is plain text",
    "disable_spans": "the server keeps no traces",
    "otlp_endpoint": "the server sends no traces",
    "otlp_service_name": "the server sends no traces",
    "prometheus_port": "/metrics is on the server's own port",
}
_SWITCHES: Final = ("json_output", "disable_spans")
_PORT, _EVERY_ADDRESS, _BATCH_TOKENS = 3000, "0.0.0.0", 16384


@dataclass
class TeiCommand:
    """What a command line asks for in text-embeddings-inference's words."""

    flags: dict[str, Any]  # ours
    model_id: str | None = None
    name: str | None = None
    table: dict[str, Any] = field(default_factory=dict)  # that model's
    defaults: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)  # for the processes that ask the hub
    notes: list[str] = field(default_factory=list)


def add_tei_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("compatibility with text-embeddings-inference")
    group.add_argument("-p", dest="port", type=int, metavar="N", help="same as --port")
    for name, flag in _FLAGS.items():
        taking: dict[str, Any] = {"type": flag.read, "metavar": flag.metavar}
        if flag.read is _boolean:
            taking = {"nargs": "?", "const": "true", "choices": ("true", "false")}
        group.add_argument(_spelled(name), help=flag.help, **taking)
    for name in _UNHEEDED:
        action = "store_true" if name in _SWITCHES else "store"
        group.add_argument(_spelled(name), action=action, help=SUPPRESS)


def read_tei_command(given: Mapping[str, Any], environment: Mapping[str, str]) -> TeiCommand:
    """`given` has only the flags that were given.

    Variables such as PORT are set for many reasons, so they count only if the model is named in its way.
    """
    flags = dict(given)
    names_none = not flags.get("models") and "config" not in flags
    if "model_id" in flags or (names_none and environment.get("MODEL_ID")):
        flags = _from_variables(environment, flags) | flags
    command = TeiCommand(flags, flags.pop("model_id", None), flags.pop("served_model_name", None))
    if "dense_path" in flags:
        raise InputError(
            "--dense-path (or DENSE_PATH) would change the vectors, and is not supported: memfit runs the "
            "Dense modules that the model's modules.json names, so give that path there, in a local copy"
        )
    _rename(flags)
    for name, reason in _UNHEEDED.items():
        if flags.pop(name, None) is not None:
            command.notes.append(f"{_spelled(name)} has no effect: {reason}")
    older_token = flags.pop("hf_api_token", None)
    hub = {
        "HF_TOKEN": flags.pop("hf_token", older_token),
        "HF_HUB_CACHE": flags.pop("huggingface_hub_cache", 0),
    }
    command.variables = {name: value for name, value in hub.items() if value}
    if command.model_id is not None:
        _stand_in(command, command.model_id)
    elif command.name is not None or "max_batch_tokens" in flags:
        raise InputError(
            "--served-model-name and --max-batch-tokens go with --model-id: for a MODEL, write NAME=MODEL, "
            "and give --max-length"
        )
    return command


def _from_variables(environment: Mapping[str, str], flags: Mapping[str, Any]) -> dict[str, Any]:
    readers = {name: flag.read for name, flag in _FLAGS.items() if flag.key not in flags}
    found: dict[str, Any] = {}
    for name, read in (readers | _SAME_NAMES | dict.fromkeys(_UNHEEDED, str)).items():
        if name not in flags and (text := environment.get(name.upper())):
            try:
                found[name] = read(text)
            except ValueError:
                wanted = "true or false" if read is _boolean else "a whole number"
                raise InputError(f"the variable {name.upper()} must be {wanted}, not {text!r}") from None
    try:
        ipaddress.ip_address(found.get("hostname", _EVERY_ADDRESS))
    except ValueError:  # every container has its own name in HOSTNAME
        del found["hostname"]
    return found


def _rename(flags: dict[str, Any]) -> None:
    if isinstance(flags.get("auto_truncate"), str):
        flags["auto_truncate"] = _boolean(flags["auto_truncate"])
    for name, flag in _FLAGS.items():
        if flag.key not in ("", name) and name in flags:
            if flag.key in flags:
                raise InputError(f"{_spelled(name)} is another name for {_spelled(flag.key)}: give one")
            flags[flag.key] = flags.pop(name)
    if flags.get("pooling") == "last-token":
        flags["pooling"] = "last"
    elif flags.get("pooling") == "splade":
        del flags["pooling"]
        if flags.setdefault("task", "sparse") != "sparse":
            raise InputError("--pooling splade is another name for --task sparse: give one")


def _stand_in(command: TeiCommand, model_id: str) -> None:
    flags = command.flags
    command.defaults = {"host": _EVERY_ADDRESS, "port": _PORT}
    command.table = {"tei_batch_tokens": flags.pop("max_batch_tokens", _BATCH_TOKENS), "preload": True}
    if command.table["tei_batch_tokens"] < 1:
        raise InputError("--max-batch-tokens takes a number of 1 or more")
    if os.path.isdir(model_id) and flags.pop("revision", None):
        command.notes.append("--revision has no effect: the model is a folder")


def _spelled(name: str) -> str:
    return f"--{name.replace('_', '-')}"
