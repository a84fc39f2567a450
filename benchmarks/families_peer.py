"""families_peer.py MODEL TEXTS.jsonl OUT.npy MAX_LENGTH BATCH_SIZE: prints the seconds that embedding took.

It is sentence-transformers in float32, in a process of its own.
"""

import json
import sys
import time

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

if __name__ == "__main__":
    name, source, output, max_length, batch_size = sys.argv[1:]
    with open(source) as file:
        texts = [json.loads(line)["text"] for line in file]
    model = SentenceTransformer(name, device="cpu", model_kwargs={"dtype": torch.float32})
    model.max_seq_length = int(max_length)
    model.encode(["warm up"])
    started = time.perf_counter()
    vectors = model.encode(texts, batch_size=int(batch_size))
    print(time.perf_counter() - started)
    np.save(output, vectors)
