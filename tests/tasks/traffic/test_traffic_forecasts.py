"""Gaps, what is known ahead, intervals, and using a forecaster day after day. All on synthetic counts."""

import io
import json
from pathlib import Path

import holidays
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from harness import assert_same_run, cli, stop_soon, summary, weights
from hypothesis import given
from hypothesis import strategies as st

from accel_trainer import load, parse
from accel_trainer.tasks.traffic.config import SeriesConfig, TrafficConfig
from accel_trainer.tasks.traffic.data import windows
from accel_trainer.tasks.traffic.data.splits import split_windows
from accel_trainer.tasks.traffic.models import FORECASTERS
from accel_trainer.tasks.traffic.scoring import intervals
from accel_trainer.tasks.traffic.task import TrafficTask

IDS = ["east", "north", "south"]
HORIZON = 6
SMALL = f"--model.width 8 --model.layers 1 --device cpu --precision fp32 --data.horizon {HORIZON} --eval.every 0"
KNOWN = "--data.past-columns rain --data.future-columns works --data.holidays US --model.quantiles 0.1 0.5 0.9"


def counts(days=120):
    """Roadworks take a third of the traffic, for hours at a time, and holidays half."""
    random = np.random.RandomState(0)
    times = pd.date_range("2023-11-01", periods=24 * days, freq="h", name="time")
    works = np.repeat(random.choice(["none", "closed"], len(times) // 4, p=[0.8, 0.2]), 4)
    is_holiday = np.isin(times.date, list(holidays.country_holidays("US", years=[2023, 2024])))
    level = (400 - 350 * np.cos(times.hour.to_numpy() / 24 * 2 * np.pi)) * np.where(times.day_of_week < 5, 1, 0.7)
    level *= np.where(works == "closed", 2 / 3, 1) * np.where(is_holiday, 0.5, 1)
    flows = level[:, None] * [1, 0.5, 1.5] * (1 + 0.05 * random.randn(len(times), 3))
    return pd.DataFrame(flows.round(1), times, IDS).assign(rain=random.rand(len(times)).round(2), works=works)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forecasts")
    counts().to_csv(folder / "counts.csv")
    flags = "--duration 300 --batch-size 32 --ema.decay 0.9 --data.path"
    cli("traffic", SMALL, KNOWN, flags, folder / "counts.csv", "--out", folder / "run")
    return folder / "run"


def predictions(run):
    return [np.load(run / f"predictions/test_{name}.npy") for name in ("pred", "true", "quantiles")]


def up_to_the_last_origin():
    recent = counts()
    recent.iloc[-HORIZON:, :4] = np.nan
    return recent


def test_what_is_known_ahead_beats_every_baseline_by_far(trained):
    result = summary(trained)
    assert result["metrics"]["test/mae"] < 0.6 * min(scores["mae"] for scores in result["baselines"].values())


def test_the_seasonal_baseline_wape_and_errors_by_sensor_equal_numpy(trained):
    forecast, truth, _ = predictions(trained)
    week_before = np.lib.stride_tricks.sliding_window_view(counts()[IDS].shift(168), HORIZON, 0)[-len(truth) :].mT
    result = summary(trained)
    assert result["baselines"]["seasonal_naive"]["mae"] == pytest.approx(abs(week_before - truth).mean(), rel=1e-5)
    assert result["metrics"]["test/wape"] == pytest.approx(100 * abs(forecast - truth).sum() / truth.sum(), rel=1e-5)
    by_sensor = pd.read_csv(trained / "predictions/errors_by_sensor.csv", index_col="sensor")["mae"]
    np.testing.assert_allclose(by_sensor, abs(forecast - truth).mean((0, 1)), rtol=1e-4)
    assert list(result["worst_sensors"]) == ["south", "east", "north"]


def test_the_table_of_forecasts_gives_the_bias_the_recent_weeks_and_the_days_errors_in_pandas(trained):
    rows = pd.read_parquet(trained / "predictions/test.parquet")
    readings = counts()[IDS]
    where = pd.MultiIndex.from_arrays([rows["time"], rows["sensor"].astype(str)])
    np.testing.assert_allclose(rows["truth"], readings.stack()[where], rtol=1e-6)
    np.testing.assert_array_equal(rows["forecast"], predictions(trained)[0].ravel())

    result = summary(trained)
    weeks = (sum(readings.shift(168 * week) for week in range(1, 5)) / 4).stack()[where].to_numpy()
    assert result["baselines"]["recent_weeks"]["mae"] == pytest.approx(abs(weeks - rows["truth"]).mean(), rel=1e-4)
    assert result["metrics"]["test/bias"] == pytest.approx(rows["forecast"].sum() / rows["truth"].sum() - 1, abs=1e-5)
    best = min(result["baselines"], key=lambda name: result["baselines"][name]["mae"])
    assert f"below that of the best baseline, {best}" in result["verdict"]

    chained = rows[rows["origin"].dt.hour % HORIZON == 0]
    days = chained.groupby([chained["time"].dt.date, "sensor"], observed=True).filter(lambda day: len(day) == 24)
    by_day = days.groupby([days["time"].dt.date, "sensor"], observed=True)
    for name, part in [
        ("daily_total", by_day[["forecast", "truth"]].sum()),
        ("peak_hour", days.loc[by_day["truth"].idxmax()]),
    ]:
        expected = abs(part["forecast"] - part["truth"]).sum() / part["truth"].sum()
        assert result["days"]["median"][name] == pytest.approx(expected, rel=1e-3)


def test_on_small_counts_the_means_add_up_where_the_medians_do_not(run):
    times = pd.date_range("2024-01-01", periods=24 * 90, freq="h", name="time")
    rare = np.random.RandomState(0).geometric(0.4, (len(times), 3)) - 1  # The mean is 1.5, and the median 1.
    pd.DataFrame(rare, times, IDS).to_csv("rare.csv")
    cli("traffic", SMALL, "--data.path rare.csv --data.no-zero-is-missing --duration 300 --out", run)
    metrics = summary(run)["metrics"]
    assert metrics["test/bias"] < -0.2 and abs(metrics["test/bias_of_mean"]) < 0.08
    table = pd.read_csv(io.StringIO(cli("predict", run, "rare.csv --mean").stdout))
    assert table["east_mean"].mean() == pytest.approx(1.5, abs=0.3)


def test_intervals_cover_what_they_claim_and_their_scores_equal_numpy(trained):
    forecast, truth, quantiles = predictions(trained)
    metrics = summary(trained)["metrics"]
    assert quantiles.shape == (*truth.shape, 3) and (np.diff(quantiles) >= 0).all() and quantiles.min() >= 0
    np.testing.assert_array_equal(quantiles[..., 1], forecast)
    covered = (quantiles[..., 0] <= truth) & (truth <= quantiles[..., 2])
    assert metrics["test/coverage"] == pytest.approx(covered.mean()) and 0.75 < covered.mean() < 0.87
    assert metrics["test/coverage/2"] == pytest.approx(covered[:, 1].mean())
    error = truth[..., None] - quantiles
    assert metrics["test/pinball"] == pytest.approx((error * ([0.1, 0.5, 0.9] - 1.0 * (error < 0))).mean(), rel=1e-5)
    assert json.loads(cli("evaluate", trained, "--precision fp32", processes=2).stdout) == pytest.approx(
        metrics, rel=1e-5
    )


def test_in_a_long_validation_split_a_reading_counts_half_after_three_weeks():
    day = 86_400_000
    weights = intervals.recency(torch.tensor([400, 379, 358]) * day, (0, 400 * day))
    assert (weights / weights[0]).tolist() == [1, 0.5, 0.25]


def test_the_stored_calibration_is_that_of_the_validation_split(trained):
    run = load(trained, flags=["--precision", "fp32"])
    val = run.task.dataset("val")
    batch = val.at(np.arange(len(val)))
    recency = 0.5 ** np.linspace(4, 0, len(val))
    further_out = 0.4 / (recency.sum() ** 2 / (recency**2).sum() / HORIZON)
    levels = [0.1 - further_out, 0.9 + further_out]

    @torch.no_grad()
    def is_below():
        quantiles = run.task.forward_pass(run.model, batch).quantiles
        return (batch["truth"][..., None] <= quantiles)[:, :, :, 0, [0, 2]].numpy()

    is_night = np.isin(batch["time"][:, -HORIZON:, 0] // 3_600_000 % 24, [22, 23, 0, 1, 2, 3, 4, 5])
    for part in (is_night, ~is_night):
        by_sensor = np.average(is_below(), axis=(0, 1), weights=part * recency[:, None])
        np.testing.assert_allclose(by_sensor, [levels] * len(IDS), atol=0.025)

    run.model.calibration_by_time.fill_(1)
    by_step = np.average(is_below().mean(2), axis=0, weights=recency)
    np.testing.assert_allclose(by_step, [levels] * HORIZON, atol=0.005)


@given(levels=st.sets(st.sampled_from([0.01, 0.1, 0.3, 0.5, 0.6, 0.9, 0.99]), min_size=1), seed=st.integers(0, 99))
def test_quantiles_never_cross_whatever_the_calibration(levels, seed):
    torch.manual_seed(seed)
    levels = sorted(levels)
    distances = intervals.distances(torch.rand(2, 3, 4, 1, len(levels)), levels)
    calibrated = intervals.calibrated(distances, torch.randn(3, 4, len(levels)).exp(), levels)
    assert (calibrated.diff() >= 0).all() and (calibrated.sign() == torch.tensor(levels).sub(0.5).sign()).all()


def test_predict_gives_the_runs_own_forecast_and_says_what_it_needs(trained):
    up_to_the_last_origin().to_csv("recent.csv")
    result = cli("predict", trained, "recent.csv --precision fp32")
    table = pd.read_csv(io.StringIO(result.stdout), index_col=0, parse_dates=True)
    forecast, _, quantiles = predictions(trained)
    assert list(table.index) == list(counts().index[-HORIZON:])
    np.testing.assert_allclose(table[IDS], forecast[-1], rtol=1e-4)
    np.testing.assert_allclose(table[[f"{sensor}_q0.9" for sensor in IDS]], quantiles[-1, ..., 2], rtol=1e-4)
    assert "684 steps in all" in result.stderr and "works, which must go on for 6 steps" in result.stderr

    up_to_the_last_origin()[-30:].to_csv("short.csv")
    assert "better with 684" in cli("predict", trained, "short.csv").stderr
    counts().to_csv("no_future.csv")
    cli("predict", trained, "no_future.csv", ok=False).refused("must have works for the 6 steps")
    up_to_the_last_origin().drop(columns="rain").to_csv("no_rain.csv")
    cli("predict", trained, "no_rain.csv", ok=False).refused("rain", "no such column")


def test_predict_goes_on_for_the_sensors_that_it_knows(trained):
    run = load(trained, flags=["--precision", "fp32"])
    recent = up_to_the_last_origin()
    forecast = run.predict(recent.rename(columns={"north": "west"}))
    assert list(forecast)[:3] == ["east", "south", "east_q0.1"]
    pd.testing.assert_frame_equal(forecast, run.predict(recent)[list(forecast)])


@pytest.mark.parametrize(("missing", "allowed"), [(1, 1.15), (3, 1.3), (12, 1.4)])
def test_a_late_or_silent_feed_costs_little(trained, missing, allowed):
    run = load(trained, flags=["--precision", "fp32"])
    test = run.task.dataset("test")
    batch = test.at(np.arange(len(test)))
    batch["readings"][:, -missing:] = torch.nan
    with torch.no_grad():
        error = (run.task.forward_pass(run.model, batch).point - batch["truth"]).abs().mean()
    assert error != pytest.approx(run.metrics["test/mae"], rel=1e-4)  # The readings do matter.
    assert error < allowed * run.metrics["test/mae"]
    assert error < summary(trained)["baselines"]["historical_average"]["mae"]


def test_a_gap_is_filled_from_what_is_usual_and_the_readings_near_it():
    usual = torch.arange(40.0).view(1, 40, 1, 1)
    observed = usual < 5
    found = windows.fill_gaps(torch.where(observed, usual + 7, torch.nan), observed, usual, windows.fill_weights(40))
    above_usual = (found - usual).flatten()
    assert above_usual[:5].tolist() == [7] * 5 and above_usual[5] == pytest.approx(7, abs=0.01)
    assert (above_usual.diff() <= 1e-5).all() and above_usual[-1] == 0


def test_simulated_gaps_follow_the_seed_and_have_each_kind():
    made = windows.simulate_gaps(list(range(400)), steps=12, sensors=20, rate=0.2).in_window
    np.testing.assert_array_equal(made[7], windows.simulate_gaps([7], 12, 20, 0.2).in_window[0])
    assert made.any(1).mean() == pytest.approx(0.23, abs=0.03) and made.all(1).mean() == pytest.approx(0.05, abs=0.01)
    assert made[:, -1].mean() > 2 * made[:, 0].mean() and made[:, -1].all(1).any()


def test_forecasts_stay_within_the_limits(run):
    counts(10)[IDS].to_csv("counts.csv")
    cli("traffic", SMALL, "--data.path counts.csv --duration 5 --data.limits 100 300 --model.quantiles 0.9 --out", run)
    forecast, _, quantiles = predictions(run)
    assert (forecast.min(), forecast.max(), quantiles.max()) == (100, 300, 300)


def task_on(frame, flags):
    frame.to_csv("counts.csv")
    task = TrafficTask(parse(TrafficConfig, f"{SMALL} --data.path counts.csv {flags}".split()))
    torch.manual_seed(0)
    model = task.build_model().eval()
    for parameter in model.parameters():  # So that every input matters.
        torch.nn.init.normal_(parameter, std=0.3)
    return task, model


@pytest.mark.parametrize("horizon", [6, 24, 30])
def test_nothing_unknown_at_the_origin_reaches_the_model(horizon):
    """The clocks go forward within the horizon, which brings the day before an hour nearer."""
    frame = counts(140).tz_localize("UTC")
    origin = frame.index.get_loc(pd.Timestamp("2024-03-10 05:00", tz="UTC"))

    def forecast(frame):
        task, model = task_on(frame, f"{KNOWN} --data.timezone America/Chicago --data.horizon {horizon}")
        test = task.dataset("test")
        assert len(task.network.features.days_before) == 3
        return task.forward_pass(model, test.at(np.array([origin - 12 - test.starts.start]))).quantiles

    def altered(steps, columns, value):
        copy = frame.copy()
        copy.loc[frame.index[steps], columns] = value
        return copy

    expected = forecast(frame)
    assert torch.equal(forecast(altered(slice(origin, None), [*IDS, "rain"], 555.0)), expected)
    assert torch.equal(forecast(altered(slice(origin + horizon, None), "works", "closed")), expected)
    assert not torch.equal(forecast(altered(slice(origin - 1, origin), "rain", 555.0)), expected)
    assert not torch.equal(forecast(altered(slice(origin, origin + 5), "works", "other")), expected)
    assert not torch.equal(forecast(altered(slice(origin - 168, origin - 167), IDS, 555.0)), expected)


def test_the_days_before_change_no_window_and_need_a_long_enough_series():
    for days, expected in ((20, []), (30, [1]), (60, [1, 7])):
        task, _ = task_on(counts(days)[IDS], "")
        plain, _ = task_on(counts(days)[IDS], "--data.days-before")
        assert (task.network.features.days_before, plain.network.features.days_before) == (expected, [])
        assert task.splits == plain.splits


@pytest.mark.parametrize(
    ("flags", "days", "departures"),
    [("", 40, True), ("", 15, False), ("--model.name mixer", 40, False), ("--data.protocol published", 40, False)],
)
def test_stid_departs_from_the_usual_week_once_that_is_known(flags, days, departures):
    frame = counts(days)[IDS]
    frame.to_csv("a.csv")
    task = TrafficTask(parse(TrafficConfig, ["--data.path", "a.csv", "--data.horizon", "3", *flags.split()]))
    assert task.network.features.departures == departures
    drift = 0.07 * frame.to_numpy().std() / frame.to_numpy().mean()
    assert task.dataset("train").variation.jitter == pytest.approx(drift * departures, rel=0.1)
    assert task.forward_pass(task.build_model(), task.dataset("val").at(np.arange(2))).point.isfinite().all()


def test_holidays_are_those_of_the_region_and_an_unknown_one_is_refused():
    assert "Christmas Day" in task_on(counts()[IDS], "--data.holidays us-mn")[0].network.features.holidays
    assert "Epiphany" in task_on(counts()[IDS], "--data.holidays DE-BY")[0].network.features.holidays
    cli("traffic --data.path counts.csv --data.holidays Narnia", ok=False).refused("--data.holidays Narnia")


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_a_run_with_all_of_it_resumes_exactly_on_two_processes(run, reference, parallel):
    counts(20).to_csv("counts.csv")
    flags = f"traffic {SMALL} {KNOWN} --data.path counts.csv --duration 4 --eval.every 2 --parallel {parallel}"
    cli(flags, "--out", reference, processes=2)
    cli(flags, "--out", run, processes=2, before=stop_soon)
    cli(flags, "--out", run, processes=2)
    assert_same_run(run, reference)
    np.testing.assert_array_equal(predictions(run)[2], predictions(reference)[2])
    assert (weights(run, "best")["calibration"][:, 0] != 1).all()


@pytest.mark.parametrize("name", FORECASTERS)
def test_a_new_stage_keeps_the_weights_of_the_sensors_that_remain(name):
    frame = counts(10)[IDS]
    frame.to_csv("counts.csv")
    np.save("graph.npy", np.eye(3) + np.eye(3, k=1))
    short = f"traffic {SMALL} --duration 1 --data.split 9 1 0 --data.input-length 3"
    first = f"--data.path counts.csv --data.graph graph.npy --model.name {name} --model.quantiles 0.9"
    cli(short, first, "--duration 4 --eval.every 0 --out first")  # After one update the head's table is still zero.
    frame.assign(west=frame["east"], new=1.0)[["west", "south", "new", "east"]].to_csv("later.csv")
    result = cli(short, "--data.path later.csv --init-from first --optim.lr 1e-12 --optim.adam-lr 1e-12 --out second")
    assert "2 sensor(s) keep their weights. New: west, new. Gone: north." in result.stdout

    before, after = weights(Path("first"), "best"), weights(Path("second"))
    by_sensor = [key for key in before if before[key].shape != after[key].shape and "calibration" not in key]
    assert "head.sensor.weight" in by_sensor and len(by_sensor) >= (1 if name == "dcrnn" else 2)
    east, _, south = before["head.sensor.weight"]
    assert not torch.allclose(east, south, atol=1e-4)
    for key in by_sensor:
        axis = after[key].shape.index(4) if key != "model.adaptive" else 1
        kept = after[key].index_select(axis, torch.tensor([3, 1]))
        torch.testing.assert_close(kept, before[key].index_select(axis, torch.tensor([0, 2])))


def test_a_new_stage_may_have_far_more_sensors(trained, run):
    frame = counts(20)
    frame.assign(**{f"new {number}": frame["east"] for number in range(40)}).to_csv("more.csv")
    cli("traffic --init-from", trained, "--data.path more.csv --data.split 1 0 0 --duration 1 --out", run)
    assert len(weights(run)["head.sensor.weight"]) == 43


def test_retraining_on_everything_keeps_the_design_and_the_calibration(trained, run):
    counts(125).to_csv("all.csv")
    cli("traffic --init-from", trained, "--data.path all.csv --data.split 1 0 0 --duration 3 --out", run)
    assert (weights(run)["calibration"] != 1).any()
    assert torch.equal(weights(run)["calibration"], weights(trained, "best")["calibration"])
    assert "south_q0.9" in load(run).predict(up_to_the_last_origin())


@given(steps=st.integers(200, 2000), folds=st.integers(1, 6), horizon=st.integers(1, 12))
def test_folds_tile_the_test_split_and_never_see_what_they_are_tested_on(steps, folds, horizon):
    whole = split_windows(steps, SeriesConfig(horizon=horizon))
    parts = [split_windows(steps, SeriesConfig(horizon=horizon, fold=(n + 1, folds))) for n in range(folds)]
    assert [start for part in parts for start in part["test"]] == list(whole["test"])
    for part in parts:
        assert part["train"][-1] + horizon <= part["val"][0] and part["val"][-1] + horizon <= part["test"][0]


def test_a_backtest_refits_at_each_origin_and_goes_on_where_it_was():
    counts(20)[IDS].to_csv("counts.csv")
    command = f"backtest {SMALL} --data.path counts.csv --duration 3 --folds 3 --out folds"
    assert "best baseline" in cli(command).stdout
    found = json.loads(Path("folds/backtest.json").read_text())
    runs = [Path(fold["folder"]) for fold in found["folds"]]
    assert [run.name for run in runs] == ["fold-1", "fold-2", "fold-3"]
    errors = [summary(run)["metrics"]["test/mae"] for run in runs]
    assert found["mean"]["test/mae"] == pytest.approx(np.mean(errors))
    truth = np.concatenate([np.load(run / "predictions/test_true.npy")[:, -1] for run in runs])
    np.testing.assert_allclose(truth, counts(20)[IDS][-len(truth) :], rtol=1e-6)
    assert len({(run / "best/scaler.json").read_text() for run in runs}) == 3
    assert cli(command).stdout.count("nothing to do") == 3


def test_the_onnx_export_gives_the_runs_forecast_from_what_its_description_asks_for(trained):
    cli("export", trained, "--to exported")
    description = json.loads(Path("exported/model.json").read_text())
    frame = counts()
    steps = frame[-12 - HORIZON :]
    works = steps["works"].map(description["future_columns"]["works"].index)
    earlier = [frame[IDS].loc[steps.index - pd.Timedelta(days=days)] for days in description["days_before"]]
    inputs = {
        "readings": steps[IDS][:12].to_numpy(np.float32)[..., None],
        "time": steps.index.as_unit("ms").astype(np.int64).to_numpy(),
        "earlier": np.array(earlier, np.float32)[..., None],
        "past": np.tile(steps["rain"][:12].to_numpy(np.float32)[:, None, None], (1, 3, 1)),
        "future": np.tile(works.to_numpy(np.float32)[:, None, None], (1, 3, 1)),
    }
    assert list(description["inputs"]) == list(inputs)
    found, found_quantiles = onnxruntime.InferenceSession("exported/model.onnx").run(None, inputs)
    forecast, _, quantiles = predictions(trained)
    np.testing.assert_allclose(found[..., 0], forecast[-1], rtol=1e-3)
    np.testing.assert_allclose(found_quantiles[:, :, 0], quantiles[-1], rtol=1e-3)


@pytest.mark.parametrize("name", [name for name in FORECASTERS if name != "stid"])
def test_every_model_exports(run, name):
    counts(3)[IDS].to_csv("counts.csv")
    np.save("graph.npy", np.eye(3))
    flags = "--data.graph graph.npy --data.input-length 2 --data.horizon 2 --data.split 1 0 0 --duration 1"
    cli("traffic", SMALL, flags, f"--data.path counts.csv --model.name {name} --data.protocol published --out", run)
    assert "differ from the run's by" in cli("export", run, "--to exported").stderr
    session = onnxruntime.InferenceSession("exported/model.onnx")
    clock = {each.name: 3_600_000 * np.arange(4) for each in session.get_inputs() if each.name == "time"}
    low, high = (session.run(None, {"readings": np.full((2, 3, 1), n, np.float32), **clock})[0] for n in (50, 700))
    assert low.shape == (2, 3, 1) and not np.array_equal(low, high)


def test_the_export_ignores_earlier_days_that_are_still_to_come(run):
    counts(40)[IDS].to_csv("counts.csv")
    cli("traffic", SMALL, "--data.path counts.csv --data.horizon 30 --duration 10 --out", run)
    cli("export", run, "--to exported")
    session = onnxruntime.InferenceSession("exported/model.onnx")
    inputs = {"readings": np.full((12, 3, 1), 300, np.float32), "time": 3_600_000 * np.arange(42)}

    def with_a_spike_a_day_before(step):
        earlier = np.full((28, 42, 3, 1), 300, np.float32)
        earlier[0, step] = 3000
        return session.run(None, inputs | {"earlier": earlier})[0]

    assert np.array_equal(with_a_spike_a_day_before(36), with_a_spike_a_day_before(41))
    assert not np.array_equal(with_a_spike_a_day_before(35), with_a_spike_a_day_before(41))


def test_inspect_shows_what_was_read_and_writes_nothing():
    frame = counts(20)
    frame.iloc[:48, 1] = np.nan
    frame.to_csv("counts.csv")
    command = f"inspect traffic --data.path counts.csv {KNOWN} --model.node-dim 3"
    facts = json.loads(cli(command, "--json").stdout.splitlines()[-1])
    assert (facts["sensors"], facts["steps"], facts["missing_share"]) == (IDS, 480, pytest.approx(1 / 30))
    shown = cli(command).stdout
    assert all(words in shown for words in ("closed, none", "10.0%", "Example 3", "stid does not use --model.node-dim"))
    assert not Path("runs").exists()


def test_coverage_by_sensor_equals_numpy(trained):
    truth = np.load(trained / "predictions/test_true.npy")
    least, _, most = np.moveaxis(np.load(trained / "predictions/test_quantiles.npy"), -1, 0)
    by_sensor = pd.read_csv(trained / "predictions/errors_by_sensor.csv")
    np.testing.assert_allclose(by_sensor["coverage"], ((least <= truth) & (truth <= most)).mean((0, 1)), rtol=1e-4)
    np.testing.assert_allclose(by_sensor["interval_width"], (most - least).mean((0, 1)), rtol=1e-4)


def test_a_sensor_that_begins_after_the_training_span_is_named_and_moves_no_interval():
    frame = counts(20)[IDS]
    frame.iloc[:-24, 0] = np.nan
    for name, scale in (("usual", 1), ("wild", 50)):
        (frame * [scale, 1, 1]).to_csv(f"{name}.csv")
        flags = f"--data.path {name}.csv --data.split 8 2 0 --model.quantiles 0.1 0.9 --duration 3 --out {name}"
        assert "few or no readings of east" in cli("traffic", SMALL, flags).stdout
    assert (weights(Path("usual"), "best")["calibration"] != 1).any()
    assert torch.equal(weights(Path("usual"), "best")["calibration"], weights(Path("wild"), "best")["calibration"])


def test_one_sensor_gives_no_stray_warning_and_its_flags_for_reading_are_not_forgotten():
    counts(20).to_csv("a.csv")
    reading = "--data.timezone America/Chicago --data.missing-values -1 9999"
    common = f"traffic {SMALL} --data.path a.csv --data.value-column east --duration 1"
    assert "highlights" not in cli(common, reading, "--out first").stdout
    cli("traffic --duration 1 --init-from first --data.path a.csv --out second")
    cli("export second --to exported")
    description = json.loads(Path("exported/model.json").read_text())
    assert (description["timezone"], description["missing_values"]) == ("America/Chicago", ["-1", "9999"])
