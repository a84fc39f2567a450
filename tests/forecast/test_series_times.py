"""Times that read two ways, and calendars with closures. pandas gives the answers."""

import random
from functools import partial

import numpy as np
import pandas as pd
import pytest
from pandas.tseries.offsets import BusinessHour, CustomBusinessDay, CustomBusinessHour

from memfit import InputError
from memfit.forecast.choice import choose_columns
from memfit.forecast.options import ForecastOptions
from support.series import read_series, timed


@pytest.fixture
def read(tmp_path):
    return partial(read_series, tmp_path)


def future(series):
    return list(pd.to_datetime(series.future.spelled))


@pytest.mark.parametrize(
    ("format", "start", "step", "count"),
    [
        ("%y%m%d", "2024-01-01", "D", 31),
        ("%y%m%d", "2005-11-20", "D", 50),
        ("%y%m%d", "2020-10-01", "D", 12),
        ("%d%m%y", "2023-12-01", "D", 70),
        ("%m%d%Y", "2024-01-01", "W", 20),
        ("%y%m", "2023-01-01", "MS", 24),
        ("%y%m%d%H", "2024-01-31", "h", 24),
        ("%Y%j", "2023-12-01", "D", 31),
        ("%G%V", "2020-06-01", "W-MON", 31),
        ("%G.%V", "2023-01-02", "W-MON", 52),
        ("%Y.%m", "2023-01-01", "MS", 12),
        ("%Y.%m", "2021-07-01", "MS", 28),
        ("%m.%Y", "2020-01-01", "MS", 12),
    ],
)
@pytest.mark.parametrize("as_numbers", [False, True])
def test_dates_packed_into_numbers(read, format, start, step, count, as_numbers):
    times = pd.date_range(start, periods=count + 3, freq=step)
    spelled = times[:count].strftime(format)
    table = (
        pd.DataFrame({"time": pd.to_numeric(spelled), "v": range(count)}) if as_numbers else timed(spelled)
    )
    with pytest.raises(InputError, match=f"ambiguous: .*--time-format: .*'{format}'"):
        read(table)
    found = read(table, time_format=format)["v"]
    assert future(found) == list(times[count:]) and list(found.history) == list(range(count))


@pytest.mark.parametrize(
    ("heading", "times", "format", "following"),
    [
        ("time", "11/01/2023|12/01/2023|01/01/2024", "%m/%d/%Y", "2024-02-01"),
        ("time", "01/02/2024 22:00|01/02/2024 11:00 PM", "%d/%m/%Y", "2024-02-02T00:00:00"),
        ("time", "24-01-01|24-01-02|24-01-03", "%y-%m-%d", "2024-01-04"),
        ("time", "22/01/01|23/01/01|24/01/01", "%y/%m/%d", "2025-01-01"),
        ("time", "2023.1|2023.2|2023.3|2023.4", "%Y.%q", "2024-01-01"),
        ("time", "2023.8|2023.9|2023.10|2023.11|2023.12|2024.1", "%Y.%m", "2024-02-01"),
        ("time", "20233|20234|20241", "%Y%q", "2024-04-01"),
        ("time", "202303|202304|202401", "%Y%q", "2024-04-01"),
        ("week", "202411|202412", "%G%V", "2024-03-25"),
        ("year_week", "2024-11|2024-12", "%Y-%V", "2024-03-25"),
        ("month", "2311|2312", "%y%m", "2024-01-01"),
        ("date", "45321|45322", "excel", "2024-02-01"),
        ("time", "45292|45323|45352", "excel", "2024-04-01"),
        ("time", "45292|45292.041667|45292.083333", "excel", "2024-01-01T03:00:00"),
        ("time", "240130|240131", "number", 240132),
    ],
)
def test_the_format_that_a_refusal_names_settles_it(read, heading, times, format, following):
    table = timed(times.split("|"), heading)
    with pytest.raises(InputError, match=f"ambiguous: .*line 2.*--time-format: .*'{format}'"):
        read(table)
    assert read(table, time_format=format)["v"].future.spelled[0] == following


def test_a_format_finds_its_column_and_leaves_no_doubt(read):
    found = read("v,Tag,Zeit\n1,240131,22:00\n2,240131,23:00\n", time_format="%y%m%d")
    assert list(found) == ["v"] and found["v"].future.spelled[0] == "2024-02-01T00:00:00"
    found = read(timed([1706742000, 1706743800]), time_format="%s")
    assert found["v"].future.spelled[0] == "2024-02-01T00:00:00+00:00"
    with pytest.raises(InputError, match=r"'2023.1' .* may have lost a zero"):
        read(timed(["2023.1", "2023.11", "2023.12"]), time_format="%Y.%m")
    days = list(pd.date_range("2024-01-01", periods=60).strftime("%Y%m%d"))
    with pytest.raises(InputError, match="--time-format"):
        read(timed([*days, "20240230"]))


@pytest.mark.parametrize(
    ("heading", "start", "step", "count"),
    [
        ("time", 0, 1, 1500),
        ("day", 101, 1, 25),
        ("date", 2001, 1, 12),
        ("year", 1900, 10, 12),
        ("time", 100_000, 1, 40),
        ("time", 240_101, 1, 70),
        ("step", 240_101, 1, 20),
        ("step", 200_001, 1, 12),
        ("t", 45_000, 5, 30),
        ("time", 2020, 0.25, 14),
        ("time", 0.01, 0.01, 12),
        ("timestamp", 1_700_000_000, 3600, 50),
    ],
)
def test_counters_stay_numbers(read, heading, start, step, count):
    numbers = [round(start + at * step, 6) for at in range(count + 1)]
    assert read(timed(numbers[:-1], heading))["v"].future.spelled[0] == numbers[-1]


@pytest.mark.parametrize(("step", "unit"), [("MS", "s"), ("B", "ms"), ("bh", "ns")])
def test_numbers_since_1970_keep_their_calendar(read, step, unit):
    numbers = pd.date_range("2023-01-02 09:00", periods=70, freq=step).as_unit(unit).asi8.tolist()
    assert read(timed(numbers[:50]), horizon=20)["v"].future.spelled == numbers[50:]


def trading(start, periods):
    """Quarter hours, with a break at noon and a short Saturday."""
    times = pd.date_range(start, periods=20 * periods, freq="15min")
    hours, days = times.hour, times.day_of_week
    return times[(days < 6) & (hours >= 9) & (hours != 12) & (hours < np.where(days == 5, 12, 17))][:periods]


def every(step):
    return lambda start, periods: pd.date_range(start, periods=periods, freq=step)


def at_hours(keep):
    return lambda start, periods: (times := every("h")(start, 9 * periods))[keep(times)][:periods]


CALENDARS = {
    "business hours": (every(BusinessHour()), 130),
    "half past": (every(CustomBusinessHour(start="09:30", end="16:30", weekmask="Sun Mon Tue Wed Thu")), 130),
    "six days": (every(CustomBusinessDay(weekmask="Mon Tue Wed Thu Fri Sat")), 60),
    "Sunday to Thursday": (every(CustomBusinessDay(weekmask="Sun Mon Tue Wed Thu")), 60),
    "three days": (every(CustomBusinessDay(weekmask="Mon Wed Fri")), 60),
    "every night": (at_hours(lambda times: (times.hour >= 22) | (times.hour < 6)), 90),
    "weekdays round the clock": (at_hours(lambda times: times.day_of_week < 5), 400),
    "short Saturdays": (trading, 800),
    "no closure": (every("h"), 400),
}


@pytest.mark.parametrize("name", CALENDARS)
@pytest.mark.parametrize("share", [1, 0.93])
def test_the_future_keeps_the_opening_hours(read, name, share):
    calendar, count = CALENDARS[name]
    rng = random.Random(name)
    times = calendar(pd.Timestamp("2023-01-01 00:30") + pd.Timedelta(hours=rng.randrange(9000)), count + 90)
    kept = [at for at in range(count) if at in (0, count - 1) or rng.random() < share]
    table = "time,v\n" + "".join(f"{times[at]},{at}\n" for at in kept)
    found = read(table, horizon=90, context=count)["v"]
    assert future(found) == list(times[count:])
    np.testing.assert_array_equal(found.history, [at if at in kept else np.nan for at in range(count)])
    assert future(read(table, horizon=90, context=8)["v"]) == list(times[count:])


def test_opening_hours_across_daylight_saving(read):
    times = pd.date_range("2024-02-26 09:00", periods=200, freq="bh").tz_localize("America/New_York")
    found = read(pd.DataFrame({"time": times[:70], "v": 1.0}), horizon=130)["v"]
    assert found.future.spelled == [time.isoformat() for time in times[70:]]


def test_an_outage_or_a_stray_row_is_no_calendar(read):
    times = pd.date_range("2024-01-01", periods=24 * 9 + 30, freq="h")
    assert future(read(timed(times[:-30].delete(range(110, 170))), horizon=30)["v"]) == list(times[-30:])
    with pytest.raises(InputError, match="not evenly spaced"):
        read(timed(times.insert(11, pd.Timestamp("2024-01-01 10:17"))))


@pytest.mark.parametrize("step", ["BMS", "BME", "BQE", "WOM-1FRI", "WOM-3WED"])
def test_a_working_day_of_the_month(read, step):
    times = pd.date_range("2021-01-01", periods=50, freq=step)
    assert future(read(timed(times[:26]), horizon=24)["v"]) == list(times[26:])


@pytest.mark.parametrize(
    ("table", "columns", "format", "following"),
    [
        ("Year,Month,v\n2023,11,1\n2023,12,2\n", "year,month", None, "2024-01-01"),
        ("day,month,year,v\n1.0,2,2024,1\n2.0,2,2024,2\n", "day, month, year", None, "2024-02-03"),
        ("year,quarter,v\n2023,3,1\n2023,4,2\n", ["year", "quarter"], None, "2024-01-01"),
        ("year,week,v\n2020,52,1\n2020,53,2\n", "year,week", None, "2021-01-04"),
        ("Jahr,Monat,v\n2023,Nov,1\n2023,Dec,2\n", "Jahr,Monat", "%Y %b", "2024-01-01"),
        ("d,h,v\n13/01/2023,0,1\n13/01/2023,100,2\n", "d,h", "%d/%m/%Y %H%M", "2023-01-13T02:00:00"),
        ("d,h,v\n2023-01-13,2330,1\n2023-01-13,2400,2\n", "d,h", "%Y-%m-%d %H%M", "2023-01-14T00:30:00"),
        ("date,hour,v\n2023-01-13,23,1\n2023-01-13,24,2\n", "date,hour", None, "2023-01-14T01:00:00"),
        ('"day, local",v\n2023-01-13,1\n2023-01-14,2\n', "day, local", None, "2023-01-15"),
    ],
)
def test_a_time_in_several_columns(read, table, columns, format, following):
    given = {"model": "m", "inputs": "in.csv", "output": "out.csv", "horizon": 1}
    named = choose_columns(ForecastOptions.parse(given | {"time_column": columns, "time_format": format}))
    found = read(table, **vars(named))
    assert list(found) == ["v"] and found["v"].future.spelled[0] == following
