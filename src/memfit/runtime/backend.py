"""What every backend for text is: it states what each way to run costs, and then opens a runner."""

from collections.abc import Sequence
from typing import Any, Protocol

from memfit.memory.footprint import Parts
from memfit.memory.plan import Plan
from memfit.models.weights import Floats, Weights
from memfit.runtime.runner import Layout, Runner, Wave
from memfit.runtime.tiles import Tile
from memfit.tokenize.tokenizer import TokenSequence

TextWave = Wave[TokenSequence]


class Head(Protocol):
    """Reduces the model's output to what a task keeps. It runs on the backend's threads.

    If it has a true `last_token_only`, a backend may cut each sequence down to its last token.
    If it has a true `pools`, what it takes to reduce one text does not grow with the text's length.
    If it has a true `takes_pooler`, a backend that runs the model's own pooler gives that layer's output.
    """

    @property
    def first_token_only(self) -> bool:
        """If so, the tile that `reduce` gets has one row for each sequence."""

    @property
    def mean_of_layers(self) -> bool:
        """If so, `reduce` gets the mean of the embeddings and of every layer's states."""

    def load_head(self, weights: Weights) -> None: ...

    def reducing_bytes(self, tile_tokens: int) -> int:
        """The most that `reduce` takes for a moment, on one thread."""

    def reduce(self, tile: Tile, states: Floats) -> Sequence[Any]:
        """One output for each of `tile.members`. None may be a view of `states`."""


class Backend(Protocol):
    """All but `open` is arithmetic."""

    @property
    def tile_tokens(self) -> int:
        """The most tokens that a thread works on at once, under the leanest layout."""

    @property
    def device_plan(self) -> Plan[Any] | None:
        """For the GPU's own memory, if the model runs on one."""

    def layouts(self, threads: int) -> list[Layout]: ...

    def speed(self, layout: Layout) -> float:
        """In cores."""

    def held(self, layout: Layout) -> Parts:
        """Memory from loading to the end."""

    def loading_bytes(self, layout: Layout) -> int: ...

    def running(self, layout: Layout, head: Head) -> Parts:
        """Memory while waves run."""

    def describe(self, layout: Layout) -> dict[str, Any]:
        """For the receipt."""

    def flops(self, length: int) -> int:
        """Of the matrix products for one sequence."""

    def open(self, head: Head, layout: Layout) -> Runner[TokenSequence]: ...
