"""What the server knows of a model: numbers and names, found by a process that has since ended."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Final

import orjson

from memfit.errors import InputError
from memfit.forecast.request import MOST_LEVELS, Traits
from memfit.job.options import USUAL_LENGTH
from memfit.memory.sizes import MIB
from memfit.predict.traits import HubDialect, ResultTraits
from memfit.tables.rows import BYTES_PER_VALUE, InputColumn

# A batch closes once its results could take this much; one row's may take more.
REPLY_BYTES: Final = MIB // 2
RECORD_BYTES: Final = 48  # a score and a label as JSON, beside the label's own bytes

_BYTES_A_TOKEN: Final = 4
_FLOAT_BYTES: Final = 16  # as JSON, with its comma
_USUAL_BYTES_AN_ENTITY: Final = 64
_DOUBLE_BYTES: Final = 25  # at the most
_USUAL_HORIZON: Final = 96
_STATE_BYTES: Final = 12  # a number of a token's state as JSON, usually
_TOKEN_RECORD_BYTES: Final = 72
_ENTRY_BYTES, _USUAL_ENTRIES = 40, 128  # of a sparse vector
_TOKENIZING_SHARE: Final = 16  # the model takes many times as long as its tokenizer
_HYPOTHESIS_BYTES: Final = 32  # a template and a label, usually


@dataclass(frozen=True)
class PoolWay:
    """One way to hold a model. Its workers are forked from one model process, and share its pages."""

    weights: str
    shared_bytes: int
    loading_bytes: int  # on top of that, before there is a worker
    worker_bytes: int
    device_bytes: int  # of each worker, on the GPU
    batch_tokens: int
    speed: float  # of one worker, in cores
    helper_bytes: int = 0  # of a thread that lets a worker use one more core; 0 if it cannot
    covariates: int | None = None  # that a forecaster's row may bring, if the model reads any


@dataclass(frozen=True)
class Forecasting:
    traits: Traits
    max_horizon: int
    # For a request that does not say:
    horizon: int | None
    levels: tuple[float, ...]
    seed: int

    def settle(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """All three parameters, so that requests that mean the same can share a pass."""
        if not 1 <= (horizon := given.get("horizon", self.horizon)) <= self.max_horizon:
            raise InputError(
                f"horizon must be from 1 to {self.max_horizon:,}, which is the server's max_horizon"
            )
        levels = self.traits.levels(given.get("quantiles", self.levels))
        return {"horizon": horizon, "quantiles": levels, "seed": given.get("seed", self.seed)}


@dataclass(frozen=True, slots=True)
class Sizing:
    """What a request's options mean for the work and the result of each of its rows."""

    records: int  # for a forecast: its median and its quantiles
    label_bytes: int = 0
    sequences: int = 1
    horizon: int = 0
    # "tokens", "text", "states" or "entries": a result that comes in chunks, and so is only the queue's.
    gives: str = ""


@dataclass(frozen=True)
class Profile:
    task: str
    device: str
    max_length: int
    flops_a_token: int
    ways: tuple[PoolWay, ...]
    parameters: tuple[str, ...] = ()  # the options that a request may set
    required: Mapping[str, Any] = field(default_factory=dict)  # those that it must, each with an example
    wanted: tuple[tuple[InputColumn, ...], ...] = ()
    results: ResultTraits = field(default_factory=ResultTraits)
    record_bytes: int = RECORD_BYTES
    label_bytes: int = 0  # of the longest
    has_spans: bool = False  # a result quotes its row
    example_text: str = ""  # one that the task takes
    has_tokenizer: bool = False
    takes_pairs: bool = False  # a row may bring a query beside its text
    state_width: int = 0  # of each token's state, if the model can give those
    declined: tuple[str, ...] = ()  # of the options that were for every model that takes them
    hub: HubDialect = field(default_factory=HubDialect)
    forecasting: Forecasting | None = None  # then `max_length` counts points
    commit: str | None = None
    folder: str | None = None  # of a local model, with no link on the way to it
    checksums: dict[str, int | None] | None = None  # of the planned files, which every load must find again
    download_bytes: int | None = None  # None once the weights are here
    in_memory_bytes: int = 0  # of that download, if the hub's cache is on tmpfs
    device_free_bytes: int | None = None

    def sizing(self, options: Mapping[str, Any]) -> Sizing:
        if usual := self.forecasting:
            horizon = options.get("horizon") or usual.horizon or min(_USUAL_HORIZON, usual.max_horizon)
            return Sizing(1 + len(options.get("quantiles", usual.levels)), horizon=horizon)
        if "gives" in options:
            return Sizing(0, gives=options["gives"])
        labels = options.get("labels", self.results.labels)
        label_bytes = longest_bytes(labels) if "labels" in options else self.label_bytes
        records = min(
            options.get("top_k", self.results.records), self.results.most_records or len(labels) or 1
        )
        if self.task == "sparse":
            return Sizing(records, gives="entries")
        # Labels that a request can choose are not the head's own, so each takes a sequence.
        return Sizing(records, label_bytes, max(1, len(labels)) if "labels" in self.parameters else 1)

    def tokens(self, row_bytes: int, sizing: Sizing) -> int:
        """A guess, for sharing out work. Memory does not rest on it: a worker counts the real ones."""
        if self.forecasting:
            return self.forecasting.traits.work_tokens(row_bytes // 8, sizing.horizon)
        guess = max(3, (row_bytes + _HYPOTHESIS_BYTES * ("labels" in self.parameters)) // _BYTES_A_TOKEN)
        if sizing.gives in ("tokens", "text"):
            return 1 + guess // _TOKENIZING_SHARE
        return sizing.sequences * (guess if "stride" in self.parameters else min(guess, self.max_length))

    def result_bytes(self, row_bytes: int, sizing: Sizing, max_row_bytes: int = 0) -> int:
        """Of a row's result as JSON: the usual size, or with `max_row_bytes` the most."""
        records = sizing.records
        if self.forecasting:
            return records * (
                RECORD_BYTES + sizing.horizon * (_DOUBLE_BYTES if max_row_bytes else _FLOAT_BYTES)
            )
        if sizing.gives:
            return RECORD_BYTES if max_row_bytes else self._chunked_bytes(row_bytes, sizing)
        if self.results.width:
            return _FLOAT_BYTES * self.results.width
        if not self.results.records:
            records = (
                min(row_bytes, max_row_bytes // BYTES_PER_VALUE) or 1 + row_bytes // _USUAL_BYTES_AN_ENTITY
            )
        quoted_bytes = row_bytes if max_row_bytes and self.has_spans else 0
        return records * (self.record_bytes + sizing.label_bytes) + quoted_bytes

    def _chunked_bytes(self, row_bytes: int, sizing: Sizing) -> int:
        if sizing.gives == "entries":
            return min(sizing.records, _USUAL_ENTRIES) * _ENTRY_BYTES
        if sizing.gives == "states":
            return self.tokens(row_bytes, sizing) * self.state_width * _STATE_BYTES
        return row_bytes * (_TOKEN_RECORD_BYTES // _BYTES_A_TOKEN if sizing.gives == "tokens" else 1)

    @property
    def assured_chunked_bytes(self) -> int:
        """What the queue always has room for: any sparse vector, or the states of a text of usual length."""
        if self.task == "sparse":
            return self.results.width * _ENTRY_BYTES
        return min(self.max_length, USUAL_LENGTH) * self.state_width * _FLOAT_BYTES

    def largest_reply_bytes(self, max_row_bytes: int) -> int:
        """A request's own labels are held to a size that stays under `REPLY_BYTES`."""
        everything = self.sizing({"top_k": 1 << 30})
        if usual := self.forecasting:
            levels = 0 if usual.traits.lowest_level is None else MOST_LEVELS
            everything = replace(everything, records=1 + levels, horizon=usual.max_horizon)
        return max(REPLY_BYTES, self.result_bytes(max_row_bytes, everything, max_row_bytes))


def longest_bytes(labels: Iterable[str]) -> int:
    return max((len(orjson.dumps(label)) for label in labels), default=0)
