"""Inputs that are large in some other way than their texts. Each gives its name and its number of rows."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

from support.tables import write_table
from support.texts import WORDS


def _row(chance, at):
    return {"id": f"row {at}", "text": f"{chance.choice(WORDS)} left"}


def many_columns(chance, folder):
    names = [f"column {at}" + "x" * chance.choice([0, 0, 60]) for at in range(chance.randint(1000, 4000))]
    count = chance.randint(2_000_000, 12_000_000) // len(names)
    cells = [chance.randbytes(chance.randint(1, 6)).hex() for _ in range(chance.choice([3, 5000]))]
    suffix = chance.choice(["csv", "csv", "jsonl", "parquet"])
    if suffix == "jsonl":  # more keys than 2,048 are refused
        del names[2000:]
    rows = [
        _row(chance, at) | dict(zip(names, chance.choices(cells, k=len(names)), strict=True))
        for at in range(count)
    ]
    return write_table(folder / f"in.{suffix}", rows), count


def many_files(chance, folder):
    suffix = chance.choice(["jsonl", "csv", "parquet"])
    count = chance.randint(10_000, 20_000 if suffix == "parquet" else 60_000)
    stem, groups = "part-" + "x" * chance.choice([0, 100]), chance.choice([1, 300])
    for group in range(groups):
        (folder / "in" / str(group)).mkdir(parents=True)
    for at in range(count):
        write_table(folder / "in" / str(at % groups) / f"{stem}{at}.{suffix}", [_row(chance, at)])
    return folder / ("in" if suffix == "parquet" and chance.random() < 0.7 else f"in/*/*.{suffix}"), count


def large_dictionary(chance, folder):
    """As pandas writes a `category` column: every row group has all the values, in one page."""
    length = chance.choice([100, 1000, 1000, 10_000])
    distinct = chance.randint(30_000_000, 150_000_000) // length
    count = min(distinct, chance.choice([5000, 150_000]))
    values = [f"{at} ".ljust(length, "x") for at in range(distinct)]
    if chance.random() < 0.5:  # so that it does not compress
        values = [chance.randbytes(length // 2).hex() for _ in values]
    column = pa.DictionaryArray.from_arrays(
        pa.array(chance.sample(range(distinct), count), pa.int32()), values
    )
    table = pa.Table.from_pylist([_row(chance, at) for at in range(count)]).append_column("category", column)
    pq.write_table(
        table,
        folder / "in.parquet",
        row_group_size=count // chance.choice([1, 1, 3]) + 1,
        compression=chance.choice(["snappy", "zstd", "none"]),
    )
    return folder / "in.parquet", count


def joined_frames(chance, folder):
    """Zstandard files joined by `cat`, each filling its window. A later, larger window would be refused."""
    windows = [chance.randint(19, 23), *chance.sample([chance.randint(25, 27), 21], chance.choice([1, 2]))]
    windows += [27] * (max(windows) < 25)
    count, padding = 0, "x" * 20_000
    with (folder / "in.jsonl.zst").open("wb") as file:
        for bits in sorted(windows, reverse=True):
            sink, start = pa.BufferOutputStream(), count
            count += (5 << bits) // 4 // len(padding)
            with pa.CompressedOutputStream(sink, "zstd") as stream:
                for at in range(start, count):
                    stream.write(json.dumps(_row(chance, at) | {"padding": padding}).encode() + b"\n")
            frame = bytearray(sink.getvalue())
            assert not frame[4] & 0x20  # so the next byte gives the window, which may be larger than needed
            frame[5] = max(frame[5], (bits - 10) << 3)
            file.write(frame)
    return folder / "in.jsonl.zst", count


SHAPES = {
    "columns": many_columns,
    "files": many_files,
    "dictionary": large_dictionary,
    "frames": joined_frames,
}
