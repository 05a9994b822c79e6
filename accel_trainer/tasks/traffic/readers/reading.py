"""What a reader is told besides the file's name, and the clock of a file that has none."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

import numpy as np

from accel_trainer import UsageError
from accel_trainer.tasks.traffic.config import FileConfig, interval_ms
from accel_trainer.tasks.traffic.series import EPOCH, Floats, Series, numbered_ids

NO_CODES = "none"
ASSUMED_START = "2024-01-01"
ASSUMED_INTERVAL = "5m"


class NoSuchColumnError(UsageError):
    """A flag names a column that the table lacks."""


@dataclass(frozen=True)
class Reading:
    config: FileConfig
    #: The columns that are wanted besides the readings, each with whether it holds categories, if that is known.
    covariates: dict[str, bool | None] = field(default_factory=dict)
    #: A trained run's sensors, interval and codes, which settle what a short file leaves open.
    sensors: list[str] = field(default_factory=list)
    earlier_sensors: list[str] = field(default_factory=list)  # Those of a stage's weights, which are never left out.
    interval: int | None = None
    known_codes: list[float] = field(default_factory=list)
    zeros_are_gaps: bool | None = None  # None if the readings are to tell.
    with_real_zeros: list[str] | None = None  # A trained run's such sensors, for other data than its own.

    @property
    def known_sensors(self) -> set[str]:
        return {*self.sensors, *self.earlier_sensors}

    def codes(self, covariate: str | None = None) -> list[str]:
        """What --data.missing-values lists for the readings, or for that covariate."""
        codes = []
        for given in self.config.missing_values:
            column, _, code = given.rpartition("=")
            if column.lower() == (covariate or "").lower() and given != NO_CODES:
                codes.append(code)
        return codes


def without_timestamps(values: Floats, sensors: list[str] | None, config: FileConfig) -> Series:
    """A series whose clock runs one step after another from --data.start."""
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
