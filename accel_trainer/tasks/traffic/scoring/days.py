"""How well whole days are forecast: their totals, and their busiest hours.

A day is forecast from its midnight. With a shorter horizon, a further forecast takes over where each one ends.
"""

import math

import numpy as np
from torch import nn

from accel_trainer.tasks.traffic.data.windows import Windows
from accel_trainer.tasks.traffic.models.forward import ForwardPass
from accel_trainer.tasks.traffic.scoring.baselines import Baselines
from accel_trainer.tasks.traffic.scoring.predictions import forecast_on_the_cpu
from accel_trainer.tasks.traffic.series import DAY_MS, HOUR_MS, Floats, Integers

#: For the median, the mean and a baseline: the errors of `daily_total` and `peak_hour`, as shares of the truth.
DayScores = dict[str, dict[str, float]]

#: A sensor's day counts if this share of it has readings. Only those steps are added up.
LEAST_OBSERVED = 0.9
HOURS = 24


def score_days(
    test: Windows, forward_pass: ForwardPass, model: nn.Module, baselines: Baselines, batch_size: int
) -> DayScores:
    """Empty if there is no whole day, or if that would take many more forecasts than the split itself."""
    series, config = test.series, test.config
    steps = DAY_MS // series.interval
    origins = _origins_of_days(test, steps) if series.dated and DAY_MS % series.interval == 0 and steps > 1 else None
    if origins is None or not origins.size or origins.size > 2 * len(test):
        return {}

    every = Windows(series, range(len(series.values)), config, test.features)
    sums: dict[str, np.ndarray] = {}
    for of_a_day in origins:
        truth = series.values[of_a_day[0] : of_a_day[0] + steps][..., list(config.output_channels)]
        batches = np.array_split(of_a_day - config.input_length, math.ceil(len(of_a_day) / batch_size))
        found = [forecast_on_the_cpu(forward_pass, model, every.at(starts)) for starts in batches]
        forecasts = {"median": np.concatenate([each.point.numpy() for each in found])}
        if means := [each.mean.numpy() for each in found if each.mean is not None]:
            forecasts["mean"] = np.concatenate(means)
        forecasts["recent_weeks"] = baselines.forecasts(of_a_day[:, None])["recent_weeks"]
        for name, by_window in forecasts.items():
            forecast = by_window.reshape(-1, *truth.shape[1:])[:steps]
            sums[name] = sums.get(name, 0) + _errors_and_truths(
                forecast, truth, has_hours=HOUR_MS % series.interval == 0
            )

    shares = {
        name: {
            key: float(error / size)
            for key, (error, size) in zip(("daily_total", "peak_hour"), own, strict=False)
            if size
        }
        for name, own in sums.items()
    }
    return shares if shares["median"] else {}


def _origins_of_days(test: Windows, steps: int) -> Integers:
    """(days, forecasts in a day): the first step of each. A day on which the clocks change is left out."""
    clock = test.series.clock
    first, last = (start + test.config.input_length for start in (test.starts[0], test.starts[-1]))
    later = np.arange(0, steps, test.config.horizon)
    candidates = np.arange(first, last - later[-1] + 1)
    is_midnight = clock[candidates] % DAY_MS < test.series.interval
    is_whole = clock[candidates + steps - 1] - clock[candidates] == DAY_MS - test.series.interval
    return candidates[is_midnight & is_whole, None] + later


def _errors_and_truths(forecast: Floats, truth: Floats, has_hours: bool) -> np.ndarray:
    """For the total and any peak hour of one day, (steps, sensors, channels): the summed error and truth."""
    is_observed = ~np.isnan(truth)
    counts = is_observed & (is_observed.mean(0) >= LEAST_OBSERVED)
    both = np.where(counts, [forecast, truth], 0).astype(np.float64)
    pairs = [both.sum(1)]
    if has_hours:
        by_hour = both.reshape(2, HOURS, -1, *truth.shape[1:]).sum(2)
        pairs.append(np.take_along_axis(by_hour, by_hour[1:].argmax(1, keepdims=True), 1)[:, 0])
    return np.array([[np.abs(expected - found).sum(), np.abs(found).sum()] for expected, found in pairs])
