"""The traffic recipe and its commands, end to end, on synthetic readings unless a test says otherwise."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from harness import (
    ROOT,
    assert_same_run,
    assert_same_tensors,
    cli,
    events,
    real_data,
    series,
    stop_soon,
    summary,
    weights,
)

from accel_trainer import Draw, Progress, parse
from accel_trainer.tasks.traffic.config import SeriesConfig, TrafficConfig
from accel_trainer.tasks.traffic.data.splits import split_windows
from accel_trainer.tasks.traffic.models import FORECASTERS
from accel_trainer.tasks.traffic.task import TrafficTask

SMALL = "traffic --model.width 8 --device cpu --precision fp32 --duration 8 --log.every 1 --data.path flow.csv"
IDS = ["north", "=1+1", "$x^$", "7"]


def readings():
    random = np.random.RandomState(0)
    values = (100 + 50 * np.sin(np.arange(300)[:, None] / 9 + np.arange(4)) + 5 * random.randn(300, 4)).round(1)
    values[40:70] = values[255:275, :3] = 0
    values[282:286, 3] = np.nan
    return pd.DataFrame(values, pd.date_range("2024-05-13", periods=300, freq="1h", name="time"), IDS)


@pytest.fixture(autouse=True)
def _flow(_isolated):
    readings().to_csv("flow.csv")
    np.save("graph.npy", np.eye(4) + np.eye(4, k=1) / 2)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traffic")
    readings().to_csv(folder / "flow.csv")
    cli(
        SMALL,
        "--duration 3ep --eval.every 1ep --eval.track-test --data.path",
        folder / "flow.csv",
        "--out",
        folder / "run",
    )
    return folder / "run"


def plain_metrics(forecast, truth):
    error, truth = (np.nan_to_num(forecast).astype(float) - truth)[truth > 0], truth[truth > 0]
    return {
        "mae": np.abs(error).mean(),
        "rmse": np.sqrt((error**2).mean()),
        "mape": 100 * np.abs(error / truth).mean(),
        "wape": 100 * np.abs(error).sum() / truth.sum(),
    }


def windows_of_the_test_split():
    return np.lib.stride_tricks.sliding_window_view(readings().fillna(0).to_numpy(np.float32), 24, 0)[-56:].swapaxes(
        1, 2
    )


def test_results_and_baselines_equal_whole_array_numpy(trained):
    forecast, truth = (np.load(trained / f"predictions/test_{name}.npy") for name in ("pred", "true"))
    windows, result = windows_of_the_test_split(), summary(trained)
    np.testing.assert_array_equal(truth, windows[:, 12:])
    for suffix, part in (("", slice(None)), ("/1", 0), ("/12", 11)):
        for name, value in plain_metrics(forecast[:, part], truth[:, part]).items():
            assert result["metrics"][f"test/{name}{suffix}"] == pytest.approx(value, rel=1e-6)

    known = readings().replace(0, np.nan)[: 166 + 11]
    average = known.groupby(known.index.hour).mean().to_numpy()[(np.arange(233, 289)[:, None] + np.arange(12)) % 24]
    expected = {"last_value": windows[:, 11:12], "last_window": windows[:, :12], "historical_average": average}
    for name, baseline in expected.items():
        bias = np.broadcast_to(baseline, truth.shape)[truth != 0].sum() / truth.sum() - 1
        assert result["baselines"][name].pop("bias") == pytest.approx(bias, abs=1e-6)
        assert result["baselines"][name] == pytest.approx(plain_metrics(baseline, truth), rel=1e-6)
    assert all(len(series(trained, f"epoch/{name}")) == 3 for name in ("mae", "rmse", "mape"))
    assert {path.name for path in trained.glob("pictures/*.png")} == {"forecast.png", "error_by_horizon.png"}
    assert "historical_average" in (trained / "train.log").read_text()


@pytest.mark.parametrize(("batch", "processes"), [(1, 1), (7, 2), (64, 1)])
def test_masked_metrics_do_not_depend_on_batch_size_or_processes(trained, batch, processes):
    scores = json.loads(
        cli("evaluate", trained, f"--precision fp32 --eval.batch-size {batch}", processes=processes).stdout
    )
    assert scores == pytest.approx(summary(trained)["metrics"], rel=1e-6)


def test_other_data_is_matched_by_id_and_an_assumed_clock_is_pointed_out(trained):
    readings()[IDS[::-1]].to_csv("reversed.csv")
    np.save("bare.npy", readings().to_numpy())
    plain, reordered, bare, undated = (
        cli("evaluate", trained, "--precision fp32 --data.path", flags)
        for flags in ("flow.csv", "reversed.csv", "bare.npy --data.start 2024-05-13", "bare.npy")
    )
    assert json.loads(plain.stdout) == json.loads(reordered.stdout) == json.loads(bare.stdout)
    readings().set_axis(IDS[::-1], axis=1).to_csv("mislabelled.csv")
    mislabelled = cli("evaluate", trained, "--precision fp32 --data.path mislabelled.csv")
    assert json.loads(mislabelled.stdout)["test/mae"] != json.loads(plain.stdout)["test/mae"]
    assert "no timestamps" not in plain.stderr and "If its first row is not at 2024-01-01" in undated.stderr


def test_thresholds_leave_out_small_truths(trained):
    flags = "--precision fp32 --metrics.threshold 90 --metrics.mape-threshold 120"
    scores = json.loads(cli("evaluate", trained, flags).stdout)
    forecast, truth = (np.load(trained / f"predictions/test_{name}.npy") for name in ("pred", "true"))
    for name, above in (("rmse", 90), ("mape", 120)):
        assert scores[f"test/{name}"] == pytest.approx(plain_metrics(forecast, truth * (truth > above))[name], rel=1e-6)


def test_weights_chosen_on_test_data_are_marked_and_are_not_the_result(trained):
    record, tracked = json.loads((trained / "best_test/weights.json").read_text()), series(trained, "tracked_test/mae")
    assert len(tracked) == 3 and (record["chosen_on"], record["step"]) == ("test", min(tracked, key=tracked.get))
    assert {name.partition("/")[0] for name in summary(trained)["metrics"]} == {"val", "test"}
    assert "chosen on test data" in cli("evaluate", trained / "best_test").stderr


def test_the_test_span_never_reaches_the_scaler_or_the_weights(run, reference):
    cli(SMALL, "--out", reference)
    frame = readings()
    frame.iloc[-56:] *= 100
    frame.to_csv("flow.csv")
    cli(SMALL, "--out", run)
    assert_same_tensors(weights(run, "best"), weights(reference, "best"))
    assert summary(run)["metrics"]["test/mae"] > 10 * summary(reference)["metrics"]["test/mae"]
    known = readings().replace(0, np.nan).to_numpy()[: 166 + 11]
    assert (run / "best/scaler.json").read_text() == (reference / "best/scaler.json").read_text()
    expected = {"mean": [pytest.approx(np.nanmean(known))], "std": [pytest.approx(np.nanstd(known))]}
    assert json.loads((run / "best/scaler.json").read_text()) == expected


def test_predict_takes_a_wide_file_after_training_on_a_long_one(run):
    readings().reset_index().melt("time", var_name="where").to_csv("long.csv", index=False)
    cli(SMALL, "--data.path long.csv --data.sensor-column where --data.split 6 1 0 --out", run)
    cli("predict", run, "flow.csv --to next.csv")
    assert Path("next.csv").read_text() == cli("predict", run, "long.csv").stdout
    forecast = pd.read_csv("next.csv", index_col=0)
    assert forecast.shape == (12, 4) and forecast.iloc[0].nunique() == 4


def test_predict_matches_sensors_by_id_and_gives_timestamps(trained):
    readings()[-48:-12].assign(other=1.0).iloc[:, ::-1].to_csv("recent.csv", sep=";", decimal=",")
    table = pd.read_csv(
        io.StringIO(cli("predict", trained, "recent.csv --precision fp32").stdout), index_col=0, parse_dates=True
    )
    assert list(table.columns) == ["north", "'=1+1", "$x^$", "7"] and list(table.index) == list(readings().index[-12:])
    np.testing.assert_allclose(table, np.load(trained / "predictions/test_pred.npy")[-1], rtol=1e-5)

    for frame, cause in (
        (readings().add_prefix("x"), "none of the run's"),
        (readings()[-5:], "last 12"),
        (readings()[::2], "every 2h"),
    ):
        frame.to_csv("recent.csv")
        cli("predict", trained, "recent.csv", ok=False).refused("recent.csv", cause)


def test_predict_reads_as_training_did_unless_a_flag_says_otherwise(run):
    readings().to_csv("flow.csv", sep=";", decimal=",")
    cli(SMALL, "--data.decimal comma --data.split 6 1 0 --out", run)
    # Only the run's own setting tells that 1,234 is not above a thousand.
    unsure = readings()[-12:].map(lambda _: 1.234)
    unsure.to_csv("unsure.csv", sep=";", decimal=",")
    unsure.to_csv("points.csv")
    expected = cli("predict", run, "unsure.csv").stdout
    cli("predict", run, "points.csv --data.decimal auto --out next.csv")
    assert Path("next.csv").read_text() == expected
    assert cli("predict", run, "points.csv").stdout != expected
    cli("predict", run, "points.csv --data.decimal dot", ok=False).refused("--data.decimal")
    cli("predict", run, "points.csv --to points.csv", ok=False).refused("overwrite")


def test_scoring_other_data_leaves_the_settings_as_they_were(trained):
    (readings()[:100] + 1).to_csv("other.csv")
    task = task_for("")
    task.load_assets(trained / "best", training=False)
    task.score_on("other.csv")
    assert task.dataset("val") is None
    assert len(task.dataset("test")) == 100 - 23
    assert task.config.data.path == "flow.csv"


@pytest.mark.parametrize("name", FORECASTERS)
def test_every_model_runs_on_two_processes_and_resumes_exactly(run, reference, name):
    flags = f"{SMALL} --duration 4 --eval.every 0 --data.split 6 1 0 --model.name {name} --data.graph graph.npy"
    flags += " --model.dropout 0.1 --data.gain-jitter 0.05 --model.sampling-decay 2 --loss.weight-penalty 0.01"
    cli(flags, "--out", reference, processes=2)
    cli(flags, "--out", run, processes=2, before=stop_soon)
    cli(flags, "--out", run, processes=2)
    assert summary(run)["resumed_from"] == 1 and not events(run, "skip")
    assert_same_run(run, reference)
    assert len(cli("predict", run, "flow.csv").stdout.splitlines()) == 13


@pytest.mark.parametrize("name", [*FORECASTERS, "own_models:LinearForecaster"])
def test_lengths_and_channels_are_settings_and_every_model_takes_bf16(run, name):
    np.save("three.npy", np.stack([readings().to_numpy() * n for n in (1, 2, 3)], 2))
    outputs = "2" if ":" in name else "2 0"
    flags = f"--data.input-length 5 --data.horizon 3 --data.input-channels 2 1 0 --data.output-channels {outputs}"
    result = cli(
        SMALL, flags, f"--data.path three.npy --data.graph graph.npy --model.name {name} --precision bf16 --out", run
    )
    assert "assumed" in result.stdout and not events(run, "skip")
    assert np.load(run / "predictions/test_pred.npy").shape == (58, 3, 4, 2)[: 3 if ":" in name else 4]


def test_a_batch_with_nothing_observed_is_harmless(run):
    cli(SMALL, "--batch-size 1 --duration 1ep --data.sampling windows --data.split 6 2 0 --out", run)
    assert None in series(run, "train/loss").values() and not events(run, "skip")
    assert all(tensor.isfinite().all() for tensor in weights(run).values())


def task_for(flags):
    return TrafficTask(parse(TrafficConfig, f"{SMALL} {flags}".split()[1:]))


def batch_of(dataset, indices, epoch=0):
    return dataset.batch(Draw(indices, np.full_like(indices, epoch), indices.astype(np.uint64), Progress(0, 0, 1)))


@pytest.mark.parametrize("units", ["raw", "scaled"])
@pytest.mark.parametrize(
    ("name", "formula"),
    [("mae", np.abs), ("mse", np.square), ("huber", lambda e: np.where(abs(e) < 1, e**2 / 2, abs(e) - 0.5))],
)
def test_losses_follow_their_formulas(name, formula, units):
    task = task_for(
        f"--loss.name {name} --loss.units {units} --loss.weight-penalty 0.5 --model.name own_models:LinearForecaster"
    )
    model, batch = task.build_model(), batch_of(task.dataset("test"), np.arange(56))
    loss, (mean,), (std,) = (
        task.loss(model, batch, Progress(0, 0, 1)),
        task.network.scaler.mean,
        task.network.scaler.std,
    )
    truth = windows_of_the_test_split()[:, 12:]
    inputs = task.forward_pass.model_inputs(batch, training=True).inputs
    error = (model(inputs).detach().numpy() * std + mean - truth)[truth != 0] / (std if units == "scaled" else 1)
    expected = formula(error).mean() + 0.5 * torch.linalg.norm(model.layer.weight).item()
    assert (loss.total / loss.count).item() == pytest.approx(expected, rel=1e-5)


def test_an_epoch_of_pairs_has_each_window_of_each_sensor_once():
    pairs, whole = (
        task_for(f"--data.sampling {kind} --data.simulated-gaps 0").dataset("train") for kind in ("pairs", "windows")
    )
    mixed, plain = (batch_of(dataset, np.arange(166), epoch=3) for dataset in (pairs, whole))
    assert not torch.equal(mixed["truth"], plain["truth"])
    for sensor in range(4):
        found, expected = (
            sorted(
                torch.cat(
                    [
                        batch["readings"][:, :, sensor, 0].nan_to_num(),
                        batch["truth"][:, :, sensor, 0],
                        batch["time"].expand(-1, -1, 4)[:, :, sensor].double(),
                    ],
                    1,
                ).tolist()
            )
            for batch in (mixed, plain)
        )
        assert found == expected


@pytest.mark.parametrize(("interval", "days"), [("3h", set(range(7))), ("1h", {0, 5}), ("30m", {0})])
def test_weekdays_are_merged_when_training_sees_too_few_of_them(interval, days):
    np.save("flow.npy", readings().to_numpy())
    task = task_for(f"--data.path flow.npy --data.start 2024-05-13 --data.interval {interval}")
    batches = [batch_of(task.dataset(split), np.arange(55)) for split in ("train", "val", "test")]
    told = [task.forward_pass.model_inputs(batch, training=False).weekday for batch in batches]
    assert set(torch.cat(told).unique().tolist()) == days


def test_zero_can_be_a_real_count_but_nan_never_is(run):
    batch = batch_of(task_for("--data.no-zero-is-missing").dataset("test"), np.arange(56))
    assert batch["scored"][..., :3, 0].all() and not batch["scored"][..., 3, 0].all()


@pytest.mark.parametrize(
    ("steps", "settings", "sizes"),
    [
        (17856, {}, [10700, 3567, 3566]),
        (17856, {"split_by": "series"}, [10691, 3548, 3548]),
        (34272, {"split": (7, 1, 2)}, [23974, 3425, 6850]),
    ],
)
def test_the_published_splits(steps, settings, sizes):
    assert [len(starts) for starts in split_windows(steps, SeriesConfig(**settings)).values()] == sizes


def test_mistakes_are_refused_before_anything_is_written(run):
    cli(SMALL, "--data.horizon 288 --out", run, ok=False).refused("too short", "300 steps")
    cli(SMALL, "--model.name dcrnn --out", run, ok=False).refused("--data.graph")
    cli(SMALL, "--data.output-channels 1 --out", run, ok=False).refused("1 channel")
    cli(SMALL, "--model.name mixer --data.sampling pairs --out", run, ok=False).refused("mixer mixes them")
    cli(SMALL, "--model.name stgncde --data.input-length 1 --out", run, ok=False).refused("at least 2 for stgncde")
    assert not run.exists()


def test_with_no_data_it_beats_the_baselines_on_a_synthetic_network(run):
    assert "synthetic" in cli("traffic --duration 300 --eval.every 0 --out", run).stdout
    assert summary(run)["metrics"]["test/mae"] < min(scores["mae"] for scores in summary(run)["baselines"].values())


@pytest.mark.parametrize("processes", [1, 2])
def test_the_baselines_on_pems08_are_the_published_ones(run, processes):
    flags = (
        "--config",
        ROOT / "recipes/configs/traffic_pems08.toml",
        "--data.path",
        real_data("traffic/pems08/PEMS08.npz"),
    )
    cli("traffic", *flags, "--duration 1 --model.width 2 --eval.max-examples 4 --out", run, processes=processes)
    scores = {
        name: [round(found[metric], 4) for metric in ("mae", "rmse", "mape")]
        for name, found in summary(run)["baselines"].items()
    }
    assert scores["last_window"] == [34.6608, 50.4515, 21.6314] and scores["last_value"] == [25.2806, 38.6368, 15.6245]
