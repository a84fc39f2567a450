"""A text input as lines of UTF-8, and what all its readers have in common.

Whatever the encoding, readers get UTF-8: its length is what the row limit measures, and a string with
one emoji in it would take four times the memory.
"""

import codecs
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Final

from memfit.errors import InputError
from memfit.tables.compression import Compression
from memfit.tables.cost import excerpt, release, tidy
from memfit.tables.rows import ReadOptions
from memfit.tables.streams import CHUNK_BYTES, ByteInput, CallbackFile, InputStream, unreadable
from memfit.tables.table import Selection, Table

NOT_UTF8: Final = "it has bytes that are not UTF-8: repair it, or name the file's encoding with --encoding"

# Stands for bytes that could not be decoded, and is never part of UTF-8. The decoder works ahead of
# the reader, so an error raised there would not say which line it belongs to.
UNDECODED: Final = b"\xff"
codecs.register_error("memfit.mark", lambda error: ("\udcff", error.end))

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
        return (line[0] for line in _LINE.finditer(self.data) if self.complete or line[0][-1] in b"\r\n")


@dataclass(frozen=True)
class TooLong:
    """A line that is over the limit."""

    start: str
    size_bytes: int  # as far as it was read


def other_than_text(start: bytes) -> str | None:
    """What a file that begins so is, and the fix; None if it may be text."""
    return next((what for magic, what in _NOT_TEXT if magic.match(start)), None)


def choose_encoding(start: bytes, named: str | None) -> str:
    """The codec for text that begins with `start`."""
    detected = json.detect_encoding(start)
    try:
        b"\n".decode(named or detected, "ignore")  # also refuses codecs that are not for text, such as hex
    except (LookupError, ValueError):
        raise InputError(
            f"--encoding {named} is not an encoding: try utf-8, utf-16, windows-1252 or shift_jis"
        ) from None
    codec = codecs.lookup(named or detected).name
    return detected if detected.startswith(codec) else codec  # `utf-16` leaves the byte order open


class TextInput:
    """Making one reads its sample. A `patient` sample is larger, and waits for a slow stream.

    If `lenient`, or if `encoding` names UTF-8, bytes that are not text come through as `UNDECODED`.
    """

    largest_record_bytes = 0

    def __init__(self, source: ByteInput, encoding: str | None, patient: bool, lenient: bool = False) -> None:
        self.source, self.name = source, source.name
        self.notes: list[str] = []
        self.bytes_read = 0  # of a file as it is stored, in the latest pass
        data, complete = self._start(_PATIENT_SAMPLE_BYTES if patient else _SAMPLE_BYTES, patient)
        self.buffer_bytes = _BUFFER_BYTES + self._compression.buffer_bytes
        if what := other_than_text(data):
            raise InputError(f"{self.name} is {what}")
        self._codec = choose_encoding(data, encoding)
        is_utf8 = self._codec.startswith("utf-8")
        self._lenient = lenient or (is_utf8 and bool(encoding))
        if not is_utf8 and not encoding:
            self.note(f"{self.name} was read as {self._codec.upper()}")
        self.line_ends = b"\r\n"  # the bytes that end a line
        data = b"".join(self._decoded(io.BytesIO(data), is_whole=complete))
        # Such a file is valid UTF-8 if its script is Cyrillic or Arabic, say.
        if not encoding and 2 * max(data.count(b"\n\0"), data.count(b"\0\n")) > data.count(b"\n"):
            raise InputError(
                f"{self.name}, line 1: its lines end in NULs, as in UTF-16 that has no byte-order mark: "
                "name its encoding with --encoding (utf-16-le, utf-16-be or utf-8)"
            )
        if data.count(b"\n") > data.count(b"\r") - data.count(b"\r\n"):
            self.line_ends = b"\n"  # and a stray CR is part of the text
        self.sample = Sample(data, complete)

    def note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def chunks(self, end_last_line: bool = False) -> Iterator[bytes]:
        """Runs of whole lines, or parts of a long one. None is empty."""
        chunk, self.bytes_read = b"\n", 0

        def read() -> bytes:
            data = raw.read(CHUNK_BYTES) or b""
            self.bytes_read += len(data)
            return data

        try:
            with self.source.open() as raw, self._compression.unpacked(CallbackFile(read), self.name) as file:
                for chunk in self._decoded(file, by_line=not self.source.rereadable):
                    yield chunk
        except OSError as error:
            raise unreadable(self.name, error) from None
        if end_last_line and chunk[-1] not in self.line_ends:
            yield b"\n"

    def held(self, size_bytes: int) -> None:
        """Notes the size of a record that may give no row, and that a plan needs room for all the same."""
        self.largest_record_bytes = max(self.largest_record_bytes, size_bytes)

    def pieces(self) -> Iterator[bytes]:
        """Lines with their endings. A long one comes in pieces; only its last ends in one of `line_ends`."""
        return chain.from_iterable(
            io.BytesIO(chunk) if self.line_ends == b"\n" or b"\r" not in chunk else chunk.splitlines(True)
            for chunk in self.chunks(end_last_line=True)
        )

    def lines(self, limit_bytes: int) -> Iterator[bytes | bytearray | TooLong]:
        """Each without its ending. A long one is a bytearray, which `cost.release` frees for all holders."""
        pieces, ends = self.pieces(), self.line_ends
        for piece in pieces:
            if piece[-1] in ends and len(piece) <= limit_bytes:
                yield piece.rstrip(b"\r\n")
                continue
            line = bytearray()
            while piece[-1] not in ends and len(line) <= limit_bytes:
                line += piece
                piece = next(pieces)
            line += piece.rstrip(b"\r\n")
            tidy(len(line))
            self.held(len(line))
            # A refusal comes before the rest is passed over: the job may stop here.
            yield line if len(line) <= limit_bytes else TooLong(excerpt(line), len(line))
            release(line)
            while piece[-1] not in ends:
                piece = next(pieces)

    def _start(self, size: int, patient: bool) -> tuple[bytes, bool]:
        """The first bytes, unpacked, and whether they are all there is."""
        packed, complete = self.source.start(size, patient)
        self._compression = Compression(packed)
        if not self._compression.is_packed:
            return packed, complete
        # Zstandard gives nothing before a whole block of up to 128 KiB has come.
        packed, complete = self.source.start(_PATIENT_SAMPLE_BYTES, patient=True)
        data = b""
        try:
            with self._compression.unpacked(io.BytesIO(packed), self.name) as file:
                while len(data) < size and (more := file.read1(CHUNK_BYTES)):
                    data += more
        except InputError:
            # A fault may only be the sample's edge, or lie past --limit. Reading reports a real one.
            if b"\n" not in data and (complete or not data):
                raise
            complete = False
        return data, complete and len(data) < size

    def _decoded(self, binary: Any, by_line: bool = False, is_whole: bool = True) -> Iterator[bytes]:
        """`by_line` is slower, and never waits for more than the rest of a line."""
        newline = "\n" if self.line_ends == b"\n" else ""
        feeds = returns = 0
        marks, size = "\ufeff", CHUNK_BYTES // 2
        try:
            with io.TextIOWrapper(binary, self._codec, "memfit.mark", newline) as file:
                while text := file.read(0 if by_line else size) + (end := file.readline(size)):
                    if len(end) == size and end[-1] == "\r":  # its LF is not a line of its own
                        text += file.read(1)
                    chunk, marks = text.lstrip(marks).encode(errors="surrogateescape"), ""
                    if not is_whole and not end.endswith(("\r", "\n")):
                        chunk = chunk.rstrip(UNDECODED)  # a sample may end inside a character
                    sound = chunk if self._lenient else chunk.partition(UNDECODED)[0]
                    feeds += sound.count(b"\n")
                    returns += 0 if feeds else sound.count(b"\r")
                    if sound:
                        yield sound
                    if len(sound) < len(chunk):  # not just a bad row: the lines around it may be garbled too
                        raise self._undecodable((feeds or returns) + 1)
        except UnicodeError as error:
            raise InputError(
                f"{self.name} is not {self._codec} ({error}): name its encoding with --encoding"
            ) from None

    def _undecodable(self, line: int) -> InputError:
        codec = self._codec.removesuffix("-sig").upper()
        return InputError(
            f"{self.name}, line {line}: it is not valid {codec}: name the file's encoding with --encoding "
            "(Excel writes windows-1252 in Western Europe and the Americas)"
            + ". If only some rows are damaged, add --encoding utf-8 --skip-bad-rows"
            * (codec == "UTF-8")
        )


class TextTable(Table):
    """The part of `Table` that is the same for every text format."""

    may_be_blank = True

    def __init__(self, text: TextInput, options: ReadOptions) -> None:
        self.text, self.name, self.options = text, text.name, options
        self.paths = [text.source.path] if text.source.path else []
        self.rereadable, self.buffer_bytes = text.source.rereadable, text.buffer_bytes
        self.columns: Mapping[str, Any] | None = None
        self.selection = Selection({}, ())

    @property
    def notes(self) -> Sequence[str]:  # type: ignore[override]
        if not self.blank_lines:
            return self.text.notes
        lines = "1 blank line was" if self.blank_lines == 1 else f"{self.blank_lines:,} blank lines were"
        return [*self.text.notes, f"{self.name}: {lines} left out, so the rows after them move up"]

    def select(self, selection: Selection) -> None:
        self.selection = selection

    @property
    def largest_record_bytes(self) -> int:
        return self.text.largest_record_bytes

    def spool(self, folder: Path | None) -> None:
        if isinstance(self.text.source, InputStream):
            self.text.source.spool(folder)
            self.rereadable = self.text.source.rereadable
