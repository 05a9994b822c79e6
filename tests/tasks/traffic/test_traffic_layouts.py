"""Agencies' own files: what each column is, what is a gap, and what is refused."""

import logging
from pathlib import Path

import h5py
import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.io
from harness import cli, real_data
from hypothesis import given
from hypothesis import strategies as st

from accel_trainer import UsageError
from accel_trainer.tasks.traffic.config import SeriesConfig
from accel_trainer.tasks.traffic.data.loading import load_series
from accel_trainer.tasks.traffic.readers.files import read_series
from accel_trainer.tasks.traffic.readers.reading import Reading


@pytest.fixture(autouse=True)
def _logged(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("accel_trainer"), "propagate", True)
    caplog.set_level(logging.INFO, "accel_trainer")


def counts(ids=("east", "north"), start="2023-06-05", steps=96, every="1h"):
    values = np.random.RandomState(0).randint(1, 900, (steps, len(ids))).astype(float)
    return pd.DataFrame(values, pd.date_range(start, periods=steps, freq=every, name="time"), ids)


def long(frame, name="sensor"):
    return frame.reset_index().melt("time", var_name=name, value_name="flow").sort_values("time", kind="stable")


def read(path="a.csv", **settings):
    return load_series(str(path), SeriesConfig(**settings))


def assert_reads_as(series, frame):
    assert series.sensors == list(frame.columns)
    np.testing.assert_array_equal(series.values[..., 0], frame.to_numpy(np.float32))
    np.testing.assert_array_equal(series.clock.astype("datetime64[ms]"), frame.index.to_numpy())


@pytest.mark.parametrize("name", ["id", "ID", "record_id", "site_id"])
@pytest.mark.parametrize("shape", ["one", "wide", "long"])
def test_a_column_that_numbers_the_rows_is_neither_an_id_nor_a_sensor(name, shape, caplog):
    frame = counts(["flow"]) if shape == "one" else counts()
    rows = long(frame, "where") if shape == "long" else frame.reset_index()
    rows.insert(0, name, 5000 + np.arange(len(rows)))
    rows.to_csv("a.csv", index=False)
    assert_reads_as(read(), frame)
    assert f"not used: {name}." in caplog.text


@pytest.mark.parametrize("name", ["Site", "counter", "link", "id"])
def test_a_sensor_may_be_named_like_a_column_of_ids(name):
    frame = counts([name, "north"]) % 7 + 1
    frame.to_csv("a.csv")
    assert_reads_as(read(), frame)


def test_ids_are_found_though_no_two_rows_share_a_time():
    frame = counts(["7", "12"])
    frame.iloc[:48, 0] = frame.iloc[48:, 1] = np.nan
    long(frame, "station").dropna().to_csv("a.csv", index=False)
    assert_reads_as(read(), frame)
    long(counts(["301"]), "station").to_csv("a.csv", index=False)
    assert_reads_as(read(), counts(["301"]))


@pytest.mark.parametrize("value_column", [None, "volume"])
@pytest.mark.parametrize("repeated", [0, 20, 96])
def test_the_weather_is_no_sensor_even_where_an_hour_has_a_row_for_each_kind(value_column, repeated, caplog):
    frame = counts(["volume"])
    rows = frame.assign(sky=np.random.RandomState(0).choice(["Rain", "Clear", "Snow"], 96))
    pd.concat([rows, rows[:repeated].assign(sky="Mist")]).sort_index(kind="stable").to_csv("a.csv")
    assert_reads_as(read(value_column=value_column), frame)
    assert "not used: sky" in caplog.text


def test_value_columns_pick_the_sensors_of_a_wide_table_and_several_ids_are_joined():
    counts().assign(temp=3.5).to_csv("a.csv")
    assert_reads_as(read(value_column="north,east"), counts()[["north", "east"]])
    frame = counts(["A/1", "A/2", "B/1"])
    rows = long(frame)
    rows[["site", "lane"]] = rows.pop("sensor").str.split("/", expand=True)
    rows.to_csv("a.csv", index=False)
    assert_reads_as(read(sensor_column="site,lane"), frame)


SPREAD = {
    "hours": lambda t: {"Date": t.date, "Hour": t.hour, "Minute": t.minute},
    "hour ending": lambda t: {
        "Day": (t - pd.Timedelta("15min")).strftime("%d/%m/%Y"),
        "hour_ending": np.where(t.hour + t.minute, t.hour, 24),
        "min": t.minute,
    },
    "hhmm": lambda t: {"date": t.strftime("%Y%m%d"), "time": 100 * t.hour + t.minute},
    "all apart": lambda t: {"Year": t.year, "Month": t.month, "Day": t.day, "Hour": t.hour, "Minute": t.minute},
}


@pytest.mark.parametrize("form", SPREAD)
@pytest.mark.parametrize("is_long", [False, True])
@pytest.mark.parametrize("path", ["a.csv", "a.parquet"])
def test_a_time_may_be_spread_over_columns(form, is_long, path):
    frame = counts(start="2023-06-20", steps=300, every="15min")
    rows = long(frame) if is_long else frame.reset_index()
    rows = rows.assign(**SPREAD[form](pd.DatetimeIndex(rows.pop("time"))))
    rows.to_csv(path, index=False) if path == "a.csv" else rows.reset_index(drop=True).to_parquet(path)
    assert_reads_as(read(path), frame)


def test_readings_that_are_named_after_times_stay_readings():
    daily = counts(every="1D", steps=30) % 20 + 1
    long(daily, "station").assign(peak_hour=lambda rows: rows["flow"]).to_csv("a.csv", index=False)
    assert_reads_as(read(value_column="flow"), daily)
    long(daily, "station").rename(columns={"flow": "travel_time"}).to_csv("a.csv", index=False)
    assert_reads_as(read(), daily)
    named_like_hours = counts([f"H{number}" for number in range(1, 6)], every="1D")
    named_like_hours.to_csv("a.csv")
    assert_reads_as(read(), named_like_hours)
    frame = counts(["A", "speed_min"]) % 50 + 1
    frame.assign(date=frame.index.date, hour=frame.index.hour).to_csv("a.csv", index=False)
    assert_reads_as(read(), frame)


def test_a_bad_hour_is_refused_with_its_line():
    frame = counts()
    frame.assign(date=frame.index.date, hour=["x", *frame.index.hour[1:]]).to_csv("a.csv", index=False)
    with pytest.raises(UsageError, match=r"line 2: .* is not a date and time"):
        read()


def test_numbered_parts_of_an_hour_are_not_taken_for_sensors():
    frame = counts(["flow"], every="15min")
    frame.assign(time=frame.index.floor("h"), quarter=frame.index.minute // 15).to_csv("a.csv", index=False)
    with pytest.raises(UsageError, match="quarter may number the parts"):
        read()


def test_ids_are_found_where_the_readings_often_agree_or_a_run_knows_them():
    frame = (counts(["Elm", "Oak"]) > 800).astype(float)
    long(frame, "where").to_csv("a.csv", index=False)
    assert_reads_as(read(zero_is_missing=False), frame)
    long(counts(["Elm"]), "road").to_csv("a.csv", index=False)
    assert read(value_column="flow").sensors == ["Elm"]
    long(counts(["Elm"]), "where").to_csv("a.csv", index=False)
    assert read_series(Path("a.csv"), Reading(SeriesConfig(), sensors=["Elm", "Oak"])).sensors == ["Elm"]


def test_row_numbers_may_begin_again_in_each_file():
    for day in range(4):
        counts()[24 * day : 24 * day + 24].assign(id=np.arange(24)).to_csv(f"day{day}.csv")
    assert_reads_as(read("day*.csv"), counts())


def test_a_row_that_is_commented_out_makes_no_sensor():
    lines = long(counts())[["sensor", "time", "flow"]].to_csv(index=False).splitlines()
    Path("a.csv").write_text("\n".join(["# exported,2024-03-01 10:00,5", *lines[:5], f"#{lines[5]}", *lines[6:]]))
    assert read().sensors == ["east", "north"] and np.isnan(read().values).sum() == 1


def test_a_range_of_hours_may_say_am_or_pm_only_at_its_end():
    Path("a.csv").write_text("date,10:00-11:00AM,11:00-12:00PM,12:00-1:00PM,1:00-2:00PM\n2024-01-01,5,6,7,8\n")
    assert_reads_as(
        read(), pd.DataFrame({"reading": [5, 6, 7, 8]}, pd.date_range("2024-01-01 10:00", periods=4, freq="h"))
    )


def test_a_code_among_shares_is_found_and_a_run_remembers_it():
    frame = counts() / 1024
    frame.mask(frame > 0.8, -1).to_csv("a.csv")
    series = read()
    assert_reads_as(series, frame.mask(frame > 0.8))
    (frame[:12] * 0 - 1).to_csv("dead.csv")
    assert (read("dead.csv").values == -1).all()  # By itself, the file does not show that -1 is a code.
    assert np.isnan(read_series(Path("dead.csv"), Reading(SeriesConfig(), known_codes=series.codes)).values).all()


def test_hours_under_an_unknown_name_are_asked_about():
    frame = counts(["flow"])
    frame.assign(Datum=frame.index.date, Stunde=frame.index.hour).to_csv("a.csv", index=False)
    with pytest.raises(UsageError, match=r"--data\.time-column Datum,Stunde or --data\.sensor-column Stunde"):
        read()
    assert_reads_as(read(time_column="Datum,Stunde"), frame)
    assert len(read(sensor_column="Stunde").sensors) == 24


@pytest.mark.parametrize("header", ["%H:%M", "H%H", "%I:%M %p", "%H:00-%H:59"])
def test_a_row_for_each_day_and_a_column_for_each_hour(header):
    rows = long(counts(), "station")
    rows = rows.assign(date=rows["time"].dt.date, clock=rows["time"].dt.strftime(header))
    rows.pivot_table("flow", ["station", "date"], "clock").to_csv("a.csv")
    assert_reads_as(read(), counts())


def test_a_hash_begins_a_comment_only_where_the_line_is_no_row(caplog):
    frame = counts(["#2 Bridge", "# 9", "Mill Ln"]).sort_index(axis=1)
    text = long(frame)[["sensor", "time", "flow"]].to_csv(index=False)
    Path("a.csv").write_text(f"# Exported by us, on Monday, at noon\n{text}# The end\n")
    assert_reads_as(read(), frame)

    lines = counts().to_csv().splitlines()
    lines[5] = f"#{lines[5]}"
    Path("a.csv").write_text("\n".join(lines))
    assert np.isnan(read().values[4]).all() and "1 row(s) begin with #, from line 6" in caplog.text
    frame.iloc[:, 1:].to_csv("a.csv", index=False)
    assert read().sensors == ["#2 Bridge", "Mill Ln"]


def test_a_formula_without_a_value_is_refused():
    counts().to_excel("a.xlsx")
    book = openpyxl.load_workbook("a.xlsx")
    book.active["C9"] = "=B9*2"
    book.save("a.xlsx")
    with pytest.raises(UsageError, match="cell C9 is a formula that was never calculated"):
        read("a.xlsx")


@pytest.mark.parametrize(
    "absent",
    [
        ["2023-10-08 02:00", "2023-10-15 01:00"],
        ["2023-10-01 02:00", "2023-10-15 02:00"],  # Sydney's clocks did change at the first.
        ["2023-10-29 02:00"],  # Berlin's went back then, which skips nothing.
    ],
)
def test_an_absent_hour_is_a_gap_unless_a_real_rule_explains_it(absent):
    frame = counts(start="2023-09-25", steps=1000)
    frame.drop(pd.to_datetime(absent)).to_csv("a.csv")
    frame.loc[pd.to_datetime(absent)] = np.nan
    assert_reads_as(read(), frame)


@pytest.mark.parametrize("zone", [None, "America/Chicago"])
def test_a_copied_row_does_not_fill_the_hour_that_comes_twice(zone):
    frame = counts(start="2023-11-03")
    pd.concat([frame, frame.loc[["2023-11-03 07:00", "2023-11-05 01:00"]]]).sort_index().to_csv("a.csv")
    assert np.isfinite(read(timezone=zone).values).sum() == frame.size


@pytest.mark.parametrize(("code", "flag"), [(-1, ()), (-999, ()), (9999, ()), (777, ("777",)), ("ERR", ("-5", "ERR"))])
def test_codes_are_gaps(code, flag):
    frame = counts() % 500 + 1
    frame.iloc[[3, 40], 0] = np.nan
    frame.to_csv("a.csv", na_rep=str(code))
    assert_reads_as(read(missing_values=flag), frame)


def test_real_negative_readings_stay():
    (counts() - 450.5).to_csv("a.csv")
    assert_reads_as(read(), counts() - 450.5)
    frame = counts().mask(counts() > 800, -1)
    frame.to_csv("a.csv")
    assert_reads_as(read(missing_values=("none",)), frame)


def test_z_scores_beside_their_mean_and_deviation_become_readings():
    flow = counts().mask(counts() > 850, 0).to_numpy()
    mean, std = flow[:60].mean(), flow[:60].std()
    np.savez("his.npz", data=np.stack([(flow - mean) / std, flow * 0 + 0.5], 2), mean=mean, std=std)
    np.testing.assert_allclose(
        read("his.npz", zero_is_missing=True).values[..., 0], np.where(flow, flow, np.nan), atol=1e-3
    )
    np.savez("raw.npz", data=flow, mean=mean, std=std)
    np.testing.assert_array_equal(read("raw.npz", zero_is_missing=True).values[..., 0], np.where(flow, flow, np.nan))


def test_a_mistyped_year_is_refused_with_the_gap_that_it_makes(run):
    frame = counts(steps=600)
    frame.rename({frame.index[-1]: frame.index[-1] + pd.DateOffset(years=1)}).to_csv("a.csv")
    cli("traffic --data.path a.csv --out", run, ok=False).refused("val split", "2023-06-29 23:00:00 to 2024-06-29")
    assert not run.exists()


@given(cuts=st.sets(st.integers(1, 95), max_size=5), is_long=st.booleans(), by_pattern=st.booleans())
def test_a_series_cut_into_files_is_the_same_series(tmp_path_factory, cuts, is_long, by_pattern):
    folder = tmp_path_factory.mktemp("days")
    frame = counts(start="2023-06-10", steps=96)
    for number, steps in enumerate(np.split(np.arange(96), sorted(cuts))):
        part = frame.iloc[steps, :: (-1) ** number]
        rows = long(part) if is_long else part.reset_index()
        rows.to_csv(folder / f"{99 - number}.csv", index=False, date_format="%d/%m/%Y %H:%M")
    (folder / "README.txt").write_text("Counts by day.")
    series = read(folder / "*.csv" if by_pattern else folder)
    assert_reads_as(series.of_sensors(sorted(series.sensors)), frame)


def test_files_may_gain_sensors_and_a_fault_names_its_own_file(caplog):
    frame = counts()
    Path("days").mkdir()
    frame[:48][["east"]].to_csv("days/1.csv")
    frame[48:].to_csv("days/2.csv")
    Path("days/3.csv").write_text("time,east,north\n")
    Path("days/notes.md").write_text("Notes")
    frame.iloc[:48, 1] = np.nan
    assert_reads_as(read("days"), frame)
    assert "not read: notes.md" in caplog.text
    Path("days/3.csv").write_text("time,east,north\n2023-06-09 00:00,1,x\n")
    with pytest.raises(UsageError, match=r"3\.csv, line 2, column north"):
        read("days")
    Path("days/3.csv").write_text("from,to\na,b\n")
    with pytest.raises(UsageError, match=r"3\.csv has other columns"):
        read("days")


def test_matlab_files_and_arrays_by_day():
    frame = counts(["0", "1"])
    values = frame.to_numpy()
    scipy.io.savemat("plain.mat", {"flow": values, "title": "counts"})
    scipy.io.savemat("cube.mat", {"tensor": values.T.reshape(2, 4, 24)})
    with h5py.File("large.mat", "w", userblock_size=512) as file:
        file["flow"] = values.T
    Path("days").mkdir()
    for day, piece in enumerate(np.split(values, 4), 8):
        np.save(f"days/{day}.npy", piece)
    clock = {"start": "2023-06-05", "interval": "1h"}
    for path in ("plain.mat", "large.mat", "days"):
        assert_reads_as(read(path, **clock), frame)
    with pytest.raises(UsageError, match=r"--data\.axes"):
        read("cube.mat")
    assert_reads_as(read("cube.mat", axes=("sensor", "day", "time"), **clock), frame)


def test_each_covariate_has_its_own_kind_and_its_own_gaps():
    frame = counts(steps=4).assign(rain=[0, 1.5, -9, None], temp=[0, 280, 281, 282], event=["None", "Fair", "", "None"])
    frame.to_csv("a.csv")
    series = read(past_columns=("rain", "Temp"), future_columns=("event",), missing_values=("rain=-9", "temp=0"))
    assert_reads_as(series, counts(steps=4))
    found = {name: (each.values[:, 0].tolist(), each.categories) for name, each in series.covariates.items()}
    np.testing.assert_equal(found["rain"], ([0, 1.5, np.nan, np.nan], None))
    np.testing.assert_equal(found["Temp"], ([np.nan, 280, 281, 282], None))
    np.testing.assert_equal(found["event"], ([1, 0, np.nan, 1], ["Fair", "None"]))
    with pytest.raises(UsageError, match="wind is no covariate"):
        read(missing_values=("wind=0",))


def test_the_metro_file_is_one_counter_with_every_reading_at_its_time():
    path = real_data("traffic/metro/Metro_Interstate_Traffic_Volume.csv")
    rows = pd.read_csv(path, index_col="date_time", parse_dates=True)["traffic_volume"]
    expected = rows[~rows.index.duplicated() & (rows > 0)]
    for zone in (None, "America/Chicago"):
        series = read(path, value_column="traffic_volume", timezone=zone, zero_is_missing=True)
        assert series.values.shape[1:] == (1, 1) and len(series.values) == 52_551
        found = pd.Series(series.values[:, 0, 0], series.clock.astype("datetime64[ms]")).dropna()
        assert found.to_dict() == expected.to_dict() and len(found) == len(expected)


def test_excels_day_numbers_join_with_a_column_of_hours():
    frame = counts()
    days = (frame.index.normalize() - pd.Timestamp("1899-12-30")).days
    frame.assign(Date=days, Hour=frame.index.hour).to_csv("a.csv", index=False)
    assert_reads_as(read(), frame)


def test_lines_are_counted_past_quoted_line_breaks_comments_and_blank_lines():
    rows = ['2024-01-01 00:00,1,"two', 'lines"', "", "# a comment", "2024-01-01 01:00,2,ok", "2024-01-01 02:00,3"]
    Path("a.csv").write_text("\n".join(["time,flow,note", *rows, "2024-01-01 03:00,4,ok"]))
    with pytest.raises(UsageError, match="line 7: 2 cells, where other rows have 3"):
        read()


@pytest.mark.parametrize(
    ("row", "message"),
    [('1,"2', "line 5002: .* quote left open"), ("1," * 5000, "line 5002: 5001 cells")],
    ids=range(2),
)
def test_a_row_that_cannot_be_split_is_named(row, message):
    Path("a.csv").write_text("a,b\n" + "1,2\n" * 5000 + row + "\n1,2\n")
    with pytest.raises(UsageError, match=message):
        read()


@pytest.mark.parametrize("shape", ["a column of clock times", "a column for each hour"])
def test_excels_day_numbers_join_with_times_of_day(shape):
    frame = counts(["east"])
    days = (frame.index.normalize() - pd.Timestamp("1899-12-30")).days
    table = frame.assign(Date=days, Time=frame.index.strftime("%H:%M"))
    if shape == "a column for each hour":
        table = table.pivot(index="Date", columns="Time", values="east").reset_index()
    table.to_csv("a.csv", index=False)
    series = read()
    assert_reads_as(series, frame.set_axis(series.sensors, axis=1))


def test_separators_within_quotes_are_no_cells():
    frame = counts(steps=20_000)
    title = '"Sensors: ' + ",".join(map(str, range(2000))) + '"\n'
    Path("a.csv").write_text(title + frame.to_csv())
    assert_reads_as(read(), frame)


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("\n", ',"a ""x; y"""\n'),
        lambda text: text.replace("\n", '\n# 5" pipe,"x\n', 1),
        lambda text: "sep=§\n" + text.replace(",", "§"),
    ],
    ids=["doubled quotes", "quotes in a comment", "a declared separator of two bytes"],
)
def test_odd_quotes_and_separators(edit):
    frame = counts()
    Path("a.csv").write_text(edit(frame.to_csv()), encoding="utf-8")
    assert_reads_as(read(value_column="east,north"), frame)


def test_columns_of_quality_are_left_out_and_other_quantities_stop_the_run(caplog):
    frame = counts(["Flow (Veh/5 Minutes)"])
    frame.assign(**{"# Lane Points": 4, "% Observed": [100] * 90 + [75] * 6}).to_csv("a.csv")
    assert_reads_as(read(), frame)
    assert "status columns are left out: # Lane Points, % Observed" in caplog.text
    for further in ({"Speed (mph)": counts(["a"])["a"] / 10}, {"temp": counts(["a"])["a"] / 30}, {"lanes": 4}):
        frame.assign(**further).to_csv("a.csv")
        with pytest.raises(UsageError, match=r"--data\.value-column"):
            read()


@pytest.mark.parametrize("flags", [{}, {"value_column": "east,north"}, {"sensor_column": "none"}])
def test_a_status_is_no_id_though_it_tells_repeated_rows_apart(flags):
    frame = counts(steps=200)
    Path("set").mkdir()
    for number, name in enumerate(frame):
        frame[[name]].assign(**{f"{name}-status": number}).to_csv(f"set/{name}.csv")
    assert_reads_as(read("set", **flags), frame)


def test_monthly_readings_are_refused_as_such():
    counts(every="MS").to_csv("a.csv")
    with pytest.raises(UsageError, match="by calendar month"):
        read()


def test_zeros_are_readings_where_they_recur_or_fit_and_gaps_where_a_sensor_was_out():
    hours = counts(steps=24 * 28).index
    chance = np.random.default_rng(0)
    by_day = (hours.hour >= 6) & (hours.hour < 22)
    truth = pd.DataFrame(
        {
            "gate": np.where(by_day, chance.poisson(80, len(hours)), 0),
            "cycles": chance.poisson(np.where(by_day, 30, 1.2)),
            "office": np.where(hours.day_of_week < 5, chance.poisson(50, len(hours)), 0),
            "road": chance.poisson(300, len(hours)),
        },
        hours,
        dtype=float,
    )
    truth.iloc[24 * 9 + 9 : 24 * 9 + 20] = truth.iloc[24 * 15 + 12] = np.nan
    truth.fillna(0).to_csv("a.csv")
    assert_reads_as(read(), truth)
    assert read().with_real_zeros == ["gate", "cycles", "office"]
    assert_reads_as(read(zero_is_missing=True), truth.replace(0, np.nan))
    assert_reads_as(read(protocol="published"), truth.replace(0, np.nan))
    assert_reads_as(read(zero_is_missing=False), truth.fillna(0))
