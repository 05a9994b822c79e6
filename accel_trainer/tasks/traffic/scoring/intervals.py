"""Quantiles that never cross, and their calibration.

Each lies at a distance from the point forecast, which stands for the median. Calibration multiplies that distance, for
each step ahead and for each sensor and part of the day, so that the right share of the validation readings falls
beyond it.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from accel_trainer.tasks.traffic.series import DAY_MS, HOUR_MS

MEDIAN = 0.5
#: Factors are found on a logarithmic grid between these powers of two, with so many bins.
LEAST_POWER = -6
GREATEST_POWER = 6
BINS = 1200
PARTS_OF_A_DAY = 6
FIRST_PART_FROM_MS = 22 * HOUR_MS  # So that two of them are the night.
BINS_BY_SENSOR = 240
#: A sensor's factors are drawn to those of all sensors, as if those had so many days of readings.
DAYS_OF_PULL = 1.0
#: Traffic drifts, so a validation reading counts half as much for each such share of the split that follows it.
HALF_LIFE = 0.25
#: Or for each three weeks, if that is less. They hold enough readings, and the seasons change in a longer split.
LONGEST_HALF_LIFE_MS = 21 * DAY_MS
_LATEST_WEIGHT = 1024  # Whole numbers add up alike on any number of processes.


def distances(spreads: Tensor, levels: Sequence[float]) -> Tensor:
    """(..., quantiles) of positive steps outwards, to each quantile's signed distance from the median."""
    by_level = [torch.zeros_like(spreads[..., 0])] * len(levels)
    for sign, side in _sides(levels):
        for index, distance in zip(side, itertools.accumulate(spreads[..., each] for each in side), strict=True):
            by_level[index] = sign * distance
    return torch.stack(by_level, -1)


def calibrated(signed: Tensor, factors: Tensor, levels: Sequence[float]) -> Tensor:
    """Scale distances, (batch, horizon, sensors, channels, levels), by factors, which lack the channels."""
    by_level = list((signed * factors[..., None, :]).unbind(-1))
    for sign, side in _sides(levels):
        for inner, outer in itertools.pairwise(side):
            by_level[outer] = sign * torch.maximum(sign * by_level[outer], sign * by_level[inner])
    return torch.stack(by_level, -1)


def _sides(levels: Sequence[float]) -> list[tuple[int, list[int]]]:
    """The sign of each side of the median, with the places of its levels from there outwards."""
    below = [index for index, level in enumerate(levels) if level < MEDIAN]
    above = [index for index, level in enumerate(levels) if level > MEDIAN]
    return [(-1, below[::-1]), (1, above)]


def pinball(quantiles: Tensor, truth: Tensor, levels: Sequence[float]) -> Tensor:
    """Each reading's loss, as a mean over the quantiles."""
    errors = (truth[..., None] - quantiles).unbind(-1)
    losses = [torch.maximum(level * error, (level - 1) * error) for level, error in zip(levels, errors, strict=True)]
    return torch.stack(losses).mean(0)


def coverage_terms(quantiles: Tensor, truth: Tensor, scored: Tensor) -> list[Tensor]:
    """For each reading: whether the outer pair covers it, how far apart they are, and whether it is scored."""
    is_covered = (quantiles[..., 0] <= truth) & (truth <= quantiles[..., -1])
    width = quantiles[..., -1] - quantiles[..., 0]
    return [is_covered & scored, width * scored, scored]


def recency(time: Tensor, span: tuple[int, int]) -> Tensor:
    """A weight for each time, within a split that has that first and last time."""
    return (_LATEST_WEIGHT * 0.5 ** ((span[1] - time).double() / _half_life(span))).round().long()


def _half_life(span: tuple[int, int]) -> float:
    first, last = span
    return min(HALF_LIFE * max(1, last - first), LONGEST_HALF_LIFE_MS)


def levels_to_reach(levels: Sequence[float], span: tuple[int, int], horizon_ms: int) -> list[float]:
    """An interval that covers a share of n forecasts covers n / (n + 1) of it among later ones, so aim further out.

    The errors of one forecast go together. So n counts those that do not overlap, by their `recency`.
    """
    forecasts = 2 * _half_life(span) / math.log(2) / horizon_ms
    return [
        level + math.copysign(min(abs(level - MEDIAN) / forecasts, level / 2, (1 - level) / 2), level - MEDIAN)
        for level in levels
    ]


def part_of_the_day(time: Tensor) -> Tensor:
    return (time - FIRST_PART_FROM_MS) % DAY_MS * PARTS_OF_A_DAY // DAY_MS


def needed_powers(point: Tensor, quantiles: Tensor, truth: Tensor) -> Tensor:
    """For each reading and quantile, the factor that would reach it, as a place from 0 to 1 on the grid."""
    ratio = (truth - point)[..., None] / (quantiles - point[..., None])
    power = ratio.nan_to_num().clamp(2**LEAST_POWER, 2**GREATEST_POWER).log2()
    return (power - LEAST_POWER) / (GREATEST_POWER - LEAST_POWER)


def count_needed(counts: Tensor, powers: Tensor, weights: Tensor, groups: Tensor) -> None:
    """Add the `weights` of readings to `counts`, (groups, quantiles, bins). They and `groups` are broadcast."""
    _, levels, bins = counts.shape
    first_bins = bins * (levels * groups[..., None] + torch.arange(levels, device=powers.device))
    places = first_bins + (powers * bins).long().clamp(0, bins - 1)
    counts.view(-1).index_add_(0, places.flatten(), weights[..., None].expand_as(places).flatten())


def factors_from(counts: Tensor, levels: Sequence[float], otherwise: Tensor | float = 1.0) -> Tensor:
    """The factors, (..., quantiles), from what `count_needed` has added; `otherwise` where nothing was counted."""
    share_within = torch.tensor([max(level, 1 - level) for level in levels], dtype=torch.float64)
    totals = counts.sum(-1)
    bins_below = (counts.cumsum(-1) < (share_within * totals)[..., None]).sum(-1)
    power = LEAST_POWER + (bins_below + 1) / counts.shape[-1] * (GREATEST_POWER - LEAST_POWER)
    return torch.where(totals > 0, 2**power, otherwise).float()


def factors_by_time(counts: Tensor, levels: Sequence[float], days: float) -> Tensor:
    """(sensors, parts of the day, quantiles): each one's factor over that of all. The counts are of so many `days`."""
    counts = counts.unflatten(0, (-1, PARTS_OF_A_DAY))
    of_all_sensors = counts.sum(0, dtype=torch.float64)
    usual_weight = counts.sum(-1).amax(0)[..., None] * DAYS_OF_PULL / days
    pull = usual_weight * of_all_sensors / of_all_sensors.sum(-1, keepdim=True).clamp(min=1)
    of_all = factors_from(of_all_sensors.sum(0), levels)
    return torch.stack([factors_from(own + pull, levels, of_all) for own in counts]) / of_all
