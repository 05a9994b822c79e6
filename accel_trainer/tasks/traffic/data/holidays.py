"""Public holidays, and how like a Sunday each makes its day. A day is a number, counted from 1970."""

import functools
import warnings
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from accel_trainer import UsageError, require_extra
from accel_trainer.tasks.traffic.series import (
    DAY_MS,
    EPOCH,
    SUNDAY,
    Booleans,
    Floats,
    Integers,
    Series,
    slot_of_week,
    slots_per_day,
)

CALENDAR_YEARS = range(1970, 2100)
CALENDAR_DAYS = (np.datetime64(str(CALENDAR_YEARS.stop), "D") - np.datetime64("1970", "D")).astype(int).item()
NO_HOLIDAY = 0
UNSEEN_HOLIDAY = 1

#: The model is told whether each of these days from a step's is a holiday, and of the nearest ones which it is.
NEAR_DAYS = (-3, -2, -1, 0, 1, 2, 3)
NAMED_DAYS = (-1, 0, 1)
#: With fewer holidays in training, it would learn those very days by heart, and is told nothing.
FEWEST_TO_TELL_APART = 16
#: A holiday is taken for a Sunday, and its neighbours for ordinary days, as if so many had shown that.
PULL_OF_A_HOLIDAY = 0.5
PULL_OF_A_NEIGHBOUR = 2.0
LARGEST_SHARE = 1.2


def holiday_names(region: str, clock: Integers) -> list[str]:
    """The names of the holidays within the span of `clock`."""
    first, last = clock[[0, -1]] // DAY_MS
    return sorted({name for day, name in _holidays_by_day(region).items() if first <= day <= last})


def is_a_holiday(region: str, clock: Integers) -> Booleans:
    return np.isin(clock // DAY_MS, list(_holidays_by_day(region)))


def holiday_of_each_day(region: str, names: list[str]) -> Integers:
    """Each day's holiday from 1970: NO_HOLIDAY, UNSEEN_HOLIDAY or, counting on from there, a place in `names`."""
    numbers = {name: number for number, name in enumerate(names, UNSEEN_HOLIDAY + 1)}
    days = np.full(CALENDAR_DAYS, NO_HOLIDAY)
    for day, name in _holidays_by_day(region).items():
        days[day] = numbers.get(name, UNSEEN_HOLIDAY)
    return days


def holiday_features(region: str, names: list[str], days_before: list[int]) -> list[Tensor]:
    """What the model is told of each day. A reading of an earlier day tells less if that was a holiday."""
    holiday = torch.from_numpy(holiday_of_each_day(region, names))[:, None]
    offsets = sorted({*NEAR_DAYS, *(-days for days in days_before)})
    is_any = [(holiday != NO_HOLIDAY).roll(-offset, 0).float() for offset in offsets]
    by_name = (holiday == UNSEEN_HOLIDAY + 1 + torch.arange(len(names))).float()
    return is_any + [by_name.roll(-offset, 0) for offset in NAMED_DAYS]


# How like a Sunday a day is. With the share s, what is usual is (1 - s) of its weekday's and s of a Sunday's.


class FittedHolidays(NamedTuple):
    shares: list[list[float]]  # For each of NAMED_DAYS, the share by the number that `holiday_of_each_day` gives.
    are_many: bool


def fit_holidays(region: str, names: list[str], series: Series, training_steps: int, profile: Floats) -> FittedHolidays:
    """`profile` is the usual week without holidays, (slots of the week, sensors, channels)."""
    holiday = holiday_of_each_day(region, names)
    days = (series.clock[:training_steps] // DAY_MS).clip(1, CALENDAR_DAYS - 2)
    shares = []
    seen = 0
    for offset in NAMED_DAYS:
        is_near = (holiday[days + offset] != NO_HOLIDAY) & ((holiday[days] == NO_HOLIDAY) | (offset == 0))
        found = defaultdict(list)
        for day in np.unique(days[is_near]):
            if (share := _sunday_share(series, np.flatnonzero(days == day), profile)) is not None:
                found[holiday[day + offset]].append(share)
        usual, pull = (0.0, PULL_OF_A_NEIGHBOUR) if offset else (1.0, PULL_OF_A_HOLIDAY)
        by_number = [
            (sum(found[number]) + pull * usual) / (len(found[number]) + pull) for number in range(1, len(names) + 2)
        ]
        shares.append([0.0, *by_number])
        seen += sum(map(len, found.values())) * (offset == 0)
    return FittedHolidays(shares, seen >= FEWEST_TO_TELL_APART)


def _sunday_share(series: Series, steps: Integers, profile: Floats) -> float | None:
    """The share that fits one day best. None if it has too few readings, or its weekday is like a Sunday anyway."""
    slots = slots_per_day(series.interval)
    slot = slot_of_week(series.clock[steps], slots)
    departure = series.values[steps] - profile[slot]
    towards_sunday = np.where(np.isnan(departure), 0, profile[SUNDAY * slots + slot % slots] - profile[slot])
    by_day = profile.reshape(-1, slots, *profile.shape[1:])
    of_an_average_day = np.square(by_day - by_day[SUNDAY], dtype=np.float64).sum() / len(by_day)
    size = np.square(towards_sunday, dtype=np.float64).sum()
    if size <= of_an_average_day / 2:
        return None
    return float(np.clip(np.nansum(departure * towards_sunday, dtype=np.float64) / size, 0, LARGEST_SHARE))


def sunday_share_of_each_day(region: str, names: list[str], shares: list[list[float]]) -> Tensor:
    holiday = torch.from_numpy(holiday_of_each_day(region, names))
    before, own, after = (
        torch.tensor(of)[holiday.roll(-offset)] for offset, of in zip(NAMED_DAYS, shares, strict=True)
    )
    return torch.where(holiday != NO_HOLIDAY, own, torch.maximum(before, after))


@functools.cache
def _holidays_by_day(region: str) -> dict[int, str]:
    """The names of a region's holidays, from the `holidays` package. A day off in lieu has its holiday's name."""
    require_extra("--data.holidays", "traffic", "holidays")
    import holidays

    country, _, subdivision = region.upper().partition("-")
    try:
        with warnings.catch_warnings(action="ignore"):  # Some calendars are known for a part of the years alone.
            # A fixed language, since the names are stored, and would follow the user's locale.
            found = holidays.country_holidays(country, subdivision or None, CALENDAR_YEARS, language="en_US")
    except NotImplementedError as error:
        raise UsageError(f"--data.holidays {region}: {error}. Give an ISO code, such as DE or US-MN.") from None
    in_range = {day: name for day, name in found.items() if day.year in CALENDAR_YEARS}
    return {(day - EPOCH.date()).days: name.partition(" (")[0] for day, name in in_range.items()}
