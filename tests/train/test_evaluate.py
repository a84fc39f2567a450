"""`evaluate` against seqeval, and the CoNLL files that it reads."""

import random

import pytest
import torch
import transformers
from seqeval import metrics
from seqeval.scheme import BILOU

import memfit
from memfit import InputError
from memfit.tokenize.tags import parse_tags, spans
from memfit.train.scores import Scores
from support.tagged import sentences, tags_of, write_conll

MADE = sentences(60)


def assert_equals_seqeval(scores, gold, found, **mode):
    report = metrics.classification_report(gold, found, output_dict=True, zero_division=0, **mode)
    ours = scores["per_label"] | {"micro avg": scores}
    assert set(ours) == set(report) - {"macro avg", "weighted avg"}
    for label, figures in ours.items():
        expected = [report[label][name] for name in ("precision", "recall", "f1-score", "support")]
        assert [figures[name] for name in ("precision", "recall", "f1", "support")] == pytest.approx(expected)


def score(gold, found):
    scores = Scores()
    for pair in zip(gold, found, strict=True):
        scores.add(*(spans(parse_tags(tags)) for tags in pair))
    return scores.as_json()


@pytest.mark.parametrize("places", ["BI", "IE", "BIES"])
def test_any_tags_at_all_score_as_in_seqeval(places):
    rng, tags = (
        random.Random(0),
        ["O", "O", *(f"{place}-{label}" for place in places for label in ("X", "a-b"))],
    )
    gold = [rng.choices(tags, k=rng.randint(1, 9)) for _ in range(500)]
    found = [[rng.choice([tag, tag, rng.choice([*tags, "I-Z"])]) for tag in row] for row in gold]
    assert_equals_seqeval(score(gold, found), gold, found)


def test_bilou_scores_as_in_seqevals_strict_mode():
    gold = [tags_of(len(words), entities, "BILOU") for words, entities in MADE]
    found = [
        tags_of(
            len(words),
            [(label, start, max(start + 1, end - start % 2)) for label, start, end in entities[1:]],
            "BILOU",
        )
        for words, entities in MADE
    ]
    assert_equals_seqeval(score(gold, found), gold, found, mode="strict", scheme=BILOU)


def test_a_hugging_face_tagger_scores_as_transformers_and_seqeval_do(zoo, tmp_path, capsys):
    folder = zoo(task="ner")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model, found = transformers.AutoModelForTokenClassification.from_pretrained(folder), []
    for words, _ in MADE:
        given = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        with torch.no_grad():
            best = model(**given).logits[0].argmax(1).tolist()
        found.append(
            [model.config.id2label[best[given.word_to_tokens(at).start]] for at in range(len(words))]
        )
    gold = [tags_of(len(words), entities) for words, entities in MADE]
    for scheme in ("IOB1", "IOB2", "BIOES", "BILOU"):
        scores = memfit.evaluate(folder, write_conll(tmp_path / "test.conll", MADE, scheme))
        assert_equals_seqeval(scores, gold, found)
        said = capsys.readouterr().err
        assert scores["f1"] > 0 and f"scored {scheme} tags" in said and "'ORG', which the model lacks" in said


def test_every_word_of_an_awkward_file_is_scored(zoo, tmp_path):
    lines = [
        "# id = 1",
        "# B-PER",
        '" B-PER',
        "-DOCSTART- O",
        "#tag B-LOC",
        "n/a B-LOC",
        "null B-LOC",
        "",
        "NaN B-PER",
    ]
    (tmp_path / "test.conll").write_text("\n".join([*lines, *["Paris B-LOC"] * 2000]))
    scores = memfit.evaluate(zoo(task="ner"), tmp_path / "test.conll", receipt=tmp_path / "receipt")
    assert {label: figures["support"] for label, figures in scores["per_label"].items()} == {
        "PER": 3,
        "LOC": 2003,
    }
    assert '"rows": 3' in (tmp_path / "receipt").read_text()


def test_a_model_that_does_not_tag_and_a_file_with_no_tags_are_refused(zoo, tmp_path):
    with pytest.raises(InputError, match="is not a tagger"):
        memfit.evaluate(zoo(), write_conll(tmp_path / "test.conll", MADE))
    with pytest.raises(InputError, match="--tag-column"):
        memfit.evaluate(zoo(task="ner"), write_conll(tmp_path / "words.conll", MADE, line="{word}"))
