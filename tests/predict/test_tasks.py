"""Every family and task gives what `transformers` gives, with the weights resident and streamed."""

import pytest
import transformers

import memfit
from support import texts
from support.answers import Reference, assert_same
from support.command import read_jsonl, write_jsonl
from support.models import FAMILIES, TASKS


def smallest(model, **flags):
    with pytest.raises(memfit.DoesNotFit) as refusal:
        memfit.load(model, budget=1, **flags)
    return refusal.value.smallest_budget_bytes


def results(model, rows, **flags):
    with memfit.load(model, **flags) as predictor:
        return list(predictor.predict(rows))


@pytest.fixture
def streamed(monkeypatch):
    """Makes plans stream. A tiny model's weights would otherwise be resident at any budget."""

    def switch():
        monkeypatch.setattr("memfit.runtime.encoder.footprint.EncoderCosts.resident_bytes", 1 << 50)

    return switch


@pytest.mark.parametrize(
    ("family", "task"),
    [
        # XLM-R is RoBERTa with a tokenizer that takes seconds to load.
        pytest.param(family, task, marks=[pytest.mark.slow] * (family == "xlm-roberta"))
        for family in FAMILIES
        for task in TASKS
    ],
)
def test_matches_transformers(zoo, streamed, family, task):
    model = zoo(family, task)
    rows = texts.rows_for(task, [*texts.mixed(24), texts.prose(1, 700)])
    reference = Reference(model, task)
    wanted = [reference(row) for row in rows]
    assert_same(results(model, rows, budget="2GiB"), wanted)
    streamed()
    assert_same(results(model, rows, budget=smallest(model)), wanted)


@pytest.mark.parametrize(("max_length", "stride"), [(48, None), (48, 0), (49, 7), (64, 25)])
@pytest.mark.parametrize("task", ["ner", "qa"])
def test_windows_match_transformers(zoo, task, max_length, stride):
    model = zoo("roberta", task)
    rows = texts.rows_for(task, [texts.prose(seed, 25 + 13 * seed) for seed in range(6)])
    reference = Reference(model, task, max_length, stride)
    assert_same(results(model, rows, max_length=max_length, stride=stride), [reference(row) for row in rows])


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
@pytest.mark.slow_but("bert", "roberta")
def test_pre_split_words(zoo, family):
    model = zoo(family, "ner")
    rows = [{"tokens": texts.prose(seed, words).split()} for seed, words in enumerate([1, 9, 60, 900])]
    reference = Reference(model, "ner")
    if family == "roberta":
        reference.tokenizer = transformers.AutoTokenizer.from_pretrained(model, add_prefix_space=True)
    assert_same(results(model, rows), [reference(row) for row in rows])


def test_a_word_with_no_token_keeps_its_place(zoo):
    model = zoo("bert", "ner", id2label={0: "B-X", 1: "B-Y"})  # every word is an entity
    words = ["\u200b", "Marta", "", "\x07", "left", "\u200b"]
    (entities,) = results(model, [words])
    assert [(entity["text"], entity["start"]) for entity in entities] == list(
        zip(words, range(6), strict=True)
    )


@pytest.mark.parametrize(
    "stored",
    [{"dtype": "float16"}, {"dtype": "bfloat16"}, {"shard": "20KB"}, {"hidden_act": "gelu_new"}]
    + [{"hidden_act": name} for name in ("relu", "silu")]
    + [{"heads": 1}, {"layers": 1}, {"hidden": 42, "heads": 6}],
    ids=str,
)
def test_checkpoints_and_configs(zoo, streamed, stored):
    model = zoo("bert", "classify", **stored)
    rows = texts.rows_for("classify", texts.mixed(12))
    reference = Reference(model, "classify")
    wanted = [reference(row) for row in rows]
    assert_same(results(model, rows), wanted)
    streamed()
    assert_same(results(model, rows), wanted)


def test_texts_longer_than_a_tile(zoo, streamed):
    model = zoo("mpnet", "embed", max_position_embeddings=2050)
    rows = texts.rows_for(
        "embed", [texts.prose(seed, words) for seed, words in enumerate([3000, 5, 500, 900])]
    )
    reference = Reference(model, "embed", 2048)
    wanted = [reference(row) for row in rows]
    assert_same(results(model, rows, max_length=2048), wanted)
    streamed()
    assert_same(results(model, rows, max_length=2048), wanted)


@pytest.mark.parametrize("problem", [None, "multi_label_classification", "regression"])
def test_scores_match_the_pipeline(zoo, problem):
    model, rows = zoo("bert", "classify", problem_type=problem), texts.mixed(6)
    wanted = transformers.pipeline("text-classification", model=str(model))(rows, top_k=2)
    assert_same(results(model, rows, top_k=2), wanted)


def test_a_result_does_not_depend_on_its_batch_mates(zoo):
    rows = texts.mixed(60)
    with memfit.load(zoo("roberta", "embed")) as predictor:
        assert_same(list(predictor.predict(rows)), [next(predictor.predict([row])) for row in rows])


def test_a_long_question_is_cut_and_counted(zoo, tmp_path):
    model, context = zoo("bert", "qa"), texts.prose(0, 900)
    rows = [{"question": "why " * count, "context": context} for count in (190, 191, 5000)]
    receipt = memfit.predict(
        model, write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl", quiet=True
    )
    assert receipt.counts["truncated"] == 2
    assert_same(
        [row["answer"] for row in read_jsonl(tmp_path / "out.jsonl")], [Reference(model, "qa")(rows[0])] * 3
    )


@pytest.mark.parametrize("task", TASKS)
def test_a_null_text_gives_a_null_result(zoo, task):
    got = results(zoo("bert", task), texts.rows_for(task, [None, "Marta left", None]))
    assert [result is None for result in got] == [True, False, True]
