"""What tracing finds: the order in which one step takes and frees memory. Plain numbers."""

from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class Allocation:
    """One tensor's storage."""

    size_bytes: int
    part: str = "activations"  # or "gradients", or "optimizer"
    kept: bool = False  # from the first step on, as an optimizer's state is


Event = tuple[Allocation, bool]  # True where the block is taken, False where it is freed


@dataclass(slots=True)
class Weight:
    """A parameter or a buffer, and how much of it a step reads."""

    size_bytes: int
    elements: int
    dtype: str
    name: str = ""  # in the model's state; none if no checkpoint would hold it
    used_whole: bool = False
    rows: int = 0  # if it is a table of embeddings
    lookups: int = 0  # of single rows, in a step


@dataclass
class Trace:
    weights: list[Weight]
    events: list[Event] = field(default_factory=list)
    flops: int = 0  # of the matrix products

    @property
    def weights_bytes(self) -> int:
        return sum(weight.size_bytes for weight in self.weights)

    def repeated(self, steps: int) -> Iterator[Event]:
        for step in range(steps):
            yield from (event for event in self.events if step == 0 or not event[0].kept)

    def peak_parts(self) -> dict[str, int]:
        """The tensors alive at their peak, in any step after the first."""
        live = dict.fromkeys(("activations", "gradients", "optimizer"), 0)
        peak, total, highest = dict(live), 0, 0
        for block, taken in self.repeated(2):
            change = block.size_bytes if taken else -block.size_bytes
            live[block.part] += change
            total += change
            if total > highest:
                peak, highest = dict(live), total
        return peak
