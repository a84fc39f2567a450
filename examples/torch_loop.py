"""Pre-train BERT in a plain torch loop. Run it again, and it goes on from its last checkpoint.

python examples/torch_loop.py google-bert/bert-base-cased corpus.txt build/pretraining
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForPreTraining

import memfit

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model", help="a BERT model")
parser.add_argument("text", help="a text file, with a blank line between documents")
parser.add_argument("output", type=Path)
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--learning-rate", type=float, default=5e-5)
parser.add_argument("--stop-after", type=int, help="save and stop after so many steps")
options = parser.parse_args()

data, checkpoint = options.output / "data", options.output / "checkpoint.pt"
memfit.prepare(options.model, options.text, data, task="pretrain", max_length=128)
loader = memfit.Loader(data, batch_size=8, budget="128MiB")

torch.manual_seed(0)
model = AutoModelForPreTraining.from_pretrained(options.model).train()
optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate)
parts = {"model": model, "optimizer": optimizer, "loader": loader}
if checkpoint.exists():
    saved = torch.load(checkpoint, weights_only=True)
    torch.set_rng_state(saved["dropout"])
    for name, part in parts.items():
        part.load_state_dict(saved[name])


def train():
    steps = 0
    for epoch in range(loader.epoch, options.epochs):
        loader.set_epoch(epoch)
        for batch in loader:
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            print(f"epoch {epoch}, loss {loss.item():.4f}")
            if (steps := steps + 1) == options.stop_after:
                return


train()
saved = {name: part.state_dict() for name, part in parts.items()} | {"dropout": torch.get_rng_state()}
torch.save(saved, checkpoint.with_suffix(".new"))
checkpoint.with_suffix(".new").replace(checkpoint)
print(f"waited for data {loader.receipt().wait_share:.2%} of the time")
