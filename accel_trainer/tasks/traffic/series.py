"""Readings on a regular grid of times."""

import hashlib
import math
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from accel_trainer import UsageError
from accel_trainer.tasks.traffic.config import FileConfig, interval_ms

SECOND_MS = 1000
MINUTE_MS = 60 * SECOND_MS
HOUR_MS = 60 * MINUTE_MS
DAY_MS = 24 * HOUR_MS
DAYS_PER_WEEK = 7
MONDAY, TUESDAY, WEDNESDAY, THURSDAY, FRIDAY, SATURDAY, SUNDAY = range(DAYS_PER_WEEK)
EPOCH = datetime(1970, 1, 1)  # A Thursday.

MAX_READINGS = 2**30
MAX_SLOTS_PER_DAY = DAY_MS // MINUTE_MS
ASSUMED_START = "2024-01-01"
ASSUMED_INTERVAL = "5m"

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]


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

    def repeats_every_weekday(self, steps: int) -> bool:
        """Whether so many steps hold each weekday twice, which is what telling weekdays apart takes."""
        return steps * self.interval >= 2 * DAYS_PER_WEEK * DAY_MS

    def digest(self) -> str:
        content = hashlib.sha256(np.ascontiguousarray(self.values).data)
        content.update(self.clock.tobytes() + "\0".join(self.sensors).encode())
        return f"{len(self.values):,} steps x {len(self.sensors)} sensors, sha256 {content.hexdigest()[:12]}"


class Untimed(NamedTuple):
    """The readings of a file that has no timestamps."""

    values: NDArray[Any]  # (steps, sensors, channels)
    sensors: list[str] | None


def time_of_day(clock: Integers) -> Floats:
    return (clock % DAY_MS / DAY_MS).astype(np.float32)


def weekday(clock: Integers) -> Integers:
    """Monday is 0."""
    return (clock // DAY_MS + THURSDAY) % DAYS_PER_WEEK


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


def without_timestamps(values: Floats, sensors: list[str] | None, config: FileConfig) -> Series:
    """One step after another, from --data.start."""
    try:
        start = datetime.fromisoformat(config.start or ASSUMED_START).replace(tzinfo=None)
    except ValueError:
        raise UsageError(
            f"--data.start {config.start}: expected a date such as 2016-07-01 or 2016-07-01T06:00."
        ) from None
    start_ms = (start - EPOCH) // timedelta(milliseconds=1)
    interval = interval_ms(config.interval or ASSUMED_INTERVAL)
    return Series(
        values,
        sensors=sensors or numbered_ids(values.shape[1]),
        clock=start_ms + interval * np.arange(len(values)),
        interval=interval,
        named=sensors is not None,
        dated=config.start is not None,
        stamped=False,
    )
