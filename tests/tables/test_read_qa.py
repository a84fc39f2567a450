"""The published question-answering formats, against answers that are planted in random texts."""

import gzip
import io
import json
import random
import sys

import pyarrow as pa
import pytest
from tables.test_read_support import QA, read, write

from memfit.errors import InputError
from memfit.tables.answers import wanted_with_answers
from memfit.tables.formats import qa_records, text_input
from memfit.tables.open import open_source
from memfit.tables.rows import Answer, BadRow, InputColumn, ReadOptions, Row

GOLD = wanted_with_answers(*QA[0])
WORDS = [
    "a",
    "the",
    "é",
    "中文",
    "😀",
    '"',
    "\\",
    '\\"',
    "{",
    "}",
    "},",
    "}]",
    "[",
    "]",
    ":",
    "<P>",
    "\n",
    "\xa0",
]


def words(chance, most):
    return chance.choices(WORDS, k=chance.randint(1, most))


def span(chance, tokens):
    """In tokens, then in characters."""
    first = chance.randrange(len(tokens))
    last = chance.randint(first + 1, min(first + 5, len(tokens)))
    start = sum(len(token) + 1 for token in tokens[:first])
    return (first, last), (start, start + len(" ".join(tokens[first:last])))


def paragraph(chance, format, expected):
    tokens = words(chance, 60)
    context, entries = " ".join(tokens), []
    for _ in range(chance.randrange(4)):
        question, (start, end) = " ".join(words(chance, 5)), span(chance, tokens)[1]
        text, possible = context[start:end], chance.random() < 0.8
        entry = {"question": question, "is_impossible": not possible}
        if format == "squad":
            entry["id"] = f"q{len(expected)}"
            entry["answers" if possible else "plausible_answers"] = [{"text": text, "answer_start": start}]
        else:
            entry |= {"qid": f"q{len(expected)}", "answers": [text] * possible}
            entry["detected_answers"] = [{"text": text, "char_spans": [[start, end - 1]]}] * possible
        entries.append(entry)
        answer = Answer("span", start, end) if possible else Answer("none")
        expected.append((f"q{len(expected)}", question, context, answer))
    extra = {"context_tokens": [[token, 0] for token in tokens]} if format == "mrqa" else {}
    return {"context": context, "qas": entries} | extra


def article(chance, format, expected):
    tokens = words(chance, chance.choice([5, 900]))
    context, question = " ".join(tokens), " ".join(words(chance, 5))
    kind = chance.choice(["span", "passage", "yes", "no", "none"])
    short, long = span(chance, tokens), span(chance, tokens)

    def place(found, given):
        if format != "tydi":
            return dict(zip(("start_token", "end_token"), found[0] if given else (-1, -1), strict=True))
        offsets = [len(context[:at].encode()) if given else -1 for at in found[1]]
        return dict(zip(("plaintext_start_byte", "plaintext_end_byte"), offsets, strict=True))

    def annotation(kind):
        made = {
            "annotation_id": 2**64 - 1,
            "yes_no_answer": kind.upper() if kind in ("yes", "no") else "NONE",
        }
        if format == "tydi":
            passage = {"candidate_index": -1 if kind == "none" else 1}
            return made | {"minimal_answer": place(short, kind == "span"), "passage_answer": passage}
        shorts = [place(short, True), place(long, True)] * (kind == "span")
        return made | {"short_answers": shorts, "long_answer": place(long, kind != "none")}

    vaguer = chance.choices(["none", "none" if kind == "none" else "passage"], k=chance.choice([0, 4]))
    id_ = chance.randrange(-(2**63), 2**64)
    record = {"example_id": id_, "question_text": question}
    record["annotations"] = [annotation(each) for each in (*vaguer[:2], kind, *vaguer[2:])]
    if format == "tydi":
        record["document_plaintext"] = context
        record["passage_answer_candidates"] = [place(short, True), place(long, True)]
    elif format == "nq":
        record["document_text"] = context
    else:
        record["document_html"] = context * 3
        record["document_tokens"] = [{"token": token, "html_token": False} for token in tokens]
    offsets = () if kind == "none" else (short if kind == "span" else long)[1]
    expected.append((str(id_), question, context, Answer(kind, *offsets)))
    return record


def generate(chance, format):
    """A file's text; and each question's id, text, context and answer."""
    expected = []
    style = {"ensure_ascii": chance.random() < 0.5, "sort_keys": chance.random() < 0.5}
    if format == "squad":
        data = []
        for _ in range(4):
            title = f"from q{len(expected)}"
            data.append(
                {"title": title, "paragraphs": [paragraph(chance, format, expected) for _ in range(3)]}
            )
        return json.dumps(
            {"version": "v2.0", "data": data}, indent=chance.choice([None, 1]), **style
        ), expected
    records = [(paragraph if format == "mrqa" else article)(chance, format, expected) for _ in range(6)]
    if chance.random() < 0.2:
        return json.dumps(records, indent=1, **style), expected
    if format == "mrqa" and chance.random() < 0.5:
        records.insert(0, {"header": {"dataset": "Made up", "split": "dev"}})
    end = chance.choice(["\n", "\r\n", "\n\n"])
    return end.join(json.dumps(record, **style) for record in records) + chance.choice(["", end]), expected


def gold(*inputs, **options):
    return [
        (row.cells["id"], *row.fields.values()) if isinstance(row, Row) else row.reason
        for row in read(*inputs, wanted=GOLD, **options)
    ]


def squad(*paragraphs, **others):
    return json.dumps({"data": [{"paragraphs": list(paragraphs), **others}]})


def asked(context, *questions):
    return {"context": context, "qas": [{"id": text, "question": text, "answers": []} for text in questions]}


FORMATS = ["squad", "mrqa", "tydi", "nq", "nq-original"]


@pytest.mark.parametrize("format", FORMATS)
def test_planted_answers_are_found_however_the_file_is_cut(format, tmp_path, monkeypatch):
    chance = random.Random(format)
    for _ in range(24):
        text, expected = generate(chance, format)
        monkeypatch.setattr(text_input, "CHUNK_BYTES", chance.choice([7, 301, 16 << 10]))
        monkeypatch.setattr(qa_records, "SMALL_COST_BYTES", chance.choice([0, 30_000, 512 << 10]))
        assert gold(write(tmp_path, "in.json", text)) == expected


@pytest.mark.parametrize("format", FORMATS)
def test_compressed_piped_and_named(format, tmp_path, monkeypatch):
    text, expected = generate(random.Random(1), format)
    zstd = pa.Codec("zstd").compress(text.encode(), asbytes=True)
    assert gold(write(tmp_path, "a.jsonl.gz", gzip.compress(text.encode()))) == expected
    assert gold(write(tmp_path, "a.zst", zstd)) == expected
    assert gold(write(tmp_path, "a.txt", text), input_format=format.partition("-")[0]) == expected
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert gold("-") == expected


@pytest.mark.parametrize("format", FORMATS)
def test_limit_shard_skip_scan_and_estimate(format, tmp_path):
    text, expected = generate(random.Random(2), format)
    path = write(tmp_path, "in.json", text)
    assert gold(path, path, limit=9, shard=(1, 2), skip=1) == (expected * 2)[:9][1::2][1:]
    source = open_source([path], ReadOptions(GOLD, keep_columns=("answers", "id")))
    assert source.estimate_rows() == len(expected)
    scan = source.scan(need_columns=True)
    assert (scan.rows, list(scan.columns)) == (len(expected), ["answers", "id"])
    for row in read(path, wanted=GOLD):
        answer, listed = row.fields["answer"], row.cells["answers"]
        if answer.kind == "span":
            first = row.fields["context"][answer.start : answer.end], answer.start
            assert (listed["text"][0], listed["answer_start"][0]) == first
        else:
            assert listed == {"text": [], "answer_start": []}


@pytest.mark.parametrize("format", FORMATS)
def test_damage_gives_bad_rows_or_a_clear_error(format, tmp_path, monkeypatch):
    chance = random.Random(format)
    files = [generate(chance, format)[0].encode() for _ in range(4)]
    noticed = 0
    for _ in range(60):
        data = chance.choice(files)
        at = data.index(b":", chance.randrange(data.rindex(b":"))) + chance.randrange(-3, 4)
        damage = chance.choice([b"", b'"', b"{", b"]", b"-", b"9", b"\xff", b"\\", b'null,"x":', b'[],"x":'])
        path = write(tmp_path, "in.json", data[:at] + damage + data[at + (not damage) :])
        monkeypatch.setattr(qa_records, "SMALL_COST_BYTES", chance.choice([0, 256 << 10]))
        try:
            rows = read(path, wanted=GOLD, skip_bad_rows=True, input_format=format.partition("-")[0])
        except InputError as error:
            assert "in.json, line " in str(error)
            noticed += 1
            continue
        noticed += any(isinstance(row, BadRow) for row in rows)
        for row in rows:
            if isinstance(row, Row) and (answer := row.fields["answer"]):
                assert -1 <= answer.start <= answer.end <= len(row.fields["context"])
    assert noticed > 10


def test_a_document_that_is_cut_anywhere_is_refused(tmp_path):
    text = squad(asked("a } b", "one", "two"), asked("c", "three"), title="T")
    for size in range(1, len(text)):
        with pytest.raises(InputError, match=r"line 1: .*cut short"):
            gold(write(tmp_path, "in.json", text[:size]), input_format="squad", skip_bad_rows=True)


def test_questions_share_their_context_and_their_articles_title(tmp_path):
    article = {"title": "T", "paragraphs": [asked("long " * 20_000, "one", "two")]}
    one, two = read(write(tmp_path, "in.json", json.dumps({"data": [article]})), wanted=GOLD)
    assert one.fields["context"] is two.fields["context"]
    assert one.cells["title"] == two.cells["title"] == "T"


@pytest.mark.parametrize("is_piped", [False, True])
def test_a_title_that_comes_after_its_paragraphs_is_kept(tmp_path, monkeypatch, is_piped):
    long = {"paragraphs": [asked("word " * 500_000, "one")]}
    short = {"paragraphs": [asked("text", "two", "three")]}
    articles = [long | {"title": "A"}, {"title": "B"} | short, short, short | {"title": "D"}]
    path = write(tmp_path, "in.json", json.dumps({"data": articles}))
    with open(path) as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        rows = read("-" if is_piped else path, wanted=GOLD)
    assert [row.cells["title"] for row in rows] == ["A", "B", "B", None, None, "D", "D"]


def test_a_late_title_that_a_stream_has_passed_is_refused(tmp_path, monkeypatch):
    short = {"paragraphs": [asked("text", "one")]}
    path = write(tmp_path, "in.json", json.dumps({"data": [{"title": "A"} | short, short | {"title": "B"}]}))
    with open(path) as stdin, pytest.raises(InputError, match="in article 2, the 'title' comes after"):
        monkeypatch.setattr("sys.stdin", stdin)
        read("-", wanted=GOLD)


def test_misnamed_answers_under_data_are_refused(tmp_path):
    flat = {"question": "q", "context": "a b", "answer_text": "b"}
    with pytest.raises(InputError, match="has 'answer_text' but no column 'answers'"):
        gold(write(tmp_path, "in.json", json.dumps({"data": [flat]})))


def test_errors_name_the_article_and_the_question(tmp_path):
    broken = asked("text", "one", "two", "three")
    del broken["qas"][1]["question"]
    path = write(tmp_path, "in.json", squad(asked("text", "zero"), broken, 7))
    place = r"in.json, row 3: in article 1, paragraph 2, question 2 \(id two\), it has no 'question'"
    with pytest.raises(InputError, match=place):
        gold(path)
    kinds = [type(row) for row in read(path, wanted=GOLD, skip_bad_rows=True)]
    assert kinds == [Row, Row, BadRow, Row, BadRow]


def test_a_context_over_the_limit_costs_only_its_own_questions(tmp_path):
    path = write(tmp_path, "in.json", squad(asked("x" * 9000, "one", "two"), asked("short", "three")))
    one, two, three = gold(path, max_row_bytes=8192, skip_bad_rows=True)
    assert "(id one), the row is over the limit of 8 KiB" in one
    assert "(id two)" in two
    assert three == ("three", "three", "short", Answer("none"))


def test_each_question_has_the_size_of_its_record(tmp_path):
    path = write(tmp_path, "in.json", squad(asked("short", "one"), asked("x" * 90_000, "two", "three")))
    one, two, three = (row.size_bytes for row in read(path, wanted=GOLD))
    assert one < 1000 and 90_000 < two == three < 91_000
    assert gold(path, max_row_bytes=two) == gold(path)


def test_a_broken_long_line_costs_only_itself(tmp_path):
    good = json.dumps({"question_text": "q", "document_html": "x" * 300_000, "document_text": "a b"})
    path = write(tmp_path, "in.jsonl", "\n".join([good, good[:290_000], good + good, good]))
    rows = read(path, wanted=GOLD, skip_bad_rows=True)
    assert [(row.line, type(row)) for row in rows] == [(1, Row), (2, BadRow), (3, BadRow), (4, Row)]
    assert rows[0].fields == {"question": "q", "context": "a b", "answer": None}


def tydi(start, end):
    minimal = {"plaintext_start_byte": start, "plaintext_end_byte": end}
    annotation = {"minimal_answer": minimal, "passage_answer": {"candidate_index": -1}}
    return {"question_text": "q", "document_plaintext": "aé中b", "annotations": [annotation]}


def nq(start, end):
    annotation = {"short_answers": [], "long_answer": {"start_token": start, "end_token": end}}
    tokens = [{"token": '<Td colspan="2">'}, {"token": "b"}]
    return {"question_text": "q", "document_tokens": tokens, "annotations": [annotation]}


def mrqa(text, first, last):
    detected = [{"text": text, "char_spans": [[first, last]]}]
    return {"context": "An IFN-signature in Ghent", "qas": [{"question": "q", "detected_answers": detected}]}


@pytest.mark.parametrize(
    ("record", "answer"),
    [
        (tydi(1, 6), Answer("span", 1, 3)),
        (tydi(1.0, "6"), Answer("span", 1, 3)),
        (tydi(2, 5), Answer("span", 1, 3, mismatched=True)),
        (tydi(1, 8), Answer("span", mismatched=True)),
        (nq(1, 2), Answer("passage", 17, 18)),
        (nq(1, 3), Answer("passage", mismatched=True)),
        (nq(2, 3), Answer("passage", mismatched=True)),
        (mrqa("ifn signature", 3, 15), Answer("span", 3, 16)),
        (mrqa("in", 17, 19), Answer("span", 17, 19, mismatched=True)),
        (mrqa("Ghent", 3, 7), Answer("span", 20, 25, mismatched=True)),
        (mrqa("Paris", 3, 7), Answer("span", mismatched=True)),
    ],
)
def test_offsets_that_miss(record, answer, tmp_path):
    source = open_source([write(tmp_path, "in.jsonl", json.dumps(record))], ReadOptions(GOLD))
    assert [row.fields["answer"] for row in source.read()] == [answer]
    assert ("in.jsonl, line 1: the answer to 'q'" in source.notes[-1]) == answer.mismatched


def test_squads_relatives(tmp_path):
    flat = {"id": 7, "question": "q", "context": "a b", "answers": {"text": ["b"], "answer_start": [2]}}
    nested = {"context": "a b", "qas": [flat | {"answers": [{"text": "b", "answer_start": 2}]}]}
    for value in ({"version": "1", "data": [flat]}, [nested], nested, [{"paragraphs": [nested]}], [flat]):
        (row,) = read(write(tmp_path, "in.json", json.dumps(value)), wanted=GOLD)
        assert row.fields == {"question": "q", "context": "a b", "answer": Answer("span", 2, 3)}


def test_naming_the_files_own_keys_does_not_lose_its_answers_silently(tmp_path):
    wanted = wanted_with_answers(
        InputColumn("question", "question_text", ""), InputColumn("context", "document_plaintext", "")
    )
    with pytest.raises(
        InputError, match="looks like tydi, and as plain JSON its annotations would not be read"
    ):
        open_source([write(tmp_path, "in.jsonl", json.dumps(tydi(1, 6)))], ReadOptions(wanted))


def test_other_jobs_see_ordinary_json(tmp_path):
    path = write(tmp_path, "in.jsonl", json.dumps(asked("text", "one", "two")))
    contexts = ((InputColumn("text", "context", "--text-column"),),)
    assert len(read(path, wanted=contexts)) == 1
    assert len(read(path, wanted=contexts, input_format="mrqa")) == 2
    path = write(tmp_path, "in.jsonl", json.dumps({"data": [], "qas": 1, "question": "q", "context": "c"}))
    assert read(path, wanted=QA)[0].fields == {"question": "q", "context": "c"}
