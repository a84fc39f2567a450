"""A whole file as one row, with its `path` and its `text`."""

import io
from collections.abc import Iterator
from sys import getsizeof
from typing import Final

from memfit.tables.compression import Compression
from memfit.tables.cost import ROW_BYTES, excerpt, release, too_large
from memfit.tables.documents import document_path
from memfit.tables.formats.text_input import choose_encoding, other_than_text
from memfit.tables.kinds import STRING
from memfit.tables.rows import BadRow, ReadOptions, Row
from memfit.tables.streams import ByteInput, CallbackFile, unreadable
from memfit.tables.table import Selection, Table

_BLOCK_BYTES: Final = 64 << 10
_START_BYTES: Final = 4 << 10
_PLAIN: Final = Compression(b"")
_FIXED_BYTES: Final = ROW_BYTES + getsizeof({"path": "", "text": ""}) + 64


class DocumentTable(Table):
    """Opening one reads nothing, unless its name says that it is compressed: there may be millions."""

    notes = ()
    row_count = 1

    def __init__(self, source: ByteInput, options: ReadOptions, may_be_packed: bool) -> None:
        self.name, self.rereadable, self.columns = source.name, source.rereadable, _COLUMNS
        self.paths = [source.path] if source.path else []
        self.document_path = document_path(source.name, options.only_input)
        self._source, self._encoding = source, options.encoding
        self._compression = Compression(source.start(_START_BYTES, True)[0]) if may_be_packed else _PLAIN
        self.buffer_bytes = 4 * _BLOCK_BYTES + self._compression.buffer_bytes

    def select(self, selection: Selection) -> None:
        self._selection = selection

    def rows(self, limit_bytes: int, start: int = 0) -> Iterator[Row | BadRow]:
        if not start:
            yield self._row(limit_bytes)

    def _row(self, limit_bytes: int) -> Row | BadRow:
        data = self._read(limit_bytes)
        first, size_bytes = bytes(data[:_START_BYTES]), len(data)
        if what := other_than_text(first):
            return BadRow(self.name, 1, "line", f"it is {what}", "")
        if size_bytes > limit_bytes:
            return BadRow(self.name, 1, "line", too_large(limit_bytes), excerpt(first), size_bytes)
        codec = choose_encoding(first, self._encoding)
        try:
            text = data.decode(codec)
        except UnicodeError as error:
            line = 1 + data.count(b"\n", 0, getattr(error, "start", 0))
            return BadRow(self.name, line, "line", _undecodable(codec), excerpt(first), size_bytes)
        release(data)
        if not codec.startswith("utf-8"):
            size_bytes = max(size_bytes, len(text.encode(errors="replace")))
            if size_bytes > limit_bytes:
                return BadRow(self.name, 1, "line", too_large(limit_bytes), text[:_START_BYTES], size_bytes)
        elif not self._encoding and 2 * max(first.count(b"\n\0"), first.count(b"\0\n")) > first.count(b"\n"):
            # UTF-16 with no byte-order mark is valid UTF-8 if its script is Cyrillic or Arabic, say.
            return BadRow(self.name, 1, "line", _undecodable(codec), excerpt(first), size_bytes)
        values = {"path": self.document_path, "text": text.removeprefix("\ufeff")}
        fields = {role: values[name] for role, name in self._selection.fields.items()}
        cells = {name: values[name] for name in self._selection.cells}
        held_bytes = _FIXED_BYTES + text.__sizeof__() + 2 * self.name.__sizeof__()
        return Row(self.name, 1, "line", fields, cells, held_bytes, False, size_bytes, is_document=True)

    def _read(self, limit_bytes: int) -> bytearray:
        """All of it, or more than the limit."""
        try:
            with self._source.open() as raw:
                if not self._compression.is_packed:
                    return _read_up_to(raw, limit_bytes)
                packed = CallbackFile(lambda: raw.read(_BLOCK_BYTES) or b"")
                with self._compression.unpacked(packed, self.name) as file:
                    return _read_up_to(file, limit_bytes)
        except OSError as error:
            raise unreadable(self.name, error) from None


_COLUMNS: Final = {"path": STRING, "text": STRING}


def starts_as_text(start: bytes) -> bool:
    """Whether a file that begins so is text in some encoding, and not an image or a program."""
    if other_than_text(start):
        return False
    codec = choose_encoding(start, None)
    if codec.startswith("utf-8"):
        return b"\0" not in start
    text = start.decode(codec, "replace")[:-1]  # the start may end inside a character
    return "\0" not in text and "\ufffd" not in text


def _read_up_to(file: io.RawIOBase, limit_bytes: int) -> bytearray:
    data = bytearray()
    while len(data) <= limit_bytes and (block := file.read(_BLOCK_BYTES)):
        data += block
    return data


def _undecodable(codec: str) -> str:
    return (
        f"it is not valid {codec.removesuffix('-sig').upper()}: save it as UTF-8, or, if all the documents "
        "are in one other encoding, name that with --encoding (such as windows-1252 or utf-16-le)"
    )
