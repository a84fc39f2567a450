"""What counts as a tag, in every job; and that no label, answer or trained tagger is lost."""

import json
import random
from importlib import import_module

import pytest
import torch
from safetensors.torch import load_file
from seqeval.metrics.sequence_labeling import get_entities

import memfit
from memfit import DoesNotFit, InputError
from memfit.tokenize.tags import parse_tags, spans
from support.command import write_jsonl
from support.prepared import read_folder
from support.tagged import sentences, write_conll, write_vectors

WORDS = ["Marta", "Berg", "left", "for", "Paris", "."]
LABELS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
SMALL = {"quiet": True, "threads": 1, "max_row_bytes": "64KiB"}


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    monkeypatch.setattr(import_module("memfit.train.job"), "find_spec", lambda name: None)
    return tmp_path


@pytest.fixture
def tagger(zoo):
    return zoo(task="ner", id2label=dict(enumerate(LABELS)))


def conll(path, *rows):
    """Each row is the tags of WORDS, with spaces between them."""
    blocks = ("".join(map("{}\t{}\n".format, WORDS, tags.split())) for tags in rows)
    path.write_text("\n".join(blocks))
    return path


def prepared_tags(folder):
    names = json.loads((folder / "memfit.json").read_text())["labels"]
    return [(at, names[at]) for at in read_folder(folder)["labels"][0] if at != -100]


def test_suffix_tags_give_seqevals_entities():
    rng, names = random.Random(0), ["O", *(f"{label}-{at}" for at in "BIES" for label in ("PER", "E-MAIL"))]
    parsed = dict(zip(names, parse_tags(names), strict=True))
    for _ in range(300):
        tags = rng.choices(names, k=rng.randint(1, 12))
        ours = [(label, start, end - 1) for label, start, end in spans(map(parsed.get, tags))]
        assert ours == get_entities(tags, suffix=True)
    assert [tag.label for tag in parse_tags(["O", "TYPE_I", "DRUG"])] == [None, "TYPE_I", "DRUG"]


@pytest.mark.parametrize(
    "tags",
    [
        "PER-B PER-I O O LOC-B O",
        "PER_B PER_E O O LOC_S O",
        "B-PER L-PER - - U-LOC O",
        "B-PER I-PER _ _ B-LOC _",
        "B:PER I:PER O O B:LOC O",
        "PER PER O O LOC O",
    ],
)
def test_every_spelling_scores_as_iob2_does(here, tagger, tags):
    expected = memfit.evaluate(tagger, conll(here / "clean", "B-PER I-PER O O B-LOC O"), **SMALL)
    assert memfit.evaluate(tagger, conll(here / "a.conll", tags), **SMALL) == expected
    assert expected["support"] == 2


def test_a_models_own_suffix_tags_and_labels_in_another_case(here, zoo, tagger):
    data = write_conll(here / "a.conll", sentences(60))
    expected = memfit.evaluate(tagger, data, **SMALL)
    names = {at: "-".join(name.split("-")[::-1]) for at, name in enumerate(LABELS)}
    assert memfit.evaluate(zoo(task="ner", id2label=names), data, **SMALL) == expected
    data.write_text(data.read_text().replace("-PER", "-per"))
    found = memfit.evaluate(tagger, data, **SMALL)
    assert found["f1"] == expected["f1"] > 0 and found["per_label"]["per"] == expected["per_label"]["PER"]


@pytest.mark.parametrize(
    "tags",
    [
        "NNP NNP VBD IN NNP .",
        "PROPN PROPN VERB ADP PROPN PUNCT",
        "Case=Nom Case=Nom O O O O",
        "B-PER I-PER O O BLOC O",
        "(PERSON* *) * * (GPE) *",
    ],
)
def test_a_column_that_is_not_tags_is_refused_with_its_values(here, tagger, tags):
    write_vectors("glove.txt")
    data, shown = conll(here / "a.conll", tags), tags.split()[0].replace("(", r"\(").replace("*", r"\*")
    for job in (
        lambda **flags: memfit.evaluate(tagger, data, **flags),
        lambda **flags: memfit.train("glove.txt", data, "out", **flags),
        lambda **flags: memfit.prepare(tagger, data, "out", task="ner", **flags),
    ):
        for column in (None, "2"):
            with pytest.raises(InputError, match=f"'{shown}'.*--tag-column"):
                job(tag_column=column, **SMALL)


def test_most_rows_cannot_be_skipped(here, tagger):
    write_vectors("glove.txt")
    data, flags = (
        conll(here / "a.conll", "B-PER O O O O O", *["B-PER O O O O ?"] * 2),
        {"skip_bad_rows": True},
    )
    for job in (
        lambda: memfit.evaluate(tagger, data, **flags, **SMALL),
        lambda: memfit.train("glove.txt", data, "out", **flags, **SMALL),
        lambda: memfit.prepare(tagger, data, "out", task="ner", **flags, **SMALL),
    ):
        with pytest.raises(InputError, match="2 of 3 rows are bad"):
            job()
    assert not (here / "out").exists()


def test_folders_side_by_side_number_their_tags_alike(here, zoo):
    def prepare(tags, output, **flags):
        memfit.prepare(zoo(), conll(here / "in.conll", tags), output, task="ner", **flags, **SMALL)
        return dict(map(reversed, prepared_tags(here / output)))

    assert prepare("B-PER O - O B-LOC O", "a/train") == {"O": 0, "B-LOC": 1, "B-PER": 2}
    assert prepare("B-PER O O O O O", "a/test") == {"O": 0, "B-PER": 2}
    prepare("B-PER O O O O O", "b/test")
    with pytest.raises(InputError, match=r"'B-PER' in b/test.* --labels O,B-PER,B-LOC "):
        prepare("B-PER O O O B-LOC O", "b/train")
    assert prepare("B-PER O O O B-LOC O", "b/train", labels="O,B-PER,B-LOC")["B-PER"] == 1


def test_answers_are_read_or_refused_and_never_all_lost(here, zoo):
    def prepare(name="in.jsonl", **more):
        row = {"question": "Where?", "context": "Marta left for Paris", **more}
        if name == "squad.json":
            (here / name).write_text(json.dumps({"data": [{"paragraphs": [row | {"qas": [row]}]}]}))
        elif name == "in.csv":
            (here / name).write_text(f"{','.join(row)}\n{','.join(row.values())}\n")
        else:
            write_jsonl(here / name, [row])
        memfit.prepare(zoo(), name, "out", task="qa", overwrite=True, **SMALL)
        return read_folder(here / "out")

    answer = {"text": ["Paris"], "answer_start": [15]}
    expected = prepare(answers=answer)
    assert expected["answer_type"] == ["span"] and expected["start_positions"] != [0]
    assert prepare(answer=answer) == prepare("squad.json", answer=answer) == expected
    assert prepare("in.csv", Answer="['Paris']") == expected
    with pytest.raises(InputError, match="line 2: its answers must be"):
        prepare("in.csv", answer="Paris")
    for name in ("in.jsonl", "in.csv", "squad.json"):
        with pytest.raises(InputError, match="has 'answer_text' but no column 'answers'"):
            prepare(name, answer_text="Paris")
        with pytest.raises(InputError, match="'answer_start'"):
            prepare(name, answer="a", answer_start="11")
    with pytest.raises(InputError, match="1 of 1 answers are nowhere in their contexts"):
        prepare(answers=["in France"])
    assert prepare()["answer_type"] == ["none"]


def test_fine_tuning_cannot_go_on_from_a_tagger_over_word_vectors(here):
    write_vectors("glove.txt")
    data = conll(here / "a.conll", "B-PER I-PER O O B-LOC O")
    memfit.train("glove.txt", data, "first", epochs=1, **SMALL)
    with pytest.raises(InputError, match=r"first/encoder holds word vectors.* leave --method out"):
        memfit.train("first", data, "second", method="finetune", **SMALL)
    assert memfit.train("first/encoder", data, "second", epochs=1, **SMALL).rows == 1


@pytest.mark.parametrize(
    ("names", "rows"),
    [
        (LABELS, [[0], [1], [2], [3], [4]]),
        pytest.param(
            ["PER-B", "PER-S", "PER-E", "O", "LOC-I"], [[3], [0, 1], [2], [4], [4]], marks=pytest.mark.slow
        ),
    ],
)
def test_a_fine_tuned_tagger_keeps_its_labels_and_their_rows(here, zoo, names, rows):
    model, data = zoo(task="ner", id2label=dict(enumerate(names))), conll(here / "a", "B-ORG O O O B-LOC O")
    memfit.train(model, data, "out", method="finetune", epochs=1, learning_rate=1e-12, max_length=16, **SMALL)
    labels = json.loads((here / "out/config.json").read_text())["id2label"]
    assert list(labels.values()) == [*LABELS, "B-ORG", "I-ORG"]
    old, new = load_file(f"{model}/model.safetensors"), load_file("out/model.safetensors")
    for name in ("classifier.weight", "classifier.bias"):
        torch.testing.assert_close(new[name][:5], torch.stack([old[name][some].mean(0) for some in rows]))


def test_files_held_in_memory_are_in_the_plan(here, zoo, monkeypatch):
    data = write_conll(here / "a.conll", sentences(200))
    for module in ("job.life_cycle", "train.method"):
        monkeypatch.setattr(import_module(f"memfit.{module}"), "is_in_memory", lambda folder: True)
    plan = memfit.train(zoo(), data, "out", dry_run=True, **SMALL).plan
    held = [size for name, size in plan["parts_bytes"].items() if "tmpfs" in name]
    assert len(held) == 2 and plan["cache_bytes"] in held and max(held) > plan["model_bytes"]
    with pytest.raises(DoesNotFit, match="tmpfs"):
        memfit.train(zoo(), data, "out", budget="1MiB", **SMALL)
    plan = memfit.prepare(zoo(), data, "rows", task="ner", **SMALL).plan
    (held,) = (size for name, size in plan["parts_bytes"].items() if "tmpfs" in name)
    assert held > sum(path.stat().st_size for path in (here / "rows").iterdir())
    with pytest.raises(InputError, match="--cache-dir s3://b/c is a URL"):
        memfit.train(zoo(), data, "out", cache_dir="s3://b/c", **SMALL)
