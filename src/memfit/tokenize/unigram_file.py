"""Reads a Unigram `tokenizer.json` a block of pieces at a time. The unusual is left to `tokenizers`.

Unusual means byte fallback, no unknown token, a very long piece, a pre-tokenizer other than `Metaspace`, a
post-processor that trims offsets, or an added token of one character that is white space or in a piece.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray
from tokenizers import Tokenizer

from memfit.memory.sizes import KIB, MIB
from memfit.tokenize.prefixes import PrefixCounter

WORD_START = "▁"
_LONGEST_PIECE = 64
_BLOCK_BYTES = 32 * KIB
_MOST_SETTINGS_BYTES = 1 * MIB  # before the pieces, and after them

_VOCABULARY = re.compile(rb'"vocab"\s*:\s*([\[{])')
_CHARACTER_MAP = re.compile(rb'("precompiled_charsmap"\s*:\s*")[A-Za-z0-9+/=]+')
_NUMERAL = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"\s*,\s*([-+.\deE]+)')
# What follows an entry, though a piece may look the same: the end of the list, or a comma.
_LAST_END, _INNER_END = re.compile(rb"\](?=\s*(\]))"), re.compile(rb"\]\s*(,)")
_TAIL_BYTES, _MOST_TRIES = 4 * KIB, 256


@dataclass(frozen=True)
class PieceBlock:
    codes: NDArray[np.uint32]  # the pieces' characters, end to end
    lengths: NDArray[np.intp]
    scores: Callable[[], NDArray[np.float64]]  # a scan does without them

    @classmethod
    def of(cls, pieces: Sequence[str], scores: Callable[[], NDArray[np.float64]]) -> "PieceBlock":
        codes = np.frombuffer("".join(pieces).encode("utf-32-le"), "<u4")
        return cls(codes, np.fromiter(map(len, pieces), np.intp, len(pieces)), scores)


@dataclass(frozen=True)
class UnigramFile:
    path: Path
    start: int  # of the first entry
    rest: bytes  # of the file, after the last
    settings: dict[str, Any]  # all of the file but the pieces, and the normalizer's large table
    alphabet: str  # the characters that pieces have
    pieces: int
    characters: int  # of all the pieces
    prefixes: int  # distinct ones, to within 1%
    byte_prefixes: int  # at least as many as there are in UTF-8, of which `tokenizers` makes its trie
    longest: int

    @property
    def settings_bytes(self) -> int:
        return self.start

    @property
    def has_usual_pieces(self) -> bool:
        """Whether they are short enough for `unigram.py`, and none has the NUL that the word cache adds."""
        return 0 < self.longest <= _LONGEST_PIECE and self.takes_as_added("\0")

    def whole_settings(self) -> dict[str, Any]:
        with self.path.open("rb") as file:
            settings: dict[str, Any] = _parse(file.read(self.start) + self.rest)
        return settings

    def blocks(self) -> Iterator[PieceBlock]:
        return iter(_Entries(self.path, self.start))

    @property
    def splits_as_usual(self) -> bool:
        """Whether the file's own pre-tokenizer is one that `CompactTokenizer` stands in for."""
        step = self.settings.get("pre_tokenizer")
        if isinstance(step, dict) and step.get("type") == "Sequence":
            match step.get("pretokenizers"):
                case [{"type": "WhitespaceSplit"}, last] | [last]:
                    step = last
        usual = {"add_prefix_space": True, "prepend_scheme": "always", "split": True}
        needed = usual | {"type": "Metaspace", "replacement": WORD_START}
        return isinstance(step, dict) and all((usual | step).get(key) == needed[key] for key in needed)

    def takes_as_added(self, content: str) -> bool:
        """Whether an added token could be told from the characters of the text."""
        return len(content) != 1 or not (content.isspace() or content in self.alphabet)


def scan_unigram(path: Path) -> UnigramFile | None:
    """None unless it is a well-formed Unigram tokenizer whose model `unigram.py` reproduces exactly."""
    if (start := _find_pieces(path)) is None:
        return None
    entries = _Entries(path, start)
    try:
        counts = count_pieces(entries)
        with path.open("rb") as file:
            settings = _parse(_CHARACTER_MAP.sub(rb"\1", file.read(start)) + entries.rest)
    except (ValueError, RecursionError):
        return None
    found = UnigramFile(path, start, entries.rest, settings, *counts)
    if not (found.has_usual_pieces and _is_plain(found.settings, found.pieces)):
        return None
    added = [token["content"] for token in found.settings.get("added_tokens", ())]
    return found if all(map(found.takes_as_added, added)) else None


def _find_pieces(path: Path) -> int | None:
    with path.open("rb") as file:
        key = _VOCABULARY.search(file.read(_MOST_SETTINGS_BYTES))
    return key.end() if key and key[1] == b"[" else None


def count_pieces(blocks: Iterable[PieceBlock]) -> tuple[str, int, int, int, int, int]:
    prefixes, seen = PrefixCounter(), np.zeros(0x110000, bool)
    seen[ord(WORD_START)] = True
    pieces = characters = longest = 0
    for block in blocks:
        pieces, characters = pieces + len(block.lengths), characters + len(block.codes)
        longest = max(longest, int(block.lengths.max()))
        prefixes.add(block.codes, block.lengths, whole=True)
        seen[block.codes] = True
    alphabet = np.flatnonzero(seen).astype("<u4").tobytes().decode("utf-32-le")
    return alphabet, pieces, characters, prefixes.count(), prefixes.count_in_bytes(), longest


def _parse(data: bytes) -> Any:
    """Not by orjson, whose buffers would double what a scan takes. NaN and Infinity are not JSON."""
    return json.loads(data.decode(), parse_constant=int)


def _is_plain(settings: Any, pieces: int) -> bool:
    if not (isinstance(settings, dict) and isinstance(model := settings.get("model"), dict)):
        return False
    usual = {"type": "Unigram", "byte_fallback": False}
    unknown = model.get("unk_id")
    # The other kinds move offsets by how a token is spelled.
    framing = settings.get("post_processor") or {"type": "TemplateProcessing"}
    return (
        usual | model == usual | {"vocab": [], "unk_id": unknown}
        and type(unknown) is int
        and 0 <= unknown < pieces
        and isinstance(added := settings.get("added_tokens", []), list)
        and all(isinstance(token, dict) and isinstance(token.get("content"), str) for token in added)
        and isinstance(framing, dict)
        and framing.get("type") in ("TemplateProcessing", "BertProcessing")
    )


class _Entries:
    """Raises `ValueError` for anything but a list of [piece, score]."""

    def __init__(self, path: Path, start: int) -> None:
        self._path, self._start = path, start
        self.rest = b""  # the file from the list's closing bracket on, once that is reached

    def __iter__(self) -> Iterator[PieceBlock]:
        with self._path.open("rb") as file:
            file.seek(self._start)
            unread = b""
            while not self.rest:
                unread += file.read(_BLOCK_BYTES)
                entries, end = _whole_entries(unread)
                source, unread = unread[: end.start() + 1], unread[end.end(1) :]
                if end[1] == b"]":
                    self.rest = b"]" + unread + file.read(_MOST_SETTINGS_BYTES)
                    if file.read(1):
                        raise ValueError("too much follows its list of pieces")
                if set(map(type, entries)) != {list} or set(map(len, entries)) != {2}:
                    raise ValueError("its entries are not pairs")
                pieces, scores = zip(*entries, strict=True)
                if set(map(type, pieces)) != {str} or not set(map(type, scores)) <= {int, float}:
                    raise ValueError("its entries are not a piece and a score")
                yield PieceBlock.of(pieces, partial(_read_scores, source))


def _read_scores(source: bytes) -> NDArray[np.float64]:
    """As `tokenizers` reads them: a quarter are a bit off the nearest float, and that decides ties."""
    entries = b'[["",%b]]' % b'],["",'.join(_NUMERAL.findall(source))
    model = Tokenizer.from_str(f'{{"model":{{"type":"Unigram","vocab":{entries.decode()}}}}}')
    return np.array([score for _, score in orjson.loads(model.to_str())["model"]["vocab"]], np.float64)


def _whole_entries(data: bytes) -> tuple[list[Any], re.Match[bytes]]:
    """The entries that `data` starts with, and their end. What stops inside a piece does not parse."""
    inner = list(_INNER_END.finditer(data, max(0, len(data) - _TAIL_BYTES)))
    for end in islice(chain(_LAST_END.finditer(data), reversed(inner)), _MOST_TRIES):
        with suppress(json.JSONDecodeError):
            return _parse(b"[%b]" % data[: end.start() + 1]), end
    raise ValueError("its list of pieces is malformed")
