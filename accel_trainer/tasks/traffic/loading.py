"""From --data.path to a series that has been checked against the flags, and in which NaN alone means missing."""

import logging

import numpy as np
from numpy.typing import NDArray

from accel_trainer import UsageError, user_path
from accel_trainer.tasks.traffic.config import SeriesConfig
from accel_trainer.tasks.traffic.network import Network
from accel_trainer.tasks.traffic.readers import read_series
from accel_trainer.tasks.traffic.series import Series, show_interval, show_time
from accel_trainer.tasks.traffic.synthetic import ring_road_series

log = logging.getLogger(__name__)

# Outages leave zeros in under a tenth of the well-known data sets, and in long runs.
COMMON_ZEROS = 0.1
COMMON_ISOLATED_ZEROS = COMMON_ZEROS / 10


def load_series(path: str | None, config: SeriesConfig, known: Network | None = None) -> Series:
    """Read the readings and log what they are. `known` is a trained run's, and settles what a file leaves open."""
    if path is None:
        series = ring_road_series()
    elif known is None:
        series = read_series(user_path(path), config)
    else:
        series = read_series(user_path(path), config, known.sensors, known.interval)

    values = series.values
    steps, sensors, channels = values.shape
    highest = max(*config.input_channels, *config.output_channels)
    if highest >= channels:
        raise UsageError(
            f"{path or 'The data'} has {channels} channel(s), counted from 0, so --data.input-channels and "
            f"--data.output-channels cannot name {highest}."
        )
    outputs = list(config.output_channels)
    if config.zero_is_missing:
        _warn_if_zeros_look_real(values[..., outputs] == 0)
        values[values == 0] = np.nan

    log.info(
        "%s: %d sensors, %d channel(s), %s steps from %s to %s, every %s; %.2f%% missing.",
        path or "A synthetic road network",
        sensors,
        channels,
        f"{steps:,}",
        show_time(series.clock[0]),
        show_time(series.clock[-1]),
        show_interval(series.interval),
        100 * np.isnan(values[..., outputs]).mean(),
    )
    return series


def _warn_if_zeros_look_real(zeros: NDArray[np.bool_]) -> None:
    """`zeros` is (steps, sensors, channels)."""
    isolated = zeros[1:-1] & ~zeros[:-2] & ~zeros[2:]
    many_isolated = isolated.size > 0 and isolated.mean() > COMMON_ISOLATED_ZEROS
    if zeros.mean() > COMMON_ZEROS or many_isolated:
        log.warning(
            "%.1f%% of the readings are zero, which is many for gaps. If they are real counts, add "
            "--data.no-zero-is-missing.",
            100 * zeros.mean(),
        )
