"""The short cuts for ordinary lines give what the standard library gives."""

import csv
import io
import json
import random

from tables.test_read_support import read, texts, write


def test_csv_lines_with_quotes(tmp_path):
    chance = random.Random(0)
    pieces = ["a", "é", ",", '"', '""', " ", '","']
    rows = [["".join(chance.choices(pieces, k=chance.randrange(3))) for _ in range(3)] for _ in range(3000)]
    rows = [row for row in rows if "a" in "".join(row)]
    file = io.StringIO()
    csv.writer(file).writerows([["id", "text", "more"], *rows])
    assert [list(row.cells.values()) for row in read(write(tmp_path, "in.csv", file.getvalue()))] == rows


def test_json_rows_are_the_same_when_no_column_is_kept(tmp_path):
    values = [
        "1.10",
        "-0",
        "1" * 30,
        "NaN",
        "null",
        "true",
        "[]",
        '["a"]',
        "{}",
        '"\\ud800"',
        '"a\tb"',
        '"\\u0000"',
    ]
    lines = [f'{{"text": {text}, "other": {other}}}' for text in [*values, '"a"'] for other in values]
    path = write(tmp_path, "in.jsonl", "\n".join([*lines, json.dumps("bare"), '{"Text": "b"}', "{", "{}"]))
    found = texts(path, keep_columns=(), skip_bad_rows=True)
    assert found == texts(path, skip_bad_rows=True)
    assert {"1.10", "-0", "1" * 30, "\ufffd", "a\tb", "bare", "b"} < set(found)
