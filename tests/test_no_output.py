"""Calls that name no output: a table from Python, and a dry run of any command that writes."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import memfit
from support.command import run
from support.forecasters import shared

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Nothing may be left in the current folder, or among the scratch files."""
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.chdir(folder)
    yield
    assert list(folder.iterdir()) == []


def test_a_table_has_the_inputs_columns_and_the_results(zoo):
    frame = pd.DataFrame({"id": np.arange(3, dtype=np.int16), "text": ["one", None, "two more"]})
    table = memfit.predict(zoo("modernbert"), frame, quiet=True)
    assert (table.column_names, table.schema.metadata) == (["id", "text", "embedding"], None)
    assert table["id"].type == pa.int16() and table["text"].to_pylist() == ["one", None, "two more"]
    vectors = memfit.load(zoo("modernbert")).encode(["one", "two more"]).tolist()
    assert table["embedding"].to_pylist() == [vectors[0], None, vectors[1]]
    assert memfit.predict(zoo("modernbert"), frame[:0], quiet=True).column_names == table.column_names
    assert memfit.predict(zoo("modernbert"), frame, dry_run=True).plan["estimated_rows"] == 3


def test_a_tables_summary_names_no_scratch_file(zoo, capsys):
    memfit.predict(zoo("modernbert"), pa.table({"text": ["one"]}))
    said = capsys.readouterr().err
    assert "the table: 1 row, " in said and "scratch" not in said


def test_a_table_says_which_rows_it_lacks(zoo, tmp_path):
    (source := tmp_path / "in.jsonl").write_text('{"text": "a"}\n{"text": \n{"text": "b"}\n{"text": "c"}\n')
    with pytest.raises(memfit.InputError, match="line 2"):
        memfit.predict(zoo("modernbert"), source)
    with pytest.warns(UserWarning, match=r"lacks 1 bad row;.*in\.jsonl, line 2") as caught:
        table = memfit.predict(zoo("modernbert"), source, skip_bad_rows=True, quiet=True)
    assert (table["text"].to_pylist(), caught[0].filename) == (["a", "b", "c"], __file__)


@pytest.mark.slow_but("predict")
@pytest.mark.parametrize("verb", ["predict", "forecast", "prepare", "train"])
def test_a_dry_run_needs_no_output(zoo, tmp_path, tmp_path_factory, verb):
    job = [zoo("bert"), EXAMPLES / ("train.conll" if verb == "train" else "news.csv")]
    if verb == "forecast":
        job = [shared("bolt", tmp_path_factory)[0], EXAMPLES / "load.csv", "--horizon", 4]
    job += ["--cache-dir", tmp_path / "cache"] * (verb == "train")
    name = "out.jsonl" if verb in ("predict", "forecast") else "out"
    bare, named = (run(verb, *job, "--dry-run", *more) for more in ([], ["-o", tmp_path / name]))
    assert bare.status == 0 and "refused" not in bare.stderr
    assert bare.receipt["plan"]["disk_bytes"] == named.receipt["plan"]["disk_bytes"]
    assert bare.receipt["planned_peak_bytes"] == pytest.approx(named.receipt["planned_peak_bytes"], rel=0.03)
    refused = run(verb, *job)
    assert refused.status == 2 and "required: -o" in refused.stderr


def test_only_a_dry_run_prepares_with_no_output(zoo):
    job = zoo("bert"), EXAMPLES / "news.csv"
    assert memfit.prepare(*job, dry_run=True, quiet=True).plan["estimated_rows"] == 8
    with pytest.raises(memfit.InputError, match="output must be given"):
        memfit.prepare(*job)
