"""From a table to histories and future times. pandas gives the calendars' answers."""

import random
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

from memfit import InputError
from memfit.files.blocks import Block
from memfit.files.readers import csv_rows
from memfit.files.rows import BadRow, ReadOptions
from memfit.files.source import open_source
from memfit.series import gather, histories
from memfit.series.columns import Named
from memfit.series.store import Store

NAN = np.nan


@pytest.fixture
def read(tmp_path):
    def read(table, horizon=3, context=512, name="in.csv", **named):
        if isinstance(table, str):
            (tmp_path / name).write_text(table)
            table = tmp_path / name
        with closing(open_source([table], ReadOptions(()))) as source, closing(Store(tmp_path)) as store:
            findings = gather.Gatherer(Named(**named), store, False).gather(
                source.read_blocks(), source.has_semicolons
            )
            found = list(histories.Histories(store, findings, context, horizon).each((0, 1)))
        for bad in found:
            if isinstance(bad, BadRow):
                raise InputError(f"{bad.place}: {bad.reason}")
        return {one.name: one for one in found}

    return read


def timed(times):
    return "time;v\n" + "".join(f"{time};{at}\n" for at, time in enumerate(times))


def valued(values, delimiter=","):
    return f"day{delimiter}v\n" + "".join(f'{at}{delimiter}"{value}"\n' for at, value in enumerate(values))


@pytest.mark.parametrize(
    ("times", "following"),
    [
        ("2024-02-27|2024-02-28", "2024-02-29"),
        ("2024/1/9 7:05|2024/1/9 7:20", "2024-01-09T07:35:00"),
        ("30/01/2024|31/01/2024", "2024-02-01"),
        ("1/30/24 11:00 PM|1/31/24 12:00 AM", "2024-01-31T01:00:00"),
        ("01.02.2024|02.02.2024", "2024-02-03"),
        ("11/01/2023|12/01/2023|01/01/2024", "2024-02-01"),
        ("5 Mar 2024|06-MAR-24|March 7th, 2024|Fri, 08 Mar 2024", "2024-03-09"),
        ("Nov 2023|Dec-23", "2024-01-01"),
        ("2023-11|2023M12", "2024-01-01"),
        ("2023Q3|Q4 2023", "2024-01-01"),
        ("2020-W52|2020-W53", "2021-01-04"),
        ("20240130|20240131", "2024-02-01"),
        ("202311|202312", "2024-01-01"),
        ("2024013122|2024013123", "2024-02-01T00:00:00"),
        ("202401312330|202401312400", "2024-02-01T00:30:00"),
        ("20240131235940|20240131235950", "2024-02-01T00:00:00"),
        ("1700000000|1700000060", 1700000120),
        ("29/01/24|30/01/24|31/01/24", "2024-02-01"),
        ("2024年1月30日|2024年1月31日", "2024-02-01"),
        ("2024-01-01 23:00|2024-01-01 24:00", "2024-01-02T01:00:00"),
        ("2024-01-01T00:00:00.25Z|2024-01-01T00:00:00.500Z", "2024-01-01T00:00:00.750000+00:00"),
        ("2024-01-01 10:00 -0330|2024-01-01 11:00-03:30", "2024-01-01T12:00:00-03:30"),
        ("1998|2000|2002", 2004),
        ("1700000000000000000|1700000001000000000", 1700000002000000000),
        ("-0,5|0|0,5", 1.0),
        (
            "2024-01-01 00:00:01|2024-01-01 00:10:00|2024-01-01 00:20:02|2024-01-01 00:40:00",
            "2024-01-01T00:50:00",
        ),
    ],
)
def test_spellings_of_times(read, times, following):
    assert read(timed(times.split("|")))["v"].future.spelled[0] == following


@pytest.mark.parametrize(
    "step", ["15min", "h", "D", "B", "W-WED", "2W", "SMS", "SME", "MS", "ME", "QE", "2QS", "YS", "YE"]
)
def test_the_future_follows_the_calendar(read, step):
    rng = random.Random(step)
    for _ in range(3):
        start = pd.Timestamp("1995-01-01") + pd.Timedelta(days=rng.randrange(9000))
        times = pd.date_range(start, periods=60, freq=step)
        kept = [at for at in range(40) if at in (0, 39) or rng.random() < 0.85]
        rng.shuffle(kept)
        found = read("t,v\n" + "".join(f"{times[at]},{at}\n" for at in kept), horizon=20)["v"]
        assert list(pd.to_datetime(found.future.spelled)) == list(times[40:])
        np.testing.assert_array_equal(found.history, [at if at in kept else NAN for at in range(40)])


@pytest.mark.parametrize("step", ["D", "B", "W"])
def test_a_day_is_not_taken_for_a_year(read, step):
    days = pd.date_range("2024-01-01", "2024-12-20", freq=step)
    for spelling in ("%y-%m-%d", "%y/%m/%d 08:00", "%b %d"):
        with pytest.raises(InputError, match=r"ambiguous: .*line 2\) ends in its day"):
            read(timed(days.strftime(spelling)))
    for spelled in (days.strftime("%d/%m/%y"), sorted(days.strftime("%d/%m/%y")), days.strftime("%m/%d/%y")):
        assert read(timed(spelled))["v"].future.spelled[0] == f"{days.shift()[-1]:%Y-%m-%d}"


def test_dots_for_thousands_need_whole_numbers_in_their_own_column(read):
    assert list(read("t;v\n1;950\n2;1.020\n")["v"].history) == [950, 1020]
    assert list(read("t;sold;v\n1;950;1.459\n2;990;1.020\n")["v"].history) == [1.459, 1.02]


def test_a_day_that_short_months_lack(read):
    found = read(timed(["2022-12-30", "2023-01-30", "2023-02-28"]), horizon=12)["v"].future.spelled
    assert (found[0], found[-1]) == ("2023-03-30", "2024-02-29")


@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/New_York", "Australia/Lord_Howe"])
@pytest.mark.parametrize(("step", "past", "ahead"), [("D", 200, 300), ("h", 4000, 4000), ("MS", 14, 12)])
def test_daylight_saving(read, zone, step, past, ahead):
    times = pd.date_range("2023-01-01", periods=past + ahead, freq=step, tz=zone)
    table, expected = pd.DataFrame({"t": times[:past], "v": 1.0}), [one.isoformat() for one in times[past:]]
    by_offsets = read(table.to_csv(index=False), ahead, context=past)["v"]
    assert by_offsets.future.spelled == expected and len(by_offsets.history) == past
    assert read(table.tail(5), ahead)["v"].future.spelled == expected  # Arrow names the zone


@pytest.mark.parametrize(
    ("values", "numbers"),
    [
        ("1.5|-2e3|+.5|7.||NA|n/a|NaN|null|-", [1.5, -2000, 0.5, 7, *[NAN] * 6]),
        ("1,5|1.234,56|1.234|2,345|−3,0|1 234,5|1,5E3", [1.5, 1234.56, 1234, 2.345, -3, 1234.5, 1500]),
        ("1,234.5|2,345|1.234|12,34,567|1'234.5", [1234.5, 2345, 1.234, 1234567, 1234.5]),
        ("$1,200|950|(30)|12 %|5 €", [1200, 950, -30, 12, 5]),
        ("1.234|2.345", [1.234, 2.345]),
        ("0,125|1,250", [0.125, 1.25]),
        ("1.234.567|2.345", [1234567, 2345]),
    ],
)
def test_spellings_of_numbers(read, values, numbers):
    np.testing.assert_allclose(read(valued(values.split("|")))["v"].history, numbers)


def test_numbers_in_any_convention(read):
    rng = random.Random(0)
    for decimal, thousands in [(".", ""), (".", ","), (",", ""), (",", "."), (",", " "), (".", "'")] * 3:
        digits = [rng.randrange(5) for _ in range(30)] + [1]
        numbers = [round(rng.uniform(-1, 1) * 10 ** rng.randrange(8), places) for places in digits]
        marks = str.maketrans({".": decimal, ",": thousands})
        spelled = [
            f"{number:,.{places}f}".translate(marks) for number, places in zip(numbers, digits, strict=True)
        ]
        np.testing.assert_allclose(read(valued(spelled, ";"))["v"].history, numbers)
    assert list(read(valued(["1,250", "2,500"], ";"))["v"].history) == [1.25, 2.5]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (timed(["2024-01-01", "2024-01-02", "2024-01-01"]), r"line 4: .* 2024-01-01 here and at .*line 2"),
        (timed(["2023-10-29 02:00"] * 2), "clocks went back .* add UTC offsets"),
        (timed(["01/02/2024", "01/03/2024", "01/04/2024"]), "ambiguous: '01/02/2024' .*line 2"),
        (timed(["13/01/2024", "01/14/2024"]), "has the day first and .*line 3.* the month"),
        (timed(["2024-01-01", "2024-02-30"]), "line 3: column 'time': '2024-02-30' is not a time"),
        (timed(["2024-01-01", ""]), "line 3: column 'time': the time is missing"),
        (timed(["2024-01-01T00:00Z", "2024-01-01T01:00"]), "line 3: .*write all times the same way"),
        (timed([10, 20, 30, 35, 45, 55, 65]), "line 5: .*not evenly spaced: from 30 to 35"),
        (timed(["9998-01-01", "9999-01-01"]), "past the last time"),
        (valued(["1,234", "2,345"]), "could mark decimals or thousands"),
        (valued(["1", "1_0"]), "line 3: column 'v': '1_0' is not a number"),
        (valued(["1.5", "inf"]), "'inf' is not a number"),
        (valued(["1.5", "1e200"]), "too large"),
        ("day,v,shop\n1,5,north\n", "line 2: column 'shop': 'north' is not a number.*--id-column"),
        ("day,v,w\n1,5,\n2,6,NA\n", "the column 'w' has no numbers"),
        ("2024-01-01,5\n2024-01-02,6\n", "no header"),
        ("shop,2024-01,2024-02,2024-03\na,1,2,3\n", "a column for each time"),
        ("year,month,v\n2024,1,5\n", "spreads its dates"),
        ("day,v\n,kWh\n1,5\n2,6\n3,7\n", "line 2: column 'day': the time is missing"),
        ("day,v\ndate,kWh\n1,5\n2,6\n3,7\n", "line 2: column 'day': 'date' is not a time"),
        ("day,v\n", "no rows"),
        ("day\n1\n", "no column of values"),
    ],
)
def test_what_is_refused(read, table, message):
    with pytest.raises(InputError, match=message):
        read(table)


@pytest.mark.parametrize(
    "table",
    [
        ",when,v\n0,2024-01-01 00:00,1\n1,2024-01-01 01:00,2\n",
        "v,Date,Time\n1,2024-01-01,00:00\n2,2024-01-01,01:00\n",
        "Meter readings\nexported,2024-05-05\n\nDatum;v\n01.01.2024 00:00;1,0\n01.01.2024 01:00;2,0\n",
        "ds\tv\t17\n2024-01-01 00:00\t1\t0\n2024-01-01 01:00\t2\t0\n",
    ],
)
def test_columns_are_found(read, table):
    found = read(table, name="table")
    assert set(found) - {"17"} == {"v"} and list(found["v"].history) == [1, 2]
    assert found["v"].future.spelled[0] == "2024-01-01T02:00:00"


def test_tables_without_a_step(read):
    assert read("a,b\n1,2\n3,4\n")["b"].future is None
    assert list(read("a\n1,5\n2,5\n")["a"].history) == [1.5, 2.5]
    assert read(timed(["2024-01-01"]))["v"].future is None


def test_a_long_table_in_any_order(read, monkeypatch):
    monkeypatch.setattr(gather, "_BATCH_BYTES", 9000)
    monkeypatch.setattr(gather, "_WAITING_POINTS", 100)
    monkeypatch.setattr(histories, "_SORTED_POINTS", 64)
    rng = random.Random(0)
    lengths = {f"s{number}": rng.choice([2, 30, 400]) for number in range(12)}
    rows = [(name, 5 * at, at) for name, length in lengths.items() for at in range(length)]
    rng.shuffle(rows)
    found = read(pd.DataFrame(rows, columns=["shop", "step", "sold"]), context=50, id="shop")
    assert list(found) == list(dict.fromkeys(name for name, *_ in rows))
    for name, length in lengths.items():
        assert list(found[name].history) == list(range(length))[-50:]
        assert (found[name].is_cut, found[name].future.spelled[0]) == (length > 50, 5 * length)


def test_blocks_hold_the_rows_that_are_read_singly(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_rows, "_BLOCK_BYTES", 30)
    rng, odd = (
        random.Random(0),
        [b"", b",,", b"1,2", b"1,2,3,4", b'"a\nb",2,3', b'1,"2,3', b"\xff,2,3", b" 1,,"],
    )
    seen_blocks = 0
    for ending in [b"\n", b"\r\n", b"\r"] * 10:
        lines = [rng.choice(odd) if rng.random() < 0.1 else b"%d,2,\xc3\xa9" % at for at in range(60)]
        (tmp_path / "in.csv").write_bytes(
            ending.join([b"a,b,c", b"1,2,3", *lines]) + rng.choice([b"", ending])
        )
        options = ReadOptions((), encoding="utf-8", skip_bad_rows=True)
        with closing(open_source([tmp_path / "in.csv"], options)) as source:
            found = []
            for item in source.read_blocks():
                rows = list(map(item.row, range(len(item.lines)))) if isinstance(item, Block) else [item]
                if isinstance(item, Block):
                    seen_blocks += 1
                    assert item.column("a") == [row.cells["a"] for row in rows]
                found += rows
            assert found == list(source.read(options.max_row_bytes))
    assert seen_blocks > 50
