"""Tables of results."""

import math
from collections.abc import Iterable
from typing import Any

from accel_trainer import text_table
from accel_trainer.tasks.traffic.baselines import BaselineScores
from accel_trainer.tasks.traffic.metrics import METRICS, PERCENTAGES
from accel_trainer.tasks.traffic.predictions import SensorScores

WORST_SENSORS = 5


def title_of(metric: str) -> str:
    return metric.upper() + ("%" if metric in PERCENTAGES else "")


def table(metrics: dict[str, Any], baselines: dict[str, BaselineScores], horizon: int) -> str:
    """A column for each split of `baselines` and each metric; a row for each horizon, for all, and each baseline."""
    columns = [(split, name) for split in baselines for name in METRICS]
    rows = _by_horizon(metrics, [f"{split}/{name}" for split, name in columns], horizon)
    first_split = next(iter(baselines))
    for baseline in baselines[first_split]:
        rows.append(_row(baseline, [baselines[split][baseline][name] for split, name in columns]))
    return text_table(["", *(f"{split} {title_of(name)}" for split, name in columns)], rows)


def interval_table(metrics: dict[str, Any], horizon: int) -> str:
    keys: list[str] = [key for key in ("test/pinball", "test/coverage", "test/interval_width") if key in metrics]
    titles = [key.replace("/", " ").replace("_", " ") for key in keys]
    return text_table(["", *titles], _by_horizon(metrics, keys, horizon))


def worst_sensors(scores: SensorScores) -> SensorScores:
    return {sensor: scores[sensor] for sensor in sorted(scores, key=lambda each: -scores[each]["mae"])[:WORST_SENSORS]}


def sensor_table(scores: SensorScores) -> str:
    rows = [_row(sensor, [own[name] for name in METRICS]) for sensor, own in scores.items()]
    return text_table(["sensor", *map(title_of, METRICS)], rows)


def _by_horizon(metrics: dict[str, Any], keys: list[str], horizon: int) -> list[list[str]]:
    rows = [
        _row(f"horizon {ahead}", [metrics.get(f"{key}/{ahead}") for key in keys]) for ahead in range(1, horizon + 1)
    ]
    return [*rows, _row("pooled", [metrics.get(key) for key in keys])]


def _row(label: str, values: Iterable[float | None]) -> list[str]:
    numbers = [math.nan if value is None else value for value in values]
    return [label, *(f"{number:.4f}" for number in numbers)]
