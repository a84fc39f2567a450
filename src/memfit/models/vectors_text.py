"""Reads a GloVe, word2vec or fastText text file of any size into the form that `vectors.py` looks up."""

import json
import os
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
from numpy.typing import NDArray

from memfit.errors import InputError
from memfit.job.atomic import replacing, write_atomically
from memfit.job.cloud.urls import is_url, parse_url
from memfit.memory.sizes import KIB, MIB
from memfit.models.saving import header
from memfit.models.vectors import SLOT, find_slot, key_of, vectors_config
from memfit.tables.formats.text_input import UNDECODED, TextInput, TooLong
from memfit.tables.streams import InputFile

_MAX_LINE_BYTES, _HEADER_BYTES, _SAMPLE_LINES = 128 * KIB, 512, 200
_COUNTS = re.compile(rb"\s*(\d+)\s+(\d+)\s*\Z")
_LARGEST = float(np.finfo(np.float16).max)
_WHAT = "a word and its numbers on each line, with spaces between them"
_WORKING_BYTES = 8 * MIB


def is_one_file(model: str) -> bool:
    """Whether MODEL names a file, as only word vectors may."""
    if not is_url(model):
        return Path(model).expanduser().is_file()
    from memfit.models.in_bucket import is_one_object

    return is_one_object(model)


class VectorsText:
    """Making this reads only the file's first lines; one in a bucket is copied to the disk."""

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, str(path)
        if is_url(path):
            from memfit.models.in_bucket import copy_file

            self._copy = copy_file(path)
            self.path, self.name = self._copy.path / path.name, str(parse_url(path))
        # word2vec cuts long words in the middle of a character. Such words match nothing.
        self._text = TextInput(InputFile(self.name, self.path), None, patient=True, lenient=True)
        sample = self._text.sample
        self._stated_rows = None
        self.buffer_bytes = self._text.buffer_bytes + _WORKING_BYTES
        lines = [line for line in islice(sample.lines(), _SAMPLE_LINES) if line.strip()]
        if lines and (counts := _COUNTS.match(lines[0])):
            self._stated_rows, self.width = int(counts[1]), int(counts[2])
            if b"\0" in sample.data or len(lines) < 2 or _numbers(lines[1].split()[-1:]) is None:
                raise InputError(
                    f"{self.name} has no vectors as text. If it is word2vec's binary format, convert it, "
                    "as with gensim's `save_word2vec_format(FILE, binary=False)`"
                )
        else:
            self.width = len(lines[0].split()) - 1 if lines else 0
            if not self.width or _numbers(lines[0].split()[1:]) is None:
                raise InputError(
                    f"{self.name} is a file, but not of word vectors ({_WHAT}). MODEL comes first, "
                    "and is a model's folder, a hub name, or a GloVe or word2vec text file"
                )
        if not self.width:
            raise InputError(f"{self.name}, line 1: the header says that the vectors have 0 dimensions")

    def estimate_rows(self) -> int:
        if self._stated_rows is not None:
            return self._stated_rows
        rows = sum(1 for _ in islice(self._entries(), 20 * _SAMPLE_LINES))
        return rows * self.path.stat().st_size // max(self._text.bytes_read, 1)

    def disk_bytes(self, rows: int) -> int:
        return rows * (2 * self.width + 2 * SLOT.size + 8)

    def convert(self, folder: Path, show: Callable[[int], None]) -> None:
        """config.json is written last, so a folder that has it is whole."""
        with (
            replacing(folder / "model.safetensors", folder / "unfinished") as file,
            TemporaryFile(dir=folder) as keys,
        ):
            file.write(bytes(_HEADER_BYTES + 2 * self.width))
            rows, undecoded, not_ascii = 1, 0, 0
            for word, vector in self._entries():
                file.write(vector.astype("<f2").data)
                keys.write(key_of(word).to_bytes(8, "little"))
                rows += 1
                undecoded += UNDECODED in word
                not_ascii += not word.isascii()
                if rows % 4096 == 0:
                    show(rows)
            if undecoded > 1 and 2 * undecoded > not_ascii:
                raise InputError(
                    f"{self.name} is not UTF-8: convert it, as with iconv -f windows-1252 -t utf-8"
                )
            if self._stated_rows not in (None, rows - 1):
                raise InputError(
                    f"{self.name} has {rows - 1:,} vectors, and its first line says {self._stated_rows:,}: "
                    "download it again, or if you cut it short, delete that line"
                )
            start, slots = file.tell(), 2 * rows
            file.truncate(start + slots * SLOT.size)
            file.seek(0)
            shapes = {"vectors": ("F16", (rows, self.width)), "index": ("U64", (slots, 2))}
            file.write(header(shapes, _HEADER_BYTES))
            file.flush()
            keys.seek(0)
            with open(file.name, "r+b", buffering=0) as index:
                for row in range(1, rows):
                    key = int.from_bytes(keys.read(8), "little")
                    offset, earlier = find_slot(index.fileno(), start, slots, key)
                    if not earlier:  # of a word that is listed twice, the first vector counts
                        os.pwrite(index.fileno(), SLOT.pack(key, row), offset)
        write_atomically(folder / "config.json", json.dumps(vectors_config(rows, self.width)).encode())

    def _entries(self) -> Iterator[tuple[bytes, NDArray[np.float64]]]:
        counts_ahead = self._stated_rows is not None
        for number, line in enumerate(self._text.lines(_MAX_LINE_BYTES), 1):
            place = f"{self.name}, line {number}"
            if isinstance(line, TooLong):
                raise InputError(f"{place} is too long: the file should have {_WHAT}")
            if not (cells := bytes(line).split()):
                continue
            if counts_ahead:
                counts_ahead = False
                continue
            # GloVe has words with spaces in them, such as ". . .", and fastText one that is a space.
            parts, vector = cells[: -self.width], _numbers(cells[-self.width :])
            too_few = len(cells) < self.width + (not line[:1].isspace())
            if (
                vector is None
                or too_few
                or (len(parts) > 1 and _numbers(parts[-1:]) is not None and b"." in parts[-1])
            ):
                raise InputError(
                    f"{place} is not a word and {self.width} numbers, as the lines before it are: repair it"
                )
            if not np.abs(vector).max() <= _LARGEST:
                raise InputError(f"{place} has a number that is NaN or beyond ±{_LARGEST:.0f}: repair it")
            yield b" ".join(parts), vector


def _numbers(cells: list[bytes]) -> NDArray[np.float64] | None:
    try:
        return np.fromiter(map(float, cells), np.float64, len(cells))
    except ValueError:
        return None
