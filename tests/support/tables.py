"""Writes rows in the format that a file's name says, with other libraries than the product's writers."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq

from support.command import write_jsonl


def write_table(path, rows, **parquet):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, **parquet)  # in one row group
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows))
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
    else:
        write_jsonl(path, rows)
    return path
