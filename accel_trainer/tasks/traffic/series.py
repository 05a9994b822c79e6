"""Readings on a regular grid of times."""

import hashlib
from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np
from numpy.typing import NDArray

from accel_trainer import UsageError
from accel_trainer.tasks.traffic.config import FileConfig, interval_ms

DAY_MS = 86_400_000
MAX_READINGS = 2**30
ASSUMED_START, ASSUMED_INTERVAL = "2024-01-01", "5m"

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
        return steps * self.interval >= 14 * DAY_MS

    def digest(self) -> str:
        content = hashlib.sha256(np.ascontiguousarray(self.values).data)
        content.update(self.clock.tobytes() + "\0".join(self.sensors).encode())
        return f"{len(self.values):,} steps x {len(self.sensors)} sensors, sha256 {content.hexdigest()[:12]}"


def time_of_day(clock: Integers) -> Floats:
    return (clock % DAY_MS / DAY_MS).astype(np.float32)


def weekday(clock: Integers) -> Integers:
    """Monday is 0."""
    return (clock // DAY_MS + 3) % 7


def slots_per_day(interval: int) -> int:
    return min(-(-DAY_MS // interval), 1440)


def show_time(milliseconds: int) -> str:
    return (datetime(1970, 1, 1) + timedelta(milliseconds=int(milliseconds))).isoformat(" ")


def show_interval(milliseconds: int) -> str:
    units = (("d", DAY_MS), ("h", 3_600_000), ("m", 60_000))
    whole = (f"{milliseconds // size}{unit}" for unit, size in units if milliseconds % size == 0)
    return next(whole, f"{milliseconds / 1000:g}s")


def without_timestamps(values: Floats, sensors: list[str] | None, config: FileConfig) -> Series:
    """One step after another, from --data.start."""
    try:
        start = datetime.fromisoformat(config.start or ASSUMED_START).replace(tzinfo=None)
    except ValueError:
        raise UsageError(
            f"--data.start {config.start}: expected a date such as 2016-07-01 or 2016-07-01T06:00."
        ) from None
    interval = interval_ms(config.interval or ASSUMED_INTERVAL)
    clock = (start - datetime(1970, 1, 1)) // timedelta(milliseconds=1) + interval * np.arange(len(values))
    ids = sensors or [str(index) for index in range(values.shape[1])]
    return Series(
        values, ids, clock, interval, named=sensors is not None, dated=config.start is not None, stamped=False
    )
