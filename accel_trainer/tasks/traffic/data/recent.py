"""What the latest weeks say of the steps ahead. The usual week is of the training span, and seasons move on from it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from accel_trainer.tasks.traffic.series import DAYS_PER_WEEK

#: A day counts half as much for each so many that have passed: in the level, in other guesses at it, and in the shape.
LEVEL_HALF_LIFE = 5
OTHER_HALF_LIVES = (1, 3, 28)
SHAPE_HALF_LIFE = 21
#: The usual week counts as much as so many days in the level, and in the shape.
LEVEL_PULL = 0.3
SHAPE_PULL = 5.0
WEEKDAY_PULL = 2.0
LEAST_GAIN = 0.02


class Recent(NamedTuple):
    gains: Tensor  # (batch, 1, sensors, channels): how many times their usual level the readings have lately been.
    courses: (
        Tensor  # (batch, REFERENCES, steps, sensors, channels): raw guesses, divided by that. The first is the best.
    )


class RecentDays(nn.Module):
    REFERENCES = 2 + len(OTHER_HALF_LIVES)
    days: Tensor

    def __init__(self, days: list[int]) -> None:
        super().__init__()
        self.register_buffer("days", torch.tensor(days))

    def forward(self, earlier: Tensor, usual_then: Tensor, usual: Tensor, is_alike: Tensor) -> Recent:
        """`earlier` and `usual_then` are raw, and (batch, days, steps, sensors, channels); `usual` lacks the days.

        `is_alike` says whether such a day is of the step's own kind: a day of work, or a day off.
        """
        is_known = ~earlier.isnan()
        readings = torch.where(is_known, earlier, 0.0)
        expected = usual_then * is_known
        read_by_day, expected_by_day = (each.sum(2, keepdim=True) for each in (readings, expected))
        prior = LEVEL_PULL * usual.sum(1, keepdim=True) + 1e-6

        def level(half_life: float) -> Tensor:
            weights = self._fading(half_life)
            ratio = ((weights * read_by_day).sum(1) + prior) / ((weights * expected_by_day).sum(1) + prior)
            return ratio.clamp(min=LEAST_GAIN)

        gains = level(LEVEL_HALF_LIFE)
        of_each_day = (read_by_day + prior[:, None] * gains[:, None]) / (expected_by_day + prior[:, None])
        departures = readings / of_each_day.clamp(min=LEAST_GAIN) - expected

        def shaped(weights: Tensor, pull: float) -> Tensor:
            return usual + (weights * departures).sum(1) / ((weights * is_known).sum(1) + pull)

        same_weekday = (self.days % DAYS_PER_WEEK == 0)[:, None, None, None]
        best = shaped(self._fading(SHAPE_HALF_LIFE) * is_alike, SHAPE_PULL)
        others = [shaped((same_weekday & is_alike).float(), WEEKDAY_PULL)]
        others += [best * level(half_life) / gains for half_life in OTHER_HALF_LIVES]
        return Recent(gains, torch.stack([best, *others], 1))

    def _fading(self, half_life: float) -> Tensor:
        return (0.5 ** ((self.days - 1) / half_life))[:, None, None, None]
