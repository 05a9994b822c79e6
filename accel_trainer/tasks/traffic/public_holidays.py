"""Public holidays, from the `holidays` package. A day is a number, counted from 1970."""

import functools
import warnings
from datetime import date

import numpy as np

from accel_trainer import UsageError, require_extra
from accel_trainer.tasks.traffic.series import DAY_MS, EPOCH, Integers

YEARS = range(EPOCH.year, 2100)
DAYS = (date(YEARS.stop, 1, 1) - EPOCH.date()).days
NO_HOLIDAY = 0
UNSEEN_HOLIDAY = 1


def holiday_names(region: str, clock: Integers) -> list[str]:
    """Of those within the span of `clock`."""
    first, last = clock[[0, -1]] // DAY_MS
    return sorted({name for day, name in _calendar(region).items() if first <= day <= last})


def holiday_of_each_day(region: str, names: list[str]) -> Integers:
    """(DAYS,): NO_HOLIDAY, UNSEEN_HOLIDAY or, counting on from there, a place in `names`."""
    numbers = {name: number for number, name in enumerate(names, UNSEEN_HOLIDAY + 1)}
    days = np.full(DAYS, NO_HOLIDAY)
    for day, name in _calendar(region).items():
        days[day] = numbers.get(name, UNSEEN_HOLIDAY)
    return days


@functools.cache
def _calendar(region: str) -> dict[int, str]:
    """A day off in lieu has the name of its holiday."""
    require_extra("--data.holidays", "traffic", "holidays")
    import holidays

    country, _, subdivision = region.upper().partition("-")
    try:
        with warnings.catch_warnings(action="ignore"):  # Some calendars are known for a part of the years alone.
            # A fixed language, since the names are stored, and would follow the user's locale.
            found = holidays.country_holidays(country, subdivision or None, YEARS, language="en_US")
    except NotImplementedError as error:
        raise UsageError(f"--data.holidays {region}: {error}. Give an ISO code, such as DE or US-MN.") from None
    in_range = {day: name for day, name in found.items() if day.year in YEARS}
    return {(day - EPOCH.date()).days: name.partition(" (")[0] for day, name in in_range.items()}
