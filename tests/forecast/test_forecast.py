"""`forecast` as a function and as a command."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import memfit
from memfit.forecast.rows import RowWriter
from memfit.forecast.series import histories
from memfit.job.output.durable import finished_record
from support.command import read_jsonl, run, smallest_budget
from support.forecasters import shared, wave

LONG = {"id_column": "shop", "value_column": "sold"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return shared("bolt", tmp_path_factory)[0]


def long_table(series=5, points=40):
    parts = [
        pd.DataFrame(
            {
                "shop": at,
                "day": pd.date_range("2024-01-01", periods=points + at),
                "sold": wave(points + at, at),
            }
        )
        for at in range(series)
    ]
    return pd.concat(parts, ignore_index=True).assign(note="not read")


@pytest.fixture
def source(tmp_path):
    long_table().to_csv(tmp_path / "in.csv", index=False)
    return tmp_path / "in.csv"


def test_wide_and_long_tables_give_the_makers_forecast(model, source, tmp_path, tmp_path_factory):
    answer = shared("bolt", tmp_path_factory)[1]
    receipt = memfit.forecast(model, source, tmp_path / "out.csv", horizon=15, context=42, **LONG)
    found = pd.read_csv(tmp_path / "out.csv")
    assert list(found) == ["series", "step", "time", "forecast", "q0.1", "q0.5", "q0.9"]
    assert (receipt.rows, receipt.counts["truncated"], receipt.plan["series"]) == (75, 2, 5)
    for at, own in found.groupby("series"):
        theirs = answer(wave(40 + at, at)[-42:], 15, (0.1, 0.5, 0.9))
        np.testing.assert_allclose(own.iloc[:, 3:].T, theirs, atol=1e-3)
        assert list(own["step"]) == list(range(1, 16))
        assert own["time"].iloc[0] == f"2024-02-{10 + at}"
    wide = long_table().pivot(index="day", columns="shop", values="sold").head(40).rename(columns=str)
    memfit.forecast(
        model, wide.reset_index(), tmp_path / "wide.csv", horizon=15, context=42, value_column="0,3"
    )
    from_wide = pd.read_csv(tmp_path / "wide.csv")
    assert set(from_wide["series"]) == {0, 3}
    pd.testing.assert_frame_equal(from_wide.iloc[:15, 3:], found.iloc[:15, 3:], atol=1e-3)


@pytest.mark.parametrize(
    ("times", "kind"),
    [
        (pd.date_range("2024-03-29", periods=5, tz="Europe/Paris"), pa.timestamp("us", "Europe/Paris")),
        (pd.date_range("2024-03-29", periods=5, freq="h"), pa.timestamp("us")),
        (pd.date_range("2024-03-29", periods=5).date, pa.date32()),
        (np.arange(5), pa.int64()),
    ],
)
def test_parquet_keeps_the_types(model, tmp_path, times, kind):
    table = pa.table({"shop": [7, 7], "time": times[:2], "sold": pa.array([1, 2], pa.float32())})
    memfit.forecast(model, table, tmp_path / "out.parquet", horizon=3, quantiles=[], **LONG)
    found = pq.read_table(tmp_path / "out.parquet")
    assert found.schema.types == [pa.int64(), pa.int64(), kind, pa.float64()]
    assert found["time"].to_pylist() == list(times[2:])


@pytest.mark.parametrize("periods", [False, True])
@pytest.mark.parametrize("in_index", [False, True])
def test_the_times_of_a_pandas_frame(model, tmp_path, periods, in_index):
    times = pd.date_range("2023-10-01", periods=3, freq="MS")
    times = times.to_period() if periods else times
    frame = pd.DataFrame({"v": [1, 3, 2]}, times) if in_index else pd.DataFrame({"at": times, "v": [1, 3, 2]})
    before = frame.copy()
    memfit.forecast(model, frame, tmp_path / "out.jsonl", horizon=1)
    assert [(row["series"], row["time"]) for row in read_jsonl(tmp_path / "out.jsonl")] == [
        ("v", "2024-01-01T00:00:00")
    ]
    pd.testing.assert_frame_equal(frame, before)


@pytest.mark.parametrize(
    ("table", "note"),
    [
        ("t,v\n1,1\n2,2\n3,1\n40,2\n", "only 4 of the 40 steps up to 40"),
        ("t,v\n1,1\n2,2\n3,\n", "'v' ends in empty rows"),
    ],
)
def test_a_doubtful_reading_is_noted(model, tmp_path, capsys, table, note):
    (tmp_path / "in.csv").write_text(table)
    receipt = memfit.forecast(model, tmp_path / "in.csv", tmp_path / "out.csv", horizon=1)
    assert note in capsys.readouterr().err and note in " ".join(receipt.notes)


def test_empty_last_rows_give_the_forecast_of_the_rows_before(model, tmp_path, tmp_path_factory):
    rows = [f"2401{at + 1:02},{value}\n" for at, value in enumerate([*wave(28), "", "NA", ""])]
    source, output = tmp_path / "in.csv", tmp_path / "out.csv"
    source.write_text("date,=v\n" + "".join(rows))
    flags = {"horizon": 5, "time_format": "%y%m%d"}
    assert memfit.forecast(model, source, output, **flags).counts["escaped"] == 5
    found = pd.read_csv(output, parse_dates=["time"])
    assert list(found["time"]) == list(pd.date_range("2024-01-29", periods=5))
    theirs = shared("bolt", tmp_path_factory)[1](wave(28), 5, (0.1, 0.5, 0.9))
    np.testing.assert_allclose(found.iloc[:, 3:].T, theirs, atol=1e-3)
    assert memfit.forecast(model, source, output, **flags).plan["resumed_rows"] == 5
    assert "refused" not in str(memfit.forecast(model, source, output, dry_run=True, **flags).notes)


def test_an_output_from_another_reading_is_not_up_to_date(model, tmp_path, monkeypatch):
    (tmp_path / "in.csv").write_text("t,v\n1,1\n2,2\n3,\n")
    with monkeypatch.context() as patch:
        patch.setattr(histories, "_end_of_values", len)  # as the first release read it
        memfit.forecast(model, tmp_path / "in.csv", tmp_path / "out.csv", horizon=1)
    with pytest.raises(memfit.InputError, match="--overwrite"):
        memfit.forecast(model, tmp_path / "in.csv", tmp_path / "out.csv", horizon=1)


def test_a_plain_job_has_the_options_that_the_first_release_saved(model, source, tmp_path):
    """Any other would keep that release's outputs from being resumed, or called up to date."""
    memfit.forecast(model, source, tmp_path / "out.csv", horizon=1, **LONG)
    options = finished_record(str(tmp_path / "out.csv")).identity["options"]
    assert {name for name, value in options.items() if value is not None} == {
        *("shard", "max_row_bytes", "horizon", "quantiles", "samples", "seed"),
        *("id_column", "value_column", "context", "raw_csv", "task"),
    }


def test_the_wrong_command_names_the_right_one(model, zoo, source, tmp_path):
    with pytest.raises(memfit.InputError, match="`memfit forecast`"):
        memfit.predict(model, source, tmp_path / "out.csv")
    with pytest.raises(memfit.InputError, match="`memfit forecast`"):
        memfit.estimate(model)
    with pytest.raises(memfit.InputError, match="`memfit predict`"):
        memfit.forecast(zoo(), source, tmp_path / "out.csv", horizon=1)


def test_a_model_without_quantiles_says_so(source, tmp_path, tmp_path_factory, capsys):
    timer = shared("timer", tmp_path_factory)[0]
    memfit.forecast(timer, source, tmp_path / "out.jsonl", horizon=2880, limit=40, **LONG)
    assert "Timer-XL gives one value per step and no quantiles" in capsys.readouterr().err
    rows = read_jsonl(tmp_path / "out.jsonl")
    assert len(rows) == 2880 and list(rows[0]) == ["series", "step", "time", "forecast"]
    with pytest.raises(memfit.InputError, match="no quantiles: leave out --quantiles"):
        memfit.forecast(timer, source, tmp_path / "other.jsonl", horizon=2, quantiles="0.5", **LONG)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"horizon": 0}, "--horizon takes"),
        ({"horizon": 1.5}, "--horizon takes a whole number"),
        ({"context": 601}, "from 2 to 600"),
        ({"quantiles": "0.05"}, "from 0.1 to 0.9"),
        ({"quantiles": "10,90"}, "between 0 and 1"),
        ({"quantiles": [None]}, "between 0 and 1"),
        ({"samples": 5}, "draws no samples"),
        ({"device": "cuda"}, "CPU only"),
        ({"plot": "a.gif"}, "--plot a.gif"),
        ({"plot": "/dev/null/a.png"}, "--plot /dev/null/a.png cannot be written"),
        ({"plot": "hdfs://cluster/a.png"}, "is a URL of a kind"),
        ({"time_format": "YYYY-MM"}, "should be a format of strptime"),
        ({"time_format": "%d.%m.%Y"}, "line 2: .*'2024-01-01' does not fit --time-format"),
        ({"decimal": "comma"}, "--decimal takes"),
        ({"time_column": "hour"}, "no column 'hour', which --time-column names"),
        ({"time_column": "shop"}, "cannot be the time"),
        ({"value_column": None}, "name the one column of values"),
        ({"id_column": None, "skip_bad_rows": True}, "1 of 1 series are bad"),
        ({"id_column": None}, "For a long table, give --id-column"),
    ],
)
def test_bad_flags(model, source, tmp_path, flags, message):
    with pytest.raises(memfit.InputError, match=message):
        memfit.forecast(model, source, tmp_path / "out.csv", **({"horizon": 2} | LONG | flags))
    assert list(tmp_path.iterdir()) == [source]


def test_shards_and_bad_rows(model, source, tmp_path):
    with source.open("a") as file:
        file.write("1,2024-13-01,5,\nempty,2024-01-01,,\nshort\n")
    with pytest.raises(memfit.InputError, match=r"in\.csv, line 21"):
        memfit.forecast(model, source, tmp_path / "out.jsonl", horizon=1, **LONG)
    names, rejected = [], []
    for index in range(2):
        output = tmp_path / f"{index}.jsonl"
        memfit.forecast(model, source, output, horizon=1, shard=(index, 2), skip_bad_rows=True, **LONG)
        names.append([row["series"] for row in read_jsonl(output)])
        rejected += [row["line"] for row in read_jsonl(f"{output}.rejected")]
    assert names == [["0", "2", "4"], ["1", "3"]] and sorted(rejected) == [212, 213, 214]


def test_a_stopped_job_resumes(source, tmp_path, tmp_path_factory, monkeypatch):
    model, write = shared("sundial", tmp_path_factory)[0], RowWriter.write
    with source.open("a") as file:
        file.write("short\n")

    def forecast(name, **more):
        flags = {"horizon": 4, "skip_bad_rows": True, **LONG, **more}
        return memfit.forecast(model, source, tmp_path / name, **flags)

    def write_three(self, name, *rest):
        write(self, name, *rest)
        if name == "3":
            raise KeyboardInterrupt

    forecast("whole.csv")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("memfit.job.life_cycle.CHECKPOINT_SECONDS", 0)
        patch.setattr(RowWriter, "write", write_three)
        forecast("out.csv")
    assert not (tmp_path / "out.csv").exists()
    receipt = forecast("out.csv")
    assert (receipt.plan["resumed_rows"], receipt.rows, receipt.counts["rejected"]) == (12, 20, 1)
    pd.testing.assert_frame_equal(
        *(pd.read_csv(tmp_path / name) for name in ("out.csv", "whole.csv")), atol=1e-3
    )
    assert forecast("out.csv").plan["resumed_rows"] == 20
    with pytest.raises(memfit.InputError, match=r"--seed \(was 0, now 1\)"):
        forecast("out.csv", seed=1)
    (tmp_path / "out.svg").write_text("another job's")
    assert forecast("out.csv", plot=tmp_path / "out.svg").plan["resumed_rows"] == 20
    assert "plot" not in forecast("out.csv", plot=tmp_path / "out.svg").stages
    picture = (tmp_path / "out.svg").read_text()
    assert all(text in picture for text in ("history", "forecast", "q0.1 to q0.9", "2024-01-"))


def test_a_dry_run_writes_nothing(model, source, tmp_path):
    receipt = memfit.forecast(model, source, tmp_path / "out.csv", horizon=10, dry_run=True, **LONG)
    assert receipt.plan["estimated_rows"] == 50 and list(tmp_path.iterdir()) == [source]


def test_stdin_to_stdout(model):
    rows = "".join(json.dumps({"month": f"2024-0{at}", "v": at}) + "\n" for at in (1, 2, 3))
    done = run("forecast", model, "-", "-o", "-", "--horizon", 2, input=rows)
    assert [json.loads(line)["time"] for line in done.stdout.splitlines()] == ["2024-04-01", "2024-05-01"]


@pytest.mark.parametrize(
    ("series", "name_bytes", "flags"),
    [(150, 400, ()), pytest.param(300, 10, ("--plot", "out.png"), marks=pytest.mark.slow)],
)
def test_the_smallest_budget_holds_a_table_larger_than_itself(model, tmp_path, series, name_bytes, flags):
    names = [str(at).ljust(name_bytes, "x") for at in range(series)]
    with (tmp_path / "in.csv").open("w") as file:
        file.write("shop,step,sold\n")
        for step in range(2200):
            file.write("".join([f"{name},{step},{step % 7}\n" for name in names]))
    arguments = [model, tmp_path / "in.csv", "-o", tmp_path / "out.csv", "--horizon", 2, "--context", 16]
    arguments += ["--id-column", "shop", "--max-row-bytes", "64KiB", *flags]
    budget = smallest_budget(*arguments, verb="forecast")
    done = run("forecast", *arguments, "--budget", budget, cwd=tmp_path)
    assert done.status == 0 and done.receipt["rows"] == 2 * series
    assert done.peak_bytes < done.receipt["planned_peak_bytes"] <= done.receipt["budget_bytes"]
    assert flags or done.receipt["budget_bytes"] < (tmp_path / "in.csv").stat().st_size
