"""`memfit.spark` on a real Spark: a driver, and two executors with one task slot each."""

import gzip
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import pytest

import memfit
import memfit.spark
from memfit.spark.shares import describe_executors
from memfit.tables.columns import wanted_columns
from memfit.tables.open import open_source
from memfit.tables.rows import ReadOptions
from support import tagged, texts
from support.command import MIB, read_jsonl, write_jsonl
from support.spark import (
    driver_jvm,
    executor_logs,
    family,
    python_workers,
    session,
    status_bytes,
    why_no_spark,
)

# PySpark says this of every pandas that is newer than itself.
pytestmark = pytest.mark.filterwarnings("ignore:PySpark does not yet fully support")

WORDS_AND_TAGS = "tokens array<string>, tags array<string>"
QUICKLY = {"epochs": 3, "learning_rate": 0.01, "dropout": 0.0, "quiet": True}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("spark")


@pytest.fixture(scope="module")
def spark(home):
    if reason := why_no_spark():
        pytest.skip(reason)
    (home / "remote").mkdir()
    settings = {
        "spark.executor.memoryOverhead": "1280m",
        "spark.task.maxFailures": "1",
        "spark.sql.codegen.wholeStage": "false",  # compiling a query takes longer than running it
        "spark.sql.codegen.factoryMode": "NO_CODEGEN",
        # A file system that only Hadoop can open, as with HDFS and S3.
        "spark.hadoop.fs.viewfs.mounttable.cluster.link./remote": (home / "remote").as_uri(),
    }
    with session(home, "local-cluster[2,1,512]", settings) as spark:
        yield spark


@pytest.fixture(scope="module")
def vectors(home):
    tagged.write_vectors(home / "vectors.txt")
    return home / "vectors.txt"


@contextmanager
def setting(spark, name, value):
    spark.conf.set(name, value)
    try:
        yield
    finally:
        spark.conf.unset(name)


def frame(spark, rows, schema):
    """Through Arrow, since Python rows would start Python workers of another kind."""
    import pyarrow as pa
    from pyspark.sql.pandas.types import to_arrow_schema
    from pyspark.sql.types import StructType

    schema = StructType.fromDDL(schema)
    return spark.createDataFrame(pa.Table.from_pylist(rows, to_arrow_schema(schema)), schema)


def sentence_rows(count, seed=0):
    made = tagged.sentences(count, seed)
    return [{"tokens": words, "tags": tagged.tags_of(len(words), found)} for words, found in made]


def close_to(value):
    if isinstance(value, dict):
        return {name: close_to(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(close_to, value))
    return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value


def as_dicts(df):
    return [row.asDict(recursive=True) for row in df.collect()]


def test_each_worker_holds_the_smallest_budget_and_loads_the_model_once(spark, home, zoo):
    """It comes first, since the kernel's peak is that of a worker's whole life."""
    model = zoo(task="ner")
    # 240 MB pass through the workers, beside texts that take next to nothing.
    # Each first batch is as large as it may be, and has come before its worker plans.
    wide = "repeat(uuid(), if(id % 1000 = 50, 110000, 1100)) wide"
    df = spark.range(6000, numPartitions=6).selectExpr("'Marta left' text", wide)
    with pytest.raises(memfit.DoesNotFit, match="Spark's batches") as refusal:
        memfit.spark.predict(df, model, budget="100MiB")
    budget = refusal.value.smallest_budget_bytes
    found = memfit.spark.predict(df, model, budget=budget)
    assert found.selectExpr("sum(octet_length(wide))", "count(entities)").collect() == [(6594 * 39600, 6000)]
    workers = python_workers(spark)
    assert 1 <= len(workers) <= 2
    assert 100 * MIB < max(map(status_bytes, workers)) <= budget < 300 * MIB
    assert 1 <= executor_logs(home).count("memfit: loaded") <= len(workers)


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("ner", {"max_length": 32}),
        ("embed", {"dimensions": 8}),
        pytest.param("qa", {}, marks=pytest.mark.slow),
        pytest.param("classify", {"top_k": 2}, marks=pytest.mark.slow),
        pytest.param("rerank", {}, marks=pytest.mark.slow),
        pytest.param("fill-mask", {"task": "sparse", "top_k": 50}, marks=pytest.mark.slow),
    ],
)
def test_predict_equals_the_command(spark, home, zoo, tmp_path, task, options):
    model, rows = zoo(task=task), texts.rows_for(task, [*texts.mixed(150), None, "a\0b"])
    rows = [{"id": number, **row} for number, row in enumerate(rows)]
    memfit.predict(
        model, write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl", quiet=True, **options
    )
    df = frame(spark, rows, ", ".join(f"{name} {'long' if name == 'id' else 'string'}" for name in rows[0]))
    with setting(spark, "spark.sql.execution.arrow.maxRecordsPerBatch", "7"):  # waves straddle batches
        found = as_dicts(memfit.spark.predict(df, model, **options))
    assert found == close_to(read_jsonl(tmp_path / "out.jsonl"))
    assert "budget 1024 MiB" in executor_logs(home)  # the overhead, less the JVM's part


def test_a_bad_row_is_named_or_gets_no_result(spark, zoo):
    from pyspark.errors import PythonException

    df = spark.range(3, numPartitions=1).selectExpr("id", "repeat('word ', if(id = 1, 500, 1)) text")
    options = {"dimensions": 8, "max_row_bytes": "1KiB", "keep_columns": ["id"]}
    found = memfit.spark.predict(df, zoo(), skip_bad_rows=True, **options).collect()
    assert [(row.id, len(row), row.embedding is None) for row in found] == [(n, 2, n == 1) for n in range(3)]
    with pytest.raises(PythonException, match=r"partition 0, row 2, which starts 'word word.*skip_bad_rows"):
        memfit.spark.predict(df, zoo(), **options).collect()


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ("'a' body", {}, "no column 'text'"),
        ("'a' text, 1 Embedding", {}, "already has a column named 'embedding'"),
        ("array('a') text", {}, "is array, not text"),
        ("'a' text", {"stride": 3}, "does not apply"),
        ("'a' text", {"limit": 3}, "does not take limit"),
        ("'a' text", {"model": "no/such/folder"}, "write local:/"),
        ("'a' text", {"model": "local:/no/such/folder"}, "/no/such/folder is neither"),
    ],
)
def test_predict_refuses_on_the_driver(spark, zoo, columns, options, message):
    with pytest.raises(memfit.InputError, match=message):
        memfit.spark.predict(spark.sql(f"select {columns}"), **{"model": zoo(), **options})


@pytest.mark.slow
def test_read_conll_reads_as_the_command_does(spark, home):
    folder = home / "remote" / "corpus"
    folder.mkdir()
    layouts = {
        "a large file.txt": (900, {"line": "{word} NN B-NP {tag}"}),
        "numbered": (40, {"line": "{number}\t{word}\t{tag}\r", "scheme": "BIOES"}),
        "utf16-be.conll": (40, {"encoding": "utf-16-be"}),
        "utf16.conll": (40, {"encoding": "utf-16"}),
        "marked.conll": (40, {"encoding": "utf-8-sig"}),
    }
    for seed, (name, (count, layout)) in enumerate(layouts.items()):
        tagged.write_conll(folder / name, tagged.sentences(count, seed), **layout)
    (folder / "empty").touch()
    (folder / "headed").write_text("\ufeffword tag\n-DOCSTART- O\n\n# text = A\nA\0 B-PER\n# O\n\n\nlast O")
    (folder / "packed.gz").write_bytes(gzip.compress((folder / "utf16.conll").read_bytes()))
    (folder / "packed unannounced").write_bytes(gzip.compress((folder / "a large file.txt").read_bytes()))
    options = ReadOptions(wanted_columns(None, None), input_format="conll")
    with closing(open_source(sorted(folder.iterdir()), options)) as source:
        expected = [row.fields for row in source.read()]
    assert expected[:900] == sentence_rows(900) and len(expected) == 2002
    with setting(spark, "spark.sql.files.maxPartitionBytes", "30000"):  # cuts the large one in mid-sentence
        assert as_dicts(memfit.spark.read_conll(spark, "viewfs://cluster/remote/corpus")) == expected


def test_read_conll_names_a_bad_line(spark, tmp_path):
    from pyspark.errors import PythonException

    path = tmp_path / "ragged.conll"
    path.write_text("a x O\nb y O\n\nc z O\nd\n\ne v B-LOC\n")
    with pytest.raises(PythonException, match=re.escape(f"{path}, line 5: it has fewer columns")):
        memfit.spark.read_conll(spark, path).collect()
    found = memfit.spark.read_conll(spark, path, word_column=2, skip_bad_rows=True).collect()
    assert found == [(["x", "y"], ["O", "O"]), (["v"], ["B-LOC"])]
    with pytest.raises(memfit.InputError, match="does not exist"):
        memfit.spark.read_conll(spark, tmp_path / "absent")


def test_read_conll_reads_every_file_under_a_folder_and_none_twice(spark, tmp_path):
    for seed, name in enumerate(("a.conll", "inner/b.conll", "year=1/c.conll")):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        tagged.write_conll(tmp_path / name, tagged.sentences(5, seed))
    expected = [row for seed in range(3) for row in sentence_rows(5, seed)]
    paths = [tmp_path, f"{tmp_path}/*.conll", tmp_path / "a.conll"]
    assert as_dicts(memfit.spark.read_conll(spark, paths)) == expected


def test_a_worker_does_not_take_the_revision_that_it_holds_for_the_latest(zoo, tmp_path, monkeypatch):
    pytest.importorskip("pyspark")
    from memfit.predict.options import LoadOptions
    from memfit.spark import shipping, worker

    cache = tmp_path / "models--acme--model"
    (cache / "refs").mkdir(parents=True)
    for branch, commit in (("main", "a" * 40), ("old", "b" * 40)):
        (cache / "refs" / branch).write_text(commit)
        shutil.copytree(zoo(task="ner"), cache / "snapshots" / commit)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    flags = LoadOptions(model="", budget="16GiB")
    executors = describe_executors({"spark.master": "local"}.get)
    latest = worker.ModelRequest(shipping.Address("acme/model"), flags, executors, MIB, MIB)
    old = replace(latest, options=replace(flags, revision="old"))
    try:
        pipeline = worker._load(replace(old, commit=worker.describe(old)["commit"]), 0)
        assert worker._reuse(old) is pipeline
        assert worker.describe(latest)["commit"] == "a" * 40
    finally:
        worker.unload()


def test_ranks_that_share_a_host_listen_on_loopback():
    pytest.importorskip("pyspark")
    from memfit.spark.barrier import hosts_of

    assert hosts_of(["node1:4001", "node1:4002"]) == ["127.0.0.1"] * 2
    assert hosts_of(["node1:4001", "node1:4002", "[fd00::2]:4001"]) == ["node1", "node1", "fd00::2"]


@pytest.mark.parametrize("process", ["this", pytest.param("new", marks=pytest.mark.slow)])
def test_a_pipeline_trains_on_annotations_and_loads_again(spark, home, vectors, tmp_path, process):
    from pyspark.ml import Pipeline, PipelineModel

    rows, held_out = sentence_rows(400), 40
    annotations = (
        "transform({}, (result, n) -> named_struct('begin', 10 * n, 'end', 10 * n + 8, 'result', result))"
    )
    df = frame(
        spark, [{"id": n, **row} for n, row in enumerate(rows)], f"id long, {WORDS_AND_TAGS}"
    ).selectExpr(
        f"{annotations.format('tokens')} token",
        f"{annotations.format('tags')} label",
        f"id < {held_out} held",
    )
    tagger = memfit.spark.NerTagger(vectors, tokensCol="token", tagsCol="label", epochs=3, dropout=0.0)
    tagger.setLearningRate(0.01).setParams(validationIndicatorCol="held", budget="700MiB")
    fitted = Pipeline(stages=[tagger.setReceipt(tmp_path / "receipt.json")]).fit(df)

    receipt = json.loads((tmp_path / "receipt.json").read_text())
    shares = [share["sentences"] for share in receipt["plan"]["shares"]]
    assert len(shares) == 2 and min(shares) > 100 and sum(shares) == len(rows) - held_out
    assert receipt["measured_peak_bytes"] <= receipt["budget_bytes"] == 700 * MIB
    assert receipt["plan"]["validation_f1"] > 0.9
    page = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text()
    in_characters = re.search(r"transform\(entities.*", page)[0]
    results = as_dicts(fitted.transform(df.where("held")).selectExpr("entities", f"{in_characters} chunks"))
    found = [row["entities"] for row in results]
    assert [(chunk["begin"], chunk["end"]) for row in results for chunk in row["chunks"]] == [
        (10 * entity["start"], 10 * entity["end"] - 2) for row in found for entity in row
    ]
    spans = [[(entity["label"], entity["start"], entity["end"]) for entity in row] for row in found]
    assert sum(got == gold for got, (_, gold) in zip(spans, tagged.sentences(held_out), strict=True)) >= 34

    fitted.save("viewfs://cluster/remote/saved")
    shutil.move(home / "remote" / "saved", tmp_path / "moved")
    if process == "this":
        again = PipelineModel.load(str(tmp_path / "moved")).transform(df.where("held"))
        assert [row["entities"] for row in as_dicts(again)] == close_to(found)
        return
    words = write_jsonl(tmp_path / "words.jsonl", [{"token": row["tokens"]} for row in rows[:held_out]])
    command = [sys.executable, "-c", _LOAD, tmp_path / "new", tmp_path / "moved", words]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == close_to(found)


_LOAD = """
import json, pathlib, sys
from pyspark.ml import PipelineModel
from support.spark import session
with session(pathlib.Path(sys.argv[1]), "local[1]") as spark:
    found = PipelineModel.load(sys.argv[2]).transform(spark.read.json(sys.argv[3], "token array<string>"))
    print(json.dumps([row.asDict(True)["entities"] for row in found.collect()]))
"""


@pytest.mark.slow
def test_an_output_that_executors_cannot_see_comes_through_spark(spark, vectors, tmp_path, monkeypatch):
    from memfit.spark import training

    seen = training._destination
    monkeypatch.setattr(training, "_destination", lambda *given: replace(seen(*given), sign="/no/such/file"))
    rows = [*sentence_rows(200), {"tokens": ["two", "words"], "tags": ["O"]}]
    df, output = frame(spark, rows, WORDS_AND_TAGS), tmp_path / "tagger"
    receipt = memfit.spark.train(df, vectors, output, test=df, workers=1, skip_bad_rows=True, **QUICKLY)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["tagger", "tagger.rejected"]
    scores = memfit.evaluate(output, write_jsonl(tmp_path / "test.jsonl", rows[:-1]), quiet=True)
    assert scores["f1"] == pytest.approx(receipt.plan["test_f1"]) and scores["f1"] > 0.8
    with pytest.raises(memfit.InputError, match="already exists"):
        memfit.spark.train(df, vectors, output, workers=2, **QUICKLY)


@pytest.mark.slow
def test_training_names_a_bad_row_and_the_smallest_budget(spark, vectors, tmp_path):
    df = frame(spark, [*sentence_rows(20), {"tokens": ["two", "words"], "tags": ["O"]}], WORDS_AND_TAGS)
    with pytest.raises(memfit.InputError, match=r'^the row \{"tokens":\["two","words"\].*2 words and 1 tag:'):
        memfit.spark.train(df, vectors, tmp_path / "out", workers=1, **QUICKLY)
    with pytest.raises(memfit.DoesNotFit, match=r"(?s)the budget is 200 MiB.*Python worker 160 MiB"):
        memfit.spark.train(df, vectors, tmp_path / "out", workers=1, skip_bad_rows=True, budget="200MiB")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_training_goes_on_when_an_executor_is_killed(spark, vectors, tmp_path):
    df, log = frame(spark, sentence_rows(300), WORDS_AND_TAGS), tmp_path / ".out.memfit" / "progress"
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(memfit.spark.train, df, vectors, tmp_path / "out", **QUICKLY | {"epochs": 8})
        while not (log.exists() or job.done()):
            time.sleep(0.02)
        found = family(driver_jvm(spark))
        os.kill(next(pid for pid, (_, words) in found.items() if "--executor-id" in words), signal.SIGKILL)
        assert job.result().plan["resumed_rows"] > 0
    assert [line["epoch"] for line in tagged.read_log(tmp_path / "out")] == list(range(1, 9))


@pytest.mark.slow
def test_finetuning_in_two_tasks(spark, zoo, tmp_path):
    rows = sentence_rows(16)
    df = frame(spark, rows, WORDS_AND_TAGS)
    receipt = memfit.spark.train(df, zoo(), tmp_path / "out", method="finetune", epochs=1, test=df)
    assert receipt.plan["ranks"] == 2 and receipt.tokens == sum(len(row["tokens"]) for row in rows)
    assert receipt.measured_peak_bytes <= receipt.budget_bytes == 1024 * MIB
    scores = memfit.evaluate(tmp_path / "out", write_jsonl(tmp_path / "in.jsonl", rows), quiet=True)
    assert scores["f1"] == pytest.approx(receipt.plan["test_f1"])


@pytest.mark.slow
@pytest.mark.parametrize("task", ["classify", "qa", "ner"])
def test_training_each_task_from_its_own_columns(spark, zoo, tmp_path, task):
    made = tagged.sentences(24)
    if task == "classify":
        rows = [{"Body": row["text"], "kinds": row["label"]} for row in tagged.labelled(made, several=True)]
        schema, options = "Body string, kinds array<string>", {"text_column": "Body", "label_column": "kinds"}
    elif task == "qa":
        rows, options = tagged.questions(made), {}
        schema = (
            "question string, context string, answers struct<text array<string>, answer_start array<int>>"
        )
    else:
        rows = [{"text": "Anna left", "entities": [{"start": 0, "end": 4, "label": "PER"}]}] * 9
        schema, options = "text string, entities array<struct<start int, end int, label string>>", {}
    df, method = frame(spark, rows, schema), "lora" if task == "qa" else "frozen"
    receipt = memfit.spark.train(
        df, zoo(), tmp_path / "out", task=task, method=method, epochs=2, test=df, **options
    )
    assert (receipt.plan["ranks"], receipt.rows) == (2, 2 * len(rows))
    if method == "lora":  # its base is the driver's folder, and not an executor's copy
        settings = json.loads((tmp_path / "out/adapter/adapter_config.json").read_text())
        assert settings["base_model_name_or_path"] == str(zoo())
    scores = memfit.evaluate(
        tmp_path / "out", write_jsonl(tmp_path / "in.jsonl", rows), quiet=True, **options
    )
    assert scores["f1"] == pytest.approx(receipt.plan["test_f1"])
    options.pop("label_column", None)
    assert memfit.spark.predict(df.drop("entities"), tmp_path / "out", **options).count() == len(rows)


@pytest.mark.slow
def test_training_under_a_limit_on_address_space(spark, home, vectors, tmp_path, monkeypatch):
    # As spark.executor.pyspark.memory does, which a running application cannot change.
    monkeypatch.setitem(spark.sparkContext.environment, "PYSPARK_EXECUTOR_MEMORY_MB", "420")
    df = frame(spark, sentence_rows(30), WORDS_AND_TAGS)
    assert memfit.spark.train(df, vectors, tmp_path / "out", workers=1, **QUICKLY).rows == 90
    assert f"Setting mem limits to {420 * MIB}" in executor_logs(home)


@pytest.mark.slow
@pytest.mark.parametrize("nothing", ["false", "size(tokens) = 99"])
def test_an_empty_dataframe(spark, zoo, vectors, tmp_path, nothing):
    df = frame(spark, sentence_rows(3), WORDS_AND_TAGS).localCheckpoint().where(nothing)
    assert memfit.spark.predict(df, zoo(task="ner")).collect() == []
    with pytest.raises(memfit.InputError, match=r"no (sentences|rows)"):
        memfit.spark.train(df, vectors, tmp_path / "out", workers=1)


@pytest.mark.slow
def test_the_same_rows_are_the_same_job_however_they_lie(spark, vectors, tmp_path):
    rows = sentence_rows(200)
    first = memfit.spark.train(frame(spark, rows, WORDS_AND_TAGS), vectors, tmp_path / "out", **QUICKLY)
    again = frame(spark, rows[::-1], WORDS_AND_TAGS).repartition(5)
    assert memfit.spark.train(again, vectors, tmp_path / "out", **QUICKLY).plan["resumed_rows"] == first.rows


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ("array('a') tokens, array('O') tags", {"workers": 3}, "needs 3 task slots.*has 2: give workers=2"),
        ("array('a') tokens, array('O') tags", {"output": "s3a://bucket/out"}, "a folder on the driver"),
        ("array('a') tokens, array('O') tags", {"validation": "dev.conll"}, "must be a Spark DataFrame"),
        ("array('a') tokens, array('O') tags", {"epochs": 0}, "--epochs takes"),
        ("'a' tokens, array('O') tags", {}, "must be an array of strings"),
        ("array('a') tokens", {}, "no column 'tags'"),
    ],
)
def test_train_refuses_on_the_driver(spark, vectors, tmp_path, columns, options, message):
    with pytest.raises(memfit.InputError, match=message):
        memfit.spark.train(spark.sql(f"select {columns}"), vectors, **{"output": tmp_path / "out", **options})


def test_documents_are_not_taken_for_words(spark, vectors, tmp_path):
    df = spark.sql("select array(named_struct('result', 'A whole text')) tokens, array('O') tags")
    with pytest.raises(memfit.InputError, match="holds document annotations"):
        memfit.spark.train(
            df.withMetadata("tokens", {"annotatorType": "document"}), vectors, tmp_path / "out"
        )


@pytest.mark.slow
def test_a_loaded_model_can_be_saved_over_its_source(spark, zoo, tmp_path):
    path, df = str(tmp_path / "saved"), spark.sql("select 'Marta left Lisbon' text")
    first = memfit.spark.NerTaggerModel(zoo(task="ner"), maxLength=64)
    first.save(path)
    memfit.spark.NerTaggerModel.load(path).write().overwrite().save(path)
    loaded = memfit.spark.NerTaggerModel.load(path)
    assert loaded.getMaxLength() == 64 and as_dicts(loaded.transform(df)) == as_dicts(first.transform(df))
    memfit.spark.NerTagger("owner/model", epochs=2).write().overwrite().save(path)
    assert memfit.spark.NerTagger.load(path).getEpochs() == 2


@pytest.mark.parametrize(
    ("master", "settings", "share_mib"),
    [
        ("yarn", {"executor.pyspark.memory": "8g", "executor.cores": "4"}, 2048),
        ("yarn", {"executor.pyspark.memory": "8192", "executor.cores": "4", "task.cpus": "2"}, 4096),
        ("yarn", {"executor.memory": "20g", "executor.cores": "2"}, (2048 - 256) / 2),
        ("yarn", {}, 384 - 256),
        ("k8s://api", {"executor.memory": "5g", "kubernetes.memoryOverheadFactor": "0.4"}, 2048 - 256),
        ("spark://master:7077", {"executor.memoryOverhead": "4352mb"}, 4096 / 8),
        ("spark://master:7077", {"executor.cores": "2"}, 16000 / 8),
        ("local[2]", {}, 16000 / 2),
        ("local[*]", {"task.cpus": "4"}, 16000 / 2),
    ],
)
def test_the_default_budget_on_a_host_of_eight_cores(master, settings, share_mib):
    settings = {f"spark.{name}": value for name, value in {"master": master, **settings}.items()}
    assert describe_executors(settings.get).share_bytes(8, 16000 * MIB) == share_mib * MIB


def test_following_a_refusals_advice_gives_the_budget():
    rng = random.Random(0)
    for _ in range(200):
        name = rng.choice(["spark.executor.pyspark.memory", "spark.executor.memoryOverhead"])
        settings = {"spark.master": "yarn", name: "1m", "spark.task.cpus": str(rng.randint(1, 3))}
        settings["spark.executor.cores"], needed = str(rng.randint(3, 16)), rng.randrange(1 << 34)
        advice = describe_executors(settings.get).advice(64, needed)
        settings[name] = re.search(rf"from {name}.* set that to (\w+)", advice)[1]
        assert needed <= describe_executors(settings.get).share_bytes(64, 0) <= needed + MIB


@pytest.mark.slow
def test_a_streams_folder_is_read_as_spark_reads_it(spark, tmp_path):
    (tmp_path / "in").mkdir()
    for number in range(4):
        (tmp_path / "in" / f"{number}.txt").write_text(f"a {number}\nb {number}")
    stream = spark.readStream.option("maxFilesPerTrigger", 1).text(str(tmp_path / "in"))
    stream = stream.selectExpr("value", "left(value, 1) kind").writeStream.partitionBy("kind")
    stream = stream.option("checkpointLocation", str(tmp_path / "state")).trigger(availableNow=True)
    with setting(spark, "spark.sql.streaming.fileSink.log.compactInterval", "3"):
        stream.start(str(tmp_path / "out"), "parquet").awaitTermination()
    shutil.copy(next(tmp_path.glob("out/*/*.parquet")), tmp_path / "out/kind=a/part-0-retried.parquet")
    expected = sorted(row.value for row in spark.read.parquet(str(tmp_path / "out")).collect())
    with closing(open_source([tmp_path / "out"], ReadOptions(()))) as source:
        assert sorted(row.cells["value"] for row in source.read()) == expected
    assert len(expected) == 8


# Last, since its vector column makes PySpark import pandas in a worker, which then needs a larger budget.
@pytest.mark.slow
def test_other_columns_come_back_as_they_were(spark, zoo):
    from pyspark.ml.functions import array_to_vector
    from pyspark.ml.linalg import Vectors
    from pyspark.sql.functions import array, lit

    df = spark.sql(
        "select 7 body, 1 `a.b`, 2.50 twice, map('k', array(1, null)) twice, timestamp'2024-02-29 01:02' at"
    ).withMetadata("at", {"unit": "days"})
    df = df.withColumn("features", array_to_vector(array(lit(0.5))))
    found = memfit.spark.predict(df, zoo(), dimensions=8, text_column="body", output_column="v")
    assert found.schema.fields[:-1] == df.schema.fields
    (row,) = found.collect()
    assert row[:-1] == (7, 1, 2.5, {"k": [1, None]}, datetime(2024, 2, 29, 1, 2), Vectors.dense(0.5))
    with memfit.load(zoo(), dimensions=8) as predictor:
        assert row.v == close_to(next(predictor.predict(["7"])).tolist())
