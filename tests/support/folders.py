"""Folders for the loader, written with pyarrow as `prepare` and `datasets` write them."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa


def lists(values, lengths):
    return pa.ListArray.from_arrays(np.concatenate(([0], np.cumsum(lengths))).astype(np.int32), values)


def token_table(rows, shortest=1, longest=40, seed=0):
    """BERT's five pre-training columns, and each row's number."""
    random = np.random.default_rng(seed)
    lengths = random.integers(shortest, longest + 1, rows)
    total = int(lengths.sum())
    return pa.table(
        {
            "input_ids": lists(random.integers(1000, 30000, total, np.int32), lengths),
            "attention_mask": lists(np.ones(total, np.int8), lengths),
            "token_type_ids": lists(random.integers(0, 2, total, np.int8), lengths),
            "labels": lists(random.integers(0, 30000, total, np.int32), lengths),
            "next_sentence_label": random.integers(0, 2, rows, np.int8),
            "example_id": np.arange(rows),
        }
    )


def write_folder(folder, table, chunk_rows=50, files=1, **description):
    Path(folder).mkdir()
    edges = [len(table) * number // files for number in range(files + 1)]
    for number in range(files):
        path = Path(folder, f"data-{number:05d}-of-{files:05d}.arrow")
        with pa.ipc.new_stream(str(path), table.schema) as writer:
            writer.write_table(table[edges[number] : edges[number + 1]], chunk_rows)
    return describe_folder(folder, len(table), **description)


def describe_folder(folder, rows, prepared=True, pad_token_id=7, padding_side="right"):
    folder = Path(folder)
    paths = sorted(folder.glob("*.arrow"))
    state = {"_data_files": [{"filename": path.name} for path in paths], "_fingerprint": "0123456789abcdef"}
    state |= {"_format_columns": None, "_format_kwargs": {}, "_format_type": None}
    (folder / "state.json").write_text(json.dumps(state | {"_output_all_columns": False, "_split": None}))
    (folder / "dataset_info.json").write_text("{}")
    if prepared:
        manifest = {"format_version": 1, "task": "pretrain", "fingerprint": "0123456789abcdef", "rows": rows}
        manifest["files"] = [{"name": path.name, "bytes": path.stat().st_size} for path in paths]
        manifest["tokenizer"] = {"pad_token_id": pad_token_id, "padding_side": padding_side}
        (folder / "memfit.json").write_text(json.dumps(manifest))
    return folder
