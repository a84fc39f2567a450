"""What the training loop asks of a method."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Protocol

from memfit.train.corpus import Corpus, Sentence

Tagged = Callable[[Sentence, Sequence[int]], None]  # takes a sentence, and the tags that were found for it


class Learner(Protocol):
    """A step depends only on the state, the batch and the step's number, so a resumed run repeats itself."""

    def gradient(self, batch: Sequence[int], step: int) -> tuple[float, int]:
        """Work out the gradient for this rank's sentences of a batch, and sum it over the ranks.

        Gives the whole batch's summed loss, and its words.
        """

    def update(self, step: int, rate: float, sentences: int, words: int) -> None:
        """Apply it. The counts are those of the whole logical batch."""

    def tag(self, corpus: Corpus, numbers: Iterable[int], tagged: Tagged) -> None: ...

    def save(self, path: Path, whole_state: bool) -> None:
        """The model's weights; or all that the next step depends on."""

    def restore(self, path: Path, whole_state: bool) -> None: ...

    def follow_leader(self, whole_state: bool) -> None:
        """Take from the first rank what `save` would write."""

    def close(self) -> None: ...
