"""Readings and graphs, in the forms that people have them in."""

import os
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from harness import real_data
from hypothesis import given
from hypothesis import strategies as st

from accel_trainer import UsageError
from accel_trainer.tasks.traffic.config import FileConfig
from accel_trainer.tasks.traffic.readers.files import read_graph, read_series
from accel_trainer.tasks.traffic.readers.reading import Reading

IDS = ["a2", "a10", "b 1"]


def table(start="2024-03-12 22:00", steps=40, every="15min", tz=None):
    values = np.random.RandomState(0).uniform(1, 2000, (steps, 3)).round(2)
    values[:5, 1] = values[7, 0] = np.nan  # A sensor that starts late, and a gap.
    return pd.DataFrame(values, pd.date_range(start, periods=steps, freq=every, tz=tz, name="time"), IDS)


def read(path="a.csv", text=None, **settings):
    if text is not None:
        Path(path).write_text(text)
    return read_series(Path(path), Reading(FileConfig(**settings)))


def assert_reads_as(series, frame):
    assert series.sensors == list(frame.columns)
    np.testing.assert_array_equal(series.values[..., 0], frame.to_numpy(np.float32))
    np.testing.assert_array_equal(series.clock.astype("datetime64[ms]"), frame.index.tz_localize(None).to_numpy())


def long(frame):
    return frame.reset_index().melt("time", var_name="sensor", value_name="flow").dropna()


@given(
    marks=st.sampled_from([(",", "."), (";", ","), ("\t", ","), ("|", "."), (",", ","), (";", "."), (" ", ".")]),
    dates=st.sampled_from(
        [None, "%d/%m/%Y %H:%M:%S", "%m/%d/%y %I:%M:%S %p", "%d.%m.%Y %H:%M:%S", "%d %b %Y %H:%M:%S"]
    ),
    every=st.sampled_from(["90s", "7min", "1h", "1D", "7D"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    choices=st.tuples(*[st.booleans()] * 4),
)
def test_any_csv_dialect_gives_the_same_series(tmp_path_factory, marks, dates, every, encoding, choices):
    is_long, shuffled, titled, windows = choices
    frame = table("2024-05-22 22:00", every=every)
    rows = long(frame) if is_long else frame.reset_index()
    rows = rows.sample(frac=1, random_state=0) if shuffled else rows
    text = rows.to_csv(
        sep=marks[0], decimal=marks[1], date_format=dates, index=False, na_rep="NA" if marks[0] == " " else ""
    )
    if titled:
        empty = marks[0].strip() * (rows.shape[1] - 1) + "\n"
        text = "Counts\n\n" + text.replace("\n", "\n" + empty, 3) + empty
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    path.write_text(text, encoding, newline="\r\n" if windows else "\n")
    assert_reads_as(read(path), frame)


@pytest.mark.parametrize(
    ("path", "write"),
    [
        ("a.parquet", lambda frame, path: frame.to_parquet(path)),
        ("a.parquet", lambda frame, path: long(frame).to_parquet(path)),
        ("a.xlsx", lambda frame, path: frame.to_excel(path, startrow=2, startcol=1)),
        ("a.csv", lambda frame, path: frame.rename_axis(None).to_csv(path)),
        ("a.csv", lambda frame, path: frame.reset_index().to_csv(path)),
        ("a.csv", lambda frame, path: frame.assign(remarks="checked").to_csv(path)),
        ("a.csv", lambda frame, path: long(frame).to_csv(path)),
        ("a.csv", lambda frame, path: long(frame).to_csv(path, header=False, index=False)),
        ("a.csv", lambda frame, path: pd.concat([frame, frame]).to_csv(path)),
        ("a.csv", lambda frame, path: frame.to_csv(path, date_format="%Y%m%d%H%M")),
        ("a.csv", lambda frame, path: frame.set_axis(frame.index.as_unit("s").astype(int)).to_csv(path)),
        ("a.csv", lambda frame, path: frame.set_axis([frame.index.date, frame.index.time]).to_csv(path)),
        (
            "a.csv",
            lambda frame, path: frame.set_axis(frame.index + pd.to_timedelta(np.arange(40) % 7, "s")).to_csv(path),
        ),
        ("a.csv", lambda frame, path: frame.map(lambda v: f"{v:,.2f}").to_csv(path)),
    ],
)
def test_other_layouts_give_the_same_series(path, write):
    write(table(), path)
    assert_reads_as(read(path), table())


def test_a_missing_timestamp_becomes_a_missing_step():
    frame = table()
    frame.drop(frame.index[10:13]).to_csv("a.csv")
    frame.iloc[10:13] = np.nan
    assert_reads_as(read(), frame)


@pytest.mark.parametrize("start", ["2024-03-30 22:00", "2024-10-26 22:00"])
@pytest.mark.parametrize("written", ["wall clock", "wall clock and zone", "offsets", "utc and zone", "long"])
def test_daylight_saving_changes_lose_and_add_nothing(start, written):
    frame = table(start, tz="Europe/Berlin")
    saved = {"offsets": frame, "utc and zone": frame.tz_convert("UTC")}.get(written, frame.tz_localize(None))
    (long(saved) if written == "long" else saved).to_csv("a.csv")
    assert_reads_as(read(timezone="Europe/Berlin" if "zone" in written else None), frame)


def test_day_or_month_first_is_settled_by_the_column_or_asked_for():
    frame = table("2024-03-01 22:00")
    frame.to_csv("a.csv", date_format="%d/%m/%Y %H:%M")
    assert_reads_as(read(), frame)
    frame[:6].to_csv("a.csv", date_format="%d/%m/%Y %H:%M")
    with pytest.raises(UsageError, match=r"line 2.*--data\.date-order"):
        read()
    assert_reads_as(read(date_order="day-first"), frame[:6])


def test_without_timestamps_the_flags_give_the_clock():
    frame, clock = table(), {"start": "2024-03-12T22:00", "interval": "15min"}
    numbered = frame.set_axis(["0", "1", "2"], axis=1)
    np.save("a.npy", frame.to_numpy())
    np.savez("a.npz", data=frame.to_numpy()[..., None], other=np.ones(3))
    frame.to_csv("a.csv", header=False, index=False)
    for path in ("a.npy", "a.npz", "a.csv"):
        assert_reads_as(read(path, **clock), numbered)
    frame.columns = ["773869", "767541", "767542"]
    frame.to_csv("a.csv", index=False)
    assert_reads_as(read(**clock), frame)
    assert read(text="5,9,7\n6,8,7\n4,9,6\n").values.shape == (3, 3, 1)
    assert read(text="a,b\n1,2\n,\n3,4\n", empty_rows="missing").values.shape == (3, 2, 1)


def test_several_value_columns_become_channels():
    long(table()).assign(speed=50.0).to_csv("a.csv", index=False)
    with pytest.raises(UsageError, match=r"--data\.value-column.*flow, speed"):
        read()
    series = read(value_column="flow,speed")
    assert_reads_as(series, table())
    assert np.nanmax(series.values[..., 1]) == 50


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "t,a\n2024-01-01 00:00,1\n2024-01-01 00:05,2\n2024-01-01 00:05,3\n",
            "line 3 and line 4: conflicting duplicate",
        ),
        ("t,a,b\n2024-01-01 00:00,1,2\n2024-01-01 00:05,x,2\n", "line 3, column a: 'x' is not a number"),
        ("t,a,b\n2024-01-01 00:00,1,2\n2024-01-01 00:05,1,2\n2024-01-01 00:10,1\n", "line 4: 2 cells"),
        ("t,a\n2024-01-01 00:00,1\n2024-01-01 00:05,2\nTotal,3\n", "line 4: 'Total' is not a date"),
        ("t,a\n13/01/2024,1\n01/14/2024,2\n", "line 2 has the day first"),
        ("t,a\n1970-01-01 00:00,1\n2024-01-01 00:00,1\n2024-01-01 00:05,1\n2024-01-01 00:10,1\n", "line 2: .*missing"),
        ("a;b\n1,234;5\n2,345;6\n", "--data.decimal"),
        ("a,b\n1,2\n,\n3,4\n", "line 3.*--data.empty-rows"),
        ("time,id,v\n2024-01-01,x,1\n2024-01-02,X,2\n", "line 3: sensor 'X' looks like 'x' of line 2"),
        ("a,a\n1,2\n3,4\n", "more than one column"),
        ("\n\n", "empty"),
    ],
)
def test_an_ambiguous_or_wrong_table_is_refused_with_its_line(text, message):
    with pytest.raises(UsageError, match=message):
        read(text=text)


@pytest.mark.parametrize("path", ["a.npz", "a.npy", "a.h5", "a.parquet", "a.xlsx"])
def test_a_damaged_binary_file_gets_a_message(path):
    with pytest.raises(UsageError, match=f"Cannot read {path}"):
        read(path, text="not what its name says")


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_pickles_never_run():
    Path("g.pkl").write_bytes(pickle.dumps([[], {}, Payload()]))
    np.save("a.npy", np.array([Payload()], object))
    with pytest.raises(UsageError, match="mkdir"):
        read_graph(Path("g.pkl"), IDS, True)
    with pytest.raises(UsageError, match=r"a\.npy"):
        read("a.npy")
    assert not Path("ran").exists()


WEIGHTS = np.array([[1, 0.5, 0], [0, 1, 0.25], [0.125, 0, 1]], np.float32)


def test_a_graph_is_the_same_in_every_form_and_follows_the_ids():
    import scipy.sparse

    backwards = pd.DataFrame(WEIGHTS[::-1, ::-1], IDS[::-1], IDS[::-1])
    np.save("g.npy", WEIGHTS)
    np.savetxt("plain.csv", WEIGHTS, delimiter=",")
    scipy.sparse.save_npz("g.npz", scipy.sparse.csr_matrix(WEIGHTS))
    backwards.to_csv("labelled.csv")
    backwards.to_csv("headed.csv", index=False)
    Path("edges.csv").write_text("from;to;weight\na2;a10;0,5\na10;b 1;0,25\nb 1;a2;0,125\na2;a10;0,5\n")
    Path("reordered.csv").write_text("weight,note,to,from\n0.5,x,a10,a2\n0.25,y,b 1,a10\n0.125,z,a2,b 1\n")
    for protocol in (0, 2, 5):
        Path(f"{protocol}.pkl").write_bytes(pickle.dumps([IDS[::-1], {}, backwards.to_numpy().copy()], protocol))
    for path in Path().iterdir():
        np.testing.assert_array_equal(read_graph(path, IDS, True), WEIGHTS, err_msg=str(path))


def test_distances_become_weights_by_the_gaussian_kernel_and_duplicates_count_once():
    Path("g.csv").write_text("from,to,cost\n0,1,100\n1,2,300\n0,1,100\n2,0,900\n")
    near, far = np.exp(-((np.array([100, 300]) / np.std([100, 300, 900])) ** 2))
    np.testing.assert_allclose(read_graph(Path("g.csv"), IDS, True), [[1, near, 0], [0, 1, far], [0, 0, 1]], rtol=1e-6)


def test_a_graph_of_the_wrong_size_is_refused():
    np.save("g.npy", np.eye(4))
    Path("g.csv").write_text("from,to,cost\n0,1,5\n1,3,5\n")
    with pytest.raises(UsageError, match="4 x 4, but the readings have 3 sensors"):
        read_graph(Path("g.npy"), IDS, True)
    with pytest.raises(UsageError, match=r"line 3.*3 sensors"):
        read_graph(Path("g.csv"), IDS, True)


def test_the_real_files_load_unedited_and_agree():
    folder = real_data("traffic")
    text, stored = read(folder / "los_loop/los_speed.csv"), read(folder / "los_loop/los_speed.h5")
    assert text.values.shape == (2016, 207, 1) and text.sensors == stored.sensors and stored.interval == 300_000
    np.testing.assert_array_equal(text.values, stored.values)
    for name in ("los_adj.csv", "adj_mx.pkl"):
        assert 1000 < np.count_nonzero(read_graph(folder / "los_loop" / name, text.sensors, True)) < 4000
    pems = read(folder / "pems08/PEMS08.npz")
    assert pems.values.shape == (17856, 170, 1)
    assert np.count_nonzero(read_graph(folder / "pems08/PEMS08.csv", pems.sensors, False)) > 170
