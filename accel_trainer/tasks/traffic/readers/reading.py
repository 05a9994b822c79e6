"""What a reader is told besides the file's name."""

from dataclasses import dataclass, field

from accel_trainer import UsageError
from accel_trainer.tasks.traffic.config import FileConfig

NO_CODES = "none"


class NoSuchColumnError(UsageError):
    """A flag names a column that the table lacks."""


@dataclass(frozen=True)
class Reading:
    config: FileConfig
    #: The columns that are wanted besides the readings, each with whether it holds categories, if that is known.
    covariates: dict[str, bool | None] = field(default_factory=dict)
    #: A trained run's sensors, interval and codes, which settle what a short file leaves open.
    sensors: list[str] = field(default_factory=list)
    interval: int | None = None
    known_codes: list[float] = field(default_factory=list)
    zeros_are_gaps: bool | None = None  # None if the readings are to tell.
    with_real_zeros: list[str] | None = None  # A trained run's such sensors, for other data than its own.

    def codes(self, covariate: str | None = None) -> list[str]:
        """What --data.missing-values lists for the readings, or for that covariate."""
        codes = []
        for given in self.config.missing_values:
            column, _, code = given.rpartition("=")
            if column.lower() == (covariate or "").lower() and given != NO_CODES:
                codes.append(code)
        return codes
