"""What a prediction would take in disk and time, judged from the first rows of its input."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from memfit.memory.allocator import trim
from memfit.memory.limits import usable_cores
from memfit.memory.sizes import MIB
from memfit.predict.chunking import RowMaker
from memfit.predict.footprint import PredictWay, PredictWays
from memfit.predict.tasks.task import Task
from memfit.runtime.kernels import flops_a_second
from memfit.tables.open import Source
from memfit.tables.output import Output
from memfit.tables.output.spelling import json_pieces
from memfit.tables.rows import BadRow, Row

_SAMPLE_ROWS, _SAMPLE_TOKENS = 1000, 200_000
# As JSON. A tagger is taken to find an entity in every 20 tokens.
_FLOAT_BYTES, _RECORD_BYTES, _TOKENS_AN_ITEM = 13, 90, 20
# On the high side: an entity in every 15 characters, and a cell's own share of a Parquet spool.
_LONGEST_FLOAT_BYTES, _RESULT_BYTES_A_CHARACTER, _CELL_BYTES = 15, 6, 8
_ADDED_BYTES, _BYTES_A_CHUNKS_TOKEN = 20, 2  # a chunk that ends at a paragraph may be half empty


def estimate_work(
    ways: PredictWays, way: PredictWay, source: Source, output: Output | None, maker: RowMaker | None = None
) -> dict[str, Any]:
    """More keys for the plan. A stream is left unread, so nothing is known of it."""
    task = ways.task
    download = task.model.folder.download_bytes(task.weight_files)
    known = {} if download is None else {"download_bytes": download}
    if (total := source.estimate_rows()) is None:
        return known
    task.load_tokenizer()
    trim()
    rows = tokens = flops = cell_bytes = 0
    sample = source.read()
    if maker and maker.chunk:
        total, sample = _count_chunks(task, source, maker), _chunks(task, source, maker)
    for row in islice(sample, _SAMPLE_ROWS):
        if isinstance(row, Row):
            rows += 1
            cell_bytes += sum(len(name) + 6 + _spelled_bytes(cell) for name, cell in row.cells.items())
            if None not in row.fields.values():
                lengths = [len(sequence.ids) for sequence, _ in task.begin(row.fields, 0).sequences()]
                tokens += sum(lengths)
                flops += sum(map(ways.backend.flops, lengths)) + task.head_flops(sum(lengths))
        del row  # a large one must be gone before the next is read
        if tokens > _SAMPLE_TOKENS:
            break
    rows = max(rows, 1)
    records = tokens / rows / _TOKENS_AN_ITEM if task.item_bytes else task.options.top_k or 1
    result_bytes = task.column.dimensions * _FLOAT_BYTES or int(records * _RECORD_BYTES)
    dtype = ways.backend.describe(way.layout).get("dtype", "float32")
    cores = ways.backend.speed(way.layout) * min(1, usable_cores() / way.layout.threads)
    return known | {
        "estimated_rows": total,
        "estimated_seconds": round(total * flops / rows / (cores * flops_a_second(dtype)), 1),
        "disk_bytes": output.disk_bytes(total, cell_bytes // rows, result_bytes) if output else 0,
    }


def _chunks(task: Task, source: Source, maker: RowMaker) -> Iterator[Row]:
    for row in source.read():
        if isinstance(row, Row):
            yield from maker.split(row, lambda fields: task.begin(fields, 0))
        del row


def _count_chunks(task: Task, source: Source, maker: RowMaker) -> int:
    """Documents differ too much in length to be counted: the first chunks say how far each gets in a text."""
    count = covered = end = 0
    for chunk in islice(_chunks(task, source, maker), 1 + _SAMPLE_TOKENS // task.max_length):
        covered += chunk.cells["end"] - (end if chunk.cells["chunk"] else 0)
        count, end = count + 1, chunk.cells["end"]
    if count <= _SAMPLE_TOKENS // task.max_length:
        return count
    return round(sum(map(_text_length, source.read())) * count / covered)


def _text_length(row: Row | BadRow) -> int:
    return len(row.fields["text"] or "") if isinstance(row, Row) else 0


def size_output(task: Task, source: Source, output: Output, most_bytes: int, maker: RowMaker) -> int | None:
    """What an output in memory will take, from every row, and on the high side; None for a stream.

    Past `most_bytes`, which cannot fit anyway, the rest of the input is taken to be like its start.
    """
    if not source.is_rereadable:
        return None
    column, total_bytes = task.column, 0
    fixed_bytes = column.dimensions * _LONGEST_FLOAT_BYTES or (task.options.top_k or 5) * _RECORD_BYTES
    for number, row in enumerate(source.read(), 1):
        if isinstance(row, Row):
            cell_bytes = sum(map(len, json_pieces(row.cells)))
            growing_bytes = (
                _spelled_bytes([*row.fields.values()]) * _RESULT_BYTES_A_CHARACTER * bool(task.item_bytes)
            )
            cell_bytes += _CELL_BYTES * len(row.cells) + len(maker.added) * (_ADDED_BYTES + len(row.file))
            count = 1
            if maker.chunk:
                text_bytes = sum(map(len, json_pieces(row.fields["text"])))
                count += text_bytes // (_BYTES_A_CHUNKS_TOKEN * (maker.chunk - maker.overlap))
                repeated = maker.chunk / (maker.chunk - maker.overlap)
                cell_bytes = max(0, cell_bytes - text_bytes) + int(text_bytes * repeated / count)
            total_bytes += output.disk_bytes(count, cell_bytes, fixed_bytes + growing_bytes)
        elif isinstance(row, BadRow):
            total_bytes += output.disk_bytes(1, 2 * (len(row.raw) + len(row.reason) + len(row.file)), 0)
        del row
        if total_bytes > most_bytes:
            return total_bytes * max(number, source.estimate_rows() or 0) // number
    return total_bytes + MIB


def _spelled_bytes(cell: object) -> int:
    if isinstance(cell, list):
        return sum(_spelled_bytes(item) + 3 for item in cell)
    return len(cell) if isinstance(cell, str | bytes) else len(str(cell))
