"""What the calendar says of a step."""

import math

import torch
from torch import Tensor, nn

from accel_trainer.tasks.traffic.design import Design
from accel_trainer.tasks.traffic.public_holidays import DAYS, NO_HOLIDAY, UNSEEN_HOLIDAY, holiday_of_each_day
from accel_trainer.tasks.traffic.series import DAY_MS, DAYS_PER_WEEK

DAY_HARMONICS = 3
YEAR_HARMONICS = 2
DAYS_PER_YEAR = 365.2425
#: The model is told whether each of these days from a step's is a holiday, and of the nearest ones which it is.
NEAR_DAYS = (-3, -2, -1, 0, 1, 2, 3)
NAMED_DAYS = (-1, 0, 1)


class Calendar(nn.Module):
    """Two tables of features: by the time of the week, and by the day from 1970."""

    by_slot: Tensor
    by_day: Tensor

    def __init__(self, design: Design, slots: int, weekdays: list[int]) -> None:
        super().__init__()
        slot = torch.arange(DAYS_PER_WEEK * slots)
        weekday = torch.eye(DAYS_PER_WEEK)[torch.tensor(weekdays)[slot // slots]]
        self.register_buffer("by_slot", torch.cat([_waves(slot / slots, DAY_HARMONICS), weekday], 1))

        by_day = [torch.empty(DAYS, 0)]
        if design.time_of_year:
            by_day.append(_waves(torch.arange(DAYS) / DAYS_PER_YEAR, YEAR_HARMONICS))
        if design.region:
            by_day += _holiday_features(design.region, design.holidays, design.days_before)
        self.register_buffer("by_day", torch.cat(by_day, 1))

    @property
    def width(self) -> int:
        return self.by_slot.shape[1] + self.by_day.shape[1]

    def forward(self, time: Tensor, slot_of_week: Tensor) -> list[Tensor]:
        """Two of (...) to some of (..., features)."""
        features = [nn.functional.embedding(slot_of_week, self.by_slot)]
        if self.by_day.shape[1]:
            features.append(nn.functional.embedding((time // DAY_MS).clamp(0, DAYS - 1), self.by_day))
        return features


def _waves(turns: Tensor, harmonics: int) -> Tensor:
    angles = 2 * math.pi * turns[:, None] * torch.arange(1, harmonics + 1)
    return torch.cat([angles.sin(), angles.cos()], 1)


def _holiday_features(region: str, names: list[str], days_before: list[int]) -> list[Tensor]:
    """A reading of an earlier day tells less if that day was a holiday, so the model is told that too."""
    holiday = torch.from_numpy(holiday_of_each_day(region, names))[:, None]
    offsets = sorted({*NEAR_DAYS, *(-days for days in days_before)})
    is_any = [(holiday != NO_HOLIDAY).roll(-offset, 0).float() for offset in offsets]
    by_name = (holiday == UNSEEN_HOLIDAY + 1 + torch.arange(len(names))).float()
    return is_any + [by_name.roll(-offset, 0) for offset in NAMED_DAYS]
