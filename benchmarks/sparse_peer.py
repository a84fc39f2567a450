"""sparse_peer.py MODEL TEXTS.jsonl OUT.npy BATCH_SIZES: prints two times, in seconds.

They are the best for all the texts, and that of the last text alone.
It is sentence-transformers' SparseEncoder in float32, in a process of its own.
"""

import json
import sys
import timeit

import numpy as np
from sentence_transformers import SparseEncoder

if __name__ == "__main__":
    name, source, output, batch_sizes = sys.argv[1:]
    with open(source) as file:
        texts = [json.loads(line)["text"] for line in file]
    model, timings = SparseEncoder(name, device="cpu"), []
    alone = np.median(timeit.repeat(lambda: model.encode(texts[-1]), number=1, repeat=9))
    for size in batch_sizes.split(","):
        started = timeit.default_timer()
        vectors = model.encode(texts, batch_size=int(size))
        timings.append(timeit.default_timer() - started)
    print(min(timings), alone)
    np.save(output, vectors.to_dense().numpy())
