"""What the server knows of a model: numbers and names, found by a process that has since ended."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Final, Self

import orjson

from memfit.forecast.request import MOST_LEVELS, Traits
from memfit.memory.sizes import MIB
from memfit.tables.rows import BYTES_PER_VALUE, InputColumn

# A batch closes once its results could take this much; one row's may take more.
REPLY_BYTES: Final = MIB // 2

_BYTES_A_TOKEN: Final = 4
_FLOAT_BYTES: Final = 16  # as JSON, with its comma
_LABEL_BYTES: Final = 48  # beside the name
_SPAN_BYTES: Final = 96  # beside the label and the text
_USUAL_BYTES_AN_ENTITY: Final = 64
_DOUBLE_BYTES: Final = 25  # at the most
_USUAL_HORIZON: Final = 96
_HYPOTHESIS_BYTES: Final = 32  # a template and a label, usually


@dataclass(frozen=True)
class PoolWay:
    """One way to hold a model. Its workers are forked from one loader, and share that loader's pages."""

    weights: str
    shared_bytes: int
    loading_bytes: int  # on top of that, before there is a worker
    worker_bytes: int
    device_bytes: int  # of each worker, on the GPU
    batch_tokens: int
    speed: float  # of one worker, in cores


@dataclass(frozen=True)
class Forecasting:
    traits: Traits
    max_horizon: int
    # For a request that does not say:
    horizon: int | None
    levels: tuple[float, ...]
    seed: int


@dataclass(frozen=True, slots=True)
class Sizing:
    """What a request's options mean for the work and the result of each of its rows."""

    top_k: int
    label_bytes: int
    sequences: int = 1
    horizon: int = 0
    levels: int = 0


@dataclass(frozen=True)
class Profile:
    task: str
    device: str
    wanted: tuple[tuple[InputColumn, ...], ...]
    max_length: int
    has_windows: bool  # a long text is covered, not cut
    labels: tuple[str, ...]
    longest_label_bytes: int
    top_k: int
    width: int  # of an embedding
    pooling: str
    flops_a_token: int
    ways: tuple[PoolWay, ...]
    commit: str | None = None
    checksums: dict[str, int | None] | None = None  # of the planned files, which every loader must find again
    download_bytes: int | None = None  # None once the weights are here
    device_free_bytes: int | None = None
    most_fills: int = 0
    forecasting: Forecasting | None = None  # then `max_length` counts points

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        wanted = tuple(tuple(InputColumn(**one) for one in alternative) for alternative in fields["wanted"])
        ways = tuple(PoolWay(**way) for way in fields["ways"])
        if forecasting := fields["forecasting"]:
            own = {"traits": Traits(**forecasting["traits"]), "levels": tuple(forecasting["levels"])}
            forecasting = Forecasting(**forecasting | own)
        labels = tuple(fields["labels"])
        return replace(cls(**fields), wanted=wanted, ways=ways, labels=labels, forecasting=forecasting)

    def sizing(self, options: Mapping[str, Any]) -> Sizing:
        if usual := self.forecasting:
            horizon = options.get("horizon") or usual.horizon or min(_USUAL_HORIZON, usual.max_horizon)
            return Sizing(0, 0, 1, horizon, len(options.get("quantiles", usual.levels)))
        labels, label_bytes = options.get("labels", self.labels), self.longest_label_bytes
        if "labels" in options:
            label_bytes = max((len(orjson.dumps(label)) for label in labels), default=0)
        top_k = min(options.get("top_k", self.top_k), self.most_fills or len(labels))
        return Sizing(top_k, label_bytes, max(1, len(labels)) if self.task == "zero-shot" else 1)

    def tokens(self, row_bytes: int, sizing: Sizing) -> int:
        """A guess, for sharing out work. Memory does not rest on it: a worker counts the real ones."""
        if self.forecasting:
            return self.forecasting.traits.work_tokens(row_bytes // 8, sizing.horizon)
        guess = max(3, (row_bytes + _HYPOTHESIS_BYTES * (self.task == "zero-shot")) // _BYTES_A_TOKEN)
        return sizing.sequences * (guess if self.has_windows else min(guess, self.max_length))

    def result_bytes(self, row_bytes: int, sizing: Sizing, max_row_bytes: int = 0) -> int:
        """Of a row's result as JSON: the usual size, or with `max_row_bytes` the most."""
        if self.forecasting:
            number_bytes = _DOUBLE_BYTES if max_row_bytes else _FLOAT_BYTES
            return (1 + sizing.levels) * (_LABEL_BYTES + sizing.horizon * number_bytes)
        if self.task == "embed":
            return _FLOAT_BYTES * self.width
        if self.task in ("classify", "zero-shot", "fill-mask"):
            return sizing.top_k * (_LABEL_BYTES + sizing.label_bytes)
        if self.task == "rerank":  # a score; or, from `POST /predict`, every label's
            return sizing.top_k * (_LABEL_BYTES + sizing.label_bytes)
        spans = 1
        if self.task == "ner":
            most = min(row_bytes, max_row_bytes // BYTES_PER_VALUE)
            spans = most or 1 + row_bytes // _USUAL_BYTES_AN_ENTITY
        return spans * (_SPAN_BYTES + self.longest_label_bytes) + (row_bytes if max_row_bytes else 0)

    def largest_reply_bytes(self, max_row_bytes: int) -> int:
        """A request's own labels are held to a size that stays under `REPLY_BYTES`."""
        everything = self.sizing({"top_k": self.most_fills or len(self.labels)})
        if usual := self.forecasting:
            levels = 0 if usual.traits.lowest_level is None else MOST_LEVELS
            everything = replace(everything, horizon=usual.max_horizon, levels=levels)
        return max(REPLY_BYTES, self.result_bytes(max_row_bytes, everything, max_row_bytes))
