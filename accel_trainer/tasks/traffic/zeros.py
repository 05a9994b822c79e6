"""Telling the zeros that are readings from those that stand for a gap."""

import numpy as np
from numpy.typing import NDArray

from accel_trainer.tasks.traffic.series import (
    DAY_MS,
    DAYS_PER_WEEK,
    HOUR_MS,
    Floats,
    Series,
    slot_of_day,
    slots_per_day,
    weekday,
)

Mask = NDArray[np.bool_]

#: A time recurs if it is zero in this share of its days or weeks, over and above the share that outages explain.
RECURRING_SHARE = 0.5
LEAST_RECURRENCES = 3
FEWEST_REAL = 5  # For a sensor to be known for them.
#: Zeros fit the readings on either side if those are below this share of the mean, or are counts up to this.
LOW_SHARE = 0.1
LOW_COUNT = 5
LONGEST_LULL_MS = 6 * HOUR_MS
#: Or if the usual counts at those times add up to no more than this, or the counts around them to twice as many.
FEW_MISSED = 8
#: A shorter file cannot show what recurs, and is read as its sensors were in training.
SHORTEST_TO_JUDGE_MS = DAYS_PER_WEEK * DAY_MS


def blank_gaps(series: Series, with_real_zeros: list[str] | None) -> None:
    """Make NaN of the zeros that are gaps, and note in `series` which sensors mostly have real ones.

    `with_real_zeros` is a trained run's such list.
    """
    is_short = len(series.values) * series.interval < SHORTEST_TO_JUDGE_MS
    known = set(with_real_zeros or ())
    for place, sensor in enumerate(series.sensors):
        zeros = real = 0
        for readings in series.values[:, place].T:
            is_zero = readings == 0
            if not is_zero.any():
                continue
            if is_short and with_real_zeros is not None:
                is_real = is_zero & (sensor in known)
            else:
                is_real = _real_zeros(readings, series)
            readings[is_zero & ~is_real] = np.nan
            zeros += is_zero.sum()
            real += is_real.sum()
        if real >= FEWEST_REAL and (2 * real >= zeros or real * series.interval >= DAY_MS):
            series.with_real_zeros.append(sensor)


def _real_zeros(readings: Floats, series: Series) -> Mask:
    """Of one sensor's channel: those that recur at the same time, and those that fit the readings around them."""
    is_zero = readings == 0
    is_known = ~np.isnan(readings)
    has_a_value = is_known & ~is_zero
    if not has_a_value.any():
        return np.zeros_like(is_zero)
    slots = slots_per_day(series.interval)
    of_day = slot_of_day(series.clock, slots)
    of_week = weekday(series.clock) * slots + of_day
    recurs = is_zero & (_recurring(is_zero, is_known, of_day) | _recurring(is_zero, is_known, of_week))

    # Each run of zeros has a number, and the readings before and after it.
    run = np.cumsum(has_a_value)
    sizes = np.abs(readings[has_a_value])
    around = (np.concatenate([sizes[:1], sizes]) + np.concatenate([sizes, sizes[-1:]])) / 2
    are_counts = bool((sizes % 1 == 0).all())
    is_low = around <= max(LOW_SHARE * sizes.mean(), LOW_COUNT if are_counts else 0)
    unexplained = is_zero & ~recurs
    lengths = np.bincount(run, unexplained, len(around))
    usual = np.bincount(of_day[has_a_value], sizes, slots) / np.bincount(of_day[has_a_value], minlength=slots).clip(1)
    missed = np.bincount(run, unexplained * usual[of_day], len(around))
    is_short = lengths * series.interval <= max(LONGEST_LULL_MS, 2 * series.interval)
    is_sparse = are_counts and sizes.mean() <= LOW_COUNT / 2
    fits = is_low & (is_short | (is_sparse & (lengths * series.interval <= DAY_MS)))
    if are_counts:
        fits |= is_short & ((missed <= FEW_MISSED) | (around * lengths <= 2 * FEW_MISSED))
    return recurs | (is_zero & fits[run])


def _recurring(is_zero: Mask, is_known: Mask, slot: NDArray[np.int64]) -> Mask:
    """Of each step. An outage takes all times alike, and so shows in the time with the fewest zeros."""
    counts = np.bincount(slot, is_known)
    share = np.bincount(slot, is_zero) / counts.clip(1)
    of_outages = share[counts > 0].min()
    is_usual = share - of_outages >= RECURRING_SHARE * (1 - of_outages)
    return (is_usual & (counts * share >= LEAST_RECURRENCES))[slot]
