"""Which updates are skipped, and when a run must go back."""

import math
import statistics

from accel_trainer.config.schema import GuardConfig
from accel_trainer.counters import Health
from accel_trainer.loop.step import Measurement

SPIKE_WINDOW = 100
SPIKE_MIN_HISTORY = 10

OVERFLOW = "fp16 overflow"
OVER_LIMIT = "loss above the limit"


def judge(update: Measurement, config: GuardConfig, health: Health) -> str | None:
    """Why the update must be skipped, or None. Either way it is noted in `health`."""
    fault = _fault(update, config, health)
    if fault is not None:
        health.skipped += 1
        health.bad_in_a_row += fault != OVERFLOW  # Overflowing is how the loss scale finds its level.
        return fault
    health.bad_in_a_row = 0
    if config.spike is not None and update.sums.count:
        health.recent_losses = [*health.recent_losses, update.loss][-SPIKE_WINDOW:]
        health.recent_norms = [*health.recent_norms, update.grad_norm][-SPIKE_WINDOW:]
    return None


def rollback_reason(fault: str | None, config: GuardConfig, health: Health) -> str | None:
    if fault == OVER_LIMIT:
        return f"{fault} of {config.loss_limit:g}"
    if health.bad_in_a_row >= config.max_bad_updates:
        return f"{health.bad_in_a_row} bad update(s) in a row, the last with a {fault}"
    return None


def is_sane(loss: float, config: GuardConfig) -> bool:
    return math.isfinite(loss) and (config.loss_limit is None or loss <= config.loss_limit)


def _fault(update: Measurement, config: GuardConfig, health: Health) -> str | None:
    if not math.isfinite(update.loss):
        return "non-finite loss"
    if not is_sane(update.loss, config):
        return OVER_LIMIT
    if not math.isfinite(update.grad_norm):
        return OVERFLOW if update.overflowed else "non-finite gradient"
    if config.spike is not None and _spikes(update.loss, health.recent_losses, config.spike):
        return "loss spike"
    if config.spike is not None and _spikes(update.grad_norm, health.recent_norms, config.spike):
        return "gradient spike"
    return None


def _spikes(value: float, recent: list[float], deviations: float) -> bool:
    if len(recent) < SPIKE_MIN_HISTORY:
        return False
    mean = statistics.fmean(recent)
    spread = math.sqrt(statistics.fmean((x - mean) ** 2 for x in recent))
    return value > mean + deviations * max(spread, 0.01 * abs(mean))  # A flat history makes no small rise a spike.
