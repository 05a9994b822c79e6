"""Tables of results, of one run or of a backtest's."""

import logging
import math
import statistics
from collections.abc import Iterable
from typing import Any

from accel_trainer import figure_text, text_table
from accel_trainer.tasks.traffic.scoring.baselines import BaselineScores
from accel_trainer.tasks.traffic.scoring.days import DayScores
from accel_trainer.tasks.traffic.scoring.metrics import METRICS, PERCENTAGES
from accel_trainer.tasks.traffic.scoring.predictions import SensorScores

log = logging.getLogger(__name__)

WORST_SENSORS = 5


def title_of(metric: str) -> str:
    return metric.upper() + ("%" if metric in PERCENTAGES else "")


def error_table(metrics: dict[str, Any], baselines: dict[str, BaselineScores], horizon: int) -> str:
    """The errors of the test split, if there is one.

    Rows for some horizons, for all together, and for each baseline.
    """
    split = "test" if "test" in baselines else "val"
    rows = _by_horizon(metrics, [f"{split}/{name}" for name in METRICS], horizon)
    biases = [""] * (len(rows) - 1) + [_percent(metrics.get(f"{split}/bias"))]
    for baseline, scores in baselines[split].items():
        rows.append(_row(baseline, [scores[name] for name in METRICS]))
        biases.append(_percent(scores["bias"]))
    header = ["", *(f"{split} {title_of(name)}" for name in METRICS), "bias"]
    return text_table(header, [[*row, bias] for row, bias in zip(rows, biases, strict=True)])


def verdict(metrics: dict[str, Any], baselines: dict[str, BaselineScores]) -> str:
    """One sentence on whether the model is worth having."""
    split = "test" if "test" in baselines else "val"
    own = metrics[f"{split}/mae"]
    name, best = min(((name, scores["mae"]) for name, scores in baselines[split].items()), key=lambda pair: pair[1])
    start = f"The model's {split} MAE of {own:.4g} is"
    if (weight := metrics.get("val/pretrained_weight")) is not None:
        start = f"With a weight of {weight:.0%} for the pretrained forecaster, the {split} MAE of {own:.4g} is"
    end = f"that of the best baseline, {name} ({best:.4g})"
    if not own < best:
        return f"{start} no better than {end}, so use that."
    return f"{start} {1 - own / best:.1%} below {end}."


def day_table(days: DayScores) -> str:
    rows = [
        [name, *(_percent(own[key]) for key in ("daily_total", "peak_hour") if key in own)]
        for name, own in days.items()
    ]
    return text_table(
        ["", "daily total", "peak hour"][: len(rows[0])], [[cell.lstrip("+") for cell in row] for row in rows]
    )


def _percent(share: float | None) -> str:
    return "-" if share is None or not math.isfinite(share) else f"{share:+.1%}"


def interval_table(metrics: dict[str, Any], horizon: int) -> str:
    keys: list[str] = [key for key in ("test/pinball", "test/coverage", "test/interval_width") if key in metrics]
    titles = [key.replace("/", " ").replace("_", " ") for key in keys]
    calibrated = text_table(["", *titles], _by_horizon(metrics, keys, horizon))
    return f"{calibrated}\nGo by this table: the val/ figures of the quantiles are from before calibration."


def worst_sensors(scores: SensorScores) -> SensorScores:
    return {sensor: scores[sensor] for sensor in sorted(scores, key=lambda each: -scores[each]["mae"])[:WORST_SENSORS]}


def sensor_table(scores: SensorScores) -> str:
    rows = [_row(sensor, [own[name] for name in METRICS]) for sensor, own in scores.items()]
    return text_table(["sensor", *map(title_of, METRICS)], rows)


def warn_if_small_truths_rule_mape(metrics: dict[str, float]) -> None:
    for split in ("val", "test"):
        mape = metrics.get(f"{split}/mape") or 0
        wape = metrics.get(f"{split}/wape") or 0
        if mape > max(100, 5 * wape):
            log.warning(
                f"{split}/mape is {mape:,.0f}% because some truths are near zero. Go by {split}/wape, which is "
                f"{wape:.1f}%, or leave them out with --metrics.mape-threshold."
            )


def _by_horizon(metrics: dict[str, Any], keys: list[str], horizon: int) -> list[list[str]]:
    """Rows for a few horizons and for all. Of 12 steps these are 1, 3, 6 and 12, as in papers; the report has each."""
    shown = sorted({1, math.ceil(horizon / 4), math.ceil(horizon / 2), horizon})
    rows = [_row(f"horizon {ahead}", [metrics.get(f"{key}/{ahead}") for key in keys]) for ahead in shown]
    return [*rows, _row("pooled", [metrics.get(key) for key in keys])]


def _row(label: str, values: Iterable[float | None]) -> list[str]:
    return [label, *map(figure_text, values)]


# Backtests


def backtest_results(summaries: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The figures from each fold's summary, by its folder.

    A fold that diverged has no scores, and then there is no mean.
    """
    folds = []
    for folder, summary in summaries.items():
        pooled = {name: value for name, value in summary["metrics"].items() if name.count("/") == 1}
        folds.append(
            {
                "folder": folder,
                "status": summary["status"],
                "test_span": summary.get("test_span"),
                "metrics": {name: value for name, value in pooled.items() if name.startswith("test/")},
                "baselines": summary.get("baselines", {}),
            }
        )
    by_name = {name: [fold["metrics"].get(name) for fold in folds] for name in folds[0]["metrics"]}
    means = {name: statistics.fmean(values) for name, values in by_name.items() if None not in values}
    return {"backtest": "traffic", "folds": folds, "mean": means}


def backtest_table(found: dict[str, Any]) -> str:
    folds = found["folds"]
    titles = {f"test/{name}": title_of(name) for name in METRICS}
    if any("test/coverage" in fold["metrics"] for fold in folds):
        titles["test/coverage"] = "coverage"

    def cells(metrics: dict[str, float | None]) -> list[str]:
        return ["-" if metrics.get(key) is None else f"{metrics[key]:.4g}" for key in titles]

    rows = []
    for number, fold in enumerate(folds, 1):
        errors = {name: scores["mae"] for name, scores in fold["baselines"].items() if scores["mae"] is not None}
        best = min(errors, key=lambda name: errors[name], default=None)
        start = fold["test_span"][0] if fold["test_span"] else fold["status"]
        rows.append([number, start, *cells(fold["metrics"]), "-" if best is None else f"{errors[best]:.4g} ({best})"])
    rows.append(["mean", "", *cells(found["mean"]), ""])
    return text_table(["fold", "tested from", *titles.values(), "best baseline's MAE"], rows)
