"""From --data.path to a series that has been checked against the flags, and in which NaN alone means missing."""

import dataclasses
import logging
import shlex
from pathlib import Path

import numpy as np

from accel_trainer import UsageError, counted, read_json, user_path
from accel_trainer.tasks.traffic.config import FileConfig, SeriesConfig
from accel_trainer.tasks.traffic.network import Network
from accel_trainer.tasks.traffic.readers import read_series
from accel_trainer.tasks.traffic.readers.reading import Reading
from accel_trainer.tasks.traffic.series import Floats, Series, in_pieces, listed, show_interval, show_time
from accel_trainer.tasks.traffic.synthetic import ring_road_series

log = logging.getLogger(__name__)

# Outages leave zeros in under a tenth of the well-known data sets, and in long runs.
COMMON_ZEROS = 0.1
COMMON_ISOLATED_ZEROS = COMMON_ZEROS / 10


def reading_for(
    config: SeriesConfig, stored: Network | None, is_other_data: bool, is_a_new_stage: bool = False
) -> Reading:
    """`stored` is a trained run's. For other data than that run's own, it also settles what a file leaves open."""
    reading = Reading(config, covariates=dict.fromkeys(config.covariates))
    if stored is None:
        return reading
    kinds = {column.name: column.categories is not None for column in stored.design.past + stored.design.future}
    covariates = {name: kinds.get(name) for name in config.covariates}
    reading = dataclasses.replace(reading, covariates=covariates)
    if is_a_new_stage:
        return reading
    if not is_other_data:
        return dataclasses.replace(reading, sensors=stored.sensors if stored.named else [])
    return dataclasses.replace(reading, sensors=stored.sensors, interval=stored.interval, known_codes=stored.codes)


def load_series(path: str | None, config: SeriesConfig, reading: Reading | None = None) -> Series:
    """Read the readings and log what they are."""
    if path is None and config.covariates:
        raise UsageError("The synthetic road network has no covariates. Give a file with --data.path.")
    reading = reading or reading_for(config, None, is_other_data=False)
    series = ring_road_series() if path is None else read_series(user_path(path), reading)

    steps, sensors, channels = series.values.shape
    highest = max(*config.input_channels, *config.output_channels)
    if highest >= channels:
        raise UsageError(
            f"{path or 'The data'} has {channels} channel(s), counted from 0, so --data.input-channels and "
            f"--data.output-channels cannot name {highest}."
        )
    if unused := sorted(set(range(channels)) - {*config.input_channels, *config.output_channels}):
        log.warning(
            "%s: channel %s is not used. --data.input-channels takes more.", path, listed(list(map(str, unused)))
        )
    if config.zero_is_missing:
        _warn_if_zeros_look_real(series.values, list(config.output_channels))
        for piece in in_pieces(series.values):
            piece[piece == 0] = np.nan

    log.info(
        "%s: %s (%s).\n%s, %s steps from %s to %s, every %s; %.2f%% missing.",
        path or "A synthetic road network",
        counted(sensors, "sensor"),
        listed(series.sensors),
        counted(channels, "channel"),
        f"{steps:,}",
        show_time(series.clock[0]),
        show_time(series.clock[-1]),
        show_interval(series.interval),
        100 * (1 - series.share_observed(config.output_channels).mean()),
    )
    return series


def warn_of_dropped_flags(earlier_weights: Path, config: SeriesConfig) -> None:
    """Flags for reading are not inherited, since the new file may be of another kind. Usually it is not."""
    record = earlier_weights / "config.json"
    earlier = read_json(record).get("data", {}) if record.is_file() else {}
    dropped = []
    for setting in dataclasses.fields(FileConfig):
        value = earlier.get(setting.name)
        if value and value != setting.default and getattr(config, setting.name) == setting.default:
            words = value if isinstance(value, list) else [value]
            dropped.append(shlex.join([f"--data.{setting.name.replace('_', '-')}", *words]))
    if dropped:
        log.warning(
            "The earlier run read its file with %s, and this one does not. Give that again if it still holds.",
            " ".join(dropped),
        )


def _warn_if_zeros_look_real(values: Floats, channels: list[int]) -> None:
    zeros = isolated = count = 0
    for piece in in_pieces(values):
        is_zero = piece[..., channels] == 0
        zeros += int(is_zero.sum())
        isolated += int((is_zero[1:-1] & ~is_zero[:-2] & ~is_zero[2:]).sum())
        count += is_zero.size
    if zeros > COMMON_ZEROS * count or isolated > COMMON_ISOLATED_ZEROS * count:
        log.warning(
            "%.1f%% of the readings are zero, which is many for gaps. If they are real counts, add "
            "--data.no-zero-is-missing.",
            100 * zeros / count,
        )
