"""Timer-XL: a post-norm causal transformer whose last token gives the next patch. It has no quantiles."""

from collections.abc import Sequence

import numpy as np

from memfit.forecast.models.causal import CONTEXT, Causal, Past, fill_gaps
from memfit.forecast.models.forecaster import FEWEST_ROWS, Doubles
from memfit.forecast.models.workspace import Workspace
from memfit.forecast.request import ForecastRequest, Traits
from memfit.models.settings import Settings


class Timer(Causal):
    norms_first = False

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.traits = Traits(
            "Timer-XL", max(CONTEXT, self.patch), self.patch, self.pass_steps, None, None, 0, 4
        )
        self.tensors.linear("model.embed_layer.emb", self.patch, self.width)
        self.tensors.linear("lm_heads.0", self.width, self.pass_steps)

    def rows(self, points: int, request: ForecastRequest) -> int:
        return max(FEWEST_ROWS, max(1, points // self.patch) + self.later_tokens(request))

    def scratch_floats(self, rows: int, request: ForecastRequest) -> int:
        head = rows // FEWEST_ROWS * self.pass_steps
        return self.past_floats(rows, request) + self.pass_floats(rows) + head

    def series_bytes(self, request: ForecastRequest) -> int:
        return 8 * (self.traits.context + request.horizon + 2 * self.pass_steps)

    def spare_bytes(self, request: ForecastRequest) -> int:
        return 8 * 4 * self.traits.context

    def forecast(
        self, work: Workspace, histories: Sequence[Doubles], request: ForecastRequest
    ) -> list[Doubles]:
        """As in the makers' `generate`, each pass scales only the points that are new to it."""
        patch, steps = self.patch, self.pass_steps
        fresh = [fill_gaps(one)[len(one) % patch if len(one) > patch else 0 :] for one in histories]
        past = Past(work, self, [-(-len(one) // patch) for one in fresh], self.later_tokens(request))
        found = np.empty((len(fresh), self.traits.passes(request.horizon) * steps))
        for start in range(0, request.horizon, steps):
            middles = np.array([one.mean() for one in fresh])
            spreads = np.array([one.std(ddof=1) if np.ptp(one) else 0 for one in fresh])
            with work.frame():
                patches = work.take(sum(-(-len(one) // patch) for one in fresh), patch)
                patches[:], end = 0, 0  # a series shorter than a patch is led by its own mean
                for one, middle, spread in zip(fresh, middles, spreads, strict=True):
                    end += len(one) + -len(one) % patch
                    patches.reshape(-1)[end - len(one) : end] = (one - middle) / (spread or 1)
                last = self.advance(work, past, work.linear("model.embed_layer.emb", patches))
                found[:, start : start + steps] = (
                    work.linear("lm_heads.0", last) * spreads[:, None] + middles[:, None]
                )
            fresh = list(found[:, start : start + steps])
            past.extend(steps // patch)
        return list(found[:, None, : request.horizon])
