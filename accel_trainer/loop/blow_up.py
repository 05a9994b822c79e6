"""Telling when a loss that is still finite has blown up. The guard alone calls this."""

import math
import statistics
from pathlib import Path

from accel_trainer.counters import Health

WINDOW = 10
# A loss has blown up when it has risen by this many times its lowest value, and has also undone this share of its fall.
RISE = 2.0
UNDONE = 0.5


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
