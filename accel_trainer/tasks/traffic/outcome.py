"""Checking that what was read can be learnt from and scored."""

import logging

import numpy as np
from numpy.typing import NDArray

from accel_trainer import Split, UsageError
from accel_trainer.tasks.traffic.config import SeriesConfig
from accel_trainer.tasks.traffic.series import Floats, Integers, Series, in_pieces, show_time
from accel_trainer.tasks.traffic.splits import truth_steps

log = logging.getLogger(__name__)

#: A split is refused if a smaller share of its steps has any reading.
LEAST_SHARE_OF_STEPS = 0.02
MOSTLY_MISSING = 0.5


def check_splits(series: Series, splits: dict[Split, range], config: SeriesConfig, refuses: bool) -> None:
    """A run that has begun is only warned."""
    observed = series.share_observed(config.output_channels)
    for split, starts in splits.items():
        steps = truth_steps(starts, config)
        truths = observed[steps]
        if truths.mean() >= 1 - MOSTLY_MISSING:
            continue
        finding = f"{config.path}: {1 - truths.mean():.0%} of the {split} split's readings are missing."
        finding += _longest_gap(series.clock, observed > 0, steps)
        if refuses and (truths > 0).mean() < LEAST_SHARE_OF_STEPS:
            raise UsageError(
                f"{finding} Check the dates there and --data.interval, or change --data.split. If zeros are real "
                "counts, add --data.no-zero-is-missing."
            )
        log.warning("%s", finding)


def has_readings(values: Floats, config: SeriesConfig) -> NDArray[np.bool_]:
    """Of each sensor, in any output channel."""
    channels = list(config.output_channels)
    by_piece = [~np.isnan(piece[..., channels]).all(axis=(0, 2)) for piece in in_pieces(values)]
    return np.asarray(np.any(by_piece, axis=0))


def warn_if_small_truths_rule_mape(metrics: dict[str, float]) -> None:
    for split in ("val", "test"):
        mape = metrics.get(f"{split}/mape") or 0
        wape = metrics.get(f"{split}/wape") or 0
        if mape > max(100, 5 * wape):
            log.warning(
                f"{split}/mape is {mape:,.0f}% because some truths are near zero. Go by {split}/wape, which is "
                f"{wape:.1f}%, or leave them out with --metrics.mape-threshold."
            )


def _longest_gap(clock: Integers, is_observed: NDArray[np.bool_], steps: range) -> str:
    """The whole of the one that takes most of those `steps`."""
    bounds = np.concatenate([[-1], np.flatnonzero(is_observed), [len(is_observed)]])
    longest = np.diff(bounds.clip(steps.start - 1, steps.stop)).argmax()
    first = bounds[longest] + 1
    last = bounds[longest + 1] - 1
    if first > last:
        return ""
    return f" The longest gap is from {show_time(clock[first])} to {show_time(clock[last])}."
