"""Time-series models, each written out over a few array operations. None needs torch.

The makers' pipelines take three to four times the memory. A horizon beyond one pass is unrolled as they do
it. The tests hold Sundial and Timer-XL to a plain torch version of their makers' code, on random weights.
"""
