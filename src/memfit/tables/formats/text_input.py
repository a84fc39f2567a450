"""A text input as chunks of UTF-8, and what all its readers have in common."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from memfit.errors import InputError
from memfit.tables.compression import Compression
from memfit.tables.encoding import UNDECODED, as_utf8, checked, choose_encoding
from memfit.tables.origin import FileOrigin, Origin
from memfit.tables.rows import ReadOptions
from memfit.tables.table import Item, Selection, Table

_SAMPLE_BYTES: Final = 64 << 10
_PATIENT_SAMPLE_BYTES: Final = 256 << 10
_BUFFER_BYTES: Final = 5 << 18  # tests/tables/test_read_memory.py measures it

_LINE: Final = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_NOT_TEXT: Final = (
    (re.compile(rb"PK\x03\x04"), "a zip archive or an Excel workbook: unpack it, or save it as CSV"),
    (re.compile(rb"\xd0\xcf\x11\xe0"), "an Office document: save it as CSV or plain text"),
    (re.compile(rb"%PDF-\d"), "a PDF: extract its text first"),
    (re.compile(rb"BZh\d1AY&SY|\xfd7zXZ\0"), "bzip2 or xz data: unpack it, or use gzip or zstd"),
    (re.compile(rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd"), "compressed twice: unpack it once"),
    (re.compile(rb"PAR1\x15|ARROW1\0\0"), "Parquet or Arrow, not text: unpack it, and drop --input-format"),
    (re.compile(rb"(?s).{257}ustar[\0 ]"), "a tar archive: unpack it"),
    (re.compile(rb"\x89PNG|\xff\xd8\xff|SQLite format 3\0|\x93NUMPY|\x80[\x04\x05]\x95"), "not text"),
    (re.compile(rb"version https://git-lfs"), "a Git LFS pointer, not the data: run git lfs pull"),
)


@dataclass(frozen=True)
class Sample:
    """The start of an input, as UTF-8."""

    data: bytes
    complete: bool  # it is the whole input

    def lines(self) -> Iterator[bytes]:
        """With their endings, and without a last one that is cut short."""
        for match in _LINE.finditer(self.data):
            if self.complete or match[0][-1] in b"\r\n":
                yield match[0]

    @property
    def line_ends(self) -> bytes:
        """The bytes that end a line. A stray CR among lines that end in LF is part of the text."""
        feeds = self.data.count(b"\n")
        return b"\n" if feeds > self.data.count(b"\r") - self.data.count(b"\r\n") else b"\r\n"


class TextInput:
    """If `lenient`, or if `encoding` names UTF-8, bytes that are not text come through as `UNDECODED`."""

    def __init__(self, origin: Origin, encoding: str | None, lenient: bool = False) -> None:
        self.origin = origin
        self.name = origin.name
        self.notes: list[str] = []
        self.buffer_bytes = _BUFFER_BYTES
        self._named_encoding = encoding
        self._lenient = lenient
        self._compression = Compression(b"", self.name)
        self._codec = "utf-8"

    def note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def sample(self, patient: bool) -> Sample:
        """Settles compression and encoding. A patient sample is larger, and waits for a slow stream."""
        size = _PATIENT_SAMPLE_BYTES if patient else _SAMPLE_BYTES
        data, complete = self.origin.start(size, patient)
        self._compression = Compression(data, self.name)
        self.buffer_bytes = _BUFFER_BYTES + self._compression.buffer_bytes
        if self._compression:
            # Zstandard gives nothing before a whole block of up to 128 KiB has come.
            data, complete = self.origin.start(_PATIENT_SAMPLE_BYTES, patient=True)
            data, complete = _gather(self._compression.unpacked(iter([data])), size, complete)
        for magic, what in _NOT_TEXT:
            if magic.match(data):
                raise InputError(f"{self.name} is {what}")
        self._codec = choose_encoding(data, self._named_encoding)
        if not self._codec.startswith("utf-8") and not self._named_encoding:
            self.note(f"{self.name} was read as {self._codec.upper()}")
        data = b"".join(as_utf8(iter([data]), self._codec, self.name))
        if not complete:
            data = data.rstrip(UNDECODED)  # the sample may end inside a character
        data = b"".join(self._checked(iter([data])))
        # Such a file is valid UTF-8 if its script is Cyrillic or Arabic, say.
        if not self._named_encoding and 2 * max(data.count(b"\n\0"), data.count(b"\0\n")) > data.count(b"\n"):
            raise InputError(
                f"{self.name}, line 1: its lines end in NULs, as in UTF-16 that has no byte-order mark: "
                "name its encoding with --encoding (utf-16-le, utf-16-be or utf-8)"
            )
        return Sample(data, complete)

    def chunks(self) -> Iterator[bytes]:
        """The whole input; no chunk is empty."""
        with closing(self.origin.chunks()) as raw:
            by_line = not self.origin.rereadable
            yield from self._checked(
                as_utf8(self._compression.unpacked(raw), self._codec, self.name, by_line)
            )

    def _checked(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        if self._lenient or (self._named_encoding and self._codec.startswith("utf-8")):
            return chunks
        return checked(chunks, self._codec, self.name)


class TextTable(Table):
    """The part of `Table` that is the same for every text format."""

    may_be_blank = True
    # Blank records that were left out though they could be rows: those before the last row that was
    # read, and those after it. A second pass does not count them again.
    blank_lines = trailing_blank_lines = 0

    def __init__(self, text: TextInput, sample: Sample, options: ReadOptions) -> None:
        self.text = text
        self.name = text.name
        self.options = options
        self.line_ends = sample.line_ends
        self.columns: Mapping[str, Any] | None = None
        self.selection = Selection({}, ())

    @property
    def notes(self) -> list[str]:
        if not self.blank_lines:
            return self.text.notes
        lines = "1 blank line was" if self.blank_lines == 1 else f"{self.blank_lines:,} blank lines were"
        return [*self.text.notes, f"{self.name}: {lines} left out, so the rows after them move up"]

    @property
    def paths(self) -> Sequence[Path]:
        return [self.text.origin.path] if isinstance(self.text.origin, FileOrigin) else []

    @property
    def rereadable(self) -> bool:
        return self.text.origin.rereadable

    @property
    def buffer_bytes(self) -> int:
        return self.text.buffer_bytes

    def select(self, selection: Selection) -> None:
        self.selection = selection

    def spool(self, folder: Path | None) -> None:
        if not isinstance(self.text.origin, FileOrigin):
            self.text.origin.spool(folder)

    def count_blanks(self, blanks: int) -> int:
        """Before a row, a reader gives the number of blank records that this pass has left out."""
        self.blank_lines = max(self.blank_lines, blanks)
        return blanks

    def rows(self, large_row_bytes: int, start: int = 0) -> Iterator[Item]:
        raise NotImplementedError


def _gather(chunks: Iterator[bytes], size: int, complete: bool) -> tuple[bytes, bool]:
    data = bytearray()
    try:
        for chunk in chunks:
            data += chunk
            if len(data) >= size:
                return bytes(data), False
    except InputError:
        # A fault may only be the sample's edge, or lie past --limit. Reading reports a real one.
        if b"\n" not in data and (complete or not data):
            raise
        return bytes(data), False
    return bytes(data), complete
