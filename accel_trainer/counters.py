"""The plain numbers of a run, which are the same on every process.

The field names of Counters, and of all that it holds, are stored in each checkpoint's state.json.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

# Gradients that overflow even at this scale are not overflowing; without a floor the scale would reach zero.
MIN_LOSS_SCALE = 2.0**-8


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
class Measurement:
    """What the forward and backward passes over one whole batch gave."""

    sums: Sums
    grad_norm: float
    loss_scale: float | None
    # These two are this process's own.
    data_seconds: float = 0.0
    flops: float = 0.0

    @property
    def loss(self) -> float:
        return self.sums.total / (self.sums.count or 1.0)

    @property
    def overflowed(self) -> bool:
        """Whether only the scaled gradient is non-finite, which a lower scale will mend."""
        lowerable = self.loss_scale is not None and self.loss_scale > MIN_LOSS_SCALE
        return lowerable and math.isfinite(self.loss) and not math.isfinite(self.grad_norm)


@dataclass
class Scores:
    """What scoring one split gave."""

    metrics: dict[str, float]  # Named like val/loss.
    # These two are this process's own.
    batches: int
    seconds: float


@dataclass
class Best:
    """The best validation so far, and how many have failed to improve on it. Only loop/selection.py changes it."""

    step: int | None = None
    value: float | None = None
    stale: int = 0
    loss: float | None = None  # Which breaks a tie.


@dataclass
class Health:
    """What the guard remembers. Only loop/guard.py changes it."""

    skipped: int = 0
    bad_in_a_row: int = 0
    rollbacks: int = 0
    good_step: int = 0  # The newest checkpoint whose weights went on to give a sane loss.
    unproven_step: int | None = None  # A newer checkpoint, whose weights have not done so yet.
    recent_losses: list[float] = field(default_factory=list)
    recent_norms: list[float] = field(default_factory=list)
    # For noticing a loss that is finite, but far above the run's own best.
    first_loss: float | None = None
    first_loss_was_luck: bool = False
    latest_losses: list[float] = field(default_factory=list)
    lowest_median: float | None = None  # Of those.
    blew_up_at: int | None = None  # The update since which their median has been far above it.


class Epoch(NamedTuple):
    sums: Sums
    seconds: float


@dataclass
class Counters:
    step: int = 0
    position: int = 0  # In the endless order of examples. It is step * batch size until a rollback passes over data.
    units_seen: float = 0.0  # The sum of every Loss.count.
    evaluated_step: int = 0
    stopped_by_task: bool = False
    train_seconds: float = 0.0
    epoch_began: float = 0.0  # In train_seconds.
    since_log: Sums = field(default_factory=Sums)
    this_epoch: Sums = field(default_factory=Sums)
    best: Best = field(default_factory=Best)
    best_on_test: Best = field(default_factory=Best)
    health: Health = field(default_factory=Health)

    def advance(self, examples: int, sums: Sums, seconds: float = 0.0) -> None:
        """Count an update, whether it was applied or skipped."""
        self.step += 1
        self.position += examples
        self.train_seconds += seconds
        if math.isfinite(sums.count):
            self.units_seen += sums.count

    def add_losses(self, sums: Sums) -> None:
        """Add the losses of an update that was applied."""
        self.since_log.add(sums)
        self.this_epoch.add(sums)

    def end_log_period(self) -> Sums:
        sums = self.since_log
        self.since_log = Sums()
        return sums

    def end_epoch(self) -> Epoch:
        epoch = Epoch(self.this_epoch, self.train_seconds - self.epoch_began)
        self.this_epoch = Sums()
        self.epoch_began = self.train_seconds
        return epoch
