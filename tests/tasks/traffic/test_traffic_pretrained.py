"""Chronos-2, alone and in an average: a tiny one with random weights, on synthetic counts."""

import io
import json
from pathlib import Path

import chronos
import numpy as np
import pandas as pd
import pytest
import tiny_models
from harness import assert_same_run, cli, series, stop_soon, summary, weights
from test_traffic_forecasts import HORIZON, IDS, counts

from accel_trainer import load

HISTORY = 48
DATA = f"--data.path counts.csv --data.horizon {HORIZON} --device cpu --precision fp32"
ALONE = f"traffic {DATA} --model.name ./chronos --model.history {HISTORY} --data.stride 5"


@pytest.fixture(autouse=True)
def _files(_isolated):
    tiny_models.save_chronos()
    counts(20)[IDS].to_csv("counts.csv")


def by_its_own_pipeline(origin, steps=HISTORY):
    """(horizon, sensors, 3), at 0.1, 0.5 and 0.9."""
    history = counts(20)[IDS][: origin - pd.Timedelta("1h")][-steps:].to_numpy(np.float32)
    pipeline = chronos.Chronos2Pipeline.from_pretrained("chronos")
    quantiles, _ = pipeline.predict_quantiles(list(history.T.copy()), HORIZON)
    return np.sort(np.concatenate(quantiles))[..., ::4].transpose(1, 0, 2).clip(0)


def last_window(run):
    rows = pd.read_parquet(Path(run, "predictions/test.parquet"))
    origin = rows["origin"].max()
    return origin, rows[rows["origin"] == origin]["forecast"].to_numpy().reshape(HORIZON, -1)


def test_with_no_training_a_run_scores_what_the_packages_pipeline_forecasts(run):
    assert "the best baseline" in cli(ALONE, "--model.quantiles 0.1 0.9 --out", run).output
    origin, forecast = last_window(run)
    np.testing.assert_allclose(forecast, by_its_own_pipeline(origin)[..., 1], rtol=1e-4, atol=0.01)
    assert load(run).predict("counts.csv").shape == (HORIZON, 3 * len(IDS))
    result = summary(run)
    cli(ALONE, "--model.quantiles 0.1 0.9 --out", run)
    assert summary(run)["metrics"] == result["metrics"]
    cli("export", run, "--to exported", ok=False).refused("not exported")


def test_it_predicts_and_is_scored_without_a_run():
    flags = f"counts.csv --data.horizon {HORIZON} --model.quantiles 0.1 0.9"
    table = pd.read_csv(io.StringIO(cli("predict ./chronos", flags).stdout), index_col=0, parse_dates=True)
    expected = by_its_own_pipeline(table.index[0], steps=64)
    for place, suffix in enumerate(["_q0.1", "", "_q0.9"]):
        np.testing.assert_allclose(table[[each + suffix for each in IDS]], expected[..., place], rtol=1e-3, atol=0.01)

    scored = cli("evaluate ./chronos --data.path counts.csv --data.stride 5")
    assert json.loads(scored.stdout)["test/mae"] > 0 and "recent_weeks" in scored.stderr


def test_fine_tuning_learns_and_resumes_exactly(run, reference):
    (counts(20)[IDS] ** 4 / 1e8).to_csv("counts.csv")  # Skewed, so that even a tiny model has something to learn.
    flags = f"{ALONE} --duration 120 --batch-size 8 --optim.lr 0.005 --data.holidays US"
    cli(flags, "--out", reference)
    errors = series(reference, "val/mae")
    assert errors[120] < 0.95 * errors[0]
    cli(flags, "--out", run, before=stop_soon)
    cli(flags, "--out", run)
    assert_same_run(run, reference)


def test_it_is_backtested_with_no_training():
    cli("backtest", ALONE.removeprefix("traffic"), "--folds 2 --out folds")
    first, second = (summary(Path("folds", fold)) for fold in ("fold-1", "fold-2"))
    assert first["test_span"][0] < second["test_span"][0] and first["step"] == 0


def test_an_average_has_the_weight_that_is_best_on_validation_data(run, reference):
    ours = f"traffic {DATA} --model.width 8 --model.layers 1 --eval.every 0 --duration 2 --optim.lr 0"
    cli(ours, "--out first")
    later = f"traffic {DATA} --init-from first --duration 0 --data.stride 5"
    cli(later, "--out", reference)
    cli(later, f"--model.average-with ./chronos --model.history {HISTORY} --out", run)
    weight = weights(run, "best")["partner_weight"].item()
    assert summary(run)["metrics"]["val/mae"] < summary(reference)["metrics"]["val/mae"]

    origin, own = last_window(reference)
    expected = (1 - weight) * own + weight * by_its_own_pipeline(origin)[..., 1]
    np.testing.assert_allclose(last_window(run)[1], expected, rtol=1e-4, atol=0.01)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--data.horizon 33", "at most 32 steps"),
        ("--model.quantiles 0.01 0.99", "0.1 to 0.9"),
        ("--data.days-before 7", "--model.average-with"),
        ("--model.name stid", "--model.history"),
    ],
)
def test_what_it_cannot_do_is_refused(run, flags, words):
    cli(ALONE, flags, "--out", run, ok=False).refused(words)
