"""A synthetic road network, for trying the recipe without data."""

import numpy as np
from numpy.typing import NDArray

from accel_trainer.tasks.traffic.config import FileConfig
from accel_trainer.tasks.traffic.series import Floats, Series, time_of_day, weekday, without_timestamps

SENSORS, DAYS = 24, 28


def road_network() -> tuple[Series, Floats]:
    """Flows on a ring road with rush hours and disturbances that drift downstream, and the ring's graph."""
    random, steps = np.random.RandomState(0), DAYS * 288  # RandomState's stream is the same in every NumPy.
    ids = [f"S{index:02d}" for index in range(SENSORS)]
    series = without_timestamps(np.empty((steps, SENSORS, 1), np.float32), ids, FileConfig(start="2024-01-01"))
    hour, working = 24.0 * time_of_day(series.clock)[:, None], weekday(series.clock)[:, None] < 5

    def bump(centre: float, width: float) -> NDArray[np.float64]:
        shape = np.exp(-(((hour - centre - random.uniform(-0.7, 0.7, SENSORS)) / width) ** 2))
        return random.uniform(0.3, 1, SENSORS) * shape

    usual = random.uniform(100, 300, SENSORS) * (0.15 + bump(14, 5.5) + working * (bump(8, 1.2) + bump(17.5, 1.6)))
    disturbance = 0.025 * random.randn(steps, SENSORS)
    for step in range(1, steps):
        disturbance[step] += 0.8 * disturbance[step - 1] + 0.19 * np.roll(disturbance[step - 1], 1)
    flow = np.maximum(1, usual * np.exp(disturbance) + np.sqrt(usual) * 0.5 * random.randn(steps, SENSORS)).round()
    series.values[..., 0] = np.where(random.rand(steps, SENSORS) < 0.005, np.nan, flow)
    ring = np.eye(SENSORS, dtype=np.float32)
    return series, ring + np.float32(0.6) * np.roll(ring, 1, axis=1)
