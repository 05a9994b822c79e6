"""Quantiles that never cross, and their calibration.

Each lies at a distance from the point forecast, which stands for the median. Calibration multiplies that distance, for
each step ahead, so that the right share of the validation readings falls beyond it.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from accel_trainer.tasks.traffic.series import DAY_MS

MEDIAN = 0.5
#: Factors are found on a logarithmic grid between these powers of two, with so many bins.
LEAST_POWER = -6
GREATEST_POWER = 6
BINS = 1200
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
    """Scale distances, (batch, horizon, sensors, channels, levels), by factors, (horizon, 1 or sensors, levels)."""
    by_level = list((signed * factors[:, :, None]).unbind(-1))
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
    first, last = span
    half_life = min(HALF_LIFE * max(1, last - first), LONGEST_HALF_LIFE_MS)
    return (_LATEST_WEIGHT * 0.5 ** ((last - time).double() / half_life)).round().long()


def needed_factors(point: Tensor, quantiles: Tensor, truth: Tensor, weights: Tensor) -> Tensor:
    """(horizon, quantiles, BINS): the weight of the readings that would need each factor to be reached."""
    _, horizon, _, _, levels = quantiles.shape
    ratio = (truth - point)[..., None] / (quantiles - point[..., None])
    power = ratio.nan_to_num().clamp(2**LEAST_POWER, 2**GREATEST_POWER).log2()
    bins = ((power - LEAST_POWER) / (GREATEST_POWER - LEAST_POWER) * BINS).long().clamp(0, BINS - 1)
    first_bins = BINS * torch.arange(horizon * levels, device=bins.device).view(horizon, 1, 1, levels)
    counts = torch.zeros(horizon * levels * BINS, dtype=torch.int64, device=bins.device)
    counts.index_add_(0, (first_bins + bins).flatten(), weights[..., None].expand_as(bins).flatten())
    return counts.view(horizon, levels, BINS)


def factors_from(counts: Tensor, levels: Sequence[float], otherwise: Tensor | float = 1.0) -> Tensor:
    """The factors, (horizon, quantiles), from the sum of `needed_factors`; `otherwise` where nothing was counted."""
    share_within = torch.tensor([max(level, 1 - level) for level in levels], dtype=torch.float64)
    totals = counts.sum(2)
    bins_below = (counts.cumsum(2) < (share_within * totals)[..., None]).sum(2)
    power = LEAST_POWER + (bins_below + 1) / BINS * (GREATEST_POWER - LEAST_POWER)
    return torch.where(totals > 0, 2**power, otherwise).float()
