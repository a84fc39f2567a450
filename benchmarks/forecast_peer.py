"""The makers' pipeline over a long table whose series are whole and in order, 32 at a time.

Called as: forecast_peer.py MODEL INPUT.csv OUTPUT.csv HORIZON. It prints the seconds spent in the model.
"""

import sys
import time
import warnings

import numpy as np
import pandas as pd
import torch
from chronos import BaseChronosPipeline

model, source, target, horizon = *sys.argv[1:4], int(sys.argv[4])
warnings.simplefilter("ignore")
table = pd.read_csv(source, usecols=["id", "value"], dtype={"id": "category", "value": "float32"})
names = table["id"].unique()
histories = list(torch.tensor(table["value"].to_numpy()).view(len(names), -1))
del table
pipeline = BaseChronosPipeline.from_pretrained(model)
started, found = time.perf_counter(), []
for at in range(0, len(histories), 32):
    quantiles = pipeline.predict_quantiles(histories[at : at + 32], horizon, [0.1, 0.5, 0.9])[0]
    found += [one.reshape(horizon, 3).numpy() for one in quantiles]
print(time.perf_counter() - started)
output = pd.DataFrame(np.concatenate(found), columns=["q0.1", "q0.5", "q0.9"])
output.insert(0, "series", names.repeat(horizon))
output.to_csv(target, index=False)
