"""Fine-tune a classifier with the Hugging Face Trainer, which takes its batches from a memfit.Loader.

python examples/hf_trainer.py distilbert/distilbert-base-uncased train.jsonl build/classifier --labels 3
"""

import argparse
from pathlib import Path

from transformers import AutoModelForSequenceClassification, Trainer, TrainingArguments

import memfit


class LoaderTrainer(Trainer):
    """The loader shuffles, shares rows among ranks and pads, so the Trainer need do none of that."""

    def __init__(self, *arguments, folder, **options):
        super().__init__(*arguments, **options)
        self.loader = memfit.Loader(folder, self.args.train_batch_size, seed=self.args.seed, budget="128MiB")

    def get_train_dataloader(self):
        return self.loader

    def get_resumed_dataloader(self, loader, steps):
        loader.load_state_dict(loader.state_dict() | {"epoch": int(self.state.epoch), "step": steps})
        return loader


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model")
parser.add_argument("table", help="JSON lines or Parquet, with `text` and a whole number `label`")
parser.add_argument("output", type=Path)
parser.add_argument("--labels", type=int, required=True, help="how many there are")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--learning-rate", type=float, default=5e-5)
parser.add_argument("--save-steps", type=int, default=500)
parser.add_argument("--resume", help="a checkpoint's folder")
options = parser.parse_args()

memfit.prepare(options.model, options.table, options.output / "data", max_length=128, keep_columns=["label"])
trainer = LoaderTrainer(
    AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=options.labels),
    TrainingArguments(
        options.output,
        num_train_epochs=options.epochs,
        learning_rate=options.learning_rate,
        per_device_train_batch_size=16,
        save_steps=options.save_steps,
        report_to="none",
    ),
    folder=options.output / "data",
)
trainer.train(resume_from_checkpoint=options.resume)
trainer.save_model(options.output / "model")
receipt = trainer.loader.receipt()
print(f"{receipt.rows} rows; waited for data {receipt.wait_share:.2%} of the time")
