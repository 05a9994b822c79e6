"""Forecasts that need no training."""

import math

import numpy as np
import torch
from torch import Tensor

from accel_trainer.tasks.traffic.config import MetricsConfig, SeriesConfig
from accel_trainer.tasks.traffic.data.windows import same_time_before
from accel_trainer.tasks.traffic.scoring.metrics import error_sums, from_sums, summed
from accel_trainer.tasks.traffic.series import (
    DAY_MS,
    DAYS_PER_WEEK,
    Floats,
    Integers,
    Series,
    slot_of_week,
    slots_per_day,
)

#: {baseline: {metric: value}}
BaselineScores = dict[str, dict[str, float]]

READINGS_AT_ONCE = 2**18
RECENT_WEEKS = 4


class Baselines:
    """The last value and the last window repeat a missing reading as zero, as published figures do."""

    def __init__(
        self, series: Series, config: SeriesConfig, training_steps: int | None, usual: Floats | None = None
    ) -> None:
        """A series that the weights were not trained on has no `training_steps`. Its average is any `usual` week."""
        self.series = series
        self.config = config
        self._channels = list(config.output_channels)
        self._slots = slot_of_week(series.clock, slots_per_day(series.interval))
        self._has_an_average = usual is not None or training_steps is not None
        known_steps = training_steps or config.input_length
        self._average = self._historical_average(known_steps) if usual is None else usual[..., self._channels]
        first_week = math.ceil(config.horizon * series.interval / (DAYS_PER_WEEK * DAY_MS))
        weeks = range(1, first_week + RECENT_WEEKS)
        self._weeks_before = np.stack([same_time_before(series, DAYS_PER_WEEK * week) for week in weeks])
        has_a_week = (training_steps or len(series.values)) * series.interval >= DAYS_PER_WEEK * DAY_MS
        self._season = max(1, round((DAYS_PER_WEEK if has_a_week else 1) * DAY_MS / series.interval))

    def score(self, starts: range, config: MetricsConfig) -> BaselineScores:
        """Score the baselines on the windows that begin at `starts`."""
        ahead = np.arange(self.config.horizon)
        at_once = math.ceil(READINGS_AT_ONCE / (len(ahead) * len(self.series.sensors)))
        totals: dict[str, Tensor] = {}
        levels: dict[str, Tensor] = {}
        for first in range(0, len(starts), at_once):
            origins = np.array(starts[first : first + at_once])[:, None] + self.config.input_length
            truth = torch.from_numpy(self._readings(origins + ahead))
            scored = ~truth.isnan()
            truth = truth.nan_to_num()
            levels["truth"] = summed(truth, scored) + levels.get("truth", 0)
            for name, values in self.forecasts(origins).items():
                forecast = torch.from_numpy(values).nan_to_num()
                totals[name] = error_sums(forecast, truth, scored, config) + totals.get(name, 0)
                levels[name] = summed(forecast, scored) + levels.get(name, 0)
        return {
            name: from_sums(by_horizon.sum(1).numpy()) | {"bias": float(levels[name] / levels["truth"] - 1)}
            for name, by_horizon in totals.items()
            if name != "historical_average" or self._has_an_average
        }

    def _readings(self, steps: Integers) -> Floats:
        return self.series.values[steps][..., self._channels]

    def forecasts(self, origins: Integers) -> dict[str, Floats]:
        """Each baseline's forecast from `origins`, (batch, 1). It broadcasts to (batch, horizon, sensors, channels)."""
        ahead = np.arange(self.config.horizon)
        repeated = min(self.config.input_length, self.config.horizon)
        average = self._average[self._slots[origins + ahead]]
        a_season_before = origins - self._season + ahead % self._season
        seasonal = self._readings(a_season_before.clip(min=0))
        is_unknown = np.isnan(seasonal) | (a_season_before < 0)[..., None, None]
        return {
            "last_value": self._readings(origins - 1),
            "last_window": self._readings(origins - repeated + ahead % repeated),
            "historical_average": average,
            "seasonal_naive": np.where(is_unknown, average, seasonal),
            "recent_weeks": self._recent_weeks(origins, average),
        }

    def _recent_weeks(self, origins: Integers, otherwise: Floats) -> Floats:
        """The mean of the same time in the last four weeks before the origin."""
        before = self._weeks_before[:, origins + np.arange(self.config.horizon)]
        is_past = before < origins
        is_used = is_past & (is_past.cumsum(0) <= RECENT_WEEKS) & (before >= 0)
        readings = np.where(is_used[..., None, None], self._readings(before), np.float32(np.nan))
        count = (~np.isnan(readings)).sum(0, dtype=np.float32)
        return np.where(count > 0, np.nansum(readings, 0) / count.clip(1), otherwise)

    def _historical_average(self, training_steps: int) -> Floats:
        """(slots of the week, sensors, channels): each sensor's training mean in its finest group with readings.

        The groups are all steps, the time of day and, given two weeks, the weekday too. A sensor with no readings at
        all gets the mean of all sensors.
        """
        slots = slots_per_day(self.series.interval)
        shape = (DAYS_PER_WEEK, slots, len(self.series.sensors), len(self._channels))
        totals = np.zeros(shape)
        counts = np.zeros(shape)
        for slot, readings in zip(self._slots[:training_steps], self.series.values, strict=False):
            known = readings[:, self._channels]
            totals[divmod(slot, slots)] += np.where(np.isnan(known), 0, known)
            counts[divmod(slot, slots)] += ~np.isnan(known)

        pooled_axes: list[tuple[int, ...]] = [(0, 1, 2), (0, 1), (0,)]
        if self.series.repeats_every_weekday(training_steps):
            pooled_axes.append(())
        average = np.zeros(shape, np.float32)
        for axes in pooled_axes:
            count = counts.sum(axes, keepdims=True)
            np.copyto(average, totals.sum(axes, keepdims=True) / np.maximum(count, 1), "same_kind", where=count > 0)
        return average.reshape(-1, *shape[2:])
