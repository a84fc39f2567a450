"""--reuse and repeated texts give what a fresh run gives, or are refused."""

import io
import json
import os
import random
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from predict.test_chunking import prose

import memfit
from memfit.job.output import durable
from memfit.predict import repeats
from memfit.tables import origin
from support.command import read_jsonl, write_jsonl

# Some differ only in what a careless reader or writer would lose.
TEXTS = [
    "Marta left",
    "=1",
    "'=1",
    "a\r\nb",
    "a\nb",
    "a\rb",
    " a",
    "a",
    'a "b", \\"c',
    "null",
    "\ufeffa",
    "😀\0",
]


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl("in.jsonl", [{"id": number, "text": text} for number, text in enumerate([*TEXTS, None])])


def close(one, other):
    if isinstance(one, dict):
        return list(one) == list(other) and close(list(one.values()), list(other.values()))
    if isinstance(one, list):
        return len(one) == len(other) and all(map(close, one, other))
    return one == (pytest.approx(other, abs=1e-5) if isinstance(other, float) else other)


@pytest.mark.parametrize("earlier", ["old.parquet", "old/", "old.jsonl", "old.csv"])
def test_each_format_gives_a_fresh_runs_rows(zoo, earlier):
    model = zoo("roberta")
    memfit.predict(model, "in.jsonl", earlier, output_column="vector")
    write_jsonl("in.jsonl", [{"text": text, "day": 2} for text in ["new", *TEXTS[::-1], None]])
    receipt = memfit.predict(model, "in.jsonl", "out.jsonl", reuse=earlier)
    assert receipt.counts["reused"] == len(TEXTS) - 2 * earlier.endswith("csv")
    memfit.predict(model, "in.jsonl", "fresh.jsonl")
    assert close(read_jsonl("out.jsonl"), read_jsonl("fresh.jsonl"))


@pytest.mark.parametrize("earlier", ["old.parquet", "old.jsonl", "old.csv"])
@pytest.mark.parametrize(
    ("head", "options"),
    [
        ("ner", {}),
        ("classify", {"top_k": 2, "max_length": 8, "text_column": "text"}),
        pytest.param("qa", {}, marks=pytest.mark.slow),
        pytest.param("rerank", {}, marks=pytest.mark.slow),
        pytest.param("fill-mask", {"task": "sparse", "top_k": 99}, marks=pytest.mark.slow),
    ],
)
def test_every_kind_of_result_comes_back_as_it_was(zoo, earlier, head, options):
    texts = [prose(seed, 1) for seed in (0, 1, 0, 2, 1)]
    write_jsonl(
        "in.jsonl", [{"text": text, "context": text, "query": "cat", "question": "a"} for text in texts]
    )
    first = memfit.predict(zoo("bert", head), "in.jsonl", earlier, **options)
    saved = pq.read_table(earlier) if "parquet" in earlier else Path(earlier).read_bytes()
    again = memfit.predict(zoo("bert", head), "in.jsonl", earlier, reuse=earlier, overwrite=True, **options)
    assert (first.counts["reused"], again.counts) == (2, first.counts | {"reused": 5})
    assert saved == (pq.read_table(earlier) if "parquet" in earlier else Path(earlier).read_bytes())


@pytest.mark.parametrize("earlier", ["old.parquet", "old.jsonl", "old.csv"])
@pytest.mark.parametrize("small", [[], ["Marta"]])
@pytest.mark.slow_but("small0-old.jsonl")
def test_a_row_too_large_for_the_plan_is_passed_over(zoo, earlier, small):
    rows = [{"text": text} for text in small]
    write_jsonl("in.jsonl", [{"text": "a,\n" * 600_000}, *rows])
    memfit.predict(zoo(), "in.jsonl", earlier)
    write_jsonl("in.jsonl", [{"text": "new"}, *rows])
    receipt = memfit.predict(zoo(), "in.jsonl", "out.jsonl", reuse=earlier)
    assert receipt.rows == 1 + len(small) and (receipt.counts["reused"] == len(small) or "csv" in earlier)


def test_one_command_keeps_an_index_up_to_date(zoo):
    os.mkdir("docs")
    for number in range(20):
        Path(f"docs/{number}.md").write_text(prose(number, 10))
    daily = {"chunk": 40, "reuse": "index.parquet", "overwrite": True}
    assert "no index.parquet to reuse yet" in memfit.predict(zoo(), "docs", "index.parquet", **daily).notes[0]
    before = set(pq.read_table("index.parquet")["text"].to_pylist())
    Path("docs/3.md").write_text("A new start.\n\n" + prose(3, 10))
    Path("docs/4.md").unlink()
    Path("docs/5.md").rename("docs/moved.md")
    Path("docs/new.md").write_text(prose(99, 10))
    receipt = memfit.predict(zoo(), "docs", "index.parquet", **daily)
    memfit.predict(zoo(), "docs", "fresh.parquet", chunk=40)
    rows, fresh = (pq.read_table(name).to_pylist() for name in ("index.parquet", "fresh.parquet"))
    assert close(rows, fresh)
    assert receipt.rows > receipt.counts["reused"] == sum(row["text"] in before for row in fresh)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "int8"},
        {"dimensions": 8},
        {"prompt": "a"},
        {"max_length": 16},
        {"pooling": "cls"},
        {"chunk": 64},
    ],
)
def test_other_options_are_refused(zoo, options):
    memfit.predict(zoo(), "in.jsonl", "old.parquet", **options)
    with pytest.raises(memfit.InputError, match=f"cannot be reused.* --{min(options).replace('_', '-')} "):
        memfit.predict(zoo(), "in.jsonl", "out.parquet", reuse="old.parquet")
    assert not os.path.exists("out.parquet")


def test_a_copy_of_the_model_and_output_will_do_but_not_one_changed_weight(zoo):
    memfit.predict(zoo(), "in.jsonl", "old.parquet")
    shutil.copytree(zoo(), "copy", copy_function=shutil.copyfile)
    shutil.copyfile("old.parquet", "elsewhere.parquet")
    receipt = memfit.predict("copy", "in.jsonl", "a.npy", reuse="elsewhere.parquet", threads=1, task="embed")
    assert receipt.counts["reused"] == len(TEXTS)
    with open("copy/model.safetensors", "r+b") as file:
        file.seek(70_001)
        byte = file.read(1)[0]
        file.seek(70_001)
        file.write(bytes([byte ^ 1]))
    with pytest.raises(memfit.InputError, match="the model changed"):
        memfit.predict("copy", "in.jsonl", "b.npy", reuse="elsewhere.parquet")


def rewrite_parquet(name):
    reader = pq.ParquetFile(name)
    table = reader.read().set_column(1, "text", pa.array(["other"] * reader.metadata.num_rows))
    pq.write_table(table.replace_schema_metadata(reader.metadata.metadata), name)


def change_bytes(name):
    status = os.stat(name)
    Path(name).write_bytes(Path(name).read_bytes().replace(b"Marta", b"Paris"))
    os.utime(name, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    ("name", "options", "edit", "message"),
    [
        ("old.parquet", {}, rewrite_parquet, "changed after memfit wrote it"),
        ("old.parquet", {}, change_bytes, "changed after memfit wrote it"),
        ("old.jsonl", {}, change_bytes, "changed after memfit wrote it"),
        ("old.csv", {}, change_bytes, "changed after memfit wrote it"),
        (
            "old.parquet",
            {},
            lambda name: pd.DataFrame({"text": ["a"]}).to_parquet(name),
            "nothing says which",
        ),
        ("old.jsonl", {}, lambda name: shutil.rmtree(f".{name}.memfit"), "hidden folder"),
        ("old.parquet", {}, os.unlink, "does not exist"),
        ("old.npy", {}, None, "each text beside its result"),
        ("old.parquet", {"keep_columns": "id"}, None, "include text in --keep-columns"),
    ],
)
def test_an_output_that_cannot_be_trusted_is_refused(zoo, name, options, edit, message):
    memfit.predict(zoo(), "in.jsonl", name, **options)
    if edit:
        edit(name)
    with pytest.raises(memfit.InputError, match=message):
        memfit.predict(zoo(), "in.jsonl", "out.jsonl", reuse=name)


@pytest.mark.parametrize(
    ("line", "options"), [('{"text": 1.10}', {}), ('{"text": "a", "Text": "b"}', {"keep_columns": "Text"})]
)
def test_a_result_is_not_found_by_a_text_that_was_not_run(zoo, line, options):
    Path("in.jsonl").write_text(line)
    memfit.predict(zoo(), "in.jsonl", "old.parquet", **options)
    with pytest.raises(memfit.InputError, match="each row's text"):
        memfit.predict(zoo(), "in.jsonl", "out.jsonl", reuse="old.parquet")


def test_the_first_day_may_find_an_empty_folder(zoo):
    os.mkdir("index")
    daily = {"reuse": "index/", "overwrite": True}
    assert memfit.predict(zoo(), "in.jsonl", "index/", **daily).counts["reused"] == 0
    assert memfit.predict(zoo(), "in.jsonl", "index/", **daily).counts["reused"] == len(TEXTS)


def test_a_job_that_stopped_as_it_replaced_what_it_reuses_is_finished(zoo, monkeypatch):
    daily = partial(memfit.predict, zoo(), "in.jsonl", "index.jsonl", reuse="index.jsonl", overwrite=True)
    daily()
    write_jsonl("in.jsonl", [{"text": "new"}])
    with monkeypatch.context() as stopping, pytest.raises(ZeroDivisionError):
        stopping.setattr(durable, "move_into_place", lambda *_: 1 / 0)
        daily()
    assert daily().plan["resumed_rows"] == 1
    assert [row["text"] for row in read_jsonl("index.jsonl")] == ["new"]


def test_a_folder_with_another_jobs_part_is_refused(zoo):
    memfit.predict(zoo(), "in.jsonl", "old/")
    memfit.predict(zoo(), "in.jsonl", "int8.parquet", dtype="int8")
    os.rename("int8.parquet", "old/z.parquet")
    with pytest.raises(memfit.InputError, match="different jobs"):
        memfit.predict(zoo(), "in.jsonl", "out.jsonl", reuse="old")


def test_a_copy_of_the_output_being_replaced_has_its_record(zoo):
    memfit.predict(zoo(), "in.jsonl", "out.jsonl")
    shutil.copyfile("out.jsonl", "backup")
    os.utime("out.jsonl", (0, 0))
    assert memfit.predict(zoo(), "in.jsonl", "out.jsonl", reuse="backup", overwrite=True).counts["reused"]


def test_a_repeated_text_is_run_once(zoo):
    texts = [f"Marta {number} left" for number in range(1500)]
    picked = texts + random.Random(0).choices(texts, k=2000)
    Path("in.jsonl").write_text("\n".join(map(json.dumps, [texts[0], *picked])))
    receipt = memfit.predict(zoo(), "in.jsonl", "out.npy")
    with memfit.load(zoo()) as model:
        np.testing.assert_allclose(np.load("out.npy")[1:], list(model.predict(picked)), atol=1e-5)
    assert receipt.counts["reused"] == 2001


def test_a_sealed_file_shows_any_changed_byte():
    entry = origin.footer_entry({"version": 1})[origin.FOOTER_KEY]
    chance = random.Random(0)
    # A document may quote such a record, and only the footer's counts.
    file = io.BytesIO(entry + chance.randbytes(3 << 20) + entry + b"PAR1")
    origin.seal(file)
    data = file.getvalue()
    assert origin.read_sealed(io.BytesIO(data)) == ({"version": 1}, True)
    for at in [*chance.sample(range(len(data)), 5), *range(len(data) - len(entry) - 4, len(data), 3)]:
        assert not origin.read_sealed(io.BytesIO(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]))[1]


def test_the_cache_forgets_but_never_errs(tmp_path, monkeypatch):
    for name, value in {"_SLOTS": 64, "_FILE_BYTES": 2048, "_BUFFER_BYTES": 256}.items():
        monkeypatch.setattr(repeats, name, value)
    chance, cache, truth, hits = random.Random(0), repeats.Repeats(tmp_path), {}, 0
    for _ in range(5000):
        key = chance.choice([b"plumless", b"buckeroo", b"%d" % chance.randrange(200)])  # two share a CRC-32
        found = cache.get(key)
        assert found in (None, truth.get(key))
        hits += found is not None
        if found is None:
            truth[key] = chance.randbytes(chance.randrange(100))
            cache.put(key, truth[key])
            assert cache.get(key) == truth[key]
    cache.close()
    assert 1000 < hits < 4000
