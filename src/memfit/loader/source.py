"""A folder, opened and checked against a loader's settings: all that a pass over it needs."""

import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Final

import numpy as np

from memfit.errors import InputError
from memfit.loader.columns import LoaderColumn, holds_token_ids, lead_column
from memfit.loader.gather import Padding
from memfit.loader.options import LoaderOptions
from memfit.loader.order import Blocks, EpochOrder
from memfit.loader.reader import RangeReader
from memfit.loader.scan import scan_offsets
from memfit.loader.schedule import Lengths, Schedule, make_schedule
from memfit.loader.store import ArrowFolder

_SAMPLED_ROWS: Final = 16
_SAMPLED_VALUES: Final = 4096


class LoaderData:
    def __init__(
        self, folder: Path, columns: Sequence[str] | None, settings: LoaderOptions, pad_token_id: int | None
    ) -> None:
        self.settings = settings
        self.store = store = ArrowFolder(folder, columns)
        self.lead = lead_column(store.columns)
        self.blocks = Blocks.of(store.rows, store.number_bytes)
        with RangeReader(store) as reader:
            self.extents = scan_offsets(reader, self.blocks, settings.shuffle)
            self.checksum = self._checksum(reader)
        self.most_batch_rows = self._most_batch_rows()
        self.padding = self._padding(pad_token_id)

    def schedule(self, epoch: int) -> Schedule:
        order = EpochOrder(self.blocks, self.settings.shuffle, self.settings.seed, epoch)
        with RangeReader(self.store) as reader:
            return make_schedule(order, self.settings, self.lengths(reader, order))

    def lengths(self, reader: RangeReader, order: EpochOrder) -> Lengths:
        def read(window: int) -> np.ndarray:
            assert self.lead is not None
            rows = reader.spans(*order.ranges(window))
            reader.expect_offsets(self.lead.lists[0], rows)
            return reader.descend(self.lead.lists[0], rows)[0]

        return read

    def most_batch_values(self, column: LoaderColumn) -> int:
        """Of a column of numbers, padding included."""
        extent, max_tokens = self.extents[column], self.settings.max_tokens
        most = self.most_batch_rows * math.prod(extent.longest)
        if (
            max_tokens
            and self.lead
            and (extent.like or column) is (self.extents[self.lead].like or self.lead)
        ):
            return min(most, max_tokens * math.prod(extent.longest[1:]))
        return most

    def _most_batch_rows(self) -> int:
        max_tokens, folder = self.settings.max_tokens, self.store.folder
        if max_tokens is None:
            return min(self.settings.batch_size or 0, self.store.rows)
        if self.lead is None:
            raise InputError(
                f"max_tokens needs a column of lists to count, and none of the columns chosen from {folder} "
                "holds lists"
            )
        extent = self.extents[self.lead]
        if extent.longest[0] > max_tokens:
            raise InputError(
                f"{folder} has a row of {extent.longest[0]:,} tokens, which no batch of max_tokens="
                f"{max_tokens:,} can hold: raise max_tokens to {extent.longest[0]}"
            )
        return min(max_tokens // max(1, extent.shortest[0]), self.blocks.most_window_rows)

    def _padding(self, token_id: int | None) -> Padding:
        manifest, folder = self.store.manifest, self.store.folder
        tokenizer = manifest["tokenizer"] if manifest else {}
        if token_id is None and type(tokenizer.get("pad_token_id")) is int:
            token_id = tokenizer["pad_token_id"]
        ragged = [each.name for each, extent in self.extents.items() if each.is_sequence and extent.is_ragged]
        needy = [name for name in ragged if holds_token_ids(name) or not manifest]
        if token_id is None and needy and self.most_batch_rows > 1:
            why, fix = (
                ("its tokenizer has no padding token", "tokenizer.eos_token_id")
                if manifest
                else ("a `datasets` folder does not record its padding token", "tokenizer.pad_token_id")
            )
            raise InputError(
                f"{folder}: the rows of {needy[0]!r} differ in length, and {why}: pass pad_token_id, "
                f"such as {fix}"
            )
        return Padding(token_id, left=tokenizer.get("padding_side") == "left")

    def _checksum(self, reader: RangeReader) -> int:
        """Of the maker's fingerprint, the sizes and a few rows: a copy has the same, and other data not."""
        store = self.store
        checksum = zlib.crc32(ascii((store.fingerprint, store.rows, store.number_bytes)).encode())
        count = min(_SAMPLED_ROWS, store.rows)
        rows = np.arange(count) * (store.rows - 1) // max(1, count - 1)
        for _, column in sorted(store.columns.items()) if count else ():
            spans = reader.spans(rows, rows + 1)
            for level in column.lists:
                spans = reader.descend(level, spans)[1]
                spans = spans._replace(stops=np.minimum(spans.stops, spans.starts + _SAMPLED_VALUES))
            values = np.empty(spans.total, column.dtype)
            reader.values(column, spans, values)
            checksum = zlib.crc32(values.data, checksum)
        return checksum
