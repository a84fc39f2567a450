"""Question answering from SQuAD files: prepare, train, and score by exact match and F1.

python examples/question_answering.py distilbert/distilbert-base-uncased train.json dev.json build/qa
"""

import argparse
import json
import re
import string
from collections import Counter
from pathlib import Path

import torch
from transformers import AutoModelForQuestionAnswering

import memfit

LONGEST_ANSWER = 30  # tokens
PLACES = ["example_id", "offset_mapping", "context_start", "context_end"]


def train(model, folder, epochs, learning_rate):
    loader = memfit.Loader(folder, batch_size=16, budget="128MiB")
    optimizer = torch.optim.AdamW(model.train().parameters(), learning_rate)
    for epoch in range(epochs):
        loader.set_epoch(epoch)
        for batch in loader:
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()


@torch.inference_mode()
def best_spans(model, folder):
    """For each question, the score and characters of the best span in any of its windows."""
    best = {}
    model.eval()
    # Unshuffled, the two loaders give the same rows: one what the model takes, one where those came from.
    inputs = memfit.Loader(folder, shuffle=False, budget="128MiB")
    places = memfit.Loader(folder, shuffle=False, budget="128MiB", columns=PLACES)
    for batch, place in zip(inputs, places, strict=True):
        output = model(**batch)
        for row, question in enumerate(place["example_id"].tolist()):
            context = slice(place["context_start"][row], place["context_end"][row])
            scores = output.start_logits[row, context, None] + output.end_logits[row, None, context]
            if not scores.numel():
                continue
            allowed = torch.ones_like(scores, dtype=torch.bool).triu().tril(LONGEST_ANSWER - 1)
            first, last = divmod(int(scores.masked_fill(~allowed, -torch.inf).argmax()), len(scores))
            offsets = place["offset_mapping"][row, context].tolist()
            found = float(scores[first, last]), offsets[first][0], offsets[last][1]
            best[question] = max(found, best.get(question, found))
    return best


def words(answer):
    """As SQuAD compares answers: without case, punctuation or articles."""
    bare = "".join(character for character in answer.lower() if character not in string.punctuation)
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()


def f1(found, gold):
    shared = (Counter(found) & Counter(gold)).total()
    return 2 * shared / (len(found) + len(gold)) if found or gold else 1.0


def score(best, squad_file):
    """`example_id` is a question's place in the file."""
    articles = json.loads(Path(squad_file).read_bytes())["data"]
    questions = [
        (part["context"], qa) for each in articles for part in each["paragraphs"] for qa in part["qas"]
    ]
    matches = overlap = 0
    for number, (context, question) in enumerate(questions):
        _, start, end = best.get(number, (0, 0, 0))
        found = words(context[start:end])
        golds = [words(answer["text"]) for answer in question["answers"]] or [[]]
        matches += found in golds
        overlap += max(f1(found, gold) for gold in golds)
    return {"exact_match": 100 * matches / len(questions), "f1": 100 * overlap / len(questions)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("train", help="in the format of SQuAD 1.1")
    parser.add_argument("test", help="likewise")
    parser.add_argument("output", type=Path)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--learning-rate", type=float, default=3e-5)
    parser.add_argument("--max-length", type=int, default=384)
    options = parser.parse_args()

    windows = {"task": "qa", "max_length": options.max_length, "stride": options.max_length // 3}
    memfit.prepare(options.model, options.train, options.output / "train", **windows)
    memfit.prepare(options.model, options.test, options.output / "test", **windows)
    torch.manual_seed(0)
    model = AutoModelForQuestionAnswering.from_pretrained(options.model)
    train(model, options.output / "train", options.epochs, options.learning_rate)
    model.save_pretrained(options.output / "model")
    print(json.dumps(score(best_spans(model, options.output / "test"), options.test)))
