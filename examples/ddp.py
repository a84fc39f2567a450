"""Train a tagger on two DDP ranks of one machine. Each loader finds its own rank, and takes its own rows.

python examples/ddp.py google-bert/bert-base-cased train.conll build/tagger
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as distributed

import memfit


def train(rank, options, rendezvous):
    from transformers import AutoModelForTokenClassification

    torch.set_num_threads(max(1, torch.get_num_threads() // options.ranks))
    distributed.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=options.ranks)
    tags = json.loads((options.output / "data/memfit.json").read_bytes())["labels"]
    model = AutoModelForTokenClassification.from_pretrained(
        options.model, id2label=dict(enumerate(tags)), ignore_mismatched_sizes=True
    )
    shared = torch.nn.parallel.DistributedDataParallel(model.train())
    optimizer = torch.optim.AdamW(shared.parameters(), options.learning_rate)
    loader = memfit.Loader(options.output / "data", max_tokens=options.max_tokens, budget="128MiB")
    for epoch in range(options.epochs):
        loader.set_epoch(epoch)
        for batch in loader:  # ranks take equal steps, so none is left waiting for another's gradients
            shared(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    receipt = loader.receipt()
    print(f"rank {rank}: {receipt.counts['batches']} steps, {receipt.rows} rows\n", end="", flush=True)
    if rank == 0:
        model.save_pretrained(options.output / "model")
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("sentences", help="CoNLL, or a table with `tokens` and `tags`")
    parser.add_argument("output", type=Path)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=1024, help="in a batch of one rank")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    options = parser.parse_args()

    memfit.prepare(options.model, options.sentences, options.output / "data", task="ner", max_length=128)
    # With a file to meet in and the loopback interface, no port is open to other machines.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.set_forkserver_preload(["transformers.modeling_utils"])  # once, for all ranks
    with tempfile.TemporaryDirectory() as scratch:
        arguments = options, Path(scratch, "rendezvous").as_uri()
        torch.multiprocessing.start_processes(train, arguments, options.ranks, start_method="forkserver")
