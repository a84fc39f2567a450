"""prepare_peer.py TOKENIZER TASK ROWS.jsonl PROCESSES FOLDER: `datasets.map`, and the seconds that it took.

Loading the tokenizer, and converting the file to Arrow, are left out of the time.
"""

import sys
import time

import datasets
import harness  # noqa: F401
from transformers import AutoTokenizer

from support.prepared import qa_rows


def main(name: str, task: str, source: str, processes: str, folder: str) -> None:
    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(name)
    rows = datasets.Dataset.from_json(source, cache_dir=folder)

    def tokenize(batch: dict) -> dict:
        if task == "qa":
            return qa_rows(tokenizer, batch, 384, 128)
        return tokenizer(batch["text"], truncation=True)

    started = time.perf_counter()
    rows.map(
        tokenize,
        batched=True,
        num_proc=None if processes == "1" else int(processes),
        remove_columns=rows.column_names,
        load_from_cache_file=False,
    )
    print(time.perf_counter() - started)


if __name__ == "__main__":
    main(*sys.argv[1:])
