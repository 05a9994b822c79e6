"""Gaps in a model's inputs: making them up in training, and filling them."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

#: Of the windows with simulated gaps, the shares whose feed is late, and that are silent. The rest have scattered gaps.
LATE = 0.5
SILENT = 0.25
MEAN_STEPS_LATE = 2.0
#: At this share of the rate of gaps, all sensors of an example are late together.
ALL_LATE = 0.25
#: And at this share, the days before are absent, as they are from a short file.
NO_DAYS_BEFORE = 0.5

#: In filling a gap, a reading counts this much less for each step that it is away.
FADING = 0.5
#: What is usual at that time counts as much as a reading so many steps away.
REACH = 12


class Gaps(NamedTuple):
    in_window: NDArray[np.bool_]  # (batch, steps, sensors)
    days_before: NDArray[np.bool_]  # (batch, sensors): all of them are absent.


def simulate(seeds: list[int], steps: int, sensors: int, rate: float) -> Gaps:
    """`rate` is the share of (example, sensor) pairs that get any in their window."""
    drawn = np.stack([np.random.default_rng(seed).random((steps + 4, sensors), np.float32) for seed in seeds])
    by_step = drawn[:, :steps]
    kind, severity, days_before, shared = np.split(drawn[:, steps:], 4, axis=1)
    kind = kind / rate

    from_the_end = np.arange(steps, 0, -1)[:, None]
    is_late = (kind < LATE) | (shared[..., :1] < ALL_LATE * rate)
    is_silent = (kind >= LATE) & (kind < LATE + SILENT)
    is_patchy = (kind >= LATE + SILENT) & (kind < 1)
    steps_late = 1 - (MEAN_STEPS_LATE - 0.5) * np.log1p(-severity)
    in_window = (is_late & (from_the_end <= steps_late)) | is_silent | (is_patchy & (by_step < 0.6 * severity))

    long_silent = is_silent & (severity < 0.5)
    return Gaps(in_window, ((days_before < NO_DAYS_BEFORE * rate) | long_silent)[:, 0])


def nearness(steps: int) -> Tensor:
    """(steps, steps), for `filled`."""
    distance = (torch.arange(steps) - torch.arange(steps)[:, None]).abs()
    return torch.where(distance <= 2 * REACH, FADING**distance, 0.0)


def filled(readings: Tensor, observed: Tensor, usual: Tensor, weights: Tensor) -> Tensor:
    """All are (batch, steps, sensors, channels). A gap is as far from what is usual as the readings near it are."""
    deviations = torch.where(observed, readings - usual, 0.0)
    totals = weights @ deviations.flatten(2)
    counts = weights @ observed.flatten(2).float()
    guess = usual + (totals / (counts + FADING**REACH)).view_as(usual)
    return torch.where(observed, readings, guess)
