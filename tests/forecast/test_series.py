"""From a table to histories and future times. pandas gives the calendars' answers."""

import random
from contextlib import closing
from functools import partial

import numpy as np
import pandas as pd
import pytest

from memfit import InputError
from memfit.forecast.series import gather, histories
from memfit.tables.blocks import RowBlock
from memfit.tables.formats import csv_rows
from memfit.tables.open import open_source
from memfit.tables.rows import ReadOptions
from support.series import read_series, timed

NAN = np.nan


@pytest.fixture
def read(tmp_path):
    return partial(read_series, tmp_path)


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
        ("20240131T220000Z|20240131T230000Z", "2024-02-01T00:00:00+00:00"),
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
        with pytest.raises(InputError, match=r"ambiguous: .*line 2\) .* ends in its day.*--time-format"):
            read(timed(days.strftime(spelling)))
    for spelled in (days.strftime("%d/%m/%y"), sorted(days.strftime("%d/%m/%y")), days.strftime("%m/%d/%y")):
        assert read(timed(spelled))["v"].future.spelled[0] == f"{days.shift()[-1]:%Y-%m-%d}"


@pytest.mark.parametrize(
    ("values", "delimiter", "by_point", "by_comma"),
    [
        ("950|1.020", ",", [950, 1.02], [950, 1020]),
        ("950|1,020", ",", [950, 1020], [950, 1.02]),
        ("1.459|1.020", ";", [1.459, 1.02], [1459, 1020]),
        ("1,250|2,500", ";", [1250, 2500], [1.25, 2.5]),
    ],
)
def test_a_mark_that_reads_both_ways_is_asked_for(read, values, delimiter, by_point, by_comma):
    table = valued(values.split("|"), delimiter)
    with pytest.raises(InputError, match=r"ambiguous: .*line \d.*--decimal"):
        read(table)
    assert list(read(table, decimal=".")["v"].history) == by_point
    assert list(read(table, decimal=",")["v"].history) == by_comma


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
        ("1.5|-2e3|+.5|7.||NA|n/a|NaN|null|-|１２．５", [1.5, -2000, 0.5, 7, *[NAN] * 6, 12.5]),
        ("1,5|1.234,56|1.234|2,345|−3,0|1 234,5|1,5E3", [1.5, 1234.56, 1234, 2.345, -3, 1234.5, 1500]),
        ("1,234.5|2,345|1.234|12,34,567|1'234.5", [1234.5, 2345, 1.234, 1234567, 1234.5]),
        ("$1,200|9.5|(30)|12 %|5 €", [1200, 9.5, -30, 12, 5]),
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


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (timed(["2024-01-01", "2024-01-02", "2024-01-01"]), r"line 4: .* 2024-01-01 here and at .*line 2"),
        (timed(["2023-10-29 02:00"] * 2), "clocks went back .* add UTC offsets"),
        (timed(["01/02/2024", "01/03/2024", "01/04/2024"]), "ambiguous: '01/02/2024' .*line 2"),
        (timed(["13/01/2024", "01/14/2024"]), "has the day first and .*line 3.* the month"),
        (timed(["2024-01-01", "2024-02-30"]), "line 3: column 'time': '2024-02-30' is not a time"),
        (timed(["2024-01-01", "2024-01-02+01:00"]), "line 3: .* is not a time"),
        (timed(["2024-01-01 23:00", "2024-01-01 24:30"]), "line 3: .* is not a time"),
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
        (valued(["1,5", "2.5", "1.234"]), "ambiguous: the mark in '1.234'"),
        (timed(["2024-01-01", "2024-01-02", "2042-01-03"]), "line 4: .*jumps from 2024-01-02 to 2042"),
        (timed(["30/12/68", "31/12/68", "01/01/69"]), "would be in 2068.*four digits"),
        ("id,a,b,c\nN1,1,2,3\nN2,4,5,6\n", "a series in each row, such as 'N1'"),
        ("day;hhmm;v\n2024-01-01;0000;1\n2024-01-01;0100;2\n", "another column has the hour"),
        ("sent,paid,v\n2024-01-01,2024-02-01,1\n", "'sent', 'paid' could each be the time"),
        ("Monat,v\n202401,1\n202402,5\n202403,2\n", "'Monat' may hold times or values.*--time-column"),
        ("v,Jahr,Monat\n1,2021,11\n5,2021,12\n2,2022,1\n", "'Jahr' may hold times or values"),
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


@pytest.mark.parametrize("named", [True, False])
def test_columns_of_several_levels_as_pandas_writes_them(read, named):
    for tickers, names in (("A", ["Close", "Open"]), ("AB", ["Close A", "Close B", "Open A", "Open B"])):
        columns = pd.MultiIndex.from_product([["Close", "Open"], list(tickers)])
        frame = pd.DataFrame(np.arange(6 * len(tickers)).reshape(3, -1), columns=columns)
        frame.index = pd.date_range("2024-01-01", periods=3, name="Date")
        found = read(frame.rename_axis(columns=["Price", "Ticker"] if named else [None, None]).to_csv())
        assert {name: list(one.history) for name, one in found.items()} == dict(
            zip(names, frame.to_numpy().T.tolist(), strict=True)
        )
        assert found[names[0]].future.spelled[0] == "2024-01-04"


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


@pytest.mark.parametrize("shuffled", [False, True])
def test_each_series_goes_on_from_its_own_last_value(read, monkeypatch, shuffled):
    monkeypatch.setattr(histories, "_SORTED_POINTS", 64)
    monkeypatch.setattr(gather, "_BATCH_BYTES", 9000)
    monkeypatch.setattr(gather, "_WAITING_POINTS", 100)
    days = pd.date_range("2022-01-01", periods=700)
    wide = pd.DataFrame({"day": days, **dict.fromkeys("abcd", np.arange(700.0))})
    wide.loc[697:, "a"] = wide.loc[90:, "b"] = wide.loc[100:680, "c"] = NAN
    mixed = wide.sample(frac=1, random_state=0) if shuffled else wide
    for found in read(mixed.to_csv(index=False), context=40), read(mixed.melt("day"), 3, 40, id="variable"):
        for name in "abcd":
            last = wide[name].last_valid_index()
            np.testing.assert_array_equal(found[name].history, wide[name][last - 39 : last + 1])
            assert pd.Timestamp(found[name].future.spelled[0]) == days[last] + pd.Timedelta(days=1)
    assert list(read("a,b\n1,2\n3,\n")["b"].history) == [2]


def test_names_that_look_alike_are_one_series(read, tmp_path):
    names = ["Le\xa0Café", "Le Cafe\u0301", " Le Café\u200b", "Le  Café", "Le Café", "\ufeffLe\u202fCafé"]
    rows = [(name, at, at) for at, name in enumerate(names)] + [("le café", 0, 7), ("A\xa0B", 0, 8)]
    found = read(pd.DataFrame(rows, columns=["shop", "step", "v"]), id="shop")
    histories = {name: list(one.history) for name, one in found.items()}
    assert histories == {"Le Café": list(range(6)), "le café": [7], "A\xa0B": [8]}
    (tmp_path / "1.csv").write_text("day,Sold \n1,5\n")
    (tmp_path / "2.csv").write_text("DAY,SOLD\n2,6\n")
    assert list(read([tmp_path / "1.csv", tmp_path / "2.csv"])["Sold"].history) == [5, 6]


@pytest.mark.parametrize("skip", [False, True])
def test_a_column_of_remarks_costs_no_rows(read, skip):
    table = "day,v,remarks\n1,5,\n2,6,storm\n3,7,\n4,8,\n"
    with pytest.raises(InputError, match=r"'remarks'.*--value-column"):
        read(table, skip=skip)
    assert list(read(table, skip=skip, values=("v",))["v"].history) == [5, 6, 7, 8]


def test_a_skipped_row_with_an_offset_leaves_the_others_local(read):
    table = timed(["2024-01-01 00:00", "2024-01-01 01:00Z", "2024-01-01 02:00", "2024-01-01 03:00"])
    assert read(table, skip=True)["v"].future.spelled[0] == "2024-01-01T04:00:00"


def test_skipping_is_for_the_odd_row(read):
    table = "Price,Close\nTicker,XYZ\n2024-01-01,5\n2024-01-02,6\n2024-01-03,7\n"
    assert read(table, skip=True)["Close"].future.spelled[0] == "2024-01-04"
    with pytest.raises(InputError, match=r"3 of 5 rows are bad.*line 4"):
        read(timed(["2024-01", "2024-02", "2024-13", "2024-14", "2024-15"]), skip=True)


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
                rows = list(map(item.row, range(len(item.lines)))) if isinstance(item, RowBlock) else [item]
                if isinstance(item, RowBlock):
                    seen_blocks += 1
                    assert item.column("a") == [row.cells["a"] for row in rows]
                found += rows
            assert found == list(source.read())
    assert seen_blocks > 50
