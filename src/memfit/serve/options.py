"""The options of `serve`."""

from dataclasses import dataclass

from memfit.job.options import (
    DEVICE,
    PATH,
    SIZE,
    SWITCH,
    TEXT,
    JobOptions,
    Size,
    argument,
    option,
    real_number,
    whole_number,
)


@dataclass(frozen=True, kw_only=True)
class ServeFlags(JobOptions):
    """server

    None means that a flag was not given, and --config may give it.
    """

    models: object = argument("MODEL", "a Hugging Face name or a local folder; NAME= renames it", "any")
    config: str | None = option(
        None, PATH, "TOML: any flag, the limits, and a [models.NAME] table for each model"
    )
    revision: str | None = option(None, TEXT, "a hub model's branch, tag or commit")
    device: str | None = option(None, DEVICE, "cpu (the default), cuda or cuda:N")
    device_budget: Size | None = option(None, SIZE, "peak memory on the GPU (default: 80% of what is free)")
    host: str | None = option(None, TEXT, "default: 127.0.0.1, which only this machine can reach", "ADDRESS")
    port: int | None = option(None, whole_number(0, 65535), "default: 8080; 0 takes a free one")
    api_key: str | None = option(
        None, TEXT, "guards every route but /health (default: MEMFIT_API_KEY, API_KEY)", "KEY"
    )
    max_workers: int | None = option(
        None, whole_number(1, 1024), "for each model (default: what memory and cores allow)"
    )
    batch_wait_ms: float | None = option(
        None,
        real_number(0, 60000, "from 0 to 60,000", "MS"),
        "how long a free worker waits for more (default: 0)",
    )
    preload: bool = option(False, SWITCH, "start each model now, not on its first request")
