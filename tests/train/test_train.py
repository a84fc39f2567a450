"""`train --method frozen`, and the folder that it writes."""

import gzip
import hashlib
import json
import os
import shutil
from collections import namedtuple
from functools import partial
from importlib import import_module
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import memfit
from memfit import DoesNotFit, InputError, MemfitError
from memfit.models.vectors import Lexicon, VectorsSpec
from memfit.models.vectors_text import VectorsText
from memfit.models.watch import fingerprint
from memfit.models.weights import Weights
from memfit.train import loop
from memfit.train.frozen.learner import FrozenLearner
from support.command import write_jsonl
from support.tagged import NAMES, read_log, sentences, tags_of, write_conll, write_vectors

TRAIN, DEV = sentences(200), sentences(40, seed=1)
LONG = sentences(1, seed=2, parts=(700, 700))  # beyond the encoder's window, and the tagger's


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    monkeypatch.setattr(
        import_module("memfit.train.job"), "find_spec", lambda name: None
    )  # drawing takes longer than training
    write_conll("train.conll", TRAIN)
    write_conll("dev.conll", DEV)
    write_vectors("glove.txt")
    return tmp_path


def train(output="out", model="glove.txt", inputs="train.conll", **options):
    return memfit.train(model, inputs, output, **{"epochs": 2, "threads": 1, **options})


def weights(folder):
    return {name: values.tobytes() for name, values in load_file(f"{folder}/tagger.safetensors").items()}


def found(entities):
    return [(entity["label"], entity["start"], entity["end"]) for entity in entities]


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("name", ["lstm.state", "standard.mean"])
def test_a_tagger_whose_scores_are_not_numbers_gives_no_result(here, name):
    train(epochs=1)
    tensors = load_file("out/tagger.safetensors")
    tensors[name].flat[0] = np.nan
    save_file(tensors, "out/tagger.safetensors")
    for job in (partial(memfit.predict, output="found.jsonl"), memfit.evaluate):
        with pytest.raises(MemfitError, match="not a number: check its weights"):
            job("out", "dev.conll")
    assert not (here / "found.jsonl").exists()


@pytest.mark.parametrize("family", ["bert", "roberta", "albert"])
def test_cached_vectors_are_the_mean_of_transformers_layers_over_each_word(here, zoo, family):
    import torch
    import transformers

    model, words = zoo(family), [words for words, _ in TRAIN[:30]]
    train(model=model, epochs=1, limit=30)
    (rows,) = here.glob("caches/memfit/sentences-*/rows")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, add_prefix_space=True)
    encoder, expected = transformers.AutoModel.from_pretrained(model), []
    for sentence in words:
        given = tokenizer(sentence, is_split_into_words=True, return_tensors="pt")
        states = torch.stack(encoder(**given, output_hidden_states=True).hidden_states).mean(0)[0].detach()
        expected += [states[slice(*given.word_to_tokens(at))].mean(0) for at in range(len(sentence))]
    np.testing.assert_allclose(np.fromfile(rows, "<f2").reshape(-1, 32), torch.stack(expected), atol=3e-3)


def test_a_word_that_spans_windows_is_the_mean_of_its_most_central_tokens(here, zoo):
    import torch
    import transformers

    words = ["Marta", "zqxjvkzqxjvkzqxjvkzqxjvkzqxjvk", "\u200b", *LONG[0][0][:30]]
    write_jsonl("long.jsonl", [{"tokens": words, "tags": ["B-PER"] + ["O"] * 32}])
    train(model=zoo(), inputs="long.jsonl", epochs=1, max_length=16)
    tokenizer, encoder = (
        kind.from_pretrained(zoo()) for kind in (transformers.AutoTokenizer, transformers.AutoModel)
    )
    pieces = [tokenizer.encode(word, add_special_tokens=False) or [tokenizer.unk_token_id] for word in words]
    ids, states = [piece for word in pieces for piece in word], []
    for start in range(0, len(ids) - 4, 10):  # 14 tokens a window, of which 4 overlap
        window = torch.tensor([[tokenizer.cls_token_id, *ids[start : start + 14], tokenizer.sep_token_id]])
        mean = torch.stack(encoder(window, output_hidden_states=True).hidden_states).mean(0)[0, 1:-1].detach()
        states.append(mean[2 if start else 0 : 12 if start + 14 < len(ids) else None])
    expected = [word.mean(0) for word in torch.cat(states).split(list(map(len, pieces)))]
    (rows,) = here.glob("caches/memfit/sentences-*/rows")
    assert len(pieces[1]) > 14
    np.testing.assert_allclose(np.fromfile(rows, "<f2").reshape(-1, 32), torch.stack(expected), atol=3e-3)


def test_the_taggers_second_thread_gives_way_to_a_tight_budget(here):
    plan = partial(train, max_row_bytes="64KiB", dry_run=True)
    one, two = plan(), plan(threads=2)
    assert two.plan["threads"] == 2 and two.planned_peak_bytes > one.planned_peak_bytes
    assert two.smallest_budget_bytes == one.smallest_budget_bytes
    assert plan(threads=2, budget=one.planned_peak_bytes).plan["threads"] == 1


def test_the_budget_and_the_threads_change_no_bit_and_the_cache_is_reused(here, zoo):
    run = partial(
        train, model=zoo(hidden=64), inputs=write_conll("more.conll", TRAIN + LONG), max_row_bytes="64KiB"
    )
    with pytest.raises(DoesNotFit) as refusal:
        run(budget="1MiB")
    assert sorted(path.name for path in here.iterdir()) == [
        "dev.conll",
        "glove.txt",
        "more.conll",
        "train.conll",
    ]
    tight = run("tight", budget=refusal.value.smallest_budget_bytes, cache_dir="one")
    ample = run("ample", budget="2GiB", cache_dir="two", threads=2)
    assert tight.plan["batch_tokens"] < ample.plan["batch_tokens"] and ample.plan["embedded_tokens"] > 0
    assert len({path.read_bytes() for path in here.glob("*/sentences-*/rows")}) == 1
    assert run("again", cache_dir="two").plan["embedded_tokens"] == 0
    assert weights("tight") == weights("ample") == weights("again")

    (rows,) = here.glob("two/*/rows")
    whole = rows.read_bytes()
    rows.write_bytes(whole[:-1000] + b"torn")
    rows.with_name("progress").write_text(json.dumps({"version": 1, "sentences": 150}))
    assert 0 < run("resumed", cache_dir="two").plan["embedded_tokens"] < ample.plan["embedded_tokens"]
    assert rows.read_bytes() == whole
    rows.write_bytes(whole[:1000])
    assert run("mended", cache_dir="two").plan["embedded_tokens"] == ample.plan["embedded_tokens"]
    assert run("other", cache_dir="two", max_length=64).plan["embedded_tokens"] > 0
    run("seeded", cache_dir="two", seed=1)
    assert weights("mended") == weights("ample") != weights("seeded")


@pytest.mark.parametrize("source", ["encoder", "vectors"])
@pytest.mark.slow_but("encoder")
def test_a_moved_folder_tags_words_and_raw_text_of_any_length(here, zoo, source):
    model = shutil.copytree(zoo(), "encoder") if source == "encoder" else "glove.txt"
    long = write_conll("long.conll", LONG)
    receipt = train(model=model, inputs=["train.conll", long], validation="dev.conll", test=long, epochs=8)
    assert receipt.plan["validation_f1"] > 0.97 and receipt.plan["test_f1"] > 0.97
    assert receipt.tokens == 8 * sum(len(words) for words, _ in TRAIN + LONG)
    shutil.move("out", "moved")
    shutil.rmtree("caches")
    shutil.move(model, "gone")

    scores = memfit.evaluate("moved", long)
    assert scores == json.loads((here / "moved/training.json").read_text())["test"]
    assert scores["support"] == len(LONG[0][1])
    text = "Yesterday, Jonas Berg's  U.N. met in Köln."
    with memfit.load("moved", budget="128MiB") as tagger:
        rows = [
            text,
            None,
            "",
            " \n",
            [],
            *(words for words, _ in DEV + LONG),
            " ".join(LONG[0][0]).replace("#tag", "a"),
        ]
        first, null, empty, blank, no_words, *by_words, by_text = tagger.predict(rows)
        alone = [next(tagger.predict([words])) for words, _ in DEV[:5]]
    assert [(e["label"], text[e["start"] : e["end"]]) for e in first if e["start"]] == [
        ("PER", "Jonas Berg"),
        ("ORG", "U.N."),
        ("LOC", "Köln"),
    ]
    assert (null, empty, blank, no_words) == (None, [], [], [])
    assert all(0 < entity["score"] <= 1 for entities in by_words for entity in entities)
    for one, among in zip(alone, by_words, strict=False):
        assert one == [entity | {"score": pytest.approx(entity["score"], abs=1e-4)} for entity in among]
    names = [" ".join(LONG[0][0][start:end]) for _, start, end in LONG[0][1]]
    assert sum(entity["text"] in names for entity in by_text) > 0.95 * len(names)
    with pytest.raises(InputError, match="is a tagger"):
        memfit.load("moved", task="embed")


@pytest.mark.slow
def test_every_scheme_layout_and_format_trains_the_same_model(here):
    import datasets
    import pandas

    rows = [{"words": words, "ner_tags": tags_of(len(words), entities)} for words, entities in TRAIN]
    cases = {
        scheme: {"inputs": write_conll(f"{scheme}.txt", TRAIN, scheme)}
        for scheme in ("IOB1", "BIOES", "BILOU")
    }
    cases["latin"] = {
        "inputs": write_conll("latin", TRAIN, line="{number}\t{word}\t{tag}\t-", encoding="latin-1"),
        "encoding": "latin-1",
    }
    cases["named"] = {
        "inputs": write_conll("named.conll", TRAIN, line="O {tag} x {word}"),
        "word_column": 4,
        "tag_column": "2",
    }
    cases["json"] = {"inputs": write_jsonl("rows.jsonl", rows), "word_column": "words"}
    cases["frame"] = {"inputs": pandas.DataFrame(rows), "word_column": "words"}
    names = sorted({tag for row in rows for tag in row["ner_tags"]})
    numbered = datasets.Dataset.from_list(
        [row | {"ner_tags": list(map(names.index, row["ner_tags"]))} for row in rows]
    )
    numbered = numbered.cast_column("ner_tags", datasets.List(datasets.ClassLabel(names=names)))
    numbered.save_to_disk("saved"), numbered.to_parquet("classes.parquet")
    for name, inputs in (("dataset", numbered), ("saved", "saved"), ("parquet", "classes.parquet")):
        cases[name] = {"inputs": inputs, "word_column": "words"}
    train(epochs=1)
    for name, options in cases.items():
        train(f"{name}-out", epochs=1, **options)
        assert weights(f"{name}-out") == weights("out"), name


def test_the_best_epoch_is_kept_and_patience_stops(here):
    # The better a model learns the training data, the worse it does on these.
    swapped = sentences(40, names={"PER": NAMES["PER"], "ORG": NAMES["LOC"], "NEW": NAMES["ORG"]})
    receipt = train(validation=write_conll("odd.conll", swapped), epochs=40, patience=2, decay=1.0)
    log, best = read_log("out"), receipt.plan["best_epoch"]
    scores = [epoch["validation"]["f1"] for epoch in log]
    assert len(log) == scores.index(max(scores)) + 3 < 40 and scores[best - 1] == max(scores)
    assert [epoch["learning_rate"] for epoch in log[:3]] == pytest.approx([0.002, 0.001, 0.002 / 3])
    train("cut", epochs=best, decay=1.0)
    assert weights("cut") == weights("out")


def test_a_label_only_in_the_validation_data_is_missed_with_a_warning(here, capsys):
    train(validation=write_conll("new.conll", [*DEV, (["Easter"], [("EVENT", 0, 1)])]))
    assert (
        "the validation data has the label 'EVENT', which the training data lacks" in capsys.readouterr().err
    )
    event = read_log("out")[-1]["validation"]["per_label"]["EVENT"]
    assert event == {"precision": 0, "recall": 0, "f1": 0, "support": 1}


def test_a_split_is_held_out_of_training(here):
    write_conll("each.conll", [(["Marta", "left"], [("PER", 0, 1)])] * 50)
    assert train(inputs="each.conll", validation_split=0.2).rows == 2 * 40
    assert [(epoch["words"], epoch["validation"]["support"]) for epoch in read_log("out")] == [(80, 10)] * 2


@pytest.mark.slow
def test_thousands_of_tags_are_learnt(here):
    names = {f"L{number}": [f"w{number}", f"w{number} and"] for number in range(1000)}
    write_vectors("many.txt", 48, more=[f"w{number}" for number in range(1000)])
    made = [([f"w{number}", "left"], [(f"L{number}", 0, 1)]) for number in range(1000)]
    write_conll("many.conll", made * 3)
    receipt = train(
        model="many.txt",
        inputs="many.conll",
        test=write_conll("some.conll", made[::5]),
        epochs=6,
        batch_size=64,
        dropout=0,
        learning_rate=0.005,
        budget="256MiB",
    )
    assert receipt.plan["tags"] == 2 * len(names) + 1 and receipt.plan["test_f1"] > 0.9


@pytest.mark.parametrize("failing", [3, 14, 15, 27, 31, 32])
@pytest.mark.slow_but("3", "15", "31")
def test_a_job_that_fails_at_any_write_resumes_to_the_same_weights(here, monkeypatch, failing):
    train("whole", validation="dev.conll")
    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "_CHECKPOINT_SPACING", 0)
    writes = []

    def counted(real):
        def write(*arguments, **options):
            writes.append(1)
            if len(writes) == failing:
                raise OSError(28, "No space left on device")
            return real(*arguments, **options)

        return write

    monkeypatch.setattr(FrozenLearner, "save", counted(FrozenLearner.save))
    monkeypatch.setattr(shutil, "copyfile", counted(shutil.copyfile))
    with pytest.raises(MemfitError, match=r"disk is full.*resumes"):
        train(validation="dev.conll")
    assert not (here / "out").exists()
    with pytest.raises(InputError, match=r"unfinished job.*--dropout \(was 0.5, now 0.1\)"):
        train(validation="dev.conll", dropout=0.1)
    assert train(validation="dev.conll").plan["resumed_rows"] > 0
    assert weights("out") == weights("whole")
    assert [(e["loss"], e["validation"]) for e in read_log("out")] == [
        (e["loss"], e["validation"]) for e in read_log("whole")
    ]
    assert [path.name for path in (here / ".out.memfit").iterdir()] == ["finished"]


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 5000)], ids=["gone", "cut"])
def test_a_checkpoint_whose_weights_are_harmed_starts_again(here, monkeypatch, harm):
    write_conll("train.conll", TRAIN[:20])
    train("whole")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(import_module("memfit.train.job"), "describe_epoch", lambda *given: 1 / 0)
        train()
    harm(next(here.glob(".out.memfit/work/step-*")))
    assert "resumed_rows" not in train().plan and weights("out") == weights("whole")


def test_a_finished_job_is_left_alone_and_other_folders_are_never_replaced(here, zoo):
    first = train(test="dev.conll")
    written = (here / "out/tagger.safetensors").stat().st_mtime_ns
    again = train(test="dev.conll", budget="1GiB")
    assert (again.rows, again.plan["test_f1"]) == (first.rows, first.plan["test_f1"])
    assert (here / "out/tagger.safetensors").stat().st_mtime_ns == written
    write_conll("dev.conll", DEV[1:])
    with pytest.raises(InputError, match=r"the test data \(dev.conll\) changed"):
        train(test="dev.conll")
    train(test="dev.conll", overwrite=True)
    shutil.copytree(zoo(), "theirs")
    with pytest.raises(InputError, match="memfit did not write"):
        train("theirs", overwrite=True)
    with pytest.raises(InputError, match="would replace the model"):
        train("theirs", model="theirs", overwrite=True)
    with pytest.raises(InputError, match="would replace the model"):
        train(model="out", overwrite=True)


def test_files_that_only_share_a_name_with_ours_are_never_replaced(here):
    (here / "mine").mkdir()
    (here / "mine/training.json").write_text('{"version": 1, "model": "bert"}')
    with pytest.raises(InputError, match="memfit did not write"):
        train("mine", overwrite=True)
    with pytest.raises(InputError, match="--receipt"):
        train(receipt="glove.txt")


def test_validation_data_with_no_entity_gets_a_warning(here, capsys):
    train(validation=write_conll("none.conll", [(["the", "a"], [])]), limit=10, epochs=1)
    assert "every tag in the validation data is O" in capsys.readouterr().err


def test_too_many_labels_are_refused_in_evaluate_too(here):
    train(limit=10, epochs=1)
    write_jsonl("many.jsonl", [{"tokens": ["a"] * 20_001, "tags": [f"B-L{at}" for at in range(20_001)]}])
    with pytest.raises(InputError, match="line 1: there are more than 20,000 labels"):
        memfit.evaluate("out", "many.jsonl", threads=1, max_row_bytes="8MiB")


def test_a_dry_run_and_a_short_disk_come_before_any_work(here, zoo, monkeypatch):
    plan = train(model=zoo(), validation="dev.conll", dry_run=True).plan
    assert plan["cache_bytes"] == 2 * 32 * sum(len(words) for words, _ in TRAIN + DEV) < plan["disk_bytes"]
    assert plan["estimated_seconds"] >= 0 and plan["estimated_rows"] == 200
    monkeypatch.setattr(
        shutil,
        "disk_usage",
        lambda path: namedtuple("Usage", "free")(plan["disk_bytes"] - plan["cache_bytes"]),
    )
    with pytest.raises(MemfitError, match="--cache-dir on another disk"):
        train(model=zoo(), validation="dev.conll")
    assert sorted(path.name for path in here.iterdir()) == ["dev.conll", "glove.txt", "train.conll"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.conll",
            "Marta B-PER\nleft O\nfor\nParis B-LOC\nnow O\n",
            "a.conll, line 3: it has fewer columns",
        ),
        (
            "a.jsonl",
            '{"tokens": ["a"], "tags": ["O"]}\n{"tokens": ["a"], "tags": []}',
            "line 2: it has 1 word and 0",
        ),
        ("a.jsonl", '{"tokens": ["a"], "ner_tags": [3]}', "line 1: its tag '3' is a number"),
        ("a.jsonl", '{"tokens": ["a"], "tags": null}', "line 1: its tags are null"),
        ("a.jsonl", '{"tokens": ["a"], "pos": ["DT"]}', "--tag-column"),
        ("a.conll", "a O\nb O\n", "every tag in the training data is O"),
        ("a.conll", "", "has no sentences"),
    ],
)
def test_bad_sentences_are_refused(here, name, content, message):
    (here / name).write_text(content)
    with pytest.raises(InputError, match=message):
        train(inputs=name)


def test_bad_sentences_can_be_set_aside(here):
    (here / "bad.conll").write_text("Marta B-PER\nleft\nnow O\n\n" + (here / "train.conll").read_text())
    assert train(inputs="bad.conll", skip_bad_rows=True).counts["rejected"] == 1
    assert json.loads((here / "out.rejected").read_text())["line"] == 2
    train("clean")
    assert weights("out") == weights("clean")


@pytest.mark.parametrize(
    "options",
    [
        *({"epochs": 0}, {"epochs": 1.5}, {"dropout": 1}, {"learning_rate": float("nan")}, {"decay": -1}),
        *({"validation_split": 20}, {"validation_split": 0.001}, {"patience": 2}, {"method": "lora"}),
        *({"validation_split": 0.2, "validation": "dev.conll"}, {"tag_column": 9}, {"max_length": 64}),
        *({"cache_dir": "dev.conll"}, {"method": "finetune"}, {"batch_size": 0}, {"seed": -1}),
        *({"seed": 10**400}, {"limit": 0}),
    ],
)
def test_a_bad_flag_is_named(here, options):
    with pytest.raises(InputError, match=f"--{next(iter(options)).replace('_', '-')}"):
        train(**options)


def look_up(path, words):
    folder = path.with_name(f"{path.name}-converted")
    folder.mkdir()
    text = VectorsText(path)
    text.convert(folder, lambda rows: None)
    shape = load_file(folder / "model.safetensors")["vectors"].shape
    lexicon = Lexicon(Weights([folder / "model.safetensors"]), VectorsSpec(shape[1], shape[0], 512))
    lexicon.read(lexicon.rows(words), out := np.empty((len(words), shape[1]), np.float32))
    lexicon.close()
    return out


def test_glove_and_word2vec_files_give_their_vectors(tmp_path):
    table = write_vectors(tmp_path / "glove", more=[". . .", "at 5", "1984", *(f"w{n}" for n in range(3000))])
    write_vectors(tmp_path / "word2vec", counts=True, more=list(table))
    plain, counted = (tmp_path / "glove").read_bytes(), (tmp_path / "word2vec").read_bytes()
    forms = {
        "fasttext.vec": counted.replace(b"\n", b" \n"),
        "packed.gz": gzip.compress(plain),
        "windows": b"\xef\xbb\xbf" + plain.replace(b"\n", b"\r\n"),
        "wide": plain.decode().encode("utf-16"),
        "repeats": plain + b"\nthe" + b" 9" * 12 + b"\ncut\xc3" + b" 9" * 12,
    }
    for name, content in forms.items():
        (tmp_path / name).write_bytes(content)
    for name in ("glove", "word2vec", *forms):
        vectors = look_up(tmp_path / name, [*table, "KÖLN", "unlisted"])
        np.testing.assert_allclose(vectors, [*table.values(), table["köln"], np.zeros(12)], atol=2e-3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a 0.1 0.2\nb 0.3\n", "line 2 is not a word and 2 numbers"),
        (b"a 0.1 0.2\n7 0.3\n", "line 2 is not a word and 2 numbers"),
        (b"a 0.1 0.2\nb 0.3 0.4 0.5\n", "line 2 is not a word and 2 numbers"),
        (b"a 0.1 0.2\nb 0.3 nan\n", "line 2 has a number that is NaN"),
        (b"3 2\na 0.1 0.2\n", "has 1 vectors, and its first line says 3"),
        (b"1 2\nthe \x00\x00\x80?\x00\x00\x80?\n", "binary format"),
        (b"Marta B-PER\n", "MODEL comes first"),
        (b"", "MODEL comes first"),
    ],
)
def test_a_bad_vectors_file_is_refused(tmp_path, content, message):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(InputError, match=message):
        look_up(tmp_path / "bad", [])


def test_vectors_that_the_first_release_cached_are_used(here, zoo):
    model, cache = zoo(), import_module("memfit.train.frozen.cache")
    with mock.patch.object(cache, "entry_folder", wraps=cache.entry_folder) as naming:
        train("first", model, epochs=1, limit=30, cache_dir="cache")
    digest = naming.call_args.args[2][1]
    (entry,) = here.glob("cache/sentences-*")
    # Its key, spelled out: the fingerprint of each file that was read, the length, and the corpus.
    files = {name: fingerprint(model / name) for name in naming.call_args_list[0].args[2][0][0]["files"]}
    files |= {
        name: fingerprint(model / name) for name in ("config.json", "tokenizer.json", "tokenizer_config.json")
    }
    text = json.dumps([1, [[files, 512], digest]], sort_keys=True)
    entry.rename(entry.with_name(f"sentences-{hashlib.blake2b(text.encode(), digest_size=12).hexdigest()}"))
    assert train("again", model, epochs=1, limit=30, cache_dir="cache").plan["embedded_tokens"] == 0
