"""What the training loop asks of a method."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

from memfit.train.corpus import Corpus

Found = Callable[[Any, Any], None]  # takes a corpus's row, and what the model makes of it, as a `Tally` does


class Learner(Protocol):
    """A step depends only on the state, the batch and the step's number, so a resumed run repeats itself."""

    def gradient(self, batch: Sequence[int], step: int) -> tuple[float, int]:
        """Work out the gradient for this rank's rows of a batch, and sum it over the ranks.

        Gives the whole batch's summed loss, and how many losses that is.
        """

    def update(self, step: int, rate: float, rows: int, losses: int) -> None:
        """Apply it. The counts are those of the whole logical batch."""

    def predict(self, corpus: Corpus[Any], numbers: Iterable[int], found: Found) -> None: ...

    def save(self, path: Path, whole_state: bool) -> None:
        """The model's weights; or all that the next step depends on."""

    def restore(self, path: Path, whole_state: bool) -> None: ...

    def follow_leader(self, whole_state: bool) -> None:
        """Take from the first rank what `save` would write."""

    def close(self) -> None: ...
