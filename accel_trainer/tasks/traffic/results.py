"""Tables of results."""

import math
from collections.abc import Iterable
from typing import Any

from accel_trainer import figure_text, text_table
from accel_trainer.tasks.traffic.baselines import BaselineScores
from accel_trainer.tasks.traffic.metrics import METRICS, PERCENTAGES
from accel_trainer.tasks.traffic.predictions import SensorScores

WORST_SENSORS = 5


def title_of(metric: str) -> str:
    return metric.upper() + ("%" if metric in PERCENTAGES else "")


def table(metrics: dict[str, Any], baselines: dict[str, BaselineScores], horizon: int) -> str:
    """Of the test split, if there is one. Rows for some horizons, for all together, and for each baseline."""
    split = "test" if "test" in baselines else "val"
    rows = _by_horizon(metrics, [f"{split}/{name}" for name in METRICS], horizon)
    for baseline, scores in baselines[split].items():
        rows.append(_row(baseline, [scores[name] for name in METRICS]))
    return text_table(["", *(f"{split} {title_of(name)}" for name in METRICS)], rows)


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


def _by_horizon(metrics: dict[str, Any], keys: list[str], horizon: int) -> list[list[str]]:
    """For 12 steps these are 1, 3, 6 and 12, as in papers. The report has them all."""
    shown = sorted({1, math.ceil(horizon / 4), math.ceil(horizon / 2), horizon})
    rows = [_row(f"horizon {ahead}", [metrics.get(f"{key}/{ahead}") for key in keys]) for ahead in shown]
    return [*rows, _row("pooled", [metrics.get(key) for key in keys])]


def _row(label: str, values: Iterable[float | None]) -> list[str]:
    return [label, *map(figure_text, values)]
