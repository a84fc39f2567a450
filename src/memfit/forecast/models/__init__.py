"""Time-series models, each written out over a few array operations. None needs torch."""
