"""`evaluate` on questions, against SQuAD 2.0's rules written out plainly."""

import json
import random
import re
import string

import pytest

import memfit
from memfit import InputError
from memfit.train.scorers.answers import AnswerScores
from memfit.train.scores import describe_scores
from support.command import write_jsonl
from support.tables import write_table
from support.tagged import sentences


def plain_words(text):
    kept = "".join(character for character in text.lower() if character not in string.punctuation)
    return "".join(" " if run in ("a", "an", "the") else run for run in re.split(r"(\W+)", kept)).split()


def plain_scores(texts, answer):
    found, exact, f1 = plain_words(answer), 0, 0
    for right in [words for words in map(plain_words, texts) if words] or [[]]:
        if right == found:
            exact = f1 = 1
        elif shared := sum(min(right.count(word), found.count(word)) for word in set(right)):
            f1 = max(f1, 2 / (len(right) / shared + len(found) / shared))
    return exact, f1


def assert_equals_squad(scores, accepted, found):
    for ours, kinds in (scores, (0, 1)), (scores["answerable"], (1,)), (scores["unanswerable"], (0,)):
        each = [plain_scores(*pair) for pair in zip(accepted, found, strict=True) if bool(pair[0]) in kinds]
        means = [sum(column) / len(each) for column in zip(*each, strict=True)]
        assert [ours["exact_match"], ours["f1"], ours["support"]] == pytest.approx([*means, len(each)])
    assert 0 < scores["exact_match"] < scores["f1"] < 1


def test_any_texts_at_all_score_as_in_squad():
    rng, scores = random.Random(0), AnswerScores()
    pieces = [
        "The",
        "a",
        "an",
        "then",
        "U.S.",
        "us",
        "É",
        "é",
        "İ",
        "“",
        "-",
        "_",
        "中",
        " ",
        " ",
        "\xa0",
        "\x1c",
    ]

    def text():
        return "".join(rng.choices(pieces, k=rng.randint(0, 6)))

    accepted = [[text() or "." for _ in range(rng.randint(0, 3))] for _ in range(3000)]
    found = [rng.choice([text(), text() + "".join(texts[-1:])]) for texts in accepted]
    for pair in zip(accepted, found, strict=True):
        scores.add(*pair)
    assert_equals_squad(scores.as_json(), accepted, found)
    assert describe_scores(scores.as_json())[-1].split()[::3] == ["(all)", "3,000"]


def _squad(question, context, texts):
    answers = [{"text": text, "answer_start": context.find(text)} for text in texts]
    asked = {"question": question, "answers": answers, "is_impossible": not texts}
    return {
        "context": context,
        "qas": [asked | {"plausible_answers": [{"text": context, "answer_start": 0}]}],
    }


def _mrqa(question, context, texts):
    detected = [{"text": t, "char_spans": [[at := context.find(t), at + len(t) - 1]]} for t in texts[:1]]
    return {
        "context": context,
        "qas": [{"question": question, "answers": texts, "detected_answers": detected}],
    }


def _tydi(question, context, texts):
    places = [(at := context.encode().find(text.encode()), at + len(text.encode())) for text in texts]
    annotations = [
        {
            "passage_answer": {"candidate_index": -1},
            "minimal_answer": {"plaintext_start_byte": start, "plaintext_end_byte": end},
        }
        for start, end in [(-1, -1), *places]
    ]
    return {"question_text": question, "document_plaintext": context, "annotations": annotations}


def _nq(question, context, texts):
    starts = [f" {context} ".partition(f" {text} ")[0].count(" ") for text in texts]
    spans = [
        {"start_token": at, "end_token": at + text.count(" ") + 1}
        for at, text in zip(starts, texts, strict=True)
    ]
    passage = {"start_token": 0, "end_token": 1}
    annotations = [{"short_answers": some, "long_answer": passage} for some in ([], *([s] for s in spans))]
    return {"question_text": question, "document_text": context, "annotations": annotations}


def test_every_format_gives_squads_scores_of_what_predict_answers(zoo, tmp_path, capsys):
    model, rng = zoo(task="qa"), random.Random(0)
    made = [[word for word in words if word.isalpha() and word != "Janeiro"] for words, _ in sentences(80)]
    pairs = [(" ".join(["Who", *made[at - 1]]), " ".join([*words, "left"])) for at, words in enumerate(made)]
    with memfit.load(model, threads=1, allow_no_answer=True) as predictor:
        found = [answer["text"] if answer else "" for answer in predictor.predict(pairs)]
    assert 0 < found.count("") < len(found)
    # The last of a question's answers is often the best.
    accepted = [
        rng.choice(
            [[], ["left"], ["left", context], ["left", text if f" {text} " in f" {context} " else "left"]]
        )
        for (_, context), text in zip(pairs, found, strict=True)
    ]
    questions = [(*pair, texts) for pair, texts in zip(pairs, accepted, strict=True)]
    (tmp_path / "squad.json").write_text(
        json.dumps({"data": [{"paragraphs": [_squad(*q) for q in questions]}]})
    )
    for spell in _mrqa, _tydi, _nq:
        write_jsonl(tmp_path / f"{spell.__name__}.jsonl", [spell(*question) for question in questions])
    rows = [
        {"question": q, "context": context, "answers": {"text": texts}} for q, context, texts in questions
    ]
    for name in "rows.jsonl", "rows.csv", "rows.parquet":
        write_table(tmp_path / name, rows)
    for path in tmp_path.iterdir():
        assert_equals_squad(memfit.evaluate(model, path, threads=1, allow_no_answer=True), accepted, found)
    assert "with no answer" not in capsys.readouterr().err

    memfit.evaluate(model, tmp_path / "squad.json", threads=1)
    assert f"has {accepted.count([])} questions with no answer" in capsys.readouterr().err


def test_a_question_whose_answers_are_unknown_is_not_taken_for_unanswerable(zoo, tmp_path):
    asked = {"question": "Who?", "context": "Marta left"}
    outside = _tydi("Who?", "Marta left", ["left"]) | {"document_plaintext": "Marta"}
    for rows, message in [
        ([asked], "line 1: its answers are not given"),
        ([asked | {"answers": ["Marta"]}, asked | {"answers": None}], "line 2: its answers are not given"),
        ([asked | {"answer_text": "Marta"}], "no column 'answers'"),
        ([outside], "outside its context"),
    ]:
        with pytest.raises(InputError, match=message):
            memfit.evaluate(zoo(task="qa"), write_jsonl(tmp_path / "test.jsonl", rows), threads=1)
