"""What a prediction would take in disk and time, judged from the first rows of its input."""

from itertools import islice
from typing import Any

from memfit.backends.encoder.speed import flops_a_second
from memfit.files.rows import Row, Source
from memfit.files.writers import Output
from memfit.jobs.ways import Way, Ways
from memfit.memory.allocator import trim
from memfit.memory.limits import usable_cores

_SAMPLE_ROWS, _SAMPLE_TOKENS = 1000, 200_000
# As JSON. A tagger is taken to find an entity in every 20 tokens.
_FLOAT_BYTES, _RECORD_BYTES, _TOKENS_AN_ITEM = 13, 90, 20


def estimate_work(ways: Ways, way: Way, source: Source, output: Output | None) -> dict[str, Any]:
    """More keys for the plan. A stream is left unread, so nothing is known of it."""
    task = ways.task
    download = task.model.folder.download_bytes(task.weight_files)
    known = {} if download is None else {"download_bytes": download}
    if (total := source.estimate_rows()) is None:
        return known
    task.load_tokenizer()
    trim()
    rows = tokens = flops = cell_bytes = 0
    for row in islice(source.read(way.ordinary_row_bytes), _SAMPLE_ROWS):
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
    cores = ways.backend.speed(way.layout) * min(1, usable_cores() / way.layout.threads)
    return known | {
        "estimated_rows": total,
        "estimated_seconds": round(total * flops / rows / (cores * flops_a_second()), 1),
        "disk_bytes": output.disk_bytes(total, cell_bytes // rows, result_bytes) if output else 0,
    }


def _spelled_bytes(cell: object) -> int:
    if isinstance(cell, list):
        return sum(_spelled_bytes(item) + 3 for item in cell)
    return len(cell) if isinstance(cell, str | bytes) else len(str(cell))
