"""Telling when a loss that is still finite has blown up. The guard alone calls this."""

import math
import statistics
from pathlib import Path

from accel_trainer.counters import Health
from accel_trainer.loop.probe import Probe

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
