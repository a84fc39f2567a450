"""The frozen tagger's training words a second, beside Flair's SequenceTagger and on the same vectors.

Flair wants transformers 4, and so huggingface_hub 0 and datasets 4. Install them in a folder of their own,
with no torch or numpy, and put it on PYTHONPATH. No transformer is used here.
Each runs on one thread, over the same batches, in turns. The times are the thread's CPU time.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import flair
import numpy as np
import torch
from harness import Bench, row, table
from seqeval.metrics.sequence_labeling import get_entities
from train import CONLL, read_conll

from memfit.models.tagger import TaggerShape
from memfit.train.corpus import Corpus, Sentences
from memfit.train.frozen.cache import VectorCache
from memfit.train.frozen.learner import FrozenLearner
from memfit.train.options import Hyperparameters
from memfit.train.order import BatchOrder

_RECIPE = Hyperparameters("frozen", 1, 16, 0.002, 0.0, 0.5, 0, None, None)
Step = Callable[[list[int], int], None]


class Stored(flair.embeddings.TokenEmbeddings):
    """Vectors that are on the tokens already, as with Flair's embeddings_storage_mode="cpu"."""

    def __init__(self, width: int) -> None:
        self.name, self.static_embeddings, self._width = "stored", True, width
        super().__init__()

    @property
    def embedding_length(self) -> int:
        return self._width

    def _add_embeddings_internal(self, sentences: list) -> list:
        return sentences


def memfit_step(corpus: Corpus, cache: VectorCache, width: int) -> Step:
    learner = FrozenLearner(TaggerShape(width, len(corpus.labels)), _RECIPE, corpus, {corpus: cache.read}, 1)

    def step(batch: list[int], number: int) -> None:
        learner.update(number, 0.002, len(batch), learner.gradient(batch, number)[1])

    return step


def flair_step(sentences: list, labels: list[str], width: int, **options: object) -> Step:
    """A step of Flair's own trainer: SGD, with the gradient clipped at 5."""
    names = flair.data.Dictionary(add_unk=False)
    for label in labels:
        names.add_item(label)
    names.span_labels = True
    tagger = flair.models.SequenceTagger(Stored(width), names, "ner", **options).train()
    optimizer = torch.optim.SGD(tagger.parameters(), 0.1)

    def step(batch: list[int], number: int) -> None:
        optimizer.zero_grad()
        tagger.forward_loss([sentences[at] for at in batch])[0].backward()
        torch.nn.utils.clip_grad_norm_(tagger.parameters(), 5.0)
        optimizer.step()

    return step


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--width", type=int, default=768, help="of the vectors, which are random")
    bench = Bench(__doc__, parser)
    options, folder = bench.options, bench.folder
    torch.set_num_threads(1)
    corpus, sentences, chance = Sentences("", folder, {}), [], np.random.default_rng(0)
    vectors = []
    for words, tags in read_conll(options.data / CONLL / "eng.train")[::44]:
        entities = [(label, start, last + 1) for label, start, last in get_entities(tags)]
        corpus.add(words, entities)
        sentences.append(sentence := flair.data.Sentence(words))
        vectors.append(chance.standard_normal((len(words), options.width), np.float32))
        for token, vector in zip(sentence, vectors[-1], strict=True):
            token.set_embedding("stored", torch.tensor(vector))
        for label, start, end in entities:
            sentence[start:end].add_label("ner", label)
    corpus.seal()
    cache = VectorCache(folder, [None], corpus, options.width)
    cache.folder.mkdir()
    with cache.appending(0) as (write, _):
        write(np.concatenate(vectors))
    cache.open()

    given = sentences, list(corpus.labels), options.width
    steps = {
        "memfit": memfit_step(corpus, cache, options.width),
        "Flair, its defaults": flair_step(*given),
        "Flair, memfit's sizes": flair_step(
            *given, hidden_size=128, reproject_embeddings=256, tag_format="BIO"
        ),
    }
    table("Batch", "Tagger", "Words a second", "Range", "memfit is faster by")
    for size in (16, 32):
        order, rates = BatchOrder(corpus.rows, 0, size, 0), {name: [] for name in steps}
        for epoch in range(4):
            for name, step in steps.items():
                started = time.thread_time()
                for number, batch in enumerate(order.batches(epoch)):
                    step(batch, epoch * order.steps + number)
                rates[name] += [corpus.units / (time.thread_time() - started)] * (epoch > 0)
        for name, found in rates.items():
            rate, ours = statistics.median(found), statistics.median(rates["memfit"])
            row(size, name, f"{rate:,.0f}", f"{min(found):,.0f}-{max(found):,.0f}", f"{ours / rate:.1f}")


if __name__ == "__main__":
    main()
