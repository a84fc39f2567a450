"""Keep your own `datasets.map`, save its result, and train from a memfit.Loader.

python examples/datasets_map.py distilbert/distilbert-base-uncased train.jsonl build/mapped
"""

import argparse
from pathlib import Path

import datasets
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import memfit

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model")
parser.add_argument("table", help="JSON lines with `text` and `label`")
parser.add_argument("output", type=Path)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--learning-rate", type=float, default=5e-5)
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
data = datasets.Dataset.from_json(options.table, cache_dir=str(options.output / "cache"))
data = data.class_encode_column("label")
data = data.map(lambda rows: tokenizer(rows["text"], truncation=True, max_length=128), batched=True)
data.save_to_disk(options.output / "data")

# The folder does not say which token pads. `label` comes as `labels`, and `text` is not read.
loader = memfit.Loader(options.output / "data", 16, pad_token_id=tokenizer.pad_token_id, budget="128MiB")

torch.manual_seed(0)
names = dict(enumerate(data.features["label"].names))
model = AutoModelForSequenceClassification.from_pretrained(options.model, id2label=names).train()
optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate)
for epoch in range(options.epochs):
    loader.set_epoch(epoch)
    total = 0.0
    for batch in loader:
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total += loss.item()
    print(f"epoch {epoch}, loss {total / len(loader):.4f}")
model.save_pretrained(options.output / "model")
