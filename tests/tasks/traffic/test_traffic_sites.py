"""A city's folder of sites, and files that are read a block at a time."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from harness import real_data
from hypothesis import given
from hypothesis import strategies as st
from test_traffic_layouts import _logged, assert_reads_as, counts, long, read  # noqa: F401

from accel_trainer import UsageError
from accel_trainer.tasks.traffic.config import FileConfig
from accel_trainer.tasks.traffic.readers import csv_excel
from accel_trainer.tasks.traffic.readers.files import read_series
from accel_trainer.tasks.traffic.readers.reading import Reading


def save(frame, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    frame.to_csv(path)


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(3, 30), st.integers(3, 30)), min_size=2, max_size=3))
def test_sites_that_begin_and_end_when_they_like_make_one_table(tmp_path_factory, spans):
    folder = tmp_path_factory.mktemp("city")
    whole = counts([f"site{number}" for number in range(len(spans))], steps=120)
    kept = []
    for name, (first, earlier, later) in zip(whole, spans, strict=True):
        own = whole[[name]][first : first + earlier + later]
        save(own[:earlier], folder / name / "1.csv")
        save(own[earlier:], folder / name / "2.csv")
        kept.append(own)
    assert_reads_as(read(folder), pd.concat(kept, axis=1, sort=True).asfreq("h"))


def test_totals_statuses_and_empty_columns_are_left_out_and_named(caplog):
    frame = counts(["in", "out", "bridge"])
    save(frame[["in", "out"]].assign(both=frame["in"] + frame["out"], spare=np.nan, **{"in-status": 0}), "city/a.csv")
    save(frame[["bridge"]], "city/b.csv")
    assert_reads_as(read("city"), frame)
    assert "both is the total of in, out" in caplog.text and "spare" in caplog.text and "in-status" in caplog.text
    assert read("city/a.csv", value_column="both").sensors == ["both"]


def test_a_column_that_is_only_near_a_sum_stays():
    frame = counts(["in", "out"])
    frame["further on"] = frame.sum(axis=1) + np.arange(len(frame)) % 5
    frame.to_csv("a.csv")
    assert_reads_as(read(), frame)


def test_sites_with_the_same_columns_are_named_after_their_places():
    frame = counts(["bridge/count", "park/count"])
    for sensor in frame:
        save(frame[[sensor]].set_axis(["count"], axis=1), f"city/{sensor.split('/')[0]}_2023.csv")
    assert_reads_as(read("city"), frame)


def test_an_id_whose_label_changes_is_one_sensor():
    frame = counts(["10017 (Main Street)"])
    save(frame[:48].set_axis(["10017 (Main St)"], axis=1), "city/1.csv")
    save(frame[48:], "city/2.csv")
    assert_reads_as(read("city"), frame)


def test_a_short_id_with_two_labels_is_two_sensors():
    frame = counts(["1 (North)", "1 (South)"])
    for name, sensor in zip("ab", frame, strict=True):
        save(frame[[sensor]], f"city/{name}.csv")
    assert_reads_as(read("city"), frame)


def test_sites_in_different_zones_need_one_clock():
    frame = counts(["bridge", "park"])
    save(frame[["bridge"]].tz_localize("UTC"), "city/a.csv")
    save(frame[["park"]].tz_localize("UTC").tz_convert("Europe/Berlin"), "city/b.csv")
    with pytest.raises(UsageError, match="different zones"):
        read("city")
    assert_reads_as(read("city", timezone="UTC"), frame)


@pytest.mark.parametrize(
    ("files", "columns", "apart"),
    [
        (["north/a", "south/a"], ["count", "count"], ["north/count", "south/count"]),
        (["2024/17/a", "2024/23/a"], ["count", "count"], ["17/count", "23/count"]),
        (["q1", "q2"], ["10017 (Am Hafen)", "10017 (Am Markt)"], ["10017 (Am Hafen)", "10017 (Am Markt)"]),
        (["1", "2"], ["10017 (Main St)", "10017 (Harbour Rd)"], ["10017 (Main St)", "10017 (Harbour Rd)"]),
    ],
)
def test_what_may_be_one_place_or_two_is_asked_about(files, columns, apart):
    frame = counts([columns[1]])
    halves = [frame[:48], frame[48:]]
    for half, file, column in zip(halves, files, columns, strict=True):
        save(half.set_axis([column], axis=1), f"city/{file}.csv")
    with pytest.raises(UsageError, match="same-site yes"):
        read("city")
    assert_reads_as(read("city", same_site="yes"), frame)
    expected = pd.concat(
        [half.set_axis([name], axis=1) for half, name in zip(halves, apart, strict=True)], axis=1, sort=True
    )
    assert_reads_as(read("city", same_site="no"), expected)


def test_a_stored_run_keeps_the_folders_that_it_read_as_one():
    frame = counts(["count"])
    save(frame[:48], "city/old/a.csv")
    save(frame[48:], "city/new/a.csv")
    assert_reads_as(read_series(Path("city"), Reading(FileConfig(), sensors=["count"])), frame)


@pytest.mark.parametrize("files", [("2023/a", "2024/b"), ("2024/01/a", "2024/02/a"), ("2024/May/a", "2024/June/a")])
def test_folders_that_are_named_by_dates_are_one_site(files):
    frame = counts(["count"])
    save(frame[:48], f"city/{files[0]}.csv")
    save(frame[48:], f"city/{files[1]}.csv")
    assert_reads_as(read("city"), frame)


def test_two_labels_of_one_id_at_the_same_times_are_never_one_sensor():
    frame = counts(["10017 (Main St north)", "10017 (Main St south)"])
    for name, sensor in zip("ab", frame, strict=True):
        save(frame[[sensor]], f"city/{name}.csv")
    with pytest.raises(UsageError, match="same-site no"):
        read("city")
    assert_reads_as(read("city", same_site="no"), frame)


def test_sites_at_different_intervals_are_refused():
    save(counts(["bridge"]), "city/a.csv")
    save(counts(["park"], every="15min"), "city/b.csv")
    with pytest.raises(UsageError, match="Resample"):
        read("city")


def test_muensters_folder_has_each_sites_two_directions_as_pandas_reads_them():
    folder = real_data("traffic/muenster")
    series = read(folder)
    assert len(series.sensors) == 6
    months = [pd.read_csv(file, index_col=0, parse_dates=True) for file in sorted(folder.glob("100034978/*.csv"))]
    expected = np.nansum([month.iloc[:, 1:3].sum() for month in months], 0)
    np.testing.assert_array_equal(np.nansum(series.values[:, :2, 0], 0), expected)


@pytest.mark.parametrize("shape", ["wide", "long", "decimal commas", "a late code"])
@pytest.mark.parametrize("characters", [1500, 4000])
def test_a_file_in_many_blocks_reads_as_in_one(monkeypatch, shape, characters):
    frame = counts(["007", "east", "north"], steps=600) + 0.25
    frame.iloc[300:310, 1] = np.nan
    if shape == "long":
        long(frame).to_csv("a.csv", index=False)
    elif shape == "decimal commas":
        frame.to_csv("a.csv", sep=";", decimal=",")
    else:
        frame.to_csv("a.csv", na_rep="ERR" if shape == "a late code" else "")
    monkeypatch.setattr(csv_excel, "BLOCK_CHARACTERS", characters)
    assert_reads_as(read(missing_values=("ERR",)), frame)


def test_a_bad_cell_in_a_late_block_is_named_with_its_line(monkeypatch):
    frame = counts(steps=600).astype(object)
    frame.iloc[500, 1] = "broken"
    frame.to_csv("a.csv")
    monkeypatch.setattr(csv_excel, "BLOCK_CHARACTERS", 1500)
    with pytest.raises(UsageError, match=r"line 502.*broken"):
        read()
