"""What the server knows of a model: numbers and names, found by a process that has since ended."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Final, Self

from memfit.files.rows import BYTES_PER_VALUE, Wanted
from memfit.memory.sizes import MIB

# A batch closes once its results could take this much; one row's may take more.
REPLY_BYTES: Final = MIB // 2

_BYTES_A_TOKEN: Final = 4
_FLOAT_BYTES: Final = 16  # as JSON, with its comma
_LABEL_BYTES: Final = 48  # beside the name
_SPAN_BYTES: Final = 96  # beside the label and the text
_USUAL_BYTES_AN_ENTITY: Final = 64


@dataclass(frozen=True)
class Way:
    """One way to hold a model. Its workers are forked from one loader, and share that loader's pages."""

    weights: str
    shared_bytes: int
    loading_bytes: int  # on top of that, before there is a worker
    worker_bytes: int
    device_bytes: int  # of each worker, on the GPU
    batch_tokens: int
    speed: float  # of one worker, in cores


@dataclass(frozen=True)
class Profile:
    task: str
    device: str
    wanted: tuple[tuple[Wanted, ...], ...]
    max_length: int
    has_windows: bool  # a long text is covered, not cut
    labels: tuple[str, ...]
    longest_label_bytes: int
    top_k: int
    width: int  # of an embedding
    pooling: str
    flops_a_token: int
    ways: tuple[Way, ...]
    commit: str | None = None
    download_bytes: int | None = None  # None once the weights are here
    device_free_bytes: int | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        wanted = tuple(tuple(Wanted(**one) for one in alternative) for alternative in fields["wanted"])
        ways = tuple(Way(**way) for way in fields["ways"])
        return replace(cls(**fields), wanted=wanted, ways=ways, labels=tuple(fields["labels"]))

    def tokens(self, row_bytes: int) -> int:
        """A guess, for sharing out work. Memory does not rest on it: a worker counts the real ones."""
        guess = max(3, row_bytes // _BYTES_A_TOKEN)
        return guess if self.has_windows else min(guess, self.max_length)

    def result_bytes(self, row_bytes: int, options: Mapping[str, Any], max_row_bytes: int = 0) -> int:
        """Of a row's result as JSON: the usual size, or with `max_row_bytes` the most."""
        if self.task == "embed":
            return _FLOAT_BYTES * self.width
        if self.task == "classify":
            top_k = min(options.get("top_k", self.top_k), len(self.labels))
            return top_k * (_LABEL_BYTES + self.longest_label_bytes)
        if self.task == "rerank":
            return 2 * _FLOAT_BYTES
        spans = 1
        if self.task == "ner":
            most = min(row_bytes, max_row_bytes // BYTES_PER_VALUE)
            spans = most or 1 + row_bytes // _USUAL_BYTES_AN_ENTITY
        return spans * (_SPAN_BYTES + self.longest_label_bytes) + (row_bytes if max_row_bytes else 0)

    def largest_reply_bytes(self, max_row_bytes: int) -> int:
        everything = {"top_k": len(self.labels)}
        return max(REPLY_BYTES, self.result_bytes(max_row_bytes, everything, max_row_bytes))
