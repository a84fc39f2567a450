"""Folders and patterns: which files hold the rows."""

import json
import os
import shutil

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tables.test_read_support import NER, TEXT

import memfit
from memfit.errors import InputError
from memfit.tables.open import open_source
from memfit.tables.rows import ReadOptions


def opened(*inputs, **options):
    return open_source(inputs, ReadOptions(TEXT, **options))


def texts(source):
    return [row.fields["text"] for row in source.read()]


def named(*inputs):
    source = opened(*inputs)
    return texts(source), source.notes


def test_a_folder_of_parts(tmp_path):
    with pytest.raises(InputError, match="no Parquet or Arrow files"):
        opened(tmp_path)
    for folder in ("lang=en", "lang=f%20r", "_temporary"):
        (tmp_path / folder).mkdir()
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "_temporary" / "part-0.parquet").touch()
    pq.write_table(pa.table({"text": ["b"], "n": [2]}), tmp_path / "lang=en" / "part-10.parquet")
    pq.write_table(pa.table({"text": ["a"]}), tmp_path / "lang=en" / "part-2.parquet")
    pq.write_table(
        pa.table({"n": pa.array([3], pa.int8()), "text": ["c"]}), tmp_path / "lang=f%20r" / "part-1.parquet"
    )
    table = opened(tmp_path)
    assert table.scan(True).columns == {"text": pa.string(), "lang": pa.string(), "n": pa.int64()}
    assert [tuple(row.cells.values()) for row in table.read()] == [
        ("a", "en", None),
        ("b", "en", 2),
        ("c", "f r", 3),
    ]
    assert [row.cells for row in opened(tmp_path, keep_columns=("lang",)).read(2)] == [{"lang": "f r"}]


def test_the_parts_of_a_folder_give_the_task_the_same_columns(tmp_path):
    part(tmp_path / "0.parquet")
    pq.write_table(pa.table({"tokens": [["a"]]}), tmp_path / "1.parquet")
    with pytest.raises(InputError, match=r"1\.parquet has no column 'text'"):
        opened(tmp_path)
    with pytest.raises(InputError, match=r"1\.parquet: the task reads 'text', 'tokens'"):
        open_source([tmp_path], ReadOptions(NER))


def part(path, text=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"text": [text or path.name]}), path)


def test_parts_with_no_suffix_are_read_and_what_is_left_out_is_said(tmp_path):
    for name in ("000000_0", "a.parquet", "b.0.parq", "c.parquet.bak"):
        part(tmp_path / name)
    assert opened(tmp_path).notes == [
        f"left out {tmp_path / 'c.parquet.bak'}, a file not named as Parquet or Arrow"
    ]
    (tmp_path / "LICENSE").write_text("PAR1 is not enough")
    os.mkfifo(tmp_path / "pipe")
    table = opened(tmp_path)
    assert texts(table) == ["000000_0", "a.parquet", "b.0.parq"]
    assert table.notes == [f"left out 3 files not named as Parquet or Arrow, such as {tmp_path / 'LICENSE'}"]


def test_linked_folders_are_read_once(tmp_path):
    table = tmp_path / "table"
    for path in (table / "year=1" / "a.pq", tmp_path / "disk" / "b.pq", tmp_path / "beside.pq"):
        part(path)
    for name, target in {"year=2": "../disk", "latest": "year=1", "loop": ".", "up": ".."}.items():
        (table / name).symlink_to(target)
    assert [row.cells for row in opened(table).read()] == [
        {"text": "a.pq", "year": "1"},
        {"text": "b.pq", "year": "2"},
    ]
    (table / "year=3").symlink_to("../unmounted")
    with pytest.raises(InputError, match=r"cannot read .*year=3: No such file"):
        opened(table)


def test_of_a_streams_folder_only_committed_files_are_read(tmp_path):
    log = tmp_path / "_spark_metadata"
    log.mkdir()
    for name in ("a", "b", "c", "expired", "failed"):
        part(tmp_path / "lang=en" / f"{name}.parquet", name)
    with pytest.raises(InputError, match="has not committed"):
        opened(tmp_path)
    for batch, names in {"8": ["expired"], "9.compact": "ab", "10": "c", ".11.tmp": ["failed"]}.items():
        lines = [json.dumps({"path": f"s3a://moved/lang=en/{name}.parquet"}) for name in names]
        (log / batch).write_text("\n".join(["v1", *lines]))
    for given in (tmp_path, tmp_path / "lang=en"):
        table = opened(given)
        assert texts(table) == ["a", "b", "c"]
        assert table.notes[0].startswith("left out 2 files that Spark's stream has not committed")
    for damaged in ("v2", "v1\n{", "v1\n[]", 'v1\n{"path": 1}'):
        (log / "11").write_text(damaged)
        with pytest.raises(InputError, match="11 is not a Spark stream's log"):
            opened(tmp_path)


@pytest.mark.parametrize("name", ["base_0000005", "delta_0000001_0000001_0000"])
def test_a_transactional_hive_table_is_refused(tmp_path, name):
    part(tmp_path / name / "000000_0")
    with pytest.raises(InputError, match="is a transactional Hive table"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("kind", "log", "files"),
    [
        ("Delta", "_delta_log/00000000000000000000.json", "lang=en"),
        ("Hudi", ".hoodie/hoodie.properties", "lang=en"),
        ("Iceberg", "metadata/v2.metadata.json", "data/lang=en"),
    ],
)
def test_a_table_that_keeps_deleted_rows_is_refused_from_above_and_within(tmp_path, kind, log, files):
    table = tmp_path / "table"
    for folder in (table / files, (table / log).parent):
        folder.mkdir(parents=True)
    pq.write_table(pa.table({"text": ["deleted"]}), table / files / "part-0.parquet")
    (table / log).touch()
    for given in (tmp_path, table, (table / files).parent, table / files):
        with pytest.raises(InputError, match=f"table is an? {kind} table"):
            opened(given)
    (table / log).unlink()
    (table / log).parent.rename(table / "other")
    assert texts(opened(table)) == ["deleted"]


def test_a_codec_may_end_a_parts_name_and_a_link_to_a_part_is_not_another(tmp_path):
    for name in ("a.parquet.gzip", "b.c000"):
        part(tmp_path / name)
    (tmp_path / "latest.parquet").symlink_to("b.c000")
    assert named(tmp_path) == (["a.parquet.gzip", "b.c000"], [])


def test_links_to_one_file_elsewhere_are_each_a_part(tmp_path):
    part(tmp_path / "blob")  # as in the hub's cache, when two shards are equal
    (tmp_path / "data").mkdir()
    for name in ("0.parquet", "1.parquet"):
        (tmp_path / "data" / name).symlink_to("../blob")
    assert named(tmp_path / "data") == (["blob", "blob"], [])


def test_a_streams_log_rules_its_other_folders_and_its_linked_partitions(tmp_path):
    for name in (
        "disk/a.parquet",
        "disk/failed.parquet",
        "stream/copy/b.parquet",
        "stream/_spark_metadata/0",
    ):
        part(tmp_path / name)
    (tmp_path / "stream/lang=en").symlink_to("../disk")
    (tmp_path / "stream/_spark_metadata/0").write_text('v1\n{"path": "/a.parquet"}')
    for given in (tmp_path / "stream", f"{tmp_path}/stream/lang=*/*"):
        assert named(given)[0] == ["a.parquet"]


def test_a_stream_that_lacks_a_file_or_a_log_is_refused(tmp_path):
    (tmp_path / "_spark_metadata").mkdir()
    part(tmp_path / "a.parquet")
    (tmp_path / "_spark_metadata/0").write_text('v1\n{"path": "/a.parquet"}\n{"path": "/b.parquet"}')
    with pytest.raises(InputError, match=r"lacks b\.parquet"):
        opened(tmp_path)
    part(tmp_path / "b.parquet")
    (tmp_path / "_spark_metadata/2").write_text("v1")
    with pytest.raises(InputError, match="lacks the log of batch 1"):
        opened(tmp_path)


@pytest.mark.parametrize("depth", [0, 1])
def test_a_saved_dataset_is_read_without_its_caches(tmp_path, depth):
    dataset = datasets.Dataset.from_dict({"text": ["a", "b", "c"]})
    dataset.save_to_disk(tmp_path / "one", num_shards=2)
    datasets.load_from_disk(tmp_path / "one").map(lambda row: {"text": "mapped"})
    assert any(tmp_path.glob("one/cache-*.arrow"))
    given = tmp_path if depth else tmp_path / "one"
    assert named(given) == (["a", "b", "c"], [])
    assert [row.fields["text"] for row in opened(given).read(skip=2)] == ["c"]
    next(tmp_path.glob("one/data-00001*")).unlink()
    with pytest.raises(InputError, match=r"data-00001-of-00002\.arrow is missing"):
        opened(given)
    shutil.rmtree(tmp_path / "one")
    datasets.DatasetDict(train=dataset, test=dataset).save_to_disk(tmp_path / "one")
    with pytest.raises(InputError, match="splits train, test"):
        opened(given)


@pytest.mark.parametrize("pattern", ["**", "**/*.parquet", "**/**/part*"])
def test_a_pattern_reads_no_file_twice(tmp_path, pattern):
    part(tmp_path / "table.parquet" / "part-0.parquet", "once")
    assert named(f"{tmp_path}/{pattern}") == (["once"], [])


@pytest.mark.parametrize(
    ("kind", "log", "file"),
    [
        ("Delta", "_delta_log/0.json", "a.parquet"),
        ("Delta", "_delta_log/0.json", "xY/a.parquet"),
        ("Delta", "_delta_log/0.json", "_change_data/lang=en/a.parquet"),
        ("Hudi", ".hoodie/hoodie.properties", "2024/01/31/a.parquet"),
        ("Paimon", "snapshot/LATEST", "bucket-0/a.parquet"),
        ("Iceberg", "metadata/v2.metadata.json", "data/0101/1100/a.parquet"),
        ("transactional Hive", "base_0000005/x", "delta_0000001_0000001_0000/000000_0"),
        ("transactional Hive", "base_0000005_v0000012/x", "000000_0"),
    ],
)
def test_a_table_that_keeps_deleted_rows_is_refused_however_it_is_named(tmp_path, kind, log, file):
    table = tmp_path / "table"
    part(table / log)
    part(table / file)
    (tmp_path / "link").symlink_to((table / file).parent)
    name = os.path.basename(file)
    for given in (table / file, (table / file).parent, f"{tmp_path}/t*/**/{name}", tmp_path / "link" / name):
        with pytest.raises(InputError, match=f"table is an? {kind} table"):
            named(given)
    part(tmp_path / "export/a.parquet")
    assert named(f"{tmp_path}/export/*") == (["a.parquet"], [])


@pytest.mark.parametrize(
    ("extra", "beside", "why"),
    [
        ("failed.parquet", "_spark_metadata/0", "has not committed"),
        ("_temporary/0/task/failed.parquet", "_temporary/0/_started", "has not finished"),
        ("cache-0123456789abcdef.arrow", "dataset_info.json", "cached for"),
    ],
)
def test_a_pattern_leaves_out_what_the_folder_does(tmp_path, extra, beside, why):
    for name in ("a.parquet", extra, beside):
        part(tmp_path / name)
    (tmp_path / beside).write_text('v1\n{"path": "/a.parquet"}')
    for given in (tmp_path, tmp_path / "a.parquet"):
        assert named(given)[0] == ["a.parquet"]
    rows, notes = named(f"{tmp_path}/**/*.[pa]*")
    assert rows == ["a.parquet"] and why in notes[0]
    for given in (tmp_path / extra, f"{tmp_path / extra}*"):
        with pytest.raises(InputError, match=why):
            named(given)


def test_a_stream_of_json_is_read_by_its_log(tmp_path):
    for folder in ("_spark_metadata", "lang=en"):
        (tmp_path / folder).mkdir()
    for name in ("committed", "failed"):
        (tmp_path / f"lang=en/{name}.json").write_text(json.dumps({"text": name}))
    (tmp_path / "_spark_metadata/0").write_text('v1\n{"path": "/lang=en/committed.json"}')
    assert named(f"{tmp_path}/*/*.json")[0] == ["committed"]


def test_naming_several_partitions_says_that_their_column_is_missing(tmp_path):
    for name in ("lang=en/0.parquet", "lang=en/1.parquet"):
        part(tmp_path / name)
    assert named(f"{tmp_path}/*/*.parquet")[1] == []
    part(tmp_path / "lang=fr/0.parquet")
    (note,) = named(f"{tmp_path}/*/*.parquet")[1]
    assert note.startswith("lang=fr in a path becomes a column only if")


@pytest.mark.parametrize(
    "names",
    [
        ("data/train-00000-of-00001", "data/validation-00000-of-00001", "data/test-00000-of-00001"),
        ("data/train-00000-of-00001-1a2b", "data/unsupervised-00000-of-00001-3c4d"),
        ("train/0000", "test/0000"),
        ("en/my_train/part", "en/dev-set/part"),
        ("imdb-train", "imdb-test"),
        ("training1", "eval.2"),
    ],
)
def test_a_folder_of_splits_is_refused_with_their_names(tmp_path, names):
    for name in names:
        part(tmp_path / f"{name}.parquet", name)
    splits = sorted(set(map(str, datasets.data_files.get_data_patterns(str(tmp_path)))) - {"train"})
    with pytest.raises(InputError, match=f"the splits train, {', '.join(splits)}: give one") as refusal:
        named(tmp_path)
    assert named(str(refusal.value).split("'")[1])[0] == [names[0]]
    pattern = f"{tmp_path}/**/*.parquet"
    assert len(named(pattern)[0]) == len(names)
    with pytest.raises(InputError, match="the splits train, "):
        open_source([pattern], ReadOptions(TEXT), one_split=True)
    each = [tmp_path / f"{name}.parquet" for name in names]
    assert open_source(each, ReadOptions(TEXT), one_split=True).scan(False).rows == len(names)


@pytest.mark.parametrize(
    "names",
    [
        ("en/train-00000-of-00002", "en/train-00001-of-00002", "fr/train-00000-of-00001"),
        ("latest", "trainers", "devon"),
        ("env=dev/0", "env=test/0"),
    ],
)
def test_other_names_are_no_splits(tmp_path, names):
    for name in names:
        part(tmp_path / f"test/{name}.parquet")
    for given in (tmp_path / "test", f"{tmp_path}/test/**/*.parquet"):
        assert open_source([given], ReadOptions(TEXT), one_split=True).scan(False).rows == len(names)


@pytest.mark.parametrize("names", [("eng.train", "eng.testa"), ("trainset.txt", "testdata.txt")])
def test_splits_have_more_names_than_datasets_knows(tmp_path, names):
    for name in names:
        (tmp_path / name).write_text("a")
    options = ReadOptions(TEXT, input_format="txt")
    with pytest.raises(InputError, match="the splits train, ") as refusal:
        open_source([f"{tmp_path}/*"], options, one_split=True)
    assert list(opened(str(refusal.value).split("'")[1], input_format="txt").paths) == [tmp_path / names[0]]


def test_splits_that_are_partitions_are_not_learned_from_together(tmp_path):
    for name in ("train", "test"):
        part(tmp_path / f"split={name}/0.parquet")
    assert len(named(tmp_path)[0]) == 2
    with pytest.raises(InputError, match="the splits train, test"):
        open_source([tmp_path], ReadOptions(TEXT), one_split=True)


def test_a_partitions_value_is_part_of_the_job(tmp_path, zoo):
    part(tmp_path / "in/label=yes/0.parquet")
    job = zoo(), tmp_path / "in", tmp_path / "out.jsonl"
    memfit.predict(*job, quiet=True)
    memfit.predict(*job, quiet=True)
    (tmp_path / "in/label=yes").rename(tmp_path / "in/label=no")
    with pytest.raises(InputError, match="--overwrite"):
        memfit.predict(*job, quiet=True)


def test_an_output_that_would_join_its_input_folder_is_refused(tmp_path, zoo):
    part(tmp_path / "0.parquet")
    for job, output in [(memfit.predict, "out.parquet"), (memfit.predict, "out/"), (memfit.prepare, "out")]:
        with pytest.raises(InputError, match="inside the input folder"):
            job(zoo(), tmp_path, f"{tmp_path}/{output}", quiet=True)
    assert memfit.predict(zoo(), tmp_path, tmp_path / "out.jsonl", quiet=True).rows == 1
