"""Sensors that training hardly saw. Each is forecast as the average sensor, scaled to the level of its own readings."""

import logging

import numpy as np
import torch
from torch import Tensor

from accel_trainer.tasks.traffic.series import DAY_MS, Series, in_pieces, listed

log = logging.getLogger(__name__)

#: A newcomer has fewer readings in training than fill so many days, and less than this share of the median sensor's.
MOST_DAYS = 3
MOST_SHARE = 0.25
LEAST_GAIN = 0.01
#: The weight of the guess that it is an average sensor, as a share of one usual reading.
PRIOR = 0.1


def newcomers_in(series: Series, training_steps: int, channels: tuple[int, ...]) -> list[int]:
    pieces = in_pieces(series.values[:training_steps])
    counts = np.sum([(~np.isnan(piece[..., list(channels)])).any(2).sum(0) for piece in pieces], axis=0)
    fewest = min(MOST_DAYS * DAY_MS / series.interval, MOST_SHARE * np.median(counts[counts > 0]))
    places = np.flatnonzero(counts < fewest).tolist()
    if places:
        names = listed([series.sensors[place] for place in places])
        log.warning(
            "Training has few or no readings of %s. Each is forecast from its own level, and is less exact.", names
        )
    return places


def gains(readings: Tensor, usual: Tensor, is_new: Tensor) -> Tensor:
    """(batch, 1, sensors, channels): how many times the average sensor's each newcomer's readings are; 1 for others.

    `readings` and `usual` are raw, and (batch, steps, sensors, channels).
    """
    is_known = ~readings.isnan()
    prior = PRIOR * usual.abs().mean(1, keepdim=True) + 1e-6
    own = torch.where(is_known, readings, 0.0).abs().sum(1, keepdim=True)
    ratio = (own + prior) / ((usual.abs() * is_known).sum(1, keepdim=True) + prior)
    return torch.where(is_new[:, None], ratio.clamp(min=LEAST_GAIN), 1.0)
