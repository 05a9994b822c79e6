"""The plain numbers of a run's state. They are the same on every process, and all go into checkpoints."""

import math
from dataclasses import dataclass, field


@dataclass
class Sums:
    """Losses summed over some updates."""

    total: float = 0.0
    count: float = 0.0
    parts: dict[str, float] = field(default_factory=dict)

    def add(self, other: "Sums") -> None:
        self.total += other.total
        self.count += other.count
        for name, value in other.parts.items():
            self.parts[name] = self.parts.get(name, 0.0) + value

    def means(self) -> dict[str, float]:
        """`loss` and each part, per counted unit; NaN if nothing was counted."""
        sums = {"loss": self.total, **self.parts}
        return {name: value / self.count if self.count else math.nan for name, value in sums.items()}


@dataclass
class Best:
    """The best validation so far, and how many have failed to beat it."""

    step: int | None = None
    value: float | None = None
    stale: int = 0

    def consider(self, step: int, value: float, mode: str) -> bool:
        sign = 1 if mode == "min" else -1
        if math.isfinite(value) and (self.value is None or sign * value < sign * self.value):
            self.step, self.value, self.stale = step, value, 0
            return True
        self.stale += 1
        return False


@dataclass
class Health:
    """What the guard remembers."""

    skipped: int = 0
    bad_in_a_row: int = 0
    rollbacks: int = 0
    good_step: int = 0  # The newest checkpoint whose weights went on to give a sane loss.
    unproven_step: int | None = None  # A newer checkpoint, whose weights have not done so yet.
    recent_losses: list[float] = field(default_factory=list)
    recent_norms: list[float] = field(default_factory=list)


@dataclass
class Counters:
    step: int = 0
    position: int = 0  # In the endless order of examples. It is step * batch size until a rollback passes over data.
    units_seen: float = 0.0  # The sum of every Loss.count.
    evaluated_step: int = 0
    train_seconds: float = 0.0
    epoch_began: float = 0.0  # In train_seconds.
    since_log: Sums = field(default_factory=Sums)
    this_epoch: Sums = field(default_factory=Sums)
    best: Best = field(default_factory=Best)
    best_on_test: Best = field(default_factory=Best)
    health: Health = field(default_factory=Health)

    def advance(self, examples: int, sums: Sums, applied: bool) -> None:
        self.step += 1
        self.position += examples
        self.units_seen += sums.count if math.isfinite(sums.count) else 0
        if applied:
            self.since_log.add(sums)
            self.this_epoch.add(sums)
