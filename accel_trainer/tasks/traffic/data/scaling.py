"""What is usual in the training span: the readings' scale, each sensor's week, and the level of new sensors."""

import logging
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from accel_trainer.tasks.traffic.series import (
    DAY_MS,
    DAYS_PER_WEEK,
    MINUTE_MS,
    SATURDAY,
    Booleans,
    Floats,
    Series,
    in_pieces,
    listed,
    slot_of_day,
    slots_per_day,
    steps_with_readings,
    weekday,
)

log = logging.getLogger(__name__)

#: Training days are dealt into so many folds, and a training step gets the profile of the other folds. With its own
#: reading in it, a profile would look far more telling than it is.
PROFILE_FOLDS = 4
#: Times of day within this of each other are pooled.
POOLED_MS = 10 * MINUTE_MS
#: A weekday is drawn to its kind of day, and that to all days, as if those had so many readings there.
PULL_OF_KIND = 2.0
PULL_OF_ALL = 0.3

#: A newcomer has fewer readings in training than fill so many days, and less than this share of the median sensor's.
NEWCOMER_DAYS = 3
NEWCOMER_SHARE = 0.25
LEAST_GAIN = 0.01
#: The weight of the guess that it is an average sensor, as a share of one usual reading.
GAIN_PRIOR = 0.1


# The scale


@dataclass
class Scaler:
    """One mean and one deviation for each channel, over all sensors."""

    mean: list[float]
    std: list[float]

    @classmethod
    def fit(cls, values: Floats) -> Self:
        """Fit a scaler to the training span's `values`: (steps, sensors, channels), NaN where missing."""
        pieces = list(in_pieces(values))
        count = np.maximum(1, sum((~np.isnan(piece)).sum((0, 1)) for piece in pieces))
        mean = sum(np.nansum(piece, (0, 1), dtype=np.float64) for piece in pieces) / count
        variance = sum(np.nansum((piece - mean) ** 2, (0, 1)) for piece in pieces) / count
        return cls(mean.tolist(), [deviation or 1.0 for deviation in np.sqrt(variance).tolist()])


# The usual week


class _Sums(NamedTuple):
    totals: Floats
    counts: Floats

    def over(self, axes: tuple[int, ...], days: slice = slice(None)) -> "_Sums":
        return _Sums(self.totals[days].sum(axes, keepdims=True), self.counts[days].sum(axes, keepdims=True))

    def mean(self, prior: Floats, weight: float) -> Floats:
        return (self.totals + weight * prior) / (self.counts + weight)


def fold_of(clock: Any) -> Any:
    """Each time's fold, from 1, as a place in what `fit_profiles` gives."""
    return 1 + clock // DAY_MS % PROFILE_FOLDS


def fit_profiles(series: Series, training_steps: int, overall: list[float], left_out: Booleans | None = None) -> Floats:
    """Each sensor's usual week: from all of training, and then without each fold.

    The result is (1 + PROFILE_FOLDS, slots of the week, sensors, channels).
    `overall` has each channel's mean, for a sensor without readings. `left_out` marks steps that are not usual.
    """
    slots = slots_per_day(series.interval)
    clock = series.clock[:training_steps]
    shape = (PROFILE_FOLDS, DAYS_PER_WEEK, slots, *series.values.shape[1:])
    by_fold = _Sums(np.zeros(shape, np.float32), np.zeros(shape, np.float32))
    places = zip(fold_of(clock) - 1, weekday(clock), slot_of_day(clock, slots), strict=True)
    for step, (place, readings) in enumerate(zip(places, series.values, strict=False)):
        observed = ~np.isnan(readings) & (left_out is None or not left_out[step])
        by_fold.totals[place] += np.where(observed, readings, 0)
        by_fold.counts[place] += observed

    reach = POOLED_MS * slots // DAY_MS
    profiles = np.empty((1 + PROFILE_FOLDS, DAYS_PER_WEEK * slots, *shape[3:]), np.float32)
    for index, profile in enumerate(profiles):
        kept = [fold for fold in range(PROFILE_FOLDS) if fold != index - 1]
        sums = _Sums(*(_pooled(sum(each[fold] for fold in kept), reach) for each in by_fold))
        profile[:] = _profile(sums, np.array(overall, np.float32), series.dated).reshape(profile.shape)
    return profiles


def _pooled(by_time: Any, reach: int) -> Floats:
    """Blend each slot's neighbours into an array of (days, slots, ...)."""
    return np.mean([np.roll(by_time, shift, axis=1) for shift in range(-reach, reach + 1)], axis=0)


def _profile(sums: _Sums, overall: Floats, dated: bool) -> Floats:
    """The usual week, as (days, slots, sensors, channels). Without dates, the weekend's days are not known."""
    negligible = 1e-3
    of_the_sensor = sums.over((0, 1)).mean(overall, negligible)
    of_all_days = sums.over((0,)).mean(of_the_sensor, negligible)
    of_its_kind = np.repeat(of_all_days, DAYS_PER_WEEK, axis=0)
    if dated:
        for kind in (slice(SATURDAY), slice(SATURDAY, None)):
            of_its_kind[kind] = sums.over((0,), kind).mean(of_all_days, PULL_OF_ALL)
    return sums.mean(of_its_kind, PULL_OF_KIND)


# Newcomers


def newcomers_in(series: Series, training_steps: int, channels: tuple[int, ...]) -> list[int]:
    """The sensors that training hardly saw. Each is forecast as the average one, scaled to its own readings' level."""
    counts = steps_with_readings(series.values[:training_steps], channels)
    fewest = min(NEWCOMER_DAYS * DAY_MS / series.interval, NEWCOMER_SHARE * np.median(counts[counts > 0]))
    places = np.flatnonzero(counts < fewest).tolist()
    if places:
        names = listed([series.sensors[place] for place in places])
        log.warning(
            "Training has few or no readings of %s. Each is forecast from its own level, and is less exact.", names
        )
    return places


def newcomer_gains(readings: Tensor, usual: Tensor, is_new: Tensor) -> Tensor:
    """(batch, 1, sensors, channels): how many times the average sensor's each newcomer's readings are; 1 for others.

    `readings` and `usual` are raw, and (batch, steps, sensors, channels).
    """
    is_known = ~readings.isnan()
    prior = GAIN_PRIOR * usual.abs().mean(1, keepdim=True) + 1e-6
    own = torch.where(is_known, readings, 0.0).abs().sum(1, keepdim=True)
    ratio = (own + prior) / ((usual.abs() * is_known).sum(1, keepdim=True) + prior)
    return torch.where(is_new[:, None], ratio.clamp(min=LEAST_GAIN), 1.0)
