"""What a loader holds. The budget decides only how many batches are made ahead of the loop."""

from typing import Final, NamedTuple

from memfit.loader.columns import LoaderColumn
from memfit.loader.source import LoaderData
from memfit.loader.window import buffer_values
from memfit.memory.budget import Budget
from memfit.memory.footprint import Footprint
from memfit.memory.plan import Plan, make_plan
from memfit.memory.sizes import KIB, MIB

# The thread, its heap, and library pages first touched by loading. To measure again, run
# pytest -s tests/loader/test_loader_memory.py.
_BASE_BYTES: Final = 10 * MIB
_ROW_BYTES: Final = 96  # of this window and the next: their orders, and the arithmetic on those
_LIST_BYTES: Final = 48  # its edges in both windows, and the offsets from which those were made
_STRING_BYTES: Final = 96
_TENSOR_BYTES: Final = 5 * KIB  # the objects, and the rest of a page

# Beside those made ahead: the one that the loop holds, the one before, and the two parts of one being joined.
SPARE_BATCHES: Final = 4
_MOST_AHEAD_BYTES: Final = 20 * MIB  # more only pushes the buffers out of the CPU's cache
_BUNDLE_BYTES: Final = 4 * MIB


class LoaderWay(NamedTuple):
    bundle: int  # batches handed over together, since waking a thread costs as much as a small batch
    bundles: int

    @property
    def ahead(self) -> int:
        return self.bundle * self.bundles


def batch_bytes(source: LoaderData, column: LoaderColumn) -> int:
    """The most that a column takes in one batch."""
    if not column.is_text:
        return source.most_batch_values(column) * column.yielded_dtype.itemsize
    extent, rows = source.extents[column], source.most_batch_rows
    windows = 2 + rows // max(1, source.blocks.rows // max(1, source.blocks.windows) // 2)
    *objects, size = (
        min(rows * in_row, windows * in_window)
        for in_row, in_window in zip(extent.row_items, extent.window_items, strict=True)
    )
    # One emoji makes Python keep a whole string at four bytes a character.
    return 4 * size + _STRING_BYTES * (rows + sum(objects))


def plan_loader(source: LoaderData, budget: Budget, pinned: bool, copying_bytes: int = 0) -> Plan[LoaderWay]:
    columns = source.store.columns.values()
    batch = sum(batch_bytes(source, column) + _TENSOR_BYTES for column in columns)
    held = {
        "libraries": _BASE_BYTES + copying_bytes,
        "index": source.store.index_bytes,
        "window": _window_bytes(source),
    }

    def cost(way: LoaderWay) -> Footprint:
        batches = (way.ahead + SPARE_BATCHES) * batch
        # torch's pinned allocator rounds up to a power of two, and keeps what is freed.
        return Footprint({**held, "batches": batches, "pinned batches": 2 * batches if pinned else 0})

    ways = []
    for ahead in (64, 32, 16, 8, 4, 2, 1):
        if ahead <= 4 or ahead * batch <= _MOST_AHEAD_BYTES:
            bundle = max(1, min(ahead // 4, round(_BUNDLE_BYTES / batch)))
            ways.append(LoaderWay(bundle, ahead // bundle))
    return make_plan(ways, cost, budget)


def _window_bytes(source: LoaderData) -> int:
    rows = source.blocks.most_window_rows
    total = rows * _ROW_BYTES
    for column, extent in source.extents.items():
        values = buffer_values(column, extent, rows)
        total += values * (column.dtype.itemsize + 2 * (column.nullable == column.leaf))
        lists = [rows, *extent.window_items]
        for depth, level in enumerate(column.lists):
            is_read = level.offsets is not None or column.is_text or depth == 0
            total += lists[depth] * _LIST_BYTES * (is_read and not (depth == 0 and extent.like))
    return total
