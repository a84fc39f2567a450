"""A frozen tagger that training goes on from, perhaps with more labels."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from memfit.models.tagger import TaggerShape
from memfit.models.weights import Floats, Weights
from memfit.runtime.tagger.decoder import Standard
from memfit.runtime.tagger.network import Parameters

_NEW_LABEL_HANDICAP = 1.0  # in logits


@dataclass(frozen=True)
class EarlierTagger:
    shape: TaggerShape
    files: list[Path]

    def load(self, weights: Parameters, spare: Floats) -> Standard:
        """`spare` is overwritten, and is as large as `weights`. Gives the standard that those expect.

        A new label starts a little below the mean of the old ones, so no tag changes until it is learnt.
        """
        with closing(Weights(self.files)) as saved:
            for name, old in Parameters(self.shape, spare).named.items():
                saved.require(name, old.shape)
                saved.read_into(name, old)
                width = old.shape[-1]  # in every tensor that has labels, they end its last axis
                weights[name][..., :width] = old
                if weights[name].shape != old.shape:
                    weights[name][..., width:] = old[..., -self.shape.labels :].mean(axis=-1, keepdims=True)
                    weights[name][..., width:] -= _NEW_LABEL_HANDICAP * (name == "scores.bias")
            return Standard(
                *(saved.read(f"standard.{part}", (self.shape.vector,)) for part in ("mean", "scale"))
            )
