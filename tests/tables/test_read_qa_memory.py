"""The question-answering readers stay inside `buffer_bytes` and the row limit, by the kernel's count."""

import gzip
import json
import os

import pytest
from tables import test_read_memory
from tables.test_read_memory import LIMIT, probe

from memfit.tables.rows import HELD_FACTOR, PEAK_FACTOR

pytestmark = pytest.mark.skipif(not os.path.exists("/proc/self/clear_refs"), reason="needs Linux")

WANTED = """from memfit.tables.answers import wanted_with_answers
wanted = wanted_with_answers(*(InputColumn(role, role, "") for role in ("question", "context")))
source ="""
WIDE = "a " * (LIMIT // 2 - 1024) + "\\n€😀"
QAS = '[{"question": "q", "answers": [{"text": "b", "answer_start": 1}]}, {"question": "r"}]'
TOKEN = '{"token": "word", "start_byte": 1, "end_byte": 5, "html_token": false}'
NQ = '"annotations": [{"short_answers": [], "long_answer": {"start_token": 9, "end_token": 90000}}]'
TYDI = (
    '"annotations": [{"passage_answer": {"candidate_index": -1}, '
    f'"minimal_answer": {{"plaintext_start_byte": {LIMIT - 4096}, "plaintext_end_byte": {LIMIT - 2040}}}}}]'
)


@pytest.fixture
def measure(tmp_path, monkeypatch):
    monkeypatch.setattr(test_read_memory, "PROBE", test_read_memory.PROBE.replace("source =", WANTED))

    def measure(text):
        path = tmp_path / "in.json.gz"
        path.write_bytes(gzip.compress(text.encode(), compresslevel=1))
        return probe(path)

    return measure


def squad(paragraphs, articles=1):
    article = '{"paragraphs": [' + ",".join(paragraphs) + '], "title": "T"}'
    return '{"data": [' + ",".join([article] * articles) + "]}"


def paragraph(context, qas=QAS):
    return f'{{"context": "{context}", "qas": {qas}}}'


def original(tokens):
    html = "x" * (3 * LIMIT)
    return f'{{"document_html": "{html}", "question_text": "q", {NQ}, "document_tokens": [{tokens}]}}\n'


ORDINARY = {
    "one long article": lambda: squad([paragraph('some \\"text\\" ' * 400)] * 2000),
    "small values": lambda: squad([paragraph("a", QAS + ', "x": [' + "[[[[]]]]," * 2900 + "0]")] * 9),
    "very many small values": lambda: squad([paragraph("a", QAS + ', "x": [' + "{}," * 80_000 + "0]")] * 2),
    "short lines of small values": lambda: (
        (paragraph("a", QAS + ', "x": [' + "[[[[]]]]," * 700 + "0]") + "\n") * 9
    ),
    "html": lambda: original(",".join([TOKEN] * 9000)) * 2,
}
LARGE = {
    "squad": lambda: squad([paragraph(WIDE)] * 2),
    "questions": lambda: squad(
        [paragraph("a", json.dumps([{"question": "é", "x": [{"é": "é"}] * 280}] * 100))] * 2
    ),
    "nq tokens": lambda: original(f"{TOKEN}," * 150_000 + '{"token": "😀"}') * 2,
    "tydi": lambda: f'{{"document_plaintext": "{WIDE}", "question_text": "q", {TYDI}}}\n' * 2,
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_rows_need_only_the_buffer(name, measure):
    found = measure(ORDINARY[name]())
    assert found["rows"] >= 2
    assert not found["bad"]
    assert found["peak"] <= found["buffer"]


@pytest.mark.parametrize("name", LARGE)
def test_large_rows_stay_inside_the_factors(name, measure):
    found = measure(LARGE[name]())
    assert found["rows"] >= 2
    assert not found["bad"]
    assert found["size"] <= LIMIT
    assert found["peak"] <= PEAK_FACTOR * found["size"] + found["buffer"]
    assert found["claimed"] <= HELD_FACTOR * LIMIT + (16 << 10)
    assert found["held"] <= found["claimed"] + found["buffer"]


def test_a_huge_context_is_passed_over_without_being_held(measure):
    found = measure(squad([paragraph("x" * (8 * LIMIT)), paragraph("a")]))
    assert (found["rows"], len(found["bad"])) == (2, 2)
    assert found["peak"] <= LIMIT + found["buffer"]
