"""From --data.path to a series that has been checked against the flags, and in which NaN alone means missing."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import numpy as np

from accel_trainer import UsageError, counted, read_json, user_path
from accel_trainer.tasks.traffic.config import SeriesConfig
from accel_trainer.tasks.traffic.data.network import Network
from accel_trainer.tasks.traffic.data.synthetic import ring_road_series
from accel_trainer.tasks.traffic.readers.files import read_series
from accel_trainer.tasks.traffic.readers.missing import blank_gaps
from accel_trainer.tasks.traffic.readers.reading import Reading
from accel_trainer.tasks.traffic.series import Series, in_pieces, listed, show_interval, show_time

log = logging.getLogger(__name__)


def reading_for(
    config: SeriesConfig, stored: Network | None, is_other_data: bool, is_a_new_stage: bool = False
) -> Reading:
    """How to read a file. A `stored` run also settles what other data than its own leaves open."""
    reading = Reading(config, covariates=dict.fromkeys(config.covariates), zeros_are_gaps=config.zeros_are_gaps)
    if stored is None:
        return reading
    kinds = {column.name: column.categories is not None for column in stored.features.past + stored.features.future}
    covariates = {name: kinds.get(name) for name in config.covariates}
    reading = dataclasses.replace(reading, covariates=covariates)
    if config.zero_is_missing is None and (stored.passes_on_zeros or not is_a_new_stage):
        reading = dataclasses.replace(reading, zeros_are_gaps=stored.zeros_are_gaps)
    if is_a_new_stage:
        return dataclasses.replace(reading, earlier_sensors=stored.sensors)
    if not is_other_data:
        return dataclasses.replace(reading, sensors=stored.sensors if stored.named else [])
    return dataclasses.replace(
        reading,
        sensors=stored.sensors,
        interval=stored.interval,
        known_codes=stored.codes,
        with_real_zeros=stored.with_real_zeros,
    )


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
    if reading.zeros_are_gaps is None:
        blank_gaps(series, reading.with_real_zeros)
        if series.with_real_zeros:
            log.info(
                "Zeros are mostly real readings in %s. --data.zero-is-missing makes gaps of all.",
                listed(series.with_real_zeros),
            )
    elif reading.zeros_are_gaps:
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


def without_inherited_columns(config: SeriesConfig, stored: Path) -> SeriesConfig:
    """The settings without the columns that came from the run in `stored`, whose file may have had others."""
    earlier = read_json(stored / "config.json")["data"]
    names = ("time_column", "sensor_column", "value_column", "key")
    unset: dict[str, Any] = {name: None for name in names if getattr(config, name) == earlier.get(name)}
    return dataclasses.replace(config, **unset)
