"""zero_shot_peer.py MODEL LABELS BATCH_SIZES TEXTS.jsonl...: transformers' pipeline, in a process of its own.

For each file it prints a line of JSON: the seconds at each batch size, and each text's score by label.
"""

import json
import sys
import time

import torch
import transformers

if __name__ == "__main__":
    name, labels, batch_sizes, *sources = sys.argv[1:]
    classify = transformers.pipeline("zero-shot-classification", name, device="cpu", dtype=torch.float32)
    classify("warm up", labels.split(","))
    for source in sources:
        with open(source) as file:
            texts, seconds = [json.loads(line)["text"] for line in file], {}
        for batch_size in batch_sizes.split(","):
            started = time.perf_counter()
            found = classify(texts, labels.split(","), batch_size=int(batch_size))
            seconds[batch_size] = time.perf_counter() - started
        scores = [dict(zip(each["labels"], each["scores"], strict=True)) for each in found]
        print(json.dumps({"seconds": seconds, "scores": scores}))
