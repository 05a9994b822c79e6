"""Which updates are skipped, which checkpoint is good, and going back to it. Nothing else changes the run's health."""

import math
import statistics
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from accel_trainer.checkpoint.checkpointer import Checkpointer
from accel_trainer.checkpoint.train_state import TrainState
from accel_trainer.config.schema import GuardConfig
from accel_trainer.counters import Health, Measurement
from accel_trainer.errors import DivergedError
from accel_trainer.loop.same_run import Probe

# Telling when a loss that is still finite has blown up.

WINDOW = 10
# A loss has blown up when it has risen by this many times its lowest value, and has also undone this share of its fall.
RISE = 2.0
UNDONE = 0.5
# It has so many updates to come back by itself, or this share of the run if that is more, up to a limit.
PATIENCE = 50
PATIENCE_SHARE = 0.05
MOST_PATIENCE = 1000
#: A run whose loss ends above its first by this share of that is lost too.
WORSE_THAN_AT_FIRST = 0.5


def follow(health: Health, loss: float, step: int) -> None:
    """Take in the loss of update `step`."""
    if not health.latest_losses:
        health.first_loss = loss
    if health.blew_up_at is not None and loss <= level(health):
        health.first_loss_was_luck = True  # Losses scatter that far, so it says nothing by itself.
    health.latest_losses = [*health.latest_losses, loss][-WINDOW:]
    if len(health.latest_losses) < WINDOW:
        return
    median = statistics.median(health.latest_losses)
    health.lowest_median = median if health.lowest_median is None else min(health.lowest_median, median)
    if median <= level(health):
        health.blew_up_at = None
    elif health.blew_up_at is None:
        health.blew_up_at = step


def level(health: Health) -> float:
    """The loss above which the run has blown up."""
    first = health.first_loss
    lowest = _lowest_loss(health)
    if first is None or lowest is None:
        return math.inf
    return lowest + max(RISE * abs(lowest), UNDONE * (first - lowest))


def lasting(health: Health, step: int, total_steps: int, probe: Probe) -> str | None:
    """Why update `step` calls for a rollback, if it does.

    The fixed batch must agree, since the training loss also rises when the data gets harder or a term is phased in.
    """
    if not health.latest_losses:
        return None
    is_the_last = step >= total_steps
    median = statistics.median(health.latest_losses)
    if health.blew_up_at is not None:
        patience = min(max(PATIENCE, round(PATIENCE_SHARE * total_steps)), MOST_PATIENCE)
        waited = step - health.blew_up_at
        if is_the_last or (waited and waited % patience == 0):
            loss = probe.loss()
            if loss is None or loss > level(health):
                rise = f"from {_lowest_loss(health):.4g} to {median:.4g}"
                return f"the loss blew up at about update {health.blew_up_at}, {rise}"
    if is_the_last and _is_worse(median, health.first_loss) and _is_worse(probe.loss(), probe.first_loss):
        return f"the loss ended at {median:.4g}, well above the {health.first_loss:.4g} that it began with"
    return None


def _is_worse(loss: float | None, first: float | None) -> bool:
    return loss is not None and first is not None and loss > first + WORSE_THAN_AT_FIRST * abs(first)


def message(health: Health, good_checkpoint: Path) -> str:
    return (
        f"The loss blew up at about update {health.blew_up_at}, and has not come back: it is "
        f"{statistics.median(health.latest_losses):.4g}, and was {_lowest_loss(health):.4g}. The last healthy "
        f"checkpoint is kept: {good_checkpoint}. "
        "Train again with a lower --optim.lr, or go on from there with --init-from and another --out."
    )


def _lowest_loss(health: Health) -> float | None:
    """The first loss counts, since a run may blow up before there is a median."""
    first = None if health.first_loss_was_luck else health.first_loss
    return min((loss for loss in (first, health.lowest_median) if loss is not None), default=None)


# The guard

SPIKE_WINDOW = 100
SPIKE_MIN_HISTORY = 10
SPIKE_MIN_DEVIATION = 0.01  # As a share of the mean, so that after a flat history a small rise is no spike.


class Fault(StrEnum):
    """Why an update is skipped."""

    NON_FINITE_LOSS = "non-finite loss"
    OVER_LIMIT = "loss above the limit"
    OVERFLOW = "fp16 overflow"
    NON_FINITE_GRADIENT = "non-finite gradient"
    LOSS_SPIKE = "loss spike"
    GRADIENT_SPIKE = "gradient spike"


class Rollback(NamedTuple):
    from_step: int
    to_step: int
    examples_passed_over: int


class Guard:
    def __init__(
        self, config: GuardConfig, state: TrainState, probe: Probe | None = None, harmless_loss: float = -math.inf
    ) -> None:
        self.config = config
        self._harmless_loss = harmless_loss
        self._probe = probe
        self.state = state

    @property
    def health(self) -> Health:
        return self.state.counters.health  # Looked up each time, since loading a checkpoint replaces it.

    # Updates

    def judge(self, measurement: Measurement) -> Fault | None:
        """Why the update must be skipped, or None. Either way it is remembered."""
        health = self.health
        fault = self._find_fault(measurement)
        if fault is not None:
            health.skipped += 1
            if fault is not Fault.OVERFLOW:  # Overflowing is how the loss scale finds its level.
                health.bad_in_a_row += 1
            return fault
        health.bad_in_a_row = 0
        loss = max(measurement.loss, self._harmless_loss)
        if measurement.sums.count:
            follow(health, loss, self.state.counters.step + 1)
        if self.config.spike is not None and measurement.sums.count:
            health.recent_losses = [*health.recent_losses, loss][-SPIKE_WINDOW:]
            if measurement.grad_norm:  # After a run of zeros, any gradient at all would be a spike.
                health.recent_norms = [*health.recent_norms, measurement.grad_norm][-SPIKE_WINDOW:]
        return None

    def is_sane(self, loss: float) -> bool:
        limit = self.config.loss_limit
        return math.isfinite(loss) and (limit is None or loss <= limit)

    def is_healthy(self, loss: float) -> bool:
        """Whether the present weights, which gave this loss, are worth going back to."""
        return self.is_sane(loss) and loss <= level(self.health) and self.health.blew_up_at is None

    def blow_up_message(self, checkpointer: Checkpointer) -> str | None:
        if self.health.blew_up_at is None:
            return None
        return message(self.health, checkpointer.run_folder.checkpoint(self.health.good_step))

    def _find_fault(self, measurement: Measurement) -> Fault | None:
        if not math.isfinite(measurement.loss):
            return Fault.NON_FINITE_LOSS
        if not self.is_sane(measurement.loss):
            return Fault.OVER_LIMIT
        if measurement.overflowed:
            return Fault.OVERFLOW
        if not math.isfinite(measurement.grad_norm):
            return Fault.NON_FINITE_GRADIENT
        if self._is_spike(measurement.loss, self.health.recent_losses):
            return Fault.LOSS_SPIKE
        if self._is_spike(measurement.grad_norm, self.health.recent_norms):
            return Fault.GRADIENT_SPIKE
        return None

    def _is_spike(self, value: float, recent: list[float]) -> bool:
        if self.config.spike is None or len(recent) < SPIKE_MIN_HISTORY:
            return False
        mean = statistics.fmean(recent)
        deviation = math.sqrt(statistics.fmean((earlier - mean) ** 2 for earlier in recent))
        return value > mean + self.config.spike * max(deviation, SPIKE_MIN_DEVIATION * abs(mean))

    # Checkpoints

    def note_checkpoint(self) -> None:
        """The present weights are about to be saved, and have yet to give a sane loss."""
        step = self.state.counters.step
        if step != self.health.good_step:
            self.health.unproven_step = step

    def mark_good(self, checkpointer: Checkpointer) -> None:
        """The present weights gave a healthy loss, and they are the newest checkpoint's or came from those."""
        health = self.health
        if health.unproven_step is not None:
            health.good_step = health.unproven_step
            health.unproven_step = None
            checkpointer.remove_old()

    # Rollbacks

    def rollback_reason(self, fault: Fault | None, total_steps: int) -> str | None:
        if fault is Fault.OVER_LIMIT:
            return f"{fault} of {self.config.loss_limit:g}"
        if self.health.bad_in_a_row >= self.config.max_bad_updates:
            return f"{self.health.bad_in_a_row} bad update(s) in a row, the last with a {fault}"
        if not self.config.blow_ups or self._probe is None:
            return None
        return lasting(self.health, self.state.counters.step, total_steps, self._probe)

    def roll_back(self, checkpointer: Checkpointer, reason: str) -> Rollback:
        """Go on from the last good checkpoint, with the data that follows the failed update; or raise DivergedError."""
        failed = self.state.counters
        checkpointer.go_back_to(failed.health.good_step)
        counters = self.state.counters
        health = counters.health
        health.skipped = failed.health.skipped
        health.rollbacks = failed.health.rollbacks
        health.bad_in_a_row = 0
        health.good_step = counters.step
        health.unproven_step = None

        if health.rollbacks >= self.config.max_rollbacks:
            checkpointer.save()  # So that last/ is good too.
            self.state.counters = failed  # The summary says how far the run got.
            raise DivergedError(
                f"The run diverged at update {failed.step}, after {health.rollbacks} rollback(s): {reason}. "
                f"The last good checkpoint is {checkpointer.run_folder.checkpoint(counters.step)}; "
                "the same command with a lower --optim.lr goes on from it."
            )
        rollback = Rollback(failed.step, counters.step, failed.position - counters.position)
        counters.position = failed.position
        health.rollbacks += 1
        return rollback

    def begin_again(self) -> None:
        """The data or the code has changed, so the earlier losses and checkpoints are another run's."""
        health = self.health
        self.state.counters.health = Health(skipped=health.skipped, good_step=self.state.counters.step)
        if self._probe is not None:
            self._probe.first_loss = self._probe.loss()

    def forget_rollbacks(self) -> None:
        """Changed settings may be the cure for a divergence, so they get rollbacks of their own."""
        self.health.rollbacks = 0
