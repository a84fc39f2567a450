"""Turns text of any encoding into UTF-8, so that readers scan and measure bytes of one kind.

UTF-8 passes through unchecked: a reader finds invalid bytes when it decodes a row, and can then
name the row and go on after it.
"""

import codecs
import re
from collections.abc import Callable, Iterator
from typing import Final

from memfit.errors import InputError

NOT_UTF8: Final = (
    "it has bytes that are not UTF-8, unlike the rest of the file: "
    "repair it, or name the file's encoding with --encoding"
)

_MARKS: Final = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),  # before UTF-16's mark, which it starts with
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)

_MULTIBYTE: Final = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
# Windows-1252 that is valid UTF-8 by chance: a word's last letter and closing marks, as in „Gruß“.
_CLOSING: Final = rb"[\x85\x91-\x94\x96\x97\x99\xa0\xab\xae\xbb]"
_BY_CHANCE: Final = re.compile(
    rb"[\xc9\xcd\xd3\xda\xdf]%b|[\xe0\xe1\xe8\xe9\xed]%b{2}" % (_CLOSING, _CLOSING)
)
# Bytes that Windows-1252 lacks, and Mac Roman's or DOS's accented letters inside a word.
_FOREIGN: Final = re.compile(rb"[\x81\x8d\x8f\x90\x9d]|(?<=[a-z])[\x82\x84\x87\x88\x8a\x8e\x9f][a-z]")
_HIGH_RUN: Final = re.compile(rb"[\x80-\xff]{4,}")
_UNFINISHED: Final = re.compile(rb"[\xc2-\xf4][\x80-\xbf]{0,2}\Z")
_ASCII: Final = bytes(range(128))


def choose_encoding(start: bytes, named: str | None) -> str | None:
    """The codec for text that begins with `start`; None if it is UTF-8 or Windows-1252."""
    marked = next((codec for mark, codec in _MARKS if start.startswith(mark)), None)
    if named is None:
        return marked or _unmarked_wide(start)
    try:
        b"\n".decode(named, "ignore")  # also refuses codecs that are not for text, such as hex
    except (LookupError, ValueError):
        raise InputError(
            f"--encoding {named} is not an encoding: try utf-8, utf-16, windows-1252 or shift_jis"
        ) from None
    codec = codecs.lookup(named).name
    if codec in ("utf-16", "utf-32"):
        found = marked or _unmarked_wide(start) or ""
        return found if found.startswith(codec) else f"{codec}-le"
    return "utf-8" if codec == "utf-8-sig" else codec


def as_utf8(
    chunks: Iterator[bytes], codec: str | None, name: str, note: Callable[[str], None]
) -> Iterator[bytes]:
    if codec is None:
        chunks = _utf8_or_windows(chunks, name, note)
    elif codec != "utf-8":
        chunks = _transcoded(chunks, codec, name)
    start = b""
    for chunk in chunks:
        start += chunk
        while start.startswith(codecs.BOM_UTF8):
            start = start[3:]
        if not codecs.BOM_UTF8.startswith(start):
            break
    if start:
        yield start
    yield from chunks


def _unmarked_wide(start: bytes) -> str | None:
    """UTF-16 or UTF-32 with no mark shows in the zero bytes of its spaces and line endings."""
    if b"\0" not in start:
        return None
    # Stray NULs in UTF-8 are few; text in a wide encoding has many, or is no valid UTF-8.
    if start.count(0) * 8 < len(start) and _is_utf8(_UNFINISHED.sub(b"", start)):
        return None
    best, most = None, 0
    for codec in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        try:
            text = codecs.getincrementaldecoder(codec)().decode(start)
        except UnicodeDecodeError:
            continue
        plain = len(text.encode("ascii", "ignore")) - text.count("\0")
        if plain > most and text.count("\0") * 8 < plain and ("\n" in text or plain * 8 > len(text)):
            best, most = codec, plain
    return best


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def _transcoded(chunks: Iterator[bytes], codec: str, name: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(codec)()
    line = 1
    try:
        for chunk in chunks:
            if data := decoder.decode(chunk).encode(errors="surrogatepass"):
                line += data.count(b"\n")
                yield data
        if data := decoder.decode(b"", final=True).encode(errors="surrogatepass"):
            yield data
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            before = error.object[: error.start].decode(codec, "replace")
            line += before.count("\n")
            if before:
                yield before.encode(errors="surrogatepass")
        raise InputError(
            f"{name}, line {line}: it is not valid {codec}: name the file's encoding with --encoding"
        ) from None


def _whole_characters(chunks: Iterator[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        data = rest + chunk
        unfinished = _UNFINISHED.search(data, max(0, len(data) - 3))
        cut = unfinished.start() if unfinished else len(data)
        rest = data[cut:]
        if cut:
            yield data[:cut]
    if rest:
        yield rest


def _utf8_or_windows(chunks: Iterator[bytes], name: str, note: Callable[[str], None]) -> Iterator[bytes]:
    """The first chunk that is not ASCII decides, however late it comes."""
    chunks = _whole_characters(chunks)
    line = 1
    windows = False
    for chunk in chunks:
        if not chunk.isascii():
            utf8_at = _first_utf8(chunk)
            if not windows and (utf8_at is not None or _is_utf8(chunk)):
                yield chunk
                yield from chunks
                return
            fault_at = utf8_at if utf8_at is not None else _first_foreign(chunk, closely=not windows)
            if fault_at is not None:
                if fault_at:  # the rows before the fault may be all that --limit asks for
                    yield chunk[:fault_at].decode("cp1252", "replace").encode()
                line += chunk.count(b"\n", 0, fault_at)
                raise _undecided(f"{name}, line {line}", mixed=utf8_at is not None)
            windows = True
            note(f"{name} is not UTF-8 and was read as Windows-1252; --encoding names another")
            chunk = chunk.decode("cp1252").encode()
        line += chunk.count(b"\n")
        yield chunk


def _first_utf8(chunk: bytes) -> int | None:
    for match in _MULTIBYTE.finditer(chunk):
        if not _BY_CHANCE.fullmatch(match[0]) and _is_utf8(match[0]):
            return match.start()
    return None


def _first_foreign(chunk: bytes, closely: bool) -> int | None:
    match = _FOREIGN.search(chunk)
    if match is None and closely:
        # Western words have an accent or two; in other alphabets whole words are high bytes.
        in_runs = sum(len(run) for run in _HIGH_RUN.findall(chunk) if len(set(run)) > 2)
        if in_runs * 2 > len(chunk.translate(None, _ASCII)):
            match = _HIGH_RUN.search(chunk)
    return match.start() if match else None


def _undecided(place: str, mixed: bool) -> InputError:
    if mixed:
        return InputError(
            f"{place}: it is UTF-8, but earlier lines are not: repair the file, or choose one with "
            "--encoding utf-8 or --encoding windows-1252"
        )
    return InputError(
        f"{place}: it is neither UTF-8 nor Windows-1252: name the file's encoding with --encoding "
        "(windows-1251, mac-roman, shift_jis, gb18030, ...)"
    )
