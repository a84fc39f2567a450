"""Decodes text and hands it on as UTF-8, so that readers scan and measure bytes of one kind."""

import codecs
import io
import json
from collections.abc import Iterator
from functools import partial
from typing import Final

from memfit.errors import InputError
from memfit.tables.compression import ChunkFile
from memfit.tables.origin import CHUNK_BYTES

NOT_UTF8: Final = "it has bytes that are not UTF-8: repair it, or name the file's encoding with --encoding"

# Stands for bytes that could not be decoded, and is never part of UTF-8. The decoder works ahead of
# the reader, so an error raised there would not say which line it belongs to.
UNDECODED: Final = b"\xff"
codecs.register_error("memfit.mark", lambda error: ("\udcff", error.end))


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


def as_utf8(chunks: Iterator[bytes], codec: str, name: str, by_line: bool = False) -> Iterator[bytes]:
    """No chunk is empty. `by_line` is slower, and never waits for more than the rest of a line."""
    with io.TextIOWrapper(io.BufferedReader(ChunkFile(chunks)), codec, "memfit.mark", newline="") as file:
        texts = iter(partial(file.readline if by_line else file.read, CHUNK_BYTES), "")
        try:
            if first := next(texts, "").lstrip("\ufeff"):
                yield first.encode(errors="surrogateescape")
            for text in texts:
                yield text.encode(errors="surrogateescape")
        except UnicodeError as error:
            raise InputError(f"{name} is not {codec} ({error}): name its encoding with --encoding") from None


def checked(chunks: Iterator[bytes], codec: str, name: str) -> Iterator[bytes]:
    """Stops at the first bytes that were not decoded: the lines around them may be garbled too."""
    feeds = returns = 0
    for chunk in chunks:
        sound, fault, _ = chunk.partition(UNDECODED)
        feeds += sound.count(b"\n")
        returns += 0 if feeds else sound.count(b"\r")
        if sound:
            yield sound
        if fault:
            codec = codec.removesuffix("-sig")
            raise InputError(
                f"{name}, line {(feeds or returns) + 1}: it is not valid {codec.upper()}: name the file's "
                "encoding with --encoding (Excel writes windows-1252 in Western Europe and the Americas)"
                + ". If only some rows are damaged, add --encoding utf-8 --skip-bad-rows"
                * (codec == "utf-8")
            )
