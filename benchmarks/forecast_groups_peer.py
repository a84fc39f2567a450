"""The makers' `predict_df` on a table whose last rows have no target, and carry the future's covariates.

Called as: forecast_groups_peer.py MODEL INPUT.csv OUTPUT.csv HORIZON TARGETS JOINT.
"""

import sys

import pandas as pd
from chronos import BaseChronosPipeline

model, source, target, horizon, targets, joint = sys.argv[1:]
table, targets = pd.read_csv(source, parse_dates=["time"]), targets.split(",")
table = table if "id" in table else table.assign(id=0)
is_past = table[targets[0]].notna()
future = None if is_past.all() else table[~is_past].dropna(axis=1)
BaseChronosPipeline.from_pretrained(model).predict_df(
    table[is_past],
    future,
    "id",
    "time",
    targets,
    int(horizon),
    [0.1, 0.5, 0.9],
    cross_learning=joint == "True",
).to_csv(target, index=False)
