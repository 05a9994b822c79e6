"""Forecasts that need no training."""

import numpy as np
import torch
from torch import Tensor

from accel_trainer.tasks.traffic.config import MetricsConfig, SeriesConfig
from accel_trainer.tasks.traffic.metrics import error_sums, from_sums
from accel_trainer.tasks.traffic.series import DAY_MS, Floats, Integers, Series, slots_per_day, weekday

#: {baseline: {metric: value}}
BaselineScores = dict[str, dict[str, float]]

WINDOWS_AT_ONCE = 64


class Baselines:
    """The last value and the last window repeat a missing reading as zero, as published figures do."""

    def __init__(self, series: Series, config: SeriesConfig, training_steps: int) -> None:
        self.config = config
        self.values = series.values.take(list(config.output_channels), 2)
        self.average = _historical_average(self.values, _groupings(series, training_steps), training_steps)

    def score(self, starts: range, config: MetricsConfig) -> BaselineScores:
        """On the windows that begin at `starts`."""
        ahead = np.arange(self.config.horizon)
        totals: dict[str, Tensor] = {}
        for first in range(starts.start, starts.stop, WINDOWS_AT_ONCE):
            batch_starts = np.arange(first, min(first + WINDOWS_AT_ONCE, starts.stop))
            origins = batch_starts[:, None] + self.config.input_length
            truth = torch.from_numpy(self.values[origins + ahead])
            scored = ~truth.isnan()
            truth = truth.nan_to_num()
            for name, forecast in self._forecasts(origins).items():
                sums = error_sums(torch.from_numpy(forecast).nan_to_num(), truth, scored, config)
                totals[name] = sums + totals.get(name, 0)
        return {name: from_sums(by_horizon.sum(1).numpy()) for name, by_horizon in totals.items()}

    def _forecasts(self, origins: Integers) -> dict[str, Floats]:
        """From the first step to forecast, (batch, 1), to what broadcasts to (batch, horizon, sensors, channels)."""
        ahead = np.arange(self.config.horizon)
        repeated = min(self.config.input_length, self.config.horizon)
        return {
            "last_value": self.values[origins - 1],
            "last_window": self.values[origins - repeated + ahead % repeated],
            "historical_average": self.average[origins + ahead],
        }


def _groupings(series: Series, training_steps: int) -> list[Integers]:
    """Ever finer ways to group the steps: all as one, by time of day and, given two weeks, by weekday too."""
    slots = slots_per_day(series.interval)
    slot = series.clock % DAY_MS * slots // DAY_MS
    groupings = [np.zeros_like(slot), slot]
    if series.repeats_every_weekday(training_steps):
        groupings.append(weekday(series.clock) * slots + slot)
    return groupings


def _historical_average(values: Floats, groupings: list[Integers], training_steps: int) -> Floats:
    """Shaped like `values`: each sensor's training mean in the finest of the step's groups where it has readings.

    A sensor with no readings at all gets the mean of all sensors.
    """
    known = values[:training_steps]
    average = np.broadcast_to(np.nanmean(known, axis=(0, 1)), values.shape).astype(np.float32)
    for group_of_step in groupings:
        known_groups = group_of_step[:training_steps]
        for group in np.unique(known_groups):
            members = known[known_groups == group]
            counts = (~np.isnan(members)).sum(0)
            mean = np.nansum(members, 0, dtype=np.float64) / np.maximum(counts, 1)
            steps = group_of_step == group
            average[steps] = np.where(counts > 0, mean, average[steps])
    return average
