"""Forecasts with no flags for what is odd in the data. The readings are synthetic."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from harness import cli, summary

from accel_trainer import load

HOURS = pd.date_range("2024-01-01", periods=24 * 7 * 10, freq="h", name="time")
FLAGS = "--model.width 16 --duration 150 --eval.every 0 --model.quantiles 0.1 0.9 --data.horizon 6 --precision fp32"


def readings(levels):
    shape = 1.2 - np.cos(HOURS.hour.to_numpy() / 24 * 2 * np.pi)
    chance = np.random.default_rng(0)
    return pd.DataFrame({name: chance.poisson(level * shape) for name, level in levels.items()}, HOURS, dtype=float)


def test_a_gate_that_is_shut_at_night_is_forecast_to_be_shut(run):
    frame = readings({"gate": 80, "road": 200})
    frame.loc[HOURS.hour < 6, "gate"] = 0
    frame.to_csv("a.csv")
    cli("traffic --data.path a.csv", FLAGS, "--out", run)
    trained = load(run)
    forecast = trained.predict(frame[-24:])  # It ends at 23:00.
    assert forecast["gate"].max() < 4 and forecast["road"].min() > 20
    trained.export("onnx")
    assert "NaN for a gap" in Path("onnx/model.json").read_text()
    assert onnxruntime.InferenceSession("onnx/model.onnx").get_outputs()[0].name == "forecast"


@pytest.mark.parametrize("begins", [0.59, 0.7])
def test_a_new_busy_sensor_is_forecast_at_its_own_level_with_intervals_that_hold(run, begins):
    frame = readings({"a": 40, "b": 60, "c": 50, "new": 900})
    frame.iloc[: int(begins * len(frame)), -1] = np.nan
    frame.to_csv("a.csv")
    cli("traffic --data.path a.csv", FLAGS, "--out", run)
    new = pd.read_csv(run / "predictions/errors_by_sensor.csv", index_col=0).loc["new"]
    assert new["mae"] < 0.1 * frame["new"].mean() and 0.7 < new["coverage"] < 0.9


def test_a_stage_reads_its_file_as_the_earlier_one_did(run):
    frame = readings({"flow": 200, "other": 9000})
    frame.iloc[::17, 0] = 777
    frame.to_csv("a.csv")
    frame.to_csv("b.csv")
    reading = "--data.value-column flow --data.missing-values 777 --data.timezone UTC"
    cli("traffic --data.path a.csv", FLAGS, reading, "--duration 20 --out", run)
    unmoving = "--duration 1 --optim.lr 1e-9 --optim.adam-lr 1e-9 --precision fp32"
    cli("traffic --data.path b.csv --out stage --init-from", run, unmoving)
    assert json.loads(Path("stage/last/network.json").read_text())["sensors"] == ["flow"]
    assert summary(Path("stage"))["metrics"]["test/mae"] == pytest.approx(summary(run)["metrics"]["test/mae"], rel=0.02)
