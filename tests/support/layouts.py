"""Runs a model in a chosen layout. A tiny one would otherwise be resident at any budget."""

from unittest.mock import patch

import memfit
from memfit.runtime.runner import Layout

RESIDENT, STREAMED = Layout(True, 2, 4096), Layout(False, 3, 1536)


def results(model, rows, layout, **flags):
    only = patch("memfit.runtime.encoder.backend.EncoderBackend.layouts", lambda self, threads: [layout])
    with only, memfit.load(model, budget="2GiB", **flags) as predictor:
        return list(predictor.predict(rows))
