"""`train` and `evaluate` on character spans: every export gives what the same data gives as CoNLL."""

import json
import zlib
from contextlib import closing
from importlib import import_module

import pytest

import memfit
from memfit import InputError
from memfit.tables.open import open_source
from memfit.train.gold import Gold
from memfit.train.options import GoldOptions
from support.command import run, smallest_budget, write_jsonl
from support.spans import EXPORTS, annotation, in_characters, predicted, prodigy, task, write_export
from support.tables import write_table
from support.tagged import sentences, write_conll, write_vectors

# Without the words that `predict` would split further.
PLAIN = [
    (["a" if word in ("#tag", "n/a") else word for word in words], found) for words, found in sentences(80)
]
MADE = [*PLAIN, (["😀", "Marta", "left", "😀", "New", "York"], [("PER", 1, 2), ("LOC", 4, 6)])]
SMALL = {"threads": 1, "max_row_bytes": "256KiB"}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    monkeypatch.setattr(import_module("memfit.train.job"), "find_spec", lambda name: None)  # it draws nothing
    write_vectors("glove.txt")
    return tmp_path


def read(path, **flags):
    reading, gold = GoldOptions.parse({"inputs": path, **flags}).entity_reading, Gold()
    with closing(open_source([path], reading)) as source:
        return [(row.fields["tokens"], list(gold.spans(row))) for row in gold.rows(source, reading)]


def entities(rows, **flags):
    """Each row's, as their words."""
    made = read(write_jsonl("rows.jsonl", rows), **flags)
    return [[" ".join(words[start:end]) for _, start, end in found] for words, found in made]


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_gives_its_words_and_entities(here, name):
    assert read(write_export(here / name, MADE)) == MADE


@pytest.mark.parametrize("name", [name for name in EXPORTS if "json" in name])
def test_a_first_row_beyond_the_sample_changes_nothing(here, name):
    made = [(["Marta", *["yesterday"] * 7000], [("PER", 0, 1)]), *MADE[:5]]
    assert read(write_export(here / name, made)) == made


def test_texts_of_one_word_are_not_taken_for_conll(here):
    made = [(["Marta"], [("PER", 0, 1)]), (["left"], [])] * 5
    assert read(write_export(here / "predict.csv", made)) == made


def test_a_tagger_from_spans_is_the_one_from_conll_and_scores_the_same(here, zoo):
    conll, spans = write_conll("train.conll", MADE), write_export(here / "doccano.jsonl", MADE)
    for data, output in (conll, "a"), (spans, "b"):
        memfit.train("glove.txt", data, output, epochs=2, validation=data, **SMALL)
    for name in "tagger.safetensors", "tagger.json", "training.json":
        assert (here / "a" / name).read_bytes() == (here / "b" / name).read_bytes()
    for model in "a", zoo(task="ner"):
        scores = memfit.evaluate(model, spans, **SMALL)
        assert scores == memfit.evaluate(model, conll, **SMALL) and scores["f1"] > 0

    # CSV puts an apostrophe before the texts that start like a formula.
    texts = [{"text": "-" * (at % 2) + "".join(f"{w} " for w in words)} for at, (words, _) in enumerate(MADE)]
    for output in "found.jsonl", "found.csv", "found.parquet":
        memfit.predict("a", write_jsonl("texts.jsonl", texts), output, **SMALL)
        assert memfit.evaluate("a", output, **SMALL)["f1"] == 1


def test_spans_that_do_not_fit_the_words_are_counted_and_shown():
    text = "The Bank of New York is London-based."
    spans = [[12, 20, "LOC"], [3, 21, "ORG"], [3, 21, "ORG"], [24, 30, "LOC"], [31, 36, "X"], [23, 24, "X"]]
    rows = [{"text": text, "entities": spans}, {"text": "Marta", "entities": None}]
    assert entities(rows) == [["Bank of New York", "London-based"]]
    receipt = memfit.train("glove.txt", "rows.jsonl", "out", epochs=1, **SMALL)
    memfit.evaluate("out", "rows.jsonl", receipt="receipt", **SMALL)
    with open("receipt") as file:
        scored = json.load(file)
    counts = {"cut_spans": 1, "overlapping_spans": 2, "empty_spans": 1, "left_out_rows": 1}
    for said in vars(receipt), scored:
        assert said["counts"].items() >= counts.items()
        assert "1 of its 5 spans widened to whole words, first 'London' in 'London-based'" in str(
            said["notes"]
        ).replace("\\'", "'")


def test_what_annotators_refused_is_not_learnt():
    text, marta, paris = "Marta left Paris", [0, 5, "PER"], [11, 16, "LOC"]
    both = prodigy(text, [marta, paris])
    both["spans"][0]["answer"] = "reject"
    others = ({"answer": "reject"}, {"answer": "ignore"}, {"_view_id": "ner"})
    assert entities([both, *(prodigy(text, [marta], **more) for more in others)]) == [["Paris"]]

    first, second = annotation(text, [marta]), annotation(text, [paris])
    tasks = [
        task(text),
        task(text, first | {"was_cancelled": True}),
        task(text, first | {"was_cancelled": True}, second),
        task(text, first, second | {"ground_truth": True}),
        task(text, annotation(text, [marta, paris]), annotation(text, [paris, marta])),
        task(text, annotation(text, [])),
    ]
    assert entities(tasks) == [["Paris"], ["Paris"], ["Marta", "Paris"], []]
    with pytest.raises(InputError, match="line 2: the 2 annotations of task 7 differ"):
        entities([tasks[0], task(text, first, second)])
    renamed = [task(text, first) | {"data": {"body": text}}]
    with pytest.raises(InputError, match="name one of 'body' with --text-column"):
        entities(renamed)
    assert entities(renamed, text_column="body") == [["Marta"]]


def test_offsets_are_read_by_their_evidence_or_by_the_flag():
    doubtful = [{"text": "😀😀 a b c", "label": [[5, 6, "X"]]}]
    with pytest.raises(InputError, match=r"line 1: .*--offsets utf-16"):
        entities(doubtful)
    assert entities(doubtful, offsets="utf-16") == [["a"]]
    assert entities(doubtful, offsets="characters") == [["b"]]
    assert entities([prodigy("😀😀 a b c", [[5, 6, "X"]])]) == [["b"]]
    text = "Dear\r\n\r\nJonas\nBerg 😀 Chen"
    assert entities([{"text": text, "label": [[6, 16, "PER"], [20, 24, "PER"]]}]) == [["Jonas Berg", "Chen"]]
    assert entities([task(text, annotation(text, [[8, 18, "PER"]], [[6, 16, "PER"]]))]) == [["Jonas Berg"]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"label": [[0, 50, "PER"]]}, "ends at 50, and its text has 10 characters"),
        ({"label": [[5, 0, "PER"]]}, "a span from 5 to 0"),
        ({"label": [[0, 5, 3]]}, "has the label '3': give it a name"),
        ({"label": "positive"}, "its spans must be"),
        ({"label": [[0, 5]]}, "its spans must be"),
        (predicted("Marta left", [[0, 5, "PER"]]) | {"text": "So Marta left"}, "covers 'So Ma', and says"),
        ({"entities": [], "spans": []}, "has both 'entities' and 'spans'.*--tag-column entities"),
        ({"label": [[0, 4, "PER"]]}, "12 of 12 spans cut a word, first 'Mart' in 'Marta'"),
    ],
)
def test_spans_that_cannot_be_right_are_refused(row, message):
    with pytest.raises(InputError, match=message):
        entities([{"text": "Marta left"} | row] * 12)


def test_spacys_binary_files_get_the_way_to_convert_them(here):
    (here / "train.spacy").write_bytes(zlib.compress(b"\x87\xa7version"))
    with pytest.raises(InputError, match=r"binary file of spaCy's.*doc\.to_json"):
        read("train.spacy")


@pytest.mark.slow
def test_the_smallest_budget_holds_for_texts_of_very_many_words(here, zoo):
    dense = {"text": "中." * 30_000, "entities": []}
    marked = predicted(*in_characters(["Köln"] * 3000, [("LOC", at, at + 1) for at in range(3000)]))
    data = write_table(here / "a.jsonl", [dense, marked] * 2)
    for verb, *arguments in (
        ("train", "glove.txt", data, "-o", "out", "--epochs", 1),
        ("evaluate", "out", data),
    ):
        done = run(verb, *arguments, "--budget", smallest_budget(*arguments, verb=verb))
        assert done.status == 0 and done.peak_bytes <= done.receipt["budget_bytes"], done.stderr
