"""Readings on a regular grid of times."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

SECOND_MS = 1000
MINUTE_MS = 60 * SECOND_MS
HOUR_MS = 60 * MINUTE_MS
DAY_MS = 24 * HOUR_MS
DAYS_PER_WEEK = 7
MONDAY, TUESDAY, WEDNESDAY, THURSDAY, FRIDAY, SATURDAY, SUNDAY = range(DAYS_PER_WEEK)
EPOCH = datetime(1970, 1, 1)  # A Thursday.

MAX_READINGS = 2**30
READINGS_AT_ONCE = 2**22
MAX_LISTED_NAMES = 8
MAX_SLOTS_PER_DAY = DAY_MS // MINUTE_MS

Booleans = NDArray[np.bool_]
Floats = NDArray[np.float32]
Integers = NDArray[np.int64]


class Covariate(NamedTuple):
    values: Floats  # (steps, sensors), or (steps, 1) if it is the same for all. NaN where missing.
    categories: list[str] | None = None  # If it is not numeric, its values are places in this list.


@dataclass
class Series:
    values: Floats  # (steps, sensors, channels), NaN where there is no reading.
    sensors: list[str]
    clock: Integers  # (steps,): the local wall clock, in milliseconds since 1970.
    interval: int  # Milliseconds.
    named: bool = True  # Whether the file gave the sensors' ids; if not they are 0, 1, 2, ...
    dated: bool = True  # Whether the clock is known, from the file or --data.start.
    end_instant: int | None = None  # The last step in UTC, if the zone is known.
    stamped: bool = True  # Whether the file itself has timestamps.
    covariates: dict[str, Covariate] = field(default_factory=dict)
    codes: list[float] = field(default_factory=list)  # Those that were found to stand for gaps.
    with_real_zeros: list[str] = field(default_factory=list)  # Sensors, where that was told from the readings.

    def of_sensors(self, sensors: list[str]) -> Self:
        """The series of those sensors, in that order. One that this series lacks has no readings."""
        if sensors == self.sensors:
            return self
        covariates = dict(self.covariates)
        for name, each in self.covariates.items():
            if each.values.shape[1] > 1:
                covariates[name] = each._replace(values=take_sensors(each.values, self.sensors, sensors))
        values = take_sensors(self.values, self.sensors, sensors)
        return replace(self, values=values, sensors=sensors, covariates=covariates)

    def share_observed(self, channels: tuple[int, ...], by_sensor: bool = False) -> NDArray[np.float64]:
        """The share of the readings in those channels, for each step or each sensor."""
        masks = (~np.isnan(piece[..., list(channels)]) for piece in in_pieces(self.values))
        if by_sensor:
            return np.sum([mask.mean(2).sum(0) for mask in masks], axis=0) / len(self.values)
        return np.concatenate([mask.mean((1, 2)) for mask in masks])

    @cached_property
    def has_zeros(self) -> bool:
        return any((piece == 0).any() for piece in in_pieces(self.values))

    def repeats_every_weekday(self, steps: int) -> bool:
        """Whether so many steps hold each weekday twice, which is what telling weekdays apart takes."""
        return steps * self.interval >= 2 * DAYS_PER_WEEK * DAY_MS

    def digest(self) -> str:
        content = hashlib.sha256(np.ascontiguousarray(self.values).data)
        content.update(self.clock.tobytes() + "\0".join(self.sensors).encode())
        for name, covariate in self.covariates.items():
            content.update(repr((name, covariate.categories)).encode() + covariate.values.tobytes())
        return f"{len(self.values):,} steps x {len(self.sensors)} sensors, sha256 {content.hexdigest()[:12]}"


class Untimed(NamedTuple):
    """The readings of a file that has no timestamps."""

    values: NDArray[Any]  # (steps, sensors, channels)
    sensors: list[str] | None
    covariates: dict[str, Covariate] = {}  # noqa: RUF012 (never changed)


def take_sensors(values: Floats, sensors: list[str], wanted: list[str]) -> Floats:
    """Rearrange the second axis of `values` from `sensors` to `wanted`, with NaN for those that are new."""
    place_of = {sensor: place for place, sensor in enumerate(sensors)}
    places = np.array([place_of.get(sensor, -1) for sensor in wanted])
    taken = values.take(places, axis=1)
    taken[:, places < 0] = np.nan
    return taken


def in_pieces(values: Floats) -> Iterator[Floats]:
    """Views of a few steps each, so that what is computed from a long series takes little memory."""
    steps = max(1, READINGS_AT_ONCE // max(1, math.prod(values.shape[1:])))
    return (values[start : start + steps] for start in range(0, len(values), steps))


def steps_with_readings(values: Floats, channels: tuple[int, ...]) -> Integers:
    """For each sensor, how many steps have a reading in any of those channels."""
    return np.sum([(~np.isnan(piece[..., list(channels)])).any(2).sum(0) for piece in in_pieces(values)], axis=0)


def listed(names: list[str]) -> str:
    """Some of the names, for a message."""
    more = f" and {len(names) - MAX_LISTED_NAMES:,} more" if len(names) > MAX_LISTED_NAMES else ""
    return ", ".join(names[:MAX_LISTED_NAMES]) + more


def time_of_day(clock: Integers) -> Floats:
    return (clock % DAY_MS / DAY_MS).astype(np.float32)


def weekday(clock: Any) -> Any:
    """The weekdays of an array or a tensor. Monday is 0."""
    return (clock // DAY_MS + THURSDAY) % DAYS_PER_WEEK


def slot_of_day(clock: Any, slots: int) -> Any:
    """The times of day of an array or a tensor."""
    return clock % DAY_MS * slots // DAY_MS


def slot_of_week(clock: Any, slots: int) -> Any:
    """The place in the week of each time in an array or a tensor. A day has `slots`."""
    return weekday(clock) * slots + slot_of_day(clock, slots)


def slots_per_day(interval: int) -> int:
    return min(math.ceil(DAY_MS / interval), MAX_SLOTS_PER_DAY)


def show_time(milliseconds: int) -> str:
    return (EPOCH + timedelta(milliseconds=int(milliseconds))).isoformat(" ")


def show_interval(milliseconds: int) -> str:
    for unit, size in (("d", DAY_MS), ("h", HOUR_MS), ("m", MINUTE_MS)):
        if milliseconds % size == 0:
            return f"{milliseconds // size}{unit}"
    return f"{milliseconds / SECOND_MS:g}s"


def numbered_ids(sensors: int) -> list[str]:
    """The ids of sensors that their file does not name."""
    return [str(index) for index in range(sensors)]
