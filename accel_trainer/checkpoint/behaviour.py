"""behaviour.json: what a run's data, optimizer and code did, by which the same run is known again."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import pydantic

from accel_trainer.checkpoint import migrate
from accel_trainer.config.tree import differences
from accel_trainer.data.sketch import Sketch
from accel_trainer.io.files import finite, read_json, to_json

FILE = "behaviour.json"

# By how much of its size a loss may differ.
REPEATED = 2e-4
ANOTHER_MACHINE = 5e-3
ANOTHER_MACHINE_IN_FEWER_BITS = 0.03
ANOTHER_PRECISION = 0.1
#: A loss near zero is mostly rounding, so this share of the run's first loss counts towards its size.
SHARE_OF_THE_FIRST_LOSS = 0.1
SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}


@dataclass(frozen=True)
class Behaviour:
    """What is unknown, or cannot be repeated, is left out or None, and is not compared."""

    data: dict[str, Sketch] = field(default_factory=dict)  # By split.
    optimizer: dict[str, Any] = field(default_factory=dict)  # The settings of one that is the user's own.
    schedule: list[float] | None = None  # The mean rate in each part of the run. Empty if the flags describe it.
    dropout: list[float] | None = None  # Each layer's rate, which evaluation mode hides.
    loss: float | None = None  # Of one fixed batch, under the checkpoint's weights.
    first_loss: float | None = None  # Of that batch, under the weights that the run began with.
    conditions: dict[str, Any] = field(default_factory=dict)  # All else on which the rounding of a loss depends.

    @classmethod
    def of(cls, stored: Any) -> Self:
        return pydantic.TypeAdapter(cls).validate_python(stored)

    @classmethod
    def read(cls, checkpoint: Path) -> Self:
        return cls.of(read_json(checkpoint / FILE) if (checkpoint / FILE).exists() else migrate.behaviour(checkpoint))

    def as_json(self) -> bytes:
        return to_json(finite(asdict(self)))

    def other_data(self, now: Self) -> list[str]:
        changed = [split for split in self.data if split in now.data and not self.data[split].matches(now.data[split])]
        return [f"the {SPLIT_NAMES[split]} data: its examples differ" for split in changed]

    def other_optimizer(self, now: Self) -> list[str]:
        return [
            f"the optimizer's {key}: {change}" for key, change in differences(self.optimizer, now.optimizer).items()
        ]

    def other_schedule(self, now: Self) -> list[str]:
        if self.schedule is None or now.schedule is None:
            return []
        if bool(self.schedule) != bool(now.schedule):
            return [f"the schedule: it {'was' if self.schedule else 'is now'} your own"]
        pairs = zip(self.schedule, now.schedule, strict=True)
        changed = [(before, rate) for before, rate in pairs if not math.isclose(before, rate, rel_tol=1e-6)]
        return [f"the schedule: a mean rate of {before:.4g} -> {rate:.4g}" for before, rate in changed[:1]]

    def other_code(self, now: Self) -> list[str]:
        if None not in (self.dropout, now.dropout) and self.dropout != now.dropout:
            return [f"the model's dropout: {sorted({*(self.dropout or ())})} -> {sorted({*(now.dropout or ())})}"]
        if self.loss is None or now.loss is None or self.agrees(self.loss, now.loss, now.conditions):
            return []
        return [f"the model or the loss: the same weights gave a loss of {self.loss:.6g}, and now give {now.loss:.6g}"]

    def agrees(self, before: float, found: float, conditions: dict[str, Any]) -> bool:
        if conditions == self.conditions:
            tolerance = REPEATED
        elif conditions.get("arithmetic") == self.conditions.get("arithmetic") == "fp32":
            tolerance = ANOTHER_MACHINE
        elif conditions.get("arithmetic") == self.conditions.get("arithmetic"):
            tolerance = ANOTHER_MACHINE_IN_FEWER_BITS
        else:
            tolerance = ANOTHER_PRECISION
        return abs(found - before) <= tolerance * (abs(before) + SHARE_OF_THE_FIRST_LOSS * abs(self.first_loss or 0))
