"""A synthetic road network, for trying the recipe without data."""

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

from accel_trainer.tasks.traffic.config import FileConfig
from accel_trainer.tasks.traffic.readers.reading import without_timestamps
from accel_trainer.tasks.traffic.series import SATURDAY, Floats, Integers, Series, time_of_day, weekday

SENSORS = 24
STEPS = 28 * 288  # Four weeks of five-minute readings.
MISSING_SHARE = 0.005


def ring_road_series() -> Series:
    """Flows on a ring road, with rush hours and with disturbances that drift downstream."""
    random = RandomState(0)  # RandomState's stream is the same in every NumPy.
    ids = [f"S{index:02d}" for index in range(SENSORS)]
    series = without_timestamps(np.empty((STEPS, SENSORS, 1), np.float32), ids, FileConfig(start="2024-01-01"))

    usual = _usual_flow(series.clock, random)
    disturbance = _disturbance(random)
    noise = np.sqrt(usual) * 0.5 * random.randn(STEPS, SENSORS)
    flow = np.maximum(1, usual * np.exp(disturbance) + noise).round()
    missing = random.rand(STEPS, SENSORS) < MISSING_SHARE
    series.values[..., 0] = np.where(missing, np.nan, flow)
    return series


def ring_road_graph() -> Floats:
    """Each sensor has an edge to itself, and a weaker one to the next."""
    itself = np.eye(SENSORS, dtype=np.float32)
    return itself + np.float32(0.6) * np.roll(itself, 1, axis=1)


def _usual_flow(clock: Integers, random: RandomState) -> NDArray[np.float64]:
    """The flow without noise, as (steps, sensors). Each sensor has peaks of its own height and time."""
    hour = 24.0 * time_of_day(clock)[:, None]
    workday = weekday(clock)[:, None] < SATURDAY

    def peak(centre: float, width: float) -> NDArray[np.float64]:
        shift = random.uniform(-0.7, 0.7, SENSORS)
        height = random.uniform(0.3, 1, SENSORS)
        return height * np.exp(-(((hour - centre - shift) / width) ** 2))

    capacity = random.uniform(100, 300, SENSORS)
    daytime = peak(centre=14, width=5.5)
    rush_hours = peak(centre=8, width=1.2) + peak(centre=17.5, width=1.6)
    return capacity * (0.15 + daytime + np.where(workday, rush_hours, 0.0))


def _disturbance(random: RandomState) -> NDArray[np.float64]:
    """Logarithms of a factor, as (steps, sensors). At each step most stays, and some moves to the next sensor."""
    disturbance = 0.025 * random.randn(STEPS, SENSORS)
    for step in range(1, STEPS):
        before = disturbance[step - 1]
        disturbance[step] += 0.8 * before + 0.19 * np.roll(before, 1)
    return disturbance
