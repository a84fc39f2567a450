"""Damaged files give rows or a clear error, and what is read is what another parser reads."""

import csv
import gzip
import io
import json
import random
from contextlib import closing

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from tables.test_read_qa import GOLD, generate
from tables.test_read_support import NER, TEXT, write

from memfit.errors import InputError
from memfit.models.weights import Weights
from memfit.tables.open import open_source
from memfit.tables.rows import BadRow, ReadOptions, Row
from support import tagged, texts

ROUNDS = pytest.mark.parametrize("rounds", [60, pytest.param(2000, marks=pytest.mark.slow)])
_SPLICES = [
    *(bytes([byte]) for byte in b'\0\t\n\r "\\,;|:#[]{}-.09eO\xff\xc3\x80'),
    *(b"\r\n", b"\n\n", b'""', b"\xef\xbb\xbf", b"\xff\xfe", b"\\ud800", b"\xed\xa0\x80", b"\xe2\x80\xa8"),
    *(b"null", b"true", b"NaN", b"-1", b"1e999", b"9" * 30, b"[]", b"{}", b"[" * 600, b"-DOCSTART-"),
]


def damage(chance, content):
    for _ in range(chance.choice([1, 1, 2, 5])):
        at = chance.randint(0, len(content))
        end = at + chance.choice([0, 0, 1, 1, 2, 9, 80])
        other = chance.randint(0, len(content))
        splice = chance.choice([b"", content[other : other + 30], *chance.choices(_SPLICES, k=4)])
        content = content[:at] if chance.random() < 0.05 else content[:at] + splice + content[end:]
    return content


def misplace(chance, value):
    """Still JSON, with one value of another kind, or gone."""
    if isinstance(value, dict | list) and value and chance.random() < 0.9:
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if chance.random() < 0.05:
            del value[key]
        else:
            value[key] = misplace(chance, value[key])
        return value
    return chance.choice([None, True, -1, -7, 0, 2**70, 1.5, "", "3", [], [[]], [None], [1], {}, {"a": 1}])


def sample(chance, format, folder):
    rows = [{"id": at, "text": texts.hostile(chance.random(), 6)} for at in range(8)]
    if format in ("squad", "mrqa", "tydi", "nq"):
        return generate(chance, format)[0]
    if format == "conll":
        line = chance.choice(["{word} {tag}", "{number}\t{word}\t{tag}", "{word} X Y {tag}"])
        return tagged.write_conll(folder / "made", tagged.sentences(6), line=line).read_text()
    if format == "csv":
        file = io.StringIO()
        writer = csv.DictWriter(file, ["id", "text"], delimiter=chance.choice(",;\t|"))
        writer.writeheader()
        writer.writerows(rows)
        return file.getvalue()
    if format == "json":
        return json.dumps(rows, indent=chance.choice([None, 1]))
    return "".join(f"{json.dumps(row) if format == 'jsonl' else row['text']}\n" for row in rows)


def rows_or_error(path, wanted, skip_bad_rows):
    """None for an error. The scan, on which resuming rests, must count what reading then gives."""
    try:
        with closing(open_source([path], ReadOptions(wanted, skip_bad_rows=skip_bad_rows))) as source:
            counted = source.scan(True).rows
            rows = list(source.read())
    except InputError as error:
        assert path.name in str(error) and len(str(error)) < 2000
        return None
    assert counted == len(rows)
    for row in rows:
        assert row.line >= 1
        if isinstance(row, BadRow):
            assert skip_bad_rows and row.reason
        elif isinstance(text := row.fields.get("text"), str):
            assert b"\0" not in text.encode()
    return rows


@ROUNDS
@pytest.mark.parametrize("format", ["txt", "csv", "jsonl", "json", "conll"])
def test_damaged_text_formats(tmp_path, format, rounds):
    outcomes = set()
    for seed in range(rounds):
        chance = random.Random(f"{format} {seed}")
        encoding = chance.choice([*["utf-8"] * 5, "utf-8-sig", "utf-16", "cp1252"])
        content, name = sample(chance, format, tmp_path).encode(encoding, "replace"), f"{seed}.{format}"
        if chance.random() < 0.1:
            content, name = gzip.compress(content, mtime=0), f"{name}.gz"
        path = write(tmp_path, name, damage(chance, content))
        rows = rows_or_error(path, NER if format == "conll" else TEXT, chance.random() < 0.5)
        outcomes.add(rows is None)
        if rows and name.endswith(".jsonl") and encoding == "utf-8":
            assert_as_json_reads(path, rows)
    assert outcomes == {True, False}


def assert_as_json_reads(path, rows):
    lines = path.read_bytes().replace(b"\r\n", b"\n").split(b"\n")
    if all(line.isascii() and b"\r" not in line and b"\0" not in line for line in lines):
        assert [row.line for row in rows] == [at for at, line in enumerate(lines, 1) if line.strip()], path
        for row in rows:
            if isinstance(row, Row) and not row.replaced:
                text = json.loads(lines[row.line - 1], strict=False).get("text")
                assert row.fields["text"] == text or not isinstance(text, str), path


@ROUNDS
@pytest.mark.parametrize("format", ["squad", "mrqa", "tydi", "nq"])
def test_damaged_questions(tmp_path, format, rounds):
    outcomes = set()
    for seed in range(rounds):
        chance = random.Random(f"{format} {seed}")
        text = sample(chance, format, tmp_path)
        if seed % 2:
            content = damage(chance, text.encode())
        else:
            records = [text] if format == "squad" or text[0] == "[" else text.strip().split("\n")
            values = [misplace(chance, json.loads(record)) for record in records if record.strip()]
            content = "\n".join(map(json.dumps, values))
        rows = rows_or_error(write(tmp_path, f"{seed}.json", content), GOLD, chance.random() < 0.7)
        outcomes.add(rows is None)
        for row in rows or ():
            if isinstance(row, Row) and (answer := row.fields["answer"]) and answer.start != -1:
                assert 0 <= answer.start <= answer.end <= len(row.fields["context"]), seed
    assert outcomes == {True, False}


@ROUNDS
def test_damaged_safetensors_headers(tmp_path, rounds):
    numbers = np.random.default_rng(0)
    tensors = {f"t{at}": numbers.random((at + 1, 3)).astype(kind) for at, kind in enumerate("fef")}
    whole, accepted = safetensors.numpy.save(tensors, {"format": "pt"}), 0
    data_at = 8 + int.from_bytes(whole[:8], "little")
    for seed in range(5 * rounds):
        chance, header = random.Random(seed), whole[8:data_at]
        if seed % 3 == 0:
            header = json.dumps(misplace(chance, json.loads(header))).encode()
        elif seed % 3 == 1:
            header = damage(chance, header)
        content = len(header).to_bytes(8, "little") + header + whole[data_at:]
        path = write(tmp_path, "m.safetensors", damage(chance, content) if seed % 3 == 2 else content)
        try:
            with closing(Weights([path])) as weights:
                found = {name: weights.read(name, values.shape) for name, values in tensors.items()}
        except InputError as error:
            assert path.name in str(error)
            continue
        accepted += 1
        try:
            wanted = safetensors.numpy.load(path.read_bytes())
        except safetensors.SafetensorError:  # stricter about what no tensor's values depend on
            wanted = tensors
        for name, values in found.items():
            np.testing.assert_array_equal(values, wanted[name].astype("f"), f"seed {seed}")
    assert accepted
