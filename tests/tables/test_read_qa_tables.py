"""Tables with an `answers` column."""

import json
import random

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tables.test_read_support import QA, read, write

from memfit.errors import InputError
from memfit.tables.answers import located, wanted_with_answers
from memfit.tables.open import open_source
from memfit.tables.rows import Answer, ReadOptions

GOLD = wanted_with_answers(*QA[0])
CONTEXT = '😀 it\'s "Ghent", not Ghent'
GIVEN = [[("Ghent", 20), ("not", 16)], [], [("it's \"", 2)], [("Ghent", 9)], [("Paris", 0)]]
EXPECTED = [
    Answer("span", 20, 25),
    Answer("none"),
    Answer("span", 2, 8),
    Answer("span", 8, 13, mismatched=True),
    Answer("span", mismatched=True),
]


def as_columns(answers):
    return {"text": [text for text, _ in answers], "answer_start": [start for _, start in answers]}


def as_list(answers):
    return [{"text": text, "answer_start": start} for text, start in answers]


def answers_of(source, **options):
    return [row.fields.get("answer") for row in read(source, wanted=GOLD, **options)]


def jsonl(folder, *answers, context=CONTEXT):
    rows = [{"question": "q", "context": context} | given for given in answers]
    return write(folder, "in.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize("keep_columns", [None, ()])
@pytest.mark.parametrize("shape", [as_columns, as_list])
def test_every_kind_of_table(shape, keep_columns, tmp_path):
    rows = [{"question": "q", "context": CONTEXT, "answers": shape(given)} for given in GIVEN]
    table, frame = pa.Table.from_pylist(rows), pd.DataFrame(rows)
    (tmp_path / "parts").mkdir()
    pq.write_table(table, tmp_path / "parts/0.parquet")
    with pa.ipc.new_stream(tmp_path / "in.arrow", table.schema) as writer:
        writer.write_table(table)
    for source in (
        jsonl(tmp_path, *rows),
        write(tmp_path, "in.json", json.dumps(rows, indent=2)),
        write(tmp_path, "json.csv", frame.assign(answers=frame.answers.map(json.dumps)).to_csv()),
        write(tmp_path, "printed.csv", frame.to_csv()),
        write(tmp_path, "arrays.tsv", (table.to_pandas() if shape is as_columns else frame).to_csv(sep="\t")),
        tmp_path / "parts/0.parquet",
        tmp_path / "parts",
        tmp_path / "in.arrow",
        table,
        frame,
        table.to_pandas(),
    ):
        assert answers_of(source, keep_columns=keep_columns) == EXPECTED


def test_a_note_names_the_first_mismatch(tmp_path):
    source = open_source(
        [jsonl(tmp_path, *({"answers": as_list(given)} for given in GIVEN))], ReadOptions(GOLD)
    )
    source.scan(need_columns=False)
    list(source.read())
    (note,) = source.notes
    assert "in.jsonl, line 4: the answer to 'q'" in note


def test_answers_are_optional_in_every_row(tmp_path):
    late = jsonl(tmp_path, *[{}] * 100, {"Answers": as_list(GIVEN[0])}, {"answers": None})
    assert answers_of(late) == [None] * 100 + [EXPECTED[0], None]
    assert answers_of(jsonl(tmp_path, {}, context="longer than the sample " * 9000)) == [None]
    assert answers_of(write(tmp_path, "in.csv", "question,context\nq,c\n")) == [None]
    assert answers_of(write(tmp_path, "in.csv", "question,context,answers\nq,c,\n")) == [None]


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ({"text": "Ghent", "answer_start": "20"}, Answer("span", 20, 25)),
        ([{"text": "Ghent", "answer_start": 20.0}], Answer("span", 20, 25)),
        ([{"text": "", "answer_start": -1}], Answer("none")),
        ([{"text": "Ghent", "answer_start": -5}], Answer("span", 8, 13, mismatched=True)),
        ([{"text": "Ghent", "answer_start": 10**30}], Answer("span", 20, 25, mismatched=True)),
        (["Ghent"], Answer("span", 8, 13, mismatched=True)),
    ],
)
def test_loose_spellings(answers, expected, tmp_path):
    assert answers_of(jsonl(tmp_path, {"answers": answers})) == [expected]


def test_cleaning_the_context_moves_nothing(tmp_path):
    path = jsonl(tmp_path, {"answers": as_list([("b\0\ud800", 2)])}, context="\0\udc00b\0\ud800")
    assert answers_of(path) == [Answer("span", 2, 5)]


@pytest.mark.parametrize(
    "answers",
    [
        "Ghent",
        "[print('run')]",
        7,
        [7],
        {"spans": []},
        {"text": ["a", "b"], "answer_start": [0]},
        [{"text": ["a"], "answer_start": 0}],
        [{"text": "a", "answer_start": 1.5}],
        [{"text": "a", "answer_start": True}],
    ],
)
def test_other_shapes_are_bad_rows(answers, tmp_path, capsys):
    with pytest.raises(InputError, match=r"in.jsonl, line 2: .*answer"):
        answers_of(jsonl(tmp_path, {}, {"answers": answers}))
    assert not capsys.readouterr().out


def test_the_nearest_occurrence_against_brute_force():
    chance = random.Random(0)
    for _ in range(2000):
        context, text = ("".join(chance.choices("ab", k=chance.randint(1, most))) for most in (20, 4))
        start = chance.randint(-3, 24)
        places = [at for at in range(len(context)) if context[at : at + len(text)] == text]
        best = min(places, key=lambda at: abs(at - start), default=-1)
        end = best + len(text) if places else -1
        assert located(context, text, start) == Answer("span", best, end, start not in places)
